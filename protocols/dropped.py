"""Find the keys that validation dropped, by comparing plain data with what was made of it."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Iterator
from typing import Any

from . import validators
from .models import layout_of
from .paths import is_record_class
from .validators import Schema

_CONTAINERS = frozenset({dict, list, tuple})


class DroppedKeys:
    """For one annotation. A path has `[]` for every item of a list, so that one mistake has one path."""

    def __init__(self, *, has_typed_dicts: bool) -> None:
        self._has_typed_dicts = has_typed_dicts

    @classmethod
    def under(cls, schema: Schema) -> DroppedKeys | None:
        """None if it drops none, or none without saying so."""
        tables = [
            node for node in validators.nodes_of(schema) if node.get("type") in _TABLES and _drops(node)
        ]
        return cls(has_typed_dicts=any(node["type"] == "typed-dict" for node in tables)) if tables else None

    def find(self, given: Any, made: Any) -> Iterator[str]:
        if type(given) is dict and (keys := keys_of(made.__class__)) and given.keys() <= keys.flat:
            return iter(())  # the usual case, without a walk
        return self._walk(given, made, "")

    def _walk(self, given: Any, made: Any, path: str) -> Iterator[str]:
        while getattr(made, "__pydantic_root_model__", False) and made is not given:
            made = made.root
        if made is given or type(given) not in _CONTAINERS:  # what `Any` took is not entered, however deep
            return
        if type(given) is not dict:
            if isinstance(made, list | tuple | deque) and len(made) == len(given):
                for part, result in zip(given, made, strict=True):
                    if type(part) in _CONTAINERS:
                        yield from self._walk(part, result, f"{path}[]")
        elif keys := keys_of(made.__class__):
            for key, part in given.items():
                if name := keys.fields.get(key):
                    yield from self._walk(part, getattr(made, name, None), f"{path}.{key}")
                elif keys.drops and key not in keys.fields:
                    yield f"{path}.{key}"
        elif isinstance(made, dict) and len(made) >= len(given) and not self._has_typed_dicts:
            for part, result in zip(given.values(), made.values(), strict=False):
                yield from self._walk(part, result, f"{path}[]")
        elif isinstance(made, dict):
            for key, part in given.items():
                if key in made:
                    yield from self._walk(part, made[key], f"{path}.{key}")
                elif self._has_typed_dicts and made.keys() < given.keys():  # else its keys were converted
                    yield f"{path}.{key}"


_TABLES = ("model", "dataclass", "typed-dict")


def _drops(node: Schema) -> bool:
    """Whether it has no rule of its own, and no code that might read a key that is no field."""
    has_code = node.get("custom_init") or node.get("schema", {}).get("type", "").startswith("function-")
    return not (has_code or "extra_fields_behavior" in node.get("config", {}))


class Keys:
    """Of one model or dataclass."""

    def __init__(self, cls: Any) -> None:
        layout = layout_of(cls)
        *outer, inner = validators.layers_of(layout.node)
        self.drops = _drops(inner) and all(layer["type"] == "function-after" for layer in outer)
        computed = getattr(cls, "__pydantic_computed_fields__", {})
        self.fields: dict[Any, str] = dict.fromkeys(
            [*computed, *(each.alias for each in computed.values())], ""
        )
        """The field that each key gives, or "" for a key that is known and gives none whole."""
        flat = set(self.fields)
        for name, field in layout.fields.items():
            alias = field.get("validation_alias") or []
            paths = (
                [[alias]]
                if isinstance(alias, str)
                else [alias]
                if alias and type(alias[0]) is not list
                else alias
            )
            own = {name: name} | {path[0]: name if len(path) == 1 else "" for path in paths}
            self.fields |= own
            if not any(
                node.get("type") in (*_TABLES, "definition-ref") for node in validators.nodes_of(field)
            ):
                flat |= own.keys()
        self.flat = frozenset(flat)
        """The known keys that hold no table."""


@functools.lru_cache(maxsize=1024)
def keys_of(cls: Any) -> Keys | None:
    return Keys(cls) if is_record_class(cls) and not getattr(cls, "__pydantic_root_model__", False) else None
