"""Removing what is stored of a key. It runs in the thread that syncs, while nothing else writes the journal.

Files go first, since only the rows tell which they are. Then the rows go in one transaction, and last the
database is written anew, since SQLite leaves deleted bytes in free pages, inside pages and in its log.
A row of `erasures` records how far that has got.
"""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from .. import schema
from ..blobs import BlobStore
from ..index import JournalIndex
from ..lookup import MessageLookup
from . import files, rows
from .reach import Owner, reach_of

__all__ = ["REWRITE_OWED", "Erased", "Owner", "empty_log", "erase"]

REWRITE_OWED = ""
"""As an address in `erasures`: rows have been deleted, and their bytes may remain."""


@dataclass
class Erased:
    found: set[str] = field(default_factory=set)
    """The addresses of which anything was stored."""
    unfinished: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each address: the messages to wait for, with their traces. With none, its rows are deleted."""
    notices: dict[str, frozenset[str]] = field(default_factory=dict)
    actors: set[str] = field(default_factory=set)
    """The others that had any of the mail."""
    dead_letters: int = 0
    is_rewritten: bool = False
    error: str = ""


def erase(db: sqlite3.Connection, path: Path, owners: Iterable[Owner]) -> Erased:
    erased, blobs = Erased(), BlobStore(path)
    try:
        for owner in owners:
            index = JournalIndex(db)
            reach = reach_of(db, MessageLookup(db, index, blobs), index.unfinished, owner)
            if reach.unfinished:
                erased.unfinished[owner.address], erased.notices[owner.address] = (
                    reach.unfinished,
                    reach.notices,
                )
                continue
            has_files = files.erase(path.parent, owner, reach)
            with db:
                db.execute("BEGIN IMMEDIATE")
                has_rows = rows.erase(db, owner, reach)
                db.execute("DELETE FROM erasures WHERE address = ?", (owner.address,))
                db.execute("REPLACE INTO erasures VALUES (?)", (REWRITE_OWED,))
            erased.actors.update(reach.elsewhere)
            erased.dead_letters += len(reach.letters)
            erased.unfinished[owner.address] = {}
            erased.found |= {owner.address} if has_files or has_rows else set()
        if db.execute("SELECT 1 FROM erasures WHERE address = ?", (REWRITE_OWED,)).fetchall():
            blobs.delete_all_but(rows.drop_orphans(db).__contains__)
            files.blank_spools(path.parent, dict(db.execute("SELECT origin, number FROM marks")))
            db.execute("VACUUM")
            erased.is_rewritten = True
    except (OSError, sqlite3.Error) as error:
        if isinstance(error, sqlite3.Error) and schema.is_damage(error):
            raise
        erased.error = str(error)
    return erased


def empty_log(db: sqlite3.Connection) -> bool:
    """After `erase`. False while a reader holds the old pages, or the disk refuses."""
    try:
        if db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
            return False
        db.execute("DELETE FROM erasures WHERE address = ?", (REWRITE_OWED,))
    except sqlite3.OperationalError:
        return False
    return True
