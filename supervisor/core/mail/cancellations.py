"""Cancelling a message: withdrawn if it waits, stopped if it runs, and with it the calls that it has made."""

from __future__ import annotations

from functools import partial

from ....protocols.envelope import Envelope
from ..processes.process import Process
from ..processes.process_table import ProcessTable
from . import streams
from .messages import FINISHED_STEP, MessageTable
from .remote_mailbox import RemoteMailbox
from .retries import Retries

_GRACE_S = 0.05
_STEP_PATIENCE_S = 600.0
"""For a step that may not be repeated, if its handler has no deadline."""


class Cancellations:
    def __init__(self, messages: MessageTable, process_table: ProcessTable, attempts: Retries) -> None:
        self._retries = attempts
        self._messages = messages
        self._turn = messages.turn
        self._journal = messages.journal
        self._process_table = process_table

    def cancel(self, message_id: str) -> bool:
        """False if the message has ended already."""
        messages = self._messages
        lookup = self._journal.lookup()
        envelope = messages.find(message_id, lookup)
        if envelope is None:
            return sum(map(self.cancel, lookup.copies_of(message_id))) > 0
        if FINISHED_STEP in messages.case(envelope.id).steps:
            return False
        box, calls = messages.home_of(envelope), messages.case(envelope.id).made
        assert box
        if messages.member and isinstance(box, RemoteMailbox):
            messages.member.outbound.recall(box, envelope)
        if (process := box.holder_of(envelope)) is None:
            self._cancel_soon(envelope.id, calls)  # first, so that it comes before the end of their helpers
            self._retries.end_cancelled(box, envelope)
        elif not messages.case(envelope.id).cancelled:
            # It may be about to finish, or be given back, and then nothing need be killed.
            messages.progress(envelope).cancelled = True
            messages.save_progress(envelope)
            stop_by = self._turn.now + (process.spec.handler_timeout_s or _STEP_PATIENCE_S)
            stop = partial(self._stop_work, process, envelope, calls, stop_by)
            is_stream = envelope.asked_id in messages.streams.open_streams
            grace_s = min(streams.GRACE_S, box.spec.shutdown_s) if is_stream else _GRACE_S
            self._turn.steady_timers.set(("cancel", envelope.id), self._turn.now + grace_s, stop)
        return True

    def cancel_own_call(self, process: Process, message_id: str) -> bool:
        """False unless a message that this process holds made that call, and it has not ended."""
        if (call := self._messages.pending.get(message_id)) is None:
            return False
        for held in process.held:
            case = self._messages.cases.get(held.id)
            # A call that has been forwarded has its forwarder for a parent.
            if held.id == call.parent_id or (case and message_id in case.made):
                return self.cancel(message_id)
        return False

    def own_mail(self, process: Process, message_id: str, *, cancel: bool) -> bool:
        """False unless that message waits in this process's mailbox."""
        envelope, case = self._messages.pending.get(message_id), self._messages.cases.get(message_id)
        if envelope is None or envelope.recipient != process.box.name or (case and case.cancelled):
            return False
        return not cancel or self.cancel(message_id)

    def restore_calls(self, cancelled: set[str]) -> None:
        """Tie each stored call to its maker again, or cancel it if its maker is one of `cancelled`."""
        messages, lookup = self._messages, self._journal.lookup()
        for asked_id, envelope in messages.pending.items():
            if not envelope.reply_to or asked_id != envelope.asked_id:
                continue
            call = envelope if asked_id == envelope.id else lookup.message(asked_id)  # before its forwards
            if call is None or (call.headers and call.headers.stream == "detached"):
                continue
            if call.parent_id in cancelled:
                self._cancel_soon(call.parent_id, {asked_id})
            elif call.parent_id in messages.pending:
                messages.case(call.parent_id).made.add(asked_id)

    def _stop_work(self, process: Process, envelope: Envelope, calls: set[str], stop_by: float) -> None:
        """A step that may not be repeated is left to finish first, with the calls that it makes."""
        if process.id in self._process_table.processes and any(held is envelope for held in process.held):
            if self._messages.case(envelope.id).unfinished_step and self._turn.now < stop_by:
                again = partial(self._stop_work, process, envelope, calls, stop_by)
                self._turn.steady_timers.set(("cancel", envelope.id), self._turn.now + _GRACE_S, again)
                return
            self._process_table.kill(process, "cancel")
        self._cancel_soon(envelope.id, calls)

    def _cancel_soon(self, caller: str, calls: set[str]) -> None:
        """From the timer queue, so that a long chain of calls takes no stack."""
        for call in sorted(calls):
            self._turn.steady_timers.set(
                ("cancel call", caller, call), self._turn.now, partial(self._cancel_call, call)
            )

    def _cancel_call(self, call: str) -> None:
        if call in self._messages.pending:
            self.cancel(call)
