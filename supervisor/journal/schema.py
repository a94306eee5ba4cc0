"""The journal's tables, and how to open it without harming a file that we do not understand.

Mail and endings are logs with one row for each commit, so a message costs no row and no index entry of
its own. A checkpoint closes a segment of both logs. It records which messages are unfinished, the
counts, and the rows in which each run of ids lies. Whatever is newer is found by reading it.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ...protocols.envelope import DAMAGED, Envelope, Failure, Outcome
from ...protocols.errors import JournalError
from ...protocols.runs import Mail, opened
from . import checksums

FILE_NAME = "journal.db"
APPLICATION_ID = 0x424C4B48  # "BLKH"

TABLES = """
CREATE TABLE mail (serial INTEGER PRIMARY KEY, count INTEGER, at REAL, marks BLOB, body BLOB);
CREATE TABLE endings (row INTEGER PRIMARY KEY, body BLOB);

CREATE TABLE segments (
    number INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, first_serial INTEGER, next_serial INTEGER,
    first_ending INTEGER, next_ending INTEGER, first_lookup INTEGER, next_lookup INTEGER
);
CREATE TABLE checkpoint (
    next_serial INTEGER, next_ending INTEGER, next_lookup INTEGER,
    handled INTEGER, dead INTEGER, cancelled INTEGER
);
INSERT INTO checkpoint VALUES (1, 1, 1, 0, 0, 0);
CREATE TABLE unfinished (page INTEGER PRIMARY KEY, bits BLOB);
CREATE TABLE lookup (number INTEGER PRIMARY KEY, bucket, rows BLOB);
CREATE INDEX lookup_by_bucket ON lookup (bucket);
CREATE TABLE counts (name TEXT PRIMARY KEY, handled INTEGER, dead INTEGER) WITHOUT ROWID;
CREATE TABLE marks (origin TEXT PRIMARY KEY, number INTEGER, at REAL) WITHOUT ROWID;

CREATE TABLE progress (serial INTEGER PRIMARY KEY, body BLOB);
CREATE TABLE attempts (
    serial INTEGER, number INTEGER, at REAL, reason TEXT, error TEXT, free INTEGER DEFAULT 0
);
CREATE INDEX attempts_by_serial ON attempts (serial);
CREATE TABLE steps (id TEXT, name TEXT, value BLOB, PRIMARY KEY (id, name));
CREATE TABLE outcomes (id TEXT PRIMARY KEY, at REAL, body BLOB);
CREATE INDEX outcomes_by_age ON outcomes (at);
CREATE TABLE dead (
    position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, recipient TEXT, kind TEXT, reason TEXT,
    trace_id TEXT, at REAL, attempts INTEGER, failure BLOB, envelope BLOB
);
CREATE INDEX dead_by_recipient ON dead (recipient);
CREATE INDEX dead_by_trace ON dead (trace_id);

