"""What actors print and log: read in turns, kept in the log, and passed on to the terminal or the host.

The descriptor that something comes from says whose it is. Nothing that an actor writes can change that.
"""

from __future__ import annotations

import itertools
import logging
import math
import os
import selectors
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from ...protocols.control_frames import (
    MAX_PACKET_BYTES,
    OUTPUT_LOGGER,
    RECORD,
    LogRecord,
    LogRecords,
    LogSetup,
    ToForkServer,
)
from ...protocols.records import LogEntry
from ..system.channel import Channel
from .lines import LineSplitter
from .terminal import NonBlockingWriter
from .writer import LogWriter, RateLimiter

_READ_BYTES = 65_536
_PACKETS_PER_TURN = 64
_LAST_READS = 16  # Enough for the largest pipe, and finite if a survivor keeps writing.
_STDERR_TAIL_BYTES = 4096
_CHORES_S = 0.5
_LATEST_RECORD_S = 60
_HOST_BURST = 16 * 2**20
_HOST_PER_S = 2 * 2**20
_MAX_UNSENT_BYTES = 4 * 2**20


@dataclass(eq=False, slots=True)
class Source:
    """The fork server's end of one actor's stdout, stderr or log."""

    process: str
    actor: str
    pid: int
    stream: str
    fd: int
    watched: bool = False
    floods: bool = False
    tail: bytes = b""
    lines: LineSplitter = field(default_factory=LineSplitter)


