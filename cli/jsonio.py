"""JSON in and out. What is read is never silently changed, and what is printed is always valid."""

from __future__ import annotations

import base64
import codecs
import dataclasses
import json
import math
import sys
from collections import deque
from collections.abc import Mapping
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any

import click

from bulkheads import InvalidMessage

from ..protocols.arrays import as_lists
from .text import UNSAFE_IN_BLOCK

_HUGE = 10**4000  # Python's own JSON reader refuses numbers that are not much longer


def read_payload(argument: str | None) -> Any:
    """The value of a JSON argument, which may be `-` for standard input or `@file`."""
    if argument is None:
        return None
    is_file = argument.startswith("@")
    source = argument[1:] if is_file else "Standard input" if argument == "-" else "The payload"
    try:
        if is_file:
            data = Path(source).expanduser().read_bytes()
        else:  # bytes of an argument that the locale could not read are here as surrogates
            data = _read_stdin() if argument == "-" else argument.encode(errors="surrogateescape")
        is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return parse_json(data.decode("utf-16" if is_utf16 else "utf-8"), source)
    except OSError as error:
        raise InvalidMessage(f"{source} cannot be read: {error.strerror}. Name a JSON file.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InvalidMessage(f"{source}: line {line} is not UTF-8. Save it as UTF-8.") from None


def _read_stdin() -> bytes:
    return sys.stdin.buffer.read() if sys.stdin else b""


def parse_json(text: str, source: str = "The payload") -> Any:
    """Strict JSON, or `InvalidMessage`. Repeated keys and numbers that overflow are refused too."""
    text = text.removeprefix("\ufeff")
    if not text.strip():
        raise InvalidMessage(f"{source} is empty, which is not valid JSON. For no payload, give null.")
    try:
        return json.loads(
            text,
            object_pairs_hook=_object,
            parse_constant=_finite,
            parse_float=_finite,
            parse_int=lambda digits: int(digits if len(digits) < 600 else Decimal(digits)),
        )
    except json.JSONDecodeError as error:
        why = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        if found := text[error.pos : error.pos + 20]:
            why += f" ({found!r})"
        mend = """Write it as in '"text"' or '{"n": 1}': double quotes, no comments, no trailing commas."""
        if "\0" in text[:2]:
            mend = "It may be UTF-16. Save it as UTF-8."
        raise InvalidMessage(f"{source} is not valid JSON: {why}. {mend}") from None
    except RecursionError:
        raise InvalidMessage(f"{source} is JSON that is nested too deeply. Flatten it.") from None
    except ValueError as error:
        raise InvalidMessage(f"{source} is not valid JSON: {error}") from None


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r:.80} is given twice. Remove one.")
        found[key] = value
    return found


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.80} is not a finite number. Send it as text, or as null.")
    return number


def print_json(value: Any) -> None:
    """Print one JSON document: indented on a terminal, and on one line otherwise."""
    click.echo(to_json(value, indent=2 if sys.stdout and sys.stdout.isatty() else None))


def to_json(value: Any, indent: int | None = None) -> str:
    is_utf8 = (getattr(sys.stdout, "encoding", None) or "").lower() == "utf-8"
    text = json.dumps(_plain(value), indent=indent, ensure_ascii=not is_utf8, allow_nan=False)
    return UNSAFE_IN_BLOCK.sub(lambda found: f"\\u{ord(found[0]):04x}", text)


def _plain(value: Any) -> Any:
    match value := as_lists(value):
        case Enum():
            return _plain(value.value)
        case None | str():
            return value
        case int():
            return value if abs(value) < _HUGE else str(Decimal(value))
        case float():
            return value if math.isfinite(value) else json.dumps(value)
        case Mapping():
            table = {_key(key): _plain(item) for key, item in value.items()}
            return table if len(table) == len(value) else _plain(list(value.items()))  # as with 1 and "1"
        case list() | tuple() | deque():
            return [_plain(item) for item in value]
        case set() | frozenset():
            items = [_plain(item) for item in value]
            try:
                return sorted(items)
            except TypeError:
                return sorted(items, key=json.dumps)
        case bytes() | bytearray() | memoryview():
            return base64.b64encode(value).decode()
        case date() | time():
            return value.isoformat()
        case timedelta():
            return value.total_seconds()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
    return _plain(value.model_dump()) if hasattr(type(value), "__pydantic_fields_set__") else str(value)


def _key(key: Any) -> str:
    key = _plain(key)
    return key if isinstance(key, str) else json.dumps(key)
