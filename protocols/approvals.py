"""An approval is two steps of the message that waits for it: the question, and then the answer."""

from __future__ import annotations

import re
import time

from .records import Approval, Decision

ASKED = re.compile(r"approval:([0-9a-f]{12}):asked")
MAX_NOTE_CHARS = 10_000


def asked_step(approval_id: str) -> str:
    return f"approval:{approval_id}:asked"


def answer_step(approval_id: str) -> str:
    return f"approval:{approval_id}:answer"


def signal(message_id: str) -> str:
    """One for all its approvals, so that a message with several open is woken by any answer."""
    return f"approval:{message_id}"


def outcome_of(decision: Decision) -> str:
    return "timed out" if decision.timed_out else "approved" if decision.approved else "rejected"


def answer_text(approval: Approval) -> str:
    """For whoever comes second."""
    decision = approval.decision
    assert decision is not None
    at = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(approval.answered_at))
    what = "timed out" if decision.timed_out else f"was {outcome_of(decision)}"
    by, note = f" by {decision.by}" * bool(decision.by), f" The note: {decision.note}" * bool(decision.note)
    return f"The approval {approval.id} {what}{by} at {at}, and that stands.{note}"
