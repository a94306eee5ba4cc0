"""Those who wait for a message that they did not just send, and those who stop waiting."""

from __future__ import annotations

import math

from ....protocols.envelope import NO_REPLY, Envelope, Failure, Outcome
from ...journal.checksums import Damage
from ...journal.lookup import MessageLookup
from .messages import MessageTable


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


def join_call(messages: MessageTable, repeat: Envelope, unknown: Failure) -> None:
    """A call repeats an idempotency key, and so waits for the first message."""
    if (first := messages.pending.get(repeat.id)) and repeat.parent_id in messages.pending:
        calls = messages.pending.state(repeat.parent_id).calls
        calls[repeat.id] = None
        messages.mailboxes.note_new_wait()
        if (box := messages.mailboxes.home_of(first)) and (ring := messages.deadlocks.find_ring(box)):
            del calls[repeat.id]
            return messages.tick.reply(repeat.reply_to, Outcome(repeat.id, NO_REPLY, ring))
    tell_outcomes(messages, repeat.reply_to, [repeat.id], unknown)
    return None


def _outcome_or_wait(
    messages: MessageTable, identity: str, message_id: str, unknown: Failure, lookup: MessageLookup
) -> Outcome | None:
    envelope = messages.pending.get(message_id)
    if envelope is None:
        if outcome := messages.journal.kept_outcome(message_id, messages.tick.wall) or lookup.outcome(
            message_id
        ):
            return Outcome(message_id, outcome.reply, outcome.failure)
        envelope = messages.find(message_id, lookup)
    if envelope is None:
        return Outcome(message_id, NO_REPLY, unknown)
    if (identity, message_id) not in (waiters := messages.pending.state(envelope.id).waiters):
        waiters.append((identity, message_id))
    return None
