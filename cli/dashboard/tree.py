"""The live tree: statuses, the rates between readings, and what an operator should look at."""

from __future__ import annotations

import contextlib
import threading
import time
from collections import deque
from concurrent.futures import Future
from typing import Any, NamedTuple

from bulkheads import BulkheadsError, History, JournalError, Node, Stack, Stats, Status

from ...runtime.system.statedir import shares_pids
from .conversations import state as stored_state
from .excerpts import line, progress_of, report
from .link import NodeLink
from .memory import Memory

_ANSWER_S = 2.0
_RATE_READINGS = 5
_PULSE_READINGS = 60
_GAP_S = 15.0  # readings further apart than this were not one watch, and give no present rate
_RECENT_CRASH_S = 60.0
_MAX_HANDLING = 50
_MAX_COUNTED_APPROVALS = 100  # counting them reads their details
_STACK_S = 10.0
_STACK_WAIT_S = 0.3
_OUTPUT_LINES = 30


class _Reading(NamedTuple):
    at: float
    monotonic: float
    statuses: dict[str, Status]
    stats: Stats

    @property
    def restarts(self) -> int:
        return sum(status.restarts for status in self.statuses.values())

    @classmethod
    def of(cls, node: Node) -> _Reading:
        statuses = node.status()
        return cls(time.time(), time.monotonic(), statuses, node.stats())


