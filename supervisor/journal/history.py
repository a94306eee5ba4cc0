"""Read a journal. It needs no running node, and changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
import os
import sqlite3
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from ...protocols import addresses, approvals
from ...protocols.control_frames import wire_text
from ...protocols.envelope import PRIORITY_NAMES, Envelope
from ...protocols.errors import UnknownMessage, suggest
from ...protocols.records import (
    Activity,
    Approval,
    DeadLetter,
    Event,
    LogEntry,
    Match,
    MessageInfo,
    Span,
    Timer,
    TraceSummary,
    TranscriptEntry,
)
from ...protocols.stored_state import unpack_state
from ...protocols.traces import PHASES, STATES
from ...protocols.words import Word
from ...runtime.client import spool
from ...runtime.logs.reader import LogReader
from . import infos, schema
from .approvals import read_answered, read_open
from .blobs import BlobStore
from .infos import InfoReader
from .keys import addresses_under
from .live import LiveNode
from .search import Filters, Search
from .spans import SpanReader, plain, read_activities
from .states import read_state
from .tail import Bookmark, FinishedPage, read_page
from .transcripts import TranscriptReader

_MOST_PASSED_OVER = 1000
"""Traces that have a dead letter, and yet did not fail."""
_RECENT_ROWS = 2000
_PAGE_ROWS = 2000
_FOLLOW_S = 0.05


class History:
    """Each method reads one consistent snapshot, so it is safe beside a running node."""

    def __init__(self, state_dir: str | os.PathLike[str]) -> None:
        self._path = Path(state_dir).absolute() / schema.FILE_NAME
        self._blobs = BlobStore(self._path)
        self._node = LiveNode()
        """Whoever has a handle on the node replaces it."""

    def _spans(self, db: sqlite3.Connection) -> SpanReader:
        return SpanReader(db, self._blobs, self._node.running, self._node.now())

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
        where, values = _where(reason=reason, kind=kind, trace_id=trace_id, recipient=recipient)
        query = f"SELECT {_LETTER} FROM dead WHERE position > ? {where} ORDER BY position LIMIT ?"
        with self._reading() as db:
            return [_letter(*row) for row in db.execute(query, (position, *values, _bounded(limit)))]

    def _dead_ids(self, through: int, **filters: str | None) -> list[str]:
        where, values = _where(**filters)
        with self._reading() as db:
            query = f"SELECT id FROM dead WHERE position <= ? {where} ORDER BY position"
            return [found for (found,) in db.execute(query, (through, *values))]

    def _dead_total(self, before: int = 0, **filters: str | None) -> tuple[int, int, int]:
        """How many there are, how many of them up to the position `before`, and the last position."""
        where, values = _where(**filters)
        query = f"SELECT count(*), total(position <= ?), coalesce(max(position), 0) FROM dead WHERE 1 {where}"
        with self._reading() as db:
            total, earlier, last = db.execute(query, (before, *values)).fetchone()
        return total, int(earlier), last

    def _dead_counts(self) -> dict[str, int]:
        """For each child."""
        child = "substr(recipient, 1, instr(recipient || '/', '/') - 1)"
        with self._reading() as db:
            return dict(db.execute(f"SELECT {child}, count(*) FROM dead GROUP BY 1"))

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
            spans = self._spans(db)
            if found := spans.find(_text(message_id)):
                return spans.message(found)
        raise _unknown(message_id)

    def info(self, message_id: str) -> MessageInfo:
        """Where a message stands. It reads neither its payload nor its reply, so it is cheap to poll."""
        wanted = _text(message_id)
        # The journal is read again, since the node may take a send from its spool meanwhile.
        for look in (self._live_info, self._stored_info, self._spooled_info, self._stored_info):
            if found := look(wanted):
                return found
        raise _unknown(message_id)

    def _live_info(self, message_id: str) -> MessageInfo | None:
        return self._node.infos([message_id]).get(message_id)

    def _stored_info(self, message_id: str) -> MessageInfo | None:
        if not self._path.exists() and (self._path.parent / spool.FOLDER).exists():
            return None  # no node has run yet
        with self._reading() as db:
            return InfoReader(db, self._spans(db)).find(message_id)

    def _spooled_info(self, message_id: str) -> MessageInfo | None:
        if (sent := spool.find(self._path.parent, message_id)) is None:
            return None
        due_at = sent.headers.due_at if sent.headers and sent.headers.due_at > self._node.now() else None
        about = (sent.id, sent.recipient, sent.kind, "delayed" if due_at else "queued", 0, sent.sent_at)
        return MessageInfo(*about, sent.trace_id, next_try_at=due_at)

    def messages(
        self,
        *,
        actor: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        after: MessageInfo | int | None = None,
        limit: int | None = 100,
    ) -> list[MessageInfo]:
        """Stored messages, newest first. Pass the last one as `after` to read on."""
        before, most = after.position if isinstance(after, MessageInfo) else after, _bounded(limit)
        with self._reading() as db:
            reader = InfoReader(db, self._spans(db))
            found = reader.matching(_filters(actor, kind, state), before)
            page = [reader.describe(e, at) for at, e in itertools.islice(found, None if most < 0 else most)]
        now = self._node.infos([each.id for each in page if each.state in PHASES])
        return [
            dataclasses.replace(now[each.id], position=each.position)
            if each.id in now and now[each.id].state == each.state
            else each
            for each in page
        ]

    def count(self, *, actor: str | None = None, kind: str | None = None, state: str | None = None) -> int:
        """How many `messages` would list."""
        with self._reading() as db:
            return sum(
                1 for _ in InfoReader(db, self._spans(db)).matching(_filters(actor, kind, state), None)
            )

    def trace(self, id: str) -> list[Span]:
        """The causal tree of a message, a trace or an approval. It has one root, unless part is missing."""
        wanted = self._message_of(id)
        with self._reading() as db:
            spans = self._spans(db)
            if roots := spans.tree(found.trace_id if (found := spans.find(wanted)) else wanted):
                return roots
        raise _unknown(id)

    def _message_of(self, id: str) -> str:
        """An approval's id stands for its message."""
        with contextlib.suppress(UnknownMessage):
            return self.approval(id, answered=True).message_id
        return id if addresses.SLASH in str(id) else _text(id)

    def traces(self, *, failed: bool = False, limit: int = 20) -> list[TraceSummary]:
        """The latest traces, newest first. With `failed`, those that failed and have a dead letter."""
        with self._reading() as db:
            trace_ids = _distinct(_failed_traces(db) if failed else _recent_traces(db))
            found = map(self._spans(db).summary, itertools.islice(trace_ids, limit + _MOST_PASSED_OVER))
            return list(itertools.islice((t for t in found if not failed or t.state == "failed"), limit))

    def search(
        self,
        word: str = "",
        *,
        actor: str | None = None,
        kind: str | None = None,
        state: str | None = None,
        since: float | datetime | None = None,
        until: float | datetime | None = None,
    ) -> Iterator[Match]:
        """The messages that have this text in a payload, reply, error or transcript, newest first.

        It reads only as far as it is asked to, so take a page with `itertools.islice`.
        """
        found = self._search(word, actor=actor, kind=kind, state=state, since=since, until=until)
        return (match for match in found if isinstance(match, Match))

    def _search(
        self, word: object, *, actor: Any, kind: Any, state: Any, since: Any, until: Any
    ) -> Iterator[Match | float]:
        if state not in (None, *STATES):
            raise ValueError(f"{state!r:.80} is not a state. {suggest(state, STATES)}")
        since, until = (at.timestamp() if isinstance(at, datetime) else at for at in (since, until))
        filters = Filters(
            actor and _name(actor), kind, state, since or 0.0, math.inf if until is None else until
        )
        text = _text(word)
        return Search(self._reading, self._spans, self._blobs, self._message_of(text), filters).run()

    def transcript(
        self,
        name_or_id: str,
        key: str | None = None,
        *,
        after: int = 0,
        last: int | None = None,
        follow: bool | Callable[[], bool] = False,
    ) -> Iterator[TranscriptEntry]:
        """What an actor's models were told and said, or those of a message or a trace, oldest first.

        A system prompt and tools are left out while they stay the same. `last` begins that many entries from
        the end. `follow` is as for `logs`.
        """
        reader = self._transcript(name_or_id, key)
        if last is not None:
            after = max(after, reader.id_before(_bounded(last)))
        return reader.read(after, lambda: (follow() if callable(follow) else follow) and self._path.exists())

    def _transcript(self, name_or_id: str, key: str | None = None) -> TranscriptReader:
        name = self._message_of(_name(name_or_id)) if key is None else addresses.address(name_or_id, key)
        return TranscriptReader(self._reading, name)

    def keys(self, name: str, *, after: str | None = None, limit: int | None = 1000) -> list[str]:
        """A keyed child's keys that have state, a transcript, mail or a dead letter.

        Pass the last one as `after` to read on.
        """
        child = _text(name)
        start = "" if after is None else addresses.address(child, after)
        with self._reading() as db:
            found = addresses_under(db, self._spans(db).lookup, child, start, _bounded(limit))
        return [addresses.key_of(address) or "" for address in found]

    def state(self, name: str, key: str | None = None) -> Any:
        """An actor's stored state as plain data, or None if it has none."""
        address = _name(name) if key is None else addresses.address(name, key)
        with self._reading() as db:
            stored = read_state(db, address, journal_format=schema.format_of(db))
            data = stored and unpack_state(stored).data
        return plain(data) if data else None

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

    def approvals(
        self,
        *,
        limit: int | None = 1000,
        after: Approval | int | None = None,
        actor: str | None = None,
        word: str = "",
        answered: bool = False,
    ) -> list[Approval]:
        """The questions that wait for a person, oldest first, or those that were `answered`, latest first.

        Pass the last one as `after` to read on.
        """
        position = after.position if isinstance(after, Approval) else after or 0
        name, wanted, most = actor and _name(actor), Word(_text(word)), _bounded(limit)
        with self._reading() as db:
            found = (
                each
                for each in self._approvals(db, "*", answered, position)
                if name in (None, each.actor, addresses.child_of(each.actor))
                and wanted.line_in(
                    [each.id, each.question, each.details, getattr(each.decision, "__dict__", None)]
                )
            )
            return list(itertools.islice(found, None if most < 0 else most))

    def approval(self, approval_id: str, *, answered: bool = False) -> Approval:
        """An open one, or with `answered`, either kind. Otherwise the error tells the answer that stands."""
        if approvals.ASKED.fullmatch(approvals.asked_step(wanted := _text(approval_id))):
            with self._reading() as db:
                for found in itertools.chain(
                    self._approvals(db, wanted, True), self._approvals(db, wanted, False)
                ):
                    if found.decision is None or answered:
                        return found
                    raise UnknownMessage(approvals.answer_text(found))
        raise UnknownMessage(
            f"No approval with the id {approval_id!r:.80} is open. It may have timed out, or its message "
            "have ended. See `bulkheads approvals`."
        )

    def _approvals_of(self, message_ids: set[str]) -> list[Approval]:
        with self._reading() as db:
            answered = read_answered(db, "*", 0, message_ids)
            return [*answered, *(a for a in self._approvals(db, "*", False) if a.message_id in message_ids)]

    def _approvals(
        self, db: sqlite3.Connection, wanted: str, answered: bool, after: int = 0
    ) -> Iterator[Approval]:
        if answered:
            yield from read_answered(db, wanted, after)
        else:
            yield from read_open(db, self._spans(db).lookup, wanted, after)

    def timers(self) -> list[Timer]:
        with self._reading() as db:
            rows = db.execute("SELECT next_at, envelope FROM timers ORDER BY next_at")
            requests = [(at, schema.unpack_envelope(body)) for at, body in rows]
        return [
            Timer(r.id, r.recipient, r.kind, r.headers.every_s or None, at, *r.headers.cron or ())
            for at, r in requests
            if r.headers
        ]

    def _envelope(self, message_id: str) -> Envelope:
        with self._reading() as db:
            if found := self._spans(db).find(_text(message_id)):
                return found
        raise _unknown(message_id)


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


