"""Find messages and their endings in the logs."""

from __future__ import annotations

import functools
import sqlite3
from collections.abc import Iterable, Iterator

from ...protocols.envelope import NO_REPLY, Envelope, Outcome
from .blobs import BlobStore
from .checksums import Damage
from .index import JournalIndex
from .schema import (
    BUCKET_CHARS,
    PAGE,
    PAGE_BITS,
    Completion,
    unpack_endings,
    unpack_failure,
    unpack_mail,
    unpack_outcome,
    unpack_rows,
)


def row_with(db: sqlite3.Connection, serial: int) -> dict[int, Envelope]:
    """What is left of the mail that was stored with this message, by serial."""
    query = (
        "SELECT body FROM mail "
        "WHERE serial = (SELECT max(serial) FROM mail WHERE serial <= ?1) AND serial + count > ?1"
    )
    return {e.serial: e for (body,) in db.execute(query, (serial,)) for e in unpack_mail(body)}


class MessageLookup:
    """One look at the journal. It keeps what it has decoded, so make a new one after a commit."""

    def __init__(self, db: sqlite3.Connection, index: JournalIndex, blobs: BlobStore) -> None:
        self.blobs = blobs
        self._last_fetched: dict[int, Envelope] = {}
        self._db = db
        self._index = index
        self._mail_in = functools.lru_cache(16)(self._read_mail)
        self._ids_in = functools.lru_cache(16)(lambda row: {e.id: e for e in self._mail_in(row)})
        self._endings_on = functools.lru_cache(16)(self._read_endings)

    def message(self, message_id: str) -> Envelope | None:
        """The last with this id, without a large payload. A retried dead letter has its first life's id."""
        for row in reversed(self._rows(message_id[:BUCKET_CHARS])):
            if found := self._ids_in(row).get(message_id):
                return found
        return None

    def lives(self, message_id: str) -> list[Envelope]:
        """All that have had this id, without their large payloads."""
        found = (self._ids_in(row).get(message_id) for row in self._rows(message_id[:BUCKET_CHARS]))
        return list(filter(None, found))

    def last_hop(self, message_id: str) -> Envelope | None:
        """The message with this id, or the last one that it was forwarded as."""
        first = self.message(message_id)
        if not (first and (found := self.ending(first.serial)) and found[0].state == "forwarded"):
            return first
        return [e for e in self.trace(first.trace_id) if e.asked_id == first.asked_id][-1]

    def copies_of(self, message_id: str) -> list[str]:
        """The ids of a publication's stored copies."""
        found = self.message(message_id)
        if not (found and found.headers and found.headers.published):
            return []
        return [e.id for e in self.trace(found.trace_id) if e.headers and e.headers.place == found.serial]

    def trace(self, trace_id: str) -> Iterator[Envelope]:
        """The messages of a trace, in the order stored, without their large payloads."""
        for row in self._rows(trace_id[:BUCKET_CHARS]):
            yield from (envelope for envelope in self._mail_in(row) if envelope.trace_id == trace_id)

    def traces(self, trace_ids: set[str]) -> Iterator[Envelope]:
        """Those of many traces, with each row read once."""
        for row in sorted(
            {row for bucket in {t[:BUCKET_CHARS] for t in trace_ids} for row in self._rows(bucket)}
        ):
            yield from (envelope for envelope in self._read_mail(row) if envelope.trace_id in trace_ids)

    def ending(self, serial: int) -> tuple[Completion, int] | None:
        """How the message ended, and its place in that record."""
        return self._endings_on(serial >> PAGE_BITS).get(serial)

    def outcome(self, message_id: str) -> Outcome | None:
        """What the sender of a finished message hears, if the journal still knows."""
        kept = self._db.execute("SELECT body FROM outcomes WHERE id = ?", (message_id,)).fetchone()
        if kept and kept[0]:
            return unpack_outcome(kept[0])
        envelope = self.last_hop(message_id)
        if not (envelope and (found := self.ending(envelope.serial))):
            buried = self._db.execute("SELECT failure FROM dead WHERE id = ?", (message_id,)).fetchone()
            return Outcome(message_id, NO_REPLY, unpack_failure(buried[0])) if buried else None
        ending, place = found
        if ending.state == "forwarded":
            return None  # to a child that is not durable
        reply = self.reply(ending, place)
        is_map = bool(envelope.headers and envelope.headers.items is not None)
        return Outcome(message_id, reply, ending.failure, is_map) if reply else None

    def reply(self, ending: Completion, place: int) -> bytes:
        return ending.replies.get(place, NO_REPLY) or self.blobs.read(ending.serials[place], "reply")

    def unfinished(self, *, whole: bool = True) -> Iterator[Envelope]:
        """Every message that has not ended, in the order stored. Unless `whole`, without large payloads."""
        serials, read_to = self._index.unfinished, 0
        overlapping = (
            "SELECT serial, count FROM mail WHERE serial < ?2 AND serial >= "
            "coalesce((SELECT max(serial) FROM mail WHERE serial <= ?1), 0) ORDER BY serial"
        )
        for page in sorted(serials.pages):
            for first, count in self._db.execute(overlapping, (page * PAGE, (page + 1) * PAGE)).fetchall():
                if first > read_to and serials.count_in(first, count):
                    read_to = first
                    mail = (e for e in self._read_mail(first) if e.serial in serials)
                    yield from map(self.blobs.whole, mail) if whole else mail

    def unfinished_before(self, serial: int) -> Iterator[Envelope]:
        """Newest first, and without large payloads."""
        serials = self._index.unfinished
        for page in sorted(serials.pages, reverse=True):
            while bits := serials.pages[page] & ((1 << max(0, min(serial - page * PAGE, PAGE))) - 1):
                last = page * PAGE + bits.bit_length() - 1
                row = row_with(self._db, last)
                yield from (row[n] for n in reversed(row) if n <= last and n in serials)
                serial = min(row, default=last)

    def fetch(self, serials: Iterable[int]) -> list[Envelope]:
        """The unfinished messages with these serials. Those never change, so this outlasts commits."""
        found: list[Envelope] = []
        for serial in serials:
            if serial not in self._last_fetched:
                self._last_fetched = row_with(self._db, serial)
            if (envelope := self._last_fetched.pop(serial, None)) is None:  # its caller may change it
                raise Damage(f"the unfinished message {serial} cannot be found")
            found.append(envelope if envelope.payload else self.blobs.whole(envelope))
        return found

    def _rows(self, bucket: str | int) -> list[int]:
        saved = self._db.execute("SELECT rows FROM lookup WHERE bucket = ? ORDER BY number", (bucket,))
        return [row for (rows,) in saved for row in unpack_rows(rows)] + self._index.lookup.get(bucket, [])

    def _read_mail(self, row: int) -> list[Envelope]:
        found = self._db.execute("SELECT body FROM mail WHERE serial = ?", (row,)).fetchone()
        return unpack_mail(found[0]) if found else []

    def _read_endings(self, page: int) -> dict[int, tuple[Completion, int]]:
        return {
            serial: (ending, place)
            for row in self._rows(page)
            for (body,) in self._db.execute("SELECT body FROM endings WHERE row = ?", (row,))
            for ending in unpack_endings(body)
            for place, serial in enumerate(ending.serials)
        }
