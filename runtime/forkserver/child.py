"""What a new process does between the fork and the worker loop."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import io
import os
import resource
import signal
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, NoReturn, Self

import msgspec

from ...protocols.control_frames import Code, Fork, Imports, Preload
from ...protocols.spec_codec import decode_child
from ...protocols.specs import Child, Sandbox
from .. import sandbox
from ..system import launch, processes
from ..system.statedir import workspace_of
from ..usercode import loading
from ..worker import log_capture, worker
from . import orphans, seeds, signals, stack_thread
from .descriptors import ActorDescriptors, scratch_file


class ForkTemplate(NamedTuple):
    """What every actor of one fork server starts from."""

    preload: Preload
    server_pid: int
    environment: dict[str, str]

    @classmethod
    def here(cls, preload: Preload) -> Self:
        """Call it before the user's imports, which can change the environment and what `sys.path` finds."""
        launch.dependency_directories()
        return cls(preload, os.getpid(), dict(os.environ))


class ChildStart(NamedTuple):
    """How one actor starts."""

    name: str
    spec: Child
    is_exec: bool
    files: dict[str, bytes] | None
    """Of its pinned modules, or None if it is to read its code from disk."""


class _Refused(Exception):
    """The process cannot be set up as its spec asks."""


def prepare(imports: Imports) -> None:
    """Ready an interpreter for the user's code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # What is still buffered is lost when an actor is killed.
    worker.preload()
    loading.adopt(imports)


def detach(origin: ForkTemplate, leave: Callable[[], None]) -> None:
    """In a fresh fork. `leave` lets go of what belongs to the fork server."""
    gc.freeze()  # The fork server's objects are never collected here, so their pages stay shared.
    os.setsid()
    processes.die_with_parent(signal.SIGKILL)
    if os.getppid() != origin.server_pid:
        os._exit(1)
    orphans.tag_as_ours()
    leave()


def run_child(
    order: Fork, start: ChildStart, origin: ForkTemplate, ends: ActorDescriptors, leave: Callable[[], None]
) -> NoReturn:
    """Turn a fresh fork into an actor."""
    process, (name, spec, is_exec, files) = order.process, start

    def run() -> int:
        detach(origin, leave)
        for fd, standard in ((ends.stdout, 1), (ends.stderr, 2)):
            os.dup2(fd, standard)
            os.close(fd)
        _apply(spec, origin)
        if is_exec:
            _exec(order, name, spec, origin, ends, Code() if files is None else loading.pinned(files))
        loading.find_in(files or {})
        os.environ[orphans.MARKER] = process
        seeds.renew()
        return _work(process, name, origin.preload.endpoint, ends.log, ends.cursor, ends.stack)

    _exit_after(process, run)


def resume(process: str, preload_fd: int, log_fd: int, cursor_fd: int, stack_fd: int) -> NoReturn:
    """Where an exec'd actor carries on."""

    def run() -> int:
        with open(preload_fd, "rb") as file:
            kinds = tuple[Preload, Fork, str, Code]
            preload, order, name, pinned = msgspec.msgpack.decode(file.read(), type=kinds)
        for fd in (log_fd, cursor_fd, stack_fd):
            os.set_inheritable(fd, False)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        log_capture.adopt(preload.logs)
        prepare(preload.imports)
        loading.pin(pinned)
        loading.find_in(pinned.files)
        if rules := decode_child(order.spec).sandbox:
            state_dir, files = (
                Path(os.fsdecode(order.state_dir)),
                map(os.fsdecode, preload.imports.files.values()),
            )
            code = [file for file in files if os.path.isfile(file)]
            sandbox.confine(rules, state_dir, workspace_of(order.state_dir, order.actor), code)
        return _work(process, name, preload.endpoint, log_fd, cursor_fd, stack_fd, rules)

    _exit_after(process, run)


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):  # The user's code may have closed or replaced them.
            stream.flush()


def _exit_after(process: str, run: Callable[[], int]) -> NoReturn:
    """Whatever happens, never return: below us on the stack is a copy of the fork server's loop."""
    code = 1
    try:
        code = run()
    except (_Refused, sandbox.CannotConfine) as refusal:
        os.write(2, f"bulkheads: {process} cannot start: {refusal}\n".encode(errors="backslashreplace"))
    except SystemExit as error:
        if isinstance(error.code, int | None):
            code = error.code or 0
        else:
            print(error.code, file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            flush_streams()
            os._exit(code & 0xFF)
        finally:
            os._exit(1)


def _apply(spec: Child, origin: ForkTemplate) -> None:
    if spec.cwd is not None:
        try:
            os.chdir(spec.cwd)
        except OSError as error:
            raise _Refused(
                f"cwd = {os.fspath(spec.cwd)!r}: {error.strerror}. Create the directory, or change cwd."
            ) from None
    if spec.nice:
        os.nice(spec.nice)
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft = spec.max_open_files or origin.preload.open_files
    if hard != resource.RLIM_INFINITY:
        soft = min(soft, hard)
    if soft > 0:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, soft if spec.max_open_files else hard))


def _exec(
    order: Fork, name: str, spec: Child, origin: ForkTemplate, ends: ActorDescriptors, code: Code
) -> NoReturn:
    process, inherited = order.process, origin.environment
    if spec.sandbox:
        inherited = sandbox.environment(spec.sandbox, inherited)
        sandbox.keep_no_files()
    preload_fd = scratch_file("preload")
    with open(preload_fd, "wb", closefd=False) as file:
        file.write(msgspec.msgpack.encode((origin.preload, order, name, code)))
        file.seek(0)
    fds = (preload_fd, ends.log, ends.cursor, ends.stack)
    for fd in fds:
        os.set_inheritable(fd, True)
    command = launch.python_command(f"bulkheads actor {process}", resume, process, *fds)
    signals.release_for_exec()
    try:
        os.execve(command[0], command, {**inherited, **spec.env, orphans.MARKER: process})
    except OSError as error:
        raise _Refused(f"{command[0]} could not be run: {error.strerror}.") from None


def _work(
    process: str,
    name: str,
    endpoint: bytes,
    log_fd: int,
    cursor_fd: int,
    stack_fd: int,
    rules: Sandbox | None = None,
) -> int:
    processes.set_name(process)
    faulthandler.enable(stack_fd)
    # It dies of these once it has dumped. Going on, it could take an interrupted system call for success.
    for number in (signals.DUMP_STACK, signal.SIGPROF):
        signal.signal(number, signal.SIG_DFL)
        faulthandler.register(number, stack_fd, chain=True)
    log_capture.begin(log_fd, name)
    stack_thread.start(log_fd)  # The first thread, so whatever confines the process must come before it.
    signals.release()

    def on_interrupt(handler: Callable[[], None]) -> None:
        signal.signal(signals.INTERRUPT, lambda *_: handler())
        faulthandler.register(signals.INTERRUPT, stack_fd, chain=True)

    return worker.run(process, endpoint, cursor_fd, on_interrupt, rules)
