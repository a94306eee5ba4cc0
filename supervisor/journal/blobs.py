"""Large payloads and replies, each in a file of its own beside the journal.

SQLite would write them twice, a page at a time, and sync in between. A file is written before the row
that names it, and deleted after that row is. In the row, the value is empty, as msgpack never is.
A file begins with the value's CRC-32, which is zero in format 2, and its length.
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import struct
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Literal, get_args
from zlib import crc32

from msgspec.structs import replace

from ...protocols.envelope import Envelope
from ...protocols.runs import Mail, Run
from .schema import Completion

LARGE_BYTES = 256 * 1024
ELSEWHERE = b""

Part = Literal["payload", "reply"]

_HEAD = struct.Struct("!II")


class BlobStore:
    def __init__(self, journal_path: Path) -> None:
        self._folder = os.fspath(journal_path.with_suffix(".large"))
        self._sizes: dict[int, dict[str, int]] = {}
        self._doomed: list[str] = []
        self._uncommitted: set[str] = set()
        """Written whole, for rows that are yet to be committed."""
        self._unsynced: list[str] = []
        self.size_bytes = 0

    def read(self, serial: int, part: Part) -> bytes:
        """The value, or `ELSEWHERE` if it has been pruned, lost or damaged."""
        try:
            with open(f"{self._folder}/{serial}.{part}", "rb") as file:
                (checksum, length), data = _HEAD.unpack(file.read(_HEAD.size)), file.read()
        except (FileNotFoundError, struct.error):
            return ELSEWHERE
        return data if len(data) == length and checksum in (0, crc32(data)) else ELSEWHERE

    def serials(self, part: Part) -> list[int]:
        """Of the messages that have such a file now."""
        names = (
            (name.partition(".") for name in os.listdir(self._folder)) if os.path.isdir(self._folder) else ()
        )
        return [int(serial) for serial, _, suffix in names if suffix == part and serial.isdecimal()]

    def delete_all_but(self, is_kept: Callable[[int], bool]) -> None:
        """For another thread, so `survey` must follow."""
        for part in get_args(Part):
            for serial in self.serials(part):
                if not is_kept(serial):
                    os.unlink(f"{self._folder}/{serial}.{part}")

    def take_unsynced(self) -> list[str]:
        """The files that have been written since this was last asked, and their folders."""
        files, self._unsynced = self._unsynced, []
        return [*files, self._folder, os.path.dirname(self._folder)] if files else []

    def note_commit(self) -> None:
        self._uncommitted.clear()

    def whole(self, envelope: Envelope) -> Envelope:
        return (
            envelope if envelope.payload else replace(envelope, payload=self.read(envelope.serial, "payload"))
        )

    def survey(self, db: sqlite3.Connection) -> None:
        """Count the files, and delete those whose rows were never committed or have been pruned."""
        self._sizes, self._doomed, self._uncommitted, self.size_bytes = {}, [], set(), 0
        reach = "SELECT serial + count FROM mail WHERE serial <= ? ORDER BY serial DESC LIMIT 1"
        for entry in list(os.scandir(self._folder)) if os.path.isdir(self._folder) else ():
            serial, _, part = entry.name.partition(".")
            if serial.isdecimal() and part in ("payload", "reply"):
                if int(serial) < (db.execute(reach, (int(serial),)).fetchone() or (0,))[0]:
                    self._count(int(serial), part, entry.stat().st_size)
                else:
                    self._doomed.append(entry.path)
        self.sweep()

    def lighten_mail(self, mail: list[Mail]) -> list[Mail]:
        """Write the large payloads, and return the mail as its row is to hold it."""
        return [
            part
            if isinstance(part, Run) or len(part.payload) < LARGE_BYTES
            else replace(part, payload=self._place(part.serial, "payload", part.payload))
            for part in mail
        ]

    def lighten_ending(self, ending: Completion) -> Completion:
        if not ending.replies or max(map(len, ending.replies.values())) < LARGE_BYTES:
            return ending
        replies = ending.replies.items()
        return replace(
            ending, replies={n: self._place(ending.serials[n], "reply", data) for n, data in replies}
        )

    def _place(self, serial: int, part: Part, data: bytes) -> bytes:
        if len(data) < LARGE_BYTES:
            return data
        if (path := f"{self._folder}/{serial}.{part}") in self._uncommitted:
            return ELSEWHERE
        os.makedirs(self._folder, 0o700, exist_ok=True)
        self._count(serial, part, len(data))
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as file:
            file.write(_HEAD.pack(crc32(data), len(data)))
            file.write(data)
        self._uncommitted.add(path)
        self._unsynced.append(path)
        return ELSEWHERE

    def _count(self, serial: int, part: str, size: int) -> None:
        parts = self._sizes.setdefault(serial, {})
        self.size_bytes += size - parts.get(part, 0)
        parts[part] = size

    def doom(self, serials: Iterable[int]) -> None:
        """Stop counting these serials' files. `sweep` deletes them, once their rows are gone."""
        for serial in self._sizes.keys() & serials if self._sizes else ():
            for part, size in self._sizes.pop(serial).items():
                self.size_bytes -= size
                self._doomed.append(f"{self._folder}/{serial}.{part}")

    def discard(self, serials: Iterable[int]) -> None:
        """Delete the files of mail that was never committed, whose serials will be used again."""
        waiting, self._doomed = self._doomed, []
        self.doom(serials)
        self._uncommitted.difference_update(self._doomed)
        self.sweep()
        self._doomed = waiting

    def sweep(self) -> None:
        while self._doomed:
            with contextlib.suppress(OSError):
                os.unlink(self._doomed.pop())
