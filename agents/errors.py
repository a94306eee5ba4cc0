"""How a task fails. A handler that lets one of these out gives its message that `reason`."""

from __future__ import annotations

import re
import traceback

from bulkheads import CallFailed, Reject, Retry

HALTS = frozenset(
    {"provider_error", "provider_spend_limit", "provider_down", "no_price", "no_budget"}
    | {"no_mcp_server", "no_mcp_tool"}
)
"""These are no fault of the task, whose conversation can go on once somebody has mended the cause."""


class AgentFailed(Retry):
    """This conversation went wrong. It uses an attempt, and the next one starts clean.

    `reason` is `context_limit`, `turn_limit`, `tool_loop`, `check_failed`, `invalid_output`, `refusal`,
    `empty_reply` or `truncated`.
    """

    def __init__(self, reason: str, why: str) -> None:
        super().__init__(why, reason=reason)


class ProviderRefused(Reject):
    """The request cannot succeed as it is, so it is not sent again. Finished turns stay stored.

    `reason` is `provider_error`, `provider_spend_limit` or `provider_down`.
    """


class DelegationFailed(Reject):
    """A task of a delegated group failed more often than `max_restarts` allows, or a redo cannot mend it."""

    reason = "delegation_failed"

    def __init__(self, why: str, *, index: int, cause: str) -> None:
        super().__init__(why)
        self.index = index
        """The task's place in its group."""
        self.cause = cause
        """The reason that the task ended with."""


class WorkflowFailed(Reject):
    """A run cannot finish. Its finished stages stay stored, so retrying its dead letter resumes it."""

    reason = "workflow_failed"

    def __init__(self, stage: str, cause: str, why: str) -> None:
        super().__init__(f"stage {stage!r} failed ({cause}): {why}")
        self.stage = stage
        self.cause = cause


def reason_of(error: CallFailed) -> str:
    """A group or a workflow that was halted names the cause in its text, and so halts its own parent."""
    is_relayed = error.reason in (DelegationFailed.reason, WorkflowFailed.reason)
    cause = re.search(r" failed \((\w+)\): ", error.remote_text) if is_relayed else None
    return cause[1] if cause and cause[1] in HALTS else error.reason


def drop_own_frames(error: Reject | Retry) -> None:
    """Before a bare `raise`. A failure that we name needs only the user's line, but theirs keeps it all."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").startswith("bulkheads."):
        error.__traceback__ = None
