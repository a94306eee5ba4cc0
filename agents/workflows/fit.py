"""Whether what one stage gives is what the next takes. Results travel as data, so this goes by shape."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import functools
import operator
import types
import typing
from typing import Any

from pydantic import BaseModel, BeforeValidator, JsonValue, PlainValidator, RootModel, WrapValidator

Fields = dict[str, tuple[Any, bool]]
"""Each field's type, and whether it is required."""

Pairs = tuple[tuple[Any, Any], ...]
"""The pairs of types that are being compared further up, which a recursive type meets again."""

_MAX_DEPTH = 12
_CONVERTERS = (BeforeValidator, PlainValidator, WrapValidator)


def fields_of(annotation: Any) -> Fields | None:
    annotation = _bare(annotation)
    if not isinstance(cls := typing.get_origin(annotation) or annotation, type):
        return None
    if issubclass(cls, BaseModel):
        converted = _converted(cls)
        return {
            name: (Any if {name, "*"} & converted else field.rebuild_annotation(), field.is_required())
            for name, field in cls.model_fields.items()
        }
    if dataclasses.is_dataclass(cls):
        missing = dataclasses.MISSING
        needed = {
            f.name: f.init and f.default is f.default_factory is missing for f in dataclasses.fields(cls)
        }
    elif (required := getattr(cls, "__required_keys__", None)) is not None:
        needed = {name: name in required for name in cls.__annotations__}
    else:
        return None
    try:
        hints = typing.get_type_hints(cls, include_extras=True)
    except NameError:
        hints = {}
    given = dict(zip(getattr(cls, "__parameters__", ()), typing.get_args(annotation), strict=False))
    return {
        name: (
            given.get(hint, hint) if isinstance(hint := hints.get(name, Any), typing.TypeVar) else hint,
            is_needed and typing.get_origin(hint) is not typing.NotRequired,
        )
        for name, is_needed in needed.items()
    }


def _converted(model: type[BaseModel]) -> set[str]:
    """The fields whose own validators see the value first, and so may take any type."""
    validators = model.__pydantic_decorators__.field_validators.values()
    return {name for found in validators if found.info.mode != "after" for name in found.info.fields}


def choices_of(annotation: Any) -> tuple[Any, ...]:
    annotation = _bare(annotation)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return sum(map(choices_of, typing.get_args(annotation)), ()) if is_union else (annotation,)


def is_open(annotation: Any) -> bool:
    """Nothing can be known of it until it runs."""
    return (bare := _bare(annotation)) in (Any, object) or isinstance(
        bare, typing.TypeVar | typing.ForwardRef | str
    )


def without_none(annotation: Any) -> Any:
    """What can be passed on, since a result of None ends the run."""
    choices = choices_of(annotation)
    kept = [choice for choice in choices if choice is not types.NoneType]
    return functools.reduce(operator.or_, kept) if 0 < len(kept) < len(choices) else annotation


def item_of(annotation: Any) -> Any:
    """Of a batch's list. Among its results, an exception stands for an item that failed."""
    choices = choices_of(next(iter(typing.get_args(annotation)), Any))
    kept = [c for c in choices if not (isinstance(c, type) and issubclass(c, BaseException))]
    return functools.reduce(operator.or_, kept or [Any])


def is_mapping(annotation: Any) -> bool:
    outer = typing.get_origin(annotation) or annotation
    return isinstance(outer, type) and issubclass(outer, collections.abc.Mapping) and not fields_of(outer)


def _is_collection(annotation: Any) -> bool:
    outer = typing.get_origin(annotation) or annotation
    others = (str, bytes, bytearray, collections.abc.Mapping)
    return (
        isinstance(outer, type)
        and issubclass(outer, collections.abc.Iterable)
        and not issubclass(outer, others)
    )


def describe(annotation: Any) -> str:
    is_plain = isinstance(annotation, type) and not typing.get_args(annotation)
    return annotation.__name__ if is_plain else str(annotation).replace("typing.", "")


def misfit(gives: Any, takes: Any, above: Pairs = ()) -> str | None:
    """Why a value of the first type may not do for the second, or None if it will."""
    if is_open(gives) or is_open(takes) or (gives, takes) in above or len(above) > _MAX_DEPTH:
        return None
    for given in choices_of(gives):
        reasons = [_misfit(given, taken, (*above, (gives, takes))) for taken in choices_of(takes)]
        if all(reasons):
            return reasons[0]
    return None


def _misfit(gives: Any, takes: Any, above: Pairs) -> str | None:
    if gives == takes or is_open(gives) or is_open(takes):
        return None
    plain = f"{describe(gives)} is not {describe(takes)}"
    has, needs = fields_of(gives), fields_of(takes)
    if needs is not None:
        if has is None:
            return None if is_mapping(gives) else plain
        if getattr(takes, "model_config", {}).get("extra") == "forbid" and (extra := has.keys() - needs):
            return f"it forbids the field {min(extra)!r}"
        return _misfit_fields(has, needs, above)
    if has is not None:
        return None if is_mapping(takes) else plain
    if (values := _values(gives)) is not None:
        allowed = _values(takes)
        fits = all(not _misfit(type(v), takes, above) if allowed is None else v in allowed for v in values)
        return None if fits else plain
    if all(map(_is_collection, (gives, takes))) or all(map(is_mapping, (gives, takes))):
        ours, theirs = ([item for item in typing.get_args(a) if item is not ...] for a in (gives, takes))
        if not is_mapping(gives) and 1 in (len(ours), len(theirs)):  # a tuple's items against a list's
            ours, theirs = ours * len(theirs), theirs * len(ours)
        return next(filter(None, (misfit(a, b, above) for a, b in zip(ours, theirs, strict=False))), None)
    outer, other = typing.get_origin(gives) or gives, typing.get_origin(takes) or takes
    if isinstance(outer, type) and isinstance(other, type):
        return None if issubclass(outer, other) or (outer, other) == (int, float) else plain
    return plain


def _misfit_fields(has: Fields, needs: Fields, above: Pairs) -> str | None:
    for name, (wanted, is_required) in needs.items():
        if name not in has and is_required:
            return f"it has no field {name!r}"
        if name in has and (why := misfit(has[name][0], wanted, above)):
            return f"in the field {name!r}, {why}"
    return "they have no field in common" if needs and has.keys().isdisjoint(needs) else None


def _values(annotation: Any) -> list[Any] | None:
    if typing.get_origin(annotation) is typing.Literal:
        return [getattr(value, "value", value) for value in typing.get_args(annotation)]
    is_enum = isinstance(annotation, enum.EnumMeta)
    return [member.value for member in annotation] if is_enum else None


def _bare(annotation: Any) -> Any:
    if annotation is JsonValue:
        return Any
    if typing.get_origin(annotation) in (typing.Annotated, typing.Required, typing.NotRequired):
        inner, *notes = typing.get_args(annotation)
        return Any if any(isinstance(note, _CONVERTERS) for note in notes) else _bare(inner)
    if isinstance(annotation, type) and issubclass(annotation, RootModel):
        return _bare(annotation.model_fields["root"].annotation)
    for wrapped in ("__supertype__", "__value__"):  # a NewType, and an alias
        if hasattr(annotation, wrapped):
            return _bare(getattr(annotation, wrapped))
    return types.NoneType if annotation is None else annotation
