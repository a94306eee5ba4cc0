"""Which messages go with a key: its own, its helpers', all that they caused, and those that led to them."""

import contextlib
import sqlite3
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import msgspec

from ....protocols.addresses import SLASH, child_of
from ....protocols.envelope import SYSTEM, Envelope
from ..index import SerialSet
from ..lookup import MessageLookup
from ..schema import unpack_envelope, unpack_mail

_LATE_OUTPUT_S = 1.0
_NOTICE_BYTES = 2**17


class _Notice(msgspec.Struct):
    """An `Event` or a `Down`."""

    name: str


_unpack_notice = msgspec.msgpack.Decoder(_Notice).decode


@dataclass(frozen=True)
class Owner:
    address: str
    helpers: frozenset[str]
    waits_for_others: bool
    """For the unfinished messages of other actors in its traces, too."""

    def is_named(self, name: str) -> bool:
        return name == self.address or child_of(name) in self.helpers

    def has(self, envelope: Envelope) -> bool:
        """It is to it, from it, or the node's notice about it."""
        if self.is_named(envelope.recipient) or self.is_named(envelope.sender):
            return True
        if envelope.sender == SYSTEM and len(envelope.payload) < _NOTICE_BYTES:
            with contextlib.suppress(ValueError):
                return not envelope.parent_id and self.is_named(_unpack_notice(envelope.payload).name)
        return False


@dataclass
class Reach:
    ids: set[str] = field(default_factory=set)
    serials: set[int] = field(default_factory=set)
    letters: set[str] = field(default_factory=set)
    outcomes: set[str] = field(default_factory=set)
    unfinished: dict[str, str] = field(default_factory=dict)
    elsewhere: defaultdict[str, list[tuple[str, float, float]]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """For each other actor: the ids of those that it had, and from when to when."""

    def is_during(self, actor: str, at: float) -> bool:
        return any(began <= at <= ended for _, began, ended in self.elsewhere.get(actor, ()))


def reach_of(db: sqlite3.Connection, lookup: MessageLookup, unfinished: SerialSet, owner: Owner) -> Reach:
    trace_ids = {envelope.trace_id for envelope in _candidates(db, owner) if owner.has(envelope)}
    for table in ("transcripts", "activities"):  # these may outlast their messages
        query = f"SELECT DISTINCT trace_id FROM {table} WHERE actor = ?"
        trace_ids.update(trace_id for (trace_id,) in db.execute(query, (owner.address,)))
    traces: dict[str, list[Envelope]] = {trace_id: [] for trace_id in trace_ids}
    for envelope in lookup.traces(trace_ids):
        traces[envelope.trace_id].append(envelope if owner.has(envelope) else _bare(envelope))
    reach = Reach()
    for trace_id, mail in traces.items():
        buried = db.execute("SELECT at, envelope FROM dead WHERE trace_id = ?", (trace_id,))
        letters = [(at, unpack_envelope(body)) for at, body in buried]
        died_at = {letter.id: at for at, letter in letters}
        mail += [letter for _, letter in letters]
        # Another actor's dead letter is work that is still owed, perhaps to another key.
        is_shared = any(
            SLASH in e.recipient and not _is_temporary(e.recipient, db) and not owner.has(e) for e in mail
        )
        related, staying = _related(mail, owner), set[str]()
        for envelope in related:
            if envelope.serial in unfinished and envelope.id not in died_at:
                staying.add(envelope.id)
                if owner.has(envelope) or owner.waits_for_others:
                    reach.unfinished[envelope.id] = trace_id
            elif envelope.id in died_at and is_shared and not owner.has(envelope):
                staying.add(envelope.id)
        for envelope in (each for each in related if each.id not in staying):
            reach.ids.add(envelope.id)
            reach.serials.add(envelope.serial)
            reach.outcomes.add(envelope.asked_id)
            reach.letters |= {envelope.id} & died_at.keys()
            if not owner.is_named(envelope.recipient):
                ended = died_at.get(envelope.id) or _ended_at(lookup, envelope)
                reach.elsewhere[envelope.recipient].append(
                    (envelope.id, envelope.sent_at, ended + _LATE_OUTPUT_S)
                )
        reach.ids |= _recorded_in(db, trace_id) - {envelope.id for envelope in mail}
        traces[trace_id] = []
    return reach


def _bare(envelope: Envelope) -> Envelope:
    return msgspec.structs.replace(envelope, payload=b"")


def _candidates(db: sqlite3.Connection, owner: Owner) -> Iterator[Envelope]:
    """A helper's own mail is in the traces of the mail that its key sent it, unless that has been pruned."""
    marks = owner.address.encode(), (SYSTEM if owner.helpers else owner.address).encode()
    for (body,) in db.execute("SELECT body FROM mail WHERE instr(body, ?) OR instr(body, ?)", marks):
        yield from unpack_mail(body)
    for recipient, body in db.execute("SELECT recipient, envelope FROM dead"):
        if owner.is_named(recipient) or any(mark in body for mark in marks):
            yield unpack_envelope(body)


def _is_temporary(address: str, db: sqlite3.Connection) -> bool:
    return bool(db.execute("SELECT 1 FROM helpers WHERE name = ? LIMIT 1", (child_of(address),)).fetchall())


def _related(mail: list[Envelope], owner: Owner) -> list[Envelope]:
    own = {envelope.id for envelope in mail if owner.has(envelope)}
    parents, children = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for envelope in mail:
        parents[envelope.id].append(envelope.parent_id)
        children[envelope.parent_id].append(envelope.id)
    ids = _closure(own, children) | _closure(own, parents)
    return [envelope for envelope in mail if envelope.id in ids]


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
