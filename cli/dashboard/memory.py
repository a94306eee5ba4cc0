"""How much memory each process holds, measured a few at a time."""

from __future__ import annotations

import contextlib
import time

import psutil

_FIRST_BUDGET_S = 0.25
_AGAIN_BUDGET_S = 0.005


class Memory:
    """Proportional set sizes, which add up though forks share pages. The kernel walks each page for them."""

    def __init__(self) -> None:
        self._bytes: dict[int, int] = {}  # the stalest first

    def measure(self, pids: set[int]) -> dict[int, int]:
        self._bytes = {pid: size for pid, size in self._bytes.items() if pid in pids}
        known, new = list(self._bytes), sorted(pids - self._bytes.keys())
        for some, budget_s in ((known, _AGAIN_BUDGET_S), (new, _FIRST_BUDGET_S)):
            deadline = time.monotonic() + budget_s
            for pid in some:
                self._bytes.pop(pid, None)
                with contextlib.suppress(psutil.Error):
                    self._bytes[pid] = _size(psutil.Process(pid))
                if time.monotonic() > deadline:
                    break
        return self._bytes


def _size(process: psutil.Process) -> int:
    try:
        info = process.memory_full_info()
    except psutil.AccessDenied:
        return int(process.memory_info().rss)
    return int(getattr(info, "pss", info.uss))