CREATE TABLE states (name TEXT PRIMARY KEY, body BLOB);
CREATE TABLE versions (name TEXT PRIMARY KEY, body BLOB);
CREATE TABLE children (position INTEGER PRIMARY KEY, name TEXT UNIQUE, parent TEXT, spec BLOB, owner TEXT);
CREATE TABLE standings (name TEXT PRIMARY KEY, standing TEXT) WITHOUT ROWID;
CREATE TABLE paused (name TEXT PRIMARY KEY) WITHOUT ROWID;
CREATE TABLE watches (name TEXT, watcher TEXT, kind TEXT, PRIMARY KEY (name, watcher)) WITHOUT ROWID;
CREATE TABLE timers (id TEXT PRIMARY KEY, next_at REAL, envelope BLOB);
CREATE TABLE events (
    id INTEGER PRIMARY KEY, at REAL, kind TEXT, name TEXT, text TEXT, message_id TEXT, details BLOB
);
CREATE TABLE activities (
    id INTEGER PRIMARY KEY, at REAL, actor TEXT, message_id TEXT, trace_id TEXT, kind TEXT, name TEXT,
    duration_s REAL, details BLOB
);
CREATE INDEX activities_by_trace ON activities (trace_id);
CREATE TABLE arrivals (bucket TEXT PRIMARY KEY, at REAL, bits BLOB) WITHOUT ROWID;
CREATE INDEX arrivals_by_age ON arrivals (at);
"""

UPGRADES = (
    # From format 3, mail has runs, and values and steps have encodings that earlier releases cannot read.
    """
    CREATE TABLE former_keys (id TEXT UNIQUE, kind TEXT);
    CREATE TRIGGER forget_former_key AFTER DELETE ON outcomes
    BEGIN DELETE FROM former_keys WHERE id = old.id; END;
    UPDATE states SET body = with_checksum(body);
    CREATE TABLE state_deltas (position INTEGER PRIMARY KEY, name TEXT, body BLOB);
    CREATE INDEX state_deltas_by_name ON state_deltas (name);
    CREATE TRIGGER replace_state AFTER INSERT ON states
    BEGIN DELETE FROM state_deltas WHERE name = new.name; END;
    CREATE TRIGGER forget_state AFTER DELETE ON states
    BEGIN DELETE FROM state_deltas WHERE name = old.name; END;
    UPDATE steps SET value = with_checksum(value) WHERE value IS NOT NULL;
    CREATE TABLE rates (name TEXT, key TEXT, count INTEGER, until REAL);
    CREATE INDEX rates_by_age ON rates (until);
    CREATE TABLE totals (other_commits INTEGER, touches INTEGER, dead_bytes INTEGER);
    INSERT INTO totals SELECT 0, 0, coalesce(sum(length(failure) + length(envelope)), 0) FROM dead;
    CREATE TRIGGER count_letter AFTER INSERT ON dead
    BEGIN UPDATE totals SET dead_bytes = dead_bytes + length(new.failure) + length(new.envelope); END;
    CREATE TRIGGER uncount_letter AFTER DELETE ON dead
    BEGIN UPDATE totals SET dead_bytes = dead_bytes - length(old.failure) - length(old.envelope); END;
    CREATE TABLE transcripts (
        id INTEGER PRIMARY KEY AUTOINCREMENT, at REAL, actor TEXT, message_id TEXT, trace_id TEXT,
        thread TEXT, kind TEXT, name TEXT, call_id TEXT, failed INTEGER, digest BLOB, place BLOB,
        is_kept INTEGER, UNIQUE (message_id, place)
    );
    INSERT INTO sqlite_sequence VALUES ('transcripts', 0);
    CREATE INDEX transcripts_by_actor ON transcripts (actor);
    CREATE INDEX transcripts_by_trace ON transcripts (trace_id);
    CREATE INDEX transcripts_by_content ON transcripts (digest, actor);
    CREATE INDEX transcripts_to_prune ON transcripts (id) WHERE NOT is_kept;
    CREATE TABLE contents (digest BLOB PRIMARY KEY, body BLOB);
    CREATE TRIGGER forget_content AFTER DELETE ON transcripts
    WHEN NOT EXISTS (SELECT 1 FROM transcripts WHERE digest = old.digest)
    BEGIN DELETE FROM contents WHERE digest = old.digest; END;
    CREATE TABLE answers (
        position INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT UNIQUE, message_id TEXT, actor TEXT, at REAL,
        answer BLOB, asked BLOB
    );
    ALTER TABLE outcomes ADD COLUMN recipient TEXT;
    ALTER TABLE outcomes ADD COLUMN sender TEXT;
    CREATE TABLE helpers (id INTEGER PRIMARY KEY, name TEXT, owner TEXT, UNIQUE (name, owner));
    CREATE INDEX helpers_by_owner ON helpers (owner);
    CREATE TABLE batches (serial INTEGER PRIMARY KEY, id TEXT, trace_id TEXT, serials BLOB);
    CREATE TABLE erasures (address TEXT PRIMARY KEY) WITHOUT ROWID;
    """,
)
"""`TABLES` is `_FIRST_FORMAT`, and each of these makes the next. A reader copes with the older ones too."""
_FIRST_FORMAT = 2
FORMAT = _FIRST_FORMAT + len(UPGRADES)

SAVE_LAST_BATCH = (
    "INSERT INTO marks VALUES (?, ?, ?) "
    "ON CONFLICT (origin) DO UPDATE SET number = max(number, excluded.number), at = excluded.at"
)

BUCKET_CHARS = 18
"""Ids that share this many characters are 256 in a row from one sender."""
PAGE_BITS = 8
PAGE = 1 << PAGE_BITS
"""Serials in one page of the record of unfinished messages."""

EndState = Literal["handled", "forwarded", "dead", "cancelled"]


class Completion(Struct, array_like=True, gc=False):
    """How some messages to one recipient ended. They ran one after another, from `started_at`."""

    recipient: str
    state: EndState
    serials: list[int]
    started_at: float
    durations_s: list[float]
    """Empty for messages that ended without a handler's success."""
    replies: dict[int, bytes]
    """By place in `serials`. A reply of None is left out."""
    failure: Failure | None = None


