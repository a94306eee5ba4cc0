"""Notice a misspelt key in a payload, which pydantic would drop while its field took the default.

Other unknown keys still pass, since a subscriber or an older handler may want only part of a payload.
"""

from __future__ import annotations

import difflib
from collections.abc import Iterator
from typing import Any

from .models import path_of

_MAX_KEYS = 20
_RECORDS = ("model", "dataclass", "typed-dict")


def optional_fields(schema: Any) -> frozenset[str]:
    """The names that a payload may leave out. Empty if one of its classes has its own rule for extras."""
    names = set()
    for node in _nodes(schema):
        if node.get("type") in _RECORDS and node.get("config", {}).get("extra_fields_behavior"):
            return frozenset()
        if node.get("type") in ("model-fields", "typed-dict", "dataclass-args"):
            fields = node["fields"]
            for name, field in (
                fields.items() if isinstance(fields, dict) else ((f["name"], f) for f in fields)
            ):
                if field["schema"]["type"] == "default" or field.get("required") is False:
                    names.add(alias if isinstance(alias := field.get("validation_alias"), str) else name)
    return frozenset(names)


def find(error: Exception, value: Any, optional: frozenset[str]) -> str | None:
    """The complaint, if a key that `extra="forbid"` refused is like a field that was left out beside it."""
    problems = error.errors() if isinstance(error, ValueError) and hasattr(error, "errors") else []
    unknown = [p["loc"] for p in problems if p["type"] in ("extra_forbidden", "unexpected_keyword_argument")]
    for *steps, key in unknown[:_MAX_KEYS]:
        table = _follow(value, steps)
        if isinstance(table, dict) and isinstance(key, str) and key not in optional:
            absent = {name.casefold(): name for name in optional if name not in table}
            if nearest := difflib.get_close_matches(key[:100].casefold(), absent, n=1):
                return (
                    f"payload{path_of((*steps, key))} is not a field. Did you mean {absent[nearest[0]]!r}? "
                    "If it is to be dropped, give its class extra='ignore'."
                )
    return None


def _follow(value: Any, steps: list[Any]) -> Any:
    """A step that leads nowhere names a choice of a union."""
    for step in steps:
        is_index = isinstance(value, list | tuple) and isinstance(step, int) and step < len(value)
        if is_index or (isinstance(value, dict) and step in value):
            value = value[step]
    return value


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
