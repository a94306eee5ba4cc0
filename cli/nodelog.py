"""A detached node's output, kept in `node.log` and bounded in size."""

from __future__ import annotations

import codecs
import contextlib
import os
import sys
import threading
from pathlib import Path

from .text import safe

FILE_NAME = "node.log"
MAX_BYTES = 5 * 2**20
"""Of the log, and of the one before it."""
_CHUNK_BYTES = 2**16


class NodeLog:
    """Takes over the standard output and error of this process, and so of all that it starts.

    Output is held in memory until `open`. Only a node that is up is known to own its state directory,
    and one that is refused must leave the owner's log alone.
    """

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / FILE_NAME
        self._held: str | None = ""
        self._lock = threading.Lock()
        reading, writing = os.pipe()
        _redirect_output(writing)
        self._thread = threading.Thread(target=self._pump, args=[reading], name="bulkheads-log", daemon=True)
        self._thread.start()

    def open(self) -> None:
        with self._lock:
            held, self._held = self._held, None
            self._append(held or "")

    def close(self) -> str:
        """Returns the output that never reached the file."""
        for stream in (sys.stdout, sys.stderr):
            if stream:
                stream.flush()
        _redirect_output(os.open(os.devnull, os.O_WRONLY))
        self._thread.join(2)
        return self._held or ""

    def _pump(self, reading: int) -> None:
        decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        while data := os.read(reading, _CHUNK_BYTES):
            text = safe(decoder.decode(data), multiline=True)
            with self._lock:
                if self._held is None:
                    self._append(text)
                else:
                    self._held = (self._held + text)[-_CHUNK_BYTES:]

    def _append(self, text: str) -> None:
        """A log that cannot be written loses text, since a pipe left unread would block every actor."""
        data = text.encode()
        with contextlib.suppress(OSError):
            if self._path.stat().st_size + len(data) > MAX_BYTES:
                self._path.replace(self._path.with_name(f"{FILE_NAME}.1"))
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW
        with contextlib.suppress(OSError), open(os.open(self._path, flags, 0o600), "ab") as file:
            file.write(data)


def _redirect_output(fd: int) -> None:
    os.dup2(fd, 1)
    os.dup2(fd, 2)
    os.close(fd)
