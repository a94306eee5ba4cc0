"""`run --watch`: notice when the TOML file, or the Python under its folder, has changed and settled."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator
from pathlib import Path

_PAUSE_S = 0.2
_PAUSE_PER_SCAN = 10
"""So that a large folder takes a tenth of a core at most."""
_SKIPPED = {"__pycache__", "node_modules", "site-packages"}
_MARKS_OF_AN_ENVIRONMENT = ("pyvenv.cfg", "conda-meta")


class Watcher:
    def __init__(self, file: Path, state_dir: Path) -> None:
        self._file = file.parent.resolve() / file.name
        self._state_dirs = {state_dir.resolve(), state_dir.resolve() / "workspaces"}
        self._loaded = self._seen = self._scan()
        self._look_at = 0.0

    def changed(self) -> str | None:
        """A file that has changed, once two looks in a row agree. Call it as often as you like."""
        if (began := time.monotonic()) < self._look_at:
            return None
        before, self._seen = self._seen, self._scan()
        now = time.monotonic()
        self._look_at = now + max(_PAUSE_S, (now - began) * _PAUSE_PER_SCAN)
        if self._seen != before or self._seen == self._loaded:
            return None
        path, _ = min(self._seen.items() ^ self._loaded.items())
        self._loaded = self._seen
        return os.path.relpath(path, self._file.parent)

    def _scan(self) -> dict[Path, tuple[int, int, int]]:
        found = {}
        for path in (self._file, *self._sources()):
            with contextlib.suppress(OSError):  # an editor may be replacing it
                stat = path.stat()
                found[path] = stat.st_mtime_ns, stat.st_size, stat.st_ino
        return found

    def _sources(self) -> Iterator[Path]:
        for folder, inner, names in os.walk(self._file.parent):
            inner[:] = [name for name in inner if not self._is_skipped(Path(folder, name))]
            yield from (Path(folder, name) for name in names if name.endswith(".py") and name[0] != ".")

    def _is_skipped(self, folder: Path) -> bool:
        return (
            folder.name.startswith(".")
            or folder.name in _SKIPPED
            or folder in self._state_dirs
            or any(os.path.exists(folder / mark) for mark in _MARKS_OF_AN_ENVIRONMENT)
        )
