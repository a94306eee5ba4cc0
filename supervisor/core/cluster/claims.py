"""A pool's job may run on two nodes. Only the run that first claims it on the server has its output seen.

A run that has output is stored as a step of its message, which waits in no mailbox for the verdict.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec
from msgspec import Struct

from ....protocols import frames, parcels
from ....protocols.addresses import node_of
from ....protocols.envelope import NO_REPLY, Envelope, Outcome, keyed_id
from ....protocols.parcels import BRIDGE
from ...journal.format import Ending, EndState
from ..office import FINISHED_STEP, Office


class Finished(Struct):
    """The journal stores it, so fields are only added, and with a default."""

    recipient: str
    started_at: float
    duration_s: float
    reply: bytes
    output: list[Envelope]


_unpack = msgspec.msgpack.Decoder(Finished).decode


class Claims:
    """`on_done` is told of a job whose loan is over, though its sender hears nothing from here."""

    def __init__(self, office: Office, on_done: Callable[[list[Outcome]], None]) -> None:
        self._office = office
        self._on_done = on_done
        self.held: dict[str, tuple[Envelope, Finished]] = {}
        self._unasked: list[str] = []

    def is_needed(self, envelope: Envelope) -> bool:
        """Whether it came through a work queue."""
        case = self._office.cases.get(envelope.id)
        return bool((envelope.terms and envelope.terms.pooled) or (case and case.is_lent))

    def hold(self, envelope: Envelope, finished: Finished) -> None:
        office = self._office
        office.case(envelope.id).steps[FINISHED_STEP] = data = frames.pack(finished)
        office.journal.save_step(envelope.id, FINISHED_STEP, data)
        office.turn.calendar.drop(("ttl", envelope.id))
        self.held[envelope.id] = envelope, finished
        self._unasked.append(envelope.id)

    def restore(self, envelope: Envelope, stored: bytes) -> None:
        office, finished = self._office, _unpack(stored)
        envelope.recipient = finished.recipient
        office.pending[envelope.id] = office.pending[envelope.asked_id] = envelope
        if envelope.terms and envelope.terms.pooled and not envelope.reply_to:
            office.case(envelope.id).waiters.append((f"{BRIDGE}{node_of(envelope.sender)}", envelope.id))
        self.held[envelope.id] = envelope, finished

    def start_over(self) -> None:
        self._unasked = list(self.held)

    def ask(self, session: str) -> None:
        """A run is known by the id of its first output, so that to ask again gives the same verdict."""
        claims = [
            parcels.Claim(message_id, keyed_id(message_id, str(found[0].sent_at)), found[1].output[0].id)
            for message_id in self._unasked
            if (found := self.held.get(message_id))
        ]
        self._unasked = []
        if claims:
            self._office.turn.held.append((BRIDGE, parcels.MakeClaims(session, claims)))

    def settle(self, verdicts: dict[str, bool]) -> None:
        for message_id, has_won in verdicts.items():
            if found := self.held.pop(message_id, None):
                self._end(*found, has_won=has_won)

    def _end(self, envelope: Envelope, finished: Finished, *, has_won: bool) -> None:
        """A run that lost still replies, since the winner may die before it can."""
        office, reply = self._office, finished.reply
        forward = next((sent for sent in finished.output if sent.terms and sent.terms.answers), None)
        if envelope.serial:
            state: EndState = "forwarded" if forward else "handled"
            times, replies = (
                (finished.started_at, [finished.duration_s]),
                {} if reply == NO_REPLY else {0: reply},
            )
            office.journal.end(Ending(finished.recipient, state, [envelope.serial], *times, replies))
        elif box := office.boxes.get(finished.recipient):
            box.unstored[0] += 1
        case = office.close(envelope, None if forward else Outcome(envelope.asked_id, reply))
        if has_won:
            if forward and case:
                office.case(forward.id).waiters = case.waiters
            office.post(finished.output)
        elif forward:
            office.pending.pop(envelope.asked_id, None)
            self._on_done([Outcome(envelope.id)])
