"""Whose turn it is, and what time it is.

Each actor is a thread. Where it would wait for the node it parks here, and the test's thread, while it
waits itself, gives the node a turn or resumes one parked thread at a time. The clock jumps only when
neither is possible.

An actor can also wait where we cannot see: on a socket, or on a thread of its own. Others then stand still,
unless it may be waiting for one of them. The clock is not known to be safe to jump, so it runs at real speed.
"""

from __future__ import annotations

import asyncio
import math
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Protocol

from ..protocols.errors import BulkheadsError

Ready = Callable[[], object]

_SLACK_S = 1e-4
"""Sums of times since the epoch are rounded, and ten ticks of 0.1 s must fit in `advance(1)`."""
_POLL_S = 0.0005
_GRACE_S = 0.05
"""How long an actor that has asked for something may stay out of sight before it is taken to be waiting."""
_TASK_TURNS = 20


class Stuck(AssertionError):
    """What the test waits for cannot happen, or has not within `patience_s`."""


class Killed(BaseException):
    """Ends the threads of a dead actor, once the harness closes."""


class NodeDriver(Protocol):
    """The node, as the scheduler sees it."""

    def turn(self) -> bool:
        """Do what can be done now. False if that is nothing."""

    def next_at(self) -> float: ...
    def on_time(self) -> None: ...
    def describe(self) -> str: ...


