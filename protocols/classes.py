"""The classes that an annotation allows. A name on the wire chooses among them, and imports nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import typing
from collections.abc import Iterable, Iterator
from typing import Any

from .class_paths import name_of
from .instances import Header, kind_of

_OPEN = (dict, list, tuple, set, frozenset)
_OPEN_MODULES = ("collections", "collections.abc")


class Classes:
    def __init__(self, annotations: Iterable[Any]) -> None:
        self._named: dict[type, None] = {}
        self.is_open = False
        """Some part of it is `Any`, or a container that does not say what it holds."""
        seen: dict[int, Any] = {}  # holds each, so that its id is not reused
        waiting = list(annotations)
        while waiting:
            if id(annotation := waiting.pop()) not in seen:
                seen[id(annotation)] = annotation
                waiting += self._take(annotation)

    def _take(self, annotation: Any) -> Iterable[Any]:
        """Returns the annotations inside it."""
        origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
        if origin is typing.Annotated:
            return arguments[:1]
        if origin is typing.Literal:
            return map(type, arguments)
        if origin is not None:
            is_container = _is_container(origin)
            self.is_open |= is_container and not arguments
            return arguments if is_container else (origin, *arguments)
        if isinstance(annotation, typing.TypeVar):
            return [annotation.__bound__] if annotation.__bound__ else annotation.__constraints__ or [Any]
        if annotation is Any or annotation is object or _is_container(annotation):
            self.is_open = True
        elif isinstance(annotation, type):
            if kind_of(annotation):
                self._named[annotation] = None
            return annotations_of(annotation)
        elif isinstance(annotation, dataclasses.InitVar):
            return [annotation.type]
        return [
            getattr(annotation, name) for name in ("__value__", "__supertype__") if hasattr(annotation, name)
        ]

    def __bool__(self) -> bool:
        return bool(self._named)

    def find(self, header: Header) -> type | None:
        """By its full name, or else by its own, so that a class may move or each side have a copy."""
        known = [cls for cls in self._with_subclasses() if kind_of(cls) == header.kind]
        for short in (str, _without_parameters, _bare):
            wanted = short(header.name)
            found = [cls for cls in known if short(name_of(cls)) == wanted]
            if short is _bare:
                found = [cls for cls in found if name_of(cls) not in header.bases]
            if found:
                return found[0]
        return None

    def base_of(self, header: Header) -> type | None:
        """The allowed class that it derives from, if there is one."""
        bases = set(map(_bare, header.bases))
        return next((cls for cls in self._named if _bare(name_of(cls)) in bases), None)

    def _with_subclasses(self) -> Iterator[type]:
        found = list(self._named)
        for cls in found:
            yield cls
            # The newest first, as when a notebook's cell is run again.
            found += type.__subclasses__(cls)[::-1]


def annotations_of(cls: Any) -> list[Any]:
    """Of the fields of a model, dataclass, named tuple or `TypedDict`."""
    if (fields := getattr(cls, "__pydantic_fields__", None)) is not None:
        if not cls.__pydantic_complete__ and hasattr(cls, "model_rebuild"):
            cls.model_rebuild(raise_errors=False)
            fields = cls.__pydantic_fields__
        takes_extras = getattr(cls, "model_config", {}).get("extra") == "allow"
        return [field.annotation for field in fields.values()] + [Any] * takes_extras
    if dataclasses.is_dataclass(cls) or hasattr(cls, "_fields") or hasattr(cls, "__required_keys__"):
        with contextlib.suppress(Exception):  # they may name types that exist for checkers alone
            hints = typing.get_type_hints(cls).values()
            return [hint for hint in hints if typing.get_origin(hint) is not typing.ClassVar] or [Any]
        return [Any]
    return []


def _is_container(cls: Any) -> bool:
    return isinstance(cls, type) and (cls in _OPEN or cls.__module__ in _OPEN_MODULES)


def _without_parameters(name: str) -> str:
    return name.partition("[")[0]


def _bare(name: str) -> str:
    return _without_parameters(name).rpartition(":")[2].rpartition(".")[2]
