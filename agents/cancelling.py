"""How a coroutine that is cancelled stops the thread that works for it."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from bulkheads import Context, Retry

T = TypeVar("T")

_CHECK_S = 0.2
_MAX_THREADS = 100_000


class Cancelled(BaseException):
    """Unwinds the thread. It is not an `Exception`, or a tool's failure would be made of it."""


class _Stop:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.is_set = self.has_begun = False
        self.wakers: list[Callable[[], object]] = []

    def set(self) -> None:
        with self.lock:
            self.is_set = True
            for wake in self.wakers:
                wake()


_stop: contextvars.ContextVar[_Stop | None] = contextvars.ContextVar("stop", default=None)


def check() -> None:
    if (stop := _stop.get()) and stop.is_set:
        raise Cancelled


@contextlib.contextmanager
def waking(wake: Callable[[], object]) -> Iterator[None]:
    """Around a wait that `wake` ends. It is called from another thread, and never after the block."""
    stop = _stop.get() or _Stop()
    with stop.lock:
        stop.wakers.append(wake)
        if stop.is_set:
            wake()
    try:
        yield
    finally:
        with stop.lock:
            stop.wakers.remove(wake)


@contextlib.contextmanager
def put_off() -> Iterator[None]:
    """For a tool that must not repeat. The next check after it sees the cancellation."""
    token = _stop.set(None)
    try:
        yield
    finally:
        _stop.reset(token)


def sleep(ctx: Context, duration_s: float, why: str) -> None:
    """`ctx.sleep`, which a cancellation cuts short."""
    if _stop.get() is None or duration_s >= (ctx.time_left_s or float("inf")):
        return ctx.sleep(duration_s, why)
    until = ctx.now() + duration_s
    try:
        while (rest_s := until - ctx.now()) > 0:
            check()
            ctx.sleep(min(rest_s, _CHECK_S), why)
    except Retry as retry:
        retry.after_s = rest_s
        raise


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """`concurrency` and `max_parallel` bound them. With fewer, a tool could wait for its caller."""
    return ThreadPoolExecutor(_MAX_THREADS, "bulkheads-tools")


async def in_thread(work: Callable[[], T]) -> T:
    """If cancelled, it waits for the thread to stop, which can record nothing once the handler has ended."""
    stop = _Stop()

    def run() -> T:
        stop.has_begun = True
        _stop.set(stop)
        check()
        return work()

    future = asyncio.get_running_loop().run_in_executor(_threads(), contextvars.copy_context().run, run)
    future.add_done_callback(lambda _: future.cancelled() or future.exception())  # or asyncio would log it
    try:
        await asyncio.wait([future])
    except asyncio.CancelledError:
        stop.set()
        while stop.has_begun and not future.done():
            with contextlib.suppress(asyncio.CancelledError):
                await asyncio.wait([future])
        raise
    return future.result()
