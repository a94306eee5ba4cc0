"""Notice a misspelt key in a payload, which pydantic would drop while its field took the default.

A key is suspect if it was dropped from a table that also left a field out. Other unknown keys are no sign
of a mistake, since a subscriber or an older handler may want only part of a payload.

This only compares the input with what was made of it. Validating with `extra="forbid"` would change the
result wherever a union or a validator absorbs the error.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
import unicodedata
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from .models import is_model, path_of

_SHORTEST_WITH_A_SLIP = 3
_CONTAINERS = frozenset({dict, list, tuple})
_CLASSES = ("model", "dataclass", "typed-dict")
_TABLES = (*_CLASSES, "model-fields", "dataclass-args", "definition-ref")


class Suspect(NamedTuple):
    path: str
    left_out: list[str]
    meant: str | None
    """The field that it is one slip away from, if there is one."""


class _Table:
    """The keys of one model, dataclass or `TypedDict`, from its part of a core schema."""

    def __init__(self, node: dict[str, Any]) -> None:
        self.has_own_rule = "extra_fields_behavior" in node.get("config", {})
        self.reads_other_keys = bool(node.get("custom_init"))
        while "schema" in node:
            self.reads_other_keys |= node["type"] == "function-before"
            node = node["schema"]
        fields = node.get("fields", {})  # a class with a schema of its own making may have none
        fields = fields if isinstance(fields, dict) else {field["name"]: field for field in fields}
        self.names = {key: name for name, field in fields.items() for key in (*_aliases(field)[0], name)}
        """The field that each key gives."""
        self.known = {*self.names, *(key for field in fields.values() for key in _aliases(field)[1])}
        for field in node.get("computed_fields", ()):
            self.known |= {field["property_name"], field.get("alias", field["property_name"])}
        self.optional = {
            name
            for name, field in fields.items()
            if field.get("init", True)
            and (field["schema"]["type"] == "default" or field.get("required") is False)
        }


class Speller:
    """For one annotation."""

    def __init__(self, schema: Any) -> None:
        nodes = [
            node for node in _nodes(schema) if node.get("type") in _CLASSES and not node.get("root_model")
        ]
        tables = [(node, _Table(node)) for node in nodes]
        self._classes = {node["cls"]: table for node, table in tables if node["type"] != "typed-dict"}
        self._typed_dicts = [table for node, table in tables if node["type"] == "typed-dict"]
        self._known = {key for _, table in tables for key in table.known}
        self._may_fill = any(map(_may_fill, _nodes(schema)))
        self.is_needed = any(table.optional and not table.has_own_rule for _, table in tables)

    def suspects(self, given: Any, made: Any) -> list[Suspect]:
        found: list[Suspect] = []
        self._walk(given, made, (), found)
        return found

    def _walk(self, given: Any, made: Any, steps: tuple[Any, ...], found: list[Suspect]) -> None:
        while not (table := self._classes.get(type(made))) and getattr(
            made, "__pydantic_root_model__", False
        ):
            made = made.root
        if made is given or type(given) not in _CONTAINERS:  # what `Any` took is not entered, however deep
            return
        if type(given) is dict:
            table = table or self._typed_dict(given, made)
            if table and not given.keys() <= table.known:
                found += self._dropped(table, given, made, steps)
        if not _CONTAINERS.isdisjoint(map(type, given.values() if type(given) is dict else given)):
            for step, part, result in _pairs(table, given, made):
                if type(part) in _CONTAINERS:
                    self._walk(part, result, (*steps, step), found)

    def _typed_dict(self, given: dict[Any, Any], made: Any) -> _Table | None:
        """A `TypedDict` leaves no mark on its result, so this is the one that fits best."""
        if not (self._typed_dicts and isinstance(made, dict)) or given.keys() <= made.keys():
            return None
        fitting = (table for table in self._typed_dicts if made.keys() <= table.known)
        return max(fitting, key=lambda table: len(table.known & given.keys()), default=None)

    def _dropped(self, table: _Table, given: dict[Any, Any], made: Any, steps: Any) -> Iterator[Suspect]:
        unset = table.optional - {table.names.get(key) for key in given}
        if self._may_fill:
            unset = {name for name in unset if _took_default(made, name)}
        left_out = [key for key, name in table.names.items() if name in unset]
        for key in given if left_out and not table.has_own_rule else ():
            if key not in table.known:
                # A validator may have reordered a list, so another class's key is never refused.
                meant = None if key in self._known else _meant(str(key), left_out)
                if meant or not table.reads_other_keys:
                    yield Suspect(path_of((*steps, key)), left_out, meant)


def _pairs(table: _Table | None, given: Any, made: Any) -> Iterable[tuple[Any, Any, Any]]:
    """Each step into `given`, the part that is there, and what became of it."""
    if type(given) is not dict:
        if isinstance(made, set | frozenset) and made:  # the order is lost, so the emptiest stands for all
            made = [min(made, key=lambda each: len(getattr(each, "model_fields_set", ())))] * len(given)
        is_aligned = isinstance(made, list | tuple | deque) and len(made) == len(given)
        return zip(itertools.count(), given, made) if is_aligned else ()
    if table:
        read: Any = made.get if isinstance(made, dict) else lambda name: getattr(made, name, None)
        return [(key, part, read(table.names[key])) for key, part in given.items() if key in table.names]
    if not isinstance(made, dict):
        return ()
    if len(made) == len(given) and made.keys() != given.keys():  # the keys were converted
        return zip(given, given.values(), made.values(), strict=True)
    return [(key, part, made[key]) for key, part in given.items() if key in made]


def _may_fill(node: dict[str, Any]) -> bool:
    """Whether this part of a schema may fill a field from a key of another name."""
    if node.get("type") in ("function-before", "function-wrap", "chain"):
        return any(inner.get("type") in _TABLES for inner in _nodes(node))
    if node.get("type") == "function-after":  # it may make a model of a plain dict
        return node["schema"]["type"] in ("dict", "any")
    whole, starts = _aliases(node)
    return len(whole) < len(starts) or node.get("type") == "function-plain" or bool(node.get("custom_init"))


def _took_default(made: Any, name: str) -> bool:
    if is_model(made):
        return name not in made.model_fields_set
    if isinstance(made, dict):
        return name not in made
    default = made.__dataclass_fields__[name].default
    return default is dataclasses.MISSING or getattr(made, name, default) is getattr(
        default, "default", default
    )


def _aliases(field: dict[str, Any]) -> tuple[list[str], list[Any]]:
    """The keys that give this field, and all at which its alias paths begin."""
    alias = field.get("validation_alias") or []
    paths = (
        [[alias]] if isinstance(alias, str) else [alias] if alias and type(alias[0]) is not list else alias
    )
    return [path[0] for path in paths if len(path) == 1], [path[0] for path in paths]


def _meant(key: str, names: list[str]) -> str | None:
    """`_id` is no slip for `id`, nor `line2` for `line1`."""
    alike = (name for name in names if _marks(name) == _marks(key))
    return next((name for name in alike if _is_a_slip(_bare(key), _bare(name))), None)


def _marks(name: str) -> list[str]:
    return re.findall(r"^_|\d", name)


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", unicodedata.normalize("NFC", name.casefold()))


def _is_a_slip(given: str, wanted: str) -> bool:
    """They are equal, or one letter is added, lost, changed or swapped with the next."""
    if given == wanted or len(wanted) < _SHORTEST_WITH_A_SLIP:
        return given == wanted
    same = len(list(itertools.takewhile(bool, map(str.__eq__, given, wanted))))
    one, other = given[same:], wanted[same:]
    return other in (one[1:], one[1::-1] + one[2:]) or other[1:] in (one, one[1:])


def _nodes(node: Any) -> Iterator[dict[str, Any]]:
    """Each part of a core schema. Defaults and metadata are the user's own data, and are not entered."""
    if isinstance(node, list | tuple):
        for part in node:
            yield from _nodes(part)
    elif isinstance(node, dict):
        yield node
        for key, part in node.items():
            if key in ("fields", "choices"):
                yield from _nodes(list(part.values()) if isinstance(part, dict) else part)
            elif key in ("definitions", "steps") or key.endswith("schema"):
                yield from _nodes(part)
