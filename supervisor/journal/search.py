"""Search the journal, newest first. It has no index of words, which every send would have to pay for.

Each table is read a slice at a time, in a transaction of its own, and only bytes that may hold the word are
decoded.
"""

import functools
import heapq
import itertools
import math
import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple

from ...protocols.addresses import child_of
from ...protocols.envelope import Envelope
from ...protocols.records import Match
from ...protocols.transcripts import SETTINGS
from ...protocols.words import Word, preview
from . import schema, transcripts
from .approvals import read_answered, read_open
from .blobs import BlobStore
from .lookup import row_with
from .spans import SpanReader, plain

_SLICE_ROWS = 2000
_SLICE_BYTES = 2**19
_ERROR = "CAST(CASE WHEN reason IN ('parked', 'waiting') THEN '' ELSE error END AS BLOB)"
Row = tuple[Any, ...]
"""Its key, the bytes to look in, and whatever else its table gives."""


@dataclass(frozen=True)
class Filters:
    actor: str | None = None
    kind: str | None = None
    state: str | None = None
    since: float = 0.0
    until: float = math.inf

    def admit(self, recipient: str, kind: str, sent_at: float) -> bool:
        is_actor = self.actor in (None, recipient, child_of(recipient))
        return is_actor and self.kind in (None, kind) and self.since <= sent_at <= self.until


class _Found(NamedTuple):
    at: float
    """When its table came by it. The tables are merged in this order."""
    match: Match | None = None


class _Slice:
    """What one transaction reads through. Most find nothing, and need none of it."""

    def __init__(
        self, db: sqlite3.Connection, new_reader: Callable[[sqlite3.Connection], SpanReader]
    ) -> None:
        self.db = db
        self._new_reader = new_reader
        self._row: dict[int, Envelope] = {}

    @functools.cached_property
    def spans(self) -> SpanReader:
        return self._new_reader(self.db)

    def message(self, serial: int) -> Envelope | None:
        if serial not in self._row:
            self._row = row_with(self.db, serial)
        return self._row.get(serial)


