"""Who in this process waits for which message's outcome, and until when. No I/O, and no locking."""

from __future__ import annotations

import heapq
import itertools
from collections.abc import Callable, Iterator
from queue import Empty, SimpleQueue
from time import monotonic

from ...protocols.envelope import Envelope, Outcome
from ...protocols.errors import CallTimeout

Listener = Callable[[Outcome | Exception], None]
Heard = SimpleQueue[Outcome | Exception]

SHORTEST_WAIT_S = 0.05
"""Even a timeout of 0 gives the node time to answer what it knows already."""


def timed_out(envelope: Envelope, timeout_s: float | None) -> CallTimeout:
    is_attached = envelope.headers and envelope.headers.stream == "attached"
    fate = "is cancelled with its stream" if is_attached else "was not cancelled, and may yet be handled"
    return CallTimeout(
        f"{envelope.recipient!r} gave no reply to {envelope.kind!r} within {timeout_s:.3g} s. "
        f"The message{f' ({envelope.id})' if envelope.id else ''} {fate}."
    )


def wait_for(heard: Heard, deadline: float | None) -> Outcome | Exception | None:
    try:
        return heard.get(timeout=None if deadline is None else max(0, deadline - monotonic()))
    except Empty:
        return None


class Waiters:
    def __init__(self) -> None:
        self.by_id: dict[str, list[Listener]] = {}
        """An idempotency key can give one message several."""
        self._deadlines: list[tuple[float, int, Envelope, float, Listener]] = []
        self._tickets = itertools.count()

    def add(self, message_id: str, done: Listener) -> None:
        self.by_id.setdefault(message_id, []).append(done)

    def remove(self, message_id: str, done: Listener) -> bool:
        listeners = self.by_id.get(message_id, [])
        if done not in listeners:
            return False
        listeners.remove(done)
        if not listeners:
            del self.by_id[message_id]
        return True

    def take_all(self) -> list[Listener]:
        listeners = [done for found in self.by_id.values() for done in found]
        self.by_id, self._deadlines = {}, []
        return listeners

    def expire_after(self, timeout_s: float, envelope: Envelope, done: Listener) -> bool:
        """True if this is now the earliest deadline."""
        if len(self._deadlines) > 2 * len(self.by_id) + 100:
            self._deadlines = sorted(entry for entry in self._deadlines if entry[2].id in self.by_id)
        entry = (monotonic() + timeout_s, next(self._tickets), envelope, timeout_s, done)
        heapq.heappush(self._deadlines, entry)
        return self._deadlines[0] is entry

    @property
    def next_deadline(self) -> float | None:
        return self._deadlines[0][0] if self._deadlines else None

    def overdue(self, now: float) -> Iterator[tuple[Envelope, float, Listener]]:
        while self._deadlines and self._deadlines[0][0] <= now:
            yield heapq.heappop(self._deadlines)[2:]
