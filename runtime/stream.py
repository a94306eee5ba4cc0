"""`Stream`: what a handler emits, as its caller reads it."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Generator
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from ..protocols import codec
from ..protocols.envelope import Envelope, Failure, Outcome
from ..protocols.records import Retried
from .replies import read_outcome
from .schema import Mismatch, signature_of
from .taps import Arrival, Tap

if TYPE_CHECKING:
    from .client import Client

T = TypeVar("T")


class Stream(Generic[T]):
    """Iterate with `for` or `async for`. A `Retried` means that all before it is void, and starts again.

    It ends when the message does: `result` is then the reply, or the iteration raises `CallFailed`.
    Closing or dropping it before that cancels the work, unless it was made with `detach`.
    """

    def __init__(self, client: Client, envelope: Envelope, kind: Any, timeout_s: float | None) -> None:
        self.result: Any = None
        self._client = client
        self._envelope = envelope
        self._kind = kind
        self._timeout_s = timeout_s
        self._tap = Tap()
        self._is_sent = self._is_over = False

    @property
    def message_id(self) -> str:
        """For an `astream`, known once it has been awaited, entered or read."""
        return self._envelope.id

    def close(self) -> None:
        """It never blocks."""
        if not self._is_over:
            self._is_over = True
            self._client.untap(self._envelope.id, self._tap)
            self._tap.end(Outcome(""))  # for a reader in another thread

    async def aclose(self) -> None:
        self.close()

    def __del__(self) -> None:
        if self._is_sent and not self._is_over:
            self._client.drop_tap(self._tap)

    def _send(self, wait: bool = True) -> bool:
        if not (self._is_sent or self._is_over):
            self._is_sent = self._client.tap(self._envelope, self._tap, wait, self._timeout_s)
            if self._is_over:  # it was closed while this waited for room
                self._client.untap(self._envelope.id, self._tap)
        return self._is_sent or self._is_over

    def _read(self, arrival: Arrival | None, stop: type[Exception]) -> T | Retried:
        if isinstance(arrival, Retried):
            return arrival
        if isinstance(arrival, bytes):
            return self._item(arrival)
        was_closed = self._is_over
        self.close()
        if isinstance(arrival, Exception):
            raise arrival
        if arrival and not was_closed:
            self.result = read_outcome(arrival, self._kind)
        raise stop

    def _item(self, data: bytes) -> T:
        shape = (
            signature_of(getattr(self._kind, "__func__", self._kind)).item if callable(self._kind) else None
        )
        try:
            return shape.load(data, 0) if shape else codec.decode(data)  # type: ignore[no-any-return]
        except Mismatch as mismatch:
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
        self._client.check_may_wait()
        return self._read(None if self._is_over else self._tap.take(None), StopIteration)

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        try:
            if not self._send(wait=False):
                await asyncio.to_thread(self._send)
        except asyncio.CancelledError:
            self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T | Retried:
        await self
        loop, arrived, arrival = asyncio.get_running_loop(), asyncio.Event(), None

        def wake() -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(arrived.set)

        self._tap.wake = wake
        try:
            while not self._is_over and (arrival := self._tap.take(0)) is None:
                await arrived.wait()
                arrived.clear()
        finally:
            self._tap.wake = None
        return self._read(arrival, StopAsyncIteration)
