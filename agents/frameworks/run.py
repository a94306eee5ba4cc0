"""One run of a handler, as the calls that a framework makes in it share it.

A framework may catch any exception, or turn it into a message for the model. So when a call must leave the
handler, as to wait for a person, that is remembered: no other call begins, and the message ends that way
whatever the framework does next.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import itertools
import logging
import threading
from collections.abc import AsyncIterator, Iterator
from typing import Any

from bulkheads import Context, Reject, Retry

from ...protocols.errors import parks_made
from ...runtime.worker import step_effects
from ...runtime.worker.context import current_context
from ...runtime.worker.invocation import DeadLetterNow, numbered, open_work
from ...runtime.worker.steps import Unwind
from ..limits import limits_of
from ..waits import Waits
from .recording import RunRecording

log = logging.getLogger("bulkheads.agents")

REPLY = "reply:"
"""Begins the name of each step that holds a model's reply."""

_LONGEST_WAIT_S = 600.0
_UNUSED_SHOWN = 20
_is_inside: contextvars.ContextVar[bool] = contextvars.ContextVar("is_inside_call", default=False)
_lock = threading.Lock()


class FrameworkRun:
    def __init__(self, ctx: Context) -> None:
        self.ctx = ctx
        self.recording = RunRecording(ctx)
        self.errors: dict[str, Any] = {}
        """Of tools, by their steps. They are stored once a model has answered them."""
        self.numbers: dict[object, str] = {}
        self.applied: dict[tuple[int, str], int] = {}
        """For `RunData`: the order of the last change that was replayed in each field."""
        self._work = ctx._work("step")
        self._verdict: BaseException | None = None
        self._changed = ctx._sender.clock.condition("the calls that are running")
        self._running: list[int] = []
        self._named: set[str] = set()
        self._paid_scopes: set[str] = set()
        self._order = itertools.count(len(self._work.past.steps) if self._work.past else 0)
        self._work.at_end = self._report_unused

    @property
    def is_open(self) -> bool:
        return self._work.open

    def next_order(self) -> int:
        return next(self._order)

    def unclaimed(self, prefix: str) -> list[str]:
        """The stored steps that this run has not come to."""
        steps = list(self._work.past.steps) if self._work.past else []
        return [
            name for name in steps if name.startswith(prefix) and name not in self._named and _is_main(name)
        ]

    def name(self, about: str) -> str:
        """Numbered within the step that it is in."""
        if self._work.batch is not None:
            with self.leaving():
                raise Reject(
                    "a batch handler has no steps, so it cannot make durable calls. Use a plain one."
                )
        with _lock:
            self._named.add(name := numbered(self._work, about))
        limits_of(self.ctx)  # which notes the time that is left at the first call
        return name

    @contextlib.asynccontextmanager
    async def calling(self, waits: Waits) -> AsyncIterator[None]:
        """Around a call that is not replayed. If it must leave the handler, the others finish first."""
        thread, is_inside = threading.get_ident(), _is_inside.get()
        token = _is_inside.set(True)
        try:
            with self._changed:
                self._running.append(thread)
            try:
                with self.leaving():
                    if self._verdict:
                        raise Unwind
                    yield
            finally:
                with self._changed:
                    self._running.remove(thread)
                    self._changed.notify_all()
        except Unwind:
            if not is_inside:  # or it would wait for the call that it is in
                await self._let_others_finish(waits)
            raise
        finally:
            _is_inside.reset(token)

    @contextlib.contextmanager
    def leaving(self) -> Iterator[None]:
        try:
            yield
        except (Reject, Retry, DeadLetterNow) as verdict:
            self._verdict = self._verdict or verdict
            parks_made.get([]).append(self._verdict)
            raise Unwind from None

    async def _let_others_finish(self, waits: Waits) -> None:
        limit_s = min(self.ctx.time_left_s or _LONGEST_WAIT_S, _LONGEST_WAIT_S)
        if not waits.blocks:
            await self._changed.auntil(lambda: not self._running, limit_s)
        elif threading.get_ident() not in self._running and not asyncio._get_running_loop():
            self._changed.until(lambda: not self._running, limit_s)

    async def before_storing_reply(self, step: str, waits: Waits) -> None:
        """A tool's error is now part of the conversation, so a replay must give the same one."""
        self._paid_scopes.add(step.partition("@")[2])
        while self.errors:
            name, error = self.errors.popitem()
            await waits.keep(name, lambda: error)  # noqa: B023

    def _report_unused(self) -> None:
        """Those inside a step that was skipped are not missed, so only where a new reply was paid for."""
        if unused := [name for name in self.unclaimed(REPLY) if name.partition("@")[2] in self._paid_scopes]:
            text = (
                f"{len(unused):,} stored replies were not used, and new ones were paid for. If a prompt or a "
                "tool's result differs from run to run, as with a clock, make it in a step."
            )
            self.ctx.record("replay", "unused replies", steps=unused[:_UNUSED_SHOWN], error=text)
            log.warning("%s", text)


def _is_main(step: str) -> bool:
    """And not one that is kept beside it."""
    return "/" not in step and not step.endswith(step_effects.SUFFIX)


def current_run() -> FrameworkRun | None:
    """None outside a handler."""
    if (work := open_work()) is None:
        return None
    with _lock:
        work.notes = work.notes or {}
        if FrameworkRun not in work.notes:
            work.notes[FrameworkRun] = FrameworkRun(current_context.get())
        run: FrameworkRun = work.notes[FrameworkRun]
        return run
