"""An actor's process, played by a thread: the real worker, with its line and its waits replaced."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import os
import signal
import tempfile
import threading
from collections import deque
from time import perf_counter
from typing import TYPE_CHECKING, Any

from ..protocols import control_frames, frames
from ..protocols.addresses import child_of
from ..protocols.envelope import Envelope, Failure
from ..protocols.errors import StartFailed
from ..protocols.spec_codec import decode_child
from ..protocols.specs import Child
from ..runtime.worker.connection import ActorConnection, _no_results
from ..runtime.worker.context import Context
from ..runtime.worker.runner import failure_of
from ..runtime.worker.sender import ActorSender, Invocation, open_work
from ..runtime.worker.worker import Worker
from ..supervisor.core.mail.dispatch import WINDOW_S
from .crashes import Point
from .handle import Handle, restamp
from .loop import FakeEventLoop
from .refs import HarnessRef
from .scheduler import Killed, Life, current_life
from .stubs import stand_in_for

if TYPE_CHECKING:
    from .engine import FakeNode


class FakeProcess(Life):
    def __init__(self, engine: FakeNode, id: str, name: str) -> None:
        super().__init__(name)
        self.id = id
        self.engine = engine
        self.scheduler = engine.scheduler
        self.arrived: deque[bytes] = deque()
        self.line = _Line(self)
        self.handle = Handle(engine, self)
        self.has_calls = lambda: self.handle.waiters.by_id
        self.worker: _Worker | None = None
        self._cursor = tempfile.TemporaryFile(dir=engine.state_dir, buffering=0)  # noqa: SIM115
        self.thread = threading.Thread(target=self._live, name=f"bulkheads-{name:.40}", daemon=True)

    @property
    def actor(self) -> Any:
        return self.worker._actor if self.worker and self.worker.started else None

    def exit(self, code: int, cursor: int | None = None) -> None:
        """From now on nothing that it says is heard, and its threads are never resumed."""
        with self.scheduler.lock:
            if not self.dead:
                self.dead = True
                cursor = os.lseek(self._cursor.fileno(), 0, os.SEEK_CUR) if cursor is None else cursor
                self.engine.bury(self, control_frames.Exited(self.id, code, cursor))

    def pass_point(self, point: Point, kind: str, step: str = "", cursor: int | None = None) -> None:
        if not self.dead and any(
            crash._strikes(self.name, kind, point, step) for crash in self.engine.crashes
        ):
            self.exit(-signal.SIGKILL, cursor)
        if self.dead:
            self.scheduler.park(self, None)

    def _live(self) -> None:
        current_life.set(self)
        try:
            with contextlib.suppress(Killed):
                self.exit(self._work())
        finally:
            self.exit(1)
            self.scheduler.unwind(self)
            self._cursor.close()
            if self.worker:
                self.worker.dispose()

    def _work(self) -> int:
        self.line.send(frames.Connected())
        while not isinstance(begin := self.line.receive(), frames.Init):
            pass
        # The limit on CPU time is a signal, which would end the test's process.
        spec = dataclasses.replace(decode_child(begin.spec), max_cpu_s=None)
        if spec.name in self.engine.stubs:
            spec = stand_in_for(spec)
        self.worker = worker = _Worker(self, spec, begin.state_dir)
        try:
            if spec.keyed and begin.name == spec.name:
                worker.probe()
            else:
                worker.start(begin.state, self._cursor.fileno())
                worker.serve()
        except BaseException as error:
            if self.dead:
                raise Killed from None
            below = error.__traceback__ and error.__traceback__.tb_next  # this frame is not the user's
            failure = failure_of(error.with_traceback(below), "crashed")
            if isinstance(error, StartFailed) and not worker.started:
                failure.type = failure.traceback = ""
            worker.end(failure)
            return 1
        worker.end(None)
        return 0


class _Wakeup:
    is_set = False

    def set(self) -> None:
        self.is_set = True


class _Line(ActorConnection):
    def __init__(self, process: FakeProcess) -> None:
        self._process = process
        self.lock = threading.RLock()
        self.wakeup: Any = _Wakeup()
        self.inbox, self.past, self.ordinal = deque(), {}, 1
        self.stopping = self.pinged = self.unsynced = self.busy = False
        self.results, self.results_size = _no_results(), 0
        self.sent_at = self.began_at = 0.0
        self._epoch = self._asked = self._told = 0
        self._kind = ""

    def send(self, frame: frames.Frame) -> None:
        process = self._process
        if isinstance(frame, frames.Results):
            count = len(frame.durations_s)
            if count > len(frame.failures):
                # As the handler's last act, so the cursor is the one that it ran under.
                process.pass_point("before_commit", self._kind, cursor=(self.ordinal - count) * 2 + 1)
            # A handler this slow is given one message at a time, so no order depends on real speed.
            frame.started_at = process.scheduler.epoch + self.began_at
            frame.durations_s = [max(process.scheduler.now - self.began_at, WINDOW_S)] * count
        with process.scheduler.lock:
            if not process.dead:
                process.engine.tell(process.id, frame)
        if process.dead:
            process.scheduler.park(process, None)
        self.sent_at = perf_counter()

    def receive(self) -> frames.ToActor:
        process = self._process
        while not process.arrived:
            process.scheduler.park(process, process.arrived.__len__)
        frame: frames.ToActor = frames.unpack_for_actor(process.arrived.popleft())
        match frame:
            case frames.Deliver() if frame.epoch == self._epoch:
                self.inbox += frame.mail
                self.past.update(frame.past)
            case frames.Stop():
                self.stopping = True
            case frames.Ping():
                self.pinged = True
        return frame

    def read(self) -> None:
        while self._process.arrived:
            self.receive()

    def begin_work(self) -> None:
        self.busy, self.began_at, self._kind = True, self._process.scheduler.now, self.inbox[0].kind


class _Port(ActorSender):
    def __init__(self, process: FakeProcess, spec: Child) -> None:
        super().__init__(spec, process.name, process.line, b"")
        self._process = process
        self.client = process.handle  # type: ignore[assignment]

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        restamp(envelope, self._process.scheduler.wall)
        return super().send(envelope, wait)

    def limit(self, timeout_s: float | None) -> float | None:
        if work := open_work():
            work.began_at = perf_counter() - (self._process.scheduler.now - self._process.line.began_at)
        left_s = super().limit(timeout_s)
        return left_s if left_s is None or left_s == timeout_s else round(left_s, 2)


class _Context(Context):
    _ref_class = HarnessRef

    def __init__(self, process: FakeProcess, port: _Port, state_dir: bytes) -> None:
        super().__init__(process.line, port, state_dir)
        self._process = process
        self.stub = process.engine.stubs.get(child_of(process.name))

    def now(self) -> float:
        return self._process.scheduler.wall

    def _monotonic(self) -> float:
        return self._process.scheduler.now

    def _nap(self, rest_s: float) -> None:
        process = self._process
        until = process.scheduler.after(max(rest_s, 1e-6))
        process.scheduler.park(process, lambda: process.arrived or process.line.stopping, until)

    def _begin_step(self, name: str, function: Any, repeat: bool) -> tuple[Invocation, bytes | None]:
        self._process.pass_point("before_step", self._single_work("step").envelope.kind, name)
        return super()._begin_step(name, function, repeat)

    def _end_step(self, work: Invocation, name: str, value: Any) -> Any:
        self._process.pass_point("in_step", work.envelope.kind, name)
        result = super()._end_step(work, name, value)
        self._process.pass_point("after_step", work.envelope.kind, name)
        return result


class _Worker(Worker):
    def __init__(self, process: FakeProcess, spec: Child, state_dir: bytes) -> None:
        self.started = self._was_told = False
        self._process = process
        self._spec = spec
        self._connection = process.line
        self._port = port = _Port(process, spec)
        self._ctx = _Context(process, port, state_dir)
        self._loop: FakeEventLoop | None = None
        self._is_idle = False

    def _idle(self, timeout_s: float) -> None:
        if self._loop and timeout_s == 0:
            return super()._idle(0)
        process, wakeup = self._process, self._process.line.wakeup

        def has_news() -> bool:
            return bool(process.arrived or wakeup.is_set or process.line.inbox or process.line.stopping)

        self._is_idle = True
        try:
            if self._loop:
                self._loop.idle(lambda: has_news() or self._ctx._stops)
            else:
                process.scheduler.park(process, has_news)
        finally:
            self._is_idle = wakeup.is_set = False
        return None

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = loop = FakeEventLoop(self._process.scheduler, self._process)
            self._process.awaits_outside = lambda parked: not self._is_idle and loop.awaits_outside(parked)
        return super()._get_loop()

    def end(self, failure: Failure | None) -> None:
        super().end(failure)
        self._connection.lock.release()  # its other threads end with the harness, and not with this one

    def dispose(self) -> None:
        if self._loop:
            self._loop.dispose()
