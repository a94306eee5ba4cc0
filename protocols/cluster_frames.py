"""What crosses between nodes, and between a supervisor process and its bridge to NATS."""

from __future__ import annotations

import msgspec
from msgspec import Struct, field

from .cluster import Cluster
from .envelope import Envelope, Outcome
from .frames import Frame, Item, ItemAck
from .records import Down

BRIDGE = "@"
"""The identity of the bridge. With a node's name after it, that of a caller on that node."""

HEADER_BYTES = 1024
"""Kept free in each NATS message, since the server's limit counts headers."""


# Between nodes. These are maps, so a later release can add a field that this one passes over.


class ExposedChild(Struct, omit_defaults=True):
    """A child that other nodes may reach."""

    mailbox_size: int
    subscribe: tuple[str, ...] = ()
    exposed: bool = False
    pooled: bool = False


class NodeInfo(Struct, omit_defaults=True):
    """What a node says of itself. Renewing it is what holds the name."""

    node: str
    run: str
    """Differs at each start of the node, but not of its supervisor process."""
    home: str
    """Stands for its machine and state directory, where only one node can run."""
    timeout_s: float
    session: str = ""
    """Differs at each connection. Whatever was on its way during an earlier one may be lost."""
    seen_at: float = 0.0
    offers: dict[str, ExposedChild] = {}
    left: bool = False


class PeerBatch(Struct, omit_defaults=True):
    """All that one node has for another at some moment."""

    sender: str
    wait_s: float = 0.0
    seen_at: float = 0.0
    """The sender gives a message up `wait_s` after this, or after it was due, whichever is later."""
    mail: list[Envelope] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    refusals: list[Outcome] = field(default_factory=list)
    """Of mail that was not taken in, and so is still the sender's."""
    items: list[Item] = field(default_factory=list)
    took: list[ItemAck] = field(default_factory=list)
    downs: list[Down] = field(default_factory=list)
    may_have_run: bool = False
    """Of a pool's job that the queue lost, and that its sender has queued again."""


def is_overdue(envelope: Envelope, seen_at: float, wait_s: float, now: float) -> bool:
    return max(envelope.sent_at, envelope.headers.due_at if envelope.headers else 0, seen_at) + wait_s < now


_unpack_parcel = msgspec.msgpack.Decoder(PeerBatch).decode
_unpack_node_info = msgspec.msgpack.Decoder(NodeInfo).decode
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def unpack_batch(data: bytes) -> PeerBatch | None:
    try:
        return _unpack_parcel(data)
    except _MALFORMED:
        return None


def unpack_node_info(data: bytes) -> NodeInfo | None:
    try:
        return _unpack_node_info(data)
    except _MALFORMED:
        return None


# To the bridge. What names a session is dropped if that one has ended.


class Join(Frame):
    cluster: Cluster
    node_info: NodeInfo
    has_joined: bool


class BridgeHeartbeat(Frame):
    """Renews the `NodeInfo` and the loans, so both lapse if the supervisor process hangs."""

    node_info: NodeInfo
    tickets: list[str]


class SendToPeer(Frame):
    session: str
    node: str
    body: bytes


class Job(Struct, array_like=True):
    key: str
    priority: int
    body: bytes


class Enqueue(Frame):
    session: str
    pool: str
    jobs: list[Job]


class Verify(Frame):
    """Asks for `Missing`. For each job's id, its key and its sequence number in the queue."""

    session: str
    pool: str
    jobs: dict[str, tuple[str, int]]


class JobClaim(Struct, array_like=True):
    id: str
    job: str
    run: str


class MakeClaims(Frame):
    session: str
    claims: list[JobClaim]


class Take(Frame):
    """Asks for one `JobsBorrowed`, of up to `count` messages. It replaces an earlier request."""

    session: str
    pool: str
    count: int


class Settle(Frame):
    """Ends loans: the work is done, or is for another node to do."""

    tickets: list[str]
    done: bool


class InboxStored(Frame):
    """The journal has what came in the next `count` arrivals, so the stream can drop it."""

    session: str
    count: int


class Erase(Frame):
    node: str


class Leave(Frame):
    for_good: bool


# From the bridge.


class Joined(Frame):
    session: str
    epoch: str
    """Differs if the servers have lost what they stored."""
    max_bytes: int
    node_infos: list[NodeInfo]


class Disconnected(Frame):
    why: str
    cause: str
    """The same for each repeat of one trouble. "name_taken" keeps a node from starting."""


class Alive(Frame):
    pass


class Seen(Frame):
    node_info: NodeInfo


class Erased(Frame):
    node: str


class Arrived(Frame):
    body: bytes


class SentToPeer(Frame):
    node: str
    is_stored: bool


class Enqueued(Frame):
    pool: str
    places: list[int]
    """The sequence number of each job."""


class Missing(Frame):
    """The jobs that the queue no longer has. The outcomes of those that were done come before this."""

    pool: str
    ids: list[str]


class Verdicts(Frame):
    won: dict[str, bool]


class BorrowedJob(Struct, array_like=True):
    ticket: str
    deliveries: int
    body: bytes


class JobsBorrowed(Frame):
    pool: str
    loans: list[BorrowedJob]


ToBridge = (
    Join
    | BridgeHeartbeat
    | SendToPeer
    | Enqueue
    | Verify
    | MakeClaims
    | Take
    | Settle
    | InboxStored
    | Erase
    | Leave
)
FromBridge = (
    Joined
    | Disconnected
    | Alive
    | Seen
    | Erased
    | Arrived
    | SentToPeer
    | Enqueued
    | Missing
    | Verdicts
    | JobsBorrowed
)
