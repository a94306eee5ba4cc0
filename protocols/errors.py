"""Every exception that bulkheads raises, and the three that handlers raise."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any


class BulkheadsError(Exception):
    """The base of every error that bulkheads raises."""


class StartFailed(BulkheadsError):
    """The tree did not come up. Nothing of it is left running."""


class InvalidSpec(StartFailed, ValueError):
    """A child, a supervisor or a TOML file is wrong, so nothing was started."""


class ReloadFailed(BulkheadsError):
    """The new code or tree was not taken up. The text says why, and what now runs."""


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
        remote_attributes: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(text)
        self.reason = reason
        self.remote_type = remote_type
        self.remote_text = remote_text
        self.remote_traceback = remote_traceback
        self.message_id = message_id
        self.remote_attributes = dict(remote_attributes or {})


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
    """Raise this in a handler to dead-letter the message now, with no crash and no retry.

    `reason` is what its dead letter and its caller's `CallFailed` will say.
    """

    reason = "rejected"

    def __init__(self, why: str = "", *, reason: str | None = None) -> None:
        super().__init__(why)
        if reason is not None:
            self.reason = _reason(reason)


class Retry(Exception):
    """Raise this in a handler to get the message again later, with no crash.

    It uses an attempt unless `charge` is false. Without `after_s`, the child's backoff applies.
    `reason` names the attempt in the trace, and the dead letter if this was the last attempt.
    """

    reason = "retries_exhausted"

    def __init__(
        self, why: str = "", *, after_s: float | None = None, charge: bool = True, reason: str | None = None
    ) -> None:
        if after_s is not None and not (isinstance(after_s, int | float) and 0 <= after_s < 1e9):
            raise ValueError(f"after_s={after_s!r} must be a number of seconds, 0 or more.")
        super().__init__(why)
        self.after_s = None if after_s is None else float(after_s)
        self.charge = bool(charge)
        if reason is not None or not charge:
            self.reason = _reason("retry" if reason is None else reason)


class Park(Retry):
    """Raise this in a handler to set the message aside until `wake(until)`, or for `after_s` at most.

    It leaves its lane, holds no process or deadline, uses no attempt, and then rejoins the tail.
    Once raised it holds, even if something catches it and the handler returns.
    It may come back early, so the handler must look again at what it waits for.
    """

    def __init__(self, why: str = "", *, until: str, after_s: float | None = None) -> None:
        if not (isinstance(until, str) and 0 < len(until) <= 255 and until.isprintable()):
            raise ValueError(f"until={until!r:.80} must name a signal, in 1 to 255 printable characters.")
        super().__init__(why, after_s=after_s, charge=False, reason="parked")
        self.until = str.__str__(until)
        if (made := parks_made.get(None)) is not None:
            made.append(self)


parks_made: ContextVar[list[BaseException]] = ContextVar("bulkheads_parks")
"""By the handler or the step that is running. One that was raised parks its message, whatever catches it.

Any other verdict that is added stands in the same way.
"""


def first_raised(parks: list[BaseException]) -> BaseException | None:
    """A catch-all `except`, or a framework's, may have hidden it or put another error in its place."""
    return next((park for park in parks if park.__traceback__), None)


def _reason(reason: str) -> str:
    if not (isinstance(reason, str) and re.fullmatch(r"[a-z][a-z0-9_]{0,63}", reason)):
        raise ValueError(f"reason={reason!r:.80} must be a short name, such as 'out_of_stock'.")
    return str.__str__(reason)


def suggest(value: Any, choices: Iterable[str]) -> str:
    """A sentence that names the nearest valid choice, or else lists a few."""
    choices = list(choices)
    if nearest := difflib.get_close_matches(str(value).strip().lower()[:200], choices, n=1):
        return f"Did you mean {nearest[0]!r}?"
    if not choices:
        return "There are none."
    return f"Choose from: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
