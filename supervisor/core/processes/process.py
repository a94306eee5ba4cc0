"""An actor's process as the node knows it, what it holds, and the rules for when it is stuck."""

from __future__ import annotations

import math
from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from ....protocols.envelope import Envelope, Failure
from ....protocols.frames import Ready
from ....protocols.policies import policy_for, policy_of
from ....protocols.runs import Mail
from ....protocols.specs import DEFAULT_HANDLER_TIMEOUT_S, DEFAULT_SHUTDOWN_S, Child
from ..mail.mailbox import Mailbox, Suspicion
from ..mail.runs import PendingRun

KillReason = Literal[
    "start", "overdue", "frozen", "silent", "shutdown", "cancel", "lingering", "garbled", "dismissed", "stuck"
]
Interruption = Literal["overdue", "cancel"]

CLEAN_UP_S = 1.0
"""How long an interrupted handler has for its `finally` blocks."""
CRASH_GRACE_S = 1.0
"""How long the exit hooks of a crashed actor may hold up its restart."""
MAX_REPLY_S = 2 * 3600.0
"""How long a model's reply may put off the default limits."""


class Phase(Enum):
    """A process only moves down this list."""

    REQUESTED = auto()
    DEFERRED = auto()  # its fork server will make it once some imports are done
    STARTING = auto()
    READY = auto()  # up, and given no mail: a standby, or a keyed child's probe
    SERVING = auto()
    ENDING = auto()  # it has been told to end, or has said that it will


@dataclass(eq=False, slots=True)
class Consumer:
    """Takes a mailbox's mail one message at a time, and holds each until it says how that ended.

    A process is one consumer, number 0, unless it is shared. Then it has one for each running message, or
    for each key.
    """

    process: Process
    box: Mailbox
    number: int = 0
    phase: Phase = Phase.SERVING
    is_up: bool = False
    """Of a key in a shared process: it has got through its start."""
    mail: deque[Envelope] = field(default_factory=deque)
    runs: deque[PendingRun] = field(default_factory=deque)
    """What it holds: those messages, and behind them these runs."""
    first: int = 1
    """The ordinal of `in_flight[0]`."""
    epoch: int = 0
    exclusive: bool = False
    """What it holds must have nothing behind it."""
    serving_since: float = 0.0
    busy_since: float = 0.0
    """When it began on `in_flight[0]`, as far as the node can tell."""
    wakes_seen: int = 0
    """How many signals there had been when it last began to hold mail."""
    replies_awaited: int = 0
    """Its requests to a model that are in flight. The first of them was sent at `awaiting_since`."""
    awaiting_since: float = 0.0
    awaited_reader: bool = False
    """When it was interrupted or ordered killed, it was waiting for its stream to be read."""
    ordinal: int = 0
    """Of the last thing that it was given, among all that its shared process has been."""
    interruption: Interruption | None = None
    interrupted_at: float = 0.0
    pinged_at: float = 0.0
    """When it was interrupted. Unlike `interrupted_at`, this is never put off."""
    is_given_time: bool = False
    """A second message interrupts it, which is too common to cost its neighbours their process."""
    suspicion: Suspicion | None = None

    @property
    def in_flight(self) -> deque[Envelope]:
        """It opens the runs, which `holding` does not."""
        while self.runs:
            self.mail += self.runs.popleft().open()
        return self.mail

    @property
    def holding(self) -> int:
        return len(self.mail) + sum([pending.left for pending in self.runs]) if self.runs else len(self.mail)

    @property
    def is_key(self) -> bool:
        return self.box is not self.box.child

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING and self.process.phase is Phase.SERVING

    @property
    def limit_at(self) -> float:
        """When what it is doing will be overdue."""
        spec = self.process.spec
        if self.mail or self.runs:
            first = self.mail[0] if self.mail else self.runs[0].run
            return self.busy_since + (self.process.allowed_s(first) or math.inf)
        if self.phase in (Phase.REQUESTED, Phase.SERVING):
            return math.inf
        return self.busy_since + (max(spec.shutdown_s, CLEAN_UP_S) if self.is_up else spec.start_timeout_s)

    @property
    def give_up_at(self) -> float:
        """When an interrupted one that is still running costs its process."""
        at = self.interrupted_at + self.process.spec.shutdown_s
        return max(at, self.limit_at) if self.is_given_time else at

    def note_request(self, now: float, *, has_ended: bool) -> None:
        self.allow_for_reply(now)
        if not self.replies_awaited:
            self.awaiting_since = now
        self.replies_awaited = max(self.replies_awaited + (-1 if has_ended else 1), 0)

    def awaits_reply(self, now: float) -> bool:
        return bool(self.replies_awaited and self.in_flight) and now - self.awaiting_since < MAX_REPLY_S

    def allow_for_reply(self, now: float) -> None:
        if self.awaits_reply(now) and self.process.allowed_s(self.in_flight[0]) == DEFAULT_HANDLER_TIMEOUT_S:
            self.busy_since = max(self.busy_since, now - DEFAULT_HANDLER_TIMEOUT_S / 2)

    def put_off(self, by_s: float) -> None:
        self.busy_since += by_s
        self.interrupted_at += by_s

    def suspect(self, suspicion: Suspicion | None, now: float) -> None:
        """Its process now takes only as much company as its suspects may have."""
        self.suspicion, process = suspicion, self.process
        if suspicion and now < suspicion.until:
            others = process.suspicion if process.suspicion and process.company(now) else suspicion
            process.suspicion = Suspicion(
                min(suspicion.company, others.company), max(suspicion.until, others.until)
            )


