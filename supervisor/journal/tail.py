"""Read messages in the order in which they ended, from a bookmark. Payloads and replies are left out."""

from __future__ import annotations

import json
import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...protocols import tracecontext
from ...protocols.envelope import PRIORITY_NAMES, Envelope
from ...protocols.records import Activity, Attempt
from .lookup import row_with
from .schema import Completion, unpack_endings
from .spans import read_activities

PAGE_MESSAGES = 2000
"""A page ends with the commit that takes it past this many."""
_EACH = "IN (SELECT value FROM json_each(?))"


class Bookmark(NamedTuple):
    """A place in the journal: the next commit to read, and how many messages ended before it."""

    row: int = 1
    messages: int = 0


@dataclass(slots=True)
class Finished:
    """A message that has ended. `state` is "handled", "forwarded", "published", "dead" or "cancelled"."""

    id: str
    trace_id: str
    parent_id: str | None
    sender: str
    recipient: str
    kind: str
    priority: str
    state: str
    sent_at: float
    started_at: float | None
    """When the attempt that succeeded began."""
    ended_at: float
    reason: str | None
    error_type: str | None
    traceparent: str
    """Of its own span, in the W3C's form."""
    parent_traceparent: str | None
    has_caller: bool
    """Its W3C trace began outside the node, where it was also decided whether to sample it."""
    failures: list[Attempt] = field(default_factory=list)
    activities: list[Activity] = field(default_factory=list)


@dataclass(frozen=True)
class FinishedPage:
    messages: list[Finished]
    bookmark: Bookmark
    """Where to read on."""
    skipped: int = 0
    """Messages that were passed over for `max_lag`, or pruned before they were read."""


class _End(NamedTuple):
    ending: Completion
    started_at: float | None
    ended_at: float


def read_page(db: sqlite3.Connection, after: Bookmark, max_lag: int | None) -> FinishedPage:
    last = _last(db)
    if after.row > last.row or after.messages > last.messages:  # the bookmark is of another journal
        after = Bookmark()
    begin = after
    if max_lag is not None and last.messages - after.messages > max_lag:
        begin = _back_from(db, last, max_lag // 2)  # half, so that the next page need not skip again
    ends: dict[int, _End] = {}
    reached = last
    for row, body in db.execute("SELECT row, body FROM endings WHERE row >= ? ORDER BY row", (begin.row,)):
        if len(ends) >= PAGE_MESSAGES:
            reached = Bookmark(row, begin.messages + len(ends))
            break
        for ending in unpack_endings(body):
            ends.update(_ends(ending))
    found = {envelope.serial: _finished(envelope, ends[envelope.serial]) for envelope in _mail(db, ends)}
    _add_details(db, found)
    messages = [found[serial] for serial in ends if serial in found]
    return FinishedPage(messages, reached, reached.messages - after.messages - len(messages))


def _count(body: bytes) -> int:
    return sum(len(ending.serials) for ending in unpack_endings(body))


def _last(db: sqlite3.Connection) -> Bookmark:
    row, messages = db.execute("SELECT next_ending, handled + dead + cancelled FROM checkpoint").fetchone()
    newer = [_count(body) for (body,) in db.execute("SELECT body FROM endings WHERE row >= ?", (row,))]
    return Bookmark(row + len(newer), messages + sum(newer))


def _back_from(db: sqlite3.Connection, last: Bookmark, messages: int) -> Bookmark:
    """The earliest place that has no more than this many messages after it."""
    place = last
    for row, body in db.execute("SELECT row, body FROM endings ORDER BY row DESC"):
        earlier = Bookmark(row, place.messages - _count(body))
        if last.messages - earlier.messages > messages:
            break
        place = earlier
    return place


def _ends(ending: Completion) -> Iterator[tuple[int, _End]]:
    at = ending.started_at
    if not ending.durations_s:
        yield from ((serial, _End(ending, None, at)) for serial in ending.serials)
    for serial, duration_s in zip(ending.serials, ending.durations_s, strict=False):
        yield serial, _End(ending, at, at := at + duration_s)


def _mail(db: sqlite3.Connection, serials: dict[int, _End]) -> Iterator[Envelope]:
    """Those that have not been pruned, with one row in memory at a time."""
    row: dict[int, Envelope] = {}
    for serial in sorted(serials):
        if serial > next(reversed(row), 0):
            row = row_with(db, serial)
        if serial in row:
            yield row[serial]


def _finished(envelope: Envelope, end: _End) -> Finished:
    failure, trace_id = end.ending.failure, envelope.trace_id
    carried = tracecontext.carried_by(envelope)
    own = tracecontext.traceparent_of(envelope.id, trace_id, carried)
    parent, has_caller = None, False
    if tracecontext.is_traceparent(carried):
        parent, has_caller = carried, tracecontext.own_trace(trace_id) not in carried
    elif envelope.parent_id:
        parent = tracecontext.traceparent_of(envelope.parent_id, trace_id, "")
    return Finished(
        id=envelope.id,
        trace_id=trace_id,
        parent_id=envelope.parent_id or None,
        sender=envelope.sender,
        recipient=envelope.recipient,
        kind=envelope.kind,
        priority=PRIORITY_NAMES[envelope.priority],
        state="published" if envelope.headers and envelope.headers.published else end.ending.state,
        sent_at=envelope.sent_at,
        started_at=end.started_at,
        ended_at=end.ended_at,
        reason=failure.reason if failure else None,
        error_type=(failure.type or None) if failure else None,
        traceparent=own,
        parent_traceparent=parent,
        has_caller=has_caller,
    )


def _add_details(db: sqlite3.Connection, found: dict[int, Finished]) -> None:
    if not found:
        return
    attempts = db.execute(f"SELECT * FROM attempts WHERE serial {_EACH} ORDER BY rowid", (str(list(found)),))
    for serial, number, at, reason, error, *free in attempts:
        found[serial].failures.append(Attempt(number, at, reason, error, any(free)))
    lives: defaultdict[str, list[Finished]] = defaultdict(list)  # a retried dead letter keeps its id
    for message in found.values():
        lives[message.id].append(message)
    wanted = json.dumps(list({message.trace_id for message in found.values()})), json.dumps(list(lives))
    for activity in read_activities(db, f"trace_id {_EACH} AND message_id {_EACH} ORDER BY id", *wanted):
        for life in lives[activity.message_id]:
            if life.sent_at <= activity.at and (life.state != "dead" or activity.at <= life.ended_at):
                life.activities.append(activity)
