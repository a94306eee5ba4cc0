"""Those who wait for a message that they did not just send, and those who stop waiting."""

from __future__ import annotations

import math

from ...protocols.envelope import NO_REPLY, Envelope, Failure, Outcome
from ..journal.checksums import Damage
from ..journal.finder import Finder
from . import waits
from .office import Office


def tell_outcomes(
    office: Office, identity: str, ids: list[str], unknown: Failure, *, most_bytes: float = math.inf
) -> list[str]:
    """Tell a socket how each message ended, now or when it does. Returns the ids that did not fit."""
    finder = office.journal.finder()
    for place, message_id in enumerate(ids):
        if most_bytes <= 0:
            return ids[place:]
        try:
            outcome = _outcome_or_wait(office, identity, message_id, unknown, finder)
        except Damage as damage:
            text = f"its outcome in {office.journal.path} is damaged ({damage})"
            outcome = Outcome(message_id, NO_REPLY, Failure("damaged", text))
        if outcome:
            office.turn.reply(identity, outcome)
            most_bytes -= len(outcome.reply)
    return []


def join_call(office: Office, repeat: Envelope, unknown: Failure) -> None:
    """A call repeats an idempotency key, and so waits for the first message."""
    if (first := office.pending.get(repeat.id)) and repeat.parent_id in office.pending:
        calls = office.case(repeat.parent_id).calls
        calls[repeat.id] = None
        office.note_new_wait()
        if (box := office.home_of(first)) and (ring := waits.deadlock(office, box)):
            del calls[repeat.id]
            return office.turn.reply(repeat.reply_to, Outcome(repeat.id, NO_REPLY, ring))
    tell_outcomes(office, repeat.reply_to, [repeat.id], unknown)
    return None


def forget_waiter(office: Office, origin: str, message_id: str) -> None:
    """A caller has stopped waiting, so its call is part of no deadlock."""
    office.streams.leave(origin, message_id)
    if envelope := office.pending.get(message_id):
        if case := office.cases.get(envelope.id):
            case.waiters = [waiter for waiter in case.waiters if not waiter[0].startswith(origin)]
        if caller := office.cases.get(envelope.parent_id):
            caller.calls.pop(message_id, None)


def _outcome_or_wait(
    office: Office, identity: str, message_id: str, unknown: Failure, finder: Finder
) -> Outcome | None:
    envelope = office.pending.get(message_id)
    if envelope is None:
        if outcome := office.journal.kept_outcome(message_id, office.turn.wall) or finder.outcome(message_id):
            return Outcome(message_id, outcome.reply, outcome.failure)
        envelope = office.find(message_id, finder)
    if envelope is None:
        return Outcome(message_id, NO_REPLY, unknown)
    if (identity, message_id) not in (waiters := office.case(envelope.id).waiters):
        waiters.append((identity, message_id))
    return None
