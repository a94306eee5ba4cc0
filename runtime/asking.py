"""`ctx.approval`: ask a person, and park until they answer or the time is up."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from ..protocols import codec, frames
from ..protocols.approvals import answer_step, asked_step
from ..protocols.envelope import keyed_id
from ..protocols.errors import InvalidMessage, Park
from ..protocols.pipes import wire_text
from ..protocols.records import Decision

if TYPE_CHECKING:
    from .context import Context

MAX_DETAILS_BYTES = 2**20


def ask(ctx: Context, name: str, question: str, details: Any, timeout_s: float) -> Decision:
    data, life = codec.encode(details, "details"), ctx.message.sent_at
    if len(data) > MAX_DETAILS_BYTES:
        raise InvalidMessage("An approval's details may take 1 MiB. Give a summary, or a file's path.")
    about = {"question": wire_text(question), "details": codec.decode(data), "life": life}
    for number in itertools.count():
        approval_id = keyed_id(ctx.message.id, name, str(number))[:12]
        asked = ctx.step(
            asked_step(approval_id),
            lambda: about | {"actor": ctx.name, "asked_at": ctx.now(), "expires_at": ctx.now() + timeout_s},
        )
        decision = _decision(ctx, approval_id, asked)
        # A dead letter that is retried has a new `sent_at`. What was refused before that is asked again.
        if decision.approved or asked["life"] == life:
            break
    return decision


def _decision(ctx: Context, approval_id: str, asked: dict[str, Any]) -> Decision:
    step = answer_step(approval_id)
    if not ctx.has_step(step) and (left_s := asked["expires_at"] - ctx.now()) > 0:
        why = f"it waits for `bulkheads approve {approval_id}`: {asked['question']:.200}"
        raise Park(why, until=step, after_s=min(left_s, 1e8))

    def give_up() -> Any:
        """An answer may have come since this run began, and then that stands."""
        late = codec.encode(vars(Decision(False, timed_out=True)))
        return codec.decode(ctx._line.ask(frames.Decide(ctx.message.id, approval_id, late)).value)

    def record() -> None:
        waited_s = max(0.0, ctx.now() - asked["asked_at"])
        summary = vars(decision) | {"question": asked["question"][:300], "note": decision.note[:300]}
        ctx.record("approval", approval_id, duration_s=waited_s, **summary)

    decision = Decision(**ctx.step(step, give_up))
    ctx.step(f"approval:{approval_id}:recorded", record)
    return decision
