"""One incarnation of an actor, as the node knows it, and the rules for when it is stuck."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Literal

from ....protocols.envelope import Envelope, Failure
from ....protocols.frames import Ready
from ....protocols.specs import DEFAULT_HANDLER_TIMEOUT_S, DEFAULT_SHUTDOWN_S, Child
from ..mail.mailbox import Mailbox

KillReason = Literal[
    "start", "overdue", "frozen", "silent", "shutdown", "cancel", "lingering", "garbled", "dismissed"
]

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
    draining: bool = False
    """It exits after the current message, and emits no event."""
    quit: bool = False
    """It has ended of its own accord, with `ctx.stop`."""
    began_with: bytes | None = None
    origins: tuple[str, ...] = ()
    """If it is sandboxed."""
    report: Ready | None = None
    pid: int | None = None
    serving_since: float = 0.0
    in_flight: deque[Envelope] = field(default_factory=deque)
    first: int = 1
    """The ordinal of `in_flight[0]`."""
    epoch: int = 0
    exclusive: bool = False
    """What it holds must have nothing behind it."""
    busy_since: float = 0.0
    """When it began on `in_flight[0]`, as far as the node can tell."""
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
    awaiting_pong: bool = False
    awaited_reader: bool = False
    """When it was ordered killed, it was waiting for its stream to be read."""
    missed: set[str] = field(default_factory=set)
    """The signals that came while it held mail."""
    replies_awaited: int = 0
    """Its requests to a model that are in flight. The first of them was sent at `awaiting_since`."""
    awaiting_since: float = 0.0

    @property
    def ready(self) -> bool:
        """It has got through its start, whatever has happened since."""
        return self.report is not None

    @property
    def serving(self) -> bool:
        return self.phase is Phase.SERVING

    def note_request(self, now: float, *, has_ended: bool) -> None:
        if not self.replies_awaited:
            self.awaiting_since = now
        self.replies_awaited = max(self.replies_awaited + (-1 if has_ended else 1), 0)

    def put_off_limits(self, now: float, stop_at_latest: float | None) -> None:
        """Those that are at their defaults."""
        if now - self.awaiting_since < MAX_REPLY_S:
            if self.spec.handler_timeout_s == DEFAULT_HANDLER_TIMEOUT_S:
                self.busy_since = max(self.busy_since, now - DEFAULT_HANDLER_TIMEOUT_S / 2)
            if self.spec.shutdown_s == DEFAULT_SHUTDOWN_S and self.stop_by is not None:
                self.stop_by = min(now + DEFAULT_SHUTDOWN_S, stop_at_latest or float("inf"))

    def put_off(self, by_s: float) -> None:
        """All its limits."""
        self.made_at, self.busy_since, self.heard_at = (
            at + by_s for at in (self.made_at, self.busy_since, self.heard_at)
        )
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
    if process.in_flight:
        if spec.handler_timeout_s is not None and now - process.busy_since >= spec.handler_timeout_s:
            return "overdue"
        return "silent" if process.idle_probes >= 2 else None
    is_silent = process.stop_by is None and now - process.heard_at >= spec.heartbeat_timeout_s
    return "silent" if is_silent else None


def needs_probe(process: Process, now: float) -> bool:
    """Whether to ask the fork server if a silent process is in a handler at all."""
    timeout_s = process.spec.heartbeat_timeout_s
    return (
        bool(process.in_flight)
        and now - max(process.heard_at, process.busy_since) >= timeout_s
        and now - process.probed_at >= (0.25 if process.idle_probes else timeout_s)
    )
