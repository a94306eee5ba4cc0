"""Whose subprocess is this? The fork server inherits every orphan under it, and must kill the right ones.

An orphan is a child of the fork server that is not an actor. Its owner is told by the first of these:

1. Its session, which is its actor's unless it called `setsid`.
2. Its brand: the actor's pid, kept in a resource limit that Linux no longer enforces. Unlike a variable,
   that survives `env -i`, and can be read from a process that forked and never exec'd.
3. The marker variable, for systems on which that limit cannot be set.

Orphans are our own unreaped children, so their pids cannot be reused while we signal them.
"""

from __future__ import annotations

import contextlib
import math
import os
import resource
import signal
from collections.abc import Collection, Mapping

from ..system import processes

MARKER = "BULKHEADS_ACTOR"
PATIENCE_S = 2.0
"""How long a death waits to be reported for subprocesses that SIGKILL does not end, as on a hung disk."""

_RLIMIT_LOCKS = 10
_BRAND = 0xB << 40
_PID_MASK = 2**32 - 1
_LONG_DEAD = 0


def tag_as_ours() -> None:
    """Mark this process, and all that descend from it, as belonging to it."""
    if processes.LINUX:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(_RLIMIT_LOCKS, (_BRAND | os.getpid(), resource.getrlimit(_RLIMIT_LOCKS)[1]))


def _brand_of(pid: int) -> int | None:
    with contextlib.suppress(AttributeError, OSError):
        limit = resource.prlimit(pid, _RLIMIT_LOCKS)[0]
        if limit & ~_PID_MASK == _BRAND:
            return limit & _PID_MASK
    return None


class OrphanReaper:
    def __init__(self, living: Collection[int], pids: Mapping[str, int]) -> None:
        """Takes live views of the living actors, oldest first, and of the pid of each unreported one."""
        self._living = living
        self._pids = pids
        self._server = os.getpid()
        self._own_marker = processes.variable_of(self._server, MARKER)  # Set if our host is an actor itself.
        self._killed_at: dict[int, float] = {}
        self._spared_until: dict[int, float] = {}
        self.due_at = math.inf
        """When to sweep again, though nothing has been reaped."""

    @property
    def dying(self) -> bool:
        return bool(self._killed_at)

    def owners(self, ended: Collection[int] = ()) -> dict[int, int | None]:
        """Each orphan's owner: an actor's pid, ours if an import started it, or None if nothing tells."""
        if not processes.LINUX:
            return {}
        children = processes.children_of(self._server)
        return {pid: self._owner(pid, ended) for pid in children if pid not in self._living}

    def sweep(self, ended: Collection[int], now: float) -> set[int]:
        """Kill the orphans that no living actor owns. Returns those of `ended` that may have some left.

        An orphan's children become orphans as it dies, so call this again after each reaping.
        """
        waiting: set[int] = set()
        killed_at = {}
        doomed = {pid: owner for pid, owner in self.owners(ended).items() if not self._is_wanted(pid, owner)}
        spared = self._trackers_to_spare(doomed, now)
        for pid, owner in doomed.items():
            if pid not in spared and not self._kill(pid, spared.values()):
                continue
            killed_at[pid] = self._killed_at.get(pid, now)
            if now - killed_at[pid] < PATIENCE_S:
                waiting.update([owner] if owner is not None and owner in ended else ended)
        self._killed_at = killed_at
        return waiting

    def _trackers_to_spare(self, doomed: Collection[int], now: float) -> dict[int, int]:
        """The group of each resource tracker, at or under these orphans, whose grace has not run out."""
        family = (pid for stray in doomed for pid in (stray, *processes.descendants_of(stray)))
        self._spared_until = {
            pid: self._spared_until.get(pid, now + processes.TRACKER_GRACE_S)
            for pid in filter(processes.is_resource_tracker, family)
        }
        groups = {}
        for pid, until in self._spared_until.items():
            if now < until:
                with contextlib.suppress(OSError):
                    groups[pid] = os.getpgid(pid)
        self.due_at = min((self._spared_until[pid] for pid in groups), default=math.inf)
        return groups

    def _owner(self, pid: int, ended: Collection[int]) -> int | None:
        with contextlib.suppress(OSError):
            session = os.getsid(pid)
            if session in self._living or session in ended or session == self._server:
                return session
        if owner := _brand_of(pid):
            return owner
        marker = processes.variable_of(pid, MARKER)
        return None if marker is None or marker == self._own_marker else self._pids.get(marker, _LONG_DEAD)

    def _is_wanted(self, pid: int, owner: int | None) -> bool:
        if owner is not None:
            return owner in self._living or owner == self._server
        # It could be the helper of any living actor that is older than it is.
        oldest = processes.stat_of(next(iter(self._living), 0))
        stray = processes.stat_of(pid)
        return oldest is not None and stray is not None and oldest.started_s <= stray.started_s

    def _kill(self, pid: int, spared_groups: Collection[int]) -> bool:
        try:
            # The whole group at once, so that one which keeps forking cannot stay ahead of us.
            group = os.getpgid(pid)
            if group > 1 and group not in self._living and group not in (self._server, *spared_groups):
                os.killpg(group, signal.SIGKILL)
            os.kill(pid, signal.SIGKILL)
        except OSError:
            return False  # It has become another user's, as under sudo. Waiting would not help.
        return True
