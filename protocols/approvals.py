"""An approval is two steps of the message that waits for it: the question, and then the answer."""

from __future__ import annotations

import re

ASKED = re.compile(r"approval:([0-9a-f]{12}):asked")


def asked_step(approval_id: str) -> str:
    return f"approval:{approval_id}:asked"


def answer_step(approval_id: str) -> str:
    """It is also the signal that the message is parked until."""
    return f"approval:{approval_id}:answer"
