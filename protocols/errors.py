"""Every exception that bulkheads raises, and the two that handlers raise."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any


class BulkheadsError(Exception):
    """The base of every error that bulkheads raises."""


class StartFailed(BulkheadsError):
    """The tree did not come up. Nothing of it is left running."""


class InvalidSpec(StartFailed, ValueError):
    """A child, a supervisor or a TOML file is wrong, so nothing was started."""


class InvalidMessage(BulkheadsError, ValueError):
    """The message was refused in the sender, and was not sent."""


class MailboxFull(BulkheadsError):
    """The recipient had no room in time. The message was not sent."""


class StorageFull(BulkheadsError):
    """The journal cannot be written, so the node accepts nothing until it can."""


class JournalError(BulkheadsError):
    """The journal is missing, damaged or of a newer format. It was left as it is."""


class NodeDown(BulkheadsError):
    """The node has stopped, has given up, or was never there."""


class UnknownMessage(BulkheadsError, LookupError):
    """No message, trace or dead letter has this id."""


class CallTimeout(BulkheadsError, TimeoutError):
    """The wait ended first. The outcome is unknown, and nothing was cancelled."""


class CallFailed(BulkheadsError):
    """The message ended without a reply. `reason` says how; the rest describes a remote exception."""

    def __init__(
        self,
        text: str,
        reason: str = "",
        remote_type: str = "",
        remote_text: str = "",
        remote_traceback: str = "",
        message_id: str = "",
    ) -> None:
        super().__init__(text)
        self.reason = reason
        self.remote_type = remote_type
        self.remote_text = remote_text
        self.remote_traceback = remote_traceback
        self.message_id = message_id


class UnknownActor(CallFailed):
    """No listed child has this name."""


class ChildError(BulkheadsError):
    """An operation on a child was refused.

    `reason` is `not_found`, `running`, `restarting`, `already_started`, `already_present`,
    `start_failed` or `supervisor_stopped`.
    """

    def __init__(self, text: str, reason: str = "") -> None:
        super().__init__(text)
        self.reason = reason


class Reject(Exception):
    """Raise this in a handler to dead-letter the message now, with no crash and no retry."""


class Retry(Exception):
    """Raise this in a handler to get the message again later, with no crash.

    It uses an attempt unless `charge` is false. Without `after_s`, the child's backoff applies.
    """

    def __init__(self, why: str = "", *, after_s: float | None = None, charge: bool = True) -> None:
        if after_s is not None and not (isinstance(after_s, int | float) and 0 <= after_s < 1e9):
            raise ValueError(f"after_s={after_s!r} must be a number of seconds, 0 or more.")
        super().__init__(why)
        self.after_s = None if after_s is None else float(after_s)
        self.charge = bool(charge)


def suggest(value: Any, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, or else lists a few."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(str(value).strip().lower()[:200], choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not choices:
        return "There are none."
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
