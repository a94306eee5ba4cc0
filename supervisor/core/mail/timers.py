"""Repeating timers. Each is journalled with its next time, so a restart neither loses nor doubles a tick."""

from __future__ import annotations

from functools import partial

from ....protocols.addresses import child_of
from ....protocols.envelope import Envelope, Headers
from .messages import CANCELLED, MessageTable


class Timers:
    def __init__(self, messages: MessageTable) -> None:
        self._messages = messages
        self._turn = messages.turn
        self._requests: dict[str, Envelope] = {}
        self._ticks: dict[str, str] = {}

    def set(self, request: Envelope) -> None:
        assert request.headers
        old = self._requests.get(request.id)
        # Setting it again at each start must not keep putting the next tick off.
        if not (
            old
            and (old.headers, old.payload, old.priority)
            == (request.headers, request.payload, request.priority)
        ):
            self.schedule(request, self._turn.wall + request.headers.every_s)

    def schedule(self, request: Envelope, at: float) -> None:
        self._requests[request.id] = request
        self._messages.journal.save_timer(request.id, request, at)
        self._turn.wall_timers.set(("timer", request.id), at, partial(self._tick, request, at))

    def adopt_tick(self, envelope: Envelope) -> None:
        """Note a tick that was pending when the last supervisor process ended."""
        if envelope.headers and envelope.headers.timer:
            self._ticks[envelope.headers.timer] = envelope.id

    def cancel(self, timer_id: str) -> bool:
        if self._requests.pop(timer_id, None) is None:
            return False
        tick = self._messages.pending.get(self._ticks.pop(timer_id, ""))
        if tick and (box := self._messages.home_of(tick)) and not box.is_out(tick):
            box.withdraw(tick)
            self._messages.finish(tick, "cancelled", CANCELLED)
        self._messages.journal.save_timer(timer_id, None)
        self._turn.wall_timers.drop(("timer", timer_id))
        return True

    def cancel_all_to(self, name: str) -> None:
        for request in [
            request for request in self._requests.values() if child_of(request.recipient) == name
        ]:
            self.cancel(request.id)

    def _tick(self, request: Envelope, at: float) -> None:
        assert request.headers
        messages, every_s = self._messages, max(request.headers.every_s, 0.001)
        if messages.journal.error:  # ticks must not pile up in memory while the disk is full
            self._turn.wall_timers.set(
                ("timer", request.id), self._turn.wall + 0.25, partial(self._tick, request, at)
            )
            return
        if self._ticks.get(request.id) not in messages.pending:
            tick = messages.compose(request.recipient, request.kind, request.payload)
            tick.sender, tick.priority, tick.version = request.sender, request.priority, request.version
            tick.headers = Headers(timer=request.id, born_at=request.born_at)
            self._ticks[request.id] = tick.id
            messages.post([tick])
        missed = max(0.0, (self._turn.wall - at) // every_s)
        self.schedule(request, max(at + (missed + 1) * every_s, self._turn.wall + max(every_s / 100, 0.0005)))
