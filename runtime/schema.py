"""Read an actor class's annotations into validators. Only here is pydantic imported, and only on use."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import logging
import re
import sys
import types
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..protocols import models, typos
from ..protocols.codec import decode
from ..protocols.errors import InvalidSpec, suggest
from ..protocols.specs import Child
from .actor import MARK, UPGRADES, Actor, HandlerOptions, handlers

log = logging.getLogger("bulkheads")

_MAX_WARNINGS = 20


class Mismatch(Exception):
    """A value does not fit its annotation. `reason` is what its dead letter will say."""

    def __init__(self, reason: str, text: str) -> None:
        super().__init__(text)
        self.reason = reason


class Shape:
    """One annotation: its validator, and the steps that bring old data up to it."""

    def __init__(self, annotation: Any, name: str) -> None:
        self._name = name
        self._validate: Callable[..., Any] | None = None
        self._speller: typos.Speller | None = None
        if annotation not in (Any, object, inspect.Signature.empty):
            from pydantic import TypeAdapter

            _refuse_twins(annotation)
            adapter = TypeAdapter(annotation)
            adapter.rebuild()
            self._validate, self._schema = adapter.validator.validate_python, adapter.core_schema
            if name == "payload" and (speller := typos.Speller(self._schema)).is_needed:
                self._speller, self._warned_of = speller, set[str]()
        self.takes_none = self._validate is None or annotation is types.NoneType
        self.steps = _upgrades_of(annotation)
        self.version = len(self.steps) + 1

    def load(self, data: bytes, version: int) -> Any:
        """Decode, upgrade and validate. A `version` of 0 stands for the current one."""
        try:
            value = decode(data)
        except Exception as error:
            raise self._mismatch(
                f"{self._name} cannot be decoded ({type(error).__name__}: {error})"
            ) from None
        if self._validate is None:
            return value
        if version and version != self.version:
            value = self._upgrade(value, version)
        try:  # `check`, spelt out to spare each message a call
            made = self._validate(value, by_alias=True, by_name=True)
        except Exception as error:
            made = self._validate_again(value, error)
        if self._speller and (suspects := self._speller.suspects(value, made)):
            self._object_to(suspects)
        return made

    def _object_to(self, suspects: list[typos.Suspect]) -> None:
        for path, left_out, meant in suspects:
            said, mend = f"payload{path:.200} is not a field", "If it is to be dropped, set extra='ignore'."
            if meant:
                raise self._mismatch(f"{said}. Did you mean {meant!r}? {mend}")
            if (
                len(self._warned_of) < _MAX_WARNINGS
                and (kind := re.sub(r"\d+", "", said)) not in self._warned_of
            ):
                self._warned_of.add(kind)
                log.warning(
                    "The %s, and was dropped. Was it meant for %s? %s", said, " or ".join(left_out), mend
                )

    def check(self, value: Any) -> Any:
        if self._validate is None:
            return value
        try:
            return self._validate(value, by_alias=True, by_name=True)
        except Exception as error:
            return self._validate_again(value, error)

    def _validate_again(self, value: Any, first_error: Exception) -> Any:
        try:
            return models.validate_again(self._validate, self._schema, value, first_error)
        except Exception as error:  # a user's validator may raise anything
            raise self._mismatch(models.describe(error, self._name)) from None

    def _upgrade(self, value: Any, version: int) -> Any:
        if version > self.version:
            raise Mismatch(
                "unknown_version",
                f"the {self._name} has schema version {version}, and this code knows only up to "
                f"{self.version}. Run the newer code, then retry.",
            )
        for old, step in enumerate(self.steps[version - 1 :], version):
            try:
                value = step(value)
            except Exception as error:
                cause = f"{type(error).__name__}: {error}"
                raise self._mismatch(
                    f"upgrading the {self._name} from version {old} raised {cause}"
                ) from None
        return value

    def _mismatch(self, text: str) -> Mismatch:
        return Mismatch(f"invalid_{self._name}", text)


def _is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def _refuse_twins(annotation: Any) -> None:
    """A model travels as its fields, so a union cannot tell two with the same fields apart."""
    choices = typing.get_args(annotation)
    if _is_union(annotation):
        for first, second in itertools.combinations(choices, 2):
            if (fields := _field_types(first)) is not None and fields == _field_types(second):
                raise TypeError(
                    f"{first.__name__} and {second.__name__} have the same fields, so either would arrive as "
                    f"the first. Give each a field such as `kind: Literal['{second.__name__.lower()}']`."
                )
    for choice in choices:
        _refuse_twins(choice)


def _field_types(cls: Any) -> dict[str, Any] | None:
    if not isinstance(cls, type):
        return None
    if hasattr(cls, "model_fields"):
        return {name: (field.annotation, field.metadata) for name, field in cls.model_fields.items()}
    return {f.name: (f.type, []) for f in dataclasses.fields(cls)} if dataclasses.is_dataclass(cls) else None


def _upgrades_of(annotation: Any) -> tuple[Callable[[Any], Any], ...]:
    if typing.get_origin(annotation) is typing.Annotated:
        return _upgrades_of(typing.get_args(annotation)[0])
    if _is_union(annotation):
        choices = [choice for choice in typing.get_args(annotation) if choice is not types.NoneType]
        return _upgrades_of(choices[0]) if len(choices) == 1 else ()
    return getattr(annotation, UPGRADES, ())


@dataclass(frozen=True, slots=True)
class Signature:
    """What one handler takes and gives. For a batch handler, the shapes are those of one item."""

    kind: str
    options: HandlerOptions
    payload: Shape | None
    reply: Shape
    optional: bool
    """The payload has a default, which stands in for None."""
    is_async: bool
    item: Shape | None = None
    """What a generator yields."""


@functools.lru_cache(maxsize=4096)
def signature_of(method: Callable[..., Any]) -> Signature:
    options: HandlerOptions = getattr(method, MARK)
    label = f"the handler {method.__qualname__}"
    parameters = list(inspect.signature(method).parameters.values())[1:]
    if len(parameters) > 1 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise InvalidSpec(
            f"{label} must take one payload argument by position, or none. Group the rest in a model."
        )
    yields = inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method)
    if yields and options.batch_size:
        raise InvalidSpec(f"{label} is a generator, which a batch handler cannot be. Return a list.")
    try:
        hints = typing.get_type_hints(method, include_extras=True)
        takes = hints.get(parameters[0].name, Any) if parameters else None
        gives = hints.get("return", Any)
        if options.batch_size:
            takes, gives = _batch_items(takes, gives)
        item = next(iter(typing.get_args(gives)), Any)
        if yields:
            gives = list[item] | None  # type: ignore[valid-type]
        payload, reply = Shape(takes, "payload") if parameters else None, Shape(gives, "reply")
    except Exception as error:
        raise InvalidSpec(f"{label} has an annotation that cannot be used: {_first_line(error)}") from None
    optional = bool(parameters) and parameters[0].default is not inspect.Parameter.empty
    is_async = inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method)
    each = Shape(item, "reply") if yields else None
    return Signature(method.__name__, options, payload, reply, optional, is_async, each)


def _first_line(error: Exception) -> str:
    if isinstance(error, NameError):
        return f"{error}. Define or import it at the top level of the module."
    return str(error).split(". Set `arbitrary")[0].splitlines()[0]


def _batch_items(takes: Any, gives: Any) -> tuple[Any, Any]:
    if takes is not Any and list not in (takes, typing.get_origin(takes)):
        raise TypeError("a batch handler takes a list, as in `items: list[Item]`.")
    item = next(iter(typing.get_args(takes)), Any)
    if typing.get_origin(gives) is not list:
        return item, Any
    (result,) = typing.get_args(gives)
    replies = tuple(
        choice
        for choice in (typing.get_args(result) if _is_union(result) else (result,))
        if not (isinstance(choice, type) and issubclass(choice, BaseException))
    )
    return item, typing.Union[replies] if replies else Any  # noqa: UP007


@dataclass(frozen=True)
class Blueprint:
    """All that the runtime needs to know of an actor class."""

    handlers: dict[str, Signature]
    state: Shape | None
    new_state: Callable[[], Any]


@functools.lru_cache(maxsize=1024)
def blueprint_of(cls: Any) -> Blueprint:
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise InvalidSpec(f"{cls!r} is not an actor. Make it a subclass of bulkheads.Actor.")
    signatures = {kind: signature_of(method) for kind, method in handlers(cls).items()}
    if claimed := signatures.keys() & {"ctx", "state", "on_stop"}:
        raise InvalidSpec(f"{cls.__name__}.{claimed.pop()} cannot be a handler, since Actor claims the name.")
    state = _state_annotation(cls)
    try:
        return Blueprint(signatures, None if state is None else Shape(state, "state"), state)
    except Exception as error:
        raise InvalidSpec(f"{cls.__name__}.state cannot be stored: {_first_line(error)}") from None


def _state_annotation(cls: type) -> Any:
    for base in cls.__mro__:
        if (annotation := inspect.get_annotations(base).get("state")) is not None:
            # Only this annotation is resolved: the others may name types that exist for checkers alone.
            holder = types.SimpleNamespace(__annotations__={"state": annotation})
            try:
                return typing.get_type_hints(holder, vars(sys.modules[base.__module__]), vars(base))["state"]
            except Exception as error:
                raise InvalidSpec(f"{cls.__name__}.state cannot be stored: {_first_line(error)}") from None
    return None


def check_class(child: Child, cls: Any) -> Blueprint:
    """Raise `InvalidSpec` unless `cls` can be this child's actor."""
    try:
        blueprint = blueprint_of(cls)
    except InvalidSpec as error:
        raise InvalidSpec(f"child {child.name!r}: {error}") from None
    if blueprint.state and child.replicas > 1:
        raise InvalidSpec(
            f"child {child.name!r}: replicas = {child.replicas} cannot share the state that "
            f"{cls.__name__} declares. Use replicas = 1, or keep the state in another actor."
        )
    return blueprint


def _init_parameters(cls: Any) -> list[inspect.Parameter]:
    return (
        [] if cls.__init__ is object.__init__ else [*inspect.signature(cls.__init__).parameters.values()][1:]
    )


def take_settings(actor: Actor, args: dict[str, Any]) -> dict[str, Any]:
    """Set the attributes that the class lists in `__settings__`. Returns the arguments of `__init__`."""
    settings = args.keys() & getattr(actor, "__settings__", ())
    for key in settings:
        setattr(actor, key, args[key])
    if settings:
        settings -= {parameter.name for parameter in _init_parameters(type(actor))}
    return {key: value for key, value in args.items() if key not in settings}


def check_arguments(child: Child, cls: type) -> None:
    """Raise `InvalidSpec` unless `__init__` and `__settings__` take this child's `args`."""
    parameters = _init_parameters(cls)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names += getattr(cls, "__settings__", ())
    where = f"child {child.name!r}: {cls.__name__}.__init__"
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in child.args:
            if key not in names:
                raise InvalidSpec(f"{where} has no argument {key!r}. {suggest(key, names)}")
    for p in parameters:
        if p.name in names and p.default is p.empty and p.name not in child.args:
            raise InvalidSpec(f"{where} needs the argument {p.name!r}. Add it to args.")
