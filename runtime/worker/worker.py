"""The life of an actor's process: start, wait, work, and end."""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import os
from functools import partial
from pathlib import Path
from typing import Any

from ...protocols import codec, frames
from ...protocols.envelope import Failure, new_sandbox_origin
from ...protocols.errors import StartFailed
from ...protocols.spec_codec import decode_child
from ...protocols.specs import Child, Sandbox
from .. import sandbox
from ..actor import Actor
from ..client.client import Client
from ..client.waiting import REAL_CLOCK
from ..system import processes
from ..usercode import loading
from ..usercode.schema import ActorSchema, check_arguments, check_class, schema_of, take_settings
from ..usercode.validator import Validator
from . import exiting, log_capture
from .connection import ActorConnection
from .context import Context
from .runner import Runner, failure_of
from .sender import ActorSender, carry_context_to_pools, current_invocation
from .state import ActorState
from .steps import Steps
from .transport import ActorSocket

_TASKS_END_S = 1.0
_QUIT = Failure("normal", "it called ctx.stop()")
"""Tells an actor's own stop from one that was asked of it, after which a reload would start another."""


def preload() -> None:
    """Do in the fork server what each actor would otherwise do, and hold in private memory."""
    processes.keep_freed_memory()
    carry_context_to_pools()
    Validator(dict[str, int], "payload").load(codec.encode({"warm": 1}), 0)
    frames.unpack_for_actor(frames.pack(frames.Ping()))


def preload_class(path: str) -> None:
    schema_of(cls := loading.resolve(path))
    getattr(cls, "__preload__", lambda: None)()


def run(process: str, endpoint: bytes, cursor_fd: int, rules: Sandbox | None = None) -> int:
    connection = ActorConnection(ActorSocket(process, endpoint), REAL_CLOCK)
    origins = (new_sandbox_origin(), new_sandbox_origin()) if rules else ()
    init = connection.greet(origins)
    spec = decode_child(init.spec)
    processes.set_name(spec.name)
    origin, spool_in = (origins[0], None) if origins else ("", Path(os.fsdecode(init.state_dir)))
    new_client = partial(Client, lambda: endpoint, init.name, origin=origin, spool_in=spool_in)
    sender = ActorSender(spec, init.name, connection, new_client, origins)
    if rules:
        sender.connect_now()
        sandbox.seal_sockets(rules)
    ctx = Context(connection, sender, Steps(connection, sender), init.state_dir)
    worker = Worker(spec, connection, sender, ctx)
    with exiting.removing_temporary_files() if worker.is_probe else contextlib.nullcontext():
        failure = worker.live(init, cursor_fd)
    worker.end(failure)
    if not failure:
        connection.lock.release()  # the threads that are about to be joined may still send
    if not worker.is_probe:
        exiting.finish(joins_threads=not failure, in_use=(connection, sender))
        sender.flush()
    return 1 if failure else 0


