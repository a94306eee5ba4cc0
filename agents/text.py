"""Values as a model reads them, and their size. There is no local tokenizer, so sizes are estimates."""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Callable
from typing import Any

import pydantic_core

BYTES_PER_TOKEN = 4
TOKENS_PER_FILE = 1_600
"""Of an image or a PDF."""


def sendable(text: str) -> str:
    """Without lone surrogates, which no request can carry."""
    return text.encode("utf-8", "backslashreplace").decode()


def render(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    if isinstance(value, str):
        return sendable(value)
    try:
        return pydantic_core.to_json(value, serialize_unknown=True).decode()
    except (pydantic_core.PydanticSerializationError, UnicodeError):
        return sendable(repr(value))


def map_text(change: Callable[[str], str], data: Any) -> Any:
    """A copy of JSON data, with each string in it changed."""
    if isinstance(data, dict):
        return {change(key): map_text(change, item) for key, item in data.items()}
    if isinstance(data, list):
        return [map_text(change, item) for item in data]
    return change(data) if isinstance(data, str) else data


def count_tokens(value: Any) -> int:
    return -(-len(render(value).encode()) // BYTES_PER_TOKEN)


def digest(*values: Any) -> str:
    return hashlib.blake2b(render(values).encode(), digest_size=8).hexdigest()


def steady(value: Any) -> Any:
    """With its sets in order, since theirs differs from one process to the next."""
    if isinstance(value, set | frozenset):
        return sorted(render(steady(item)) for item in value)
    if isinstance(value, list | tuple):
        return [steady(item) for item in value]
    if isinstance(value, dict):
        return [(steady(key), steady(item)) for key, item in value.items()]
    fields = list(getattr(type(value), "model_fields", ()))
    if dataclasses.is_dataclass(value):
        fields = [field.name for field in dataclasses.fields(value)]
    return {name: steady(getattr(value, name, None)) for name in fields} if fields else value


def shorten(text: str, limit: int) -> str:
    return text if len(text) <= limit else text[: limit - 3] + "..."


def problems(error: pydantic_core.ValidationError) -> str:
    """What is wrong with a value, without the value, which its author has seen."""
    found = error.errors(include_url=False, include_input=False)
    lines = [f"{'.'.join(map(str, item['loc']))}: {item['msg']}".removeprefix(": ") for item in found[:20]]
    return shorten("; ".join(lines), 2000)
