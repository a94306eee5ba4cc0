"""The actors' processes and their consumers, by id and by the mailbox that each serves."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from ....protocols.envelope import Envelope
from ..mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from ..mail.mailbox import Mailbox
from .process import Consumer, Phase, Process


class Processes:
    """A standby is found only by its id."""

    def __init__(self) -> None:
        self._by_id: dict[str, Process] = {}
        self._by_child: dict[Mailbox, list[Process]] = {}
        self._by_key: dict[Mailbox, Consumer] = {}

    def get(self, process_id: str) -> Process | None:
        return self._by_id.get(process_id)

    def all(self) -> Collection[Process]:
        return self._by_id.values()

    def under(self, box: Mailbox) -> Sequence[Process]:
        """Those that can hold its mail, or that of its keys."""
        if box is box.child:
            return self._by_child.get(box, ())
        return [self._by_key[box].process] if box in self._by_key else ()

    def in_slots(self, box: Mailbox) -> Sequence[Process]:
        """Those that the tree can know of. A keyed child has none but its probe."""
        if isinstance(box, KeyedMailbox):
            return [p for p in self._by_id.values() if p.box is box and p.is_probe and not p.is_standby]
        return self.under(box)

    def consumer_of(self, key: Mailbox) -> Consumer | None:
        return self._by_key.get(key)

    def consumers(self, box: Mailbox) -> Iterable[Consumer]:
        """Its own, or those of its keys."""
        if box is box.child:
            return (consumer for process in self.under(box) for consumer in process.consumers.values())
        return [self._by_key[box]] if box in self._by_key else ()

    def held(self, box: Mailbox) -> Iterable[Envelope]:
        return (envelope for consumer in self.consumers(box) for envelope in consumer.in_flight)

    def holder_of(self, box: Mailbox, envelope: Envelope) -> Consumer | None:
        return next(filter(None, (process.holder_of(envelope.id) for process in self.under(box))), None)

    def reserved_under(self, child: Mailbox, now: float) -> Process | None:
        """The one that takes no other mail while suspects wait: it has some, or will be empty soonest."""
        shared = (p for p in self.under(child) if p.is_shared and p.phase is not Phase.ENDING)
        return min(shared, key=lambda p: (not p.company(now), len(p.consumers)), default=None)

    def add(self, process: Process) -> None:
        self._by_id[process.id] = process
        if not (process.is_standby or process.is_probe):
            self._by_child.setdefault(process.box.child, []).append(process)
            if isinstance(process.box, KeyMailbox):
                self._by_key[process.box] = process.consumers[0]

    def remove(self, process: Process) -> None:
        del self._by_id[process.id]
        if not (process.is_standby or process.is_probe):
            self._by_child[child := process.box.child].remove(process)
            if not self._by_child[child]:
                del self._by_child[child]

    def add_consumer(self, consumer: Consumer) -> None:
        consumer.process.consumers[consumer.number] = consumer
        if consumer.is_key:
            self._by_key[consumer.box] = consumer

    def remove_consumer(self, consumer: Consumer) -> None:
        process = consumer.process
        del process.consumers[consumer.number]
        for envelope in consumer.in_flight:
            process.holders.pop(envelope.id, None)
        if process.blocked_by is consumer:
            process.blocked_by = None
        if not process.consumers:
            process.suspicion = None
        self._by_key.pop(consumer.box, None)
