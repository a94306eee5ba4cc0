"""What a program leaves running outside its process group, as after `setsid`.

The node kills those when their actor dies. To end them with each run, the actor inherits them itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

_PR_SET_CHILD_SUBREAPER, _PR_GET_CHILD_SUBREAPER = 36, 37
_PATIENCE_S = 2.0
_REAP_EVERY_S = 0.05


@contextlib.contextmanager
def adopting() -> Iterator[Callable[[int], None]]:
    """On leaving, kill each child that this process has gained, and all under it. Only Linux can.

    Call what it gives now and then, with the program's pid. That reaps the orphans that have ended,
    as init would: they hold their pids until then, and the program may wait for one to be gone.
    """
    if sys.platform != "linux":
        yield lambda _: None
        return
    before, was_reaper, reap_at = _children(), ctypes.c_int(), 0.0

    def reap(spare: int) -> None:
        nonlocal reap_at
        if time.monotonic() >= reap_at:
            reap_at = time.monotonic() + _REAP_EVERY_S
            for pid in _children() - before - {spare}:
                _reap(pid)

    _prctl(_PR_GET_CHILD_SUBREAPER, ctypes.addressof(was_reaper))
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    try:
        yield reap
    finally:
        _kill_children(before)
        _prctl(_PR_SET_CHILD_SUBREAPER, was_reaper.value)


def _kill_children(spare: set[int]) -> None:
    """They are unreaped, so their pids are theirs. As each dies, its own children become ours."""
    deadline = time.monotonic() + _PATIENCE_S
    while (left := _children() - spare) and time.monotonic() < deadline:
        for pid in left:
            with contextlib.suppress(OSError):  # as under sudo
                os.kill(pid, signal.SIGKILL)
            _reap(pid)
        time.sleep(0.001)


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
