"""Transcripts. An entry is a small row, and its text or file is stored once however many entries have it."""

import hashlib
import sqlite3
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from ...protocols.envelope import Envelope
from ...protocols.frames import RecordEntries
from ...protocols.records import TranscriptEntry
from ...protocols.transcripts import SETTINGS
from . import checksums
from .schema import format_of

_ROW_BYTES = 256
_PAGE_BYTES = 2**20
_FOLLOW_S = 0.05
_KEEP_CONTENT = "INSERT OR IGNORE INTO contents SELECT ?1, ?2 WHERE changes()"
_KEEP_ENTRY = """
INSERT OR IGNORE INTO transcripts SELECT
    (SELECT seq FROM sqlite_sequence WHERE name = 'transcripts') + CASE
        WHEN :is_kept THEN 1
        WHEN EXISTS (SELECT 1 FROM contents WHERE digest = :digest) THEN :row_bytes
        ELSE :row_bytes + :size
    END,
    :at, :actor, :message_id, :trace_id, :thread, :kind, :name, :call_id, :failed, :digest, :place, :is_kept
WHERE NOT :earlier OR NOT EXISTS (
    SELECT 1 FROM transcripts INDEXED BY transcripts_by_content
    WHERE digest = :digest AND actor = :actor AND kind = :kind LIMIT 1 OFFSET max(:earlier - 1, 0)
)
"""
"""Ids go up by the size of what retention may prune, so it can tell from them how much there is."""

unpack_content = checksums.reader(tuple[str, bytes])


def writes(envelope: Envelope, record: RecordEntries, now: float) -> Iterator[tuple[str, Any]]:
    about = {"at": now, "actor": envelope.recipient, "message_id": envelope.id, "trace_id": envelope.trace_id}
    about |= {"thread": record.thread, "is_kept": record.is_kept, "row_bytes": _ROW_BYTES}
    for entry in record.entries:
        body = checksums.pack((entry.text, entry.data))
        digest = hashlib.sha256(body).digest()[:16]
        place = hashlib.sha256(f"{record.thread} {entry.place} {entry.kind}".encode() + digest).digest()[:8]
        fields = {name: getattr(entry, name) for name in ("kind", "name", "call_id", "failed", "earlier")}
        yield _KEEP_ENTRY, about | fields | {"digest": digest, "place": place, "size": len(body)}
        yield _KEEP_CONTENT, (digest, body)


def read(db: sqlite3.Connection, condition: str, values: Sequence[Any]) -> Iterator[TranscriptEntry]:
    query = (
        "SELECT id, at, actor, message_id, trace_id, thread, kind, name, call_id, failed, "
        f"(SELECT body FROM contents WHERE digest = transcripts.digest) FROM transcripts WHERE {condition}"
    )
    for *about, name, call_id, failed, body in db.execute(query, values):
        text, data = unpack_content(body)
        yield TranscriptEntry(*about, text, name or None, call_id or None, bool(failed), data or None)  # type: ignore[call-arg]


class TranscriptReader:
    """Of an actor, a message or a trace, whichever has this name."""

    def __init__(self, reading: Callable[[], AbstractContextManager[sqlite3.Connection]], name: str) -> None:
        self._reading, self._name, self._column = reading, name, ""

    def _where(self, db: sqlite3.Connection) -> str:
        """Empty while it has no entry."""
        for column in ("actor", "trace_id", "message_id") if format_of(db) >= 3 and not self._column else ():
            if db.execute(f"SELECT 1 FROM transcripts WHERE {column} = ? LIMIT 1", (self._name,)).fetchall():
                self._column = column
                break
        return self._column and f"{self._column} = ?"

    def id_before(self, count: int, end: int = 2**62) -> int:
        """What the last `count` entries up to the id `end` follow."""
        with self._reading() as db:
            if not (where := self._where(db)):
                return 0
            query = f"SELECT id FROM transcripts WHERE {where} AND id <= ? ORDER BY id DESC LIMIT 1 OFFSET ?"
            return next((found for (found,) in db.execute(query, (self._name, end, count))), 0)

    def read(self, after: int, goes_on: Callable[[], bool]) -> Iterator[TranscriptEntry]:
        settings: dict[tuple[str, str], str] = {}
        while True:
            was_going, page = goes_on(), self._page(after)
            for entry in page:
                if entry.kind not in SETTINGS or settings.get((entry.actor, entry.kind)) != entry.text:
                    yield entry
                if entry.kind in SETTINGS:
                    settings[entry.actor, entry.kind] = entry.text
            if page:
                after = page[-1].id
            elif was_going:
                time.sleep(_FOLLOW_S)
            else:
                return

    def _page(self, after: int) -> list[TranscriptEntry]:
        """In a transaction of its own, since an open reader makes the log grow."""
        page, size = list[TranscriptEntry](), 0
        with self._reading() as db:
            where = self._where(db)
            for entry in read(db, f"{where} AND id > ? ORDER BY id", (self._name, after)) if where else ():
                page.append(entry)
                if (size := size + _ROW_BYTES + len(entry.text) + len(entry.data or b"")) > _PAGE_BYTES:
                    break
        return page


def prune(db: sqlite3.Connection, span: int, oldest: float, most: int) -> int:
    """Delete entries that are too old, or over `span` ids from the last. A kept conversation's stay."""
    (last,) = db.execute("SELECT seq FROM sqlite_sequence WHERE name = 'transcripts'").fetchone()
    head = "SELECT id, at FROM transcripts WHERE NOT is_kept ORDER BY id LIMIT ?"
    doomed = f"SELECT id FROM ({head}) WHERE id <= ? OR at < ?"
    if not db.execute(doomed, (1, last - span, oldest)).fetchall():
        return 0
    return db.execute(f"DELETE FROM transcripts WHERE id IN ({doomed})", (most, last - span, oldest)).rowcount
