"""Cancelling a message: withdrawn if it waits, stopped if it runs, and with it the calls that it has made."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from ....protocols.envelope import HELD_JOIN, Envelope
from ..processes.process import Consumer, Process
from ..processes.process_table import ProcessTable
from ..processes.shared import SharedProcesses
from . import streams
from .mailbox import Mailbox
from .messages import CANCELLED, MessageTable
from .pending import FINISHED_STEP
from .remote_mailbox import RemoteMailbox
from .retries import Retries

_GRACE_S = 0.05
_STEP_PATIENCE_S = 600.0
"""For a step that may not be repeated, if its handler has no deadline."""


class Cancellations:
    def __init__(
        self, messages: MessageTable, process_table: ProcessTable, shared: SharedProcesses, retries: Retries
    ) -> None:
        self._retries = retries
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._journal = messages.journal
        self._process_table, self._shared = process_table, shared

    def cancel(self, message_id: str, *, at_once: bool = False) -> bool:
        """False if the message has ended already."""
        messages = self._messages
        envelope = self._pending.get(message_id) or messages.find(message_id, self._journal.lookup())
        if envelope is None:
            return sum(map(self.cancel, self._journal.lookup().copies_of(message_id))) > 0
        if FINISHED_STEP in self._pending.state(envelope.id).steps:
            return False
        box, calls = self._mailboxes.home_of(envelope), self._pending.state(envelope.id).made
        if messages.joins.get(envelope.id):
            messages.end_unhandled(envelope, "cancelled", CANCELLED)
            for item in sorted(calls):
                self._cancel_call(item)
            return True
        assert box
        if isinstance(box, RemoteMailbox):
            self._mailboxes.cluster.recall(box, envelope)
        if (consumer := messages.processes.holder_of(box, envelope)) is None:
            self._cancel_soon(envelope.id, calls)  # first, so that it comes before the end of their helpers
            self._retries.end_cancelled(box, envelope)
        elif not self._pending.state(envelope.id).cancelled:
            # It may be about to finish, or be given back, and then nothing need be killed.
            self._pending.progress(envelope).cancelled = True
            self._pending.save_progress(envelope)
            stop_by = self._tick.now + (consumer.process.allowed_s(envelope) or _STEP_PATIENCE_S)
            stop = partial(self._stop_work, consumer, envelope, calls, stop_by)
            is_stream = envelope.asked_id in messages.streams.open_streams
            grace_s = min(streams.GRACE_S, box.spec.shutdown_s) if is_stream and not at_once else _GRACE_S
            consumer.is_given_time = at_once
            self._tick.steady_timers.set(("cancel", envelope.id), self._tick.now + grace_s, stop)
        return True

    def interrupt(self) -> None:
        """Cancel the answers that are ahead of interrupting mail.

        An agent stores its user's message before it asks its model, so that is never lost.
        """
        messages = self._messages
        for box, waiting in list(messages.interrupting.items()):
            running = next(iter(messages.processes.held(box)), None)
            state = running and self._pending.find_state(running.id)
            if running is waiting or waiting.id not in self._pending or waiting.id in box.later:
                del messages.interrupting[box]
            elif running and state and state.is_answering and running.sent_at <= waiting.sent_at:
                self.cancel(running.id, at_once=True)

    def cancel_own_call(self, process: Process, message_id: str) -> bool:
        """False unless a message that this process holds made that call, and it has not ended."""
        if (call := self._pending.get(message_id)) is None:
            return False
        if process.holder_of(call.parent_id):
            return self.cancel(message_id)
        for held in (held for consumer in process.consumers.values() for held in consumer.in_flight):
            state = self._pending.find_state(held.id)
            # A call that has been forwarded has its forwarder for a parent.
            if state and message_id in state.made:
                return self.cancel(message_id)
        return False

    def own_mail(self, box: Mailbox, message_id: str, *, cancel: bool) -> bool:
        """False unless that message waits in this mailbox."""
        envelope, state = self._pending.get(message_id), self._pending.find_state(message_id)
        if envelope is None or envelope.recipient != box.name or (state and state.cancelled):
            return False
        return not cancel or self.cancel(message_id)

    def forget_waiter(self, origin: str, message_id: str) -> None:
        """A caller has stopped waiting, so its call is part of no deadlock."""
        self._leave_stream(origin, message_id)
        if envelope := self._pending.get(message_id):
            if state := self._pending.find_state(envelope.id):
                state.waiters = [waiter for waiter in state.waiters if not waiter[0].startswith(origin)]
            if envelope.reply_to != HELD_JOIN and (caller := self._pending.find_state(envelope.parent_id)):
                caller.calls.pop(message_id, None)

    def leave_streams(self, is_gone: Callable[[str], bool]) -> None:
        """`is_gone` is asked of each reader's origin."""
        for message_id, stream in list(self._messages.streams.open_streams.items()):
            if is_gone(stream.origin):
                self._leave_stream(stream.origin, message_id)

    def _leave_stream(self, origin: str, message_id: str) -> None:
        if self._messages.streams.leave(origin, message_id):
            self.cancel(message_id)

    def restore_calls(self, cancelled: set[str]) -> None:
        """Tie each stored call to its maker again, or cancel it if its maker is one of `cancelled`."""
        lookup = self._journal.lookup()
        for asked_id, envelope in self._pending.items():
            if not envelope.reply_to or asked_id != envelope.asked_id:
                continue
            call = envelope if asked_id == envelope.id else lookup.message(asked_id)  # before its forwards
            if call is None or (call.headers and call.headers.stream == "detached"):
                continue
            if call.parent_id in cancelled:
                self._cancel_soon(call.parent_id, {asked_id})
            elif call.parent_id in self._pending:
                self._pending.state(call.parent_id).made.add(asked_id)

    def _stop_work(self, consumer: Consumer, envelope: Envelope, calls: set[str], stop_by: float) -> None:
        """A step that may not be repeated is left to finish first, with the calls that it makes."""
        if any(held is envelope for held in consumer.in_flight):
            if self._pending.state(envelope.id).unfinished_step and self._tick.now < stop_by:
                again = partial(self._stop_work, consumer, envelope, calls, stop_by)
                self._tick.steady_timers.set(("cancel", envelope.id), self._tick.now + _GRACE_S, again)
                return
            if consumer.number:
                self._shared.interrupt(consumer, "cancel")
            else:
                self._process_table.kill(consumer.process, "cancel")
        self._cancel_soon(envelope.id, calls)

    def _cancel_soon(self, caller: str, calls: set[str]) -> None:
        """From the timer queue, so that a long chain of calls takes no stack."""
        for call in sorted(calls):
            self._tick.steady_timers.set(
                ("cancel call", caller, call), self._tick.now, partial(self._cancel_call, call)
            )

    def _cancel_call(self, call: str) -> None:
        if call in self._pending:
            self.cancel(call)
