"""Reading the node's log, which `runtime.logs.writer` writes."""

from __future__ import annotations

import contextlib
import dataclasses
import heapq
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import msgspec

from ...protocols import addresses
from ...protocols.records import LogEntry
from . import writer

_FOLLOW_S = 0.05
_ENTRY_START = b'{"at":'
_decoder = msgspec.json.Decoder(LogEntry)


class LogReader:
    def __init__(self, state_dir: Path, name: str | None, trace_id: str | None) -> None:
        self._state_dir = state_dir
        self._directory = str(state_dir / writer.DIRECTORY)
        self._name = None if name is None else writer.short_name(addresses.normal(name))
        self._trace_id = trace_id
        self._offsets: dict[tuple[str, int], int] = {}

    def read(self, lines: int | None, goes_on: Callable[[], bool]) -> Iterator[LogEntry]:
        """What is there now is read at once, so nothing that is logged after this call is missed."""
        if lines is None:
            first = self._merge(self._fresh())
        else:
            latest = itertools.islice(self._merge(self._fresh(), backwards=True), min(lines, sys.maxsize))
            first = reversed(list(latest))
        return itertools.chain(first, self._follow(goes_on))

    def _follow(self, goes_on: Callable[[], bool]) -> Iterator[LogEntry]:
        is_going = goes_on()
        while is_going:
            time.sleep(_FOLLOW_S)
            is_going = goes_on() and self._state_dir.exists()
            yield from self._merge(self._fresh())

    def _fresh(self) -> list[list[bytes]]:
        """For each series, the whole lines that each of its files has gained."""
        before, self._offsets, found = self._offsets, {}, []
        for series in writer.FILES_KEPT:
            parts = []
            with contextlib.suppress(FileNotFoundError):
                for number in writer.numbers_in(self._directory, series):
                    with contextlib.suppress(FileNotFoundError):  # rotated away just now
                        parts.append(self._gain(writer.path_of(self._directory, series, number), before))
            found.append(parts)
        return found

    def _gain(self, path: str, before: dict[tuple[str, int], int]) -> bytes:
        with open(path, "rb") as file:
            stat = os.fstat(file.fileno())
            offset = before.get((path, stat.st_ino), 0)
            offset = file.seek(offset if offset <= stat.st_size else 0)
            data = file.read(2 * writer.FILE_BYTES)
        end = data.rfind(b"\n") + 1
        self._offsets[path, stat.st_ino] = offset + end
        return data[:end]

    def _merge(self, found: list[list[bytes]], *, backwards: bool = False) -> Iterator[LogEntry]:
        series = [self._entries(parts, -1 if backwards else 1) for parts in found]
        return iter(heapq.merge(*series, key=lambda entry: entry.at, reverse=backwards))

    def _entries(self, parts: list[bytes], step: int) -> Iterator[LogEntry]:
        for part in parts[::step]:
            for line in part.splitlines()[::step]:
                if (entry := decode(line)) is None or not self._is_wanted(entry):
                    continue
                if entry.level is None and "\n" in entry.text:
                    yield from (
                        dataclasses.replace(entry, text=text) for text in entry.text.split("\n")[::step]
                    )
                else:
                    yield entry

    def _is_wanted(self, entry: LogEntry) -> bool:
        names = (None, entry.actor, addresses.child_of(entry.actor))
        return self._name in names and self._trace_id in (None, entry.trace_id)


def decode(line: bytes) -> LogEntry | None:
    """A full disk can cut an entry short, and the next is then appended to what is left of it."""
    for start in (0, line.rfind(_ENTRY_START)):
        with contextlib.suppress(ValueError, msgspec.DecodeError, RecursionError):
            return _decoder.decode(line[start:])
    return None
