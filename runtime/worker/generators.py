"""A handler that gives a generator: each item is checked and emitted, and the reply is the list of them."""

from __future__ import annotations

import asyncio
import contextlib
from typing import Any

from ...protocols.codec import MAX_PAYLOAD_BYTES, encode
from ...protocols.envelope import Envelope
from ...protocols.errors import InvalidMessage
from ..usercode.validator import SchemaError, Validator
from .context import Context


class GeneratorRunner:
    def __init__(self, ctx: Context, envelope: Envelope, shape: Validator) -> None:
        self._ctx = ctx
        self._shape = shape
        # A stream may be endless, so its items are kept only if another than its reader may want them.
        headers = envelope.headers
        is_for_reader = headers and headers.stream == "attached" and not headers.keyed
        self._kept: list[bytes] | None = None if is_for_reader else []
        self._size = 0

    def run(self, items: Any) -> list[bytes] | None:
        if not hasattr(items, "__iter__") or isinstance(items, str | bytes):
            kind = type(items).__name__
            raise SchemaError("invalid_reply", f"reply: its annotation promises items, and it is a {kind}")
        with contextlib.closing(items) if hasattr(items, "close") else contextlib.nullcontext():
            for item in items:
                self._ctx._emit(self._encode(item))
        return self._kept

    async def arun(self, items: Any) -> list[bytes] | None:
        async with contextlib.aclosing(items) if hasattr(items, "aclose") else contextlib.nullcontext():
            async for item in items:
                data = self._encode(item)
                if self._ctx.streaming:
                    await asyncio.to_thread(self._ctx._emit, data)
        return self._kept

    def _encode(self, item: Any) -> bytes:
        try:
            data = encode(self._shape.check(item), "reply")
        except InvalidMessage as error:
            raise SchemaError("invalid_reply", str(error)) from None
        if self._kept is not None:
            self._kept.append(data)
            self._size += len(data)
            if self._size > MAX_PAYLOAD_BYTES:
                limit = MAX_PAYLOAD_BYTES // 2**20
                raise SchemaError(
                    "invalid_reply", f"its items pass {limit} MiB. Use ctx.emit, which keeps none."
                )
        return data
