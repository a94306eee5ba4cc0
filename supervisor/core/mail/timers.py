"""Repeating timers. Each is journalled with its next time, so a restart neither loses nor doubles a tick."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ....protocols import addresses, cron
from ....protocols.envelope import PRIORITIES, SYSTEM, Envelope, Headers, timer_id
from ....protocols.specs import Child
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
        self._timers: dict[str, tuple[Envelope, float]] = {}
        """Each request, and its next time."""
        self._last_sent: dict[str, str] = {}

    def set(self, request: Envelope) -> None:
        """Setting it again at each start neither puts the next tick off nor loses one that was missed."""
        old, at = self._timers.get(request.id, (None, 0.0))
        if old is None or _timing(old) != _timing(request):
            self.schedule(request, _next_time(request, self._tick.wall, self._tick.wall))
        elif _message(old) != _message(request):
            self.schedule(request, at)

    def follow(self, spec: Child) -> None:
        """Make the timers that the tree has set for this child those of its spec."""
        wanted = {request.id: request for request in _requests_of(spec, self._tick.wall)}
        self.cancel_where(
            lambda old: (
                old.sender == SYSTEM
                and addresses.child_of(old.recipient) == spec.name
                and old.id not in wanted
            )
        )
        for request in wanted.values():
            self.set(request)

    def schedule(self, request: Envelope, at: float) -> None:
        self._timers[request.id] = request, at
        self._journal.save_timer(request.id, request, at)
        self._tick.wall_timers.set(("timer", request.id), at, partial(self._fire, request, at))

    def adopt_tick(self, envelope: Envelope) -> None:
        """Note a tick that was pending when the last supervisor process ended."""
        if envelope.headers and envelope.headers.timer:
            self._last_sent[envelope.headers.timer] = envelope.id

    def cancel(self, timer: str) -> bool:
        if self._timers.pop(timer, None) is None:
            return False
        if sent := self._pending.get(self._last_sent.pop(timer, "")):
            self._withdraw(sent)
        self._journal.save_timer(timer, None)
        self._tick.wall_timers.drop(("timer", timer))
        return True

    def cancel_where(self, is_chosen: Callable[[Envelope], bool]) -> None:
        for request in [request for request, _ in self._timers.values() if is_chosen(request)]:
            self.cancel(request.id)

    def _fire(self, request: Envelope, at: float) -> None:
        if self._journal.error:  # ticks must not pile up in memory while the disk is full
            self._tick.wall_timers.set(
                ("timer", request.id), self._tick.wall + 0.25, partial(self._fire, request, at)
            )
            return
        if self._last_sent.get(request.id, "") not in self._pending:
            self._last_sent[request.id] = self._send(request)
        self.schedule(request, _next_time(request, at, self._tick.wall))


def _timing(request: Envelope) -> object:
    return request.headers and (request.headers.every_s, request.headers.cron)


def _message(request: Envelope) -> object:
    return request.payload, request.priority, request.sender == SYSTEM


def _next_time(request: Envelope, last: float, now: float) -> float:
    """Those that were missed since `last` are passed over."""
    assert request.headers
    if request.headers.cron:
        return cron.next_time(*request.headers.cron, max(last, now))
    every_s = max(request.headers.every_s, 0.001)
    missed = max(0.0, (now - last) // every_s)
    return max(last + (missed + 1) * every_s, now + max(every_s / 100, 0.0005))


def _requests_of(spec: Child, now: float) -> list[Envelope]:
    requests = []
    for each in spec.schedules:
        to = spec.name if each.key is None else addresses.address(spec.name, each.key)
        own_id = timer_id(to, each.kind, each.name)
        request = Envelope(own_id, SYSTEM, to, each.kind, each.payload, own_id, "", now)
        request.priority = PRIORITIES[each.priority]
        request.headers = (
            Headers(cron=(each.cron, each.tz)) if each.cron else Headers(every_s=each.every_s or 0)
        )
        requests.append(request)
    return requests
