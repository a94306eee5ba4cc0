"""A tool's schema in a form that the API takes. One that it does not take fails every request. No I/O."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from ..text import digest

Schema = dict[str, Any]

_KEY = re.compile(r"[a-zA-Z0-9_.-]{1,64}")
_TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")
_JOINS = ("allOf", "anyOf", "oneOf")
_HOLD_A_LIST = (*_JOINS, "prefixItems")
_HOLD_A_TABLE = ("properties", "patternProperties", "dependentSchemas", "$defs", "definitions")
_HOLD_ONE = (
    *("items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"),
    *("unevaluatedItems", "unevaluatedProperties"),
)
_DROPPED = ("$schema", "$id", "id", "nullable", "additionalItems", "dependencies")
_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_HOLD_VALUES = ("default", "const", "enum", "examples", *_BOUNDS, *_BOUNDS.values())


def accepted(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """The schema, and the tool's own name for each argument that had to be renamed."""
    top = _joined(_current(schema))
    names = {key: _valid_key(key) for key in top.get("properties", ())}
    if "properties" in top:
        top["properties"] = {names[key]: part for key, part in top["properties"].items()}
    if "required" in top:
        top["required"] = [names.get(key, key) for key in top["required"]]
    return top, {new: old for old, new in names.items() if new != old}


def _valid_key(key: str) -> str:
    if _KEY.fullmatch(key):
        return key
    return f"{re.sub(r'[^a-zA-Z0-9_.-]+', '_', key).strip('_'):.55}_{digest(key):.8}"


def _current(old: Any) -> Any:
    """In draft 2020-12, from drafts 3 to 7 or from OpenAPI's dialect."""
    if not isinstance(old, dict):
        return old if isinstance(old, bool) else {}
    node = {key: part for key, part in old.items() if part is not None or key in ("const", "default")}
    node = {key: part for key, part in node.items() if key not in _HOLD_VALUES or _is_json(part)}
    for exclusive, bound in _BOUNDS.items():
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("items"), list):
        node["prefixItems"], node["items"] = node["items"], node.get("additionalItems", True)
    if not isinstance(node.get("examples", []), list):
        node["examples"] = [node["examples"]]
    for name, needs in _table(node.get("dependencies")).items():
        keyword = "dependentSchemas" if isinstance(needs, dict | bool) else "dependentRequired"
        node[keyword] = _table(node.get(keyword)) | {name: [needs] if isinstance(needs, str) else needs}
    _mend_required(node)
    _mend_type(node)
    for key in node.keys() & _HOLD_ONE:
        node[key] = _current(node[key])
    for key in node.keys() & _HOLD_A_TABLE:
        node[key] = {name: _current(part) for name, part in _table(node[key]).items()}
    for key in node.keys() & _HOLD_A_LIST:
        node[key] = [_current(part) for part in _listed(node[key])]
    empty = [key for key in _HOLD_A_LIST if node.get(key) == []]
    return {key: part for key, part in node.items() if key not in _DROPPED and key not in empty}


def _mend_required(node: Schema) -> None:
    """In draft 3, each property says so itself."""
    properties = _table(node.get("properties"))
    own = [name for name, part in properties.items() if _table(part).get("required") is True]
    listed = [name for name in _listed(node.get("required")) if isinstance(name, str)]
    if names := list(dict.fromkeys([*listed, *own])):
        node["required"] = names
    else:
        node.pop("required", None)


def _mend_type(node: Schema) -> None:
    names = [str(name).lower() for name in _listed(node.get("type"))]
    if names and all(name in _TYPES for name in names):
        names = list(dict.fromkeys(names + ["null"] * (node.get("nullable") is True)))
        node["type"] = names if len(names) > 1 else names[0]
    else:
        node.pop("type", None)


def _joined(schema: Schema) -> Schema:
    """One object with the arguments of every branch, since the API takes no branches at the top.

    It allows more than the tool's own schema does, and the tool checks what it is given.
    """
    choices: dict[str, list[Any]] = {}
    required: list[str] = []
    for branch, always_holds in _branches(schema, schema, True, set()):
        for name, part in branch.get("properties", {}).items():
            if part not in choices.setdefault(name, []):
                choices[name].append(part)
        required += branch.get("required", []) if always_holds else []
    top = {key: part for key, part in schema.items() if key not in (*_JOINS, "$ref")} | {"type": "object"}
    if choices:
        top["properties"] = {name: {"anyOf": each} if each[1:] else each[0] for name, each in choices.items()}
    return top | {"required": list(dict.fromkeys(required))} if required else top


def _branches(node: Any, root: Schema, always_holds: bool, seen: set[int]) -> Iterator[tuple[Schema, bool]]:
    if not isinstance(node, dict) or id(node) in seen:
        return
    seen.add(id(node))
    yield node, always_holds
    if (pointer := str(node.get("$ref"))).startswith("#/"):
        target: Any = root
        for step in pointer.split("/")[1:]:
            target = _table(target).get(step.replace("~1", "/").replace("~0", "~"))
        yield from _branches(target, root, always_holds, seen)
    for key in _JOINS:
        for branch in node.get(key, ()):
            yield from _branches(branch, root, always_holds and key == "allOf", seen)


def _is_json(value: Any) -> bool:
    """Infinity is not, and no request could carry it."""
    try:
        return bool(json.dumps(value, allow_nan=False))
    except ValueError:
        return False


def _table(value: Any) -> Schema:
    return value if isinstance(value, dict) else {}


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
