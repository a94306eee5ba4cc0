"""All that waits for the disk, in a thread of its own, so that a slow disk holds up only what must wait.

A commit only writes to SQLite's log. One sync of that log then covers every commit before it. A checkpoint
copies the log into the database, and uses the writer's own connection, since SQLite before 3.51.3 can
corrupt a database that two connections write and checkpoint at once. So no commit is made during one.
Nor is one made until the files that it names are synced, since the kernel may write the log out at any time.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import threading
from collections.abc import Callable
from pathlib import Path

from ...protocols.errors import JournalError
from ...runtime.system.files import sync_fd, sync_path
from ...runtime.system.sockets import Wakeup
from . import schema

MARK_NAME = "journal.mark"
"""Holds the position of the last commit that was synced. A node that stops in order removes it."""


def check_nothing_is_missing(path: Path, position: int | None) -> None:
    """SQLite takes a log that is cut short for one that ends there. `position` is None with no journal."""
    mark = path.with_name(MARK_NAME)
    try:
        reached = int.from_bytes(mark.read_bytes())
    except FileNotFoundError:
        return
    if position is None:
        raise JournalError(
            f"The journal {path} is missing, and the node that used it did not stop in order. "
            f"Restore it from a backup, or delete {mark} to start with an empty one."
        )
    if position < reached:
        raise JournalError(
            f"The journal {path} lacks changes that were confirmed, so {path.name}-wal is cut short, damaged "
            f"or missing. Restore it, or delete {mark} to go on with what is left."
        )


class Syncer:
    """`wakeup` turns readable whenever `synced` has moved, or it is no longer busy."""

    def __init__(self, db: sqlite3.Connection, path: Path, *, fsync: bool) -> None:
        self.fsync = fsync
        self.synced = 0
        self.is_busy = False
        """No commit may be made."""
        self.failure: Exception | None = None
        self.wakeup = Wakeup()
        self._db = db
        self._mark = path.with_name(MARK_NAME)
        self._log_fd = os.open(f"{path}-wal", os.O_RDWR)
        self._mark_fd = -1
        self._wanted = 0
        self._folders = [str(path.parent), str(path.parent.parent)]
        self._files: list[str] = []
        self._work: Callable[[], None] = self._checkpoint
        self._changed = threading.Condition()
        self.keep_mark()
        threading.Thread(target=self._run, name="bulkheads-sync", daemon=True).start()

    @property
    def log_bytes(self) -> int:
        return os.fstat(self._log_fd).st_size

    def keep_mark(self) -> None:
        """Make the mark's file, or make it again."""
        with contextlib.suppress(OSError):  # the disk is full
            fd = os.open(self._mark, os.O_WRONLY | os.O_CREAT, 0o600)
            if self._mark_fd < 0:
                self._mark_fd = fd
            else:
                os.dup2(fd, self._mark_fd, inheritable=False)
                os.close(fd)

    def sync(self, position: int) -> None:
        """Have `synced` reach this commit."""
        with self._changed:
            self._wanted = position
            self._changed.notify_all()

    def sync_files(self, files: list[str]) -> None:
        with self._changed:
            self._files, self.is_busy = files, True
            self._changed.notify_all()

    def checkpoint(self) -> None:
        self.run(self._checkpoint)

    def run(self, work: Callable[[], None]) -> None:
        """Once all is synced. It has the writer's connection to itself."""
        with self._changed:
            self._work, self.is_busy = work, True
            self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self.failure or not self._has_work())

    def close(self) -> None:
        """Once the journal is closed, and so has no log."""
        self._mark.unlink(missing_ok=True)

    def _has_work(self) -> bool:
        return self.is_busy or self._wanted > self.synced

    def _run(self) -> None:
        while self.failure is None:
            with self._changed:
                self._changed.wait_for(self._has_work)
                position = self._wanted
            try:
                if position > self.synced:
                    self._sync(position)
                elif self._files:
                    _sync_all(self._files)
                    self.is_busy = False
                else:
                    self._work()
                    self.is_busy = False
            except (OSError, sqlite3.Error) as error:
                self.failure = error  # after a failed sync, nothing tells what the disk holds
            with self._changed:
                self._changed.notify_all()
            self.wakeup.set()

    def _sync(self, position: int) -> None:
        _sync_all(self._folders)
        sync_fd(self._log_fd)
        with contextlib.suppress(OSError):  # a mark that lags only detects less
            os.pwrite(self._mark_fd, position.to_bytes(8), 0)
        self.synced = position

    def _checkpoint(self) -> None:
        try:
            self._db.execute("PRAGMA wal_checkpoint(PASSIVE)").fetchall()
            schema.touch(self._db)
        except sqlite3.DatabaseError as error:
            if schema.is_damage(error):
                raise


def _sync_all(paths: list[str]) -> None:
    """It empties the list."""
    while paths:
        with contextlib.suppress(FileNotFoundError, PermissionError):  # removed, or a folder above ours
            sync_path(paths.pop())
