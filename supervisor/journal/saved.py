"""What a supervisor process takes from the journal when it starts."""

from __future__ import annotations

import sqlite3
from dataclasses import dataclass

from ...protocols.envelope import Envelope
from .annex import Annex
from .finder import Finder
from .format import Progress, VersionHistory, unpack_envelope, unpack_progress, unpack_versions
from .ledger import Ledger
from .shelving import Shelved, shelve_backlog


@dataclass
class Saved:
    mail: list[Envelope | Shelved]
    progress: dict[int, Progress]
    steps: dict[str, dict[str, bytes | None]]
    children: list[tuple[str, str, bytes, str]]
    """Each added child's name, parent and sealed spec, and the message that it ends with."""
    standings: dict[str, str]
    paused: set[str]
    watches: list[tuple[str, str, str]]
    timers: list[tuple[float, Envelope]]
    versions: dict[str, VersionHistory]
    dead_letters: int
    last_event: int


def load(db: sqlite3.Connection, annex: Annex) -> Saved:
    ledger = Ledger(db)
    steps: dict[str, dict[str, bytes | None]] = {}
    for message_id, name, value in db.execute("SELECT * FROM steps WHERE id NOT IN (SELECT id FROM dead)"):
        steps.setdefault(message_id, {})[name] = value
    progress = {serial: unpack_progress(body) for serial, body in db.execute("SELECT * FROM progress")}
    mail = shelve_backlog(Finder(db, ledger, annex).unfinished(), progress.keys() | steps.keys())
    if missing := len(ledger.unfinished) - sum(len(m.serials) if isinstance(m, Shelved) else 1 for m in mail):
        raise ValueError(f"{missing:,} unfinished messages cannot be found")
    return Saved(
        mail=mail,
        progress=progress,
        steps=steps,
        children=db.execute("SELECT name, parent, spec, owner FROM children ORDER BY position").fetchall(),
        standings=dict(db.execute("SELECT * FROM standings")),
        paused={name for (name,) in db.execute("SELECT * FROM paused")},
        watches=db.execute("SELECT * FROM watches").fetchall(),
        timers=[
            (at, unpack_envelope(body)) for at, body in db.execute("SELECT next_at, envelope FROM timers")
        ],
        versions={name: unpack_versions(body) for name, body in db.execute("SELECT * FROM versions")},
        dead_letters=db.execute("SELECT count(*) FROM dead").fetchone()[0],
        last_event=db.execute("SELECT coalesce(max(id), 0) FROM events").fetchone()[0],
    )
