"""Notice what is removed from under a running node, as by a cleaner of old files, and put it back."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Callable, Iterator
from pathlib import Path

import zmq

from ...protocols.errors import BulkheadsError, JournalError
from ...runtime.system import statedir
from ...runtime.system.files import identity_of, sync_path
from ..journal.syncing import MARK_NAME, Syncer
from ..journal.writer import Journal
from . import state_lock
from .router_socket import RouterSocket


class JournalRestored(Exception):
    """The supervisor process must make way for one that opens the new file."""


class FileChecks:
    def __init__(
        self, journal: Journal, syncer: Syncer, router: RouterSocket, address: statedir.Address, lock_fd: int
    ) -> None:
        self._journal = journal
        self._router = router
        self._address = address
        self._lock_fd = lock_fd
        self._folder = folder = journal.path.parent
        statedir.write_address(folder, address)
        self._journal_files = [Path(f"{journal.path}{suffix}") for suffix in ("", "-wal", "-shm")]
        self._mends: dict[Path, Callable[[], None]] = {
            statedir.socket_of(address.endpoint): self._bind,
            folder / statedir.ADDRESS_FILE: self._write_address,
            folder / statedir.LOCK_FILE: self._lock,
            folder / MARK_NAME: syncer.keep_mark,
        }
        self._identities = {path: identity_of(path) for path in (folder, *self._journal_files, *self._mends)}
        self._was_amiss = False
        self.trouble: str | None = None
        """What could not be put back."""

    def tell_capacity(self, max_handles: int) -> None:
        if max_handles != self._address.max_handles:
            self._address.max_handles = max_handles
            with contextlib.suppress(OSError):
                self._write_address()

    def review(self) -> Iterator[str]:
        """Yields what it has mended. Raises `JournalError` or `JournalRestored` if the process must end."""
        gone = [path for path, identity in self._identities.items() if identity_of(path) != identity]
        # Only at the second look, so as not to put files into a directory that is being removed.
        was_amiss, self._was_amiss, self.trouble = self._was_amiss, bool(gone), None
        for path in gone if was_amiss else ():
            if path == self._folder:
                raise JournalError(f"The state directory {path} is gone: it was removed or moved.")
            if path in self._journal_files:
                self._restore_journal()
            try:
                self._mends[path]()
            except (OSError, zmq.ZMQError, BulkheadsError) as error:
                self.trouble = f"{path} was removed, and cannot be made again ({error})."
            else:
                self._identities[path] = identity_of(path)
                yield f"{path} was removed, and has been made again."

    def _bind(self) -> None:
        state_lock.make_socket_dir(statedir.socket_of(self._address.endpoint).parent)
        self._router.bind()

    def _write_address(self) -> None:
        statedir.write_address(self._folder, self._address)
        self._identities[self._folder / statedir.ADDRESS_FILE] = identity_of(
            self._folder / statedir.ADDRESS_FILE
        )

    def _lock(self) -> None:
        fd = state_lock.take_lock(self._folder, kills=False)
        os.dup2(fd, self._lock_fd, inheritable=False)
        os.close(fd)

    def _restore_journal(self) -> None:
        path = self._journal.path
        is_replaced = identity_of(path) not in (None, self._identities[path])
        copy = path.with_suffix(".rescued")
        try:
            copy.unlink(missing_ok=True)
            copy.touch(0o600)
            self._journal.copy_to(copy)
            if not is_replaced:
                for stale in self._journal_files[1:]:
                    stale.unlink(missing_ok=True)
                copy.rename(path)
                sync_path(self._folder)
        except (OSError, sqlite3.Error) as error:
            raise JournalError(
                f"The journal {path} was removed, and cannot be written again ({error})."
            ) from None
        if is_replaced:
            for stale in self._journal_files[1:]:  # they would be taken for the new file's
                if identity_of(stale) == self._identities[stale]:
                    stale.unlink()
            raise JournalError(
                f"The journal {path} was replaced while its node ran. The one that the node was using is now "
                f"{copy}. Keep one of the two as {path.name}, and start again."
            )
        raise JournalRestored(
            f"The journal {path} was removed, and has been written again from the open file"
        )