class OutputCollector:
    def __init__(
        self,
        setup: LogSetup,
        selector: selectors.BaseSelector,
        channel: Channel[ToForkServer],
        on_stack: Callable[[str, bytes], None],
    ) -> None:
        self._mode = setup.output
        self._logbook = LogWriter(setup.state_dir) if setup.state_dir else None
        self._selector = selector
        self._channel = channel
        self._on_stack = on_stack
        self.stderr = NonBlockingWriter(2)
        # Two queues for one terminal would cut into each other's lines.
        self._stdout = self.stderr if os.path.sameopenfile(1, 2) else NonBlockingWriter(1)
        self.relays = {self.stderr, self._stdout}
        self._decoder = msgspec.json.Decoder(LogRecord)
        self._for_host = RateLimiter(_HOST_BURST, _HOST_PER_S)
        self._dropped: Counter[str] = Counter()
        self._unfinished: dict[Source, float] = {}
        self._paused: dict[Source, NonBlockingWriter] = {}
        self.due_at = math.inf

    def watch(self, source: Source) -> None:
        source.watched = True
        self._selector.register(source.fd, selectors.EVENT_READ, source)

    def read(self, source: Source) -> bool:
        """Take a bounded amount. Returns whether there was any."""
        return self._read_log(source) if source.stream == "log" else self._read_printed(source)

    def finish(self, source: Source) -> None:
        """Take what an actor left behind."""
        for _ in range(_LAST_READS):
            if not self.read(source):
                break
        self._unwatch(source)
        self._paused.pop(source, None)
        self._unfinished.pop(source, None)
        self._keep_printed(source, source.lines.rest(final=True))
        self._report_dropped()

    def tend(self, now: float) -> None:
        for source, relay in list(self._paused.items()):
            if not relay.is_behind:
                del self._paused[source]
                self.watch(source)
        if now < self.due_at:
            return
        for source, since in list(self._unfinished.items()):
            if now - since >= _CHORES_S and source not in self._paused:
                del self._unfinished[source]
                self._keep_printed(source, source.lines.rest(final=False))
        self._report_dropped()
        self.due_at = now + _CHORES_S if self._unfinished or self._paused or self._dropped else math.inf

    def _unwatch(self, source: Source) -> None:
        if source.watched:
            source.watched = False
            self._selector.unregister(source.fd)

    def _tend_soon(self) -> None:
        self.due_at = min(self.due_at, time.monotonic() + _CHORES_S)

    def _take(self, source: Source, size: int) -> bytes:
        try:
            try:
                data = os.read(source.fd, size)
            except ConnectionResetError:  # It died with a question unread. Its packets follow this error.
                data = os.read(source.fd, size)
        except BlockingIOError:
            return b""
        except OSError:
            data = b""
        if not data:
            self._unwatch(source)
        return data

    def _read_printed(self, source: Source) -> bool:
        if not (data := self._take(source, _READ_BYTES)):
            return False
        if source.stream == "stderr":
            source.tail = (source.tail + data)[-_STDERR_TAIL_BYTES:]
        if (text := source.lines.feed(data)) is not None:
            self._unfinished.pop(source, None)
            self._keep_printed(source, text)
        if source.lines.partial:
            self._unfinished.setdefault(source, time.monotonic())
            self._tend_soon()
        if self._mode == "terminal":
            relay = self.stderr if source.stream == "stderr" else self._stdout
            is_flood = source.floods or len(data) == _READ_BYTES
            relay.write(data, is_flood=is_flood)
            if is_flood and relay.is_behind:  # It waits for a slow reader, as it would without us.
                self._unwatch(source)
                self._paused[source] = relay
                self._tend_soon()
        return True

    def _keep_printed(self, source: Source, text: str | None) -> None:
        """Lines that came together stay one entry, so that the cost of a flood is not by the line."""
        if text is None:
            return
        now = time.time()
        if self._mode == "records":
            record = LogRecord(now, logging.INFO, f"{OUTPUT_LOGGER}.{source.stream}", text, pid=source.pid)
            self._pass_on(source, [record], text.count("\n") + 1)
        if self._logbook:
            source.floods = self._logbook.keep([LogEntry(now, source.actor, source.pid, source.stream, text)])

    def _read_log(self, source: Source) -> bool:
        records, size = [], 0
        for _ in range(_PACKETS_PER_TURN):
            if size >= _READ_BYTES or not (packet := self._take(source, MAX_PACKET_BYTES)):
                break
            size += len(packet)
            if not packet.startswith(RECORD):
                self._on_stack(source.process, packet)
                continue
            try:
                records.append(self._decoder.decode(packet[1:]))
            except (ValueError, msgspec.DecodeError, RecursionError):
                self._drop(source, 1)
        if records:
            now = time.time()
            for record in records:
                record.at = min(max(record.at, now - _LATEST_RECORD_S), now)
            try:
                if self._logbook:
                    self._logbook.keep([_entry(source, record) for record in records])
                for _, group in itertools.groupby(records, lambda record: record.key):
                    self._pass_on(source, run := list(group), len(run))
            except (ValueError, RecursionError):  # nested so deeply that it could only just be read
                self._drop(source, len(records))
        return size > 0

    def _pass_on(self, source: Source, records: list[LogRecord], count: int) -> None:
        actor = _actor_of(source, records[0])
        note = LogRecords(actor, msgspec.json.encode(records), count, printed=source.stream != "log")
        if self._channel.pending < _MAX_UNSENT_BYTES and self._for_host.spend(source.actor, note.weight):
            self._channel.send(note)
        else:
            self._drop(source, count)

    def _drop(self, source: Source, count: int) -> None:
        self._dropped[source.actor] += count
        self._tend_soon()

    def _report_dropped(self) -> None:
        while self._dropped and self._channel.pending < _MAX_UNSENT_BYTES:
            actor, count = self._dropped.popitem()
            self._channel.send(LogRecords(actor, b"", count))


def _actor_of(source: Source, record: LogRecord) -> str:
    """A process can name only keys under its own name."""
    return f"{source.actor}/{record.key}" if record.key else source.actor


def _entry(source: Source, record: LogRecord) -> LogEntry:
    text = "\n".join(filter(None, [record.text, record.traceback, record.stack]))
    return LogEntry(
        record.at,
        _actor_of(source, record),
        source.pid,
        "log",
        text,
        record.level,
        record.logger,
        record.trace_id,
        record.message_id,
        record.extra,
    )
