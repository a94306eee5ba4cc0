"""What a node tells its users, as plain frozen data. Times are seconds since the epoch."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

from .tracecontext import traceparent_of

T = TypeVar("T")


@dataclass(frozen=True)
class Message:
    """The message that a handler is working on."""

    id: str
    sender: str
    recipient: str
    kind: str
    trace_id: str
    parent_id: str | None
    priority: str
    version: int
    sent_at: float
    attempt: int
    last_error: str | None
    topic: str | None
    _carried: str = field(default="", repr=False)

    @property
    def traceparent(self) -> str:
        """The W3C context of this message's span, under which a handler can put spans of its own."""
        return traceparent_of(self.id, self.trace_id, self._carried)


@dataclass(frozen=True)
class Progress:
    """What a handler last gave `ctx.progress`, or how many of a map's items have ended."""

    done: float
    total: float | None = None
    note: str = ""


@dataclass(frozen=True)
class MessageInfo:
    """Where a message stands, without its payload or its reply.

    `state` is "queued", "delayed", "running", "retrying", "parked", "handled", "dead" or "cancelled".
    """

    id: str
    recipient: str
    kind: str
    state: str
    attempts: int
    """Those that were begun, and count against `max_attempts`."""
    sent_at: float
    trace_id: str
    started_at: float | None = None
    """Of the attempt that is running, or that succeeded."""
    ended_at: float | None = None
    next_try_at: float | None = None
    progress: Progress | None = None
    reason: str | None = None
    error: str | None = None
    """A line about its last failure."""
    position: int = 0
    """Its place in its list. Pass the message or this as `after` to read on."""

    def __post_init__(self) -> None:
        if isinstance(self.progress, list):
            object.__setattr__(self, "progress", Progress(*self.progress))


@dataclass(frozen=True)
class Retried:
    """In a stream: the handler has begun again, so the items before this are void."""

    attempt: int


@dataclass(frozen=True)
class Handling:
    """A message that a process is working on, and for how long it has been."""

    pid: int
    recipient: str
    kind: str
    message_id: str
    for_s: float


@dataclass(frozen=True)
class Status:
    """One child or supervisor.

    `state` is "starting", "running", "paused", "failing", "restarting", "stopping" or "stopped".
    `queued` counts mail that waits, delayed and `parked` mail included; `running` counts mail that a
    process holds.
    """

    name: str
    kind: str  # "actor" or "supervisor"; from `ctx.status`, "remote" for a name on another node
    parent: str | None
    state: str
    restart: str
    restarts: int
    pids: list[int] = field(default_factory=list)
    queued: int = 0
    running: int = 0
    handled: int = 0
    dead: int = 0
    last_error: str | None = None
    actor: str | None = None
    heartbeat_timeout_s: float | None = None
    strategy: str | None = None
    max_restarts: int | None = None
    period_s: float | None = None
    parked: int = 0
    keyed: bool = False
    handling: list[Handling] = field(default_factory=list)
    oldest_wait_s: float | None = None
    """The age of the oldest message that is due and that no process holds."""
    helper: bool = False
    """It was spawned with `now`, and ends with the message that asked for it."""
    next_try_s: float | None = None
    """How long until it is started again, while its supervisor backs off."""
    concurrency: int = 1
    waiting_for: str | None = None
    """Why mail that is due is not being handled, if a limit is the cause. It names the setting."""
    paused: bool = False
    """Whatever its `state`."""

    def __post_init__(self) -> None:
        self.handling[:] = [Handling(**item) if isinstance(item, dict) else item for item in self.handling]


@dataclass(frozen=True)
class Stack:
    """Where the threads of one live process are. If `text` is empty, `problem` says why."""

    actor: str
    pid: int
    text: str
    problem: str | None = None


@dataclass(frozen=True)
class Stats:
    """A node's totals. For stored messages, accepted = handled + dead + cancelled + queued."""

    accepted: int
    handled: int
    dead: int
    cancelled: int
    queued: int
    malformed_frames: int
    storage_error: str | None
    journal_bytes: int
    host_pid: int
    supervisor_pid: int
    fork_server_pid: int | None
    max_supervisor_restarts: int
    bridge_pid: int | None = None
    cluster_error: str | None = None
    """Why the node is cut off from its cluster, while it is."""
    directory_error: str | None = None
    """What was removed from the state directory and cannot be made again, while that is so."""
    dead_letter_bytes: int = 0
    max_dead_letter_bytes: int | None = None
    """Past this, which is `retention_mb`, the node is unhealthy. No dead letter is ever dropped."""


@dataclass(frozen=True)
class NodeStatus:
    """A node of the cluster, as this one sees it.

    `state` is "up", "down", "left" after a stop, or "unknown" if mail waits for a name that none has had.
    `waiting` counts this node's unfinished mail for that one. For this node itself, it is that for pools.
    """

    name: str
    state: str
    last_seen_at: float | None
    expose: list[str]
    pools: list[str]
    waiting: int
    here: bool = False


@dataclass(frozen=True)
class DeadLetter:
    """A message that was given up on. `error` is the whole report, and ends with `traceback`."""

    id: str
    recipient: str
    kind: str
    payload: Any
    reason: str
    attempts: int
    error: str
    traceback: str
    sender: str
    trace_id: str
    priority: str
    version: int
    sent_at: float
    dead_at: float
    position: int
    """Its place in the queue. Pass the letter, its id or this as `after` to read on."""


