"""A message as it travels and is stored, and the ways it can end.

The journal stores these structs as arrays, so fields are only ever added, last and with a default.
"""

from __future__ import annotations

import hashlib
import itertools
import os
import re
from collections.abc import Iterator
from operator import attrgetter
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from .errors import CallFailed, UnknownActor

Priority = Literal["low", "normal", "high", "urgent"]
PRIORITIES: dict[str, int] = {"low": 0, "normal": 1, "high": 2, "urgent": 3}
PRIORITY_NAMES = tuple(PRIORITIES)

SYSTEM = "$system"
"""The sender of events, results and notices. No child can have this name."""

JOIN = "$join"
"""In place of a caller's socket: a join waits for it, in no process."""
HELD_JOIN = "$held"
"""Likewise, while the join's handler waits in its process."""

SANDBOXED = "s"
"""Begins a sandboxed process's origins. It is not hex, so the node never takes one for a trusted handle's."""

MAX_HOPS = 32
_KEYED_ID_BYTES = 14
_is_hex = re.compile("[0-9a-f]+").fullmatch
HEX_PAIRS = tuple(f"{byte:02x}" for byte in range(256))
UNSTATED = 0
"""The schema version of plain data, until the node stamps it with the version that is running."""

ENVELOPE_BYTES = 100
"""What an envelope counts for in a mailbox, beside its payload."""

Count = Annotated[int, Meta(ge=0, le=2**62)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]


class Headers(Struct, gc=False, omit_defaults=True):
    """What few messages need, kept apart so that the rest do not pay for it."""

    due_at: Seconds = 0.0
    expires_at: Seconds = 0.0
    every_s: Seconds = 0.0
    """Set on a request for a repeating timer."""
    keyed: bool = False
    """The id comes from an idempotency key."""
    published: bool = False
    """The recipient is a topic, not an actor."""
    topic: str = ""
    """The topic that this is a subscriber's copy of."""
    place: Count = 0
    """The serial of a copy's publication, which is where it stands in its sender's order."""
    born_at: Seconds = 0.0
    """When the payload was first sent, if that was in an earlier message."""
    answers: str = ""
    """The message that was forwarded to make this one, and whose caller is still waiting."""
    route: tuple[str, ...] = ()
    """The actors that have forwarded it."""
    notify: tuple[str, str] | None = None
    """The actor and the kind that get the result."""
    replay_of: str = ""
    timer: str = ""
    """The timer that this is a tick of."""
    stream: Literal["", "attached", "detached"] = ""
    """Its caller reads what the handler emits. If that caller goes away, attached work is cancelled."""
    traceparent: Annotated[str, Meta(max_length=55)] = ""
    """The W3C context of the span that this message's span hangs from."""
    seed: str = ""
    """From a sandbox: what its `private_id` was made from."""
    forbidden: str = ""
    """The name that its sender's sandbox does not allow."""
    pooled: bool = False
    """It is on loan from a pool's work queue, which gives it to another node if this one ends."""
    rate_key: Annotated[str, Meta(max_length=255)] = ""
    """Whom it counts for, under its recipient's rate limits."""
    label: Annotated[str, Meta(max_length=255)] = ""
    interrupts: bool = False
    """It stops the answer that its recipient is giving."""
    cron: tuple[str, str] | None = None
    """Set on a request for a schedule: its expression and its time zone."""
    items: Count | None = None
    """It is a map, and its payload is a list of this many, each for a message of its own."""

    @property
    def sets_timer(self) -> bool:
        return bool(self.every_s or self.cron)


class Envelope(Struct, array_like=True, gc=False):
    id: str
    sender: str
    recipient: str
    kind: str
    payload: bytes
    trace_id: str
    parent_id: str
    sent_at: Seconds
    priority: Annotated[int, Meta(ge=0, le=3)] = 1
    version: Count = UNSTATED
    reply_to: str = ""
    """The socket on which a caller waits."""
    headers: Headers | None = None
    attempt: Count = 1
    serial: Count = 0
    """Its place in the journal; 0 if it is not stored."""

    @property
    def born_at(self) -> float:
        return (self.headers and self.headers.born_at) or self.sent_at

    @property
    def keeps_waiting(self) -> bool:
        """Its caller does nothing else meanwhile, so it fails where a send would wait."""
        return bool(self.reply_to) and self.reply_to != JOIN

    @property
    def asked_id(self) -> str:
        """The id under which the sender knows this message, through any forwarding."""
        return (self.headers.answers or self.id) if self.headers else self.id