def _name(value: object) -> str:
    name = addresses.normal(str(value).strip())
    return name if addresses.SLASH in name else _text(name)


def _filters(actor: object, kind: object, state: str | None) -> Filters:
    if state not in (None, *infos.STATES):
        raise ValueError(f"{state!r:.80} is not a state. Choose from: {', '.join(infos.STATES)}.")
    kind = getattr(kind, "__name__", kind)
    return Filters(None if actor is None else _name(actor), None if kind is None else _text(kind), state)


def _where(recipient: str | None = None, **filters: str | None) -> tuple[str, list[Any]]:
    given = {column: _text(value) for column, value in filters.items() if value is not None}
    where, values = "".join(f" AND {column} = ?" for column in given), list(given.values())
    if recipient is not None:  # a keyed child's name stands for all its keys, and "0" follows the slash
        where += " AND (recipient = ? OR (recipient >= ? AND recipient < ?))"
        values += [name := _name(recipient), f"{name}/", f"{name}0"]
    return where, values


def _distinct(items: Iterable[str]) -> Iterator[str]:
    seen: set[str] = set()
    for item in items:
        if item not in seen:
            seen.add(item)
            yield item


def _unknown(message_id: str) -> UnknownMessage:
    return UnknownMessage(
        f"The journal has nothing with the id {message_id!r:.80}. "
        "It may be mistyped, pruned by retention, for a child that is not durable, "
        "or sent and not yet stored."
    )


def _failed_traces(db: sqlite3.Connection) -> Iterator[str]:
    return (trace_id for (trace_id,) in db.execute("SELECT trace_id FROM dead ORDER BY position DESC"))


def _recent_traces(db: sqlite3.Connection) -> Iterator[str]:
    for (body,) in db.execute("SELECT body FROM mail ORDER BY serial DESC LIMIT ?", (_RECENT_ROWS,)):
        yield from (envelope.trace_id for envelope in reversed(schema.unpack_mail(body)))
