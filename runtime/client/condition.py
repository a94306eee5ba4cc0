"""Waits that hold neither an event loop nor a thread of its pool."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from time import monotonic
from typing import Any, TypeVar

T = TypeVar("T")


class AsyncCondition(threading.Condition):
    """A condition that tasks can wait on as well as threads. Only `notify_all` wakes the tasks."""

    def __init__(self, lock: threading.RLock | None = None) -> None:
        super().__init__(lock)
        self._tasks: dict[asyncio.Future[None], None] = {}

    def notify_all(self) -> None:
        super().notify_all()
        if self._tasks:
            tasks, self._tasks = self._tasks, {}
            # One callback for each loop, since each costs a write to that loop's pipe.
            for loop in {woken.get_loop() for woken in tasks}:
                call_on(loop, _wake, [woken for woken in tasks if woken.get_loop() is loop])

    async def until(self, predicate: Callable[[], object], timeout_s: float | None = None) -> bool:
        """The twin of `wait_for`. It takes the lock itself, and runs `predicate` under it."""
        loop = asyncio.get_running_loop()
        deadline = math.inf if timeout_s is None else monotonic() + timeout_s
        while True:
            with self:
                if predicate():
                    return True
                if (left_s := deadline - monotonic()) <= 0:
                    return False
                self._tasks[woken := loop.create_future()] = None
            timer = None if timeout_s is None else loop.call_later(left_s, _wake, [woken])
            try:
                await woken
            finally:
                if timer:
                    timer.cancel()
                with self:
                    self._tasks.pop(woken, None)


def _wake(tasks: Iterable[asyncio.Future[None]]) -> None:
    for woken in tasks:
        if not woken.done():
            woken.set_result(None)


def call_on(loop: asyncio.AbstractEventLoop, callback: Callable[..., object], *args: Any) -> None:
    with contextlib.suppress(RuntimeError):  # the loop has closed, and nobody is left to tell
        loop.call_soon_threadsafe(callback, *args)


def in_own_thread(work: Callable[[], T], name: str, *, daemon: bool) -> Future[T]:
    """For what must run to its end even if whoever awaits it is cancelled."""
    done: Future[T] = Future()

    def run() -> None:
        try:
            done.set_result(work())
        except BaseException as error:
            done.set_exception(error)

    done.set_running_or_notify_cancel()
    threading.Thread(target=run, name=name, daemon=daemon).start()
    return done
