"""Prune finished history by age and size, a little at a time, and give the space back to the disk.

Unfinished mail, dead letters, states, kept conversations and the keys that are within `idempotency_s` are
never pruned.
"""

from __future__ import annotations

import sqlite3
from collections import deque

from ...protocols.cluster import MAX_WAIT_S
from ...protocols.envelope import NO_REPLY, Failure, Outcome
from ...protocols.specs import Settings
from . import transcripts
from .blobs import BlobStore
from .index import SerialSet
from .schema import BUCKET_CHARS, pack, unpack_mail, unpack_outcome
from .volume import Volume

MAX_EVENTS = 100_000
MAX_ANSWERS = 100_000
MAX_HELPERS = 500_000
ACTIVITY_SHARE = 0.25
TRANSCRIPT_SHARE = 0.25
REPLY_SHARE = 0.5
"""Of `retention_mb`, for the replies that repeats of idempotency keys get."""
LAST_BATCH_LIFE_S = 30 * 86_400
_SEGMENTS_AT_ONCE = 16
_ROWS_AT_ONCE = 5000
_REVISIT_S = 10
_LEAST_HISTORY_BYTES = 2 * 2**20
"""A volume that is short of room leaves this much, for the outcomes that callers are about to read."""
_SMALL_OUTCOME_BYTES = 256
_BYTES_AT_ONCE = 16 * 2**20
_SPARE_BYTES = 4 * 2**20
_PRUNED = "it was handled, and its reply has since been pruned. Raise retention_mb to keep replies longer."


