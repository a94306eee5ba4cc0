"""What is on its way to one handle. ZeroMQ would hold any amount for a handle that has stopped reading.

So every few megabytes go with a ping. While too many are unanswered, frames wait in a file.
"""

from __future__ import annotations

import contextlib
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import IO

PING_EVERY_BYTES = 2 * 2**20
MAX_PINGS = 8
MAX_WAITING_BYTES = 2**30
_MAX_WAITING_FRAMES = 1_000_000


class Outflow:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.unpinged_bytes = 0
        self.pings = 0
        self.has_gap = False
        """Frames were dropped, so the handle is to ask again for all that it waits for."""
        self._file: IO[bytes] | None = None
        self._sizes: deque[int] = deque()
        self._read_at = self._write_at = 0

    @property
    def is_behind(self) -> bool:
        return self.pings >= MAX_PINGS

    def keep(self, data: bytes) -> None:
        if self.has_gap:
            return
        try:
            if self._write_at + len(data) > MAX_WAITING_BYTES or len(self._sizes) >= _MAX_WAITING_FRAMES:
                raise OverflowError
            self._file = self._file or tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115
            self._file.seek(self._write_at)
            self._file.write(data)
            self._file.flush()
        except (OSError, OverflowError):
            self.close()
            self.has_gap = True
        else:
            self._sizes.append(len(data))
            self._write_at += len(data)

    def take(self) -> Iterator[bytes]:
        """What waits, for as long as the handle is not behind again."""
        while self._file and self._sizes and not self.is_behind:
            self._file.seek(self._read_at)
            self._read_at += self._sizes[0]
            yield self._file.read(self._sizes.popleft())
        if not self._sizes:
            self.close()

    def close(self) -> None:
        file, self._file, self._read_at, self._write_at = self._file, None, 0, 0
        self._sizes.clear()
        if file:
            with contextlib.suppress(OSError):  # what it could not write is in its buffer
                file.close()
