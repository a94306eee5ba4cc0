"""The life of an actor's process: start, wait, work, and end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import inspect
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from ...protocols import codec, frames
from ...protocols.envelope import Failure, new_sandbox_origin
from ...protocols.errors import StartFailed
from ...protocols.spec_codec import decode_child
from ...protocols.specs import Child, Sandbox
from .. import sandbox
from ..client.client import Client
from ..client.waiting import REAL_CLOCK
from ..system import processes
from ..usercode import loading
from ..usercode.schema import schema_of
from ..usercode.validator import Validator
from . import exiting
from .connection import ActorConnection
from .context import Context, NewContext
from .debugger import Debugger
from .edits.owners import report_switches
from .failures import failure_of
from .instance import ActorClass, Instance
from .invocation import current_invocation
from .runner import Runner
from .sender import ActorSender, carry_context_to_pools
from .shared import QUIT, TASKS_END_S, SharedRunner
from .steps import Steps
from .transport import ActorSocket


def preload() -> None:
    """Do in the fork server what each actor would otherwise do, and hold in private memory."""
    processes.keep_freed_memory()
    carry_context_to_pools()
    Validator(dict[str, int], "payload").load(codec.encode({"warm": 1}), 0)
    frames.unpack_for_actor(frames.pack(frames.Ping()))


def preload_class(path: str) -> None:
    schema_of(cls := loading.resolve(path))
    getattr(cls, "__preload__", lambda: None)()


def run(
    process: str,
    endpoint: bytes,
    cursor_fd: int,
    on_interrupt: Callable[[Callable[[], None]], None],
    rules: Sandbox | None = None,
) -> int:
    connection = ActorConnection(ActorSocket(process, endpoint), REAL_CLOCK)
    origins = (new_sandbox_origin(), new_sandbox_origin()) if rules else ()
    init = connection.greet(origins)
    spec = decode_child(init.spec)
    processes.set_name(spec.name)
    origin, spool_in = (origins[0], None) if origins else ("", Path(os.fsdecode(init.state_dir)))
    client = functools.cache(lambda: Client(lambda: endpoint, init.name, origin=origin, spool_in=spool_in))

    def new_context(name: str, consumer: int) -> Context:
        sender = ActorSender(spec, name, connection, client, origins, consumer)
        return Context(connection, sender, Steps(connection, sender), init.state_dir)

    worker = Worker(spec, init, connection, new_context)
    if rules:
        worker.ctx._sender.connect_now()
        sandbox.seal_sockets(rules)
    on_interrupt(worker.interrupt)
    Debugger(connection, init.name).install()
    with exiting.removing_temporary_files() if worker.is_probe else contextlib.nullcontext():
        failure = worker.live(cursor_fd)
    worker.end(failure)
    if not failure:
        connection.lock.release()  # the threads that are about to be joined may still send
    if not worker.is_probe:
        own_client = client() if client.cache_info().currsize else None
        exiting.finish(joins_threads=not failure, in_use=(connection.transport, own_client))
        worker.ctx._sender.flush()
    return 1 if failure else 0


class Worker:
    def __init__(
        self, spec: Child, init: frames.Init, connection: ActorConnection, new_context: NewContext
    ) -> None:
        self.ctx = new_context(init.name, 0)
        self.is_probe = spec.keyed and init.name == spec.name and not init.is_shared
        self.instance: Instance | None = None
        self.runner: Runner | SharedRunner | None = None
        self._spec, self._init, self._connection, self._new_context = spec, init, connection, new_context
        self._is_up = self._was_told = self._watches_state = False
        connection.on_stop = self.ctx._notice_stop

    def live(self, cursor_fd: int) -> Failure | None:
        """Start and serve. Returns how it crashed, if it did."""
        try:
            self._start(cursor_fd)
            if self.runner:
                self._serve(self.runner)
        except BaseException as error:
            failure = failure_of(error, "crashed")
            if isinstance(error, StartFailed) and not self._is_up:
                failure.type = failure.traceback = ""  # it names the cause and the mend itself
            return failure
        return None

    def _start(self, cursor_fd: int) -> None:
        carry_context_to_pools()
        of, ctx, state = ActorClass(self._spec), self.ctx, self._init.state
        if self.is_probe:
            of.probe(ctx)
        elif self._init.is_shared:
            self.runner = shared = SharedRunner(
                of, self._connection, self._get_loop(), cursor_fd, self._new_context
            )
            if not self._spec.keyed:
                self.instance = shared.instance = Instance(of, ctx, state, shared.wait_for)
        else:
            if of.is_async:
                self._get_loop()  # so that __init__ can make tasks on it
            self.instance = Instance(of, ctx, state, self._wait_for)
            self.runner = Runner(self.instance, cursor_fd)
        with self._connection.lock:
            self._connection.send(of.describe())
        self._is_up = True

    def _serve(self, runner: Runner | SharedRunner) -> None:
        connection, beat_s = self._connection, min(self._spec.heartbeat_timeout_s / 4, 3600)
        now, shared = connection.clock.monotonic, runner if isinstance(runner, SharedRunner) else None
        while True:
            with connection.lock:
                if connection.pinged or now() - connection.sent_at >= beat_s:
                    connection.send(frames.Heartbeat(connection.pinged))
                    connection.pinged = False
                connection.read()  # last, since a send can swallow the edge that the descriptor would show
            if shared:
                shared.work()
            if (connection.stopping or self.ctx._stops) and not (shared and shared.consumers):
                return self._stop() if connection.stopping else None
            if connection.inbox:
                runner.work()
                if connection.loop:
                    connection.loop.stop()
                    connection.loop.run_forever()  # background tasks get a turn, however much mail there is
            elif not connection.pinged:
                connection.idling = True
                try:
                    connection.transport.idle(beat_s - (now() - connection.sent_at), connection.loop)
                finally:
                    connection.idling = False

    def interrupt(self) -> None:
        if not isinstance(self.runner, Runner):
            self._connection.transport.die()
        self.runner.interrupt()

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        if (loop := self._connection.loop) is None:
            self._connection.listen_on(loop := self._connection.clock.new_event_loop())
        asyncio.set_event_loop(loop)  # a plain handler's asyncio.run may have unset it
        return loop

    def _wait_for(self, value: Awaitable[Any]) -> Any:
        loop, state = self._get_loop(), self.ctx._steps.state
        if state and not self._watches_state:
            report_switches(loop, lambda: state.owners)
            self._watches_state = True
        return loop.run_until_complete(value)

    def _stop(self) -> None:
        current_invocation.set(None)
        self._was_told = not self.ctx._stops
        with self._connection.lock:
            if self._connection.inbox:
                self._connection.flush(give_back=True)
        if self.instance and inspect.isawaitable(result := self.instance.stop()):
            self._get_loop().run_until_complete(result)

    def end(self, failure: Failure | None) -> None:
        """Tell the node, and wait until it has heard: a frame sent just before an exit can be lost."""
        if failure is None and (loop := self._connection.loop):
            for task in (tasks := asyncio.all_tasks(loop)):
                task.cancel()
            if tasks:
                loop.run_until_complete(asyncio.wait(tasks, timeout=TASKS_END_S))
            closing = loop.create_task(loop.shutdown_asyncgens())
            loop.run_until_complete(asyncio.wait([closing], timeout=TASKS_END_S))
        self.ctx._sender.flush()
        self._connection.lock.acquire()  # or another thread would report on a handler that crashed
        has_quit = self.ctx._stops and not self._was_told
        self._connection.ask(frames.Exiting(failure or (QUIT if has_quit else None)))
