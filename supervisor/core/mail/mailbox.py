"""One child's waiting mail, in four lanes. It outlives the child's processes."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeGuard

from ....protocols.envelope import ENVELOPE_BYTES, UNLOADED, Envelope, payload_bytes, priority_of
from ....protocols.frames import Batching
from ....protocols.policies import Policy, policy_for, policy_of
from ....protocols.runs import Mail
from ....protocols.spec_codec import reencode_spec
from ....protocols.specs import Child
from ...journal import spill
from ...journal.spill import SpilledRun
from .runs import PendingRun

MAX_WINDOW = 2048
FAILING_AFTER = 10
_READ_AHEAD = 16 * spill.RUN
DELIVERY_BYTES = 2**20

Used = tuple[int, int, int, int]
"""The messages and bytes of live mail, and then of mail that is for later."""


class Suspicion(NamedTuple):
    """Of a message or a key that was running when its shared process died."""

    company: int
    """How many may run in its process, itself included."""
    until: float


class Mailbox:
    def __init__(
        self, spec: Child, fetch: Callable[[SpilledRun], list[Envelope]], encoded_spec: bytes = b""
    ) -> None:
        self._fetch = fetch
        self.name = spec.name
        self.child: Mailbox = self
        """The one that stands in the tree, which for a key is its keyed child."""
        self.was_durable = False
        """The journal may hold its state, even if a reload has since made it not durable."""
        self.take_spec(spec, encoded_spec or reencode_spec(spec))
        self.lanes: list[deque[Envelope]] = [deque() for _ in range(4)]
        self._overflow: list[deque[Envelope | PendingRun | SpilledRun]] = [deque() for _ in range(4)]
        """What waits behind a lane: runs, mail that is in the journal alone, and all after those."""
        self._in_runs = [0] * 4
        self.blocked: set[str] = set()
        """The mail that waits in its lane to be retried. Nothing behind it goes first."""
        self.aside: dict[str, Envelope] = {}
        """Mail that is not due: delayed, parked, or a pool's retries."""
        self.later: set[str] = set()
        """Of that, what is delayed or parked. It has room of its own, and so keeps no live mail out."""
        self._later_bytes = 0
        self.parked = 0
        self.retrying: set[str] = set()
        self.suspects: dict[str, Envelope] = {}
        self.throttled: set[str] = set()
        """Both are aside, and yet due: they wait for a process to themselves, or for a rate limit."""
        self.size = 0
        self._payload_bytes = self._spilled_bytes = 0
        self._withdrawn: set[int] = set()
        """Cancelled or expired mail stays in its lane until reached, since a deque is slow to search."""

        self.start_failure = ""
        """Why its last start failed, until one succeeds."""
        self.last_error: str | None = None
        """Of a key or a handler whose crash the tree does not hear of."""
        self.is_stopped = False
        self.paused = False
        self.state: bytes | None = None
        self.forgets_state = False
        self.versions: dict[str, int] = {}
        self.batches: dict[str, Batching] = {}
        self.policies: dict[str, Policy] = {}
        self.gathered_since: float | None = None
        self.window = 1
        """How many messages make a few milliseconds' work."""
        self.max_window = MAX_WINDOW
        self.dead_streak = 0
        self.failed_streak = 0
        """Attempts that have failed since one succeeded."""
        self.backing_off = False
        self.last_chances: dict[str, Envelope] = {}
        """A failing pool's retries that would be dead letters if they failed again. They go one at a time."""
        self.mutes_events = False
        """It crashed on an event, so events about it are not published: they could feed a loop."""
        self.unstored = [0, 0]
        """Handled and dead messages that the journal does not count."""

        self.waits_for: dict[Mailbox, None] = {}
        """The full mailboxes that its output went to."""
        self.producers: dict[Mailbox, None] = {}

    def take_spec(self, spec: Child, encoded_spec: bytes) -> None:
        self.spec, self.encoded_spec, self.durable = spec, encoded_spec, spec.durable
        self.was_durable |= spec.durable
        self.is_limited = bool(spec.rate_limit or spec.key_rate_limit)
        self._policy = policy_of(spec)

    def policy(self, envelope: Mail) -> Policy:
        return policy_for(self.child.policies, envelope.kind, self._policy)

    def runs_once(self, envelope: Mail) -> bool:
        return self.policy(envelope).max_attempts == 1

    def is_last_attempt(self, envelope: Envelope) -> bool:
        return envelope.attempt >= self.policy(envelope).max_attempts

    @property
    def members(self) -> Iterable[Mailbox]:
        """This one, and those of its keys."""
        return (self,)

    @property
    def used(self) -> Used:
        each, later = ENVELOPE_BYTES + (0 if self is self.child else len(self.name)), len(self.later)
        live_bytes = self._payload_bytes - self._later_bytes
        return (
            self.size - later,
            live_bytes + (self.size - later) * each,
            later,
            self._later_bytes + later * each,
        )

    @property
    def capacity(self) -> tuple[int, int]:
        return self.spec.mailbox_size, int(self.spec.mailbox_mb * 2**20)

    @property
    def room(self) -> tuple[int, int]:
        (messages, size), used = self.capacity, self.child.used
        return messages - used[0], size - used[1]

    @property
    def room_for_later(self) -> tuple[int, int]:
        (messages, size), used = self.capacity, self.child.used
        return messages - used[2], size - used[3]

    @property
    def full(self) -> bool:
        return min(self.room) <= 0

    @property
    def failing(self) -> bool:
        return self.dead_streak >= FAILING_AFTER

    @property
    def has_order(self) -> bool:
        """Its retries stay in their lanes."""
        return self.spec.ordered and (self.spec.keyed or self.spec.replicas == self.spec.concurrency == 1)

    @property
    def is_held_up(self) -> bool:
        """A pool's rest holds up only last attempts, unless every attempt is one."""
        return self.backing_off and (self.has_order or self.spec.max_attempts == 1)

    @property
    def in_lanes(self) -> int:
        """Or as good as there."""
        return self.size - len(self.aside) + len(self.suspects) + len(self.throttled)

    def put(self, envelope: Envelope) -> None:
        (self._overflow[envelope.priority] or self.lanes[envelope.priority]).append(envelope)
        self.size += 1
        self._payload_bytes += len(envelope.payload)

    def put_all(self, mail: list[Envelope]) -> list[Envelope]:
        """Returns those that stay in memory."""
        kept: list[Envelope] = []
        for priority, group in itertools.groupby(mail, priority_of):
            size = payload_bytes(alike := list(group))
            if self.must_spill(priority, size):
                kept += self._spill(self._overflow[priority], alike)
            else:
                kept += alike
                (self._overflow[priority] or self.lanes[priority]).extend(alike)
            self._payload_bytes += size
        self.size += len(mail)
        return kept

    def must_spill(self, priority: int, size: int) -> bool:
        overflow = self._overflow[priority]
        in_memory = len(self.lanes[priority]) + len(overflow) + self._in_runs[priority]
        is_spilling = bool(overflow) and isinstance(overflow[-1], SpilledRun)
        return is_spilling or in_memory >= spill.LANE_IN_MEMORY or not self._fits_in_memory(size)

    def _fits_in_memory(self, size: int) -> bool:
        return self._payload_bytes - self._spilled_bytes - self._later_bytes + size <= spill.BYTES_IN_MEMORY

    def put_run(self, pending: PendingRun) -> None:
        run = pending.run
        self._overflow[run.priority].append(pending)
        self._in_runs[run.priority] += run.count
        self.size += run.count
        self._payload_bytes += run.payload_bytes

    def _stays_closed(self, item: object) -> TypeGuard[PendingRun]:
        """It is a run, and nothing needs a look at each of its messages."""
        if not isinstance(item, PendingRun) or item.mail is not None:
            return False
        is_held = self.failed_streak or self.dead_streak or self.throttled or self.is_limited
        return not (is_held or item.run.kind in self.batches or self.runs_once(item.run))

    def take_runs(self, count: int) -> list[PendingRun]:
        """The closed runs that are next to be delivered, up to so many messages."""
        taken, room = list[PendingRun](), DELIVERY_BYTES
        for priority in (3, 2, 1, 0) if any(self._in_runs) else ():
            lane, overflow = self.lanes[priority], self._overflow[priority]
            while overflow and not lane and self._stays_closed(next_up := overflow[0]):
                run = next_up.run
                count, room = count - run.count, room - run.payload_bytes
                if count < 0 or room < 0:
                    break
                taken.append(next_up)
                overflow.popleft()
                self._in_runs[priority] -= run.count
                self.size -= run.count
                self._payload_bytes -= run.payload_bytes
            if taken or lane or overflow:
                break
        return taken

    def _spill(
        self, overflow: deque[Envelope | PendingRun | SpilledRun], mail: Iterable[Envelope]
    ) -> Iterator[Envelope]:
        for envelope in mail:
            if not spill.can_spill(envelope):
                overflow.append(envelope)
                yield envelope
                continue
            last = overflow[-1] if overflow else None
            if not isinstance(last, SpilledRun) or last.is_full:
                overflow.append(last := SpilledRun(self.name, envelope.priority, envelope.sent_at))
            last.serials.append(envelope.serial)
            last.payload_bytes += len(envelope.payload)
            self._spilled_bytes += len(envelope.payload)

    def put_spilled(self, spilled: SpilledRun) -> None:
        self._overflow[spilled.priority].append(spilled)
        self.size += len(spilled.serials)
        self._payload_bytes += spilled.payload_bytes
        self._spilled_bytes += spilled.payload_bytes

    def _load(self, spilled: SpilledRun) -> list[Envelope]:
        self._spilled_bytes -= spilled.payload_bytes
        return self._fetch(spilled)

    def spilled(self) -> list[SpilledRun]:
        return [item for overflow in self._overflow for item in overflow if isinstance(item, SpilledRun)]

    def load_spilled(self, spilled: SpilledRun) -> None:
        """Bring a run into memory ahead of its turn."""
        overflow = self._overflow[spilled.priority]
        place = next(place for place, item in enumerate(overflow) if item is spilled)
        overflow.rotate(-place)
        overflow.popleft()
        overflow.extendleft(reversed(self._load(spilled)))
        overflow.rotate(place)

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

    def move_aside(self, envelope: Envelope) -> None:
        """Take it out of its lane at once, since it will come back. It is last, or near the head."""
        lane = self._overflow[envelope.priority] or self.lanes[envelope.priority]
        if lane[-1] is envelope:
            lane.pop()
        else:
            head = self.lanes[envelope.priority]
            del head[next(place for place, found in enumerate(head) if found is envelope)]
        self.aside[envelope.id] = envelope

    def is_throttled(self, envelope: Envelope) -> bool:
        return envelope.id in self.throttled and self.aside[envelope.id] is envelope

    def count_as_later(self, envelope: Envelope) -> None:
        """Of a message that is aside, until it is withdrawn."""
        self.later.add(envelope.id)
        self._later_bytes += len(envelope.payload)

    def unload(self, envelope: Envelope) -> None:
        """Leave the payload of a message that is for later to the journal."""
        freed, envelope.payload = len(envelope.payload) - len(UNLOADED), UNLOADED
        self._payload_bytes -= freed
        self._later_bytes -= freed

    def withdraw(self, envelope: Envelope) -> None:
        """Remove a message that is in this mailbox."""
        self.size -= 1
        self._payload_bytes -= len(envelope.payload)
        if envelope.id in self.later:
            self.later.remove(envelope.id)
            self._later_bytes -= len(envelope.payload)
        self.retrying.discard(envelope.id)
        self.last_chances.pop(envelope.id, None)
        self.blocked.discard(envelope.id)
        self.suspects.pop(envelope.id, None)
        self.throttled.discard(envelope.id)
        if self.aside.pop(envelope.id, None) is None:
            self._withdrawn.add(id(envelope))
            if len(self._withdrawn) > self.size:
                self._overflow = [deque(self._opened(rest)) for rest in self._overflow]
                self._in_runs = [0] * 4
                self.lanes = [deque(e for e in lane if id(e) not in self._withdrawn) for lane in self.lanes]
                self._overflow = [
                    deque(e for e in rest if id(e) not in self._withdrawn) for rest in self._overflow
                ]
                self._withdrawn.clear()

    def __iter__(self) -> Iterator[Envelope]:
        """All that is not spilled."""
        for priority in (3, 2, 1, 0):
            for item in itertools.chain(self.lanes[priority], self._opened(self._overflow[priority])):
                if isinstance(item, Envelope) and id(item) not in self._withdrawn:
                    yield item
        yield from self.aside.values()

    def _opened(
        self, overflow: Iterable[Envelope | PendingRun | SpilledRun]
    ) -> Iterator[Envelope | SpilledRun]:
        for item in overflow:
            yield from item.open() if isinstance(item, PendingRun) else (item,)

    def count_stored(self) -> int:
        count = sum(bool(envelope.serial) for envelope in self.aside.values())
        for item in itertools.chain(*self.lanes, *self._overflow):
            if isinstance(item, SpilledRun):
                count += len(item.serials)
            elif isinstance(item, PendingRun) and item.mail is None:
                count += item.run.count * bool(item.run.serial)
            else:
                mail = item.open() if isinstance(item, PendingRun) else (item,)
                count += sum(bool(e.serial) and id(e) not in self._withdrawn for e in mail)
        return count

    def waiting_since(self) -> float | None:
        """When the oldest message at the head of a lane became due."""
        queues = map(itertools.chain, self.lanes, self._overflow)
        heads = [next((item for item in queue if id(item) not in self._withdrawn), None) for queue in queues]
        heads += [e for e in itertools.islice(self.aside.values(), 100) if self.is_throttled(e)]
        times = [head.run.sent_at for head in heads if isinstance(head, PendingRun)]
        times += [head.sent_at for head in heads if isinstance(head, SpilledRun)]
        times += [
            max(e.sent_at, e.headers.due_at if e.headers else 0) for e in heads if isinstance(e, Envelope)
        ]
        return min(times, default=None)

    def _moves_up(self, item: Envelope | PendingRun | SpilledRun, in_lane: int) -> bool:
        """Into a lane that still has mail. Only batches and rate limits look far down one."""
        if isinstance(item, SpilledRun):
            is_wanted = in_lane < _READ_AHEAD or bool(self.batches) or self.is_limited
            return is_wanted and self._fits_in_memory(item.payload_bytes)
        return not self._stays_closed(item)

    def next_lane(self) -> deque[Envelope] | None:
        """The most urgent lane that has mail to give."""
        for priority in (3, 2, 1, 0):
            lane, overflow = self.lanes[priority], self._overflow[priority]
            while True:
                if overflow and (
                    not lane or (len(lane) < spill.LANE_IN_MEMORY and self._moves_up(overflow[0], len(lane)))
                ):
                    if isinstance(item := overflow.popleft(), PendingRun):
                        self._in_runs[priority] -= item.run.count
                        lane += item.open()
                    else:
                        lane += self._load(item) if isinstance(item, SpilledRun) else [item]
                elif self._withdrawn and lane and id(lane[0]) in self._withdrawn:
                    self._withdrawn.remove(id(lane.popleft()))
                else:
                    break
            if lane and lane[0].id not in self.blocked:
                return lane
        return None

    def take(self, lane: deque[Envelope], count: int, kind: str | None = None) -> list[Envelope]:
        """Take up to `count` messages: all of this `kind` for a batch, or else none of a batch's kind."""
        if self._withdrawn or self.batches or self.blocked or self.child.policies:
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
            elif lane[0].id in self.blocked or (mail and self.runs_once(lane[0])):
                break
            elif (lane[0].kind if lane[0].kind in self.batches else None) == kind:
                mail.append(lane.popleft())
            else:
                break
        return mail

    def could_grow(self, lane: deque[Envelope], count: int) -> bool:
        """Whether later mail could join the batch at the head of this lane."""
        return len(lane) < count and not self.full and all(e.kind == lane[0].kind for e in lane)
