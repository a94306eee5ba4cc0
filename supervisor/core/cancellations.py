"""Cancelling a message: withdrawn if it waits, stopped if it runs, and with it the calls that it has made."""

from __future__ import annotations

from functools import partial

from ...protocols.envelope import Envelope
from . import streams
from .attempts import Attempts
from .crew import Crew
from .office import FINISHED_STEP, Office
from .outpost import Outpost
from .process import Process

_GRACE_S = 0.05
_STEP_PATIENCE_S = 600.0
"""For a step that may not be repeated, if its handler has no deadline."""


class Cancellations:
    def __init__(self, office: Office, crew: Crew, attempts: Attempts) -> None:
        self._attempts = attempts
        self._office = office
        self._turn = office.turn
        self._journal = office.journal
        self._crew = crew

    def cancel(self, message_id: str) -> bool:
        """False if the message has ended already."""
        office = self._office
        finder = self._journal.finder()
        envelope = office.find(message_id, finder)
        if envelope is None:
            return sum(map(self.cancel, finder.copies_of(message_id))) > 0
        if FINISHED_STEP in office.case(envelope.id).steps:
            return False
        box, calls = office.home_of(envelope), office.case(envelope.id).made
        assert box
        if office.exchange and isinstance(box, Outpost):
            office.exchange.outbound.recall(box, envelope)
        if (process := box.holder_of(envelope)) is None:
            self._cancel_soon(envelope.id, calls)  # first, so that it comes before the end of their helpers
            self._attempts.end_cancelled(box, envelope)
        elif not office.case(envelope.id).cancelled:
            # It may be about to finish, or be given back, and then nothing need be killed.
            office.progress(envelope).cancelled = True
            office.save_progress(envelope)
            stop_by = self._turn.now + (process.spec.handler_timeout_s or _STEP_PATIENCE_S)
            stop = partial(self._stop_work, process, envelope, calls, stop_by)
            is_stream = envelope.asked_id in office.streams.outlets
            grace_s = min(streams.GRACE_S, box.spec.shutdown_s) if is_stream else _GRACE_S
            self._turn.agenda.set(("cancel", envelope.id), self._turn.now + grace_s, stop)
        return True

    def cancel_own_call(self, process: Process, message_id: str) -> bool:
        """False unless a message that this process holds made that call, and it has not ended."""
        if (call := self._office.pending.get(message_id)) is None:
            return False
        for held in process.held:
            case = self._office.cases.get(held.id)
            # A call that has been forwarded has its forwarder for a parent.
            if held.id == call.parent_id or (case and message_id in case.made):
                return self.cancel(message_id)
        return False

    def own_mail(self, process: Process, message_id: str, *, cancel: bool) -> bool:
        """False unless that message waits in this process's mailbox."""
        envelope, case = self._office.pending.get(message_id), self._office.cases.get(message_id)
        if envelope is None or envelope.recipient != process.box.name or (case and case.cancelled):
            return False
        return not cancel or self.cancel(message_id)

    def restore_calls(self, cancelled: set[str]) -> None:
        """Tie each stored call to its maker again, or cancel it if its maker is one of `cancelled`."""
        office, finder = self._office, self._journal.finder()
        for asked_id, envelope in office.pending.items():
            if not envelope.reply_to or asked_id != envelope.asked_id:
                continue
            call = envelope if asked_id == envelope.id else finder.message(asked_id)  # before its forwards
            if call is None or (call.terms and call.terms.stream == "detached"):
                continue
            if call.parent_id in cancelled:
                self._cancel_soon(call.parent_id, {asked_id})
            elif call.parent_id in office.pending:
                office.case(call.parent_id).made.add(asked_id)

    def _stop_work(self, process: Process, envelope: Envelope, calls: set[str], stop_by: float) -> None:
        """A step that may not be repeated is left to finish first, with the calls that it makes."""
        if process.id in self._crew.processes and any(held is envelope for held in process.held):
            if self._office.case(envelope.id).unfinished_step and self._turn.now < stop_by:
                again = partial(self._stop_work, process, envelope, calls, stop_by)
                self._turn.agenda.set(("cancel", envelope.id), self._turn.now + _GRACE_S, again)
                return
            self._crew.kill(process, "cancel")
        self._cancel_soon(envelope.id, calls)

    def _cancel_soon(self, caller: str, calls: set[str]) -> None:
        """From the agenda, so that a long chain of calls takes no stack."""
        for call in sorted(calls):
            self._turn.agenda.set(
                ("cancel call", caller, call), self._turn.now, partial(self._cancel_call, call)
            )

    def _cancel_call(self, call: str) -> None:
        if call in self._office.pending:
            self.cancel(call)
