"""Those who wait for a message that they did not just send, and those who stop waiting."""

from __future__ import annotations

from ...protocols.envelope import NO_REPLY, Envelope, Failure, Outcome
from ..journal.finder import Finder
from . import waits
from .office import Office


def tell_outcomes(office: Office, identity: str, ids: list[str], unknown: Failure) -> None:
    """Tell a socket how each message ended, now or when it does."""
    finder = office.journal.finder()
    for message_id in ids:
        _tell_outcome(office, identity, message_id, unknown, finder)


def join_call(office: Office, repeat: Envelope, unknown: Failure) -> None:
    """A call repeats an idempotency key, and so waits for the first message."""
    if (first := office.pending.get(repeat.id)) and repeat.parent_id in office.pending:
        calls = office.case(repeat.parent_id).calls
        calls[repeat.id] = None
        office.note_new_wait()
        if (box := office.home_of(first)) and (ring := waits.deadlock(office, box)):
            del calls[repeat.id]
            return office.turn.reply(repeat.reply_to, Outcome(repeat.id, NO_REPLY, ring))
    return tell_outcomes(office, repeat.reply_to, [repeat.id], unknown)


def forget_waiter(office: Office, origin: str, message_id: str) -> None:
    """A caller has stopped waiting, so its call is part of no deadlock."""
    office.streams.leave(origin, message_id)
    if envelope := office.pending.get(message_id):
        if case := office.cases.get(envelope.id):
            case.waiters = [waiter for waiter in case.waiters if not waiter[0].startswith(origin)]
        if caller := office.cases.get(envelope.parent_id):
            caller.calls.pop(message_id, None)


def _tell_outcome(office: Office, identity: str, message_id: str, unknown: Failure, finder: Finder) -> None:
    envelope = office.pending.get(message_id)
    if envelope is None:
        if outcome := office.journal.kept_outcome(message_id, office.turn.wall) or finder.outcome(message_id):
            return office.turn.reply(identity, Outcome(message_id, outcome.reply, outcome.failure))
        envelope = office.find(message_id, finder)
    if envelope is None:
        office.turn.reply(identity, Outcome(message_id, NO_REPLY, unknown))
    elif (identity, message_id) not in (waiters := office.case(envelope.id).waiters):
        waiters.append((identity, message_id))
    return None
