"""Notice a misspelt key in a payload, which pydantic would drop while its field took the default.

A key is suspect if it was dropped from a table that also left a field out. Other unknown keys are no sign
of a mistake, since a subscriber or an older handler may want only part of a payload.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from .models import fields_of, is_model, path_of

_UNKNOWN = ("extra_forbidden", "unexpected_keyword_argument")
_SHORTEST_WITH_A_SLIP = 3


class Suspect(NamedTuple):
    path: str
    left_out: list[str]
    meant: str | None
    """The field that it is one slip away from, if there is one."""


class Speller:
    """For one annotation. `extra` is what to validate with, so that any unknown key raises."""

    def __init__(self, schema: Any) -> None:
        nodes = list(_nodes(schema))
        self._loose_keys = [
            name
            for node in nodes
            if node.get("type") == "typed-dict"
            for name, field in node["fields"].items()
            if field.get("required") is False
        ]
        has_defaults = self._loose_keys or any(node.get("type") == "default" for node in nodes)
        keeps_extras = any(node.get("config", {}).get("extra_fields_behavior") == "allow" for node in nodes)
        self.extra = "forbid" if has_defaults and not keeps_extras else None

    def suspects(self, error: Exception, given: Any, made: Any) -> Iterator[Suspect]:
        """`error` came of validating `given` with `extra`, and `made` of doing so without."""
        problems = error.errors() if isinstance(error, ValueError) and hasattr(error, "errors") else []
        if unknown := {problem["loc"][-1] for problem in problems if problem["type"] in _UNKNOWN}:
            yield from self._walk(given, made, unknown, ())

    def _walk(self, given: Any, made: Any, unknown: set[Any], steps: tuple[Any, ...]) -> Iterator[Suspect]:
        if isinstance(given, list | tuple) and isinstance(made, list | tuple):
            for place, pair in enumerate(zip(given, made, strict=False)):
                yield from self._walk(*pair, unknown, (*steps, place))
        elif isinstance(given, dict) and (table := self._table(given, made)):
            parts, left_out = table
            for key, part in given.items():
                if key in parts:
                    yield from self._walk(part, parts[key], unknown, (*steps, key))
                elif left_out and key in unknown:
                    yield Suspect(path_of((*steps, key)), left_out, _meant(str(key), left_out))

    def _table(self, given: dict[Any, Any], made: Any) -> tuple[dict[Any, Any], list[str]] | None:
        """What each known key became, and the names of the fields that took their defaults."""
        if isinstance(made, dict):
            return made, [name for name in self._loose_keys if name not in made]
        if (fields := fields_of(made)) is None:
            return None
        declared = getattr(type(made), "__pydantic_fields__", {})
        names = {name: [*_aliases(declared.get(name)), name] for name in fields}
        parts = {key: fields[name] for name, keys in names.items() for key in keys}
        config = made.model_config if is_model(made) else getattr(made, "__pydantic_config__", {})
        if "extra" in config:
            return parts, []
        if dataclasses.is_dataclass(made):
            names = {field.name: names[field.name] for field in dataclasses.fields(made) if field.init}
        return parts, [key for keys in names.values() if given.keys().isdisjoint(keys) for key in keys]


def _aliases(field: Any) -> list[str]:
    alias = getattr(field, "validation_alias", None)
    return [choice for choice in getattr(alias, "choices", [alias]) if isinstance(choice, str)]


def _meant(key: str, names: Collection[str]) -> str | None:
    return next((name for name in names if _is_a_slip(_bare(key), _bare(name))), None)


def _bare(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())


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
