"""The clock, and how a thread or a task waits for another. A test harness passes a clock of its own."""

from __future__ import annotations

import asyncio
import contextlib
import math
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")

SHORTEST_WAIT_S = 0.05
"""Even a timeout of 0 gives the node time to answer what it knows already."""


class Clock:
    monotonic: Callable[..., float] = staticmethod(time.monotonic)
    time: Callable[..., float] = staticmethod(time.time)

    def condition(self, what: str, lock: threading.RLock | None = None) -> AsyncCondition:
        return AsyncCondition(self, what, lock)

    def new_event_loop(self) -> asyncio.AbstractEventLoop:
        return asyncio.new_event_loop()


REAL_CLOCK = Clock()


class AsyncCondition(threading.Condition):
    """One that tasks can wait on too, without holding a thread. Only `notify_all` wakes them."""

    def __init__(self, clock: Clock, what: str, lock: threading.RLock | None) -> None:
        """`what` is waited for, in words."""
        super().__init__(lock)
        self.clock, self.what = clock, what
        self._tasks: dict[asyncio.Future[None], _Wakes] = {}

    def notify_all(self) -> None:
        super().notify_all()
        if self._tasks:
            tasks, self._tasks = self._tasks, {}
            for woken, wakes in tasks.items():
                wakes.add(woken)

    def until(self, ready: Callable[[], object], timeout_s: float | None = None) -> bool:
        """It takes the lock itself, and runs `ready` under it. False if the time ran out."""
        deadline = math.inf if timeout_s is None else self.clock.monotonic() + timeout_s
        with self:
            while not ready():
                if (left_s := deadline - self.clock.monotonic()) <= 0:
                    return False
                self.wait(None if timeout_s is None else left_s)
            return True

    async def auntil(self, ready: Callable[[], object], timeout_s: float | None = None) -> bool:
        loop = asyncio.get_running_loop()
        deadline = math.inf if timeout_s is None else self.clock.monotonic() + timeout_s
        while True:
            with self:
                if ready():
                    return True
                if (left_s := deadline - self.clock.monotonic()) <= 0:
                    return False
                self._tasks[woken := loop.create_future()] = _wakes.get(loop) or _wakes.setdefault(
                    loop, _Wakes()
                )
            timer = None if timeout_s is None else loop.call_later(left_s, _wake, woken)
            try:
                await woken
            finally:
                if timer:
                    timer.cancel()
                with self:
                    self._tasks.pop(woken, None)


class Awaited(Generic[T]):
    """One value or error, which another thread sets. If the time runs out first, `late` makes the error."""

    def __init__(
        self, changed: AsyncCondition, timeout_s: float | None, late: Callable[[], Exception]
    ) -> None:
        self.value: T | Exception | None = None
        self._changed, self._late = changed, late
        self._deadline = None if timeout_s is None else changed.clock.monotonic() + timeout_s

    @property
    def left_s(self) -> float | None:
        return None if self._deadline is None else max(0.0, self._deadline - self._changed.clock.monotonic())

    def set(self, value: T | Exception) -> None:
        with self._changed:
            self.value = value
            self._changed.notify_all()

    def get(self) -> T:
        self._changed.until(lambda: self.value is not None, self.left_s)
        return self._result()

    async def aget(self) -> T:
        await self._changed.auntil(lambda: self.value is not None, self.left_s)
        return self._result()

    def _result(self) -> T:
        if self.value is None or isinstance(self.value, Exception):
            raise self.value or self._late()
        return self.value


class _Wakes:
    """Those of one loop share a callback, since each costs a write to the loop's pipe. It takes no lock."""

    def __init__(self) -> None:
        self._queue: deque[asyncio.Future[None]] = deque()
        self._is_due = False

    def add(self, woken: asyncio.Future[None]) -> None:
        self._queue.append(woken)
        if not self._is_due:
            self._is_due = True
            call_on(woken.get_loop(), self._run)

    def _run(self) -> None:
        self._is_due = False
        while self._queue:
            _wake(self._queue.popleft())


_wakes: WeakKeyDictionary[asyncio.AbstractEventLoop, _Wakes] = WeakKeyDictionary()


def _wake(woken: asyncio.Future[None]) -> None:
    if not woken.done():
        woken.set_result(None)


def run_now(awaitable: Awaitable[T]) -> T:
    """Run code that is written once for threads and for tasks, in the mode in which it blocks."""
    try:
        (running := awaitable.__await__()).send(None)
    except StopIteration as done:
        return done.value  # type: ignore[no-any-return]
    running.close()
    raise AssertionError("a coroutine that was to block has waited on an event loop")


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
