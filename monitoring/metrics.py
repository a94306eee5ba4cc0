"""A node's figures, as a collector for the official Prometheus client."""

from __future__ import annotations

import contextlib
import mmap
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil
from prometheus_client.core import CounterMetricFamily as Counter, GaugeMetricFamily as Gauge, Metric
from prometheus_client.registry import Collector

from bulkheads import BulkheadsError, History, Stats, Status

from ..runtime.system.processes import LINUX
from ..runtime.system.statedir import shares_pids
from .probe import Target, check_seconds, look, run, state_dir_of
from .spending import SpendingCounters


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError, psutil.Error):  # it may have just ended
        if not LINUX:
            return int(psutil.Process(pid).memory_info().rss)
        with open(f"/proc/{pid}/statm", "rb", buffering=0) as file:  # a fifth of the time that psutil takes
            return int(file.read(256).split()[1]) * mmap.PAGESIZE
    return 0


_Kind = type[Counter] | type[Gauge]

_OF_NODE: list[tuple[_Kind, str, str, Callable[[Stats], float]]] = [
    (Counter, "messages_accepted", "Messages stored.", lambda s: s.accepted),
    (Counter, "messages_handled", "Stored messages that were handled.", lambda s: s.handled),
    (Counter, "messages_dead", "Stored messages that became dead letters.", lambda s: s.dead),
    (Counter, "messages_cancelled", "Stored messages that were cancelled.", lambda s: s.cancelled),
    (Gauge, "unfinished_messages", "Stored messages that have not ended.", lambda s: s.queued),
    (Counter, "malformed_frames", "Frames that could not be decoded.", lambda s: s.malformed_frames),
    (Gauge, "journal_size_bytes", "Bytes in use in the journal.", lambda s: s.journal_bytes),
    (Gauge, "journal_writable", "0 while the journal cannot be written.", lambda s: not s.storage_error),
]

_OF_ACTOR: list[tuple[_Kind, str, str, Callable[[Status], float]]] = [
    (Counter, "messages_handled", "Messages handled.", lambda s: s.handled),
    (Counter, "messages_dead", "Messages that became dead letters.", lambda s: s.dead),
    (Gauge, "queued_messages", "Mail that waits, delayed and parked mail included.", lambda s: s.queued),
    (Gauge, "parked_messages", "Mail that waits for a signal.", lambda s: s.parked),
    (Gauge, "running_messages", "Mail that a process holds.", lambda s: s.running),
    (Gauge, "concurrency", "How many messages each process may run at once.", lambda s: s.concurrency),
    (Gauge, "limited", "1 while mail waits because of a setting's limit.", lambda s: bool(s.waiting_for)),
    (Gauge, "oldest_wait_seconds", "Age of the oldest mail that is due.", lambda s: s.oldest_wait_s or 0),
    (
        Gauge,
        "longest_handler_seconds",
        "For how long the oldest running handler has run.",
        lambda s: max((handling.for_s for handling in s.handling), default=0),
    ),
    (Gauge, "processes", "Live processes.", lambda s: len(s.pids)),
    (
        Gauge,
        "resident_memory_bytes",
        "Resident memory of its processes, shared pages included.",
        lambda s: sum(map(_resident_bytes, s.pids)),
    ),
]


class NodeCollector(Collector):
    """`REGISTRY.register(NodeCollector(node))`. It takes a state directory too, and reads at each scrape.

    A node that does not answer within `timeout_s` is down. Agents' usage counts from now, or with
    `past_usage`, from as far back as the journal goes.
    """

    def __init__(self, node: Target, *, timeout_s: float = 5, past_usage: bool = False) -> None:
        self._node = node
        self._timeout_s = check_seconds(timeout_s, "timeout_s")
        self._spending = SpendingCounters(History(state_dir_of(node)), past=past_usage)

    def describe(self) -> Iterator[Metric]:
        """Without this, registering would ask the node."""
        yield _up(False)

    def collect(self) -> Iterator[Metric]:
        try:
            stats, tree = run(look(self._node, self._timeout_s))
        except (BulkheadsError, OSError):
            yield _up(False)
        else:
            yield _up(True)
            is_near = shares_pids(Path(state_dir_of(self._node)))  # else its pids mean other processes here
            found = (*_node_metrics(stats), *_child_metrics(list(tree.values())))
            yield from (metric for metric in found if is_near or "resident_memory" not in metric.name)
        yield from self._spending.collect()


def _up(is_up: bool) -> Metric:
    return Gauge("bulkheads_up", "1 if the supervisor process answers.", value=is_up)


def _node_metrics(stats: Stats) -> Iterator[Metric]:
    for kind, name, text, read in _OF_NODE:
        yield kind(f"bulkheads_{name}", text, value=read(stats))
    memory = _resident_bytes(stats.supervisor_pid)
    yield Gauge("bulkheads_supervisor_resident_memory_bytes", "Of the supervisor process.", value=memory)


def _child_metrics(tree: list[Status]) -> Iterator[Metric]:
    # A helper has a new name for each message, and each name would be a new series for ever.
    helpers: set[str | None] = set()
    for status in tree:
        if status.helper or status.parent in helpers:
            helpers.add(status.name)
    listed = [status for status in tree if status.name not in helpers]
    yield Gauge("bulkheads_helpers", "Children that end with the message that made them.", value=len(helpers))
    states = Gauge(
        "bulkheads_child_state", "1 for the state that it is in.", labels=["child", "kind", "state"]
    )
    restarts = Counter("bulkheads_child_restarts", "Restarts.", labels=["child"])
    for status in listed:
        states.add_metric([status.name, status.kind, status.state], 1)
        restarts.add_metric([status.name], status.restarts)
    yield from (states, restarts)
    actors = [status for status in listed if status.kind == "actor"]
    for kind, name, text, read in _OF_ACTOR:
        family = kind(f"bulkheads_child_{name}", text, labels=["child"])
        for status in actors:
            family.add_metric([status.name], read(status))
        yield family
