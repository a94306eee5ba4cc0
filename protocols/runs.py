"""Runs: many plain messages under one header, which the node stores, queues and delivers as they came.

Only an actor or a look-up opens one. Its messages have no parent and no headers, and their ids count up.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import repeat
from operator import attrgetter
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from .envelope import DAMAGED, HEX_PAIRS, Count, Envelope, Seconds, payload_of

SHORTEST = 8
LONGEST = 256
"""The ids of a run differ only in their last two digits, and so lie in one bucket of the journal's index."""
_LARGEST_BYTES = 2**17
"""Of a payload, since large ones are stored in files of their own."""

_common = attrgetter("recipient", "kind", "priority", "version", "sender", "reply_to", "parent_id", "headers")
_sent_at = attrgetter("sent_at")
_pack = msgspec.msgpack.Encoder().encode
_unpack_body = msgspec.msgpack.Decoder(tuple[list[bytes], list[Seconds]]).decode


@dataclass(slots=True, eq=False)
class Run:
    """Not a struct, so that it is a map on the wire and can be told from an envelope."""

    stem: Annotated[str, Meta(min_length=18, max_length=18)]
    first: Annotated[int, Meta(ge=0, le=255)]
    count: Annotated[int, Meta(ge=1, le=LONGEST)]
    recipient: str
    kind: str
    priority: Annotated[int, Meta(ge=0, le=3)]
    version: Count
    sender: str
    reply_to: str
    sent_at: Seconds
    payload_bytes: Count
    body: bytes
    serial: Count = 0
    """Of its first message."""

    def __post_init__(self) -> None:
        if self.first + self.count > LONGEST or self.payload_bytes > len(self.body):
            raise ValueError("its header does not add up")

    def ids(self, start: int = 0, end: int | None = None) -> list[str]:
        last = self.first + (self.count if end is None else end)
        return list(map(self.stem.__add__, HEX_PAIRS[self.first + start : last]))

    def place_of(self, message_id: str) -> int | None:
        """Of an id that has its stem."""
        place = _NUMBERS.get(message_id[18:], -1) - self.first
        return place if 0 <= place < self.count else None

    def open(self) -> list[Envelope]:
        (payloads, times), ids = self._read_body(), self.ids()
        before = map(repeat, (self.sender, self.recipient, self.kind))
        after = map(repeat, (self.priority, self.version, self.reply_to, None, 1))
        serials = itertools.count(self.serial) if self.serial else repeat(0)
        return list(map(Envelope, ids, *before, payloads, ids, repeat(""), times, *after, serials))

    def _read_body(self) -> tuple[list[bytes], list[float]]:
        """The node stores it unread, so a bad one must make dead letters, and not fell every start."""
        with contextlib.suppress(msgspec.DecodeError):
            payloads, times = _unpack_body(self.body)
            if len(payloads) == len(times) == self.count:
                return payloads, times
        return [DAMAGED] * self.count, [self.sent_at] * self.count


Mail = Envelope | Run
_NUMBERS = {pair: number for number, pair in enumerate(HEX_PAIRS)}


def has_runs(mail: Iterable[Mail]) -> bool:
    return Run in map(type, mail)


def opened(mail: Sequence[Mail]) -> list[Envelope]:
    if not has_runs(mail):
        return mail  # type: ignore[return-value]
    parts = (part.open() if isinstance(part, Run) else (part,) for part in mail)
    return list(itertools.chain.from_iterable(parts))


def count_of(mail: Sequence[Mail]) -> int:
    return sum(part.count if isinstance(part, Run) else 1 for part in mail) if has_runs(mail) else len(mail)


def size_of(mail: Iterable[Mail]) -> int:
    return sum([part.payload_bytes if isinstance(part, Run) else len(part.payload) for part in mail])


def gather(mail: list[Envelope]) -> list[Mail]:
    """The same messages in the same order, with as many as can be in runs. They are all of one client."""
    parts: list[Mail] = []
    for (*common, parent_id, headers), group in itertools.groupby(mail, _common):
        alike = list(group)
        if len(alike) < SHORTEST or parent_id or headers:
            parts += alike
            continue
        start = 0
        while start < len(alike):
            first = int(alike[start].id[-2:], 16)
            piece = alike[start : (start := start + LONGEST - first)]
            parts += _as_run(piece, first, common) or piece
    return parts


def _as_run(mail: list[Envelope], first: int, common: list[Any]) -> list[Run]:
    stem, payloads = mail[0].id[:-2], list(map(payload_of, mail))
    # A send that raised has used an id.
    if len(stem) != 18 or mail[-1].id != stem + HEX_PAIRS[first + len(mail) - 1]:
        return []
    if (size := sum(map(len, payloads))) > _LARGEST_BYTES and max(map(len, payloads)) > _LARGEST_BYTES:
        return []
    body = _pack((payloads, list(map(_sent_at, mail))))
    fields: list[Any] = [stem, first, len(mail), *common, mail[0].sent_at, size, body]
    return [Run(*fields)]
