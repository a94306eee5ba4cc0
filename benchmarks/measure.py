"""Take one measurement in this process: `measure.py SYSTEM MEASURE SCRATCH [--quick]`.

The figures go to figures.json in SCRATCH. Imports are late, so that no system carries another's memory.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import sys
from pathlib import Path
from typing import Any

import work

SYSTEMS: dict[str, tuple[str, dict[str, Any]]] = {
    "bulkheads": ("on_bulkheads:Bulkheads", {}),
    "erlang": ("on_erlang:Erlang", {}),
    "xoscar": ("on_xoscar:Xoscar", {}),
    "multiprocessing": ("on_multiprocessing:Multiprocessing", {}),
    "huey": ("on_huey:Huey", {}),
    "relay": ("on_zmq:Zmq", {"relayed": True}),
    "direct": ("on_zmq:Zmq", {"relayed": False}),
}

SHARED: dict[str, tuple[Any, dict[str, Any]]] = {
    "one-way": (work.one_way, {}),
    "volatile": (work.one_way, {"durable": False}),
    "in-flight": (work.in_flight, {}),
    "pipeline": (work.one_way, {"stages": 3}),
    "round-trip": (work.round_trip, {}),
    "busy": (work.busy, {}),
    "large": (work.large, {}),
    "temporary-one-way": (work.one_way, {"temporary": True}),
    "temporary-in-flight": (work.in_flight, {"temporary": True}),
    "temporary-round-trip": (work.round_trip, {"temporary": True}),
    "temporary-large": (work.large, {"temporary": True}),
    "added-one-way": (work.one_way, {"added": True}),
    "added-in-flight": (work.in_flight, {"added": True}),
    "added-round-trip": (work.round_trip, {"added": True}),
    "recovery": (work.recovery, {}),
    "fork-recovery": (work.recovery, {"start_method": "fork"}),
    "added-recovery": (work.recovery, {"added": True}),
    "memory": (work.memory, {}),
    "fork-memory": (work.memory, {"start_method": "fork"}),
    "added-memory": (work.memory, {"added": True}),
}

OURS: dict[str, tuple[str, dict[str, Any]]] = {
    "agent": ("agent:memory", {}),
    "metered-agent": ("agent:memory", {"budget": True}),
    "troubled-agent": ("agent:memory", {"budget": True, "failures": True}),
    "fork-agent": ("agent:memory", {"start_method": "fork"}),
    "added-agent": ("agent:memory", {"added": True}),
    "cpu": ("costs:cpu", {}),
    "state": ("costs:large_state", {}),
    "uploads": ("costs:uploads", {}),
    "idle": ("scale:idle", {}),
    "waking": ("scale:waking", {}),
    "watched": ("watched:watched", {}),
    "cluster": ("cluster:one_way", {}),
    "alone": ("scale:crowd", {"actors": 1}),
    "crowd": ("scale:crowd", {"actors": 1000}),
    "short-backlog": ("scale:backlog", {"count": 100_000}),
    "long-backlog": ("scale:backlog", {"count": 1_000_000}),
    "no-history": ("journal:history", {"stored": 0}),
    "history": ("journal:history", {"stored": 1_000_000}),
    "pending": ("journal:pending", {"count": 100_000}),
    "steady": ("journal:steady", {}),
}


def _load(path: str) -> Any:
    module, _, name = path.partition(":")
    return getattr(importlib.import_module(module), name)


def measure(system: str, name: str, setup: work.Setup) -> work.Figures:
    if name in OURS:
        path, options = OURS[name]
        return _load(path)(setup, **options)
    (path, options), (take, shape) = SYSTEMS[system], SHARED[name]
    with contextlib.closing(_load(path)(setup.scratch, **{"stages": 1} | options | shape)) as running:
        return take(running, setup)


if __name__ == "__main__":
    scratch = Path(sys.argv[3])
    figures = measure(sys.argv[1], sys.argv[2], work.Setup(scratch, quick="--quick" in sys.argv))
    (scratch / "figures.json").write_text(json.dumps(figures))
