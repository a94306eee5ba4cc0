"""The two ways in which a task waits: `ask` blocks its thread, and `aask` gives way to its event loop.

An agent's loop is written once, as coroutines. Where `blocks` is set none of them ever suspends, so `run_now`
can run them with no event loop.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from bulkheads import Context, Decision, Status

from ..runtime.client.waiting import run_now
from . import cancelling

T = TypeVar("T")


@dataclass(frozen=True)
class Waits:
    ctx: Context
    blocks: bool

    async def step(
        self, name: str, work: Callable[[], Awaitable[T]], *, repeat: bool = True, keep_state: bool = False
    ) -> T:
        if self.blocks:
            return self.ctx.step(name, lambda: run_now(work()), repeat=repeat, keep_state=keep_state)
        return await self.ctx.astep(name, work, repeat=repeat, keep_state=keep_state)

    async def keep(self, name: str, make: Callable[[], T]) -> T:
        """A step whose function waits for nothing."""

        async def work() -> T:
            return make()

        return await self.step(name, work)

    async def in_thread(self, work: Callable[[], T]) -> T:
        """For code that blocks."""
        return work() if self.blocks else await cancelling.in_thread(work)

    async def to_the_end(self, work: Awaitable[T]) -> T:
        """A cancellation is put off until it is done."""
        if self.blocks:
            with cancelling.put_off():
                return await work
        task = asyncio.ensure_future(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            while not task.done():
                with contextlib.suppress(asyncio.CancelledError):
                    await asyncio.wait([task])
            task.cancelled() or task.exception()  # or asyncio would log that nobody has seen it
            raise

    async def sleep(self, duration_s: float, why: str) -> None:
        cancelling.sleep(self.ctx, duration_s, why) if self.blocks else await self.ctx.asleep(duration_s, why)

    async def emit(self, text: str) -> None:
        self.ctx.emit(text) if self.blocks else await self.ctx.aemit(text)

    async def call(self, name: str, kind: Any, payload: Any, **options: Any) -> Any:
        ref = self.ctx.ref(name)
        return (
            ref.call(kind, payload, **options) if self.blocks else await ref.acall(kind, payload, **options)
        )

    async def status(self, name: str) -> Status | None:
        return self.ctx.status(name) if self.blocks else await self.ctx.astatus(name)

    async def approval(self, question: str, details: Any, name: str, timeout_s: float) -> Decision:
        return await self.ctx._approval(question, details, name, timeout_s, blocks=self.blocks)
