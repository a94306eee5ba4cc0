"""Whether what one stage gives is what the next takes. Results travel as data, so this goes by shape."""

from __future__ import annotations

import collections.abc
import dataclasses
import enum
import types
import typing
from typing import Any

from pydantic import BaseModel

Fields = dict[str, tuple[Any, bool]]
"""Each field's type, and whether it is required."""

_MAX_DEPTH = 12
_COLLECTIONS = (list, set, frozenset, tuple, collections.abc.Sequence, collections.abc.Iterable)
_MAPPINGS = (dict, collections.abc.Mapping)


def fields_of(annotation: Any) -> Fields | None:
    if not isinstance(annotation := _bare(annotation), type):
        return None
    if issubclass(annotation, BaseModel):
        return {
            name: (field.annotation, field.is_required()) for name, field in annotation.model_fields.items()
        }
    if dataclasses.is_dataclass(annotation):
        hints = typing.get_type_hints(annotation)
        return {
            field.name: (hints[field.name], field.default is field.default_factory is dataclasses.MISSING)
            for field in dataclasses.fields(annotation)
        }
    if (required := getattr(annotation, "__required_keys__", None)) is not None:
        return {name: (hint, name in required) for name, hint in typing.get_type_hints(annotation).items()}
    return None


def choices_of(annotation: Any) -> tuple[Any, ...]:
    annotation = _bare(annotation)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return tuple(map(_bare, typing.get_args(annotation))) if is_union else (annotation,)


def is_open(annotation: Any) -> bool:
    """Nothing can be known of it until it runs."""
    return _bare(annotation) in (Any, object) or isinstance(annotation, typing.TypeVar)


def is_mapping(annotation: Any) -> bool:
    return (typing.get_origin(annotation) or annotation) in _MAPPINGS


def describe(annotation: Any) -> str:
    is_plain = isinstance(annotation, type) and not typing.get_args(annotation)
    return annotation.__name__ if is_plain else str(annotation).replace("typing.", "")


def misfit(gives: Any, takes: Any, depth: int = 0) -> str | None:
    """Why a value of the first type may not do for the second, or None if it will."""
    if is_open(gives) or is_open(takes) or depth > _MAX_DEPTH:
        return None
    for given in choices_of(gives):
        reasons = [_misfit(given, taken, depth + 1) for taken in choices_of(takes)]
        if all(reasons):
            return reasons[0]
    return None


def _misfit(gives: Any, takes: Any, depth: int) -> str | None:
    if gives == takes or is_open(gives) or is_open(takes):
        return None
    plain = f"{describe(gives)} is not {describe(takes)}"
    has, needs = fields_of(gives), fields_of(takes)
    if needs is not None:
        return (None if is_mapping(gives) else plain) if has is None else _misfit_fields(has, needs, depth)
    if has is not None:
        return None if is_mapping(takes) else plain
    if (values := _values(gives)) is not None:
        allowed = _values(takes)
        fits = all(not _misfit(type(v), takes, depth) if allowed is None else v in allowed for v in values)
        return None if fits else plain
    outer, other = typing.get_origin(gives) or gives, typing.get_origin(takes) or takes
    for family in (_COLLECTIONS, _MAPPINGS):
        if outer in family and other in family:
            pairs = zip(typing.get_args(gives), typing.get_args(takes), strict=False)
            return next(filter(None, (misfit(a, b, depth) for a, b in pairs if ... not in (a, b))), None)
    if isinstance(outer, type) and isinstance(other, type):
        return None if issubclass(outer, other) or (outer, other) == (int, float) else plain
    return plain


def _misfit_fields(has: Fields, needs: Fields, depth: int) -> str | None:
    for name, (wanted, is_required) in needs.items():
        if name not in has and is_required:
            return f"it has no field {name!r}"
        if name in has and (why := misfit(has[name][0], wanted, depth)):
            return f"in the field {name!r}, {why}"
    return "they have no field in common" if needs and has.keys().isdisjoint(needs) else None


def _values(annotation: Any) -> list[Any] | None:
    if typing.get_origin(annotation) is typing.Literal:
        return [getattr(value, "value", value) for value in typing.get_args(annotation)]
    is_enum = isinstance(annotation, enum.EnumMeta)
    return [member.value for member in annotation] if is_enum else None


def _bare(annotation: Any) -> Any:
    if typing.get_origin(annotation) is typing.Annotated:
        return _bare(typing.get_args(annotation)[0])
    return types.NoneType if annotation is None else getattr(annotation, "__supertype__", annotation)