class RetryState(Struct, gc=False, omit_defaults=True):
    """What has befallen a message that is not finished."""

    attempt: int = 1
    interruptions: int = 0
    started: bool = False
    """Set before a message that may run only once is delivered."""
    alone: bool = False
    last_error: str | None = None
    retry_at: float = 0.0
    cancelled: bool = False
    also_notify: tuple[tuple[str, str], ...] = ()
    """Who asked for its result by repeating its idempotency key."""
    parked: str | None = None
    """The signal that it waits for, out of its lane."""
    was_parked: bool = False
    """Its id is signalled when it ends, so that whoever waits for it can park too."""
    queued_in: str = ""
    """The epoch of the servers whose work queue has it."""
    queued_at: int = 0
    """Its sequence number in that queue."""
    requeues: int = 0
    may_have_run: bool = False
    """It left the queue without an outcome, and was queued again."""
    conclusions: int = 0
    """How often it has come back from its actor since it was cancelled."""


VersionHistory = dict[str, list[tuple[float, int]]]
"""For each kind of message, the schema versions that a child has run, each with when it began to."""


pack = checksums.pack
unpack_unopened = checksums.reader(list[Mail])
unpack_endings = checksums.reader(list[Completion])
unpack_envelope = checksums.reader(Envelope)
unpack_failure = checksums.reader(Failure)
unpack_outcome = checksums.reader(Outcome)
unpack_progress = checksums.reader(RetryState)
unpack_versions = checksums.reader(VersionHistory)
unpack_last_batches = checksums.reader(dict[str, int])
unpack_rows = checksums.reader(list[int])
unpack_details = checksums.reader(dict[str, Any])


def unpack_mail(stored: bytes) -> list[Envelope]:
    return opened(unpack_unopened(stored))


DAMAGE = (sqlite3.DatabaseError, msgspec.DecodeError, UnicodeDecodeError)
"""What reading a damaged journal raises."""


class Unusable(JournalError):
    """For a reason that may pass."""


def is_damage(error: sqlite3.Error) -> bool:
    """As against a disk that is full, or that refuses for a reason which may pass."""
    return not isinstance(error, sqlite3.OperationalError) or str(error).startswith("Could not decode")


def damaged(path: Path, cause: object) -> JournalError:
    if getattr(cause, "sqlite_errorname", "").startswith(
        ("SQLITE_FULL", "SQLITE_IOERR", "SQLITE_CANTOPEN", "SQLITE_BUSY")
    ):
        return Unusable(f"The journal {path} cannot be used ({cause}). Check its disk's room and rights.")
    return JournalError(
        f"The journal {path} is damaged ({cause}), and was left as it is. "
        "Restore it from a backup, or move all of journal.* aside to start with an empty one."
    )


