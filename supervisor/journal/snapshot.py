"""What a supervisor process takes from the journal when it starts."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ...protocols.addresses import node_of
from ...protocols.envelope import UNLOADED, Envelope, LeftOnDisk
from . import checksums
from .blobs import BlobStore
from .index import JournalIndex
from .lookup import MessageLookup
from .schema import (
    RetryState,
    VersionHistory,
    format_of,
    opaque,
    unpack_envelope,
    unpack_progress,
    unpack_versions,
)
from .spill import BYTES_IN_MEMORY, SpilledRun, can_leave_payload, shelve_backlog

_LATER_BYTES = 256 * 2**20


@dataclass
class JournalSnapshot:
    mail: list[Envelope | SpilledRun]
    progress: dict[int, RetryState]
    steps: dict[str, dict[str, bytes | None]]
    children: list[tuple[str, str, bytes, str]]
    """Each added child's name, parent and encoded spec, and the message that it ends with."""
    standings: dict[str, str]
    paused: set[str]
    watches: list[tuple[str, str, str]]
    timers: list[tuple[float, Envelope]]
    versions: dict[str, VersionHistory]
    rates: list[tuple[str, str, int, float]]
    erasures: list[str]
    """The keys that were being erased. "" stands for those of which only freed bytes are left."""
    dead_letters: int
    last_event: int


def load(db: sqlite3.Connection, blobs: BlobStore) -> JournalSnapshot:
    index, is_new = JournalIndex(db), format_of(db) >= 3
    steps: dict[str, dict[str, bytes | None]] = {}
    for message_id, name, value in db.execute("SELECT * FROM steps WHERE id NOT IN (SELECT id FROM dead)"):
        steps.setdefault(message_id, {})[name] = None if value is None else opaque(value, has_checksum=is_new)
    progress = {serial: unpack_progress(body) for serial, body in db.execute("SELECT * FROM progress")}
    unfinished = _unloading(MessageLookup(db, index, blobs).unfinished(), progress)
    mail = shelve_backlog(unfinished, progress.keys() | steps.keys())
    if missing := len(index.unfinished) - sum(
        len(m.serials) if isinstance(m, SpilledRun) else 1 for m in mail
    ):
        raise ValueError(f"{missing:,} unfinished messages cannot be found")
    return JournalSnapshot(
        mail=mail,
        progress=progress,
        steps=steps,
        children=[
            (name, parent, bytes(checksums.verify_any(spec)), owner)
            for name, parent, spec, owner in db.execute(
                "SELECT name, parent, spec, owner FROM children ORDER BY position"
            )
        ],
        standings=dict(db.execute("SELECT * FROM standings")),
        paused={name for (name,) in db.execute("SELECT * FROM paused")},
        watches=db.execute("SELECT * FROM watches").fetchall(),
        timers=[
            (at, unpack_envelope(body)) for at, body in db.execute("SELECT next_at, envelope FROM timers")
        ],
        versions={name: unpack_versions(body) for name, body in db.execute("SELECT * FROM versions")},
        rates=db.execute("SELECT * FROM rates ORDER BY until").fetchall() if is_new else [],
        erasures=[address for (address,) in db.execute("SELECT * FROM erasures")] if is_new else [],
        dead_letters=db.execute("SELECT count(*) FROM dead").fetchone()[0],
        last_event=db.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0],
    )


def _unloading(mail: Iterable[Envelope], progress: dict[int, RetryState]) -> Iterator[Envelope]:
    """Parked, delayed and large mail can be more than memory holds. Past a bound, it leaves its payloads."""
    size = large_size = 0
    for envelope in mail:
        is_parked = envelope.serial in progress and progress[envelope.serial].parked is not None
        headers = envelope.headers
        if (is_parked or (headers and headers.due_at and not headers.published)) and node_of(
            envelope.recipient
        ) is None:
            size += len(envelope.payload)
            if size > _LATER_BYTES and envelope.payload:
                envelope.payload = UNLOADED
        if (
            can_leave_payload(envelope)
            and (large_size := large_size + len(envelope.payload)) > BYTES_IN_MEMORY
        ):
            envelope.payload = LeftOnDisk(len(envelope.payload))
        yield envelope