def page_bytes(db: sqlite3.Connection) -> tuple[int, int]:
    """In use, and free."""
    pages, free, size = (
        db.execute(f"PRAGMA {name}").fetchone()[0] for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size, free * size


class Retention:
    def __init__(self, settings: Settings, blobs: BlobStore, volume: Volume) -> None:
        self._blobs = blobs
        self._settings = settings
        self._volume = volume
        self._passed = 0
        """Segments up to this one hold unfinished mail, and are looked at again only now and then."""
        self._lately_passed: deque[int] = deque(maxlen=_SEGMENTS_AT_ONCE)
        """Most were passed only for mail that was in flight, so these are looked at each time."""
        self._revisited_at = 0.0
        self._left_in: dict[int, int] = {}
        """How many messages each row of mail holds, if it is known to have lost some."""
        self._shortened_to = 0

    def forget(self) -> None:
        """What it last did was rolled back."""
        self._left_in, self._shortened_to = {}, 0

    def prune(self, db: sqlite3.Connection, unfinished: SerialSet, now: float) -> bool:
        """Prune within the caller's transaction. True if there may be more to do."""
        oldest = now - self._settings.retention_s
        if abs(now - self._revisited_at) > _REVISIT_S:
            self._revisited_at, self._passed = now, 0
            db.execute("DELETE FROM marks WHERE at < ?", (now - LAST_BATCH_LIFE_S,))
            db.execute("DELETE FROM helpers WHERE id <= (SELECT max(id) FROM helpers) - ?", (MAX_HELPERS,))
            db.execute("DELETE FROM rates WHERE until < ?", (now,))
            db.execute("DELETE FROM arrivals WHERE at < ?", (now - 2 * MAX_WAIT_S,))
        used, free = page_bytes(db)
        fits = max(used + free + self._blobs.size_bytes - self._volume.lacking_bytes, _LEAST_HISTORY_BYTES)
        limit = int(min(self._settings.retention_mb * 2**20, fits))
        more = self._prune_tables(db, oldest, now, limit)
        for number in list(self._lately_passed):
            ranges = db.execute("SELECT * FROM segments WHERE number = ?", (number,)).fetchone()
            if ranges is None or self._prune_segment(db, unfinished, number, ranges[2:]):
                self._lately_passed.remove(number)
        segments = "SELECT * FROM segments WHERE number > ? ORDER BY number LIMIT ?"
        found = db.execute(segments, (self._passed, _SEGMENTS_AT_ONCE)).fetchall()
        for number, at, *ranges in found:
            if at >= oldest and page_bytes(db)[0] + self._blobs.size_bytes <= limit:
                return more
            if not self._prune_segment(db, unfinished, number, ranges):
                self._passed = number
                if number not in self._lately_passed:
                    self._lately_passed.append(number)
        return more or len(found) == _SEGMENTS_AT_ONCE or bool(self._lately_passed)

    def shrink(self, db: sqlite3.Connection) -> bool:
        """Outside a transaction, cut some free pages off the file. False if few enough are left."""
        used, free = page_bytes(db)
        if free <= (2**18 if self._volume.lacking_bytes > 0 else max(used // 2, _SPARE_BYTES)):
            return False
        # A script, since `execute` would step it once, and so free one page.
        db.executescript(f"PRAGMA incremental_vacuum({self._volume.reserve_bytes // 2 // 4096})")
        return page_bytes(db)[1] < free

    def _prune_tables(self, db: sqlite3.Connection, oldest: float, now: float, limit: int) -> bool:
        keys = db.execute(
            "DELETE FROM outcomes WHERE rowid IN (SELECT rowid FROM outcomes WHERE at < ? LIMIT ?)",
            (now - self._settings.idempotency_s, _ROWS_AT_ONCE),
        ).rowcount
        events = _prune_log(db, "events", MAX_EVENTS, oldest)
        activities = _prune_log(db, "activities", int(limit * ACTIVITY_SHARE), oldest)
        entries = transcripts.prune(db, int(limit * TRANSCRIPT_SHARE), oldest, _ROWS_AT_ONCE)
        answers = _prune_log(db, "answers", MAX_ANSWERS, oldest, "position", spares_last=False)
        is_behind = _ROWS_AT_ONCE in (keys, events, activities, entries, answers)
        return self._shorten_outcomes(db, int(limit * REPLY_SHARE)) or is_behind

    def _shorten_outcomes(self, db: sqlite3.Connection, span: int) -> bool:
        """Keep the key and drop the reply. Rowids go up by each row's size, so `span` is in bytes."""
        (last,) = db.execute("SELECT coalesce(max(rowid), 0) FROM outcomes").fetchone()
        self._shortened_to = min(self._shortened_to, last)
        query = (
            "SELECT rowid, length(body) FROM outcomes WHERE rowid > ? AND rowid <= ? ORDER BY rowid LIMIT ?"
        )
        rows, freed = db.execute(query, (self._shortened_to, last - span, _ROWS_AT_ONCE)).fetchall(), 0
        for self._shortened_to, size in rows:
            if size and size > _SMALL_OUTCOME_BYTES:
                where = self._shortened_to
                old = unpack_outcome(
                    db.execute("SELECT body FROM outcomes WHERE rowid = ?", (where,)).fetchone()[0]
                )
                failure = old.failure or Failure("outcome_unknown", _PRUNED)
                short = Outcome(old.id, NO_REPLY, Failure(failure.reason, failure.text[:100], failure.type))
                db.execute("UPDATE outcomes SET body = ? WHERE rowid = ?", (pack(short), where))
                if (freed := freed + size) > 4 * _BYTES_AT_ONCE:
                    return True
        return len(rows) == _ROWS_AT_ONCE

    def _prune_segment(
        self, db: sqlite3.Connection, unfinished: SerialSet, number: int, ranges: list[int]
    ) -> bool:
        """Delete all that is finished. True if nothing is left."""
        serials, endings, lookups = ranges[0:2], ranges[2:4], ranges[4:6]
        db.execute("DELETE FROM endings WHERE row >= ? AND row < ?", endings)
        rows = db.execute(
            "SELECT serial, count FROM mail WHERE serial >= ? AND serial < ?", serials
        ).fetchall()
        left = {first: unfinished.count_in(first, count) for first, count in rows}
        changed = [(first, count) for first, count in rows if left[first] != self._left_in.get(first, count)]
        for first, count in changed:
            self._prune_row(db, unfinished, first, count, left[first])
        if not any(left.values()):
            db.execute("DELETE FROM lookup WHERE number >= ? AND number < ?", lookups)
            db.execute("DELETE FROM segments WHERE number = ?", (number,))
            return True
        if changed:
            _prune_lookups(db, serials, lookups)
        return False

    def _prune_row(
        self, db: sqlite3.Connection, unfinished: SerialSet, first: int, count: int, left: int
    ) -> None:
        """A few messages that wait for long must not keep all that came with them."""
        if not left:
            self._left_in.pop(first, None)
            db.execute("DELETE FROM mail WHERE serial = ?", (first,))
            for table in ("attempts", "batches"):
                db.execute(f"DELETE FROM {table} WHERE serial >= ? AND serial < ?", (first, first + count))
            self._blobs.doom(range(first, first + count))
            return
        self._left_in[first] = left
        mail = unpack_mail(db.execute("SELECT body FROM mail WHERE serial = ?", (first,)).fetchone()[0])
        if ended := [envelope.serial for envelope in mail if envelope.serial not in unfinished]:
            rest = [envelope for envelope in mail if envelope.serial in unfinished]
            db.execute("UPDATE mail SET body = ? WHERE serial = ?", (pack(rest), first))
            db.executemany("DELETE FROM attempts WHERE serial = ?", [(serial,) for serial in ended])
            self._blobs.doom(ended)


def _prune_log(
    db: sqlite3.Connection, table: str, span: int, oldest: float, key: str = "id", *, spares_last: bool = True
) -> int:
    """Delete rows that are too old, or over `span` ids from the last, which stays so that none is reused."""
    (last,) = db.execute(f"SELECT coalesce(max({key}), 0) FROM {table}").fetchone()
    head = f"SELECT {key} AS number, at FROM {table} ORDER BY {key} LIMIT ?"
    doomed = f"SELECT number FROM ({head}) WHERE number <= ? AND (number <= ? OR at < ?)"
    bounds = (last - spares_last, last - span, oldest)
    if not db.execute(doomed, (1, *bounds)).fetchall():
        return 0
    return db.execute(f"DELETE FROM {table} WHERE {key} IN ({doomed})", (_ROWS_AT_ONCE, *bounds)).rowcount


def _prune_lookups(db: sqlite3.Connection, serials: list[int], lookups: list[int]) -> None:
    """Keep those that lead to the mail that a segment still has."""
    bodies = db.execute("SELECT body FROM mail WHERE serial >= ? AND serial < ?", serials)
    wanted = {
        key[:BUCKET_CHARS] for (body,) in bodies for e in unpack_mail(body) for key in (e.id, e.trace_id)
    }
    found = db.execute(
        "SELECT number, bucket FROM lookup WHERE number >= ? AND number < ?", lookups
    ).fetchall()
    db.executemany(
        "DELETE FROM lookup WHERE number = ?", [(n,) for n, bucket in found if bucket not in wanted]
    )
