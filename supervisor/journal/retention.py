"""Prune finished history by age and size, a little at a time.

Unfinished mail, dead letters, states and the keys that are within `idempotency_s` are never pruned.
"""

from __future__ import annotations

import sqlite3
from collections import deque

from ...protocols.cluster import MAX_WAIT_S
from ...protocols.specs import Settings
from .annex import Annex
from .ledger import SerialSet

MAX_EVENTS = 100_000
ACTIVITY_SHARE = 0.25
MARK_LIFE_S = 30 * 86_400
_SEGMENTS_AT_ONCE = 16
_ROWS_AT_ONCE = 5000
_REVISIT_S = 10


def used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return int((pages - free) * size)


class Retention:
    def __init__(self, settings: Settings, annex: Annex) -> None:
        self._annex = annex
        self._settings = settings
        self._passed = 0
        """Segments up to this one hold unfinished mail, and are looked at again only now and then."""
        self._lately_passed: deque[int] = deque(maxlen=_SEGMENTS_AT_ONCE)
        """Most were passed only for mail that was in flight, so these are looked at each time."""
        self._revisited_at = 0.0

    def prune(self, db: sqlite3.Connection, unfinished: SerialSet, now: float) -> bool:
        """Prune within the caller's transaction. True if there may be more to do."""
        oldest = now - self._settings.retention_s
        if abs(now - self._revisited_at) > _REVISIT_S:
            self._revisited_at, self._passed = now, 0
            db.execute("DELETE FROM marks WHERE at < ?", (now - MARK_LIFE_S,))
            db.execute("DELETE FROM arrivals WHERE at < ?", (now - 2 * MAX_WAIT_S,))
        more = self._prune_tables(db, oldest, now)
        for number in list(self._lately_passed):
            ranges = db.execute("SELECT * FROM segments WHERE number = ?", (number,)).fetchone()
            if ranges is None or _prune_segment(db, self._annex, unfinished, number, ranges[2:]):
                self._lately_passed.remove(number)
        segments = "SELECT * FROM segments WHERE number > ? ORDER BY number LIMIT ?"
        found = db.execute(segments, (self._passed, _SEGMENTS_AT_ONCE)).fetchall()
        for number, at, *ranges in found:
            if (
                at >= oldest
                and used_bytes(db) + self._annex.size_bytes <= self._settings.retention_mb * 2**20
            ):
                return more
            if not _prune_segment(db, self._annex, unfinished, number, ranges):
                self._passed = number
                if number not in self._lately_passed:
                    self._lately_passed.append(number)
        return more or len(found) == _SEGMENTS_AT_ONCE or bool(self._lately_passed)

    def _prune_tables(self, db: sqlite3.Connection, oldest: float, now: float) -> bool:
        keys = db.execute(
            "DELETE FROM outcomes WHERE rowid IN (SELECT rowid FROM outcomes WHERE at < ? LIMIT ?)",
            (now - self._settings.idempotency_s, _ROWS_AT_ONCE),
        ).rowcount
        events = _prune_log(db, "events", MAX_EVENTS, oldest)
        activity_bytes = int(self._settings.retention_mb * 2**20 * ACTIVITY_SHARE)
        return _ROWS_AT_ONCE in (keys, events, _prune_log(db, "activities", activity_bytes, oldest))


def _prune_log(db: sqlite3.Connection, table: str, span: int, oldest: float) -> int:
    """Delete rows that are too old, or over `span` ids from the last, which stays so that none is reused."""
    (last,) = db.execute(f"SELECT coalesce(max(id), 0) FROM {table}").fetchone()
    head = f"SELECT id, at FROM {table} ORDER BY id LIMIT ?"
    doomed = f"SELECT id FROM ({head}) WHERE id < ? AND (id <= ? OR at < ?)"
    if not db.execute(doomed, (1, last, last - span, oldest)).fetchall():
        return 0
    bounds = (_ROWS_AT_ONCE, last, last - span, oldest)
    return db.execute(f"DELETE FROM {table} WHERE id IN ({doomed})", bounds).rowcount


def _prune_segment(
    db: sqlite3.Connection, annex: Annex, unfinished: SerialSet, number: int, ranges: list[int]
) -> bool:
    """Delete all that is finished. True if nothing is left."""
    serials, endings, lookups = ranges[0:2], ranges[2:4], ranges[4:6]
    db.execute("DELETE FROM endings WHERE row >= ? AND row < ?", endings)
    rows = db.execute("SELECT serial, count FROM mail WHERE serial >= ? AND serial < ?", serials).fetchall()
    finished = [(first, first + count) for first, count in rows if not unfinished.meets(first, count)]
    db.executemany("DELETE FROM mail WHERE serial >= ? AND serial < ?", finished)
    db.executemany("DELETE FROM attempts WHERE serial >= ? AND serial < ?", finished)
    for run in finished:
        annex.doom(*run)
    if len(finished) < len(rows):
        return False
    db.execute("DELETE FROM lookup WHERE number >= ? AND number < ?", lookups)
    db.execute("DELETE FROM segments WHERE number = ?", (number,))
    return True
