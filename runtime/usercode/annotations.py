"""Read annotations. Only those that are asked for are evaluated: others may name types for checkers alone."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import types
import typing
from collections.abc import Collection
from typing import Any

if sys.version_info >= (3, 14):
    from annotationlib import Format, get_annotations

    _annotations_of = functools.partial(get_annotations, format=Format.FORWARDREF)
    _signature_of = functools.partial(inspect.signature, annotation_format=Format.FORWARDREF)
else:
    _annotations_of, _signature_of = inspect.get_annotations, inspect.signature

Bindings = dict[Any, Any]
"""What each type variable stands for."""


def parameters_of(function: Any) -> list[inspect.Parameter]:
    """Its own, and not those of a function that it wraps."""
    return list(_signature_of(function, follow_wrapped=False).parameters.values())


def hints_of(function: Any, owner: type, names: Collection[str]) -> dict[str, Any]:
    scope = {parameter.__name__: parameter for parameter in getattr(function, "__type_params__", ())}
    return _evaluate(function, names, function.__globals__, _scope_of(owner) | scope)


def is_annotated(cls: type, name: str) -> bool:
    return any(name in _annotations_of(base) for base in cls.__mro__)


def annotation_in(cls: type, name: str) -> Any:
    """In this very class, or None."""
    module = getattr(sys.modules.get(cls.__module__), "__dict__", {})
    return _evaluate(cls, [name], module, _scope_of(cls)).get(name)


def _scope_of(cls: type) -> dict[str, Any]:
    """Its inner classes and type parameters. A method that is named `list` must not hide the built-in."""
    inner = {name: member for name, member in vars(cls).items() if isinstance(member, type)}
    return inner | {parameter.__name__: parameter for parameter in vars(cls).get("__type_params__", ())}


def _evaluate(owner: Any, names: Collection[str], module: Any, scope: Any) -> dict[str, Any]:
    wanted = {name: annotation for name, annotation in _annotations_of(owner).items() if name in names}
    holder = types.SimpleNamespace(__annotations__=wanted)
    return typing.get_type_hints(holder, module, scope, include_extras=True) if wanted else {}


def is_union(annotation: Any) -> bool:
    return typing.get_origin(annotation) in (typing.Union, types.UnionType)


def bindings_of(cls: type) -> dict[type, Bindings]:
    """For each generic base of a class."""
    found: dict[type, Bindings] = {}
    for heir in cls.__mro__:
        for base in vars(heir).get("__orig_bases__", ()):
            if (origin := typing.get_origin(base)) and (variables := getattr(origin, "__parameters__", ())):
                given = (substitute(argument, found.get(heir, {})) for argument in typing.get_args(base))
                found.setdefault(origin, dict(zip(variables, given, strict=False)))
    return found


def substitute(annotation: Any, bindings: Bindings) -> Any:
    if not bindings:
        return annotation
    if isinstance(annotation, typing.TypeVar):
        return bindings.get(annotation, annotation)
    if isinstance(annotation, type):  # a generic model is a class even while it has type variables
        variables = getattr(annotation, "__pydantic_generic_metadata__", {}).get("parameters")
        return annotation[tuple(bindings.get(v, v) for v in variables)] if variables else annotation  # type: ignore[index]
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if not arguments or origin is typing.Literal:
        return annotation
    if origin is typing.Annotated:
        return typing.Annotated[(substitute(arguments[0], bindings), *arguments[1:])]
    given = tuple(substitute(argument, bindings) for argument in arguments)
    return functools.reduce(operator.or_, given) if is_union(annotation) else origin[given]


def has_type_variable(annotation: Any) -> bool:
    return isinstance(annotation, typing.TypeVar) or any(map(has_type_variable, typing.get_args(annotation)))
