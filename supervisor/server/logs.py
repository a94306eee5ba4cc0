"""In the supervisor process: keep the node's own records, and pass them and the actors' on to the host."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable

from ...protocols import control_frames
from ...protocols.records import LogEntry
from ...runtime.logs.writer import LogWriter, short_name
from ...runtime.system.channel import Channel

_MAX_UNSENT_BYTES = 16 * 2**20
_OWN_RESERVE_BYTES = 2**20


def entry_of(note: control_frames.Log) -> LogEntry:
    return LogEntry(
        time.time(),
        short_name(note.actor),
        os.getpid(),
        "node",
        note.text,
        note.level,
        "bulkheads",
        note.trace_id,
        note.message_id,
    )


class LogRelay:
    def __init__(self, host: Channel[control_frames.ToSupervisor], state_dir: bytes) -> None:
        self._host = host
        self._logbook = LogWriter(state_dir)
        self._dropped = 0

    def tell(self, notes: list[control_frames.ToHost]) -> None:
        self._logbook.keep(entry_of(note) for note in notes if isinstance(note, control_frames.Log))
        for note in notes:
            if (
                isinstance(note, control_frames.Log)
                and self._host.pending > _MAX_UNSENT_BYTES + _OWN_RESERVE_BYTES
            ):
                self._dropped += 1
            else:
                self._host.send(note)

    def sift(self, notes: Iterable[control_frames.ForkServerNote]) -> list[control_frames.FromForkServer]:
        """Pass on the actors' records, unread, and return the other notes."""
        others: list[control_frames.FromForkServer] = []
        for note in notes:
            if not isinstance(note, control_frames.LogRecords):
                others.append(note)
            elif self._host.pending > _MAX_UNSENT_BYTES:
                self._dropped += note.count
            else:
                self._host.send(note)
        if self._dropped and not self._host.pending:
            self._host.send(control_frames.LogRecords("", b"", self._dropped))
            self._dropped = 0
        return others
