"""A pool's job may run on two nodes. Only the run that first claims it on the server has its output seen.

A run that has output is stored as a step of its message, which waits in no mailbox for the verdict.
"""

from __future__ import annotations

from collections.abc import Callable

import msgspec
from msgspec import Struct

from ...protocols import cluster_frames, frames
from ...protocols.addresses import node_of
from ...protocols.cluster_frames import BRIDGE
from ...protocols.envelope import NO_REPLY, Envelope, Outcome, derived_id
from ..core.mail.messages import FINISHED_STEP, MessageTable
from ..journal.schema import Completion, EndState


class FinishedRun(Struct):
    """The journal stores it, so fields are only added, and with a default."""

    recipient: str
    started_at: float
    duration_s: float
    reply: bytes
    output: list[Envelope]


_unpack = msgspec.msgpack.Decoder(FinishedRun).decode


class Claims:
    """`on_done` is told of a job whose loan is over, though its sender hears nothing from here."""

    def __init__(self, messages: MessageTable, on_done: Callable[[list[Outcome]], None]) -> None:
        self._messages = messages
        self._on_done = on_done
        self.held: dict[str, tuple[Envelope, FinishedRun]] = {}
        self._unasked: list[str] = []

    def is_needed(self, envelope: Envelope) -> bool:
        """Whether it came through a work queue."""
        case = self._messages.cases.get(envelope.id)
        return bool((envelope.headers and envelope.headers.pooled) or (case and case.is_lent))

    def hold(self, envelope: Envelope, finished: FinishedRun) -> None:
        messages = self._messages
        messages.case(envelope.id).steps[FINISHED_STEP] = data = frames.pack(finished)
        messages.journal.save_step(envelope.id, FINISHED_STEP, data)
        messages.turn.wall_timers.drop(("ttl", envelope.id))
        self.held[envelope.id] = envelope, finished
        self._unasked.append(envelope.id)

    def restore(self, envelope: Envelope, stored: bytes) -> None:
        messages, finished = self._messages, _unpack(stored)
        envelope.recipient = finished.recipient
        messages.pending[envelope.id] = messages.pending[envelope.asked_id] = envelope
        if envelope.headers and envelope.headers.pooled and not envelope.reply_to:
            messages.case(envelope.id).waiters.append((f"{BRIDGE}{node_of(envelope.sender)}", envelope.id))
        self.held[envelope.id] = envelope, finished

    def start_over(self) -> None:
        self._unasked = list(self.held)

    def ask(self, session: str) -> None:
        """A run is known by the id of its first output, so that to ask again gives the same verdict."""
        claims = [
            cluster_frames.JobClaim(
                message_id, derived_id(message_id, str(found[0].sent_at)), found[1].output[0].id
            )
            for message_id in self._unasked
            if (found := self.held.get(message_id))
        ]
        self._unasked = []
        if claims:
            self._messages.turn.held.append((BRIDGE, cluster_frames.MakeClaims(session, claims)))

    def settle(self, verdicts: dict[str, bool]) -> None:
        for message_id, has_won in verdicts.items():
            if found := self.held.pop(message_id, None):
                self._end(*found, has_won=has_won)

    def _end(self, envelope: Envelope, finished: FinishedRun, *, has_won: bool) -> None:
        """A run that lost still replies, since the winner may die before it can."""
        messages, reply = self._messages, finished.reply
        forward = next((sent for sent in finished.output if sent.headers and sent.headers.answers), None)
        if envelope.serial:
            state: EndState = "forwarded" if forward else "handled"
            times, replies = (
                (finished.started_at, [finished.duration_s]),
                {} if reply == NO_REPLY else {0: reply},
            )
            messages.journal.end(Completion(finished.recipient, state, [envelope.serial], *times, replies))
        elif box := messages.boxes.get(finished.recipient):
            box.unstored[0] += 1
        case = messages.close(envelope, None if forward else Outcome(envelope.asked_id, reply))
        if has_won:
            if forward and case:
                messages.case(forward.id).waiters = case.waiters
            messages.post(finished.output)
        elif forward:
            messages.pending.pop(envelope.asked_id, None)
            self._on_done([Outcome(envelope.id)])
