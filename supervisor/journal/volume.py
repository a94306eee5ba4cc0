"""Keep room on the journal's volume. Once that is full, SQLite cannot even delete."""

from __future__ import annotations

import os
from pathlib import Path

_MAX_RESERVE_BYTES = 32 * 2**20


class Volume:
    """History makes way while less than one and a half reserves are free. Under a half, mail is refused.

    What is left then lets the work in hand be finished and pruned.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        found = os.statvfs(folder)
        self._has_size = found.f_blocks > 0
        self.reserve_bytes = min(
            _MAX_RESERVE_BYTES, found.f_blocks * found.f_frsize // 4 or _MAX_RESERVE_BYTES
        )
        self._refused_bytes = 0
        self.shortage: str | None = None
        """Why mail was last refused, until there is room for it."""

    def admits(self, size: int) -> bool:
        if (free := self._free_bytes()) - size >= self.reserve_bytes // 2:
            self._refused_bytes, self.shortage = 0, None
        else:
            self._refused_bytes = size
            self.shortage = f"its volume has only {free / 2**20:.1f} MB free"
        return self.shortage is None

    def review(self) -> None:
        self.admits(self._refused_bytes)

    @property
    def lacking_bytes(self) -> int:
        """How much should be freed. It is negative while there is room to spare."""
        return self.reserve_bytes * 3 // 2 + self._refused_bytes - self._free_bytes()

    def _free_bytes(self) -> int:
        try:
            found = os.statvfs(self._folder)
        except FileNotFoundError:  # the node is about to stop for that
            return 2**62
        return found.f_bavail * found.f_frsize if self._has_size else 2**62
