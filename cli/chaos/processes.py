"""Processes as the operating system sees them, whatever the node says.

A `psutil.Process` remembers when its process began, so a reused pid is never taken for it.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Iterable

import psutil

MARK = "BULKHEADS_CHAOS_RUN"
_GRACE_S = 2.0


def family(pid: int) -> list[psutil.Process]:
    """A process and its descendants, or nothing if it is gone."""
    try:
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def survivors(doomed: Iterable[psutil.Process]) -> list[psutil.Process]:
    """Those that are still alive after the time that a killed process may need to go."""
    left, deadline = list(doomed), time.monotonic() + _GRACE_S
    while (left := [process for process in left if is_alive(process)]) and time.monotonic() < deadline:
        time.sleep(0.005)
    return left


def strike(process: psutil.Process, number: signal.Signals) -> bool:
    """Signal a living descendant of this process. False for any other."""
    try:
        if is_alive(process) and any(parent.pid == os.getpid() for parent in process.parents()):
            process.send_signal(number)
            return True
    except psutil.Error:
        pass
    return False


def marked(token: str) -> list[psutil.Process]:
    """Our descendants that inherited this run's mark, even those that have lost their parent."""
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.uids().real == os.getuid() and process.environ().get(MARK) == token:
                found.append(process)
    return found


def end(orphans: Iterable[psutil.Process]) -> None:
    for process in orphans:
        with contextlib.suppress(psutil.Error):
            process.kill()
