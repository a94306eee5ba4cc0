"""Where stored messages stand: one, a page of them, or a count. No large payload or reply is read."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from typing import Any

from ...protocols.envelope import Envelope
from ...protocols.records import MessageInfo, Progress
from ...protocols.traces import PHASES
from .schema import unpack_envelope, unpack_mail
from .search import Filters
from .spans import SpanReader

STATES = (*PHASES, "handled", "dead", "cancelled")
_HANDLED = ("forwarded", "published")


class InfoReader:
    def __init__(self, db: sqlite3.Connection, spans: SpanReader) -> None:
        self._db, self._spans = db, spans

    def find(self, message_id: str) -> MessageInfo | None:
        """It follows forwards, as a caller's wait does."""
        for next_at, body in self._db.execute(
            "SELECT next_at, envelope FROM timers WHERE id = ?", (message_id,)
        ):
            timer = unpack_envelope(body)
            about = (timer.id, timer.recipient, timer.kind, "delayed", 0, timer.sent_at, timer.trace_id)
            return MessageInfo(*about, next_try_at=next_at)
        if found := self._spans.lookup.last_hop(message_id) or self._spans.letter(message_id):
            info = self.describe(found, 0, message_id)
            return info if info.state in STATES else None
        return None

    def describe(self, envelope: Envelope, position: int, asked_id: str = "") -> MessageInfo:
        query = "SELECT count(*) FROM attempts WHERE serial = ? AND NOT free"
        fate = self._spans.fate(envelope, self._db.execute(query, (envelope.serial,)).fetchone()[0])
        ended_at, duration_s, state = fate.get("ended_at"), fate.get("duration_s"), _state(fate)
        items = envelope.headers.items if envelope.headers and state == "handled" else None
        retry = self._spans.retry_state(envelope) if state in PHASES else None
        due_at = envelope.headers.due_at if envelope.headers and state == "delayed" else None
        error = retry.last_error if retry and state != "parked" else fate.get("error")
        return MessageInfo(
            id=asked_id or envelope.id,
            recipient=envelope.recipient,
            kind=envelope.kind,
            state=state,
            attempts=fate["attempts"] + (state == "running"),
            sent_at=envelope.sent_at,
            trace_id=envelope.trace_id,
            started_at=None if duration_s is None else ended_at - duration_s,
            ended_at=ended_at,
            next_try_at=(retry.retry_at or None) if retry and state in ("retrying", "parked") else due_at,
            progress=None if items is None else Progress(items, items),
            reason=fate.get("reason"),
            error=error and error.partition("\n\n")[0],
            position=position,
        )

    def matching(self, filters: Filters, before: int | None) -> Iterator[tuple[int, Envelope]]:
        """Newest first, each with its position."""
        before = before or 2**62
        if filters.state == "dead":
            yield from self._letters(filters, before)
            return
        is_pending = filters.state in PHASES
        for envelope in self._spans.lookup.unfinished_before(before) if is_pending else self._stored(before):
            is_timer = envelope.headers and envelope.headers.sets_timer
            if not is_timer and filters.admit(envelope.recipient, envelope.kind, envelope.sent_at):
                state = self._spans.state_of(envelope)[-1]
                if state == "dead" and not self._has_letter(envelope):
                    continue
                if (
                    filters.state in (None, state := "handled" if state in _HANDLED else state)
                    and state in STATES
                ):
                    yield envelope.serial, envelope

    def _stored(self, before: int) -> Iterator[Envelope]:
        for (body,) in self._db.execute(
            "SELECT body FROM mail WHERE serial < ? ORDER BY serial DESC", (before,)
        ):
            yield from (envelope for envelope in reversed(unpack_mail(body)) if envelope.serial < before)

    def _has_letter(self, envelope: Envelope) -> bool:
        """One that was purged is gone, and one that was retried is listed in its new life."""
        is_kept = self._db.execute("SELECT 1 FROM dead WHERE id = ?", (envelope.id,)).fetchone()
        return bool(is_kept) and self._spans.lookup.lives(envelope.id)[-1].serial == envelope.serial

    def _letters(self, filters: Filters, before: int) -> Iterator[tuple[int, Envelope]]:
        query = "SELECT position, id, recipient, kind FROM dead WHERE position < ? ORDER BY position DESC"
        for position, message_id, recipient, kind in self._db.execute(query, (before,)):
            if filters.admit(recipient, kind, 0):
                lives = self._spans.lookup.lives(message_id)
                if found := lives[-1] if lives else self._spans.letter(message_id):
                    yield position, found


def _state(fate: dict[str, Any]) -> str:
    return str("handled" if fate["state"] in _HANDLED else fate.get("phase", fate["state"]))
