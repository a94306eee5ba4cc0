"""Repeating timers. Each is journalled with its next time, so a restart neither loses nor doubles a tick."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ....protocols.envelope import Envelope
from ...journal.writer import Journal
from ..tick import Tick
from .pending import PendingMessages


class Timers:
    """`send` sends a timer's message and gives its id. `withdraw` cancels that, unless it is running."""

    def __init__(
        self,
        tick: Tick,
        journal: Journal,
        pending: PendingMessages,
        send: Callable[[Envelope], str],
        withdraw: Callable[[Envelope], None],
    ) -> None:
        self._tick = tick
        self._journal = journal
        self._pending = pending
        self._send = send
        self._withdraw = withdraw
        self._requests: dict[str, Envelope] = {}
        self._last_sent: dict[str, str] = {}

    def set(self, request: Envelope) -> None:
        assert request.headers
        old = self._requests.get(request.id)
        # Setting it again at each start must not keep putting the next tick off.
        if not (
            old
            and (old.headers, old.payload, old.priority)
            == (request.headers, request.payload, request.priority)
        ):
            self.schedule(request, self._tick.wall + request.headers.every_s)

    def schedule(self, request: Envelope, at: float) -> None:
        self._requests[request.id] = request
        self._journal.save_timer(request.id, request, at)
        self._tick.wall_timers.set(("timer", request.id), at, partial(self._fire, request, at))

    def adopt_tick(self, envelope: Envelope) -> None:
        """Note a tick that was pending when the last supervisor process ended."""
        if envelope.headers and envelope.headers.timer:
            self._last_sent[envelope.headers.timer] = envelope.id

    def cancel(self, timer_id: str) -> bool:
        if self._requests.pop(timer_id, None) is None:
            return False
        if sent := self._pending.get(self._last_sent.pop(timer_id, "")):
            self._withdraw(sent)
        self._journal.save_timer(timer_id, None)
        self._tick.wall_timers.drop(("timer", timer_id))
        return True

    def cancel_where(self, is_chosen: Callable[[Envelope], bool]) -> None:
        for request in list(filter(is_chosen, self._requests.values())):
            self.cancel(request.id)

    def _fire(self, request: Envelope, at: float) -> None:
        assert request.headers
        every_s = max(request.headers.every_s, 0.001)
        if self._journal.error:  # ticks must not pile up in memory while the disk is full
            self._tick.wall_timers.set(
                ("timer", request.id), self._tick.wall + 0.25, partial(self._fire, request, at)
            )
            return
        if self._last_sent.get(request.id) not in self._pending:
            self._last_sent[request.id] = self._send(request)
        missed = max(0.0, (self._tick.wall - at) // every_s)
        self.schedule(request, max(at + (missed + 1) * every_s, self._tick.wall + max(every_s / 100, 0.0005)))
