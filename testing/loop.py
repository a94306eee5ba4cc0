"""An actor's event loop in the harness: it runs on the fake clock, and parks when it has nothing to do."""

from __future__ import annotations

import asyncio
import contextlib
import selectors
from collections.abc import Callable
from typing import Any

import anyio.to_thread

from .scheduler import FakeActor, Killed, Scheduler

_LAST_ROUNDS = 10


class _Selector(selectors.DefaultSelector):
    def __init__(self, scheduler: Scheduler, actor: FakeActor) -> None:
        super().__init__()
        self._scheduler = scheduler
        self._actor = actor
        self.waits = False

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        poll = super().select
        if timeout != 0 and not poll(0):
            self.waits = True
            try:
                until = self._scheduler.after(timeout)
                self._scheduler.park(self._actor, lambda: poll(0), until)
            finally:
                self.waits = False
        return poll(0)


async def _anyio_threads() -> anyio.CapacityLimiter:
    """Starlette and Pydantic AI run plain functions in these, and not through `run_in_executor`."""
    return anyio.to_thread.current_default_thread_limiter()


class FakeEventLoop(asyncio.SelectorEventLoop):
    def __init__(self, scheduler: Scheduler, actor: FakeActor) -> None:
        self._scheduler = scheduler
        self._jobs = 0
        self.has_handler: Callable[[], bool] = lambda: False
        self._watch = _Selector(scheduler, actor)
        super().__init__(self._watch)
        self._own_files = len(self._watch.get_map())
        self._clock_resolution = 1e-6  # or rounding could leave a timer forever just short of due
        self._anyio_threads = self.run_until_complete(_anyio_threads())

    def time(self) -> float:
        return self._scheduler.now

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = super().run_in_executor(executor, func, *args)
        self._jobs += 1
        future.add_done_callback(self._end_job)
        return future

    def _end_job(self, _: object) -> None:
        self._jobs -= 1

    def awaits_outside(self, parked_threads: int) -> bool:
        """Whether a handler waits for more than this many parked threads."""
        has_files = len(self._watch.get_map()) > self._own_files
        jobs = self._jobs + self._anyio_threads.borrowed_tokens
        return self._watch.waits and self.has_handler() and (jobs > parked_threads or has_files)

    def dispose(self) -> None:
        """End its tasks in silence, as the end of a process would."""
        self.set_exception_handler(lambda *_: None)
        for _ in range(_LAST_ROUNDS):
            if not (tasks := asyncio.all_tasks(self)):
                break
            for task in tasks:
                task.cancel()
            self.stop()
            with contextlib.suppress(Killed, SystemExit):
                self.run_forever()
        self.close()
