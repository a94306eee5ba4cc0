"""What crosses the ZeroMQ sockets. One frame is one msgpack struct, and may carry many messages."""

from __future__ import annotations

import re
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from .addresses import child_of
from .envelope import ENVELOPE_BYTES, Count, Envelope, Failure, Outcome, Seconds, derived_id
from .policies import Policy
from .runs import Mail
from .transcripts import Entry

PROTOCOL = 3


class Frame(Struct, tag=True, array_like=True, gc=False):
    pass


# What a handle asks for. Each gets one `Answer`.


class GetStatus(Frame):
    name: str | None = None


class GetStats(Frame):
    pass


class GetRunning(Frame):
    pass


class GetInfo(Frame):
    """Answered with the fields of each `MessageInfo`, or None for one that is not pending."""

    ids: list[str]


class GetNodes(Frame):
    pass


class ForgetNode(Frame):
    name: str


class GetStacks(Frame):
    name: str


class Drain(Frame):
    timeout_s: Seconds = 1e12


class Shutdown(Frame):
    pass


class StartChild(Frame):
    supervisor: str
    spec: bytes


class ChangeChild(Frame):
    operation: Literal["terminate", "restart", "delete", "recycle", "pause", "resume", "reset_state"]
    name: str


class Reload(Frame):
    tree: bytes | None = None


class Cancel(Frame):
    id: str


class RetryDeadLetter(Frame):
    id: str
    payload: bytes | None = None
    version: Count = 0


class PurgeDeadLetters(Frame):
    ids: list[str]


class Erase(Frame):
    address: str


class InjectFault(Frame):
    fault: Literal["kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor"]
    name: str = ""
    replica: Count = 0


# What an actor asks for. Like a handle's requests, each is answered once its effect is stored.


class Sync(Frame):
    pass


BINDING_STEP = "\tbinding"
"""Holds the name of a finished step whose output and edits count even if its message is cancelled."""


class SaveStep(Frame):
    message_id: str
    name: str
    value: bytes | None
    """None marks a step that has begun and must not run twice."""


class AwaitReply(Frame):
    """A request to a model has been sent, or has ended. A kill meanwhile would have it paid for twice."""

    message_id: str
    has_ended: bool


class DropStep(Frame):
    message_id: str
    name: str


class SaveState(Frame):
    """The state as it is stored, with the drafts of the message that is running."""

    state: bytes


class Spawn(Frame):
    spec: bytes
    supervisor: str = ""
    mode: Literal["check", "add", "helper"] = "add"
    owner_id: str = ""
    """The message that a helper ends with."""


class Watch(Frame):
    name: str
    kind: str
    """The handler that gets the notice; "" to stop watching."""


class Wake(Frame):
    signal: str


class EndConversation(Frame):
    """From now on, retention may prune the asker's transcript so far."""


class CatchUp(Frame):
    """Answered once the reader has taken all that this message has emitted, with whether there is one."""

    message_id: str


class Decide(Frame):
    """Answers an approval, unless it has an answer. Either way, the reply is the one that stands."""

    message_id: str
    approval_id: str
    answer: bytes


class IsParked(Frame):
    message_id: str


class OwnMail(Frame):
    """Whether this message to the asker still waits to be handled. If it does, `cancel` withdraws it."""

    message_id: str
    cancel: bool = False


class GetSpec(Frame):
    name: str


class Join(Frame):
    """Makes these calls, unless it has already. Once all have ended, their outcomes are stored as that step.

    The answer is that step, or else one id that it waits for, and whether all that it waits for is parked.
    """

    message_id: str
    step: Annotated[str, Meta(min_length=1)]
    mail: list[Envelope]
    holds: bool = False
    """Its handler waits in its process."""


def join_signal(message_id: str, step: str) -> str:
    return derived_id("join", message_id, step)


class Debug(Frame):
    """A debugger has stopped one more thread, or one fewer. Answered with the host's pid."""

    change: int


class Exiting(Frame):
    failure: Failure | None
    """None for a normal end."""


Request = (
    GetStatus
    | GetStats
    | GetRunning
    | GetInfo
    | GetNodes
    | ForgetNode
    | GetStacks
    | Drain
    | Shutdown
    | StartChild
    | ChangeChild
    | Cancel
    | RetryDeadLetter
    | PurgeDeadLetters
    | Erase
    | InjectFault
    | Sync
    | SaveStep
    | AwaitReply
    | DropStep
    | SaveState
    | OwnMail
    | GetSpec
    | Spawn
    | Watch
    | Wake
    | EndConversation
    | IsParked
    | Decide
    | CatchUp
    | Reload
    | Join
    | Debug
    | Exiting
)
Effect = Spawn | Watch | Wake | EndConversation
"""What a handler asks for that takes effect only if it succeeds."""


