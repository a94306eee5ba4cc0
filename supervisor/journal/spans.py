"""Put a message, its attempts and its ending together as a `Span`, and a trace's spans as a tree."""

from __future__ import annotations

import sqlite3
from typing import Any

from ...protocols import codec
from ...protocols.envelope import PRIORITY_NAMES, Envelope
from ...protocols.records import Activity, Attempt, Span, TraceSummary
from .index import JournalIndex
from .lookup import MessageLookup
from .schema import unpack_envelope, unpack_failure


def plain(data: bytes) -> Any:
    """A payload as plain data, or its bytes if it cannot be decoded."""
    try:
        return codec.decode(data)
    except Exception:
        return data


def read_activities(db: sqlite3.Connection, condition: str, *values: Any) -> list[Activity]:
    rows = db.execute(f"SELECT * FROM activities WHERE {condition}", values)
    return [Activity(*row[:-1], details=plain(row[-1])) for row in rows]  # type: ignore[misc]


class SpanReader:
    def __init__(self, db: sqlite3.Connection, index: JournalIndex, lookup: MessageLookup) -> None:
        self._db = db
        self._index = index
        self._lookup = lookup

    def tree(self, trace_id: str) -> list[Span]:
        spans: dict[str, Span] = {}
        for envelope in self._messages(trace_id):
            earlier = spans.get(envelope.id)  # a retried dead letter keeps its id, and shows as one span
            spans[envelope.id] = span = self.span(envelope)
            if earlier:
                span.failures[:0] = earlier.failures
        for activity in read_activities(self._db, "trace_id = ? ORDER BY id", trace_id):
            if activity.message_id in spans:
                spans[activity.message_id].activities.append(activity)
        roots: list[Span] = []
        for span in spans.values():
            parent = spans.get(span.parent_id or "")
            (parent.children if parent else roots).append(span)
        return roots

    def summary(self, trace_id: str) -> TraceSummary:
        mail = list({envelope.id: envelope for envelope in self._messages(trace_id)}.values())
        dead = self._db.execute(
            "SELECT recipient, reason FROM dead WHERE trace_id = ?", (trace_id,)
        ).fetchall()
        endings = ((e, found[0]) for e in mail if e.serial and (found := self._lookup.ending(e.serial)))
        dead = dead or [
            (e.recipient, end.failure.reason) for e, end in endings if end.state == "dead" and end.failure
        ]
        is_pending = any(envelope.serial in self._index.unfinished for envelope in mail)
        state = "failed" if dead else "pending" if is_pending else "done"
        failed_at, reason = dead[0] if dead else (None, None)
        first = mail[0]
        return TraceSummary(
            trace_id, first.sent_at, first.recipient, first.kind, len(mail), state, failed_at, reason
        )

    def _messages(self, trace_id: str) -> list[Envelope]:
        mail = list(self._lookup.trace(trace_id))
        stored = {envelope.id for envelope in mail}
        buried = self._db.execute("SELECT id, envelope FROM dead WHERE trace_id = ?", (trace_id,))
        return mail + [unpack_envelope(body) for message_id, body in buried if message_id not in stored]

    def span(self, envelope: Envelope) -> Span:
        rows = self._db.execute("SELECT * FROM attempts WHERE serial = ? ORDER BY rowid", (envelope.serial,))
        failures = [Attempt(number, at, why, error, any(free)) for _, number, at, why, error, *free in rows]
        headers = envelope.headers
        return Span(
            id=envelope.id,
            trace_id=envelope.trace_id,
            parent_id=envelope.parent_id or None,
            sender=envelope.sender,
            recipient=envelope.recipient,
            kind=envelope.kind,
            payload=plain(self._lookup.blobs.whole(envelope).payload),
            priority=PRIORITY_NAMES[envelope.priority],
            version=envelope.version or 1,
            sent_at=envelope.sent_at,
            replay_of=(headers.replay_of or None) if headers else None,
            failures=failures,
            **self._fate(envelope, sum(not failure.free for failure in failures)),
        )

    def _fate(self, envelope: Envelope, failed: int) -> dict[str, Any]:
        if envelope.serial in self._index.unfinished:
            return {"state": "pending", "attempts": failed}
        found = self._lookup.ending(envelope.serial) if envelope.serial else None
        if found is None or found[0].state == "dead":
            query = "SELECT attempts, failure, at FROM dead WHERE id = ?"
            if buried := self._db.execute(query, (envelope.id,)).fetchone():
                failure = unpack_failure(buried[1])
                return {
                    "state": "dead",
                    "attempts": buried[0],
                    "ended_at": buried[2],
                    "reason": failure.reason,
                    "error": failure.report,
                }
        if found is None:
            return {"state": "finished", "attempts": failed}
        ending, place = found
        if ending.failure:
            why = {"reason": ending.failure.reason, "error": ending.failure.report}
            return {"state": ending.state, "attempts": failed, "ended_at": ending.started_at, **why}
        if envelope.headers and envelope.headers.published:
            return {"state": "published", "attempts": 0}
        if not ending.durations_s:  # it set a timer, or another node ran it
            reply = plain(self._lookup.reply(ending, place))
            return {"state": "handled", "attempts": 0, "ended_at": ending.started_at, "reply": reply}
        return {
            "state": ending.state,
            "attempts": failed + 1,
            "wait_s": max(0.0, ending.started_at + sum(ending.durations_s[:place]) - envelope.sent_at),
            "duration_s": ending.durations_s[place],
            "ended_at": ending.started_at + sum(ending.durations_s[: place + 1]),
            "reply": plain(self._lookup.reply(ending, place)),
        }
