"""Agents' requests, tokens and cost as counters. Each scrape reads only the records that are new."""

from __future__ import annotations

import contextlib
import threading

from prometheus_client.core import CounterMetricFamily, Metric

from bulkheads import History, JournalError

from ..agents.budget.usage import RunningUsage

MAX_SERIES = 1000
"""Pairs of agent and model. Any more are added up as one."""
OTHER = "(other)"

_TOKEN_TYPES = ("input", "output", "cache_read", "cache_write")
_COUNTERS = {
    "requests": "Requests to a model.",
    "failed_requests": "Requests that ended in an error status or a broken connection.",
    "unpriced_requests": "Requests that had no price, and so add nothing to the cost.",
    "cost_usd": "Cost in US dollars.",
}


class SpendingCounters:
    def __init__(self, history: History, *, past: bool) -> None:
        self._lock, after = threading.Lock(), 0
        # Retention makes a sum of the past shrink, and Prometheus would take all of that sum for new.
        if not past:
            with contextlib.suppress(JournalError):  # no node has run there yet
                after = history.last_activity_id()
        self._sums = RunningUsage(history, MAX_SERIES, OTHER, after=after)

    def collect(self) -> list[Metric]:
        labels = ["agent", "model"]
        tokens = CounterMetricFamily("bulkheads_agent_tokens", "Tokens used.", labels=[*labels, "type"])
        others = [CounterMetricFamily(f"bulkheads_agent_{n}", t, labels=labels) for n, t in _COUNTERS.items()]
        with self._lock:
            with contextlib.suppress(JournalError):
                self._sums.read_on(keeps_sums=True)
            for key, used in self._sums.groups.items():
                values = used.requests, used.failed_requests, self._sums.unpriced[key], used.known_cost_usd
                for family, value in zip(others, values, strict=True):
                    family.add_metric(key, value)
                for name in _TOKEN_TYPES:
                    tokens.add_metric([*key, name], getattr(used, f"{name}_tokens"))
        return [*others, tokens]
