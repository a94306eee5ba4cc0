"""Locks on files, and syncs that reach the disk."""

from __future__ import annotations

import contextlib
import fcntl
import os

_held: set[Lock] = set()


class Lock:
    """A descriptor with an `flock`. No fork inherits it, so it ends with the process that took it.

    Unlike a pid, it means the same in every PID namespace, and a copy of the file does not have it.
    """

    def __init__(self, fd: int) -> None:
        self.fd = fd
        _held.add(self)

    @classmethod
    def take(
        cls, path: str | os.PathLike[str], flags: int = os.O_RDONLY, *, shared: bool = False
    ) -> Lock | None:
        """None if another holds it."""
        lock = cls(os.open(path, flags, 0o600))
        try:
            fcntl.flock(lock.fd, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except OSError as error:
            lock._close()
            if isinstance(error, BlockingIOError):
                return None
            raise
        return lock

    @property
    def is_held(self) -> bool:
        return self.fd >= 0

    def release(self) -> None:
        if self.is_held:
            with contextlib.suppress(OSError):  # a subprocess has a copy until it execs
                fcntl.flock(self.fd, fcntl.LOCK_UN)
            self._close()

    def _close(self) -> None:
        fd, self.fd = self.fd, -1
        _held.discard(self)
        with contextlib.suppress(OSError):
            os.close(fd)


def _drop_inherited() -> None:
    for lock in list(_held):
        lock._close()


os.register_at_fork(after_in_child=_drop_inherited)


def sync_fd(fd: int) -> None:
    if hasattr(fcntl, "F_FULLFSYNC"):  # macOS's plain sync stops at the drive's cache
        fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
    else:
        os.fdatasync(fd)


def sync_path(path: str | os.PathLike[str]) -> None:
    """A file, or a folder's list of names."""
    fd = os.open(path, os.O_RDONLY)
    try:
        sync_fd(fd)
    finally:
        os.close(fd)


def identity_of(path: str | bytes | os.PathLike[str]) -> tuple[int, int] | None:
    """What tells a file from a copy, and from another that took its name. None if there is none."""
    try:
        found = os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return found.st_dev, found.st_ino