class Search:
    def __init__(
        self,
        reading: Callable[[], AbstractContextManager[sqlite3.Connection]],
        new_reader: Callable[[sqlite3.Connection], SpanReader],
        blobs: BlobStore,
        word: str,
        filters: Filters,
    ) -> None:
        self._reading, self._new_reader, self._blobs = reading, new_reader, blobs
        self._text, self._word, self._filters = word, Word(word), filters
        self._large = {part: sorted(blobs.serials(part)) for part in ("payload", "reply")}
        self._seen: set[str] = set()
        self._shares: dict[str, float] = {}

    def run(self) -> Iterator[Match | float]:
        """Each message once. Between them, now and then, the share of the journal that has been read."""
        with self._reading() as db:
            has_transcripts, here = schema.format_of(db) >= 3, _Slice(db, self._new_reader)
            named = here.spans.find(self._text) if self._text else None
            first = self._match(here, named, "id", preview(plain(named.payload))) if named else None
        tables = [
            self._scan("mail", "serial", "body, at, count", self._in_mail),
            self._scan(
                "dead",
                "position",
                "CAST(envelope || failure AS BLOB), at, envelope, failure",
                self._in_letter,
            ),
        ]
        if self._text:
            tables.append(self._scan("endings", "row", "body", self._in_endings))
            tables.append(self._scan("attempts", "rowid", f"{_ERROR}, at, serial", self._in_attempt))
            tables.append(self._in_approvals())
        if self._text and has_transcripts:
            content = "(SELECT body FROM contents WHERE digest = transcripts.digest AND kind != 'file')"
            tables.append(self._scan("transcripts", "id", f"coalesce({content}, x''), at", self._in_entry))
        merged = heapq.merge(*tables, key=lambda found: -found.at)
        for found in itertools.chain([_Found(math.inf, first)] * bool(first), merged):
            if found.match is None:
                yield self._shares["mail"]
            elif found.match.id not in self._seen:
                self._seen.add(found.match.id)
                yield found.match

    def _scan(
        self, table: str, key: str, columns: str, look: Callable[[_Slice, Row], Iterator[_Found]]
    ) -> Iterator[_Found]:
        with self._reading() as db:
            ends = f"SELECT (SELECT min({key}) FROM {table}), (SELECT max({key}) FROM {table})"
            lowest, highest = db.execute(ends).fetchone()
        query = (
            f"SELECT {key}, {columns} FROM {table} WHERE {key} <= ? ORDER BY {key} DESC LIMIT {_SLICE_ROWS}"
        )
        place = highest or 0
        while place:
            with self._reading() as db:
                rows, size, here = [], 0, _Slice(db, self._new_reader)
                for row in db.execute(query, (place,)):
                    rows.append(row)
                    if (size := size + len(row[1])) > _SLICE_BYTES:
                        break
                if not rows:
                    break
                is_worth_it = self._may_match(b"".join(row[1] for row in rows)) or any(self._large.values())
                found = [each for row in rows for each in look(here, row)] if is_worth_it else []
            at = schema.unpack_endings(rows[-1][1])[0].started_at if table == "endings" else rows[-1][2]
            place, self._shares[table] = rows[-1][0] - 1, (highest - rows[-1][0]) / (highest - lowest + 1)
            yield from (*found, _Found(at))
            if at < self._filters.since and table != "endings":  # what is older was sent earlier still
                break
        self._shares[table] = 1.0

    def _may_match(self, data: bytes) -> bool:
        return not self._text or self._word.may_be_in(data)

    def _line_in(self, encoded: bytes) -> str | None:
        if not self._text:
            return preview(plain(encoded))
        return self._word.line_in(plain(encoded)) if self._word.may_be_in(encoded) else None

    def _is_wanted(self, envelope: Envelope) -> bool:
        is_admitted = self._filters.admit(envelope.recipient, envelope.kind, envelope.sent_at)
        return is_admitted and envelope.id not in self._seen

    def _match(self, here: _Slice, envelope: Envelope | None, where: str, line: str | None) -> Match | None:
        if envelope is None or line is None or not self._is_wanted(envelope):
            return None
        state = here.spans.state_of(envelope)
        if self._filters.state not in (None, *state):
            return None
        about = (envelope.id, envelope.trace_id, envelope.recipient, envelope.kind, envelope.sent_at)
        return Match(*about, state[-1], where, line)

    # Each table

    def _in_mail(self, here: _Slice, row: Row) -> Iterator[_Found]:
        first, body, at, count = row
        if not (self._may_match(body) or _has_between(self._large["payload"], first, first + count)):
            return
        for envelope in filter(self._is_wanted, reversed(schema.unpack_mail(body))):
            line, where = self._line_in(self._blobs.whole(envelope).payload), "payload"
            if line is None and self._word.line_in(envelope.recipient.partition("/")[2]):
                line, where = preview(plain(envelope.payload)), "key"
            if match := self._match(here, envelope, where, line):
                yield _Found(at, match)

    def _in_letter(self, here: _Slice, row: Row) -> Iterator[_Found]:
        _, both, at, body, failure = row
        if self._may_match(both) and self._is_wanted(envelope := schema.unpack_envelope(body)):
            error = self._text and self._word.line_in(schema.unpack_failure(failure).report)
            match = self._match(here, envelope, "payload", self._line_in(envelope.payload))
            if match := match or self._match(here, envelope, "error", error or None):
                yield _Found(at, match)

    def _in_endings(self, here: _Slice, row: Row) -> Iterator[_Found]:
        if not (self._may_match(row[1]) or self._large["reply"]):
            return
        for ending in reversed(schema.unpack_endings(row[1])):
            lines = {
                ending.serials[place]: self._line_in(
                    reply or self._blobs.read(ending.serials[place], "reply")
                )
                for place, reply in reversed(ending.replies.items())
            }
            if ending.failure:
                lines = dict.fromkeys(ending.serials, self._word.line_in(ending.failure.report))
            for serial, line in lines.items():
                where = "error" if ending.failure else "reply"
                if line and (match := self._match(here, here.message(serial), where, line)):
                    yield _Found(ending.started_at, match)

    def _in_attempt(self, here: _Slice, row: Row) -> Iterator[_Found]:
        _, error, at, serial = row
        if (line := self._line_in_text(error)) and (
            match := self._match(here, here.message(serial), "error", line)
        ):
            yield _Found(at, match)

    def _line_in_text(self, text: bytes) -> str | None:
        return self._word.line_in(text) if self._word.may_be_in(text) else None

    def _in_approvals(self) -> Iterator[_Found]:
        with self._reading() as db:
            here, found = _Slice(db, self._new_reader), []
            for each in itertools.chain(read_open(db, here.spans.lookup, "*", 0), read_answered(db, "*", 0)):
                line = self._word.line_in([each.question, each.details, getattr(each.decision, "note", "")])
                if line and (match := self._match(here, here.spans.find(each.message_id), "approval", line)):
                    found.append(_Found(each.asked_at, match))
        yield from sorted(found, key=lambda each: -each.at)

    def _in_entry(self, here: _Slice, row: Row) -> Iterator[_Found]:
        """A kept conversation outlasts its messages. A prompt that every task has would find them all."""
        for entry in transcripts.read(here.db, "id = ?", row[:1]) if self._may_match(row[1]) else ():
            if entry.kind in SETTINGS or (line := self._word.line_in(entry.text)) is None:
                continue
            if envelope := here.spans.find(entry.message_id):
                match = self._match(here, envelope, "transcript", line)
            elif self._filters.admit(entry.actor, "", entry.at) and self._filters.state is None:
                about = (entry.message_id, entry.trace_id, entry.actor, "", entry.at)
                match = Match(*about, "finished", "transcript", line)
            else:
                match = None
            if match:
                yield _Found(entry.at, match)


def _has_between(ordered: list[int], first: int, end: int) -> bool:
    return bisect_left(ordered, first) < bisect_left(ordered, end)
