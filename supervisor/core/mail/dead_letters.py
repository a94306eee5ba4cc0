"""What can be done with a dead letter: retry it, or purge it. Both read what the journal has committed."""

from __future__ import annotations

import msgspec

from ....protocols import frames, tracecontext
from ....protocols.envelope import DAMAGED, NO_REPLY, Failure, Headers, is_derived_id
from ....protocols.traces import EDIT
from ..sandbox_filter import is_still_forbidden
from .messages import MessageTable


def retry(messages: MessageTable, request: frames.RetryDeadLetter) -> Failure | None:
    journal, wall = messages.journal, messages.tick.wall
    old = journal.dead_letter(request.id)
    if old is None and (hop := journal.lookup().last_hop(request.id)):
        old = journal.dead_letter(hop.id)
    if old is None:
        where = " here and on the node that handled it" * bool(messages.mailboxes.cluster.name)
        text = f"No dead letter has the id {request.id!r}. See `bulkheads dlq list`{where}."
        return Failure("unknown_message", text)
    if old.asked_id in messages.pending:
        return Failure("running", f"A new message with the key of {old.id} is pending. Retry once it ends.")
    # Its caller has had an answer, and its time limits have passed.
    headers = old.headers and Headers(
        keyed=old.headers.keyed,
        topic=old.headers.topic,
        every_s=old.headers.every_s,
        cron=old.headers.cron,
        items=old.headers.items,
        notify=None if old.headers.items is None else old.headers.notify,
        replay_of=old.headers.replay_of,
        label=old.headers.label,
        answers=old.headers.answers,
        published=old.headers.published,
        forbidden=old.headers.forbidden if is_still_forbidden(messages, old) else "",
    )
    # Handlers know a retry by its new `sent_at`, and a harness's clock may not have moved.
    sent_at = wall if wall > old.sent_at else old.sent_at + 1e-6
    new = msgspec.structs.replace(old, reply_to="", headers=headers, attempt=1, serial=0, sent_at=sent_at)
    if request.payload is not None:
        new.payload, new.version = request.payload, request.version
        if new.payload != old.payload:
            before = frames.pack({"before": msgspec.Raw(old.payload or NO_REPLY)})
            journal.record_activity(old, frames.RecordActivity(old.id, *EDIT, wall, 0.0, before))
    elif not old.version:
        new.headers = msgspec.structs.replace(headers or Headers(), born_at=old.born_at)
    tracecontext.hang(new, old)
    journal.remove_dead_letter(old.id)
    messages.dead_letters -= 1
    if is_derived_id(old.asked_id):
        journal.keep_outcome(old.asked_id, None, old, wall)
    if steps := journal.steps(old.id):
        # Whoever retries it has decided that a step whose outcome is unknown may run again.
        unknown = {name.partition("\t")[0] for name, value in steps.items() if value == DAMAGED}
        messages.pending.state(old.id).steps = {
            name: value
            for name, value in steps.items()
            if value is not None and name.partition("\t")[0] not in unknown
        }
        for name in steps.keys() - messages.pending.state(old.id).steps.keys():
            journal.drop_steps(old.id, name)
    messages.post([new])
    return None


def purge(messages: MessageTable, ids: list[str]) -> int:
    found = [message_id for message_id in dict.fromkeys(ids) if messages.journal.dead_letter(message_id)]
    for message_id in found:
        messages.journal.remove_dead_letter(message_id)
        messages.journal.drop_steps(message_id)
    messages.dead_letters -= len(found)
    return len(found)
