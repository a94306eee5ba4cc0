"""An actor's process, played by a thread: the real worker, on a fake transport and the fake clock."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import functools
import os
import signal
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from ..protocols import frames
from ..protocols.addresses import child_of
from ..protocols.spec_codec import decode_child
from ..runtime.client.waiting import call_on
from ..runtime.worker.connection import ActorConnection
from ..runtime.worker.context import Context
from ..runtime.worker.invocation import Invocation
from ..runtime.worker.sender import ActorSender
from ..runtime.worker.shared import SharedRunner
from ..runtime.worker.steps import Steps
from ..runtime.worker.worker import Worker
from ..supervisor.core.mail.dispatch import WINDOW_S
from .clock import FakeClock
from .crashes import Crash, Point
from .network import Network
from .refs import HarnessRef
from .scheduler import FakeActor, Killed, Scheduler, current_actor
from .stubs import Stub, current_stub, stand_in_for


@dataclasses.dataclass
class Surroundings:
    """What all the processes of one harness share."""

    scheduler: Scheduler
    network: Network
    state_dir: Path
    stubs: dict[str, Stub]
    crashes: list[Crash]
    on_exit: Callable[[FakeProcess, int, int], None]


class FakeProcess(FakeActor):
    """It is its own worker's transport."""

    def __init__(self, around: Surroundings, id: str, name: str) -> None:
        super().__init__(name)
        self.id = id
        self.arrived: deque[bytes] = deque()
        self.thread = threading.Thread(target=self._live, name=f"bulkheads-{name:.40}", daemon=True)
        self._around, self._scheduler = around, around.scheduler
        self._clock = FakeClock(around.scheduler, self)
        self._connection = ActorConnection(self, self._clock, watches=False)
        self._worker: Worker | None = None
        self._is_woken = False
        self._cursor = tempfile.TemporaryFile(dir=around.state_dir, buffering=0)  # noqa: SIM115

    def instances(self, name: str) -> list[Any]:
        worker, shared = self._worker, self._shared
        found = [
            worker.instance if worker else None,
            *(each.instance for each in (shared.consumers.values() if shared else ())),
        ]
        return [instance.actor for instance in dict.fromkeys(found) if instance and instance.ctx.name == name]

    @property
    def _shared(self) -> SharedRunner | None:
        return runner if self._worker and isinstance(runner := self._worker.runner, SharedRunner) else None

    def interrupt(self) -> None:
        self.signal = self._worker.interrupt if self._worker else self.die

    def hear(self, frame: frames.Frame) -> None:
        self.arrived.append(frames.pack(frame))
        self.wake()

    def exit(self, code: int, cursor: int | None = None) -> None:
        """From now on nothing that it says is heard, and its threads are never resumed."""
        with self._scheduler.lock:
            if not self.dead:
                self.dead = True
                cursor = os.lseek(self._cursor.fileno(), 0, os.SEEK_CUR) if cursor is None else cursor
                self._around.on_exit(self, code, cursor)

    def pass_point(self, point: Point, work: Invocation, step: str = "", cursor: int | None = None) -> None:
        crashes, kind = self._around.crashes, work.envelope.kind
        if not self.dead and any(
            crash._strikes(work.envelope.recipient, kind, point, step) for crash in crashes
        ):
            self.exit(-signal.SIGKILL, cursor)
        if self.dead:
            self._scheduler.park(self, None)

    def _live(self) -> None:
        current_actor.set(self)
        try:
            with contextlib.suppress(Killed):
                self.exit(self._work())
        finally:
            self.exit(1)
            self._scheduler.unwind(self)
            self._cursor.close()
            if self._clock.loop:
                self._clock.loop.dispose()

    def _work(self) -> int:
        connection, init = self._connection, self._connection.greet()
        # The limit on CPU time is a signal, which would end the test's process.
        spec = dataclasses.replace(decode_child(init.spec), max_cpu_s=None)
        if stub := self._around.stubs.get(child_of(self.name)):
            current_stub.set(stub)
            spec = stand_in_for(spec)
        client = functools.cache(lambda: self._around.network.new_client(self._clock))
        self.has_calls = lambda: init.is_shared or (client.cache_info().currsize and client().requests)
        self.awaits_answer = lambda: connection._askers

        def new_context(name: str, consumer: int) -> Context:
            sender = ActorSender(spec, name, connection, client, (), consumer)
            return Context(connection, sender, _Steps(connection, sender, self), init.state_dir, HarnessRef)

        self._worker = worker = Worker(spec, init, connection, new_context)
        worker.end(failure := worker.live(self._cursor.fileno()))
        connection.lock.release()  # its other threads end with the harness, and not with this one
        return 1 if failure else 0

    # As a transport

    def send(self, frame: frames.Frame) -> None:
        if isinstance(frame, frames.Results) and self._worker:
            count, shared = len(frame.durations_s), self._shared
            work = shared.consumers[frame.consumer].work if shared else self._worker.ctx._running
            if count > len(frame.failures) and work:
                # As the handler's last act, so the cursor is the one that it ran under.
                cursor = None if shared else (self._connection.ordinal - count) * 2 + 1
                self.pass_point("before_commit", work, cursor=cursor)
            # A handler this slow is given one message at a time, so no order depends on real speed.
            frame.durations_s = [max(sum(frame.durations_s), WINDOW_S)] * count
        if self.dead:
            self._scheduler.park(self, None)
        self._around.network.tell(self.id, frame)

    def receive(self) -> frames.ToActor:
        while not self.arrived:
            self._scheduler.park(self, self.readable)
        return frames.unpack_for_actor(self.arrived.popleft())

    def readable(self) -> bool:
        return bool(self.arrived)

    def wake(self) -> None:
        if not self._is_woken:
            self._is_woken = True
            if self._clock.loop:
                call_on(self._clock.loop, self._on_woken)

    def _on_woken(self) -> None:
        self._is_woken = False
        self._on_readable()

    def die(self) -> NoReturn:
        self.exit(-signal.SIGKILL)
        while True:
            self._scheduler.park(self, None)

    def listen(self, loop: asyncio.AbstractEventLoop, on_readable: Callable[[], None]) -> None:
        assert self._clock.loop
        self._on_readable, self._clock.loop.has_handler = (
            on_readable,
            lambda: self._connection.busy or not self._connection.idling,
        )
        self._is_woken = False
        self.wake()

    def idle(self, timeout_s: float, loop: asyncio.AbstractEventLoop | None) -> None:
        """With no timeout, since a heartbeat that was always due would hide a test that is stuck."""
        if loop:
            loop.run_forever()
        else:
            self._scheduler.park(self, lambda: self.arrived or self._is_woken)
            self._is_woken = False

    def pause(self, at_most_s: float) -> None:
        until = self._scheduler.after(max(at_most_s, 1e-6))
        self._scheduler.park(self, lambda: self.arrived or self._connection.stopping, until)


class _Steps(Steps):
    def __init__(self, connection: ActorConnection, sender: ActorSender, process: FakeProcess) -> None:
        super().__init__(connection, sender)
        self._process = process

    def _begin(self, work: Invocation, name: str, repeat: bool) -> bool:
        self._process.pass_point("before_step", work, name)
        return super()._begin(work, name, repeat)

    def _encode(self, work: Invocation, name: str, value: Any) -> tuple[Any, frames.SaveStep]:
        self._process.pass_point("in_step", work, name)
        return super()._encode(work, name, value)

    def _end(self, work: Invocation, name: str, answer: frames.Answer) -> None:
        super()._end(work, name, answer)
        self._process.pass_point("after_step", work, name)
