"""Which messages go with a key: its own, its helpers', all that they caused, and those that led to them."""

import contextlib
import dataclasses
import sqlite3
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from ....protocols.addresses import SLASH, child_of
from ....protocols.envelope import SYSTEM, Envelope
from ..index import SerialSet
from ..lookup import MessageLookup
from ..schema import unpack_envelope, unpack_mail, unpack_rows

_LATE_OUTPUT_S = 1.0
_NOTICE_BYTES = 2**17


class _Notice(msgspec.Struct):
    """An `Event` or a `Down`."""

    name: str
    message_id: str | None = None


_unpack_notice = msgspec.msgpack.Decoder(_Notice).decode


def _notice_in(envelope: Envelope) -> _Notice | None:
    if envelope.sender == SYSTEM and not envelope.parent_id and len(envelope.payload) < _NOTICE_BYTES:
        with contextlib.suppress(ValueError):
            return _unpack_notice(envelope.payload)
    return None


@dataclass(frozen=True)
class Owner:
    address: str
    helpers: frozenset[str]
    waits_for_others: bool
    """For the unfinished messages of other actors in its traces, too."""
    notices: frozenset[str] = frozenset()
    """The ids of the node's messages that tell what befell its mail at other actors."""

    def is_named(self, name: str) -> bool:
        return name == self.address or child_of(name) in self.helpers

    def has(self, envelope: Envelope) -> bool:
        """It is to it, from it, or the node's notice about it."""
        if self.is_named(envelope.recipient) or self.is_named(envelope.sender) or envelope.id in self.notices:
            return True
        return (notice := _notice_in(envelope)) is not None and self.is_named(notice.name)


@dataclass
class _Batch:
    """All that it sent hangs from its first message, and may hold what any of the others did."""

    first_id: str
    trace_id: str
    serials: set[int]
    is_reached: bool = False


