"""Cutting a stream of bytes into lines of text."""

from __future__ import annotations

import codecs

_LONGEST_WAITING_BYTES = 65_536


class LineSplitter:
    """Gives runs of lines, without the last line feed. Bytes that are not UTF-8 are spelled out."""

    def __init__(self) -> None:
        self.partial = b""

    def feed(self, data: bytes) -> str | None:
        """The lines that this completes, or a piece of a line that is too long to wait for."""
        whole, newline, self.partial = (self.partial + data).rpartition(b"\n")
        if newline:
            return whole.decode(errors="backslashreplace")
        return self.rest(final=False) if len(self.partial) > _LONGEST_WAITING_BYTES else None

    def rest(self, *, final: bool) -> str | None:
        """The unfinished line. Unless `final`, half a character stays behind."""
        text, used = codecs.utf_8_decode(self.partial, "backslashreplace", final)
        self.partial = self.partial[used:]
        return text or None
