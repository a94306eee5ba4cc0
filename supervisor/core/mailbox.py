"""One child's waiting mail, in four lanes. It outlives the child's processes."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...protocols.envelope import ENVELOPE_BYTES, Envelope, payload_bytes, priority_of
from ...protocols.frames import Batching
from ...protocols.sealed import reseal
from ...protocols.specs import Child

if TYPE_CHECKING:
    from .process import Process

MAX_WINDOW = 1024
FAILING_AFTER = 10
DELIVERY_BYTES = 2**20


class Mailbox:
    def __init__(self, spec: Child) -> None:
        self.spec = spec
        self.name = spec.name
        self.sealed = reseal(spec)
        self.durable = spec.durable
        self.lanes: list[deque[Envelope]] = [deque() for _ in range(4)]
        self.blocked: dict[int, Envelope] = {}
        """Lanes that wait for their first message to be retried."""
        self.aside: dict[str, Envelope] = {}
        """Mail that is not due: delayed, or a pool's retries."""
        self.retrying: set[str] = set()
        self.size = 0
        self._payload_bytes = 0
        self._withdrawn: set[int] = set()
        """Cancelled or expired mail stays in its lane until reached, since a deque is slow to search."""

        self.processes: list[Process] = []
        self.halted = False
        self.paused = False
        self.state: bytes | None = None
        self.forgets_state = False
        self.versions: dict[str, int] = {}
        self.batches: dict[str, Batching] = {}
        self.gathered_since: float | None = None
        self.window = 1
        """How many messages make a few milliseconds' work."""
        self.max_window = MAX_WINDOW
        self.dead_streak = 0
        self.resting = False
        self.quiet = False
        """It crashed on an event, so events about it are not published: they could feed a loop."""
        self.unstored = [0, 0]
        """Handled and dead messages that the journal does not count."""

        self.waits_for: dict[Mailbox, None] = {}
        """The full mailboxes that its output went to."""
        self.producers: dict[Mailbox, None] = {}
        self.credited: set[tuple[str, str]] = set()
        """The handles that think there is room, each with the name that it sends to."""
        self.starved: set[tuple[str, str]] = set()

    @property
    def room(self) -> tuple[int, int]:
        used = self._payload_bytes + self.size * ENVELOPE_BYTES
        return self.spec.mailbox_size - self.size, int(self.spec.mailbox_mb * 2**20) - used

    @property
    def full(self) -> bool:
        return min(self.room) <= 0

    @property
    def failing(self) -> bool:
        return self.dead_streak >= FAILING_AFTER

    @property
    def in_lanes(self) -> int:
        return self.size - len(self.aside)

    def put(self, envelope: Envelope) -> None:
        self.lanes[envelope.priority].append(envelope)
        self.size += 1
        self._payload_bytes += len(envelope.payload)

    def put_all(self, mail: list[Envelope]) -> None:
        for priority, run in itertools.groupby(mail, priority_of):
            self.lanes[priority] += run
        self.size += len(mail)
        self._payload_bytes += payload_bytes(mail)

    def put_back(self, mail: list[Envelope]) -> None:
        """Return mail to the head of its lanes, in its order."""
        for envelope in reversed(mail):
            self.lanes[envelope.priority].appendleft(envelope)
            self._payload_bytes += len(envelope.payload)
        self.size += len(mail)

    def put_aside(self, envelope: Envelope) -> None:
        self.aside[envelope.id] = envelope
        self.size += 1
        self._payload_bytes += len(envelope.payload)

    def withdraw(self, envelope: Envelope) -> None:
        """Remove a message that is in this mailbox."""
        self.size -= 1
        self._payload_bytes -= len(envelope.payload)
        self.retrying.discard(envelope.id)
        if self.blocked.get(envelope.priority) is envelope:
            del self.blocked[envelope.priority]
        if self.aside.pop(envelope.id, None) is None:
            self._withdrawn.add(id(envelope))
            if len(self._withdrawn) > self.size:
                self.lanes = [deque(e for e in lane if id(e) not in self._withdrawn) for lane in self.lanes]
                self._withdrawn.clear()

    def holder_of(self, envelope: Envelope) -> Process | None:
        return next((p for p in self.processes if any(held is envelope for held in p.held)), None)

    def __iter__(self) -> Iterator[Envelope]:
        yield from (e for lane in reversed(self.lanes) for e in lane if id(e) not in self._withdrawn)
        yield from self.aside.values()

    def next_lane(self) -> deque[Envelope] | None:
        """The most urgent lane that has mail to give."""
        for priority in (3, 2, 1, 0):
            lane = self.lanes[priority]
            while self._withdrawn and lane and id(lane[0]) in self._withdrawn:
                self._withdrawn.remove(id(lane.popleft()))
            if lane and priority not in self.blocked:
                return lane
        return None

    def take(self, lane: deque[Envelope], count: int, kind: str | None = None) -> list[Envelope]:
        """Take up to `count` messages: all of this `kind` for a batch, or else none of a batch's kind."""
        if self._withdrawn or self.batches:
            mail = self._pick(lane, count, kind)
        else:
            mail = [lane.popleft() for _ in range(min(count, len(lane)))]
        size = payload_bytes(mail)
        while size > DELIVERY_BYTES * (16 if kind else 1) and len(mail) > 1:
            lane.appendleft(mail.pop())
            size -= len(lane[0].payload)
        self.size -= len(mail)
        self._payload_bytes -= size
        return mail

    def _pick(self, lane: deque[Envelope], count: int, kind: str | None) -> list[Envelope]:
        mail: list[Envelope] = []
        while lane and len(mail) < count:
            if id(lane[0]) in self._withdrawn:
                self._withdrawn.remove(id(lane.popleft()))
            elif (lane[0].kind if lane[0].kind in self.batches else None) == kind:
                mail.append(lane.popleft())
            else:
                break
        return mail

    def could_grow(self, lane: deque[Envelope], count: int) -> bool:
        """Whether later mail could join the batch at the head of this lane."""
        return len(lane) < count and not self.full and all(e.kind == lane[0].kind for e in lane)
