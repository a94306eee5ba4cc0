"""Run the user's code for a tool or a check, which may be plain or async, from wherever its task runs."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import contextvars
import functools
import inspect
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from bulkheads import Context

from .. import cancelling
from ..limits import limits_of, within

_holds_tool_loop: contextvars.ContextVar[bool] = contextvars.ContextVar("holds_tool_loop", default=False)
"""This code runs inside an async tool that has the process's loop for tools until it returns."""


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)


class UserCode:
    """`loop` is the handler's, if the task was given with `aask`."""

    def __init__(self, ctx: Context, loop: asyncio.AbstractEventLoop | None) -> None:
        self._ctx = ctx
        # With concurrency the actor's own loop always runs, and the one for tools would take one at a time.
        self._loop = loop or (ctx._connection.loop if ctx._connection.is_read_by_another else None)

    async def run(self, step: str, code: Callable[[], Any], *, blocks: bool) -> Any:
        with self._within(step):
            if not inspect.isawaitable(value := code()):
                return value
            return self._wait_for(value) if blocks else await value

    @contextlib.contextmanager
    def _within(self, step: str) -> Iterator[None]:
        token, limits = within.set(step), limits_of(self._ctx)
        try:
            yield
        finally:
            within.reset(token)
            limits.is_fresh = False

    def _wait_for(self, awaitable: Awaitable[Any]) -> Any:
        async def wait() -> Any:
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            assert task
            with cancelling.waking(lambda: loop.call_soon_threadsafe(task.cancel)):
                return await awaitable

        if self._loop:
            try:
                return asyncio.run_coroutine_threadsafe(wait(), self._loop).result()
            except concurrent.futures.CancelledError:
                cancelling.check()
                raise
        # In a thread, since this one may be inside a running loop.
        context = contextvars.copy_context()
        if _holds_tool_loop.get():  # to wait for that loop would be to wait for ourselves
            with concurrent.futures.ThreadPoolExecutor(1, "bulkheads-tools") as thread:
                return thread.submit(context.run, asyncio.run, wait()).result()
        context.run(_holds_tool_loop.set, True)
        return _tool_thread().submit(_tool_loop().run, wait(), context=context).result()


@functools.cache
def _tool_thread() -> concurrent.futures.ThreadPoolExecutor:
    return concurrent.futures.ThreadPoolExecutor(1, "bulkheads-tools")


@functools.cache
def _tool_loop() -> asyncio.Runner:
    """One loop for the life of the process, so that a tool can keep a connection on it."""
    return asyncio.Runner()
