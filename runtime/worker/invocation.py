"""One run of a handler, and how code that it calls finds it."""

from __future__ import annotations

import asyncio
import concurrent.futures
from asyncio import CancelledError
from collections import Counter
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from typing import Any, TypeVar

from msgspec import Struct

from ...protocols import frames
from ...protocols.envelope import Envelope, Failure, derived_id
from ...protocols.records import Message
from . import step_effects
from .step_effects import StepEffects, active_steps

T = TypeVar("T")


class DeadLetterNow(BaseException):
    """Dead-letters the message. It is not an `Exception`, so a handler's own catch-all lets it by."""

    def __init__(self, failure: Failure) -> None:
        self.failure = failure


class Invocation(Struct, gc=False):
    """One run of a handler, and all that it has asked for. None of it takes effect unless it succeeds."""

    envelope: Envelope
    began_at: float
    open: bool = True
    batch: list[Envelope] | None = None
    past: frames.PriorAttempts | None = None
    message: Message | None = None
    counts: Counter[str] | None = None
    """How often this run has asked for each sleep and approval."""
    resent: set[str] | None = None
    """The ids of what this run has sent again for the steps that it skipped."""
    failed: dict[str, StepEffects] | None = None
    """What each step had done when it raised."""
    reported: tuple[float, frames.ReportProgress] | None = None
    """Its progress as the node last heard it, and when."""
    unheard: bool = False
    """The caller that streamed it has detached."""
    items_ahead: int = 0
    bytes_ahead: int = 0
    """What it has emitted since its reader last caught up."""
    awaits_map: bool = False
    interrupted: bool = False
    has_heard: bool = False
    task: Any = None
    """The task that runs it, for only as long as one does: this is not collected as part of a cycle."""
    notes: dict[Any, Any] | None = None
    """For what is built on actors, and keeps something for each run."""
    at_end: Callable[[], None] | None = None
    has_effects: bool = False
    """Any of the fields below is set."""
    output: list[Envelope] | None = None
    effects: list[frames.Effect] | None = None
    state: bytes | None = None
    forwarded: bool = False
    stops: bool = False

    @property
    def steps(self) -> dict[str, bytes | None]:
        self.past = self.past or frames.PriorAttempts(None, {})
        return self.past.steps

    def check_interrupted(self) -> None:
        """A handler in a thread is interrupted when it next needs its `ctx`."""
        if self.interrupted and not self.has_heard:
            self.has_heard = True
            raise CancelledError

    def run_on(self, loop: asyncio.AbstractEventLoop, code: Callable[[], Awaitable[T]]) -> T:
        """From a handler's thread. An interruption meanwhile cancels that code."""

        async def run() -> T:
            self.check_interrupted()
            self.task = asyncio.current_task()
            try:
                return await code()
            finally:
                self.task = None

        try:
            return asyncio.run_coroutine_threadsafe(run(), loop).result()
        except concurrent.futures.CancelledError:
            raise CancelledError from None

    def end_notes(self) -> None:
        """They may refer to this, which is not collected as part of a cycle."""
        at_end, self.at_end = self.at_end, None
        if at_end:
            at_end()

    def defer(self, effect: frames.Effect) -> None:
        self.effects, self.has_effects = [*(self.effects or ()), effect], True
        for step in active_steps.get():
            step.effects.append(effect)


current_invocation: ContextVar[Invocation | None] = ContextVar("bulkheads_work", default=None)
"""Tasks and the jobs of thread pools inherit it. Plain threads do not, so what they send goes out at once."""

is_pool_job: ContextVar[bool] = ContextVar("bulkheads_pool_job", default=False)

current_key: ContextVar[str] = ContextVar("bulkheads_key", default="")
"""In a process that keys share, the address of the one whose code this is."""


def open_work() -> Invocation | None:
    work = current_invocation.get()
    return work if work and work.open else None


def scoped(name: str) -> str:
    scope = step_effects.scope.get()
    return f"{name}@{derived_id(*scope[0])[:16]}" if scope else name


def numbered(work: Invocation, name: str) -> str:
    """Counted within its step. A finished step is skipped, which must not shift what comes after it."""
    work.counts = work.counts or Counter()
    scope = step_effects.scope.get()
    counts = scope[1] if scope else work.counts
    counts[name] += 1
    return scoped(f"{name}:{counts[name]}")
