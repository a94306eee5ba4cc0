"""What the page's questions and their answers have in common."""

from collections.abc import Mapping
from typing import Any

Query = Mapping[str, str]
Json = dict[str, Any]


def pick(record: object, fields: str) -> Json:
    return {field: getattr(record, field) for field in fields.split()}


def number(query: Query, key: str) -> int:
    text = query.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise ValueError(f"{key}={text!r:.40} must be a whole number, such as 12.")
    return int(text)


def filters(query: Query, *keys: str) -> dict[str, Any]:
    return {key: query.get(key, "").strip() or None for key in keys}
