"""Rate limits. Each delivery counts until a period after it began, and is stored before it goes.

An ordinary child's waiting mail is moved out of its lanes into its `Throttle`, and comes back when it can be
delivered. A key's mail stays in its lanes, and the key itself waits there.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter, deque
from collections.abc import Iterable
from functools import partial
from typing import Any

from ....protocols import frames
from ....protocols.addresses import key_of
from ....protocols.envelope import Envelope
from ...journal.writer import Journal
from ..tick import Tick
from .mailbox import Mailbox
from .mailboxes import Mailboxes
from .pending import PendingMessages
from .throttle import Spending, Throttle

_MOVED_AT_ONCE = 10_000


def _rate_key(envelope: Envelope) -> str:
    return (envelope.headers.rate_key or key_of(envelope.recipient) or "") if envelope.headers else ""


class RateLimits:
    def __init__(self, tick: Tick, journal: Journal, pending: PendingMessages, mailboxes: Mailboxes) -> None:
        self._tick, self._journal, self._pending, self._mailboxes = tick, journal, pending, mailboxes
        self._throttles: dict[Mailbox, Throttle[Any]] = {}
        self._tickets = itertools.count(1)
        self._asking: dict[Mailbox, str] = {}
        self._permitted: dict[Mailbox, str] = {}
        """Keys' mailboxes, each with the rate key of its next message."""
        self._counts: Counter[str] = Counter()
        self.crowded: dict[str, set[str]] = {}
        """By `frames.rate_room`: the rate keys that have had their share of a mailbox, and who was told."""
        self.uncrowded: list[tuple[str, set[str]]] = []

    def _throttle(self, child: Mailbox) -> Throttle[Any]:
        if child not in self._throttles:
            self._throttles[child] = Throttle()
        return self._throttles[child]

    def restore(self, rows: Iterable[tuple[str, str, int, float]]) -> None:
        for name, key, count, until in rows:
            if (child := self._mailboxes.get(name)) and child.is_limited and until > self._tick.wall:
                left_s = min(until - self._tick.wall, child.spec.rate_period_s)  # the clock may have jumped
                self._throttle(child).reserve(key, count)
                self._note_spent(child, Spending(key, count, self._tick.now + left_s))

    def follow_spec(self, child: Mailbox) -> None:
        if throttle := self._throttles.get(child):
            throttle.reopen()
            self._expire(child)

    def forget(self, child: Mailbox) -> None:
        self._throttles.pop(child, None)
        self._tick.steady_timers.drop(("rate", child))
        for box in child.members:
            self._asking.pop(box, None)
            self._permitted.pop(box, None)

    # An ordinary child

    def fill_lanes(self, box: Mailbox, count: int) -> list[Envelope]:
        """Leave in its lanes only mail that may go now. All that this returns is to be spent or released."""
        throttle = self._throttle(box)
        for _ in range(_MOVED_AT_ONCE):
            if (lane := box.next_lane()) is None:
                break
            self._enrol(box, lane[0])
        else:
            self._tick.steady_timers.set(
                ("sort", box), self._tick.now, partial(self._mailboxes.mark_changed, box)
            )
            return []
        held_up = {lane[0].priority for lane in box.lanes if lane}  # by a retry that keeps its order
        chosen: list[Envelope] = []
        while len(chosen) < count and (
            taken := throttle.take(box.spec, lambda each, _: box.is_throttled(each), held_up)
        ):
            box.withdraw(taken[0])
            chosen.append(taken[0])
        box.put_back(chosen)
        return chosen

    def release(self, box: Mailbox, mail: list[Envelope]) -> None:
        """It was not taken from its lanes, and keeps its turn."""
        throttle = self._throttle(box)
        for envelope in mail:
            if envelope.id in self._pending:  # or its payload was lost
                self._enrol(box, envelope)
        for envelope in reversed(mail):
            throttle.release(_rate_key(envelope))
            throttle.move_turn(envelope.priority, _rate_key(envelope), to_end=False)

    def _enrol(self, box: Mailbox, envelope: Envelope) -> None:
        box.move_aside(envelope)
        box.throttled.add(envelope.id)
        state = self._pending.state(envelope.id)
        state.rate_ticket = state.rate_ticket or next(self._tickets)
        self._throttle(box).add(envelope, envelope.priority, _rate_key(envelope), state.rate_ticket)

    # A key

    def permits(self, box: Mailbox, lane: deque[Envelope] | None) -> bool:
        """Whether a key may be given the head of this lane. If not, its mailbox is marked when it may."""
        if not (box.is_limited or self._permitted or self._asking):
            return lane is not None
        key = _rate_key(lane[0]) if lane and box.is_limited else None
        if self._permitted.get(box, key) != key:
            self._throttle(box.child).release(self._permitted.pop(box))
            self._grant(box.child)
        if lane is None or key is None:
            self._asking.pop(box, None)
            return lane is not None
        if box not in self._permitted and self._asking.get(box) != key:
            self._asking[box] = key
            self._throttle(box.child).add(box, lane[0].priority, key, next(self._tickets))
            self._grant(box.child)
        return box in self._permitted

    def _grant(self, child: Mailbox) -> None:
        while taken := self._throttle(child).take(child.spec, lambda box, key: self._asking.get(box) == key):
            self._permitted[taken[0]] = self._asking.pop(taken[0])
            self._mailboxes.mark_changed(taken[0])

    # Spending

    def spend(self, box: Mailbox, mail: list[Envelope]) -> None:
        child, period_s = box.child, box.spec.rate_period_s
        self._permitted.pop(box, None)
        spendings: dict[str, Spending] = {}
        for envelope in mail:
            key = _rate_key(envelope)
            spending = spendings.setdefault(key, Spending(key, 0, math.inf))
            spending.count += 1
            self._pending.state(envelope.id).spending = spending
        for key, spending in spendings.items():
            self._throttle(child).move_turn(mail[0].priority, key, to_end=True)
            self._journal.save_spending(child.name, key, spending.count, self._tick.wall + period_s)

    def begin(self, box: Mailbox, mail: Iterable[Envelope], *, once_synced: bool = False) -> None:
        """Its period starts, unless it has already."""
        period_s = box.spec.rate_period_s
        for envelope in mail if box.child in self._throttles else ():
            state = self._pending.find_state(envelope.id)
            if state and (spending := state.spending) and spending.until == math.inf:
                spending.until = self._tick.now + period_s
                self._note_spent(box.child, spending)
                if once_synced:
                    self._tick.once_synced.append(partial(self._count_from_now, spending, period_s))

    def refund(self, box: Mailbox, mail: Iterable[Envelope]) -> None:
        """It has come back without having begun."""
        if throttle := self._throttles.get(box.child):
            for envelope in mail:
                state = self._pending.find_state(envelope.id)
                if state and (spending := state.spending) and spending.count:
                    spending.count, state.spending = spending.count - 1, None
                    throttle.release(spending.key)
            self._expire(box.child)

    def _count_from_now(self, spending: Spending, period_s: float, _: bool) -> None:
        """Its delivery has waited for the disk until now."""
        spending.until = self._tick.now + period_s

    def _note_spent(self, child: Mailbox, spending: Spending) -> None:
        (spent := self._throttle(child).spent).append(spending)
        if len(spent) == 1:
            self._tick.steady_timers.set(("rate", child), spending.until, partial(self._expire, child))

    def _expire(self, child: Mailbox) -> None:
        throttle = self._throttle(child)
        throttle.expire(self._tick.now)
        if throttle.spent:
            self._tick.steady_timers.set(
                ("rate", child), throttle.spent[0].until, partial(self._expire, child)
            )
        if child.spec.keyed:
            self._grant(child)
        elif throttle.has_waiting:
            self._mailboxes.mark_changed(child)

    def waiting(self, child: Mailbox) -> int:
        return sum(len(box.throttled) + box.in_lanes * (box in self._asking) for box in child.members)

    # Room. A rate key may have as much waiting as its mailbox has room left, so some is always left.

    def count(self, child: Mailbox, envelope: Envelope, change: int) -> None:
        name = frames.rate_room(envelope)
        self._counts[name] = count = self._counts[name] + change
        if not count:
            del self._counts[name]
        messages, size = child.room
        if count and (count >= messages or count * len(envelope.payload) >= size):
            self.crowded.setdefault(name, set())
        elif name in self.crowded:
            self.uncrowded.append((name, self.crowded.pop(name)))
