"""What one run of a handler has used of its deadline and of its message's steps."""

from __future__ import annotations

import asyncio
import contextvars
import threading
from collections import Counter
from typing import Any

from bulkheads import Context, Reject, Retry

from . import cancelling
from .text import digest, steady

MAX_STEPS = 9_000
"""Of a message's 10,000. The rest are for the handler's own steps, and for waits."""
_SHARE = 0.5
_SHARE_ONCE = 0.9
"""A tool that must not repeat gets more of the deadline, since a kill inside it is a dead letter."""

within: contextvars.ContextVar[str] = contextvars.ContextVar("within", default="")
"""The step of the tool or the check that is running, which may itself `ask`."""

only_once: contextvars.ContextVar[bool] = contextvars.ContextVar("only_once", default=False)
"""A tool that must not repeat is running, and to leave the handler would begin it again."""

is_metered: contextvars.ContextVar[bool] = contextvars.ContextVar("is_metered", default=False)
"""An `Agent` is sending this request, so an `http_client` inside its `sdk_client` must let it by."""

_lock = threading.Lock()


class RunLimits:
    def __init__(self, ctx: Context) -> None:
        self.is_fresh = True
        """It has only replayed so far. To leave now would gain no time, and might never get further."""
        self.tasks: set[asyncio.Future[None]] = set()
        """One for each `aask` that is under way."""
        self.has_budget: bool | None = None
        """Whether the default one was listed, when this run last looked."""
        self.places: asyncio.Semaphore | None = None
        self._whole_s = ctx.time_left_s or 0.0
        self._names: Counter[str] = Counter()
        self._steps = self._tasks_numbered = 0

    def name(self, kind: str, about: Any) -> str:
        """By content and not by place, so that an `ask` that a later run skips leaves the others theirs."""
        name = f"{kind}:{digest(within.get(), steady(about))}"
        with _lock:
            self._names[name] += 1
            return f"{name}:{self._names[name]}"

    def take_steps(self, count: int, what: str) -> None:
        """Before the work is paid for, since a step that cannot be stored loses its result."""
        with _lock:
            if self._steps + count > MAX_STEPS:
                raise Reject(
                    f"{what} would take its message past {MAX_STEPS:,} steps. "
                    "Split the work into more messages.",
                    reason="step_limit",
                )
            self._steps += count

    def number_tasks(self, count: int) -> int:
        """The first of their numbers, by which a trace tells a task that is done again from another."""
        with _lock:
            self._tasks_numbered += count
            return self._tasks_numbered - count + 1

    def is_short(self, left_s: float | None, share: float) -> bool:
        return not self.is_fresh and left_s is not None and left_s < self._whole_s * share


def limits_of(ctx: Context) -> RunLimits:
    work = ctx._work("message")
    with _lock:
        work.notes = work.notes or {}
        if RunLimits not in work.notes:
            work.notes[RunLimits] = RunLimits(ctx)
        limits: RunLimits = work.notes[RunLimits]
        return limits


def need_time(ctx: Context, *, repeat: bool = True) -> None:
    """Before a request or a tool. Here a handler can leave for nothing, while a kill inside one loses it."""
    cancelling.check()
    if only_once.get():
        return
    if limits_of(ctx).is_short(ctx.time_left_s, _SHARE if repeat else _SHARE_ONCE):
        raise Retry("its deadline is too near to go on", after_s=0, charge=False, reason="waiting")
    ctx._check_stop("it was told to stop")
