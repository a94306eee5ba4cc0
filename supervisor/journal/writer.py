"""The journal's one writer. Changes gather in memory, and `commit` stores all of them or none.

When the disk refuses them they are kept and tried again, so the state in memory is never ahead of what
the next commit will hold. Only mail that `accept` is offered can be turned away. A commit outlives any
process at once, and a power cut once `synced` has reached its `position`.
"""

from __future__ import annotations

import contextlib
import sqlite3
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from ...protocols.envelope import DAMAGED, Envelope, Failure, Outcome
from ...protocols.frames import RecordActivity, RecordEntries
from ...protocols.records import Event
from ...protocols.runs import Mail, Run, count_of, opened, size_of
from ...protocols.specs import Settings
from . import checksums, former_keys, schema, transcripts
from .blobs import BlobStore
from .index import JournalIndex
from .lookup import MessageLookup
from .retention import Retention, page_bytes
from .schema import SAVE_LAST_BATCH, Completion, RetryState, pack
from .seen_ids import SeenIds
from .snapshot import JournalSnapshot, load
from .states import StateWriter, read_state
from .syncing import Syncer, check_nothing_is_missing
from .volume import Volume

T = TypeVar("T")

_ROW_ITEMS = 2048
_ACTIVITY_BYTES = 64
_ROW_BYTES = 8 * 2**20
_CHECKPOINT_ROWS = 512
_CHECKPOINT_MESSAGES = 8192
_CHECKPOINT_S = 1.0
_IDLE_PRUNE_S = 10.0
_LOG_BYTES = 8 * 2**20
_KEEP_OUTCOME = (
    "REPLACE INTO outcomes (rowid, id, at, body, recipient, sender) "
    "SELECT coalesce(max(rowid), 0) + ?, ?, ?, ?, ?, ? FROM outcomes"
)
"""Rowids go up by the size of each row, so retention can tell from them how much there is."""


