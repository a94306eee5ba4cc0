"""The JSON Schema that any tool may have, and the subset for structured output and strict tools."""

from __future__ import annotations

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any

from .request import Json

MAX_STRICT_TOOLS = 20
MAX_OPTIONAL = 24
MAX_UNIONS = 16

UNSUPPORTED = (
    "oneOf not minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength maxItems"
).split()


PROPERTY_KEY = "^[a-zA-Z0-9_.-]{1,64}$"
TYPES = ("array", "boolean", "integer", "null", "number", "object", "string")


def tool_schema_faults(schema: Json) -> Iterator[str]:
    if schema.keys() & {"oneOf", "allOf", "anyOf"}:
        yield ": input_schema does not support oneOf, allOf, or anyOf at the top level"
    if not all(re.fullmatch(PROPERTY_KEY, key) for key in schema.get("properties", ())):
        yield f".properties: Property keys should match pattern '{PROPERTY_KEY}'"
    if any(_is_of_an_older_draft(node) for _, node in _walk(schema, "#")):
        yield ": JSON schema is invalid. It must match JSON Schema draft 2020-12"


def _is_of_an_older_draft(node: Json) -> bool:
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type", "object")]
    return (
        any(isinstance(node.get(key), bool) for key in ("exclusiveMinimum", "exclusiveMaximum", "required"))
        or isinstance(node.get("items"), list)
        or any(name not in TYPES for name in types)
    )


def schema_faults(body: Json) -> Iterator[str]:
    schemas = {
        f"tools.{index}.input_schema": tool["input_schema"]
        for index, tool in enumerate(body.get("tools") or [])
        if tool.get("strict")
    }
    if len(schemas) > MAX_STRICT_TOOLS:
        yield f"Too many strict tools ({len(schemas)}). The maximum is {MAX_STRICT_TOOLS}."
    if output := (body.get("output_config") or {}).get("format"):
        if output.get("type") != "json_schema" or not isinstance(output.get("schema"), dict):
            yield "output_config.format: Input should have the type 'json_schema' and a schema"
        schemas["output_config.format.schema"] = output["schema"]

    optional = unions = 0
    for path, schema in schemas.items():
        nodes = dict(_walk(schema, "#"))
        for pointer, node in nodes.items():
            yield from (f"{path}: {fault} (at {pointer})" for fault in _node_faults(node, nodes))
            for name, parameter in node.get("properties", {}).items():
                optional += name not in node.get("required", [])
                unions += _is_union(parameter)
        if _is_recursive(nodes):
            yield f"{path}: Recursive schemas are not supported"
    if optional > MAX_OPTIONAL:
        yield f"Schemas contain too many optional parameters ({optional}). The limit is {MAX_OPTIONAL}."
    if unions > MAX_UNIONS:
        yield f"Schemas contain too many parameters with union types ({unions}). The limit is {MAX_UNIONS}."


def _walk(node: Any, pointer: str) -> Iterator[tuple[str, Json]]:
    """Each schema within this one. It goes by keyword, since a property may well be called `minimum`."""
    if not isinstance(node, dict):
        return
    yield pointer, node
    yield from _walk(node.get("items"), f"{pointer}/items")
    for keyword in ("properties", "$defs", "definitions"):
        for name, child in node.get(keyword, {}).items():
            yield from _walk(child, f"{pointer}/{keyword}/{name}")
    for keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
        for index, child in enumerate(node.get(keyword, [])):
            yield from _walk(child, f"{pointer}/{keyword}/{index}")


def _node_faults(node: Json, nodes: dict[str, Json]) -> Iterator[str]:
    yield from (f"'{keyword}' is not supported" for keyword in UNSUPPORTED if keyword in node)
    types = node["type"] if isinstance(node.get("type"), list) else [node.get("type")]
    if ("object" in types or "properties" in node) and node.get("additionalProperties") is not False:
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    if node.get("minItems", 0) not in (0, 1):
        yield "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if (ref := node.get("$ref", "#")) not in nodes:
        yield f"'$ref' to {ref!r} not found" if ref.startswith("#") else "External '$ref' is not supported"


def _is_union(parameter: Any) -> bool:
    return isinstance(parameter, dict) and ("anyOf" in parameter or isinstance(parameter.get("type"), list))


def _is_recursive(nodes: dict[str, Json]) -> bool:
    refs = {pointer: node["$ref"] for pointer, node in nodes.items() if "$ref" in node}
    reaches = {
        target: {ref for pointer, ref in refs.items() if f"{pointer}/".startswith(f"{target}/")}
        for target in refs.values()
    }
    try:
        TopologicalSorter(reaches).prepare()
    except CycleError:
        return True
    return False
