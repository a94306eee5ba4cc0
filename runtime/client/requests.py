"""What a handle waits for besides replies: confirmations, outcomes and answers. Each has an async twin."""

from __future__ import annotations

import asyncio
import itertools
from abc import abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import Any

from ...protocols import frames
from ...protocols.envelope import Outcome, is_derived_id
from ...protocols.errors import CallTimeout, NodeDown, StorageFull
from .connection import ConnectionState
from .outbox import Outbox
from .spool import Spool, sync
from .waiters import SHORTEST_WAIT_S, Heard, Listener, Waiters, wait_for


class PendingRequests(ConnectionState):
    _spool: Spool | None

    def _reset_requests(self) -> None:
        self._outbox = Outbox()
        self._waiters = Waiters()
        self._asks: dict[int, tuple[frames.Ask, Future[frames.Answer]]] = {}
        self._numbers = itertools.count(1)
        self._refusal: str | None = None
        self._refusals = 0
        self._forgotten: dict[str, int] = {}
        """Ids that can be sent again, while an item for their last reader may be on its way."""

    @abstractmethod
    def _send_batch(self) -> None: ...

    # That mail is stored

    def flush(self, timeout_s: float | None = None, *, patient: bool = False) -> None:
        """Return once all that was sent before is stored: in the journal, or with no node, in the spool.

        If `patient`, wait out a full disk too.
        """
        self.check_may_wait()
        with self._lock:
            if not self._changed.wait_for(self._begin_flush(patient), timeout_s):
                raise _unstored(timeout_s)
            unsynced = self._unsynced()
        sync(unsynced)

    async def aflush(self, timeout_s: float | None = None) -> None:
        self.check_process()
        with self._lock:
            is_stored = self._begin_flush(False)
        if not await self._changed.until(is_stored, timeout_s):
            raise _unstored(timeout_s)
        with self._lock:
            unsynced = self._unsynced()
        if unsynced:
            await asyncio.to_thread(sync, unsynced)

    def _unsynced(self) -> list[Path]:
        return self._spool.paths() if self._spool and not self._connected else []

    @property
    def is_spooled(self) -> bool:
        """All that is not confirmed would outlive this handle."""
        with self._lock:
            return self._spool is not None and not self._outbox.has_calls

    def _begin_flush(self, patient: bool) -> Callable[[], bool]:
        outbox, refusals = self._outbox, self._refusals
        if outbox.buffer or (outbox.unconfirmed and outbox.awaited < outbox.number):
            self._send_batch()
        target = outbox.taken

        def is_stored() -> bool:
            if outbox.confirmed >= target or (not self._connected and self.is_offline and self.is_spooled):
                return True
            if self.down:
                raise NodeDown(self.down)
            if self._refusals != refusals and not patient:
                raise self._storage_full()
            return False

        return is_stored

    @property
    def unconfirmed(self) -> int:
        with self._lock:
            outbox = self._outbox
            return outbox.taken - outbox.confirmed - outbox.dropped + len(outbox.buffer)

    def _storage_full(self) -> StorageFull:
        return StorageFull(
            f"The node cannot write its journal ({self._refusal}), so it accepts nothing for now. "
            "Make room on its disk. Sends that did not raise are kept, and stored once there is."
        )

    # How a message ended

    def outcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        self.check_may_wait()
        heard: Heard = SimpleQueue()
        self._listen_for(message_id, heard.put)
        try:
            found = wait_for(
                heard, None if timeout_s is None else monotonic() + max(timeout_s, SHORTEST_WAIT_S)
            )
        finally:
            self.forget(message_id, heard.put)
        return _outcome(found, message_id, timeout_s)

    async def aoutcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        self.check_process()
        heard: Future[Outcome | Exception] = _uncancellable()
        self._listen_for(message_id, heard.set_result)
        found = None
        try:
            async with asyncio.timeout(None if timeout_s is None else max(timeout_s, SHORTEST_WAIT_S)):
                found = await asyncio.wrap_future(heard)
        except TimeoutError:
            pass
        finally:
            self.forget(message_id, heard.set_result)
        return _outcome(found, message_id, timeout_s)

    def _listen_for(self, message_id: str, done: Listener) -> None:
        with self._lock:
            self._tell(frames.Await([message_id]))
            self._waiters.add(message_id, done)

    def forget(self, message_id: str, done: Listener) -> bool:
        with self._lock:
            was_waiting = self._waiters.remove(message_id, done)
            if was_waiting and self._connected and message_id not in self._waiters.by_id:
                self._say_forget(message_id)
            return was_waiting

    def _say_forget(self, message_id: str) -> None:
        self._tell(frames.Forget(message_id))
        if is_derived_id(message_id):
            self._age_forgotten()
            self._forgotten.pop(message_id, None)
            self._forgotten[message_id] = self._outbox.number

    def _age_forgotten(self) -> None:
        """Once a later batch is confirmed, all that the node sent before it forgot has arrived."""
        forgotten = self._forgotten
        while forgotten and forgotten[oldest := next(iter(forgotten))] < self._outbox.settled:
            del forgotten[oldest]

    # Answers

    def ask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        self.check_may_wait()
        number, answer = self._begin_ask(request)
        try:
            return answer.result(timeout_s)
        finally:
            with self._lock:
                self._asks.pop(number, None)

    async def aask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        self.check_process()
        number, answer = self._begin_ask(request)
        try:
            async with asyncio.timeout(timeout_s):
                return await asyncio.wrap_future(answer)
        finally:
            with self._lock:
                self._asks.pop(number, None)

    def _begin_ask(self, request: frames.Request) -> tuple[int, Future[frames.Answer]]:
        answer: Future[frames.Answer] = _uncancellable()
        with self._lock:
            ask = frames.Ask(next(self._numbers), request)
            self._tell(ask)
            ask.repeat = self._connected
            self._asks[ask.number] = ask, answer
        return ask.number, answer

    def _tell(self, frame: frames.Frame) -> None:
        """Send a frame after all the mail that came before it."""
        if self.down:
            self.check_up()
        if self._outbox.buffer:
            self._send_batch()
        if self._connected:
            self._link.send(frame)

    def _fail_waits(self, why: str, *, for_good: bool) -> None:
        with self._lock:
            self.down, self._connected, self._refusal = why, False, None
            waiting: list[Callable[[Any], None]] = [*self._waiters.take_all()]
            waiting += [answer.set_exception for _, answer in self._asks.values()]
            self._asks = {}
            # Either leaves no credit, so the next send takes the slow path and looks at `down`.
            (self._outbox.abandon if for_good else self._outbox.suspend)()
            if for_good and self._spool:
                self._spool.close(self._outbox.spooled_confirmed)
            self._changed.notify_all()
        for done in waiting:
            done(NodeDown(why))


def _uncancellable() -> Future[Any]:
    """The link's thread sets it, and must not find that a task has cancelled it meanwhile."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def _unstored(timeout_s: float | None) -> CallTimeout:
    return CallTimeout(f"The node did not store what was sent within {timeout_s:.3g} s.")


def _outcome(found: Outcome | Exception | None, message_id: str, timeout_s: float | None) -> Outcome:
    if found is None:
        raise CallTimeout(f"The message {message_id} did not end within {timeout_s:.3g} s.")
    if isinstance(found, Exception):
        raise found
    return found
