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
from ..core.mail.mailbox import Mailbox
from ..core.mail.messages import MessageTable
from ..core.mail.pending import FINISHED_STEP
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
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._on_done = on_done
        self.waiting: dict[str, tuple[Envelope, FinishedRun]] = {}
        self._unasked: list[str] = []

    def _is_needed(self, envelope: Envelope) -> bool:
        """Whether it came through a work queue."""
        state = self._pending.find_state(envelope.id)
        return bool((envelope.headers and envelope.headers.pooled) or (state and state.is_lent))

    def hold(self, box: Mailbox, done: list[Envelope], results: frames.Results) -> set[str]:
        """Take out of `results` the output of each job from a pool, and return the ids of those jobs.

        A batch's output belongs to no one of its jobs, and so stays.
        """
        claimed, began_at = set(), results.started_at
        output: dict[str, list[Envelope]] = {}
        for sent in results.output:
            output.setdefault(sent.parent_id, []).append(sent)
        for place, (envelope, duration_s) in enumerate(zip(done, results.durations_s, strict=True)):
            is_own = (
                envelope.id in output and place not in results.failures and envelope.kind not in box.batches
            )
            if is_own and self._is_needed(envelope):
                reply = results.replies.get(place, NO_REPLY)
                self._hold(envelope, FinishedRun(box.name, began_at, duration_s, reply, output[envelope.id]))
                claimed.add(envelope.id)
            began_at += duration_s
        results.output = [sent for sent in results.output if sent.parent_id not in claimed]
        return claimed

    def _hold(self, envelope: Envelope, finished: FinishedRun) -> None:
        messages = self._messages
        self._pending.state(envelope.id).steps[FINISHED_STEP] = data = frames.pack(finished)
        messages.journal.save_step(envelope.id, FINISHED_STEP, data)
        messages.tick.wall_timers.drop(("ttl", envelope.id))
        self.waiting[envelope.id] = envelope, finished
        self._unasked.append(envelope.id)

    def restore(self, envelope: Envelope, stored: bytes) -> None:
        _messages, finished = self._messages, _unpack(stored)
        envelope.recipient = finished.recipient
        self._pending.add(envelope)
        if envelope.headers and envelope.headers.pooled and not envelope.reply_to:
            self._pending.state(envelope.id).waiters.append(
                (f"{BRIDGE}{node_of(envelope.sender)}", envelope.id)
            )
        self.waiting[envelope.id] = envelope, finished

    def start_over(self) -> None:
        self._unasked = list(self.waiting)

    def ask(self, session: str) -> None:
        """A run is known by the id of its first output, so that to ask again gives the same verdict."""
        claims = [
            cluster_frames.JobClaim(
                message_id, derived_id(message_id, str(found[0].sent_at)), found[1].output[0].id
            )
            for message_id in self._unasked
            if (found := self.waiting.get(message_id))
        ]
        self._unasked = []
        if claims:
            self._messages.tick.held_frames.append((BRIDGE, cluster_frames.MakeClaims(session, claims)))

    def settle(self, verdicts: dict[str, bool]) -> None:
        for message_id, has_won in verdicts.items():
            if found := self.waiting.pop(message_id, None):
                self._end(*found, has_won=has_won)

    def _end(self, envelope: Envelope, finished: FinishedRun, *, has_won: bool) -> None:
        """A run that lost still replies, since the winner may die before it can."""
        messages, reply = self._messages, finished.reply
        forward = next((sent for sent in finished.output if sent.headers and sent.headers.answers), None)
        if envelope.serial:
            end_state: EndState = "forwarded" if forward else "handled"
            times, replies = (
                (finished.started_at, [finished.duration_s]),
                {} if reply == NO_REPLY else {0: reply},
            )
            messages.journal.end(
                Completion(finished.recipient, end_state, [envelope.serial], *times, replies)
            )
        elif box := self._mailboxes.get(finished.recipient):
            box.unstored[0] += 1
        state = messages.close(envelope, None if forward else Outcome(envelope.asked_id, reply))
        if has_won:
            if forward and state:
                self._pending.state(forward.id).waiters = state.waiters
            messages.post(finished.output)
        elif forward:
            self._pending.remove_alias(envelope.asked_id)
            self._on_done([Outcome(envelope.id)])