UNANSWERED = 0
"""As an actor's number for a request: it wants no answer."""


class Ask(Frame):
    number: Count
    request: Request
    repeat: bool = False
    """It was asked of an earlier supervisor process too, which may have done it."""
    consumer: Count = 0
    """The key that asks, in a shared process."""


class Answer(Frame):
    number: int
    value: Any = None
    error: Failure | None = None


# From a handle to the node.


class Hello(Frame):
    """Sent at each connection, and after `Refused`."""

    protocol: int
    settled: Count = 0
    """The handle will never send this batch again, nor an earlier one."""


class SendBatch(Frame):
    """Messages from one handle. The node takes batches in order of `number`, and each only once."""

    number: Count
    mail: list[Mail]
    confirm: bool = True
    wants: dict[str, Count] = msgspec.field(default_factory=dict)
    """The names that the handle waits to send to, each with the size of its message."""
    spooled: Count = 0
    """The number, in its handle's spool, of the last send so far."""
    returned: list[str] = msgspec.field(default_factory=list)
    """The names whose credit was recalled. It sends no more against that."""


class Await(Frame):
    """Asks for the outcomes of messages, now or when they end."""

    ids: list[str]
    resumed: bool = False
    """They were awaited from an earlier supervisor process."""


class Forget(Frame):
    """The caller has stopped waiting."""

    id: str


class ItemAck(Frame):
    """The handle has this batch of a stream, and room for another."""

    id: str
    run: str
    number: Count


class ItemAcks(Frame):
    acks: list[ItemAck]


class Bye(Frame):
    pass


# From the node to a handle.


class Welcome(Frame):
    protocol: int
    pid: int
    former_keys: dict[str, tuple[str, float]] = {}
    """The ids that idempotency keys have in a journal of format 2, each with its kind and when it lapses."""


class Stored(Frame):
    number: int
    room: dict[str, tuple[int, int] | None]
    """How many messages and bytes it may send to each name, after batch `number`. None recalls its credit."""
    crowded: dict[str, bool] = {}
    """Whether it is to send no more for these, which are each a `rate_room`."""


class Refused(Frame):
    """Every batch after `stored` was dropped, because the journal cannot be written."""

    stored: int
    why: str


class Replies(Frame):
    outcomes: list[Outcome]


CUT_OFF = -1
"""As an item's number: no more will come, since the reader fell behind and the work is detached."""


class Item(Frame):
    """A batch of a stream. Each run of its handler begins with number 0, which has no data."""

    id: str
    run: str
    number: int
    data: list[bytes] | None
    attempt: int


class Items(Frame):
    items: list[Item]


class Goodbye(Frame):
    why: str


# From an actor process to the node.


class Connected(Frame):
    origins: tuple[str, ...] = ()
    """Of a sandboxed process: that of its handle, and that of its output."""


class Batching(Struct, array_like=True, gc=False):
    size: Annotated[int, Meta(ge=1)]
    wait_s: Seconds


class Ready(Frame):
    versions: dict[str, Count]
    """The schema version of each handler's payload. "*" stands for every other kind."""
    batches: dict[str, Batching]
    has_on_stop: bool = False
    policies: dict[str, Policy] = {}
    """By kind, if any handler has settings of its own."""
    has_middleware: bool = False


class Heartbeat(Frame):
    pong: bool = False


class AttemptFailure(Struct, array_like=True, gc=False):
    """An attempt that ended without success, and without a crash."""

    failure: Failure
    verdict: Literal["dead", "retry", "retry_free", "alone", "concluded"] = "dead"
    after_s: Seconds | None = None
    parked: str | None = None
    """The signal that a free retry waits for."""


class RecordActivity(Frame):
    """Something that a handler did, for its trace."""

    message_id: str
    kind: str
    name: str
    at: Seconds
    duration_s: Seconds
    details: bytes


class RecordEntries(Frame):
    """For a transcript. One comes before each request to a model, even if it has no entries."""

    message_id: str
    thread: str
    entries: list[Entry]
    is_kept: bool = False
    """They are of a kept conversation."""
    is_answering: bool = True
    """Its user's message is stored and its answer is not finished, so it may be interrupted."""


class ReportProgress(Frame):
    message_id: str
    done: int | float
    total: int | float | None
    note: Annotated[str, Meta(max_length=255)]


ITEMS_AHEAD = 64
"""How many items a handler emits before it waits for its reader to catch up."""


class Emitted(Frame):
    items: dict[str, list[bytes]]
    """By message."""


