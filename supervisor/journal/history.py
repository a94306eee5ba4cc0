"""Read a journal: traces, dead letters, events and timers. It needs no running node, and changes nothing."""

from __future__ import annotations

import contextlib
import os
import sqlite3
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ...protocols import addresses, approvals
from ...protocols.control_frames import wire_text
from ...protocols.envelope import PRIORITY_NAMES, Envelope
from ...protocols.errors import UnknownMessage
from ...protocols.records import Activity, Approval, DeadLetter, Event, LogEntry, Span, Timer, TraceSummary
from ...runtime.logs.reader import LogReader
from . import checksums, schema
from .blobs import BlobStore
from .index import JournalIndex
from .lookup import MessageLookup
from .spans import SpanReader, plain, read_activities
from .tail import Bookmark, FinishedPage, read_page

_RECENT_ROWS = 2000
_PAGE_ROWS = 2000
_FOLLOW_S = 0.05


class History:
    """Each method reads one consistent snapshot, so it is safe beside a running node."""

    def __init__(self, state_dir: str | os.PathLike[str]) -> None:
        self._path = Path(state_dir).absolute() / schema.FILE_NAME
        self._blobs = BlobStore(self._path)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[sqlite3.Connection]:
        db = schema.open_to_read(self._path)
        try:
            db.execute("BEGIN")
            yield db
        except schema.DAMAGE as error:
            raise schema.damaged(self._path, error) from None
        finally:
            db.close()

    def dead_letters(
        self,
        *,
        recipient: str | None = None,
        after: DeadLetter | str | int | None = None,
        limit: int | None = 1000,
        reason: str | None = None,
        kind: str | None = None,
        trace_id: str | None = None,
    ) -> list[DeadLetter]:
        """Dead letters, oldest first. Pass the last one as `after` to read on."""
        if isinstance(after, str):
            after = self.dead_letter(after)
        position = after.position if isinstance(after, DeadLetter) else after or 0
        where, values = _where(reason=reason, kind=kind, trace_id=trace_id)
        if recipient is not None:  # a keyed child's name stands for all its keys, and "0" follows the slash
            name = addresses.normal(str(recipient).strip())
            name = name if addresses.SLASH in name else _text(name)
            where += " AND (recipient = ? OR (recipient >= ? AND recipient < ?))"
            values += [name, f"{name}/", f"{name}0"]
        query = f"SELECT {_LETTER} FROM dead WHERE position > ? {where} ORDER BY position LIMIT ?"
        with self._reading() as db:
            return [_letter(*row) for row in db.execute(query, (position, *values, _bounded(limit)))]

    def dead_letter(self, message_id: str) -> DeadLetter:
        with self._reading() as db:
            row = db.execute(f"SELECT {_LETTER} FROM dead WHERE id = ?", (_text(message_id),)).fetchone()
            if row is None:
                raise UnknownMessage(
                    f"No dead letter has the id {message_id!r:.80}. See `bulkheads dlq list`."
                )
            return _letter(*row)

    def message(self, message_id: str) -> Span:
        """One message and how it has fared, without the messages that it caused."""
        with self._reading() as db:
            index = JournalIndex(db)
            lookup = MessageLookup(db, index, self._blobs)
            return SpanReader(db, index, lookup).span(_find(db, lookup, message_id))

    def trace(self, id: str) -> list[Span]:
        """The causal tree. It has one root, unless part of it was pruned or was not durable."""
        wanted = _text(id)
        with self._reading() as db:
            index = JournalIndex(db)
            lookup = MessageLookup(db, index, self._blobs)
            found = lookup.message(wanted) or _buried(db, wanted)
            if spans := SpanReader(db, index, lookup).tree(found.trace_id if found else wanted):
                return spans
        raise _unknown(id)

    def traces(self, *, failed: bool = False, limit: int = 20) -> list[TraceSummary]:
        """The latest traces, newest first. With `failed`, those that have a dead letter."""
        with self._reading() as db:
            index = JournalIndex(db)
            reader = SpanReader(db, index, MessageLookup(db, index, self._blobs))
            trace_ids: dict[str, None] = {}
            for trace_id in _failed_traces(db) if failed else _recent_traces(db):
                if len(trace_ids) >= limit:
                    break
                trace_ids[trace_id] = None
            return [reader.summary(trace_id) for trace_id in trace_ids]

    def events(
        self,
        *,
        after: Event | int | None = None,
        limit: int | None = 1000,
        kind: str | None = None,
        name: str | None = None,
    ) -> list[Event]:
        """Events, oldest first: those that follow `after`, or else the latest."""
        where, values = _where(kind=kind, name=name)
        order = "DESC" if after is None else "ASC"
        query = f"SELECT * FROM events WHERE id > ? {where} ORDER BY id {order} LIMIT ?"
        first = after.id if isinstance(after, Event) else after or 0
        with self._reading() as db:
            rows = sorted(db.execute(query, (first, *values, _bounded(limit))))
            return [Event(*row[:-1], details=schema.unpack_details(row[-1])) for row in rows]  # type: ignore[misc]

    def _follow_events(self, after: Event | int, goes_on: Callable[[], bool]) -> Iterator[Event]:
        """Each event after this one, as it is stored, until `goes_on` returns False."""
        while self._path.exists():
            was_going = goes_on()
            events = self.events(after=after)
            yield from events
            if events:
                after = events[-1]
            elif was_going:
                time.sleep(_FOLLOW_S)
            else:
                return

    def activities(
        self, *, after: int = 0, kind: str | None = None, trace_id: str | None = None
    ) -> Iterator[Activity]:
        """What handlers have recorded, oldest first, from the one that follows the id `after`."""
        where, values = _where(kind=kind, trace_id=trace_id)
        while True:
            with self._reading() as db:  # a page at a time, since an open reader makes the log grow
                page = read_activities(db, f"id > ? {where} ORDER BY id LIMIT ?", after, *values, _PAGE_ROWS)
            yield from page
            if len(page) < _PAGE_ROWS:
                return
            after = page[-1].id

    def logs(
        self,
        name: str | None = None,
        *,
        lines: int | None = 1000,
        follow: bool | Callable[[], bool] = False,
        trace_id: str | None = None,
    ) -> Iterator[LogEntry]:
        """The latest `lines` that were printed or logged, oldest first. A keyed child's name means all keys.

        With `follow`, go on until the state directory is gone or, if it is a function, it returns False.
        """
        if lines is not None and (type(lines) is not int or lines < 0):
            raise ValueError(f"lines must be a whole number from 0 up, or None for all, not {lines!r:.80}.")
        if not self._path.exists():
            schema.open_to_read(self._path).close()  # raises, and names the mend
        goes_on = follow if callable(follow) else lambda: follow
        return LogReader(self._path.parent, name, trace_id).read(lines, goes_on)

    def last_activity_id(self) -> int:
        """Pass it to `activities` as `after`, to read only what is recorded from now on."""
        with self._reading() as db:
            return max((last.id for last in read_activities(db, "1 ORDER BY id DESC LIMIT 1")), default=0)

    def finished(self, after: Bookmark | None = None, *, max_lag: int | None = None) -> FinishedPage:
        """A page of the messages that ended after a bookmark, in that order, and the next bookmark.

        If over `max_lag` have, all but the newest half of that are skipped.
        """
        if max_lag is not None and (type(max_lag) is not int or max_lag < 1):
            raise ValueError(f"max_lag={max_lag!r:.80} must be a whole number, 1 or more, or None.")
        with self._reading() as db:
            return read_page(db, Bookmark(*after or ()), max_lag)

    def approvals(self, *, limit: int | None = 1000) -> list[Approval]:
        """The questions that wait for a person, oldest first."""
        return self._approvals("*", limit)

    def approval(self, approval_id: str) -> Approval:
        if approvals.ASKED.fullmatch(approvals.asked_step(wanted := _text(approval_id))):
            for found in self._approvals(wanted, 1):
                return found
        raise UnknownMessage(
            f"No approval with the id {approval_id!r:.80} is open. It may have been answered, or have timed "
            "out. See `bulkheads approvals`."
        )

    def _approvals(self, pattern: str, limit: int | None) -> list[Approval]:
        query = (
            "SELECT rowid FROM steps AS asked WHERE name GLOB ? AND id NOT IN (SELECT id FROM dead) "
            "AND NOT EXISTS "
            "(SELECT 1 FROM steps WHERE id = asked.id AND name = replace(asked.name, ':asked', ':answer'))"
        )
        found: list[Approval] = []
        with self._reading() as db:
            lookup = MessageLookup(db, JournalIndex(db), self._blobs)
            rows = f"SELECT id, name, value FROM steps WHERE rowid IN ({query}) ORDER BY rowid"
            for message_id, name, value in db.execute(rows, (approvals.asked_step(pattern),)):
                if len(found) == _bounded(limit):
                    break
                # A sandboxed actor can store anything.
                with contextlib.suppress(TypeError, KeyError, ValueError, checksums.Damage):
                    asked, message = plain(bytes(checksums.verify_any(value))), lookup.message(message_id)
                    texts = message.recipient if message else str(asked["actor"]), str(asked["question"])
                    times = float(asked["asked_at"]), float(asked["expires_at"])
                    one = Approval(name.split(":")[1], message_id, *texts, asked["details"], *times)
                    if 0 <= one.asked_at < 1e11 and time.time() < one.expires_at < 1e11:
                        found.append(one)
        return found

    def timers(self) -> list[Timer]:
        with self._reading() as db:
            rows = db.execute("SELECT next_at, envelope FROM timers ORDER BY next_at")
            requests = [(at, schema.unpack_envelope(body)) for at, body in rows]
        return [Timer(r.id, r.recipient, r.kind, r.headers.every_s, at) for at, r in requests if r.headers]

    def _envelope(self, message_id: str) -> Envelope:
        with self._reading() as db:
            return _find(db, MessageLookup(db, JournalIndex(db), self._blobs), message_id)


