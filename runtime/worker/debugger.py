"""`breakpoint()` in an actor: pdb on the host's terminal, while the node's limits stand still."""

from __future__ import annotations

import contextlib
import fcntl
import logging
import os
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any, TextIO

from ...protocols import frames
from ..system import processes
from .connection import ActorConnection
from .invocation import current_invocation


class Debugger:
    def __init__(self, connection: ActorConnection, name: str) -> None:
        self._connection, self._name = connection, name
        self._has_warned = False

    def install(self) -> None:
        """`PYTHONBREAKPOINT` keeps its meaning."""
        if not os.environ.get("PYTHONBREAKPOINT"):
            sys.breakpointhook = self._break

    def _break(self, *_: Any, header: str | None = None, **__: Any) -> None:
        frame, answer = sys._getframe(1), self._connection.ask(frames.Debug(0))
        if (fd := _open_terminal(answer.value)) is not None:
            return self._trace(frame, open(fd), open(os.dup(fd), "w", buffering=1), header)
        if not self._has_warned:
            self._has_warned, place = True, f"{frame.f_code.co_filename}:{frame.f_lineno}"
            why = "it is sandboxed" if answer.error else "the node is not in the foreground of a terminal"
            logging.getLogger("bulkheads").warning(
                "breakpoint() at %s was passed over, since %s.", place, why
            )
        return None

    def _trace(self, frame: FrameType, reader: TextIO, writer: TextIO, header: str | None) -> None:
        import pdb  # it takes megabytes

        stopped = self._stopped

        class OnTerminal(pdb.Pdb):
            def interaction(self, *args: Any) -> None:
                with stopped(reader):
                    super().interaction(*args)

        debugger = OnTerminal(stdin=reader, stdout=writer, nosigint=True, skip=["bulkheads.runtime.*"])
        debugger.prompt = f"(Pdb {self._name}) "
        if header:
            debugger.message(header)
        debugger.set_trace(frame)  # last, since it stops at the next line that is not ours

    @contextlib.contextmanager
    def _stopped(self, terminal: TextIO) -> Iterator[None]:
        """The lock gives the terminal to one debugger at a time, whatever its process."""
        clock, work = self._connection.clock, current_invocation.get()
        self._connection.ask(frames.Debug(1))
        began, self._connection.is_debugged = clock.monotonic(), True
        fcntl.flock(terminal, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(terminal, fcntl.LOCK_UN)
            self._connection.is_debugged = False
            if work:
                work.began_at += clock.monotonic() - began
            self._connection.ask(frames.Debug(-1))


def _open_terminal(host_pid: int | None) -> int | None:
    if host_pid and (path := processes.foreground_terminal(host_pid)):
        with contextlib.suppress(OSError):
            return os.open(path, os.O_RDWR | os.O_NOCTTY)  # or the leader of a session could make it its own
    return None