class TreeView:
    """It asks the node only when a page asks it, and has at most one question outstanding."""

    def __init__(self, link: NodeLink, history: History, stuck_s: float) -> None:
        self._link = link
        self._stack: tuple[tuple[int, str, int], float, Future[list[Stack]]] | None = None
        self._history = history
        self._stuck_s = stuck_s
        self._lock = threading.Lock()
        self._pending: Future[_Reading] | None = None
        self._readings: deque[_Reading] = deque(maxlen=_RATE_READINGS)
        self._pulse: deque[float] = deque(maxlen=_PULSE_READINGS)
        self._crashed_at: dict[str, float] = {}
        self._memory = Memory()
        self._latest: dict[str, Any] = {"at": None, "rows": [], "pulse": []}

    def read(self) -> dict[str, Any]:
        """`state` is "up", "down" or "silent". Unless it is up, the rest is as it last was."""
        with self._lock:
            state, why = "up", None
            try:
                self._pending = self._pending or self._link.ask(_Reading.of)
                self._take(self._pending.result(_ANSWER_S))
            except TimeoutError:
                state = "silent"
            except BulkheadsError as error:
                state, why = "down", line(str(error))
            finally:
                if state != "silent":
                    self._pending = None
            dead, asking = dict[str, int](), 0
            with contextlib.suppress(JournalError):  # the journal's own views say so
                dead, asking = (
                    self._history._dead_counts(),
                    len(self._history.approvals(limit=_MAX_COUNTED_APPROVALS)),
                )
            counts = {
                "dead": sum(dead.values()),
                "approvals": asking,
                "approvals_is_more": asking == _MAX_COUNTED_APPROVALS,
            }
            rows = [row | {"letters": dead.get(row["name"], 0)} for row in self._latest["rows"]]
            return self._latest | counts | {"rows": rows, "state": state, "why": why}

    def names_under(self, name: str) -> set[str] | None:
        """With its own. None for all that the node has had."""
        statuses, names = self._readings[-1].statuses if self._readings else {}, {name}
        if not name or name == next(iter(statuses), None):
            return None
        for status in statuses.values():  # each follows its supervisor
            if status.parent in names:
                names.add(status.name)
        return names

    def actor(self, name: str) -> dict[str, Any]:
        """What is too long to send for every row."""
        status = self._readings[-1].statuses.get(name) if self._readings else None
        entries = self._history.logs(name, lines=_OUTPUT_LINES) if status and status.kind == "actor" else ()
        error = (status and status.last_error) or ""
        for crash in self._history.events(kind="crashed", name=name, limit=1):
            if error and crash.text.endswith(error):
                error += f"\n\n{crash.details.get('traceback', '')}"
        handling = sorted(status.handling if status else (), key=lambda item: -item.for_s)[:_MAX_HANDLING]
        infos = self._history._node.infos([item.message_id for item in handling])
        return {
            "progress": {message_id: progress_of(info) for message_id, info in infos.items()},
            "last_error": report(error.strip()),
            **stored_state(self._history, {"name": name}),
            "stacks": self._stacks_if_stuck(status) if status else [],
            "output": [{"at": e.at, "text": report(e.text, 1000)} for e in entries if e.stream != "node"],
        }

    def _stacks_if_stuck(self, status: Status) -> list[dict[str, Any]]:
        """Taken seldom and not waited for, since an actor that holds the GIL is slow to answer."""
        if not (pids := {work.pid for work in status.handling if work.for_s >= self._stuck_s}):
            return []
        longest = max(status.handling, key=lambda work: work.for_s)
        about, now = (longest.pid, longest.message_id, len(pids)), time.monotonic()
        if self._stack is None or self._stack[0] != about or now - self._stack[1] > _STACK_S:
            self._stack = about, now, self._link.ask(lambda node: node.stack(status.name))
        with contextlib.suppress(TimeoutError, BulkheadsError):
            stacks = [stack for stack in self._stack[2].result(_STACK_WAIT_S) if stack.pid in pids]
            return [
                {"pid": s.pid, "actor": line(s.actor), "text": report(s.problem or s.text)} for s in stacks
            ]
        return []

    def _take(self, reading: _Reading) -> None:
        before = self._readings[-1] if self._readings else reading
        self._readings.append(reading)
        is_same_node = before.stats.supervisor_pid == reading.stats.supervisor_pid
        if not is_same_node or reading.monotonic - before.monotonic > _GAP_S:
            before = reading
            self._readings = deque([reading], _RATE_READINGS)
            self._pulse.clear()
        if before is reading or reading.restarts != before.restarts:
            with contextlib.suppress(JournalError):
                crashes = self._history.events(kind="crashed")
                self._crashed_at = {event.name.partition("/")[0]: event.at for event in crashes}
        pids = {pid for status in reading.statuses.values() for pid in status.pids}
        sizes = self._memory.measure(pids) if shares_pids(self._history._path.parent) else {}
        rows = [self._row(status, reading, sizes) for status in reading.statuses.values()]
        if before is not reading:
            self._pulse.append(round(sum(row["rate"] or 0 for row in rows), 2))
        self._latest = {
            "at": reading.at,
            "rows": rows,
            "pulse": list(self._pulse),
            "name": next(iter(reading.statuses), None),
            "measured": len(sizes),
            "storage_error": line(reading.stats.storage_error),
        }

    def _row(self, status: Status, reading: _Reading, sizes: dict[int, int]) -> dict[str, Any]:
        first, rate = self._readings[0], None
        if first is not reading and (old := first.statuses.get(status.name)):
            rate = round(max(0, status.handled - old.handled) / (reading.monotonic - first.monotonic), 2)
        handling = sorted(status.handling, key=lambda item: -item.for_s)[:_MAX_HANDLING]
        return vars(status) | {
            "last_error": line(status.last_error),
            "handling": [
                vars(item) | {"recipient": line(item.recipient), "stuck": item.for_s >= self._stuck_s}
                for item in handling
            ],
            "handling_count": len(status.handling),
            "rate": rate,
            "memory_bytes": sum(sizes.get(pid, 0) for pid in status.pids) or None,
            "behind": (status.oldest_wait_s or 0) >= self._stuck_s,
            "concern": self._concern(status, reading.at),
        }

    def _concern(self, status: Status, now: float) -> str | None:
        """The gravest reason to look at it."""
        if status.state in ("failing", "restarting"):
            return status.state
        if status.state == "stopped":
            return "stopped" if status.queued or status.last_error else None
        if any(item.for_s >= self._stuck_s for item in status.handling):
            return "stuck"
        if status.state == "paused":
            return "paused"
        if (status.oldest_wait_s or 0) >= self._stuck_s:
            return "behind"
        return "restarted" if now - self._crashed_at.get(status.name, 0) < _RECENT_CRASH_S else None
