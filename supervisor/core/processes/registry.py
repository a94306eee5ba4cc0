"""The actors' processes, by id and by the mailbox that each serves. Only `ProcessTable` changes it."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ....protocols.envelope import Envelope
from ..mail.keyed_mailbox import KeyedMailbox
from ..mail.mailbox import Mailbox
from .process import Process


class Processes:
    def __init__(self) -> None:
        self._by_id: dict[str, Process] = {}
        self._by_box: dict[Mailbox, list[Process]] = {}

    def get(self, process_id: str) -> Process | None:
        return self._by_id.get(process_id)

    def all(self) -> Collection[Process]:
        return self._by_id.values()

    def of(self, box: Mailbox) -> Sequence[Process]:
        """Without a standby."""
        return self._by_box.get(box, ())

    def under(self, box: Mailbox) -> Sequence[Process]:
        """Its own, or those of its keys."""
        return (
            [p for key in box.awake for p in self.of(key)] if isinstance(box, KeyedMailbox) else self.of(box)
        )

    def holder_of(self, box: Mailbox, envelope: Envelope) -> Process | None:
        return next((p for p in self.of(box) if any(held is envelope for held in p.in_flight)), None)

    def add(self, process: Process) -> None:
        self._by_id[process.id] = process
        if not process.is_standby:
            self._by_box.setdefault(process.box, []).append(process)

    def remove(self, process: Process) -> None:
        del self._by_id[process.id]
        if not process.is_standby:
            self._by_box[process.box].remove(process)
            if not self._by_box[process.box]:
                del self._by_box[process.box]