_LETTER = "position, at, attempts, failure, envelope"


def _letter(position: int, at: float, attempts: int, failure_body: bytes, body: bytes) -> DeadLetter:
    envelope, failure = schema.unpack_envelope(body), schema.unpack_failure(failure_body)
    return DeadLetter(
        id=envelope.id,
        recipient=envelope.recipient,
        kind=envelope.kind,
        payload=plain(envelope.payload),
        reason=failure.reason,
        attempts=attempts,
        error=failure.report,
        traceback=failure.traceback,
        sender=envelope.sender,
        trace_id=envelope.trace_id,
        priority=PRIORITY_NAMES[envelope.priority],
        version=envelope.version or 1,
        sent_at=envelope.sent_at,
        dead_at=at,
        position=position,
    )


def _text(value: object) -> str:
    return wire_text(str(value)).strip()


def _bounded(limit: int | None) -> int:
    if limit is not None and limit < 0:
        raise ValueError(f"limit={limit} must be 0 or more, or None for all.")
    return -1 if limit is None else min(limit, 2**62)


def _where(**filters: str | None) -> tuple[str, list[Any]]:
    given = {column: _text(value) for column, value in filters.items() if value is not None}
    return "".join(f" AND {column} = ?" for column in given), list(given.values())


def _buried(db: sqlite3.Connection, message_id: str) -> Envelope | None:
    row = db.execute("SELECT envelope FROM dead WHERE id = ?", (message_id,)).fetchone()
    return schema.unpack_envelope(row[0]) if row else None


def _find(db: sqlite3.Connection, lookup: MessageLookup, message_id: str) -> Envelope:
    if found := lookup.message(_text(message_id)) or _buried(db, _text(message_id)):
        return found
    raise _unknown(message_id)


def _unknown(message_id: str) -> UnknownMessage:
    return UnknownMessage(
        f"The journal has nothing with the id {message_id!r:.80}. "
        "It may be mistyped, pruned by retention, for a child that is not durable, "
        "or sent while no node ran and waiting for the next."
    )


def _failed_traces(db: sqlite3.Connection) -> Iterator[str]:
    return (trace_id for (trace_id,) in db.execute("SELECT trace_id FROM dead ORDER BY position DESC"))


def _recent_traces(db: sqlite3.Connection) -> Iterator[str]:
    for (body,) in db.execute("SELECT body FROM mail ORDER BY serial DESC LIMIT ?", (_RECENT_ROWS,)):
        yield from (envelope.trace_id for envelope in reversed(schema.unpack_mail(body)))
