"""An approval is two steps of the message that waits for it: the question, and then the answer."""

from __future__ import annotations

import re

ASKED = re.compile(r"approval:([0-9a-f]{12}):asked")
MAX_NOTE_CHARS = 10_000


def asked_step(approval_id: str) -> str:
    return f"approval:{approval_id}:asked"


def answer_step(approval_id: str) -> str:
    return f"approval:{approval_id}:answer"


def signal(message_id: str) -> str:
    """One for all its approvals, so that a message with several open is woken by any answer."""
    return f"approval:{message_id}"
