"""Find the spools of handles that are gone."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Container, Iterator
from functools import partial
from pathlib import Path

from ...protocols.envelope import Envelope
from ...runtime.client import spool
from ...runtime.system.files import Lock

_BYTES_AT_ONCE = 8 * 2**20
_STALE_DRAFT_S = 60


class SpoolFolder:
    def __init__(self, state_dir: Path, on_damage: Callable[[str], None]) -> None:
        self._folder = state_dir / spool.FOLDER
        self._on_damage = on_damage
        self._taken: set[str] = set()
        """They are removed once what they held is synced."""
        self.has_more = False

    def abandoned(
        self, live: Container[str], *, but_live: bool
    ) -> Iterator[tuple[str, list[tuple[int, Envelope]], Callable[[bool], None]]]:
        """Oldest first. `live` has the handles that were lately connected."""
        self.has_more, size, locked = False, 0, set[str]()
        for name in self._names():
            origin, path = spool.origin_of(name), self._folder / name
            if origin in locked or name in self._taken or (but_live and origin in live):
                continue
            if size >= _BYTES_AT_ONCE:
                self.has_more = True
                return
            try:
                data = None if origin in live and not path.stat().st_size else _read_unless_locked(path)
            except OSError:
                data = None
            if data is None:
                locked.add(origin)  # its later files must not go first
                continue
            size, sends = size + len(data), list(spool.read(data))
            self._taken.add(name)
            yield origin, list(filter(None, sends)), partial(self._finish, path, None in sends)

    def _names(self) -> list[str]:
        try:
            names = sorted(name for name in os.listdir(self._folder) if name.count(".") == 3)
        except OSError:
            return []
        for draft in (self._folder / name for name in names if name.endswith(spool.DRAFT_SUFFIX)):
            with contextlib.suppress(OSError):
                if time.time() - draft.stat().st_mtime > _STALE_DRAFT_S:
                    draft.unlink()
        return [name for name in names if name.endswith(spool.SUFFIX)]

    def _finish(self, path: Path, is_damaged: bool, is_stored: bool) -> None:
        self._taken.discard(path.name)
        self.has_more &= is_stored
        with contextlib.suppress(OSError):
            if is_stored and is_damaged:
                path = path.rename(path.with_suffix(spool.DAMAGED_SUFFIX))
                self._on_damage(
                    f"Some of the sends in {path} are damaged, and were not delivered. The others were."
                )
            elif is_stored:
                path.unlink()


def _read_unless_locked(path: Path) -> bytes | None:
    if (lock := Lock.take(path)) is None:
        return None
    lock.release()
    return path.read_bytes()
