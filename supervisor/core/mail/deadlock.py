"""Who waits for whom: through nested calls, and through full mailboxes."""

from __future__ import annotations

from collections.abc import Iterator

from ....protocols.envelope import Envelope, Failure
from ..processes.process import Consumer
from ..processes.registry import Processes
from .mailbox import Mailbox
from .mailboxes import Mailboxes
from .pending import PendingMessages


class Deadlocks:
    def __init__(self, pending: PendingMessages, mailboxes: Mailboxes, processes: Processes) -> None:
        self._pending, self._mailboxes, self._processes = pending, mailboxes, processes

    def _open_calls(self, envelope: Envelope) -> list[Envelope]:
        """The unanswered calls of this message's handler, each as it now is after any forwarding."""
        if not (state := self._pending.find_state(envelope.id)):
            return []
        calls = {call: found for call in state.calls if (found := self._pending.get(call))}
        state.calls = dict.fromkeys(calls)
        return list(calls.values())

    def _called_by(self, consumer: Consumer) -> Iterator[Mailbox]:
        # Results are sent before a call is made, but on another socket, so the caller may not be first yet.
        for held in consumer.in_flight:
            for call in self._open_calls(held):
                if box := self._mailboxes.get(call.recipient):
                    yield box

    def _waits_of(self, box: Mailbox) -> list[list[Mailbox]]:
        """What each that could serve it waits for. Nothing, if one of them is free or is yet to come."""
        spec, key = box.spec, self._processes.consumer_of(box)
        # A key that is asleep can wake only if another of its child's ends.
        live, places = self._processes.under(box.child), spec._most_processes * spec.concurrency
        if not key and sum(len(process.consumers) for process in live) < places:
            return []
        waits = []
        for consumer in [key] if key else self._processes.consumers(box.child):
            if not (called := list(self._called_by(consumer))):
                return []
            waits.append(called)
        return waits

    def find_ring(self, box: Mailbox) -> Failure | None:
        """The ring of waits that a call just made to `box` has closed, if it has.

        A mailbox is stuck if each of its consumers waits for a stuck one. Start from all that the call can
        reach, and strike out whichever has a way on, until none does.
        """
        waiting: dict[Mailbox, list[list[Mailbox]]] = {}
        reached = [box]
        while reached:
            if (found := reached.pop()) not in waiting:
                waiting[found] = self._waits_of(found)
                reached += [called for calls in waiting[found] for called in calls]
        stuck = {found for found, calls in waiting.items() if calls}
        while freed := {
            found for found in stuck if not all(stuck.intersection(calls) for calls in waiting[found])
        }:
            stuck -= freed
        if box not in stuck:
            return None
        ring = [box]
        while ring.count(ring[-1]) == 1:
            ring.append(next(called for called in waiting[ring[-1]][0] if called in stuck))
        return Failure(
            "deadlock", "this call would wait for itself: " + " -> ".join(found.name for found in ring)
        )

    def held_back(self, producer: Mailbox) -> list[Mailbox]:
        """The full mailboxes that this one must wait for. It waits for none that waits for it in turn."""
        producer.waits_for = {box: None for box in producer.waits_for if box.full}
        return [box for box in producer.waits_for if not self._leads_to(box, producer)]

    def _leads_to(self, start: Mailbox, goal: Mailbox) -> bool:
        seen, reached = set(), [start]
        while reached:
            if (box := reached.pop()) is goal:
                return True
            if box not in seen:
                seen.add(box)
                reached += [*box.members, *(other for other in box.waits_for if other.full)]
                reached += [
                    called
                    for consumer in self._processes.consumers(box)
                    for called in self._called_by(consumer)
                ]
        return False

    def is_blocked(self, box: Mailbox, depth: int = 0) -> bool:
        """Whether this mailbox's mail will wait until an operator acts."""
        if box.is_stopped or box.paused:
            return True
        return depth < 100 and any(self.is_blocked(other, depth + 1) for other in self.held_back(box))
