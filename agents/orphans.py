"""What a program leaves running outside its process group, as after `setsid`.

The node kills those when their actor dies. To end them with each run, the actor inherits them itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path

from ..runtime.system.processes import LINUX

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_PATIENCE_S = 2.0
_REAP_EVERY_S = 0.05


class ProgramRun:
    """Knows one program's processes by a limit that they inherit, and that only real-time ones would feel."""

    def __init__(self) -> None:
        self._mark = 1 << 62 | int.from_bytes(os.urandom(7))
        self._spare = _children()
        self._reap_at = 0.0

    def mark(self) -> None:
        """In the program's process, before it execs."""
        if LINUX:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(
                    resource.RLIMIT_RTTIME, (self._mark, resource.getrlimit(resource.RLIMIT_RTTIME)[1])
                )

    def reap(self, program: int) -> None:
        """Now and then, as init would: the program may wait for an orphan's pid to be gone."""
        if time.monotonic() >= self._reap_at:
            self._reap_at = time.monotonic() + _REAP_EVERY_S
            for pid in self._orphans() - {program}:
                _reap(pid)

    def kill_orphans(self) -> None:
        """They are unreaped, so their pids are theirs. As each dies, its own children become ours."""
        deadline = time.monotonic() + _PATIENCE_S
        while (left := self._orphans()) and time.monotonic() < deadline:
            for pid in left:
                with contextlib.suppress(OSError):  # as under sudo
                    os.kill(pid, signal.SIGKILL)
                _reap(pid)
            time.sleep(0.001)

    def _orphans(self) -> set[int]:
        return set(filter(self._is_its_own, _children() - self._spare))

    def _is_its_own(self, pid: int) -> bool:
        try:
            return resource.prlimit(pid, resource.RLIMIT_RTTIME)[0] == self._mark
        except OSError:  # a sandbox shows no limits, but there only a program's orphan has left our session
            with contextlib.suppress(OSError):
                return os.getsid(pid) != os.getsid(0)
        return False


@contextlib.contextmanager
def adopting() -> Iterator[ProgramRun]:
    """On leaving, kill what the program has left running, and nothing else. Only Linux can."""
    if not LINUX:
        yield ProgramRun()
        return
    run, was_reaper = ProgramRun(), ctypes.c_int()
    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(was_reaper))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield run
    finally:
        run.kill_orphans()
        _prctl(_PR_SET_CHILD_SUBREAPER, was_reaper.value)


def _reap(pid: int) -> None:
    with contextlib.suppress(ChildProcessError):
        os.waitpid(pid, os.WNOHANG)


def _children() -> set[int]:
    """From /proc/self, which is all of /proc that a sandbox shows."""
    found: set[int] = set()
    for listing in Path("/proc/self/task").glob("*/children"):
        with contextlib.suppress(OSError):  # the thread has ended
            found.update(map(int, listing.read_bytes().split()))
    return found


def _prctl(option: int, argument: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (argument, 0, 0, 0)))
