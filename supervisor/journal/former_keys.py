"""Idempotency keys from a journal of format 2, whose ids did not depend on the kind of their message."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable

from ...protocols.envelope import Envelope
from .lookup import MessageLookup

MAX_TOLD = 10_000
"""Handles are told of this many, the newest, so that a repeat of one has the first message's id."""


def gather(db: sqlite3.Connection, lookup: MessageLookup, pending: Iterable[object]) -> list[tuple[str, str]]:
    """Each id and its kind. That is "" where it is not known, and then any kind repeats it."""
    found = {e.id: e.kind for e in pending if isinstance(e, Envelope) and e.headers and e.headers.keyed}
    for (key,) in db.execute("SELECT id FROM outcomes WHERE body IS NOT NULL ORDER BY at DESC").fetchall():
        first = lookup.message(key) if len(found) < MAX_TOLD else None
        found.setdefault(key, first.kind if first else "")
    return list(found.items())


class FormerKeys:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._are_any = db.execute("SELECT 1 FROM former_keys LIMIT 1").fetchone() is not None

    def has(self, key: str, kind: str) -> bool:
        query = "SELECT 1 FROM former_keys WHERE id = ? AND kind IN (?, '')"
        return self._are_any and self._db.execute(query, (key, kind)).fetchone() is not None

    def newest(self, now: float, kept_s: float) -> dict[str, tuple[str, float]]:
        """The kind of each, and a time until which it is sure to be remembered."""
        query = (
            "SELECT id, kind, coalesce(at, ?1) + ?2 AS until FROM (SELECT * FROM former_keys LIMIT ?3) "
            "LEFT JOIN outcomes USING (id) WHERE until > ?1"
        )
        rows = self._db.execute(query, (now, kept_s, MAX_TOLD)) if self._are_any else ()
        return {key: (kind, until) for key, kind, until in rows}