class FakeActor:
    """The threads of one run of an actor."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.thread: threading.Thread | None = None
        self.parked: list[Parked] = []
        self.seen_at = 0.0
        self.dead = False
        self.unwinding = False
        self.has_calls: Ready = lambda: False
        self.awaits_answer: Ready = lambda: False
        self.loop: Any = None
        self.signal: Callable[[], None] | None = None
        """It is run in the main thread, wherever that waits."""

    @property
    def helpers(self) -> int:
        return sum(parked.thread is not self.thread for parked in self.parked)

    @property
    def runs(self) -> bool:
        return len(self.parked) == self.helpers

    @property
    def out_of_sight(self) -> bool:
        return self.runs or bool(self.loop and self.loop.awaits_outside(self.helpers))

    @property
    def has_the_floor(self) -> bool:
        if self.helpers or not self.out_of_sight or (self.awaits_answer() and not self.runs):
            return False
        return not self.has_calls() or time.monotonic() - self.seen_at < _GRACE_S


@dataclass(eq=False)
class Parked:
    ready: Ready | None
    until: float
    thread: threading.Thread = field(default_factory=threading.current_thread)
    resumed: threading.Event = field(default_factory=threading.Event)


current_actor: ContextVar[FakeActor | None] = ContextVar("bulkheads_life", default=None)


class Scheduler:
    def __init__(self, node: NodeDriver, patience_s: float) -> None:
        self.now = 0.0
        self.epoch = float(int(time.time()))
        self.actors: list[FakeActor] = []
        self.lock = threading.Condition(threading.RLock())
        self._node = node
        self._patience_s = patience_s
        self._owner = threading.current_thread()
        self._in_turn: threading.Thread | None = None

    @property
    def wall(self) -> float:
        return self.epoch + self.now

    @property
    def in_callback(self) -> bool:
        return self._in_turn is threading.current_thread()

    def after(self, timeout_s: float | None) -> float:
        return math.inf if timeout_s is None else self.now + timeout_s

    # On an actor's thread

    def park(self, actor: FakeActor, ready: Ready | None, until: float = math.inf) -> None:
        """Give way until `ready` or `until`, or with no `ready`, until nobody else can go on.

        A dead actor's thread stays here, so that no more of its code runs.
        """
        if self.in_callback:
            raise BulkheadsError("A future's callback cannot wait for the node. Use send or submit there.")
        parked = Parked(ready, until)
        with self.lock:
            if actor.unwinding:
                raise Killed
            actor.parked.append(parked)
            self.lock.notify_all()
        parked.resumed.wait()
        if actor.unwinding:
            raise Killed
        if parked.thread is actor.thread and (handler := actor.signal):
            actor.signal = None
            handler()

    def unwind(self, actor: FakeActor) -> None:
        with self.lock:
            actor.dead = actor.unwinding = True
            while actor.parked:
                actor.parked.pop().resumed.set()

    # On the test's thread

    def wait(self, ready: Ready, until: float, what: str) -> None:
        """Run everything, and the clock if need be, until `ready` or `until`."""
        self._run(ready, until, what, may_jump=True)

    def settle(self) -> None:
        """Run until nothing more can happen unless the clock moves."""
        self._run(lambda: False, math.inf, "the actors to finish", may_jump=False)

    def advance(self, duration_s: float) -> None:
        self.wait(lambda: False, self.now + duration_s, f"{duration_s:g} s to pass")

    async def await_(self, ready: Ready, until: float, what: str) -> None:
        """`wait`, but the test's other tasks get turns before each jump: one may be what it needs."""
        give_up_at = time.monotonic() + self._patience_s
        while True:
            for _ in range(_TASK_TURNS):
                self.settle()
                if ready() or self.now >= until:
                    return
                await asyncio.sleep(0)
            with self.lock:
                next_at = min(self._next_at(), until)
            if time.monotonic() > give_up_at:
                raise self._impatient(what)
            if next_at < math.inf:
                self.wait(ready, next_at, what)
            elif len(asyncio.all_tasks()) > 1 or any(actor.out_of_sight for actor in self.actors):
                await asyncio.sleep(_POLL_S)
            else:
                raise self._hopeless(what)

    def _run(self, ready: Ready, until: float, what: str, *, may_jump: bool) -> None:
        if self.in_callback:
            raise BulkheadsError("A future's callback cannot wait for the node. Use send or submit there.")
        if actor := current_actor.get():
            raise BulkheadsError(
                f"{actor.name!r} cannot wait on the harness itself. Use self.ctx in an actor."
            )
        stepped_at = began = time.monotonic()
        lag_s = 0.0
        with self.lock:
            while not ready():
                real = time.monotonic()
                if real - began > self._patience_s:
                    raise self._impatient(what)
                if self._step():
                    stepped_at = real
                    continue
                unseen = [actor for actor in self.actors if actor.out_of_sight]
                holders = [actor for actor in unseen if actor.has_the_floor]
                if not holders and (
                    self.now >= until or not (may_jump or (unseen and real - stepped_at < _GRACE_S))
                ):
                    return
                if any(actor.runs for actor in holders):
                    self.lock.wait(_POLL_S)
                    continue
                next_at = self._next_at()
                next_at = until if next_at > until + _SLACK_S else next_at
                if next_at < math.inf and (not unseen or lag_s >= next_at - self.now > 0):
                    lag_s = max(0.0, lag_s - (next_at - self.now))
                    self.now = max(self.now, next_at)
                    self._node.on_time()
                elif unseen or threading.current_thread() is not self._owner:
                    self.lock.wait(_POLL_S)
                    lag_s += time.monotonic() - real
                else:
                    raise self._hopeless(what)

    def _step(self) -> bool:
        holders = [actor for actor in self.actors if actor.has_the_floor]
        if not holders:
            self._in_turn = threading.current_thread()
            try:
                if self._node.turn():
                    return True
            finally:
                self._in_turn = None
        waiting = [(actor, parked) for actor in holders or self.actors for parked in actor.parked]
        due = (
            (actor, p)
            for actor, p in waiting
            if p.until <= self.now or (p.ready and p.ready()) or (actor.signal and p.thread is actor.thread)
        )
        polite = ((actor, p) for actor, p in reversed(waiting) if p.ready is None)
        if not (chosen := next(due, None) or next(polite, None)):
            return False
        actor, parked = chosen
        actor.parked.remove(parked)
        actor.seen_at = time.monotonic()
        self.actors.remove(actor)
        self.actors.append(actor)  # so that an actor that is always ready starves nobody
        parked.resumed.set()
        return True

    def _next_at(self) -> float:
        return min([self._node.next_at(), *(p.until for actor in self.actors for p in actor.parked)])

    def _hopeless(self, what: str) -> Stuck:
        return Stuck(
            f"The test waits for {what}, and nothing is left that could bring it about. "
            f"To act while a message waits, use submit or send.\n{self._node.describe()}"
        )

    def _impatient(self, what: str) -> Stuck:
        frames, stacks = sys._current_frames(), ""
        for actor in self.actors:
            if actor.runs and actor.thread and (frame := frames.get(actor.thread.ident or 0)):
                stacks += f"\n{actor.name!r} is at:\n{''.join(traceback.format_stack(frame, 8))}"
        return Stuck(
            f"The test has waited patience_s={self._patience_s:g} of real time for {what}. An actor blocks, "
            f"or the work never ends. If it is only slow, raise patience_s.\n"
            f"{self._node.describe()}{stacks}"
        )
