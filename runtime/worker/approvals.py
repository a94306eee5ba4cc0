"""`ctx.approval`: ask a person, and park until they answer or the time is up."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from ...protocols import codec, frames
from ...protocols.approvals import answer_step, asked_step, signal
from ...protocols.control_frames import wire_text
from ...protocols.envelope import derived_id
from ...protocols.errors import InvalidMessage, Park
from ...protocols.records import Decision

if TYPE_CHECKING:
    from .context import Context

MAX_DETAILS_BYTES = 2**20
MAX_QUESTION_CHARS = 10_000


def encode_details(details: Any) -> bytes:
    """Without any class, since an approval is stored under these bytes, and a class may be renamed."""

    def bare(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: bare(part) for key, part in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(bare, value))
        return value

    return codec.encode(bare(codec.decode(codec.encode(details, "details"))))


def ask(ctx: Context, name: str, question: str, details: Any, timeout_s: float) -> Decision:
    """A retried dead letter has a new `sent_at`. What was refused or ran out before that is asked again."""
    data, life = encode_details(details), ctx.message.sent_at
    if len(data) > MAX_DETAILS_BYTES or len(question) > MAX_QUESTION_CHARS:
        raise InvalidMessage(
            f"An approval's question may have {MAX_QUESTION_CHARS:,} characters, and its details 1 MiB. "
            "Give a summary, or a file's path."
        )
    about = {"question": wire_text(question), "details": codec.decode(data), "actor": ctx.name}
    for number in itertools.count():
        approval_id = derived_id(ctx.message.id, str(name), str(number))[:12]
        asked = ctx.step(
            asked_step(approval_id),
            lambda: about | {"asked_at": ctx.now(), "expires_at": ctx.now() + timeout_s, "life": life},
        )
        decision = _decision(ctx, approval_id, asked)
        heard_in = _record(ctx, approval_id, asked, decision)
        ran_out_before = decision.timed_out and asked["life"] != life and asked["expires_at"] <= life
        if decision.approved or (heard_in == life and not ran_out_before):
            break
    return decision


def _decision(ctx: Context, approval_id: str, asked: dict[str, Any]) -> Decision:
    def fetch() -> Any:
        """From the node, which may have had an answer since this run began, and lets the first one stand."""
        left_s = asked["expires_at"] - ctx.now()
        offer = b"" if left_s > 0 else codec.encode(vars(Decision(False, timed_out=True)))
        if answer := ctx._connection.ask(frames.Decide(ctx.message.id, approval_id, offer)).value:
            return codec.decode(answer)
        why = f"it waits for `bulkheads approve {approval_id}`: {asked['question']:.200}"
        raise Park(why, until=signal(ctx.message.id), after_s=min(max(left_s, 0.001), 1e8))

    return Decision(**ctx.step(answer_step(approval_id), fetch, keep_state=False))


def _record(ctx: Context, approval_id: str, asked: dict[str, Any], decision: Decision) -> float:
    """Once. Returns the `sent_at` that the message had then."""

    def record() -> float:
        texts = {"question": asked["question"], "note": decision.note, "by": decision.by}
        summary = vars(decision) | {key: text[:300] for key, text in texts.items()}
        ctx.record("approval", approval_id, duration_s=max(0.0, ctx.now() - asked["asked_at"]), **summary)
        return ctx.message.sent_at

    return ctx.step(f"approval:{approval_id}:recorded", record)