# With `map`, these read a field from a run of mail several times as fast as a loop does.
id_of = attrgetter("id")
recipient_of = attrgetter("recipient")
priority_of = attrgetter("priority")
payload_of = attrgetter("payload")
reply_to_of = attrgetter("reply_to")
headers_of = attrgetter("headers")


def payload_bytes(mail: list[Envelope]) -> int:
    return sum(map(len, map(payload_of, mail)))


class Failure(Struct, gc=False, omit_defaults=True):
    """Why an attempt, or a message, ended without a reply."""

    reason: str
    text: str
    type: str = ""
    traceback: str = ""
    attributes: dict[str, Any] = {}
    """Those of the exception's that are plain data."""

    @property
    def summary(self) -> str:
        return f"{self.type}: {self.text}" if self.type else self.text

    @property
    def report(self) -> str:
        return f"{self.summary}\n\n{self.traceback}".rstrip()

    def as_error(self, message_id: str) -> CallFailed:
        error = UnknownActor if self.reason == "unknown_actor" else CallFailed
        text = f"{self.reason}: {self.report}"
        return error(text, self.reason, self.type, self.text, self.traceback, message_id, self.attributes)


NO_REPLY = b"\xc0"  # None, encoded
DAMAGED = b"\xc1"
"""Stands for a stored state or step that does not match its checksum. No msgpack begins with this byte."""
UNLOADED = b"\xc1\xc1"
"""Stands for a payload that only the journal holds."""


class LeftOnDisk(bytes):
    """Stands for a large payload that waits in its file. It equals `UNLOADED`, and has the true length."""

    size: int

    def __new__(cls, size: int) -> LeftOnDisk:
        made = super().__new__(cls, UNLOADED)
        made.size = size
        return made

    def __len__(self) -> int:
        return self.size


class Outcome(Struct, array_like=True, gc=False, omit_defaults=True):
    """How a message ended, as its sender hears it."""

    id: str
    reply: bytes = NO_REPLY
    failure: Failure | None = None
    is_map: bool = False
    """Its reply is a list of results."""

    def under(self, asked_id: str) -> Outcome:
        return Outcome(asked_id, self.reply, self.failure, self.is_map)


def new_origin() -> str:
    """The prefix of one sender's message ids. It is followed by eight hex digits that count up."""
    return os.urandom(6).hex()


def new_sandbox_origin() -> str:
    return SANDBOXED + new_origin()[1:]


def count_ids(origin: str) -> Iterator[str]:
    """One sender's message ids. Threads may share it, as it runs no Python code."""
    # Joining pairs of digits takes a third of the time of formatting a number.
    joined = map("".join, itertools.product([origin], *[HEX_PAIRS] * 4))
    next(joined)  # ids count from 1
    return itertools.chain(joined, map(f"{origin}%x".__mod__, itertools.count(2**32)))


def is_derived_id(message_id: str) -> bool:
    return len(message_id) == 2 * _KEYED_ID_BYTES and _is_hex(message_id) is not None


def derived_id(*parts: str) -> str:
    """An id that is the same for every sender, so a repeat has the first id without asking for it."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=_KEYED_ID_BYTES).hexdigest()


def timer_id(recipient: str, kind: str, name: str) -> str:
    return derived_id("timer", recipient, kind, name)


def for_kind(key_id: str, kind: str) -> str:
    """The id of an idempotency key that is sent to one handler. Given that id, it gives `key_id` back."""
    return f"{int(key_id, 16) ^ int(derived_id('kind', kind), 16):0{2 * _KEYED_ID_BYTES}x}"


def private_id(sender: str, seed: str) -> str:
    """A sandboxed sender's keyed id. It can neither take nor join anybody else's."""
    return derived_id("private", sender, seed)
