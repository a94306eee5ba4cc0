"""Put a message, its attempts and its ending together as a `Span`, and a trace's spans as a tree."""

from __future__ import annotations

import dataclasses
import functools
import sqlite3
from collections.abc import Callable, Container
from typing import Any

from ...protocols import codec
from ...protocols.envelope import PRIORITY_NAMES, Envelope
from ...protocols.records import Activity, Attempt, Span, TraceSummary
from ...protocols.traces import summarise
from ...protocols.words import preview
from .blobs import BlobStore
from .index import JournalIndex
from .lookup import MessageLookup
from .schema import RetryState, unpack_envelope, unpack_failure, unpack_progress

_CLOCK_SLACK_S = 0.005
"""A handler's end is worked out from durations, and a dead letter's is read from the clock."""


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
    """`running` gives the ids of the messages that handlers have now, which only a live node knows."""

    def __init__(
        self, db: sqlite3.Connection, blobs: BlobStore, running: Callable[[], Container[str]], now: float
    ) -> None:
        self._db, self._now = db, now
        self._index = JournalIndex(db)
        self.lookup = MessageLookup(db, self._index, blobs)
        self._running = functools.cache(running)

    def find(self, message_id: str) -> Envelope | None:
        found = self.lookup.message(message_id)
        return self.lookup.blobs.whole(found) if found else self.letter(message_id)

    def letter(self, message_id: str) -> Envelope | None:
        row = self._db.execute("SELECT envelope FROM dead WHERE id = ?", (message_id,)).fetchone()
        return unpack_envelope(row[0]) if row else None

    def tree(self, trace_id: str) -> list[Span]:
        spans = self._spans(self._messages(trace_id), has_values=True)
        for activity in read_activities(self._db, "trace_id = ? ORDER BY id", trace_id):
            if activity.message_id in spans:
                spans[activity.message_id].activities.append(activity)
        return _roots(spans)

    def summary(self, trace_id: str) -> TraceSummary:
        mail = self._messages(trace_id)
        roots = _roots(self._spans(mail, has_values=False))
        payload = next(envelope.payload for envelope in reversed(mail) if envelope.id == roots[0].id)
        return summarise(roots, preview(plain(payload)) if payload else "(a large payload)")

    def message(self, envelope: Envelope) -> Span:
        """With its activities, and the failures from before its dead letter was retried."""
        lives = [life for life in self.lookup.lives(envelope.id) if life.serial < envelope.serial]
        span = self._spans([*lives, envelope], has_values=True)[envelope.id]
        where = "trace_id = ? AND message_id = ? ORDER BY id"
        span.activities.extend(read_activities(self._db, where, envelope.trace_id, envelope.id))
        return span

    def state_of(self, envelope: Envelope) -> tuple[str, ...]:
        """Its state, and its phase if it has one."""
        fate = self.fate(envelope, 0)
        return (fate["state"], fate["phase"]) if "phase" in fate else (fate["state"],)

    def _messages(self, trace_id: str) -> list[Envelope]:
        mail = list(self.lookup.trace(trace_id))
        stored = {envelope.id for envelope in mail}
        buried = self._db.execute("SELECT id, envelope FROM dead WHERE trace_id = ?", (trace_id,))
        return mail + [unpack_envelope(body) for message_id, body in buried if message_id not in stored]

    def _spans(self, mail: list[Envelope], *, has_values: bool) -> dict[str, Span]:
        spans: dict[str, Span] = {}
        for envelope in mail:
            earlier = spans.get(envelope.id)  # a retried dead letter keeps its id, and shows as one span
            spans[envelope.id] = span = self._span(envelope, has_values)
            if earlier:
                span.failures[:0] = earlier.failures
        for envelope in {envelope.id: envelope for envelope in mail if envelope.reply_to}.values():
            call, asked = spans[envelope.id], spans.get(envelope.asked_id)
            if call.reason and (caller := asked and spans.get(asked.parent_id or "")):
                is_heard = caller.ended_at is None or (call.ended_at or 0) <= caller.ended_at + _CLOCK_SLACK_S
                spans[call.id] = dataclasses.replace(call, caught=is_heard and call.reason != "cancelled")
        return spans

    def _span(self, envelope: Envelope, has_values: bool) -> Span:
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
            payload=plain(self.lookup.blobs.whole(envelope).payload) if has_values else None,
            priority=PRIORITY_NAMES[envelope.priority],
            version=envelope.version or 1,
            sent_at=envelope.sent_at,
            replay_of=(headers.replay_of or None) if headers else None,
            label=(headers.label or None) if headers else None,
            failures=failures,
            **self.fate(envelope, sum(not failure.free for failure in failures), has_values=has_values),
        )

    def retry_state(self, envelope: Envelope) -> RetryState:
        row = self._db.execute("SELECT body FROM progress WHERE serial = ?", (envelope.serial,)).fetchone()
        return unpack_progress(row[0]) if row else RetryState()

    def _phase(self, envelope: Envelope) -> str:
        progress = self.retry_state(envelope)
        if progress.parked is not None:
            return "parked"
        if envelope.id in self._running():
            return "running"
        if progress.retry_at > self._now:
            return "retrying"
        return "delayed" if envelope.headers and envelope.headers.due_at > self._now else "queued"

    def fate(self, envelope: Envelope, failed: int, *, has_values: bool = False) -> dict[str, Any]:
        """The fields of its span that tell how it has fared. `failed` counts its charged attempts."""
        if envelope.serial in self._index.unfinished:
            return {"state": "pending", "phase": self._phase(envelope), "attempts": failed}
        found = self.lookup.ending(envelope.serial) if envelope.serial else None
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
        reply = plain(self.lookup.reply(ending, place)) if has_values else None
        if not ending.durations_s:  # it set a timer, it is a map, or another node ran it
            return {"state": "handled", "attempts": 0, "ended_at": ending.started_at, "reply": reply}
        return {
            "state": ending.state,
            "attempts": failed + 1,
            "wait_s": max(0.0, ending.started_at + sum(ending.durations_s[:place]) - envelope.sent_at),
            "duration_s": ending.durations_s[place],
            "ended_at": ending.started_at + sum(ending.durations_s[: place + 1]),
            "reply": reply,
        }


def _roots(spans: dict[str, Span]) -> list[Span]:
    roots: list[Span] = []
    for span in spans.values():
        parent = spans.get(span.parent_id or "")
        (parent.children if parent else roots).append(span)
    return roots
