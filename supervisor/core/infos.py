"""Where pending messages stand, as `info` shows them."""

from __future__ import annotations

from itertools import islice
from typing import Any

from ...protocols.envelope import Envelope
from .mail.messages import MessageTable
from .mail.pending import MessageState
from .processes.process import Consumer


def running_ids(messages: MessageTable) -> list[str]:
    consumers = (each for process in messages.processes.all() for each in process.consumers.values())
    running = [envelope for consumer in consumers for envelope in _running_in(consumer)]
    return [e.id for e in running + [e for e in messages.joins.maps if not _due_at(messages, e)]]


def info(messages: MessageTable, message_id: str) -> dict[str, Any] | None:
    """The fields of a `MessageInfo`. None if it has ended, or waits in the journal alone."""
    if (envelope := messages.pending.get(message_id)) is None:
        return None
    state = messages.pending.find_state(envelope.id) or MessageState()
    reported = state.reported and (state.reported.done, state.reported.total, state.reported.note)
    fields = {
        "id": message_id,
        "recipient": envelope.recipient,
        "kind": envelope.kind,
        "attempts": envelope.attempt - 1,
        "sent_at": envelope.sent_at,
        "trace_id": envelope.trace_id,
        "progress": messages.joins.progress(envelope.id) or reported,
    }
    if state.progress and state.progress.parked is None and envelope.attempt > 1:
        fields["error"] = state.progress.last_error
    return fields | _phase(messages, envelope, state)


def _phase(messages: MessageTable, envelope: Envelope, state: MessageState) -> dict[str, Any]:
    tick, box = messages.tick, messages.mailboxes.home_of(envelope)
    if due_at := _due_at(messages, envelope):
        return {"state": "delayed", "next_try_at": due_at}
    if messages.joins.get(envelope.id):
        return {"state": "running", "started_at": envelope.sent_at}
    consumer = box and messages.processes.holder_of(box, envelope)
    if consumer and (state.reported or any(envelope is each for each in _running_in(consumer))):
        started_at = tick.wall - (tick.now - consumer.busy_since)
        return {"state": "running", "attempts": envelope.attempt, "started_at": started_at}
    if state.progress and state.progress.parked is not None:
        return {"state": "parked", "next_try_at": state.progress.retry_at or None}
    if box and (envelope.id in box.blocked or envelope.id in box.retrying):
        return {"state": "retrying", "next_try_at": max(state.next_try_at, tick.wall)}
    return {"state": "queued"}


def _due_at(messages: MessageTable, envelope: Envelope) -> float:
    """0 unless that is yet to come."""
    due_at = envelope.headers.due_at if envelope.headers else 0.0
    return due_at if due_at > messages.tick.wall else 0.0


def _running_in(consumer: Consumer) -> list[Envelope]:
    is_batch = bool(consumer.in_flight) and consumer.in_flight[0].kind in consumer.box.batches
    return list(islice(consumer.in_flight, None if is_batch else 1))
