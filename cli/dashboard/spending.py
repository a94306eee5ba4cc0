"""Tokens and cost, as running sums. Each record is read once, however often the page asks."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

from bulkheads import History
from bulkheads.agents import Usage

from ...agents.budget.usage import RunningUsage
from .excerpts import line
from .journal import usage_fields

_SLICE_S = 0.5
_MAX_GROUPS = 5000
_MAX_ROWS = 200
_MAX_PARTS = 12


class SpendingTables:
    def __init__(self, history: History) -> None:
        self._lock = threading.Lock()
        self._sums = RunningUsage(history, _MAX_GROUPS, "(others)")

    def read(self) -> dict[str, Any]:
        """Add up for a moment. If that was not enough, `complete` is False, and the next call goes on."""
        total, agents, models = Usage(), defaultdict[str, Usage](Usage), defaultdict[str, Usage](Usage)
        with self._lock:
            is_complete = self._sums.read_on(_SLICE_S)
            for (agent, model), used in self._sums.groups.items():
                for part in (total, agents[agent], models[model]):
                    part.add(used)
        tables = {"total": usage_fields(total), "agents": _largest(agents), "models": _largest(models)}
        return {"complete": is_complete, "since": self._sums.since, **tables}


def _largest(groups: dict[str, Usage]) -> dict[str, Any]:
    ranked = sorted(groups.items(), key=lambda item: -item[1].prompt_tokens - item[1].output_tokens)
    rows = [
        usage_fields(used) | {"name": line(name), "parts": _parts(used)} for name, used in ranked[:_MAX_ROWS]
    ]
    return {"rows": rows, "left_out": len(ranked) - len(rows)}


def _parts(used: Usage) -> list[tuple[str, int]]:
    ranked = sorted(used.shares.items(), key=lambda item: -item[1])
    return [(line(part), tokens) for part, tokens in ranked[:_MAX_PARTS] if tokens]