def opaque(stored: Any, *, has_checksum: bool = True) -> bytes:
    """A state or a step's result, which only an actor can decode, or else `DAMAGED`."""
    try:
        return bytes(checksums.verify(stored)) if has_checksum else bytes(stored)
    except checksums.Damage:
        return DAMAGED


def open_to_read(path: Path, *, any_thread: bool = False) -> sqlite3.Connection:
    if not path.is_file():
        raise JournalError(f"There is no journal in {path.parent}. Check the state directory.")
    db = None
    try:
        db = sqlite3.connect(
            f"{path.absolute().as_uri()}?mode=ro",
            uri=True,
            isolation_level=None,
            check_same_thread=not any_thread,
        )
        _check_format(db, path)
    except (sqlite3.DatabaseError, JournalError) as error:
        if db:
            db.close()
        raise error if isinstance(error, JournalError) else damaged(path, error) from None
    return db


def open_to_write(path: Path, former_keys: Sequence[tuple[str, str]] = ()) -> sqlite3.Connection:
    """Open a journal that `open_to_read` has passed, or that `create` has made. No commit syncs."""
    db = sqlite3.connect(path, isolation_level=None, timeout=1, check_same_thread=False)
    try:
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")
        db.execute("PRAGMA fullfsync = ON")
        db.execute("PRAGMA secure_delete = OFF")  # some builds would write zeros over all that is pruned
        _upgrade(db, former_keys)
    except sqlite3.DatabaseError:
        db.close()
        raise
    return db


def touch(db: sqlite3.Connection) -> None:
    """The first write after a checkpoint begins the log again, and SQLite syncs for that."""
    with contextlib.suppress(sqlite3.OperationalError):  # the disk is full
        db.execute("UPDATE totals SET touches = touches + 1")


def format_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _upgrade(db: sqlite3.Connection, former_keys: Sequence[tuple[str, str]]) -> None:
    """In one transaction, so a kill leaves the old format or the new."""
    if steps := UPGRADES[format_of(db) - _FIRST_FORMAT :]:
        db.create_function("with_checksum", 1, checksums.add)
        db.executescript(f"BEGIN IMMEDIATE; {''.join(steps)} PRAGMA user_version = {FORMAT};")
        db.executemany("INSERT INTO former_keys VALUES (?, ?)", former_keys)
        db.execute("COMMIT")
        with contextlib.suppress(sqlite3.OperationalError):  # with no room for a copy, it never shrinks
            db.executescript("PRAGMA auto_vacuum = INCREMENTAL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")


def create(path: Path) -> None:
    """Make an empty journal. It appears whole or not at all, so a kill never leaves a damaged one."""
    draft = path.with_suffix(".new")
    for stale in (draft, Path(f"{path}-wal"), Path(f"{path}-shm")):
        stale.unlink(missing_ok=True)
    os.close(os.open(draft, os.O_CREAT | os.O_WRONLY, 0o600))
    db = sqlite3.connect(draft, isolation_level=None)
    try:
        stamp = f"PRAGMA application_id = {APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
        db.create_function("with_checksum", 1, checksums.add)
        db.executescript("PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = OFF")
        db.executescript(f"BEGIN; {stamp} {TABLES} {''.join(UPGRADES)} COMMIT;")
    finally:
        db.close()
    draft.rename(path)


def _check_format(db: sqlite3.Connection, path: Path) -> None:
    found = format_of(db)
    if found > FORMAT:
        raise JournalError(
            f"The journal {path} has format {found}, which is newer than this bulkheads reads ({FORMAT}). "
            "It was left as it is. Upgrade bulkheads."
        )
    if found < _FIRST_FORMAT or db.execute("PRAGMA application_id").fetchone() != (APPLICATION_ID,):
        raise damaged(path, "it is not a bulkheads journal")
