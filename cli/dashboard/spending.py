"""Tokens and cost, as running sums. Each record is read once, however often the page asks."""

from __future__ import annotations

import threading
import time
from typing import Any

from bulkheads import Activity, History
from bulkheads.agents import Usage

from .excerpts import line
from .journal import usage_fields

_SLICE_S = 0.5
_MAX_GROUPS = 5000
_MAX_ROWS = 200
_MAX_PARTS = 12
_OTHERS = "(others)"


class SpendingTables:
    def __init__(self, history: History) -> None:
        self._history = history
        self._lock = threading.Lock()
        self._reset()

    def read(self) -> dict[str, Any]:
        """Add up for a moment. If that was not enough, `complete` is False, and the next call goes on."""
        with self._lock:
            is_complete = self._catch_up()
            return {
                "complete": is_complete,
                "since": self._since,
                "total": usage_fields(self._total),
                "agents": _largest(self._agents),
                "models": _largest(self._models),
            }

    def _reset(self) -> None:
        self._last: Activity | None = None
        self._since: float | None = None
        self._total = Usage()
        self._agents: dict[str, Usage] = {}
        self._models: dict[str, Usage] = {}

    def _catch_up(self) -> bool:
        deadline, last = time.monotonic() + _SLICE_S, self._last
        records = self._history.activities(after=last.id - 1 if last else 0)
        # The last one is read again, to notice a journal that was deleted and begun anew.
        if last and ((again := next(records, None)) is None or (again.id, again.at) != (last.id, last.at)):
            self._reset()
            records = self._history.activities()
        for record in records:
            self._add(record)
            if time.monotonic() > deadline:
                return False
        return True

    def _add(self, record: Activity) -> None:
        self._last = record
        if used := Usage.of(record):
            self._since = self._since or record.at
            self._total.add(used)
            for groups, name in ((self._agents, record.details["agent"]), (self._models, record.name)):
                key = name if name in groups or len(groups) < _MAX_GROUPS else _OTHERS
                groups.setdefault(key, Usage()).add(used)


def _largest(groups: dict[str, Usage]) -> dict[str, Any]:
    ranked = sorted(groups.items(), key=lambda item: -item[1].prompt_tokens - item[1].output_tokens)
    rows = [
        usage_fields(used) | {"name": line(name), "parts": _parts(used)} for name, used in ranked[:_MAX_ROWS]
    ]
    return {"rows": rows, "left_out": len(ranked) - len(rows)}


def _parts(used: Usage) -> list[tuple[str, int]]:
    ranked = sorted(used.shares.items(), key=lambda item: -item[1])
    return [(line(part), tokens) for part, tokens in ranked[:_MAX_PARTS] if tokens]
