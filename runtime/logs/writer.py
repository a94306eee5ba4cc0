"""Writing the node's log: numbered files of JSON lines in the state directory.

The host, the supervisor process and each fork server all write, without a lock. Each write is one append
of whole lines. Files are never renamed, so writers that find one full all move on to the same next one.
There are two series, which rotate apart: what exceeds its writer's allowance goes to `flood`.
"""

from __future__ import annotations

import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Hashable, Iterable

import msgspec

from ...protocols import addresses
from ...protocols.records import LogEntry

DIRECTORY = "node.logs"
FILE_BYTES = 4 * 2**20
FILES_KEPT = {"main": 5, "flood": 3}

_BURST_BYTES = 256 * 1024
_BYTES_PER_S = 4096
_DEBT_BYTES = 10 * _BYTES_PER_S
_KEYS_SHARE = 8
"""All the keys of one child together get this many allowances."""
_MAX_ACCOUNTS = 4096
_MAX_NAME_CHARS = 2000
_FLAGS = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK


def short_name(actor: str) -> str:
    """A key can be far longer than the line that it would label."""
    if len(actor) <= _MAX_NAME_CHARS:
        return actor
    digest = hashlib.blake2b(actor.encode(errors="replace"), digest_size=8).hexdigest()
    return f"{actor[: _MAX_NAME_CHARS - 20]}...{digest}"


def numbers_in(directory: str, series: str) -> list[int]:
    found = (re.fullmatch(rf"{series}\.([0-9]{{6,18}})\.jsonl", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in found if match)


def path_of(directory: str, series: str, number: int) -> str:
    return f"{directory}/{series}.{number:06}.jsonl"


class RateLimiter:
    """A token bucket for each of the latest writers. With `debt`, what is refused is charged too."""

    def __init__(self, burst: float, per_s: float, debt: float = 0) -> None:
        self._burst, self._per_s, self._debt = burst, per_s, debt
        self._accounts: dict[Hashable, tuple[float, float]] = {}

    def spend(self, who: Hashable, amount: int) -> bool:
        now = time.monotonic()
        balance, then = self._accounts.pop(who, (self._burst, now))
        balance = min(self._burst, balance + (now - then) * self._per_s)
        is_allowed = amount <= balance
        if is_allowed or self._debt:
            balance = max(balance - amount, -self._debt)
        self._accounts[who] = balance, now
        if len(self._accounts) > _MAX_ACCOUNTS:
            del self._accounts[next(iter(self._accounts))]
        return is_allowed


class LogWriter:
    """It holds no descriptor, so a fork inherits none. It raises nothing: what a disk refuses is counted."""

    def __init__(self, state_dir: bytes | str | os.PathLike[str]) -> None:
        self._directory = os.path.join(os.fsdecode(state_dir), DIRECTORY)
        self._numbers = dict.fromkeys(FILES_KEPT, 0)
        # A flood stays in debt, so none of it trickles into the main series.
        self._writers = RateLimiter(_BURST_BYTES, _BYTES_PER_S, _DEBT_BYTES)
        self._children = RateLimiter(
            *(_KEYS_SHARE * size for size in (_BURST_BYTES, _BYTES_PER_S, _DEBT_BYTES))
        )
        self._lost_bytes = 0
        self._error = ""

    def keep(self, entries: Iterable[LogEntry]) -> bool:
        """Returns whether any of them was part of a flood."""
        batches, flooded = {series: bytearray() for series in FILES_KEPT}, False
        for entry in entries:
            line = msgspec.json.encode(entry) + b"\n"
            series = "main" if self._is_allowed(entry, len(line)) else "flood"
            flooded |= series == "flood"
            batches[series] += line
            if len(batches[series]) > _BURST_BYTES:
                self._write(series, batches[series])
                batches[series].clear()
        for series, batch in batches.items():
            if batch:
                self._write(series, batch)
        return flooded

    def _is_allowed(self, entry: LogEntry, size: int) -> bool:
        # Each stream has its own account, so an actor's flood does not take its crash report with it.
        if not self._writers.spend((entry.actor, entry.stream), size):
            return False
        return self._children.spend((addresses.child_of(entry.actor), entry.stream), size)

    def _write(self, series: str, data: bytearray) -> None:
        try:
            if self._lost_bytes:
                text = f"{self._lost_bytes:,} bytes of this log could not be written: {self._error}."
                notice = LogEntry(time.time(), "", os.getpid(), "node", text, logging.WARNING, "bulkheads")
                self._append("main", msgspec.json.encode(notice) + b"\n")
                self._lost_bytes = 0
            self._append(series, data)
        except OSError as error:
            self._lost_bytes += len(data)
            self._error = error.strerror or type(error).__name__

    def _append(self, series: str, data: bytes | bytearray) -> None:
        fd = self._open_if_room(series)
        if fd is None:
            fd = self._open_latest(series)
        try:
            if os.write(fd, data) < len(data):
                raise OSError(0, "the disk is full")
        finally:
            os.close(fd)

    def _open_if_room(self, series: str) -> int | None:
        try:
            fd = os.open(path_of(self._directory, series, self._numbers[series]), _FLAGS)
        except FileNotFoundError:
            return None
        if os.fstat(fd).st_size < FILE_BYTES:
            return fd
        os.close(fd)
        return None

    def _open_latest(self, series: str) -> int:
        with contextlib.suppress(FileExistsError):
            os.mkdir(self._directory, 0o700)
        numbers = numbers_in(self._directory, series)
        self._numbers[series] = max(numbers, default=0)
        if (fd := self._open_if_room(series)) is not None:
            return fd
        latest = self._numbers[series] = self._numbers[series] + 1
        for number in numbers:
            if number <= latest - FILES_KEPT[series]:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(path_of(self._directory, series, number))
        return os.open(path_of(self._directory, series, latest), _FLAGS | os.O_CREAT, 0o600)
