"""Find the keys that validation dropped, by comparing plain data with what was made of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import Any

from . import validators
from .validators import Schema

_CONTAINERS = frozenset({dict, list, tuple})
_TABLES = ("model", "dataclass", "typed-dict", "definition-ref")


class _Keys:
    """Of one model or dataclass."""

    def __init__(self, node: Schema) -> None:
        *outer, inner = validators.layers_of(node)
        *before, table = validators.layers_of(inner["schema"])
        # Code that sees the input first may read a key that is no field.
        has_code = (
            before or inner.get("custom_init") or any(each["type"] != "function-after" for each in outer)
        )
        self.drops = not (has_code or _has_own_rule(inner))
        self.fields: dict[Any, str] = {}
        """The field that each known key gives. It is "" unless the field is made of that key alone."""
        for computed in table.get("computed_fields", ()):
            self.fields[computed["property_name"]] = self.fields[computed.get("alias")] = ""
        self.flat = set(self.fields)
        """The known keys that hold no table."""
        for name, field in validators.fields_in(table).items():
            paths = validators.alias_paths(field)
            own = {name: name} | {path[0]: name if len(path) == 1 else "" for path in paths}
            self.fields |= dict.fromkeys(own, "") if has_code or validators.has_users_code(field) else own
            if not any(part.get("type") in _TABLES for part in validators.nodes_of(field)):
                self.flat |= own.keys()


def _has_own_rule(node: Schema) -> bool:
    return "extra_fields_behavior" in node.get("config", {})


class DroppedKeys:
    """For one annotation. A path has `[]` for every item of a list, so that one mistake has one path."""

    def __init__(self, schema: Schema) -> None:
        self._keys: dict[type, _Keys] = {}
        self._has_typed_dicts = False
        if validators.has_users_code(schema):  # it may have moved anything
            return
        for node in validators.nodes_of(schema):
            cls = validators.class_of(node)
            if cls and cls not in self._keys and not getattr(cls, "__pydantic_root_model__", False):
                self._keys[cls] = _Keys(node)
            self._has_typed_dicts |= node.get("type") == "typed-dict" and not _has_own_rule(node)

    def __bool__(self) -> bool:
        return self._has_typed_dicts or any(keys.drops for keys in self._keys.values())

    def find(self, given: Any, made: Any) -> Iterator[str] | tuple[()]:
        if type(given) is dict and (keys := self._keys.get(type(made))) and keys.flat.issuperset(given):
            return ()  # the usual case, without a walk
        return self._walk(given, made, "")

    def _walk(self, given: Any, made: Any, path: str) -> Iterator[str]:
        if made is given or type(given) not in _CONTAINERS:  # what `Any` took is not entered, however deep
            return
        keys = self._keys.get(type(made))
        if keys is None and getattr(made, "__pydantic_root_model__", False):
            yield from self._walk(given, made.root, path)
        elif type(given) is not dict:
            if isinstance(made, list | tuple | deque) and len(made) == len(given):
                yield from self._walk_each(given, made, path)
        elif keys and not keys.flat.issuperset(given):
            for key, part in given.items():
                if name := keys.fields.get(key):
                    yield from self._walk(part, getattr(made, name, None), f"{path}.{key}")
                elif keys.drops and key not in keys.fields:
                    yield f"{path}.{key}"
        elif isinstance(made, dict) and self._has_typed_dicts and made.keys() <= given.keys():
            for key, part in given.items():
                yield from self._walk(part, made[key], f"{path}.{key}") if key in made else [f"{path}.{key}"]
        elif isinstance(made, dict) and len(made) == len(given):
            yield from self._walk_each(given.values(), made.values(), path)

    def _walk_each(self, given: Any, made: Any, path: str) -> Iterator[str]:
        for part, result in zip(given, made, strict=True):
            if type(part) in _CONTAINERS:
                yield from self._walk(part, result, f"{path}[]")
