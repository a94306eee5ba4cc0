"""A handle's sends, in files of its own until the node confirms them, so that they outlive their sender.

The handle locks each file. The node adopts those that nobody has locked, and the number of each send tells it
which it has stored already. A file is only appended to, so the node can blank what it has stored.
"""

from __future__ import annotations

import contextlib
import os
import struct
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import msgspec

from ...protocols.envelope import Envelope, is_derived_id
from ...protocols.errors import StorageFull
from ...protocols.frames import pack
from ..system.files import Lock, sync_path

FOLDER = "spool"
SUFFIX = ".sends"
DRAFT_SUFFIX = ".new"
DAMAGED_SUFFIX = ".damaged"
STORED_MARK = "+"
"""After an origin, names the journal's mark of how many of its handle's spooled sends are stored."""
MAX_BYTES = 256 * 2**20
MAX_FILES = 10_000
"""Both are for all handles together, while no node runs."""

_FILE_BYTES = 4 * 2**20
_MAX_SEND_BYTES = 128 * 2**20
_EMPTY_AFTER_S = 0.25
_HEAD = struct.Struct("!IIQ")
"""A send's length, its CRC-32 and its number."""
_BLANK = 0xFFFFFFFF, 0
"""The checksum and number of a record that stands for no send."""
_unpack = msgspec.msgpack.Decoder(Envelope).decode


@dataclass(slots=True)
class _File:
    path: Path
    lock: Lock
    size: int = 0
    last: int = 0


class Spool:
    def __init__(self, state_dir: Path, origin: str) -> None:
        self._folder = state_dir / FOLDER
        self._origin = origin
        self._name = ""
        self._files: deque[_File] = deque()
        self._emptied_at = 0.0
        self.count = 0
        """The number of the last send."""

    def append(self, envelope: Envelope) -> int:
        """Returns its number."""
        body, file = pack(envelope), self._files[-1] if self._files else None
        record = _HEAD.pack(len(body), crc32(body), self.count + 1) + body
        try:
            if file is None or file.size >= _FILE_BYTES:
                file = self._add_file()
            written = os.write(file.lock.fd, record)
            while written < len(record):  # the next write raises whatever cut this one short
                written += os.write(file.lock.fd, memoryview(record)[written:])
        except OSError as error:
            with contextlib.suppress(OSError):
                if file:
                    os.ftruncate(file.lock.fd, file.size)
            raise StorageFull(
                f"Nothing was sent, since {self._folder} cannot be written: {error.strerror}. "
                "Check its disk's room and rights."
            ) from None
        file.size += written
        self.count = file.last = self.count + 1
        return self.count

    def _add_file(self) -> _File:
        """It is locked before it has the name that the node looks for. Names sort by age."""
        self._name = self._name or f"{time.time_ns():016x}.{self._origin}"
        path = self._folder / f"{self._name}.{self.count:016x}{SUFFIX}"
        self._folder.mkdir(mode=0o700, exist_ok=True)
        lock = Lock.take(draft := path.with_suffix(DRAFT_SUFFIX), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        assert lock
        self._files.append(file := _File(path, lock))
        try:
            draft.rename(path)
        except OSError:
            self._files.pop().lock.release()
            raise
        return file

    def confirm(self, number: int) -> None:
        """The node has stored the sends up to this one."""
        files = self._files
        while len(files) > 1 and files[0].last <= number:
            self._remove(files.popleft())
        is_spent = files and files[0].size and files[0].last <= number
        if is_spent and (now := time.monotonic()) - self._emptied_at >= _EMPTY_AFTER_S:
            self._emptied_at = now
            self._remove(files.popleft())

    def paths(self) -> list[Path]:
        """What to sync, for the sends to outlive a power cut too."""
        files = [file.path for file in self._files if file.size]
        return [*files, self._folder, self._folder.parent] if files else []

    def has_room(self) -> bool:
        sizes = []
        with contextlib.suppress(FileNotFoundError), os.scandir(self._folder) as entries:
            for entry in entries:
                with contextlib.suppress(FileNotFoundError):
                    sizes.append(entry.stat().st_size)
        return len(sizes) < MAX_FILES and sum(sizes) < MAX_BYTES

    def close(self, confirmed: int) -> None:
        """Leave to the node what it has not confirmed."""
        while self._files:
            file = self._files.popleft()
            if file.last <= confirmed:
                self._remove(file)
            file.lock.release()

    def _remove(self, file: _File) -> None:
        with contextlib.suppress(OSError):
            file.path.unlink()
        file.lock.release()


def sync(paths: list[Path]) -> None:
    for path in paths:
        with contextlib.suppress(FileNotFoundError):  # it has been confirmed meanwhile
            sync_path(path)


def origin_of(name: str) -> str:
    return name.split(".")[1]


def read(data: bytes) -> Iterator[tuple[int, Envelope] | None]:
    """Each send with its number, or None for one that is damaged. One that was cut short never returned."""
    view, at = memoryview(data), 0
    while at + _HEAD.size <= len(data):
        length, checksum, number = _HEAD.unpack_from(data, at)
        body, at = view[at + _HEAD.size : at + _HEAD.size + length], at + _HEAD.size + length
        if len(body) < length and length <= _MAX_SEND_BYTES:
            return
        if (checksum, number) == _BLANK:
            continue
        if not length or crc32(body) != checksum:
            yield None
            if not length:
                return
        else:
            yield number, _unpack(body)


def find(state_dir: Path, message_id: str) -> Envelope | None:
    """Among the sends of all handles."""
    for path in (state_dir / FOLDER).glob(f"*{SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # it has been confirmed meanwhile
            # A plain id begins with its sender's origin, so only that sender's files are read.
            if is_derived_id(message_id) or message_id.startswith(origin_of(path.name)):
                sends = (found[1] for found in read(path.read_bytes()) if found)
                if sent := next((envelope for envelope in sends if envelope.id == message_id), None):
                    return sent
    return None


def blank(path: Path, stored: int) -> None:
    """Overwrite the sends up to this number. One head first makes them a blank, so a kill damages nothing."""
    with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
        data, end = file.read(), 0
        while end + _HEAD.size <= len(data):
            length, _, number = _HEAD.unpack_from(data, end)
            if not length or number > stored or end + _HEAD.size + length > len(data):
                break
            end += _HEAD.size + length
        for at, part in (
            ((0, _HEAD.pack(end - _HEAD.size, *_BLANK)), (_HEAD.size, bytes(end - _HEAD.size))) if end else ()
        ):
            os.pwrite(file.fileno(), part, at)
            os.fsync(file.fileno())
