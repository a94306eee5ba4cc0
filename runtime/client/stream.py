"""`Stream`: what a handler emits, as its caller reads it."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Generator
from typing import Any, Generic, Self, TypeVar

from ...protocols import codec
from ...protocols.envelope import Envelope, Failure, Outcome
from ...protocols.errors import BulkheadsError, NodeDown
from ...protocols.records import Retried
from ..system import sockets
from ..usercode.signatures import signature_of
from ..usercode.validator import SchemaError
from .client import Client
from .replies import read_outcome
from .stream_buffer import Arrival, StreamBuffer

T = TypeVar("T")


class Stream(Generic[T]):
    """Iterate with `for` or `async for`. A `Retried` means that all before it is void, and starts again.

    It ends when the message does: `result` is then the reply, or the iteration raises `CallFailed`.
    Closing or dropping it before that cancels the work, unless it was made with `detach`.
    """

    def __init__(self, client: Client, envelope: Envelope, kind: Any, timeout_s: float | None) -> None:
        self.result: Any = None
        self.missed = False
        """The handler ran while this could not listen, so only `result` tells what it did."""
        self._is_sent = self._is_over = self._has_owner = self._was_interrupted = False
        self._client = client
        self._envelope = envelope
        self._kind = kind
        self._item_type = signature_of(getattr(kind, "__func__", kind)).item if callable(kind) else None
        self._timeout_s = timeout_s
        self._buffer = StreamBuffer(
            client.clock.condition(f"an item of {envelope.kind!r} from {envelope.recipient!r}")
        )
        self._generation = sockets.generation
        self._rest: deque[T | Retried] = deque()
        """What makes up for missed items, once the message has ended."""

    @property
    def message_id(self) -> str:
        """For an `astream`, known once it has been awaited, entered or read."""
        return self._envelope.id

    def close(self) -> None:
        """It never blocks."""
        self._rest.clear()
        if not self._is_over and self._generation == sockets.generation:
            self._is_over = True
            self._client.requests.close_stream(self._envelope.id, self._buffer)
            self._buffer.end(Outcome(""))  # for a reader in another thread

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        if self._is_sent and not self._is_over and self._generation == sockets.generation:
            self._client.requests.drop_stream(self._buffer)

    def _send(self, wait: bool = True) -> bool:
        if self._generation != sockets.generation:
            raise NodeDown("This stream was opened before a fork. Read it in the process that opened it.")
        if self._was_interrupted:
            raise BulkheadsError(
                "This stream was closed when a read of it was cancelled. "
                "To read on after a timeout, open it with `async with`."
            )
        if not (self._is_sent or self._is_over):
            self._is_sent = self._client.stream(self._envelope, self._buffer, wait, self._timeout_s)
            if self._is_over:  # it was closed while this waited for room
                self._client.requests.close_stream(self._envelope.id, self._buffer)
        return self._is_sent or self._is_over

    async def _asend(self) -> Self:
        if not self._send(wait=False):
            await self._client.offer(self._envelope, lambda: self._send(wait=False), self._timeout_s)
        return self

    def _read(self, arrival: Arrival | None, stop: type[Exception]) -> T | Retried:
        if arrival is not None and not self._is_over:
            if isinstance(arrival, Retried):
                return arrival
            if isinstance(arrival, bytes):
                return self._item(arrival)
            self.close()
            if isinstance(arrival, Exception):
                raise arrival
            self.result = read_outcome(arrival, self._kind)
            self._make_up_for_missed()
        if self._rest:
            return self._rest.popleft()
        raise stop

    def _make_up_for_missed(self) -> None:
        """Work that goes on with no reader can end unheard: it is detached, or another has its key."""
        buffer, headers = self._buffer, self._envelope.headers
        assert headers
        is_detached = headers.stream == "detached"
        if not (
            (is_detached and buffer.was_cut_off) or ((is_detached or headers.keyed) and not buffer.attempt)
        ):
            return
        if buffer.has_given:
            self._rest.append(Retried(buffer.attempt))
        if self._item_type and self.result is not None:
            self._rest += self.result
        else:
            self.missed = True

    def _item(self, data: bytes) -> T:
        try:
            return self._item_type.load(data, 0) if self._item_type else codec.decode(data)  # type: ignore[no-any-return]
        except SchemaError as mismatch:
            self.close()
            raise Failure(mismatch.reason, str(mismatch)).as_error(self.message_id) from None

    def __enter__(self) -> Self:
        self._send()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T | Retried:
        self._send()
        self._client.connection.check_may_wait()
        return self._read(None if self._is_over else self._buffer.take(), StopIteration)

    def __await__(self) -> Generator[Any, None, Self]:
        return self._asend().__await__()

    async def __aenter__(self) -> Self:
        self._has_owner = True
        return await self._asend()

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T | Retried:
        await self._asend()
        try:
            arrival = None if self._is_over else await self._buffer.atake()
        except asyncio.CancelledError:
            # The traceback would keep this from being collected, and so keep the work going.
            if not self._has_owner:
                self._was_interrupted = True
                self.close()
            raise
        return self._read(arrival, StopAsyncIteration)
