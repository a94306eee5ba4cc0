"""The fake clock, on which each wait is one that the scheduler can see."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from ..runtime.client.waiting import AsyncCondition, Clock
from .loop import FakeEventLoop
from .scheduler import FakeActor, Ready, Scheduler


class FakeClock(Clock):
    """The test's, or with a `actor`, an actor's. The test's runs the actors whenever it waits."""

    def __init__(self, scheduler: Scheduler, actor: FakeActor | None = None) -> None:
        self.scheduler, self.actor = scheduler, actor
        self.loop: FakeEventLoop | None = None

    def monotonic(self) -> float:
        return self.scheduler.now

    def time(self) -> float:
        return self.scheduler.wall

    def condition(self, what: str, lock: threading.RLock | None = None) -> AsyncCondition:
        return _Condition(self, what, lock)

    def new_event_loop(self) -> FakeEventLoop:
        assert self.actor
        self.loop = self.actor.loop = FakeEventLoop(self.scheduler, self.actor)
        return self.loop

    def wait(self, ready: Ready, until: float, what: str) -> None:
        if self.actor:
            self.scheduler.park(self.actor, ready, until)
        else:
            self.scheduler.wait(ready, until, what)

    def give_way(self) -> None:
        """Let the others do all that they can at this time, since the caller may next wait out of sight."""
        if self.scheduler.in_callback:
            return
        if self.actor:
            self.scheduler.park(self.actor, None)
        else:
            self.scheduler.settle()


class _Condition(AsyncCondition):
    """The scheduler looks only for a notification, since what is waited for may raise, or need the lock."""

    clock: FakeClock

    def __init__(self, clock: FakeClock, what: str, lock: threading.RLock | None) -> None:
        super().__init__(clock, what, lock)
        self._notified = 0

    def notify_all(self) -> None:
        self._notified += 1
        super().notify_all()

    def _is_notified(self) -> Ready:
        seen = self._notified
        return lambda: self._notified != seen

    @contextlib.contextmanager
    def _unlocked(self: Any) -> Iterator[None]:
        held = self._release_save()
        try:
            yield
        finally:
            self._acquire_restore(held)

    def wait(self, timeout: float | None = None) -> bool:
        is_notified = self._is_notified()
        with self._unlocked():
            self.clock.wait(is_notified, self.clock.scheduler.after(timeout), self.what)
        return bool(is_notified())

    def until(self, ready: Ready, timeout_s: float | None = None) -> bool:
        is_ready = super().until(ready, timeout_s)
        if not self.clock.actor:
            self.clock.give_way()
        return is_ready

    async def auntil(self, ready: Ready, timeout_s: float | None = None) -> bool:
        if self.clock.actor:  # an actor's event loop waits in sight already
            return await super().auntil(ready, timeout_s)
        scheduler = self.clock.scheduler
        until = scheduler.after(timeout_s)
        while True:
            self.clock.give_way()
            with self:
                if (is_ready := bool(ready())) or scheduler.now >= until:
                    return is_ready
                is_notified = self._is_notified()
            await scheduler.await_(is_notified, until, self.what)
