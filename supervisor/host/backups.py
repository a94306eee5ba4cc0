"""Copy a state directory, whether or not its node runs."""

from __future__ import annotations

import contextlib
import os
import shutil
import sqlite3
import tempfile
from pathlib import Path

from ...protocols.errors import JournalError
from ...runtime.client import spool
from ...runtime.system.files import sync_path
from ..journal import schema
from ..journal.blobs import BlobStore
from ..journal.index import JournalIndex
from ..journal.lookup import MessageLookup

_TRIES = 5


def backup(state_dir: str | os.PathLike[str], destination: str | os.PathLike[str]) -> None:
    """Make `destination` a state directory that a node can start from, as of one moment during this call.

    It appears whole or not at all. Workspaces are copied as their files stand afterwards, and logs are not.
    """
    source, target = Path(state_dir).resolve(), Path(destination).resolve()
    schema.open_to_read(source / schema.FILE_NAME).close()
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise JournalError(f"{target} exists already. Name a new folder, or an empty one.")
    if target.is_relative_to(source / "workspaces"):
        raise JournalError(f"{target} is among what is to be copied. Name a folder outside {source}.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as folder:
            (draft := Path(folder, "state")).mkdir(mode=0o700)
            _copy(source, draft)
            for path in (*draft.rglob("*"), draft):
                if not path.is_symlink():
                    sync_path(path)
            draft.rename(target)
        sync_path(target.parent)
    except OSError as error:
        raise JournalError(
            f"No backup was made in {target}: {error}. Check its disk's room and rights."
        ) from None


def _copy(source: Path, draft: Path) -> None:
    # Spools first: a send that leaves one meanwhile is then in the journal.
    _copy_folder(source / spool.FOLDER, draft / spool.FOLDER)
    journal, large = draft / schema.FILE_NAME, Path(schema.FILE_NAME).with_suffix(".large")
    lost_before = None
    for _ in range(_TRIES):
        # Before and after, since a large payload's file is pruned soon after its message ends.
        _copy_folder(source / large, draft / large)
        _copy_journal(source / schema.FILE_NAME, journal)
        _copy_folder(source / large, draft / large)
        if not (lost := _lost_payloads(journal)) or lost == lost_before:  # else the original lacks them too
            break
        lost_before = lost
    else:
        raise JournalError(
            f"No backup was made, since {source} prunes faster than it can be copied. Try again."
        )
    _copy_folder(source / "workspaces", draft / "workspaces")


def _copy_journal(source: Path, copy: Path) -> None:
    copy.unlink(missing_ok=True)
    copy.touch(0o600)
    try:
        with (
            contextlib.closing(schema.open_to_read(source)) as db,
            contextlib.closing(sqlite3.connect(copy)) as new,
        ):
            db.backup(new)
            new.execute("PRAGMA journal_mode = DELETE")  # so that it is one file
            if (verdict := new.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                raise schema.damaged(source, verdict)
    except sqlite3.DatabaseError as error:
        raise (schema.damaged(source, error) if schema.is_damage(error) else OSError(error)) from None


def _lost_payloads(journal: Path) -> set[int]:
    with contextlib.closing(schema.open_to_read(journal)) as db:
        try:
            return {
                e.serial
                for e in MessageLookup(db, JournalIndex(db), BlobStore(journal)).unfinished()
                if not e.payload
            }
        except schema.DAMAGE as error:
            raise JournalError(f"No backup was made, since the journal is damaged ({error}).") from None


def _copy_folder(source: Path, copy: Path) -> None:
    """Files may go meanwhile. Links are copied as links, and pipes and sockets not at all."""
    for folder, folders, files in os.walk(source):
        (there := copy / Path(folder).relative_to(source)).mkdir(mode=0o700, exist_ok=True)
        for name in (*folders, *files):
            old, new = Path(folder, name), there / name
            with contextlib.suppress(FileNotFoundError):
                if (old.is_symlink() or old.is_file()) and not _is_copied(old, new):
                    shutil.copy2(old, new, follow_symlinks=False)


def _is_copied(old: Path, new: Path) -> bool:
    if not os.path.lexists(new):
        return False
    first, second = old.lstat(), new.lstat()
    return (first.st_size, first.st_mtime_ns) == (second.st_size, second.st_mtime_ns)
