"""What a handler emits, on its way to its caller. The handler goes ahead of its reader only so far."""

from __future__ import annotations

import asyncio

from ...protocols import frames
from ...protocols.envelope import Failure
from .connection import ActorConnection
from .invocation import DeadLetterNow, Invocation

_BYTES_AHEAD = 2**20


def is_streaming(work: Invocation) -> bool:
    return bool(work.envelope.headers and work.envelope.headers.stream) and not work.unheard


class ItemWriter:
    def __init__(self, connection: ActorConnection) -> None:
        self._connection = connection

    def emit(self, work: Invocation, data: bytes) -> None:
        if self._put(work, data, gathers=False):
            self.catch_up(work)

    async def aemit(self, work: Invocation, data: bytes) -> None:
        if self._put(work, data, gathers=True):
            await self.acatch_up(work)
        elif is_streaming(work):
            await asyncio.sleep(0)  # so that it is sent, whatever the handler does next

    def catch_up(self, work: Invocation, *, is_last: bool = False) -> None:
        answer = self._connection.ask(self._request(work))
        if not is_last:
            self._hear(work, answer.error, answer.value)

    async def acatch_up(self, work: Invocation, *, is_last: bool = False) -> None:
        answer = await self._connection.aask(self._request(work))
        if not is_last:
            self._hear(work, answer.error, answer.value)

    def _put(self, work: Invocation, data: bytes, *, gathers: bool) -> bool:
        """True if the reader is to catch up now."""
        work.check_interrupted()
        if not is_streaming(work):
            return False
        if left := self._connection.emit(work.envelope.id, data, gathers=gathers):
            self._hear(work, left.error, False)
            return False
        work.items_ahead += 1
        work.bytes_ahead += len(data)
        return work.items_ahead >= frames.ITEMS_AHEAD or work.bytes_ahead >= _BYTES_AHEAD

    def _request(self, work: Invocation) -> frames.CatchUp:
        work.items_ahead = work.bytes_ahead = 0
        with self._connection.lock:
            if self._connection.inbox:  # nothing can give it back while this waits
                self._connection.flush(give_back=True)
        return frames.CatchUp(work.envelope.id)

    def _hear(self, work: Invocation, error: Failure | None, has_reader: bool) -> None:
        # A step that may not be repeated is not unwound, but goes on unheard.
        if error and not (work.past and None in work.past.steps.values()):
            raise DeadLetterNow(error)
        work.unheard = not has_reader
