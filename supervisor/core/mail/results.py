"""The `Result` messages that `reply_to` asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from ....protocols.envelope import Envelope, Headers, Outcome, derived_id, is_derived_id
from ....protocols.frames import pack
from ....protocols.tracecontext import inherit

if TYPE_CHECKING:
    from .messages import MessageTable


def send_result(messages: MessageTable, to: tuple[str, str], outcome: Outcome, cause: Envelope) -> None:
    failure = outcome.failure
    result = {
        "correlation_id": outcome.id,
        "ok": failure is None,
        "value": msgspec.Raw(outcome.reply),  # never decoded here
        "reason": failure and failure.reason,
        "error": failure and failure.report,
    }
    message = messages.compose(*to, pack(result), cause)
    if is_derived_id(outcome.id):  # however often the send is repeated, each asker gets one
        message.id, message.headers = derived_id("result", outcome.id, *to), Headers(keyed=True)
    inherit(message, cause)
    messages.post([message])


def join(messages: MessageTable, repeat: Envelope) -> None:
    """See that a send that repeats an idempotency key gets the first one's result."""
    if not (repeat.headers and (to := repeat.headers.notify)):
        return
    if first := messages.pending.get(repeat.id):
        progress = messages.progress(first)
        if to not in progress.also_notify:
            progress.also_notify += (to,)
            messages.save_progress(first)
    elif outcome := messages.journal.kept_outcome(repeat.id, messages.turn.wall):
        send_result(messages, to, outcome, repeat)
