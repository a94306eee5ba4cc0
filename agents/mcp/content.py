"""What an MCP server sends, as a model is given it. No I/O."""

from __future__ import annotations

import base64
import contextlib
import json
from typing import Any

from mcp import types

from ..media import type_of
from ..text import render, sendable, shorten
from .messages import ToolListing

MAX_RESULT_CHARS = 16_000_000
MAX_RESOURCE_CHARS = 500_000
_DESCRIPTION_CHARS = 4_000


def offer_of(tool: types.Tool) -> ToolListing:
    description = shorten((tool.description or "").strip() or tool.title or tool.name, _DESCRIPTION_CHARS)
    hints = tool.annotations
    repeatable = bool(hints and (hints.read_only_hint or hints.idempotent_hint))
    return ToolListing(tool.name, description, dict(tool.input_schema), repeatable)


def text_of_result(result: types.CallToolResult) -> str:
    parts = [_text_of(block) for block in result.content if result.is_error or not _file_of(block)]
    if result.structured_content is not None and not _is_repeated(result.structured_content, parts):
        parts.append(render(result.structured_content))
    return _joined(parts, MAX_RESULT_CHARS)


def files_of_result(result: types.CallToolResult) -> list[bytes]:
    return [] if result.is_error else list(filter(None, map(_file_of, result.content)))


def _file_of(part: object) -> bytes | None:
    """If it is one that a model can be shown."""
    match part:
        case (
            types.ImageContent(data=encoded)
            | types.EmbeddedResource(resource=types.BlobResourceContents(blob=encoded))
        ) if len(encoded) <= MAX_RESULT_CHARS:
            with contextlib.suppress(ValueError):
                return data if type_of(data := base64.b64decode(encoded)) else None
    return None


def text_of_resource(result: types.ReadResourceResult) -> str:
    return _joined([_text_of(part) for part in result.contents], MAX_RESOURCE_CHARS)


def _text_of(part: object) -> str:
    match part:
        case types.TextContent() | types.TextResourceContents():
            return part.text
        case types.EmbeddedResource():
            return f"[resource {part.resource.uri}]\n{_text_of(part.resource)}"
        case types.ResourceLink():
            return f"[link to the resource {part.uri}: {part.description or part.name}]"
        case types.ImageContent() | types.AudioContent():
            return _not_shown(part.mime_type, part.data)
        case types.BlobResourceContents():
            return _not_shown(part.mime_type, part.blob)
    return "[content of an unknown kind, not shown]"


def _not_shown(mime_type: str | None, encoded: str) -> str:
    return f"[{mime_type or 'binary data'}, {len(encoded.rstrip('=')) * 3 // 4:,} bytes, not shown]"


def _is_repeated(structured: Any, parts: list[str]) -> bool:
    """Most servers give it as text too. The Python SDK wraps what is no object in `result`."""
    if parts and isinstance(structured, dict) and list(structured) == ["result"]:
        inner = structured["result"]
        if [inner] == parts or inner == parts or inner == [_parsed(part) for part in parts]:
            return True
        return any(_parsed(part) in (inner, structured) for part in parts)
    return any(_parsed(part) == structured for part in parts)


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _joined(parts: list[str], limit: int) -> str:
    text = sendable("\n".join(parts))
    return text if len(text) <= limit else f"{text[:limit]}\n[{len(text) - limit:,} characters left out]"
