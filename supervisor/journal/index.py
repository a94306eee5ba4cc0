"""What the two logs add up to: the unfinished messages, the counts, and where ids lie.

It is kept in memory as rows are written, saved at each checkpoint, and rebuilt from the last checkpoint
and the rows after it. So opening a journal takes time in proportion to pending work, not to history.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ...protocols.envelope import Envelope
from ...protocols.runs import Mail, Run, count_of
from .schema import (
    BUCKET_CHARS,
    PAGE,
    PAGE_BITS,
    SAVE_LAST_BATCH,
    Completion,
    pack,
    unpack_endings,
    unpack_last_batches,
    unpack_unopened,
)


class SerialSet:
    """A set of serials, as pages of bits, since they come and go in long runs."""

    def __init__(self) -> None:
        self.pages: dict[int, int] = {}
        self.changed: set[int] = set()

    def __contains__(self, serial: int) -> bool:
        return bool(self.pages.get(serial >> PAGE_BITS, 0) >> (serial % PAGE) & 1)

    def add_run(self, first: int, count: int) -> None:
        for page, bits in _runs(first, count):
            self.pages[page] = self.pages.get(page, 0) | bits
            self.changed.add(page)

    def remove(self, serials: list[int]) -> set[int]:
        """Remove distinct serials, and return their pages."""
        low = min(serials)
        if max(serials) - low + 1 == len(serials):
            masks = dict(_runs(low, len(serials)))
        else:
            masks = defaultdict(int)
            for serial in serials:
                masks[serial >> PAGE_BITS] |= 1 << serial % PAGE
        for page, bits in masks.items():
            if left := self.pages.pop(page, 0) & ~bits:
                self.pages[page] = left
        self.changed.update(masks)
        return set(masks)

    def count_in(self, first: int, count: int) -> int:
        return sum((self.pages.get(page, 0) & bits).bit_count() for page, bits in _runs(first, count))

    def __len__(self) -> int:
        return sum(bits.bit_count() for bits in self.pages.values())


def _runs(first: int, count: int) -> Iterator[tuple[int, int]]:
    while count > 0:
        offset = first % PAGE
        length = min(count, PAGE - offset)
        yield first >> PAGE_BITS, ((1 << length) - 1) << offset
        first, count = first + length, count - length


class JournalIndex:
    def __init__(self, db: sqlite3.Connection) -> None:
        self.next_serial: int
        self.next_ending: int
        self.next_serial, self.next_ending, self._next_lookup, *totals = db.execute(
            "SELECT * FROM checkpoint"
        ).fetchone()
        self.totals: dict[str, int] = dict(zip(("handled", "dead", "cancelled"), totals, strict=True))
        self.unfinished = SerialSet()
        self.unfinished.pages = {
            p: int.from_bytes(bits) for p, bits in db.execute("SELECT * FROM unfinished")
        }
        self.counts: dict[str, list[int]] = {name: rest for name, *rest in db.execute("SELECT * FROM counts")}
        self._begin_segment()

        newer_mail = "SELECT marks, body FROM mail WHERE serial >= ? ORDER BY serial"
        for last_batches, body in db.execute(newer_mail, (self.next_serial,)):
            self.note_mail(unpack_unopened(body), unpack_last_batches(last_batches))
        for (body,) in db.execute(
            "SELECT body FROM endings WHERE row >= ? ORDER BY row", (self.next_ending,)
        ):
            self.note_endings(unpack_endings(body))

    def _begin_segment(self) -> None:
        self._first_serial, self._first_ending = self.next_serial, self.next_ending
        self._counted: set[str] = set()
        self.unfinished.changed.clear()
        self.rows = 0
        """Rows since the checkpoint. `last_batches` and `lookup` cover the same rows."""
        self.last_batches: dict[str, int] = {}
        self.lookup: defaultdict[str | int, list[int]] = defaultdict(list)
        """The start of an id or a trace id gives rows of mail. A page of serials gives rows of endings."""

    @property
    def unchecked_messages(self) -> int:
        return self.next_serial - self._first_serial

    @property
    def needs_checkpoint(self) -> bool:
        """Counts that are forgotten change it without a row."""
        return bool(self.rows or self._counted)

    def note_mail(self, mail: Sequence[Mail], last_batches: dict[str, int]) -> None:
        first, count = self.next_serial, count_of(mail)
        self.unfinished.add_run(first, count)
        buckets = {part.stem if isinstance(part, Run) else part.id[:BUCKET_CHARS] for part in mail}
        buckets.update([e.trace_id[:BUCKET_CHARS] for e in mail if isinstance(e, Envelope) and e.parent_id])
        for bucket in buckets:
            self.lookup[bucket].append(first)
        self.last_batches.update(last_batches)
        self.next_serial += count
        self.rows += 1

    def note_endings(self, endings: list[Completion]) -> None:
        pages: set[int] = set()
        for ending in endings:
            pages |= self.unfinished.remove(ending.serials)
            state = "handled" if ending.state == "forwarded" else ending.state
            self.totals[state] += len(ending.serials)
            if ending.recipient and state != "cancelled":
                self.counts.setdefault(ending.recipient, [0, 0])[state == "dead"] += len(ending.serials)
                self._counted.add(ending.recipient)
        for page in pages:
            self.lookup[page].append(self.next_ending)
        self.next_ending += 1
        self.rows += 1

    def forget_counts(self, name: str) -> None:
        self.counts.pop(name, None)
        self._counted.add(name)

    def write_checkpoint(self, db: sqlite3.Connection, now: float) -> None:
        """Write it within the caller's transaction. Call `checkpointed` once that has committed."""
        pages, changed = self.unfinished.pages, self.unfinished.changed
        next_lookup = self._next_lookup + len(self.lookup)
        db.executemany("DELETE FROM unfinished WHERE page = ?", [(p,) for p in changed if p not in pages])
        db.executemany(
            "REPLACE INTO unfinished VALUES (?, ?)",
            [(page, pages[page].to_bytes(PAGE // 8)) for page in changed if page in pages],
        )
        db.executemany(
            "INSERT INTO lookup VALUES (?, ?, ?)",
            [(n, key, pack(rows)) for n, (key, rows) in enumerate(self.lookup.items(), self._next_lookup)],
        )
        db.executemany("DELETE FROM counts WHERE name = ?", [(name,) for name in self._counted])
        db.executemany(
            "INSERT INTO counts VALUES (?, ?, ?)",
            [(name, *self.counts[name]) for name in self._counted if name in self.counts],
        )
        db.executemany(SAVE_LAST_BATCH, [(*mark, now) for mark in self.last_batches.items()])
        serials, endings = (self._first_serial, self.next_serial), (self._first_ending, self.next_ending)
        db.execute(
            "INSERT INTO segments VALUES (NULL, ?, ?, ?, ?, ?, ?, ?)",
            (now, *serials, *endings, self._next_lookup, next_lookup),
        )
        db.execute(
            "UPDATE checkpoint SET (next_serial, next_ending, next_lookup, handled, dead, cancelled) = "
            "(?, ?, ?, ?, ?, ?)",
            (self.next_serial, self.next_ending, next_lookup, *self.totals.values()),
        )

    def checkpointed(self) -> None:
        self._next_lookup += len(self.lookup)
        self._begin_segment()