@dataclass(frozen=True)
class Event:
    """Something that happened to `name`. Actors get it as the payload of an "event" message."""

    id: int
    at: float
    kind: str
    name: str
    text: str
    message_id: str | None = None
    details: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Down:
    """What a watcher gets when `name` goes down.

    `reason` is "crashed", "normal", "stopped", "unknown_actor" or "node_down".
    """

    name: str
    reason: str
    error: str | None = None


@dataclass(frozen=True)
class Result(Generic[T]):
    """How a message ended, for its `reply_to` actor or as an item of a map. `correlation_id` is its id."""

    correlation_id: str
    ok: bool
    value: T | None = None
    reason: str | None = None
    error: str | None = None


@dataclass(frozen=True)
class Attempt:
    """One run of a handler that ended without success. A `free` one used none of the attempts."""

    number: int
    at: float
    reason: str
    error: str
    free: bool = False


@dataclass(frozen=True)
class Activity:
    """What a handler put in its trace with `ctx.record`, such as a model call. It ended at `at`."""

    id: int
    at: float
    actor: str
    message_id: str
    trace_id: str
    kind: str
    name: str
    duration_s: float
    details: dict[str, Any]


@dataclass(frozen=True)
class Span:
    """One message in a trace, with the messages that it caused.

    `state` is "pending", "handled", "forwarded", "published", "dead", "cancelled", or "finished" once
    retention has removed the record of how it ended.
    """

    id: str
    trace_id: str
    parent_id: str | None
    sender: str
    recipient: str
    kind: str
    payload: Any
    priority: str
    version: int
    sent_at: float
    state: str
    attempts: int
    wait_s: float | None = None
    duration_s: float | None = None
    reply: Any = None
    reason: str | None = None
    error: str | None = None
    replay_of: str | None = None
    failures: list[Attempt] = field(default_factory=list)
    children: list[Span] = field(default_factory=list, repr=False)
    activities: list[Activity] = field(default_factory=list, repr=False)
    ended_at: float | None = None
    label: str | None = None
    """What its sender called it, such as a workflow's stage."""
    phase: str | None = None
    """While it is pending: "queued", "delayed", "running", "retrying" or "parked"."""
    caught: bool = False
    """It is a handler's call that failed, and that handler was told."""


@dataclass(frozen=True)
class TraceSummary:
    """A trace in one line. `state` is "pending", "done", "cancelled" or "failed"."""

    id: str
    sent_at: float
    recipient: str
    kind: str
    messages: int
    state: str
    failed_at: str | None = None
    reason: str | None = None
    redone: int = 0
    """Tasks that failed, and were given again."""
    preview: str = ""
    """A line of the first message's payload."""


@dataclass(frozen=True)
class Match:
    """A message that a search found. `state` is its span's, or while it is pending, the `phase`.

    `where` is "id", "key", "payload", "reply", "error", "approval" or "transcript".
    `line` is the text there.
    """

    id: str
    trace_id: str
    recipient: str
    kind: str
    sent_at: float
    state: str
    where: str
    line: str


@dataclass(frozen=True)
class TranscriptEntry:
    """One thing that was said to a model or by it. Those of one `ask` share a `thread`."""

    id: int
    at: float
    actor: str
    message_id: str
    trace_id: str
    thread: str
    kind: str
    text: str
    name: str | None = None
    """Of the model, of the tool, or a file's media type."""
    call_id: str | None = None
    failed: bool = False
    data: bytes | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Replay:
    """What `replay` sent. `id` is the new message's and the new trace's, or None after a dry run."""

    id: str | None
    replay_of: str
    recipient: str
    kind: str
    payload: Any


@dataclass(frozen=True)
class LogEntry:
    """A line that was printed, or a record that was logged."""

    at: float
    actor: str
    """Who wrote it, or whom the node wrote about. Empty for the node as a whole."""
    pid: int
    stream: str
    """One of "stdout", "stderr", "log" for an actor's record, and "node" for one of the node's own."""
    text: str
    level: int | None = None
    logger: str | None = None
    trace_id: str | None = None
    message_id: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Approval:
    """A question that a message has for a person, or with a `decision`, had."""

    id: str
    message_id: str
    actor: str
    question: str
    details: Any
    asked_at: float
    expires_at: float
    label: str | None = None
    """The stage, if it is a workflow's sign-off."""
    decision: Decision | None = None
    answered_at: float | None = None
    position: int = 0
    """Its place in its list. Pass the approval or this as `after` to read on."""


@dataclass(frozen=True)
class Decision:
    """How an approval was answered. One that `timed_out` is not `approved`."""

    approved: bool
    note: str = ""
    by: str = ""
    timed_out: bool = False

    def __bool__(self) -> bool:
        return self.approved


@dataclass(frozen=True)
class Timer:
    """A repeating timer, with either `every_s` or `cron` and `tz`. `node.cancel(id)` ends it."""

    id: str
    recipient: str
    kind: str
    every_s: float | None
    next_at: float
    cron: str | None = None
    tz: str | None = None
