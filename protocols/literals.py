"""Put enum members back where a `Literal` names them.

In plain data an enum is its value. pydantic makes a member of that for a field typed as the enum, but for
`Literal[Colour.RED]` it takes only the member itself. So this follows a core schema through the data.
"""

from __future__ import annotations

import enum
import itertools
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .validators import alias_paths

Schema = Mapping[str, Any]

_COLLECTIONS = (list, tuple, set, frozenset, deque)
_WRAPPED = ("schema", "python_schema", "lax_schema", "arguments_schema")


class Restored(NamedTuple):
    data: Any
    members: int = 0
    """How many were put back."""
    misfits: int = 0
    """How many literals and required fields the data lacks. It tells the choices of a union apart."""


def restore_members(schema: Schema, data: Any) -> Restored:
    """`data` is not changed, and what does not fit is left for the validator to refuse."""
    return _Walk().restore(schema, data)


class _Walk:
    def __init__(self) -> None:
        self._definitions: dict[str, Schema] = {}
        self._chosen: dict[tuple[int, int], Restored] = {}
        """Without it, a recursive union would take time exponential in the data's depth."""

    def restore(self, schema: Schema | None, data: Any) -> Restored:
        if schema is None:
            return Restored(data)
        match schema.get("type"):  # a parameter has none
            case "literal":
                return _member(schema["expected"], data)
            case "definitions":
                self._definitions.update((found["ref"], found) for found in schema["definitions"])
            case "definition-ref":
                return self.restore(self._definitions.get(schema["schema_ref"]), data)
            case "nullable" if data is None:
                return Restored(data)
            case "union":
                return self._choose(
                    schema, (c[0] if type(c) is tuple else c for c in schema["choices"]), data
                )
            case "tagged-union":
                return self._choose(schema, schema["choices"].values(), data)
            case "chain":
                return self._choose(schema, schema["steps"], data)
            case "model-fields" | "typed-dict":
                return self._fields(schema["fields"], data, schema.get("extras_schema"))
            case "dataclass-args":
                return self._fields({field["name"]: field for field in schema["fields"]}, data, None)
            case "arguments":
                return self._items(schema["arguments_schema"], data)
            case "named-tuple":
                return self._items(schema["fields"], data)
            case "tuple" if "variadic_item_index" not in schema:
                return self._items(schema["items_schema"], data)
            case "tuple":
                return self._items(itertools.repeat(schema["items_schema"][-1]), data)
        if "items_schema" in schema:
            return self._items(itertools.repeat(schema["items_schema"]), data)
        if "keys_schema" in schema or "values_schema" in schema:
            return self._entries(schema, data)
        return self.restore(next((schema[key] for key in _WRAPPED if key in schema), None), data)

    def _choose(self, union: Schema, choices: Iterable[Schema], data: Any) -> Restored:
        if (key := (id(union), id(data))) not in self._chosen:
            tried = (self.restore(choice, data) for choice in choices)
            self._chosen[key] = min(tried, key=lambda found: (found.misfits, -found.members))
        return self._chosen[key]

    def _items(self, schemas: Iterable[Schema], data: Any) -> Restored:
        if not isinstance(data, _COLLECTIONS):
            return Restored(data, misfits=1)
        padded = itertools.chain(schemas, itertools.repeat(None))
        parts = [self.restore(schema, item) for schema, item in zip(padded, data, strict=False)]
        items = [part.data for part in parts]
        base = next(base for base in _COLLECTIONS if isinstance(data, base))
        return _joined(deque(items, data.maxlen) if isinstance(data, deque) else base(items), parts)

    def _entries(self, schema: Schema, data: Any) -> Restored:
        if not isinstance(data, dict):
            return Restored(data, misfits=1)
        keys = [self.restore(schema.get("keys_schema"), key) for key in data]
        values = [self.restore(schema.get("values_schema"), value) for value in data.values()]
        return _joined({k.data: v.data for k, v in zip(keys, values, strict=True)}, keys + values)

    def _fields(self, fields: Mapping[str, Schema], data: Any, extras: Schema | None) -> Restored:
        if type(data) is not dict:
            return Restored(data, misfits=1)
        by_key, missing = {}, 0
        for name, field in fields.items():
            keys = [key for key in (name, *_aliases(field)) if key in data]
            by_key.update(dict.fromkeys(keys, field["schema"]))
            missing += not keys and field.get("required", True) and field["schema"]["type"] != "default"
        parts = {key: self.restore(by_key.get(key, extras), value) for key, value in data.items()}
        return _joined({key: part.data for key, part in parts.items()}, list(parts.values()), missing)


def _aliases(field: Schema) -> list[str]:
    return [path[0] for path in alias_paths(field) if len(path) == 1]


def _member(expected: list[Any], data: Any) -> Restored:
    if any(type(choice) is type(data) and choice == data for choice in expected):
        return Restored(data)
    for choice in expected:
        if isinstance(choice, enum.Enum) and type(choice.value) is type(data) and choice.value == data:
            return Restored(choice, members=1)
    return Restored(data, misfits=1)


def _joined(data: Any, parts: list[Restored], misfits: int = 0) -> Restored:
    return Restored(data, sum(part.members for part in parts), misfits + sum(part.misfits for part in parts))