class Began(Frame):
    """Under a rate limit. A busy shared process may begin a message long after it was given it."""

    consumer: Count


class KeyOpened(Frame):
    consumer: Count


class ConsumerEnded(Frame):
    """In a shared process: a handler raised or was interrupted, or a key ended. It stands for an exit."""

    consumer: Count
    failure: Failure | None
    was_running: bool = False


class LoopBlocked(Frame):
    """This consumer's code has held the event loop for so long. With 0, the loop runs again."""

    consumer: Count
    for_s: Seconds = 0.0


class Results(Frame):
    """What became of the next `len(durations_s)` messages that a consumer holds.

    The node commits all of it or none. `replies` and `failures` are keyed by place in this frame.
    """

    started_at: float
    durations_s: list[float]
    replies: dict[Count, bytes]
    failures: dict[Count, AttemptFailure]
    output: list[Envelope]
    effects: list[Effect]
    state: bytes | None = None
    returned_from: Count | None = None
    """The process has given back this delivery and all later ones, and moves to the next epoch."""
    consumer: Count = 0


# From the node to an actor process.


class Init(Frame):
    spec: bytes
    state: bytes | None
    state_dir: bytes = b""
    name: str = ""
    """Its address. If the spec is keyed and this has no key, the process only checks the class."""
    is_shared: bool = False
    """It is to run many messages at once, or if the spec is keyed, to hold many keys."""


class PriorAttempts(Struct, array_like=True, gc=False):
    """What earlier attempts at a message left behind."""

    last_error: str | None
    steps: dict[str, bytes | None]
    cancelled: bool = False
    """Its handler is not to run. The actor only commits what its binding steps did."""


class Deliver(Frame):
    epoch: int
    first: int
    """The ordinal of the first message, counting all that this process has been given and has kept."""
    mail: list[Mail]
    past: dict[str, PriorAttempts]
    consumer: int = 0


class OpenKey(Frame):
    consumer: int
    name: str
    state: bytes | None


class CloseKey(Frame):
    consumer: int


class Interrupt(Frame):
    consumer: int


class ReaderLeft(Frame):
    message_id: str
    error: Failure | None
    """None if the work is to go on unheard."""


class Ping(Frame):
    pass


class Stop(Frame):
    pass


ToNode = (
    Hello
    | SendBatch
    | Await
    | Forget
    | ItemAcks
    | Ask
    | Bye
    | Connected
    | Ready
    | Heartbeat
    | Results
    | RecordActivity
    | RecordEntries
    | ReportProgress
    | Emitted
    | Began
    | KeyOpened
    | ConsumerEnded
    | LoopBlocked
)
ToHandle = Welcome | Stored | Refused | Replies | Items | Answer | Ping | Goodbye
ToActor = Init | Deliver | Answer | Ping | Stop | OpenKey | CloseKey | Interrupt | ReaderLeft

pack = msgspec.msgpack.Encoder().encode
unpack_for_handle = msgspec.msgpack.Decoder(ToHandle).decode
unpack_for_actor = msgspec.msgpack.Decoder(ToActor).decode
_unpack_for_node = msgspec.msgpack.Decoder(ToNode).decode


def unpack_for_node(data: bytes | memoryview) -> ToNode | None:
    """The frame, or None if it is malformed."""
    try:
        frame: ToNode = _unpack_for_node(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None
    return frame


DIRECT = "!"
"""Ends the identity of a handle's socket for blocking calls. Its receiving socket has the bare origin."""
SENDING = ">"
"""Ends the identity of the socket on which a handle sends everything else."""
TOPIC_ROOM = "#"
"""Begins the name under which a topic's room is asked for and told."""
LATER_ROOM = "~"
"""Begins that of the room for delayed mail, which is apart so that it keeps no live mail out."""

is_origin = re.compile("[0-9a-f]{12}").fullmatch


def room_name(envelope: Envelope) -> str:
    if not (headers := envelope.headers):
        return envelope.recipient
    name = TOPIC_ROOM + envelope.recipient if headers.published else child_of(envelope.recipient)
    return LATER_ROOM + name if headers.due_at else name


def rate_room(envelope: Envelope) -> str:
    assert envelope.headers
    return f"{child_of(envelope.recipient)}\n{envelope.headers.rate_key}"


def room_bytes(envelope: Envelope) -> int:
    """A key can be longer than a payload. Mail for one always has headers, as does a map."""
    if not (headers := envelope.headers):
        return len(envelope.payload)
    return len(envelope.payload) + len(envelope.recipient) + (headers.items or 0) * ENVELOPE_BYTES