class Worker:
    def __init__(self, spec: Child, connection: ActorConnection, sender: ActorSender, ctx: Context) -> None:
        self.started = self._was_told = False
        self.is_probe = spec.keyed and ctx.name == spec.name
        self._spec, self._connection, self._sender, self._ctx = spec, connection, sender, ctx
        self._loop: asyncio.AbstractEventLoop | None = None

    def live(self, init: frames.Init, cursor_fd: int) -> Failure | None:
        """Start and serve. Returns how it crashed, if it did."""
        try:
            if self.is_probe:
                self._probe()
            else:
                self._start(init.state, cursor_fd)
                self._serve()
        except BaseException as error:
            failure = failure_of(error, "crashed")
            if isinstance(error, StartFailed) and not self.started:
                failure.type = failure.traceback = ""  # it names the cause and the mend itself
            return failure
        return None

    def _start(self, stored_state: bytes | None, cursor_fd: int) -> None:
        spec = self._spec
        cls = loading.resolve(spec._actor_path)
        log_capture.lower_levels()
        actor_schema = check_class(spec, cls)
        if any(signature.is_async for signature in actor_schema.handlers.values()):
            self._get_loop()  # so that __init__ can make tasks on it
        self.actor = actor = cls.__new__(cls)
        actor.ctx = self._ctx
        self._ctx._steps.state = state = ActorState(actor, actor_schema.state) if actor_schema.state else None
        if state:
            state.load(self._ctx.name, stored_state, actor_schema.new_state)
        args = self._configure(actor)
        try:
            actor.__init__(**args)
        except TypeError:
            check_arguments(spec, cls)  # if that is the cause, this names the mend
            raise
        getattr(actor, "__ready__", lambda: None)()
        if state:
            state.settle()
        self._runner = Runner(actor, actor_schema, spec, cursor_fd, self._ctx, self._get_loop)
        self._report_ready(cls, actor_schema)

    def _probe(self) -> None:
        """Check what can be checked of a keyed child without a key, and so without its `__init__`."""
        cls = loading.resolve(self._spec._actor_path)
        actor_schema = check_class(self._spec, cls)
        check_arguments(self._spec, cls)
        if hasattr(cls, "__ready__") and cls.__init__ is object.__init__:
            actor = cls.__new__(cls)
            actor.ctx = self._ctx
            self._configure(actor)
            actor.__ready__()
        self._report_ready(cls, actor_schema)

    def _configure(self, actor: Actor) -> dict[str, Any]:
        args = {key: codec.decode_classes(data, loading.resolve) for key, data in self._spec.args.items()}
        return take_settings(actor, args)

    def _report_ready(self, cls: type[Actor], actor_schema: ActorSchema) -> None:
        signatures = actor_schema.handlers.items()
        ready = frames.Ready(
            {kind: s.payload.version for kind, s in signatures if s.payload and not s.options.any_kind},
            {
                kind: frames.Batching(s.options.batch_size, s.options.batch_wait_s)
                for kind, s in signatures
                if s.options.batch_size
            },
            cls.on_stop is not Actor.on_stop,
        )
        self._sender.flush()
        with self._connection.lock:
            self._connection.send(ready)
        self.started = True

    def _serve(self) -> None:
        connection, beat_s = self._connection, min(self._spec.heartbeat_timeout_s / 4, 3600)
        self._sender.serving, now = True, connection.clock.monotonic
        while True:
            with connection.lock:
                if connection.pinged or now() - connection.sent_at >= beat_s:
                    connection.send(frames.Heartbeat(connection.pinged))
                    connection.pinged = False
                connection.read()  # last, since a send can swallow the edge that the descriptor would show
            if connection.stopping:
                return self._stop()
            if self._ctx._stops:
                return None
            if connection.inbox:
                self._runner.work()
                if self._loop:
                    self._loop.stop()
                    self._loop.run_forever()  # background tasks get a turn, however much mail there is
            elif not connection.pinged:
                connection.transport.idle(beat_s - (now() - connection.sent_at), self._loop)

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        if self._loop is None:
            self._loop = self._connection.clock.new_event_loop()
        asyncio.set_event_loop(self._loop)  # a plain handler's asyncio.run may have unset it
        return self._loop

    def _stop(self) -> None:
        current_invocation.set(None)
        self._was_told = not self._ctx._stops
        with self._connection.lock:
            if self._connection.inbox:
                self._connection.flush(give_back=True)
        self._sender.serving = False
        result: Any = self.actor.on_stop()
        if inspect.isawaitable(result):
            self._get_loop().run_until_complete(result)

    def end(self, failure: Failure | None) -> None:
        """Tell the node, and wait until it has heard: a frame sent just before an exit can be lost."""
        if failure is None and self._loop:
            for task in (tasks := asyncio.all_tasks(self._loop)):
                task.cancel()
            if tasks:
                self._loop.run_until_complete(asyncio.wait(tasks, timeout=_TASKS_END_S))
            closing = self._loop.create_task(self._loop.shutdown_asyncgens())
            self._loop.run_until_complete(asyncio.wait([closing], timeout=_TASKS_END_S))
        self._sender.flush()
        self._connection.lock.acquire()  # or its second thread would report on a handler that crashed
        self._connection.ask(
            frames.Exiting(failure or (_QUIT if self._ctx._stops and not self._was_told else None))
        )
