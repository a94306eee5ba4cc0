"""Those who wait for a message that they did not just send, and those who stop waiting."""

from __future__ import annotations

import math

from ....protocols import frames
from ....protocols.envelope import HELD_JOIN, JOIN, NO_REPLY, Envelope, Failure, Outcome
from ...journal.checksums import Damage
from ...journal.lookup import MessageLookup
from .messages import MessageTable

FORGOTTEN = Failure("interrupted", "the journal no longer has its outcome")
LOST = Failure("interrupted", "the supervisor process died, and this message was not durable")


def tell_outcomes(
    messages: MessageTable, identity: str, ids: list[str], unknown: Failure, *, most_bytes: float = math.inf
) -> list[str]:
    """Tell a socket how each message ended, now or when it does. Returns the ids that did not fit."""
    lookup = messages.journal.lookup()
    for place, message_id in enumerate(ids):
        if most_bytes <= 0:
            return ids[place:]
        try:
            outcome = _outcome_or_wait(messages, identity, message_id, unknown, lookup)
        except Damage as damage:
            text = f"its outcome in {messages.journal.path} is damaged ({damage})"
            outcome = Outcome(message_id, NO_REPLY, Failure("damaged", text))
        if outcome:
            messages.tick.reply(identity, outcome)
            most_bytes -= len(outcome.reply)
    return []


def join_call(messages: MessageTable, repeat: Envelope) -> None:
    """A call repeats an idempotency key, and so waits for the first message."""
    first = messages.pending.get(repeat.id)
    if first and repeat.keeps_waiting and repeat.parent_id in messages.pending:
        calls = messages.pending.state(repeat.parent_id).calls
        calls[repeat.id] = None
        messages.mailboxes.note_new_wait()
        if (box := messages.mailboxes.home_of(first)) and (ring := messages.deadlocks.find_ring(box)):
            del calls[repeat.id]
            return messages.tick.reply(repeat.reply_to, Outcome(repeat.id, NO_REPLY, ring))
    tell_outcomes(messages, repeat.reply_to, [repeat.id], FORGOTTEN)
    return None


def serve_join(
    messages: MessageTable, owner: Envelope, request: frames.Join
) -> tuple[bytes | None, str, bool]:
    joins, state = messages.joins, messages.pending.state(owner.id)
    if request.step not in state.steps and not joins.get(owner.id, request.step):
        joins.begin(owner, request.step, [envelope.id for envelope in request.mail])
        for envelope in request.mail:
            envelope.reply_to = HELD_JOIN if request.holds else JOIN
        for repeat in messages.post(request.mail):
            join_call(messages, repeat)
    joins.collect()
    if (join := joins.get(owner.id, request.step)) is None:
        return state.steps.get(request.step), "", False
    if request.holds and request.mail:  # an earlier run may have made them
        state.calls |= join.missing
    return None, next(reversed(join.missing)), all(map(messages.parking.is_parked, join.missing))


def resume_joins(messages: MessageTable) -> None:
    """After a restart. An item may have ended in one commit, and have been due to be noted in the next."""
    pending = ((item, messages.pending.get(item)) for item in messages.joins.missing)
    others = [item for item, found in pending if not (found and found.reply_to in (JOIN, HELD_JOIN))]
    tell_outcomes(messages, JOIN, others, LOST)


def _outcome_or_wait(
    messages: MessageTable, identity: str, message_id: str, unknown: Failure, lookup: MessageLookup
) -> Outcome | None:
    envelope = messages.pending.get(message_id)
    if envelope is None:
        if outcome := messages.journal.kept_outcome(message_id, messages.tick.wall) or lookup.outcome(
            message_id
        ):
            return outcome.under(message_id)
        envelope = messages.find(message_id, lookup)
    if envelope is None:
        return Outcome(message_id, NO_REPLY, unknown)
    if (identity, message_id) not in (waiters := messages.pending.state(envelope.id).waiters):
        waiters.append((identity, message_id))
    return None
