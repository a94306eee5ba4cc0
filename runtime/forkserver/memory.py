"""Holding actors to `max_memory_mb`.

Pages shared with the fork server are free, and those of subprocesses count. An exact measurement walks
page tables, so it is made only when something has changed and the resident sizes add up to over the limit.
"""

from __future__ import annotations

import math
import os
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..system import processes
from .orphans import OrphanReaper

_CHECK_EVERY_S = 0.25
_SEARCH_EVERY_S = 1.0
_MB = 2**20
_PRIVATE_KB = re.compile(rb"^Private_\w+: +(\d+)", re.MULTILINE)

_Readings = dict[int, tuple[int, int]]
"""The resident bytes and the page faults of each process."""


@dataclass
class _Watched:
    limit_mb: float
    inherited_bytes: int
    family: list[int]
    readings: _Readings = field(default_factory=dict)


class MemoryWatch:
    def __init__(self, orphan_pids: OrphanReaper) -> None:
        self._orphans = orphan_pids
        self._watched: dict[int, _Watched] = {}
        self._check_at = 0.0
        self._search_at = 0.0
        self._newest_pid = b""

    @property
    def due_at(self) -> float:
        return self._check_at if self._watched else math.inf

    def watch(self, pid: int, limit_mb: float, *, forked: bool) -> None:
        self._watched[pid] = _Watched(limit_mb, _anonymous_bytes(os.getpid()) if forked else 0, [pid])

    def forget(self, pid: int) -> None:
        self._watched.pop(pid, None)

    def check(self, now: float) -> Iterator[tuple[int, str]]:
        """The actors that are over their limit, each with the reason in words."""
        if now < self.due_at:
            return
        self._check_at = now + _CHECK_EVERY_S
        search = self._may_have_new_subprocesses(now)
        owners = None
        for pid, watched in list(self._watched.items()):
            readings = _read(watched.family)
            changed = readings != watched.readings
            if not changed and not search:
                continue
            if owners is None:
                owners = self._orphans.owners()
            watched.family = _family([pid, *(stray for stray, owner in owners.items() if owner == pid)])
            # Newcomers count from the next check. Between vfork and exec, one has all its parent's memory.
            watched.readings = {member: readings[member] for member in watched.family if member in readings}
            if changed and (used_mb := _usage_mb_if_over(pid, watched)):
                yield pid, f"it used {used_mb} MB, over max_memory_mb={watched.limit_mb:g}"

    def _may_have_new_subprocesses(self, now: float) -> bool:
        """Starting a process nearly always shows as page faults. This catches the rest."""
        if now < self._search_at:
            return False
        self._search_at = now + _SEARCH_EVERY_S
        before = self._newest_pid
        try:
            with open("/proc/loadavg", "rb") as file:
                self._newest_pid = file.read().rpartition(b" ")[2]
        except OSError:
            return True
        return self._newest_pid != before


def _family(roots: list[int]) -> list[int]:
    return [member for root in roots for member in (root, *processes.descendants_of(root))]


def _read(pids: list[int]) -> _Readings:
    return {pid: (stat.resident_bytes, stat.page_faults) for pid in pids if (stat := processes.stat_of(pid))}


def _usage_mb_if_over(pid: int, watched: _Watched) -> int:
    limit_bytes = watched.limit_mb * _MB
    if sum(resident for resident, _ in watched.readings.values()) <= limit_bytes:
        return 0
    # What an actor allocates stops being private once it forks, yet is still its own.
    used = max(_private_bytes(pid) or 0, _anonymous_bytes(pid) - watched.inherited_bytes)
    for member in watched.readings.keys() - {pid}:
        private = _private_bytes(member)
        used += _anonymous_bytes(member) if private is None else private
    return math.ceil(used / _MB) if used > limit_bytes else 0


def _private_bytes(pid: int) -> int | None:
    if processes.LINUX:
        sizes_kb = _PRIVATE_KB.findall(processes.read_proc(pid, "smaps_rollup"))
        return sum(map(int, sizes_kb)) * 1024 if sizes_kb else None
    import psutil

    try:
        return int(psutil.Process(pid).memory_full_info().uss)
    except psutil.Error:
        return stat.resident_bytes if (stat := processes.stat_of(pid)) else None


def _anonymous_bytes(pid: int) -> int:
    pages = processes.read_proc(pid, "statm").split()
    return (int(pages[1]) - int(pages[2])) * resource.getpagesize() if pages else 0