class Journal:
    def __init__(self, db: sqlite3.Connection, path: Path, settings: Settings) -> None:
        self.path = path
        self._db = db
        self._reader = schema.open_to_read(path, any_thread=True)
        """The writer's connection is not to be had during a checkpoint."""
        self._blobs = blobs = BlobStore(path)
        blobs.survey(db)
        self._settings = settings
        self._volume = Volume(path.parent)
        self._retention = Retention(settings, blobs, self._volume)
        self.index = JournalIndex(db)
        self.seen_ids = SeenIds(self._reader)
        self.former_keys = former_keys.FormerKeys(self._reader)
        self._fetcher = self.lookup()
        self._other_commits: int = db.execute("SELECT other_commits FROM totals").fetchone()[0]
        self._syncer: Syncer | None = None
        self._log_limit = self._checkpoint_at = min(_LOG_BYTES, self._volume.reserve_bytes // 4)
        self._pruned_at = 0
        self.error: str | None = None
        """Why the last commit failed, until one succeeds."""
        self.is_put_off = False
        """A commit waits for its files to be synced. Mail that was accepted may be in it."""
        self.last_batches: dict[str, int] = {}
        """The last batch taken from each handle, to be stored with whatever is stored next."""
        self._needs_last_batches = False
        self._mail: list[Mail] = []
        self._mail_count = 0
        self._endings: list[Completion] = []
        self._changes: list[tuple[str, Any]] = []
        self._outcomes: dict[str, tuple[float, Outcome | None, str, str]] = {}
        self._states: dict[str, bytes | None] = {}
        self._state_writer = StateWriter()
        self._unchecked_bytes = 0
        self._tidied_at = 0.0
        self._idle_s = min(_IDLE_PRUNE_S, max(_CHECKPOINT_S, settings.retention_s))
        self._behind = True

    @classmethod
    def open(
        cls, path: Path, settings: Settings, *, must_exist: bool = False
    ) -> tuple[Journal, JournalSnapshot]:
        try:
            if not path.exists():
                check_nothing_is_missing(path, None)
                if not must_exist:
                    schema.create(path)
            # Everything is read before a writer opens the file, since even closing one can change it.
            with contextlib.closing(schema.open_to_read(path)) as reader:
                blobs, index, keys = BlobStore(path), JournalIndex(reader), []
                saved = load(reader, blobs)
                if schema.format_of(reader) < 3:
                    keys = former_keys.gather(reader, MessageLookup(reader, index, blobs), saved.mail)
                else:
                    (others,) = reader.execute("SELECT other_commits FROM totals").fetchone()
                    check_nothing_is_missing(path, index.next_serial + index.next_ending + others)
            return cls(schema.open_to_write(path, keys), path, settings), saved
        except (*schema.DAMAGE, TypeError, ValueError) as error:
            raise schema.damaged(path, error) from None

    def close(self) -> None:
        self.wait()
        self._reader.close()
        self._db.close()
        if self._syncer:
            self._syncer.close()

    def copy_to(self, path: Path) -> None:
        """From the files that are open, which may no longer have names."""
        self.wait()
        with contextlib.closing(sqlite3.connect(path)) as copy:
            self._db.backup(copy)

    # Syncing

    def sync_in_background(self, make: Callable[..., Syncer] = Syncer) -> Syncer:
        """Until this is called, nothing is synced but by checkpoints, which commits then wait for."""
        self._db.execute("PRAGMA wal_autocheckpoint = 0")
        self._db.execute(f"PRAGMA journal_size_limit = {self._log_limit}")
        schema.touch(self._db)
        self._syncer = make(self._db, self.path, fsync=bool(self._settings.fsync))
        self._ask_for_sync()
        return self._syncer

    @property
    def position(self) -> int:
        """It rises with each commit."""
        return self.index.next_serial + self.index.next_ending + self._other_commits

    @property
    def synced(self) -> int:
        if self._syncer is None:
            return self.position
        if self._syncer.failure:
            raise self._syncer.failure
        return self._syncer.synced if self._syncer.fsync else self.position

    @property
    def is_busy(self) -> bool:
        """A commit would have to wait."""
        return self._syncer is not None and self._syncer.is_busy

    def wait(self) -> None:
        """Until all that is committed is synced, and it is not busy."""
        if self._syncer:
            self._syncer.wait()

    def _ask_for_sync(self) -> None:
        if self._syncer and self._syncer.fsync:
            self._syncer.sync(self.position)

    def run_alone(self, work: Callable[[sqlite3.Connection], T], now: float) -> Future[T] | None:
        """Lend the connection to the thread that syncs, with no commit meanwhile. None if it cannot be now.

        `work` may change any row but those of unfinished mail. Call `reread` once it has ended.
        """
        if self.is_busy or not self.commit(now, waits=False):
            return None
        self._prune(now)  # no row after the checkpoint may lose a message
        if self.error:
            return None
        done: Future[T] = Future()

        def run() -> None:
            try:
                done.set_result(work(self._db))
            except Exception as error:
                done.set_exception(error)

        self._syncer.run(run) if self._syncer else run()
        return done

    def reread(self) -> None:
        self._state_writer.forget()
        self._retention.forget()
        self._blobs.survey(self._db)

    @property
    def trouble(self) -> str | None:
        """Why mail is refused, while it is."""
        return self.error or self._volume.shortage

    # Committing

    @property
    def dirty(self) -> bool:
        return bool(
            self._endings
            or self._mail
            or self._changes
            or self._outcomes
            or self._needs_last_batches
            or self.seen_ids.unsaved
        )

    def accept(
        self, mail: Sequence[Mail], last_batches: dict[str, int], now: float, *, frees_room: bool = False
    ) -> bool:
        """Commit with mail from outside, or put that off. If it fails, the journal forgets the offer."""
        if mail and not (frees_room or self._volume.admits(size_of(mail))):
            return False
        kept_mail, kept_count, kept_batches = len(self._mail), self._mail_count, self.last_batches
        self.append(mail)
        self.last_batches = kept_batches | last_batches
        if self.commit(now, waits=False) or (self.is_put_off and not self.error):
            return True
        self._blobs.discard(envelope.serial for envelope in mail)
        del self._mail[kept_mail:]
        self._mail_count, self.last_batches = kept_count, kept_batches
        return False

    def commit(self, now: float, *, waits: bool = True) -> bool:
        """Unless it `waits`, one that names new files is put off until they are synced."""
        if not self.dirty:
            return True
        if self.is_busy:
            if not waits:
                return False
            self.wait()
        blobs, annexed_bytes = self._blobs, self._blobs.size_bytes
        try:
            mail = _mail_rows(blobs.lighten_mail(self._mail)) if self._mail else []
            endings = (
                _rows([blobs.lighten_ending(ending) for ending in self._endings]) if self._endings else []
            )
        except OSError as error:
            self.error = error.strerror or str(error)
            return False
        self._unchecked_bytes += blobs.size_bytes - annexed_bytes
        if (files := blobs.take_unsynced()) and self._syncer and self._syncer.fsync:
            self._syncer.sync_files(files)
            self.error, self.is_put_off = None, True
            if not waits:
                return False
            self.wait()
        last_batches = pack(self.last_batches) if mail else b""
        writes: list[tuple[str, Any]] = [
            (
                "INSERT INTO mail VALUES (?, ?, ?, ?, ?)",
                (part[0].serial, count_of(part), now, last_batches, body),
            )
            for part, body in mail
        ]
        for row, (_, body) in enumerate(endings, self.index.next_ending):
            writes.append(("INSERT INTO endings VALUES (?, ?)", (row, body)))
        for key, (at, outcome, *whose) in self._outcomes.items():
            kept = pack(outcome) if outcome else None
            writes.append((_KEEP_OUTCOME, (len(kept or b"") + 1, key, at, kept, *whose)))
        if self.last_batches and not mail:
            writes += [(SAVE_LAST_BATCH, (*mark, now)) for mark in self.last_batches.items()]
        if self.seen_ids.unsaved:
            writes += self.seen_ids.writes(now)
        writes += self._changes
        if is_other := not (mail or endings):
            writes.append(("UPDATE totals SET other_commits = other_commits + 1", ()))
        try:
            if len(writes) == 1:
                self._db.execute(*writes[0])  # a statement is a transaction already
            else:
                self._transact(lambda: [self._db.execute(*write) for write in writes])
        except sqlite3.DatabaseError as error:
            self._note_failure(error)
            return False
        self._other_commits += is_other
        self.is_put_off = False
        blobs.note_commit()
        for part, body in mail:
            self.index.note_mail(part, self.last_batches)
            self._unchecked_bytes += len(body)
        for ended, body in endings:
            self.index.note_endings(ended)
            self._unchecked_bytes += len(body)
        self.last_batches, self._needs_last_batches = {}, False
        self._mail, self._endings, self._changes, self._outcomes = [], [], [], {}
        self._mail_count = 0
        self._states.clear()
        self.seen_ids.unsaved.clear()
        self.error = None
        self._ask_for_sync()
        return True

    def _note_failure(self, error: sqlite3.DatabaseError) -> None:
        if schema.is_damage(error):
            raise error
        self.error, self._checkpoint_at = str(error), 0  # a log that begins again needs no more room

    def _transact(self, work: Callable[[], T]) -> T:
        self._db.execute("BEGIN IMMEDIATE")
        try:
            result = work()
            self._db.execute("COMMIT")
        finally:
            if self._db.in_transaction:
                self._db.execute("ROLLBACK")
        return result

    def tidy(self, now: float, *, force: bool = False) -> None:
        """Prune, and have SQLite's log copied to the database, if either is due."""
        if force:
            self.wait()
        elif self.is_busy or (self.is_put_off and not self.error):
            return
        if force or self._is_due(now):
            self._prune(now)
        if (
            force or self.synced >= self._pruned_at
        ):  # else a power cut could bring back mail without its files
            self._blobs.sweep()
        if self._syncer and not force:
            # The log is cut back to its limit when it begins again, which a reader can put off.
            if (size := self._syncer.log_bytes) > self._checkpoint_at:
                self._checkpoint_at = size + self._log_limit // 4
                self._syncer.checkpoint()
            elif size <= self._log_limit:
                self._checkpoint_at = self._log_limit

    def _is_due(self, now: float) -> bool:
        index = self.index
        most_bytes = min(self._volume.reserve_bytes / 4, self._settings.retention_mb * 2**17)
        is_long = (
            index.rows >= _CHECKPOINT_ROWS
            or index.unchecked_messages >= _CHECKPOINT_MESSAGES
            or self._unchecked_bytes >= most_bytes
        )
        pause_s = _CHECKPOINT_S if index.needs_checkpoint or self._behind or self.trouble else self._idle_s
        return (is_long and not self.error) or abs(now - self._tidied_at) >= pause_s

    def _prune(self, now: float) -> None:
        index, self._tidied_at = self.index, now

        def work() -> bool:
            # After a failure, this write shows whether there is room again.
            if index.needs_checkpoint or self.error:
                index.write_checkpoint(self._db, now)
            return self._retention.prune(self._db, index.unfinished, now)

        try:
            self._behind = self._transact(work)
        except sqlite3.DatabaseError as error:
            self._note_failure(error)
            self._retention.forget()
            self._blobs.survey(self._db)  # what it meant to prune is still there
            return
        index.checkpointed()
        self._unchecked_bytes, self._pruned_at = 0, self.position
        if not self.dirty:
            self.error = None
        with contextlib.suppress(sqlite3.OperationalError):
            if self._retention.shrink(self._db):
                self._behind, self._checkpoint_at = True, 0  # only a checkpoint cuts the file
        self._volume.review()

    # Mail

    def append(self, mail: Sequence[Mail]) -> None:
        serial = self.last_serial + 1
        for part in mail:
            part.serial = serial
            serial += part.count if isinstance(part, Run) else 1
        self._mail += mail
        self._mail_count = serial - self.index.next_serial

    def end(self, ending: Completion) -> None:
        self._endings.append(ending)

    @property
    def last_serial(self) -> int:
        return self.index.next_serial - 1 + self._mail_count

    @property
    def endings_to_commit(self) -> int:
        return sum(len(ending.serials) for ending in self._endings)

    def save_last_batches(self) -> None:
        """See that no batch taken so far is taken again, even if it had nothing to store."""
        self._needs_last_batches = bool(self.last_batches)

    def keep_outcome(self, message_id: str, outcome: Outcome | None, of: Envelope, now: float) -> None:
        """Keep an outcome by id, for as long as idempotency keys are kept. None forgets it."""
        self._outcomes[message_id] = now, outcome, of.recipient, of.sender

    def kept_outcome(self, message_id: str, now: float) -> Outcome | None:
        if message_id in self._outcomes:
            return self._outcomes[message_id][1]
        query = "SELECT body FROM outcomes WHERE id = ? AND at >= ?"
        found = self._reader.execute(query, (message_id, now - self._settings.idempotency_s)).fetchone()
        return schema.unpack_outcome(found[0]) if found and found[0] else None

    def newest_former_keys(self, now: float) -> dict[str, tuple[str, float]]:
        return self.former_keys.newest(now, self._settings.idempotency_s)

    def save_progress(self, serial: int, progress: RetryState | None) -> None:
        self._put("progress", {"serial": serial}, (pack(progress),) if progress else None)

    def record_attempt(self, envelope: Envelope, failure: Failure, now: float, *, free: bool = False) -> None:
        row = (envelope.serial, envelope.attempt, now, failure.reason, failure.report, free)
        self._change("INSERT INTO attempts VALUES (?, ?, ?, ?, ?, ?)", *row)
        # Free retries have no limit of their own, so only the latest are kept.
        self._change(
            "DELETE FROM attempts WHERE rowid IN "
            "(SELECT rowid FROM attempts WHERE serial = ? AND free = ? "
            "ORDER BY rowid DESC LIMIT -1 OFFSET 50)",
            envelope.serial,
            free,
        )

    def record_activity(self, envelope: Envelope, record: RecordActivity) -> None:
        """Ids go up by the size of each row, so retention can tell from them how much there is."""
        about = (envelope.recipient, envelope.id, envelope.trace_id, record.kind, record.name)
        size = sum(map(len, about)) + len(record.details) + _ACTIVITY_BYTES
        self._change(
            "INSERT INTO activities SELECT coalesce(max(id), 0) + ?, ?, ?, ?, ?, ?, ?, ?, ? FROM activities",
            *(size, record.at, *about, record.duration_s, record.details),
        )

    def record_entries(self, envelope: Envelope, record: RecordEntries, now: float) -> None:
        if self._settings.transcripts and envelope.serial:
            self._changes += transcripts.writes(envelope, record, now)

    def end_conversation(self, actor: str) -> None:
        self._change("UPDATE transcripts SET is_kept = 0 WHERE actor = ? AND is_kept", actor)

    def record_answer(
        self, approval_id: str, envelope: Envelope, asked: bytes, answer: bytes, now: float
    ) -> None:
        row = (approval_id, envelope.id, envelope.recipient, now, checksums.add(answer), checksums.add(asked))
        self._change("REPLACE INTO answers VALUES (NULL, ?, ?, ?, ?, ?, ?)", *row)

    def save_spending(self, name: str, key: str, count: int, until: float) -> None:
        self._change("INSERT INTO rates VALUES (?, ?, ?, ?)", name, key, count, until)

    def save_step(self, message_id: str, name: str, value: bytes | None) -> None:
        self._put(
            "steps", {"id": message_id, "name": name}, (None if value is None else checksums.add(value),)
        )

    def drop_steps(self, message_id: str, name: str | None = None) -> None:
        self._put("steps", {"id": message_id} | ({} if name is None else {"name": name}), None)

    def add_dead_letter(self, envelope: Envelope, failure: Failure, attempts: int, now: float) -> None:
        about = (envelope.id, envelope.recipient, envelope.kind, failure.reason, envelope.trace_id)
        row = (*about, now, attempts, pack(failure), pack(envelope))
        self.remove_dead_letter(envelope.id)  # REPLACE would not fire the trigger that counts their size
        self._change("INSERT INTO dead VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?)", *row)

    def remove_dead_letter(self, message_id: str) -> None:
        self._put("dead", {"id": message_id}, None)

    # Children

    def save_state(self, name: str, state: bytes | None, previous: bytes | None = None) -> None:
        self._states[name] = state  # a key's mailbox may be dropped and made again before this is stored
        self._changes.append(self._state_writer.write(name, state, previous))
        if state is None:
            self.end_conversation(name)

    def save_versions(self, name: str, history: schema.VersionHistory) -> None:
        self._put("versions", {"name": name}, (pack(history),))

    def save_child(self, name: str, parent: str, spec: bytes, owner: str) -> None:
        self._change(
            "REPLACE INTO children VALUES (NULL, ?, ?, ?, ?)", name, parent, checksums.add(spec), owner
        )

    def save_helper(self, name: str, owner: str, *, is_inherited: bool) -> None:
        """It works for the actor `owner` or, if that is a helper too, for whoever that works for."""
        owners = (
            "SELECT NULL, ?, owner FROM helpers WHERE name = ?" if is_inherited else "VALUES (NULL, ?, ?)"
        )
        self._change(f"INSERT OR IGNORE INTO helpers {owners}", name, owner)

    def record_batch(self, mail: list[Envelope]) -> None:
        """What a batch sent has only its first message for a parent. An erasure must know of the others."""
        if (first := mail[0]).serial:
            serials = pack([envelope.serial for envelope in mail])
            self._put("batches", {"serial": first.serial}, (first.id, first.trace_id, serials))

    def save_erasure(self, address: str) -> None:
        self._put("erasures", {"address": address}, ())

    def drop_added(self, name: str) -> None:
        self._put("children", {"name": name}, None)

    def forget_child(self, name: str) -> None:
        """Forget all but its state, which is the user's."""
        for table in ("children", "paused", "watches", "versions"):
            self._put(table, {"name": name}, None)
        self._put("watches", {"watcher": name}, None)
        self.index.forget_counts(name)

    def save_standing(self, name: str, standing: str | None) -> None:
        self._put("standings", {"name": name}, None if standing is None else (standing,))

    def save_paused(self, name: str, paused: bool) -> None:
        self._put("paused", {"name": name}, () if paused else None)

    def save_watch(self, name: str, watcher: str, kind: str) -> None:
        self._put("watches", {"name": name, "watcher": watcher}, (kind,) if kind else None)

    def save_timer(self, timer_id: str, request: Envelope | None, next_at: float = 0.0) -> None:
        self._put("timers", {"id": timer_id}, (next_at, pack(request)) if request else None)

    def record_event(self, event: Event) -> None:
        row = (event.id, event.at, event.kind, event.name, event.text, event.message_id, pack(event.details))
        self._change("INSERT INTO events VALUES (?, ?, ?, ?, ?, ?, ?)", *row)

    def _put(self, table: str, key: dict[str, Any], rest: tuple[Any, ...] | None) -> None:
        """Write the row with this key, or delete it if `rest` is None."""
        if rest is None:
            self._change(f"DELETE FROM {table} WHERE {' AND '.join(f'{k} = ?' for k in key)}", *key.values())
        else:
            row = (*key.values(), *rest)
            self._change(f"REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})", *row)

    def _change(self, statement: str, *values: Any) -> None:
        self._changes.append((statement, values))

    # Reading what is committed

    def lookup(self) -> MessageLookup:
        return MessageLookup(self._reader, self.index, self._blobs)

    def fetch(self, serials: Sequence[int]) -> list[Envelope]:
        """The unfinished messages with these rising serials, whether or not they are committed yet."""
        newer = bisect_left(serials, first := self.index.next_serial)
        uncommitted = opened(self._mail) if newer < len(serials) else []
        return self._fetcher.fetch(serials[:newer]) + [uncommitted[n - first] for n in serials[newer:]]

    def last_batch(self, origin: str) -> int:
        found = self._reader.execute("SELECT number FROM marks WHERE origin = ?", (origin,)).fetchone()
        return max(
            self.last_batches.get(origin, 0), self.index.last_batches.get(origin, 0), found[0] if found else 0
        )

    def forget_sender(self, origin: str) -> None:
        self.last_batches.pop(origin, None)

    def state(self, name: str) -> bytes | None:
        if name in self._states:
            return self._states[name]
        try:
            return read_state(self._reader, name, journal_format=schema.FORMAT)
        except sqlite3.DatabaseError as error:
            if not schema.is_damage(error):
                raise
            return DAMAGED

    def last_key_with_state(self, child: str) -> str | None:
        query = "SELECT name FROM states WHERE name >= ? AND name < ? ORDER BY rowid DESC LIMIT 1"
        found = self._reader.execute(query, (f"{child}/", f"{child}0")).fetchone()  # "0" follows the slash
        return found[0] if found else None

    def helpers_of(self, owner: str) -> set[str]:
        """Those that have worked for nobody else."""
        query = (
            "SELECT name FROM helpers AS own WHERE owner = ?1 "
            "AND NOT EXISTS (SELECT 1 FROM helpers WHERE name = own.name AND owner != ?1)"
        )
        return {name for (name,) in self._reader.execute(query, (owner,))}

    def steps(self, message_id: str) -> dict[str, bytes | None]:
        query = "SELECT name, value FROM steps WHERE id = ? ORDER BY rowid"
        rows = self._reader.execute(query, (message_id,))
        return {name: None if value is None else schema.opaque(value) for name, value in rows}

    def dead_letter(self, message_id: str) -> Envelope | None:
        found = self._reader.execute("SELECT envelope FROM dead WHERE id = ?", (message_id,)).fetchone()
        return schema.unpack_envelope(found[0]) if found else None

    def size_bytes(self) -> int:
        return page_bytes(self._reader)[0] + self._blobs.size_bytes

    def dead_bytes(self) -> int:
        return int(self._reader.execute("SELECT dead_bytes FROM totals").fetchone()[0])


def _mail_rows(mail: list[Mail]) -> list[tuple[list[Mail], bytes]]:
    if len(mail) > 1 and count_of(mail) > max(_ROW_ITEMS, len(mail)):
        return _mail_rows(mail[: len(mail) // 2]) + _mail_rows(mail[len(mail) // 2 :])
    return _rows(mail)


def _rows(items: list[T]) -> list[tuple[list[T], bytes]]:
    """Pack items into rows that are quick to search, and well under SQLite's limit."""
    if len(items) > _ROW_ITEMS:
        return [row for at in range(0, len(items), _ROW_ITEMS) for row in _rows(items[at : at + _ROW_ITEMS])]
    body = pack(items)
    if len(body) <= _ROW_BYTES or len(items) == 1:
        return [(items, body)]
    step = max(1, len(items) * _ROW_BYTES // len(body))
    del body
    return [row for start in range(0, len(items), step) for row in _rows(items[start : start + step])]
