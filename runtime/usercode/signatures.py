"""What a handler takes and gives, read from its annotations."""

from __future__ import annotations

import collections.abc
import functools
import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...protocols.errors import InvalidSpec
from .annotations import hints_of, is_union, parameters_of, substitute
from .handlers import MARK, HandlerOptions, handlers, layers_of, marked_in, place_of
from .validator import Validator, validator_for

_EMPTY: Any = inspect.Parameter.empty
_STREAMS = tuple(
    getattr(collections.abc, prefix + name)
    for prefix in ("", "Async")
    for name in ("Iterable", "Iterator", "Generator")
)


@dataclass(frozen=True, slots=True)
class Signature:
    """What one handler takes and gives. For a batch handler, the shapes are those of one item."""

    kind: str
    options: HandlerOptions
    parameter: str
    payload: Validator | None
    reply: Validator
    default: Callable[[], Any] | None
    """Makes the payload that stands in for None, if the parameter has a default."""
    is_async: bool
    item: Validator | None = None
    """What it yields, if it is known to be a generator."""


@functools.lru_cache(maxsize=4096)
def signature_of(method: Any) -> Signature:
    """For a caller, which cannot tell from an inherited method what its type variables stand for."""
    place = place_of(method)
    assert place
    cls, kind = place
    if cls is None:
        return _signature(kind, [(object, getattr(method, "__func__", method))], None)
    return _signature(kind, _members(cls, kind), None)


def signatures_in(cls: type, bindings: dict[type, Any]) -> dict[str, Signature]:
    return {kind: _signature(kind, _members(cls, kind), bindings) for kind in handlers(cls)}


def _members(cls: type, kind: str) -> list[tuple[type, Any]]:
    """The method of this name, and those that it overrides as far as one that is marked."""
    found = []
    for base in cls.__mro__:
        if kind in vars(base):
            found.append((base, member := vars(base)[kind]))
            if marked_in(member, kind):
                break
    return found


def _signature(kind: str, members: list[tuple[type, Any]], bindings: dict[type, Any] | None) -> Signature:
    """Each part is taken from the first override or wrapper that states it."""
    marked: Any = marked_in(members[-1][1], kind) or members[-1][1]
    options: HandlerOptions = getattr(marked, MARK)
    layers = [
        (owner, layer) for owner, member in members for layer in layers_of(member, kind) if callable(layer)
    ]
    label = f"the handler {layers[-1][1].__qualname__ if hasattr(layers[-1][1], '__qualname__') else kind}"
    parameter = _payload_parameter(label, [layer for _, layer in layers])
    own = list(layers_of(members[0][1], kind))
    try:
        takes, gives = _annotations(layers, bindings)
        is_stream = (typing.get_origin(gives) or gives) in _STREAMS or any(map(_is_generator, own))
        if options.batch_size and not is_stream:
            takes, gives = _batch_items(takes, gives)
        takes, default = _with_default(takes, parameter.default if parameter else _EMPTY)
        item = None
        if is_stream:
            item = validator_for(each := next(iter(typing.get_args(gives)), Any), "reply")
            gives = list[each] | None  # type: ignore[valid-type]
        payload, reply = validator_for(takes, "payload") if parameter else None, validator_for(gives, "reply")
    except Exception as error:
        raise InvalidSpec(f"{label} has an annotation that cannot be used: {first_line(error)}") from None
    if is_stream and options.batch_size:
        raise InvalidSpec(f"{label} is a generator, which a batch handler cannot be. Return a list.")
    is_async = any(inspect.iscoroutinefunction(each) or inspect.isasyncgenfunction(each) for each in own)
    return Signature(
        kind, options, parameter.name if parameter else "", payload, reply, default, is_async, item
    )


def _is_generator(function: Any) -> bool:
    return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)


def _payload_parameter(label: str, layers: list[Any]) -> inspect.Parameter | None:
    for layer in [layer for layer in layers if inspect.isfunction(layer)] or layers:
        parameters = parameters_of(layer)
        if not any(p.kind is p.VAR_POSITIONAL for p in parameters):  # else it passes on what it is given
            break
    parameters = [p for p in parameters[1:] if p.kind is not p.VAR_KEYWORD or layer is layers[-1]]
    if len(parameters) > 1 or any(p.kind > p.POSITIONAL_OR_KEYWORD for p in parameters):
        raise InvalidSpec(
            f"{label} must take one payload argument by position, or none. Group the rest in a model."
        )
    return parameters[0] if parameters else None


def _annotations(layers: list[tuple[type, Any]], bindings: dict[type, Any] | None) -> tuple[Any, Any]:
    takes = gives = _EMPTY
    for owner, layer in layers:
        if inspect.isfunction(layer) and not hasattr(layer, "__wrapped__"):  # else they are only copied
            names = [p.name for p in parameters_of(layer) if p.kind <= p.POSITIONAL_OR_KEYWORD][1:2]
            hints = hints_of(layer, owner, [*names, "return"])
            if layer is not next(layer for _, layer in reversed(layers) if _ is owner):
                # A decorator's own say only that it passes on whatever it gets.
                hints = {key: hint for key, hint in hints.items() if not _says_nothing(hint)}
            hints = {key: substitute(hint, (bindings or {}).get(owner, {})) for key, hint in hints.items()}
            takes = hints.get(names[0], _EMPTY) if names and takes is _EMPTY else takes
            gives = hints.get("return", _EMPTY) if gives is _EMPTY else gives
    if typing.get_origin(gives) in (collections.abc.Awaitable, collections.abc.Coroutine):
        gives = typing.get_args(gives)[-1]
    return Any if takes is _EMPTY else takes, Any if gives is _EMPTY else gives


def _says_nothing(hint: Any) -> bool:
    return hint is Any or hint is object or isinstance(hint, typing.TypeVar)


def _with_default(takes: Any, default: Any) -> tuple[Any, Callable[[], Any] | None]:
    """A `Field` in the place of a default, or in `Annotated`, gives both rules and a default."""
    if _is_field(default):
        takes, default = typing.Annotated[takes, default], _EMPTY
    if default is not _EMPTY:
        return takes, lambda: default
    for field in filter(_is_field, reversed(getattr(takes, "__metadata__", ()))):
        if not field.is_required():
            return takes, functools.partial(field.get_default, call_default_factory=True, validated_data={})
    return takes, None


def _is_field(value: Any) -> bool:
    return type(value).__name__ == "FieldInfo" and hasattr(value, "is_required")


def first_line(error: Exception) -> str:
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
        for choice in (typing.get_args(result) if is_union(result) else (result,))
        if not (isinstance(choice, type) and issubclass(choice, BaseException))
    )
    return item, typing.Union[replies] if replies else Any  # noqa: UP007
