"""A handler that gives a generator: each item is checked and emitted, and the reply is the list of them."""

from __future__ import annotations

import contextlib
from typing import Any

from ...protocols.codec import MAX_PAYLOAD_BYTES, encode
from ...protocols.errors import InvalidMessage
from ..usercode.validator import SchemaError, Validator
from .context import Context
from .invocation import Invocation


class GeneratorRunner:
    def __init__(self, ctx: Context, work: Invocation, shape: Validator) -> None:
        self._ctx, self._work = ctx, work
        self._shape = shape
        # A stream may be endless, so its items are kept only if another than its reader may want them.
        headers = work.envelope.headers
        is_for_reader = headers and headers.stream == "attached" and not headers.keyed
        self._kept: list[bytes] | None = None if is_for_reader else []
        self._size = 0

    def run(self, items: Any) -> list[bytes] | None:
        if not hasattr(items, "__iter__") or isinstance(items, str | bytes):
            kind = type(items).__name__
            raise SchemaError("invalid_reply", f"reply: its annotation promises items, and it is a {kind}")
        with contextlib.closing(items) if hasattr(items, "close") else contextlib.nullcontext():
            for item in items:
                self._ctx._items.emit(self._work, self._encode(item))
        return self._kept

    async def arun(self, items: Any) -> list[bytes] | None:
        async with contextlib.aclosing(items) if hasattr(items, "aclose") else contextlib.nullcontext():
            async for item in items:
                await self._ctx._items.aemit(self._work, self._encode(item))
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