@dataclass(eq=False, slots=True)
class Process:
    id: str
    box: Mailbox
    spec: Child
    made_at: float
    phase: Phase = Phase.REQUESTED
    generation: int = 0
    """Of the fork server that made it, and so of its code."""
    slot: str | None = None
    """Its id in the tree."""
    is_standby: bool = False
    """It runs new code on trial: it is not among its mailbox's processes, and given no mail."""
    is_probe: bool = False
    """It checks a keyed child's class, and ends."""
    draining: bool = False
    """It exits after the current message, and emits no event."""
    quit: bool = False
    """It has ended of its own accord, with `ctx.stop`."""
    has_died: bool = False
    began_with: bytes | None = None
    origins: tuple[str, ...] = ()
    """If it is sandboxed."""
    report: Ready | None = None
    pid: int | None = None
    consumers: dict[int, Consumer] = field(default_factory=dict)
    heard_at: float = 0.0
    probed_at: float = 0.0
    idle_probes: int = 0
    """How often it was found outside any handler while it held mail and was silent."""
    frozen_at: float | None = None
    stop_by: float | None = None
    exit_by: float | None = None
    """Set once it has said that it is ending. `exit_reason` is why, or None for a normal end."""
    exit_reason: Failure | None = None
    kill_reason: KillReason | None = None
    """Why we are killing it."""
    killed_at: float = 0.0
    recovered: bool = False
    """It finished the overdue message after all, between our order and its death."""
    debuggers: int = 0
    """How many of its threads a debugger has stopped."""
    awaiting_pong: bool = False
    ponged_at: float = 0.0

    # Of a shared one
    is_shared: bool = False
    consumers_made: int = 0
    given: int = 0
    holders: dict[str, Consumer] = field(default_factory=dict)
    """By the ids of their messages."""
    look_at: float = math.inf
    blocked_by: Consumer | None = None
    blocked_at: float = 0.0
    replace_by: float | None = None
    suspicion: Suspicion | None = None

    @property
    def lone(self) -> Consumer | None:
        return self.consumers.get(0)

    @property
    def holds_mail(self) -> bool:
        return bool(self.holders or (self.lone and self.lone.holding))

    def allowed_s(self, envelope: Mail) -> float | None:
        """By the code that it runs, which during a reload may not be its mailbox's."""
        if not (self.report and self.report.policies):
            return self.spec.handler_timeout_s
        return policy_for(self.report.policies, envelope.kind, policy_of(self.spec)).handler_timeout_s

    def holder_of(self, message_id: str) -> Consumer | None:
        if (lone := self.lone) is None:
            return self.holders.get(message_id)
        return lone if any(envelope.id == message_id for envelope in lone.in_flight) else None

    def company(self, now: float) -> int:
        """How many it may run at once while it runs suspects, or 0 if it runs none."""
        return self.suspicion.company if self.suspicion and now < self.suspicion.until else 0

    def admits(self, suspicion: Suspicion | None, now: float) -> bool:
        """Whether it has room for another consumer. Suspects have only each other for company."""
        if not self.is_shared or self.phase is Phase.ENDING:
            return False
        company, count = self.company(now), len(self.consumers)
        if suspicion is None or now >= suspicion.until:
            return not company and count < self.spec.concurrency
        return not count or count < min(company, suspicion.company)

    @property
    def ready(self) -> bool:
        """It has got through its start, whatever has happened since."""
        return self.report is not None

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING

    def put_off_limits(self, now: float, stop_at_latest: float | None) -> None:
        """Those that are at their defaults, while it waits for a model's reply."""
        if self.lone:
            self.lone.allow_for_reply(now)
        may_wait = self.stop_by is not None and self.spec.shutdown_s == DEFAULT_SHUTDOWN_S
        if may_wait and any(consumer.awaits_reply(now) for consumer in self.consumers.values()):
            self.stop_by = min(now + DEFAULT_SHUTDOWN_S, stop_at_latest or math.inf)

    def put_off(self, by_s: float) -> None:
        """All its limits."""
        self.made_at, self.heard_at = self.made_at + by_s, self.heard_at + by_s
        for consumer in self.consumers.values():
            consumer.put_off(by_s)
        self.stop_by = self.stop_by and self.stop_by + by_s
        self.exit_by = self.exit_by and self.exit_by + by_s

    @property
    def is_ending(self) -> bool:
        return self.kill_reason is not None or self.exit_by is not None

    @property
    def has_on_stop(self) -> bool:
        return bool(self.report and self.report.has_on_stop)


def diagnose(process: Process, now: float) -> KillReason | None:
    """Why this process must be killed now, if it must. Silence inside a handler is no reason."""
    spec = process.spec
    if process.exit_by is not None:
        if now < process.exit_by:
            return None
        return "lingering" if process.exit_reason else "shutdown"
    if process.stop_by is not None and now >= process.stop_by:
        return "shutdown"
    if process.frozen_at is not None and now - process.frozen_at >= spec.heartbeat_timeout_s:
        return "frozen"
    if not process.ready:
        return "start" if now - process.made_at >= spec.start_timeout_s else None
    if (lone := process.lone) and lone.holding:
        return "overdue" if now >= lone.limit_at else "silent" if process.idle_probes >= 2 else None
    if process.stop_by is not None or process.holders or now - process.heard_at < spec.heartbeat_timeout_s:
        return None
    is_excused = any(consumer.phase is not Phase.SERVING for consumer in process.consumers.values())
    return None if is_excused else "silent"


def needs_probe(process: Process, now: float) -> bool:
    """Whether to ask the fork server if a silent process is in a handler at all."""
    timeout_s, lone = process.spec.heartbeat_timeout_s, process.lone
    return (
        lone is not None
        and bool(lone.holding)
        and now - max(process.heard_at, lone.busy_since) >= timeout_s
        and now - process.probed_at >= (0.25 if process.idle_probes else timeout_s)
    )