@dataclass
class Reach:
    ids: set[str] = field(default_factory=set)
    serials: set[int] = field(default_factory=set)
    letters: set[str] = field(default_factory=set)
    outcomes: set[str] = field(default_factory=set)
    unfinished: dict[str, str] = field(default_factory=dict)
    notices: frozenset[str] = frozenset()
    left_helpers: set[str] = field(default_factory=set)
    """Other actors' helpers that had its mail, and have gone."""
    elsewhere: defaultdict[str, list[tuple[str, float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For each other actor: the ids of those that it had, and from when to when."""

    _merged: dict[str, tuple[int, list[float]]] = field(default_factory=dict)

    def is_during(self, actor: str, at: float) -> bool:
        if not (handled := self.elsewhere.get(actor)):
            return False
        if self._merged.get(actor, (0,))[0] != len(handled):
            edges: list[float] = []
            for began, ended in sorted(each[1:] for each in handled):
                if edges and began <= edges[-1]:
                    edges[-1] = max(edges[-1], ended)
                else:
                    edges += began, ended
            self._merged[actor] = len(handled), edges
        return bisect_right(self._merged[actor][1], at) % 2 == 1

    def is_about(self, actor: str, message_id: str | None, at: float) -> bool:
        """Of a record of another actor's. One that names no message is known only by its time."""
        return self.is_during(actor, at) if message_id is None else message_id in self.ids


def reach_of(db: sqlite3.Connection, lookup: MessageLookup, unfinished: SerialSet, owner: Owner) -> Reach:
    trace_ids, notices, reach = set[str](), list[tuple[Envelope, _Notice]](), Reach()
    for envelope in _candidates(db, owner):
        if owner.has(envelope):
            trace_ids.add(envelope.trace_id)
        elif notice := _notice_in(envelope):
            notices.append((_bare(envelope), notice))
    for table in ("transcripts", "activities"):  # these may outlast their messages
        query = f"SELECT DISTINCT trace_id FROM {table} WHERE actor = ?"
        trace_ids.update(trace_id for (trace_id,) in db.execute(query, (owner.address,)))

    batches = [
        _Batch(first, trace_id, set(unpack_rows(serials)))
        for first, trace_id, serials in db.execute("SELECT id, trace_id, serials FROM batches")
    ]
    batches_in = defaultdict[str, list[_Batch]](list)
    for batch in batches:
        batches_in[batch.trace_id].append(batch)

    def follow(trace_ids: set[str], owner: Owner) -> None:
        traces: dict[str, list[Envelope]] = {trace_id: [] for trace_id in trace_ids}
        for envelope in lookup.traces(trace_ids):
            traces[envelope.trace_id].append(envelope if envelope.sender == SYSTEM else _bare(envelope))
        for trace_id, mail in traces.items():
            _add_trace(reach, db, lookup, unfinished, owner, trace_id, mail, batches_in[trace_id])

    follow(trace_ids, owner)
    while fresh := [
        each for each in batches if not (each.is_reached or each.serials.isdisjoint(reach.serials))
    ]:
        for batch in fresh:
            batch.is_reached = True
        follow({batch.trace_id for batch in fresh}, owner)
    told = [each for each, notice in notices if reach.is_about(notice.name, notice.message_id, each.sent_at)]
    reach.notices = owner.notices | {envelope.id for envelope in told}
    follow({envelope.trace_id for envelope in told}, dataclasses.replace(owner, notices=reach.notices))
    reach.left_helpers = {
        name for name in reach.elsewhere if _is_temporary(name, db) and not _is_listed(name, db)
    }
    return reach


def _add_trace(
    reach: Reach,
    db: sqlite3.Connection,
    lookup: MessageLookup,
    unfinished: SerialSet,
    owner: Owner,
    trace_id: str,
    mail: list[Envelope],
    batches: list[_Batch],
) -> None:
    died_at = {}
    for at, body in db.execute("SELECT at, envelope FROM dead WHERE trace_id = ?", (trace_id,)):
        mail.append(letter := unpack_envelope(body))
        died_at[letter.id] = at
    parents, children = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for envelope in mail:
        parents[envelope.id].append(envelope.parent_id)
        children[envelope.parent_id].append(envelope.id)

    def output_of(found: Iterable[_Batch]) -> set[str]:
        return _closure([sent for batch in found for sent in children[batch.first_id]], children)

    own = {envelope.id for envelope in mail if owner.has(envelope)}
    ids = _closure(own, children) | _closure(own, parents) | output_of(b for b in batches if b.is_reached)
    related, staying = [envelope for envelope in mail if envelope.id in ids], set[str]()
    mixed = output_of(batch for batch in batches if not (batch.is_reached and batch.serials <= reach.serials))
    # Another actor's dead letter is work that is still owed, perhaps to another key.
    names = {envelope.recipient for envelope in mail if SLASH in envelope.recipient} if died_at else set()
    is_shared = any(not (owner.is_named(name) or _is_temporary(name, db)) for name in names)
    for envelope in related:
        if envelope.serial in unfinished:
            staying.add(envelope.id)
            if owner.has(envelope) or owner.waits_for_others:
                reach.unfinished[envelope.id] = trace_id
        elif envelope.id in died_at and (is_shared or envelope.id in mixed) and not owner.has(envelope):
            staying.add(envelope.id)
    for envelope in (each for each in related if each.id not in staying):
        reach.ids.add(envelope.id)
        reach.serials.add(envelope.serial)
        reach.outcomes.add(envelope.asked_id)
        if envelope.id in died_at:
            reach.letters.add(envelope.id)
        if not owner.is_named(envelope.recipient):
            ended = (died_at.get(envelope.id) or _ended_at(lookup, envelope)) + _LATE_OUTPUT_S
            reach.elsewhere[envelope.recipient].append((envelope.id, envelope.sent_at, ended))
    reach.ids |= _recorded_in(db, trace_id) - {envelope.id for envelope in mail}


def _bare(envelope: Envelope) -> Envelope:
    return msgspec.structs.replace(envelope, payload=b"")


def _candidates(db: sqlite3.Connection, owner: Owner) -> Iterator[Envelope]:
    """A helper's own mail is in the traces of the mail that its key sent it."""
    marks = owner.address.encode(), SYSTEM.encode()
    for (body,) in db.execute("SELECT body FROM mail WHERE instr(body, ?) OR instr(body, ?)", marks):
        yield from unpack_mail(body)
    for recipient, body in db.execute("SELECT recipient, envelope FROM dead"):
        if owner.is_named(recipient) or any(mark in body for mark in marks):
            yield unpack_envelope(body)


def _is_temporary(address: str, db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM helpers WHERE name = ? LIMIT 1", (child_of(address),)).fetchall())


def _is_listed(address: str, db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM children WHERE name = ?", (child_of(address),)).fetchall())


def _closure(first: Iterable[str], links: dict[str, list[str]]) -> set[str]:
    found, waiting = set(first), list(first)
    while waiting:
        fresh = set(links.get(waiting.pop(), ())) - found
        found |= fresh
        waiting += fresh
    return found


def _ended_at(lookup: MessageLookup, envelope: Envelope) -> float:
    if found := lookup.ending(envelope.serial):
        return found[0].started_at + sum(found[0].durations_s[: found[1] + 1])
    return envelope.sent_at


def _recorded_in(db: sqlite3.Connection, trace_id: str) -> set[str]:
    """The messages that have records there, but for those of keys, which are known by their addresses."""
    query = "SELECT DISTINCT message_id FROM {} WHERE trace_id = ? AND NOT instr(actor, '/')"
    rows = (
        row for table in ("transcripts", "activities") for row in db.execute(query.format(table), (trace_id,))
    )
    return {message_id for (message_id,) in rows}
