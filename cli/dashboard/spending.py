"""Tokens and cost, as running sums. Each record is read once, however often the page asks."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

from bulkheads import History
from bulkheads.agents import Usage

from ...agents.budget.usage import RunningUsage
from .excerpts import line
from .queries import pick

_SLICE_S = 0.5
_MAX_GROUPS = 5000
_MAX_ROWS = 200
_MAX_PARTS = 12


class SpendingTables:
    def __init__(self, history: History) -> None:
        self._lock = threading.Lock()
        self._sums = RunningUsage(history, _MAX_GROUPS, "(others)")

    def read(self, order: str = "") -> dict[str, Any]:
        """Add up for a moment. If that was not enough, `complete` is False, and the next call goes on."""
        total, agents, models = Usage(), defaultdict[str, Usage](Usage), defaultdict[str, Usage](Usage)
        with self._lock:
            is_complete = self._sums.read_on(_SLICE_S)
            for (agent, model), used in self._sums.groups.items():
                for part in (total, agents[agent], models[model]):
                    part.add(used)
        tables = {
            "total": usage_fields(total),
            "agents": _largest(agents, order),
            "models": _largest(models, order),
        }
        return {"complete": is_complete, "since": self._sums.since, **tables}


def usage_fields(used: Usage) -> dict[str, Any]:
    fields = "requests failed_requests prompt_tokens output_tokens cache_read_tokens cache_hit_rate"
    return pick(used, f"{fields} cost_usd known_cost_usd peak_context_tokens")


def _largest(groups: dict[str, Usage], order: str) -> dict[str, Any]:
    """By a figure, by "name", or by default by cost."""

    def rank(name: str) -> tuple[Any, ...]:
        figures = usage_fields(used := groups[name]) | {"tokens": used.prompt_tokens + used.output_tokens}
        return (
            (name,)
            if order == "name"
            else (-(figures.get(order or "known_cost_usd") or 0), -figures["tokens"])
        )

    ranked = [(name, groups[name]) for name in sorted(groups, key=rank)]
    rows = [
        usage_fields(used) | {"name": line(name), "parts": _parts(used)} for name, used in ranked[:_MAX_ROWS]
    ]
    return {"rows": rows, "left_out": len(ranked) - len(rows)}


def _parts(used: Usage) -> list[tuple[str, int]]:
    ranked = sorted(used.shares.items(), key=lambda item: -item[1])
    return [(line(part), tokens) for part, tokens in ranked[:_MAX_PARTS] if tokens]
