"""Tools: typed methods and functions that a model may call."""

from __future__ import annotations

import functools
import inspect
import re
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar, overload

import pydantic_core
from pydantic import ConfigDict, Field, ValidationError, create_model

from bulkheads import Decision, InvalidSpec

from ...protocols.paths import fields_of
from ...runtime.usercode.annotations import hints_of, parameters_of
from ..text import problems, render, shorten
from .schemas import accepted

F = TypeVar("F", bound=Callable[..., Any])

MARK = "__bulkheads_tool__"
_WEEK_S = 7 * 86_400
_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")


class ToolError(Exception):
    """Raise this in a tool to tell the model just this. Any other exception is told with its type."""


@dataclass(frozen=True)
class ToolOptions:
    repeat: bool = True
    approval: bool | Callable[..., bool] = False
    approval_timeout_s: float = _WEEK_S


@overload
def tool(method: F, /) -> F: ...
@overload
def tool(
    *, repeat: bool = True, approval: bool | Callable[..., bool] = False, approval_timeout_s: float = _WEEK_S
) -> Callable[[F], F]: ...
def tool(method: Any = None, /, **options: Any) -> Any:
    """Offer a method to the model. Its docstring is the description, and its annotations are the schema.

    A kill inside it runs it again. With `repeat=False` the message is dead-lettered as `interrupted`.
    With `approval`, each call waits for a person. A function decides that from the call's arguments.
    """
    chosen = ToolOptions(**options)

    def mark(function: F) -> F:
        if not inspect.isfunction(function):
            raise InvalidSpec(f"@tool goes on a function, or a method that takes self, not on {function!r}.")
        setattr(function, MARK, chosen)
        return function

    return mark if method is None else mark(method)


def arguments_for(function: Callable[..., Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """Those that it takes."""
    takes = inspect.signature(function).parameters
    takes_all = any(each.kind is each.VAR_KEYWORD for each in takes.values())
    return {name: value for name, value in arguments.items() if takes_all or name in takes}


def question_for(agent: str, tool: str, about: dict[str, str]) -> str:
    """Each of `about` is one line, so that none can pass for another."""
    lines = [f"{name}: {shorten(' '.join(text.split()), 3_000)}" for name, text in about.items() if text]
    return "\n".join([f"May {agent:.255} call {tool}?", *lines])


def refusal_text(decision: Decision) -> str | None:
    """For the model."""
    if decision.timed_out:
        return "This call needs a person's approval, and nobody answered in time. It was not made."
    return None if decision else f"A person refused this call. {decision.note}".strip()


class Arguments:
    """The named arguments of a tool: their schema, and a check of what the model gave."""

    def __init__(self, name: str, fields: dict[str, tuple[Any, Any]]) -> None:
        # By alias, since an argument may have a name that a model class keeps for itself.
        self._names = {f"field_{place}": key for place, key in enumerate(fields)}
        definitions: dict[str, Any] = {field: _field(key, *fields[key]) for field, key in self._names.items()}
        self._model = create_model(name, __config__=ConfigDict(extra="forbid"), **definitions)
        self.schema, self._keys = accepted(self._model.model_json_schema())
        for part in (self.schema, *self.schema["properties"].values()):
            part.pop("title", None)

    def read(self, given: dict[str, Any]) -> dict[str, Any]:
        given = {self._keys.get(key, key): value for key, value in given.items()}
        try:
            values = self._model.model_validate_json(render(given))
        except ValidationError as error:
            raise ToolError(f"The arguments are not valid: {problems(error)}") from None
        return {key: getattr(values, field) for field, key in self._names.items()}

    def shown(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """What `read` gave, as plain data and under the names that the schema has."""
        fields = self._model.model_fields
        return {
            str(fields[field].alias): as_plain(arguments[key], _shown) for field, key in self._names.items()
        }


def as_plain(
    value: Any, leaf: Callable[[Any], Any], is_opaque: Callable[[Any], bool] = lambda _: False
) -> Any:
    """Not by its serializers, which may leave out or change what the tool will get."""
    inner = functools.partial(as_plain, leaf=leaf, is_opaque=is_opaque)
    if is_opaque(value):
        return type(value).__name__
    if (fields := value if isinstance(value, dict) else fields_of(value)) is not None:
        return {render(inner(key)): inner(part) for key, part in fields.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(inner, value), key=render)
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    return leaf(value)


def _shown(value: Any) -> Any:
    return render(value) if type(value) is bytes else pydantic_core.to_jsonable_python(value, fallback=repr)


def _field(key: str, annotation: Any, default: Any) -> Any:
    """The user's own `Field` comes after ours, and so its alias and its default stand."""
    is_annotated = typing.get_origin(annotation) is typing.Annotated
    base, *extras = typing.get_args(annotation) if is_annotated else [annotation]
    aliased = typing.Annotated[(base, Field(alias=key), *extras)]  # type: ignore[valid-type]
    return aliased if default is ... else (aliased, default)


def definition(name: str, description: str, schema: dict[str, Any]) -> dict[str, Any]:
    if not _NAME.fullmatch(name):
        raise InvalidSpec(f"{name!r} cannot name a tool. Use up to 64 ASCII letters, digits, _ and -.")
    return {"name": name, "description": description or name.replace("_", " "), "input_schema": schema}


class MethodTool:
    def __init__(self, name: str, method: Callable[..., Any], *, is_method: bool = True) -> None:
        self.function = None if is_method else method
        self.options: ToolOptions = getattr(method, MARK, ToolOptions())
        parameters = parameters_of(inner := inspect.unwrap(getattr(method, "__func__", method)))
        parameters = parameters[is_method or inspect.ismethod(method) :]
        try:
            if any(p.kind not in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY) for p in parameters):
                raise TypeError("each argument needs a name of its own, so *args and **kwargs will not do")
            hints = hints_of(inner, object, [p.name for p in parameters])
            self.arguments = Arguments(
                name,
                {
                    p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
                    for p in parameters
                },
            )
        except Exception as error:
            cause = str(error).split(". Set `arbitrary")[0].splitlines()[0]
            raise InvalidSpec(f"the tool {method.__qualname__} cannot be offered: {cause}") from None
        self.definition = definition(name, inspect.getdoc(method) or "", self.arguments.schema)
