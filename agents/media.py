"""Images and PDFs. In a task or a tool's result each becomes a label in the text, and only a request has it.

So each is stored once: in the task's payload or in a step, and for a kept conversation in a file.
"""

from __future__ import annotations

import base64
import binascii
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from bulkheads import Context

from ..protocols.paths import fields_of
from ..runtime.system.files import sync_path
from .conversation.messages import MEDIA_LABEL, Block, Conversation, Message, blocks_of, text_block
from .text import render
from .tools.results import Unreadable
from .waits import Waits

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"%PDF-"),
}
_PLAIN = (str, int, float, bool, type(None))


def type_of(data: bytes) -> str | None:
    return next((name for name, signature in _SIGNATURES.items() if signature.match(data)), None)


class Media:
    """Those of one `ask`."""

    def __init__(self, ctx: Context, kept: Conversation | None) -> None:
        self._ctx, self._kept = ctx, kept
        self._known: dict[str, bytes] = {}

    def labelled(self, value: Any) -> Any:
        """The value itself if it has none. A list of only texts and files becomes one text."""
        try:
            if not any(map(_bytes_of, _parts(value))):
                return value
        except RecursionError:
            return value
        if isinstance(value, list | tuple) and all(_bytes_of(part) or _text_of(part) for part in value):
            return "\n".join(_text_of(part) or self._replaced(part) for part in value)
        return self._replaced(value)

    def _replaced(self, value: Any) -> Any:
        if data := _bytes_of(value):
            if (media_type := type_of(data)) is None:
                return f"[binary data, {len(data):,} bytes, not shown]"
            self._known[name := hashlib.blake2b(data, digest_size=16).hexdigest()] = data
            return f"[{media_type} {name}]"
        if isinstance(value, list | tuple):
            return list(map(self._replaced, value))
        if isinstance(value, BaseModel):
            return self._replaced(value.model_dump(by_alias=True))
        fields = value if isinstance(value, dict) else fields_of(value)
        return value if fields is None else {key: self._replaced(part) for key, part in fields.items()}

    async def store(self, text: str, waits: Waits) -> None:
        """Those of a tool's result, before the result is."""
        for label in MEDIA_LABEL.finditer(text):
            if (name := label[2]) in self._known:
                await waits.keep(f"media:{name}", self._known[name].__bytes__)
        self.keep(text)

    # A kept conversation's files

    def keep(self, text: str) -> None:
        for label in MEDIA_LABEL.finditer(text) if self._kept else ():
            if not (path := self._folder() / label[2]).exists() and (data := self.find(label[2])):
                (self._ctx.workspace / path.parent.name).mkdir(mode=0o700, exist_ok=True)
                (partial := path.with_suffix(".part")).write_bytes(data)
                sync_path(partial)
                os.replace(partial, path)
                sync_path(path.parent)

    def drop_unused(self) -> None:
        """Before a task, since a failed one restores the history that it found."""
        if self._kept and (files := list(self._folder().glob("*"))):
            used = {label[2] for label in MEDIA_LABEL.finditer(render(self._kept.messages))}
            for path in files:
                if path.name not in used:
                    path.unlink()

    def _folder(self) -> Path:
        return self._ctx._workspace_path / "conversation-media"

    # A request

    def shown_in(self, messages: list[Message]) -> list[Message]:
        return [self._shown(message) if message["role"] == "user" else message for message in messages]

    def _shown(self, holder: Block) -> Block:
        """Of a message or a tool's result. Each file follows the text that has its label."""
        blocks, shown = blocks_of(holder), []
        for block in blocks:
            shown.append(
                self._shown(block) if block["type"] == "tool_result" and "content" in block else block
            )
            if block["type"] == "text":
                shown += (self._block(*label) for label in dict.fromkeys(MEDIA_LABEL.findall(block["text"])))
                self.keep(block["text"])
        return holder if shown == blocks else holder | {"content": shown}

    def _block(self, media_type: str, name: str) -> Block:
        if (data := self.find(name)) is None:
            return text_block(f"({name} is no longer kept.)")
        source = {"type": "base64", "media_type": media_type, "data": base64.b64encode(data).decode()}
        return {"type": "image" if media_type.startswith("image/") else "document", "source": source}

    def find(self, name: str) -> bytes | None:
        if name not in self._known and self._ctx.has_step(step := f"media:{name}"):
            self._known[name] = self._ctx.step(step, bytes)
        if name not in self._known and self._kept and (path := self._folder() / name).exists():
            self._known[name] = path.read_bytes()
        return self._known.get(name)


def _parts(value: Any) -> Iterator[Any]:
    if type(value) not in _PLAIN:
        yield value
        fields = value if isinstance(value, dict) else fields_of(value) or {}
        for part in value if isinstance(value, list | tuple) else fields.values():
            yield from _parts(part)


def _text_of(part: Any) -> str | None:
    if isinstance(part, dict) and part.keys() == {"type", "text"} and part["type"] in ("text", "input_text"):
        part = part["text"]
    return part if isinstance(part, str) else None


def _bytes_of(value: Any) -> bytes | None:
    """Of bytes that are no text, or of an image or a document as either provider writes it."""
    if isinstance(value, bytes | bytearray):
        return bytes(value) if type_of(bytes(value[:16])) or not _is_text(value) else None
    match value:
        case {"type": "image" | "document", "source": {"type": "base64", "data": str(encoded)}}:
            pass
        case (
            {"type": "image" | "document", "source": {"type": "url", "url": str(url)}}
            | {"type": "image_url", "image_url": {"url": str(url)}}
            | {"type": "input_image", "image_url": str(url)}
        ):
            if not url.startswith("data:"):
                raise Unreadable("an image or a document is given by its address. Give its bytes")
            encoded = url.partition(",")[2]
        case _:
            return None
    try:
        return base64.b64decode(encoded)
    except (binascii.Error, ValueError):
        raise Unreadable("the data of an image or a document is not base64") from None


def _is_text(data: bytes | bytearray) -> bool:
    """Text in another encoding is shown with escapes."""
    return b"\0" not in data
