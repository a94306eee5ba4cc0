"""What a task must return: how to ask for it, and how to read it. No I/O."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Iterator
from typing import Any

import pydantic_core
from pydantic import RootModel, TypeAdapter, ValidationError

from ..protocols.paths import fields_of
from .text import BYTES_PER_TOKEN, count_tokens, problems

Schema = dict[str, Any]

_FENCED = re.compile(r"```[a-zA-Z]*\s*(.*?)\s*```", re.DOTALL)
_MAX_OPTIONAL = 24
_MAX_UNIONS = 16


class InvalidOutput(Exception):
    """Its text is for the model. `reason` names the failure, if no repair is left."""

    def __init__(self, text: str, reason: str = "invalid_output") -> None:
        super().__init__(text)
        self.reason = reason


class OutputSchema:
    def __init__(self, output: Any) -> None:
        self._adapter: TypeAdapter[Any] | None = None if output is str else TypeAdapter(output)
        self.schema: Schema | None = self._adapter.json_schema() if self._adapter else None

    @functools.cached_property
    def format(self) -> Schema | None:
        """For `output_config`, if the API can hold the model to this schema without changing its meaning."""
        if self.schema is None or not _is_enforceable(self.schema):
            return None
        from anthropic import transform_schema

        return {"type": "json_schema", "schema": transform_schema(self.schema)}

    def instructions(self, max_tokens: int | None) -> list[str]:
        """In the prompt too, since some servers ignore `output_config` and it cannot state every rule."""
        limit = f" Keep it under {max_tokens:,} tokens." if max_tokens else ""
        if self.schema is None:
            return [f"When you are done, reply with the result.{limit}"] if limit else []
        schema = json.dumps(self.schema, ensure_ascii=False, separators=(",", ":"))
        return [
            f"Your final reply must be one JSON value and nothing else.{limit} Its JSON Schema:\n{schema}"
        ]

    def read(self, text: str, max_tokens: int | None) -> Any:
        if max_tokens and (size := count_tokens(text)) > max_tokens:
            raise InvalidOutput(
                f"it has about {size:,} tokens, and the limit is {max_tokens:,} "
                f"(about {max_tokens * BYTES_PER_TOKEN:,} characters)"
            )
        if self._adapter is None:
            return text
        text = fenced[1] if (fenced := _FENCED.fullmatch(text.strip())) else text
        try:
            result = self._adapter.validate_json(text)
        except ValidationError as error:
            raise InvalidOutput(problems(error)) from None
        if keys := next(_missed_wholly(pydantic_core.from_json(text), result), None):
            raise InvalidOutput(f"no key of the object with {keys[:10]!r:.300} is a field of its schema")
        return result


def _missed_wholly(given: Any, made: Any) -> Iterator[list[str]]:
    """The keys of each object that filled no field, and passed only because every field is optional."""
    if isinstance(made, RootModel):
        yield from _missed_wholly(given, made.root)
    elif isinstance(given, list) and isinstance(made, list | tuple):
        for pair in zip(given, made, strict=False):
            yield from _missed_wholly(*pair)
    elif isinstance(given, dict) and given:
        if (fields := made if isinstance(made, dict) else fields_of(made)) is None:
            return
        known = getattr(type(made), "__pydantic_fields__", {})
        keys = {name: str(getattr(known.get(name), "validation_alias", None) or name) for name in fields}
        filled = [name for name, key in keys.items() if key in given or name in given]
        if not (filled or getattr(made, "model_fields_set", made if isinstance(made, dict) else None)):
            yield list(given)
        for name in filled:
            yield from _missed_wholly(given.get(keys[name], given.get(name)), fields[name])


def output_schema_for(output: Any) -> OutputSchema:
    try:
        hash(output)
    except TypeError:
        return OutputSchema(output)
    return _cached(output)


_cached = functools.lru_cache(maxsize=256)(OutputSchema)


def _parts(schema: Schema) -> Iterator[Schema]:
    """A schema and all inside it, without following references."""
    yield schema
    inner = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), schema.get("items")]
    for part in (*inner, *schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())):
        if isinstance(part, dict):
            yield from _parts(part)


def is_all_required(schema: Schema) -> bool:
    return all(len(part.get("properties", {})) == len(part.get("required", ())) for part in _parts(schema))


def _is_enforceable(schema: Schema) -> bool:
    parts = list(_parts(schema))
    optional = sum(len(part.get("properties", {})) - len(part.get("required", ())) for part in parts)
    unions = sum("anyOf" in part or "oneOf" in part for part in parts)
    return (
        schema.get("type") == "object"
        and optional <= _MAX_OPTIONAL
        and unions <= _MAX_UNIONS
        and all(map(_is_closed, parts))
        and not _is_recursive(schema.get("$defs", {}))
    )


def _is_closed(part: Schema) -> bool:
    """The SDK would turn a dict into an object that can only be empty, and drop a tuple's item types."""
    if part.get("type") == "object":
        return bool(part.get("properties")) and not part.get("additionalProperties")
    if "prefixItems" in part or isinstance(part.get("type"), list):
        return False
    return bool(part.keys() & {"type", "anyOf", "oneOf", "allOf", "$ref"})


def _is_recursive(definitions: dict[str, Schema]) -> bool:
    uses = {
        name: {part["$ref"].rpartition("/")[2] for part in _parts(schema) if "$ref" in part}
        for name, schema in definitions.items()
    }
    while leaves := [name for name, used in uses.items() if not used & uses.keys()]:
        for name in leaves:
            del uses[name]
    return bool(uses)
