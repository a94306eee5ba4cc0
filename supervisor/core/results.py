"""The `Result` messages that `reply_to` asks for."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from ...protocols.envelope import Envelope, Outcome, Terms, is_keyed_id, keyed_id
from ...protocols.frames import pack
from ...protocols.tracecontext import inherit

if TYPE_CHECKING:
    from .office import Office


def send_result(office: Office, to: tuple[str, str], outcome: Outcome, cause: Envelope) -> None:
    failure = outcome.failure
    result = {
        "correlation_id": outcome.id,
        "ok": failure is None,
        "value": msgspec.Raw(outcome.reply),  # never decoded here
        "reason": failure and failure.reason,
        "error": failure and failure.report,
    }
    message = office.compose(*to, pack(result), cause)
    if is_keyed_id(outcome.id):  # however often the send is repeated, each asker gets one
        message.id, message.terms = keyed_id("result", outcome.id, *to), Terms(keyed=True)
    inherit(message, cause)
    office.post([message])


def join(office: Office, repeat: Envelope) -> None:
    """See that a send that repeats an idempotency key gets the first one's result."""
    if not (repeat.terms and (to := repeat.terms.notify)):
        return
    if first := office.pending.get(repeat.id):
        progress = office.progress(first)
        if to not in progress.also_notify:
            progress.also_notify += (to,)
            office.save_progress(first)
    elif outcome := office.journal.kept_outcome(repeat.id, office.turn.wall):
        send_result(office, to, outcome, repeat)
