"""`run --detach`: a host that outlives the command, and tells it how the start went."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from pathlib import Path
from typing import NoReturn

from bulkheads import BulkheadsError, Node, StartFailed

from ..runtime.system.processes import close_all_but
from . import STOP_SIGNALS
from .hosting import host, is_under_nohup, log
from .nodelog import said_since
from .reporting import Reporting

_UP = b"\0"


def detach(file: Path, state_dir: Path, fsync: bool | None, watch: bool, reporting: Reporting) -> int:
    """Return the host's pid once the tree is up, or raise `StartFailed` once all of it is gone."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a standard stream was closed, and the pipe must not take its number
    os.close(fd)
    reading, writing = os.pipe()
    numbers = [*STOP_SIGNALS, *([] if is_under_nohup() else [signal.SIGHUP])]
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)  # until each side has its handlers
    # Forking is safe here: the command has started no thread and opened no socket.
    if (pid := os.fork()) == 0:
        _be_daemon(file, state_dir, fsync, watch, reporting, writing)
    os.close(writing)
    was_signalled = False

    def pass_on(*_: object) -> None:
        nonlocal was_signalled
        was_signalled = True
        os.kill(pid, signal.SIGTERM)

    for number in numbers:
        signal.signal(number, pass_on)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    with open(reading, "rb") as pipe:
        report = pipe.read()
    signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
    if report == _UP and not was_signalled:
        return pid
    with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
        os.waitpid(pid, 0)
    why = report.removeprefix(_UP).decode()
    raise StartFailed(why or "The node was stopped while it was starting.")


def _be_daemon(
    file: Path, state_dir: Path, fsync: bool | None, watch: bool, reporting: Reporting, report_fd: int
) -> NoReturn:
    code = 1
    try:
        os.setsid()
        for standard in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), standard)
        # Whoever reads any pipe that we inherited would wait for as long as the node runs.
        close_all_but({0, 1, 2, report_fd})
        code = _serve(file, state_dir, fsync, watch, reporting, report_fd)
    finally:
        os._exit(code)  # never return into the command's own stack


def _serve(
    file: Path, state_dir: Path, fsync: bool | None, watch: bool, reporting: Reporting, report_fd: int
) -> int:
    began_at, is_up, why = time.time(), False, ""

    def report(data: bytes) -> None:
        with contextlib.suppress(BrokenPipeError), open(report_fd, "wb") as pipe:
            pipe.write(data)

    def on_up(_: Node) -> None:
        nonlocal is_up
        is_up = True
        report(_UP)

    try:
        host(file, state_dir, fsync, watch, reporting, on_up)
    except BulkheadsError as error:
        why = str(error)  # if the root gave up, the log has said so
    except Exception as error:
        why = f"The host failed: {error!r}"
        log.exception("The host failed.")
    if why and not is_up:
        said = "" if why.startswith("A node is already running") else said_since(state_dir, began_at)
        text = f"{why}\n\nThe node's output:\n{said}" if said.strip() else why
        report(text.encode(errors="backslashreplace"))
    return int(bool(why))
