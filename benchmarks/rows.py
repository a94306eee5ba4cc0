"""The table: which figures each row shows, and the targets that they are held to."""

from __future__ import annotations

import operator
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from measure import SYSTEMS
from work import Figures

Round = dict[str, dict[str, Figures]]
"""By measure, then by system."""

_ERLANG_DOES = ("one-way", "in-flight", "round-trip", "large")
_UNITS = {"rate": "msg/s", "p50_us": "µs"}
_TESTS = {"at least": operator.ge, "at most": operator.le, "below": operator.lt}


class Figure(NamedTuple):
    measure: str
    key: str
    system: str = "bulkheads"

    def of(self, round: Round) -> float | None:
        return round.get(self.measure, {}).get(self.system, {}).get(self.key)

    def median(self, rounds: list[Round]) -> float | None:
        values = [value for round in rounds if (value := self.of(round)) is not None]
        return statistics.median(values) if values else None


@dataclass(frozen=True)
class Target:
    """A bound on a row's figure, divided by `base` if there is one."""

    test: str
    bound: float
    base: Figure | None = None
    base_name: str = ""

    def values(self, figure: Figure, rounds: list[Round]) -> list[float]:
        """One for each round that has both figures. A ratio never mixes rounds."""
        pairs = [(figure.of(round), self.base.of(round) if self.base else 1.0) for round in rounds]
        return [ours / base for ours, base in pairs if ours is not None and base]

    def is_met(self, values: list[float]) -> bool:
        return _TESTS[self.test](statistics.median(values), self.bound)


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    unit: str
    ours: Figure
    targets: tuple[Target, ...] = ()
    peers: tuple[Figure, ...] = ()

    @property
    def figures(self) -> list[Figure]:
        """All that it needs, with ours next to those it is divided by."""
        bases = [target.base for target in self.targets if target.base]
        return list(dict.fromkeys([self.ours, *bases, *self.peers]))


def _compared(
    name: str,
    title: str,
    unit: str,
    key: str,
    *targets: tuple[str, float, str | None] | Target,
    theirs: str = "",
    without: tuple[str, ...] = (),
) -> Row:
    without += ("bulkheads",) if (theirs or name) in _ERLANG_DOES else ("bulkheads", "erlang")
    peers = {peer: Figure(theirs or name, key, peer) for peer in SYSTEMS if peer not in without}

    def against(test: str, bound: float, peer: str | None) -> Target:
        return Target(test, bound, peers[peer] if peer else None, peer or "")

    held = [target if isinstance(target, Target) else against(*target) for target in targets]
    return Row(name, title, unit, Figure(name, key), tuple(held), tuple(peers.values()))


def _own(name: str, title: str, unit: str, ours: Figure, *targets: Target) -> Row:
    return Row(name, title, unit, ours, targets)


def _temporary(title: str, measure: str, key: str, test: str, bound: float, peer: str) -> Row:
    ours, target = Figure(f"temporary-{measure}", key), Target(test, bound, Figure(measure, key, peer), peer)
    return _own(measure, f"{title}, temporary directory", _UNITS[key], ours, target)


def _near_temporary(measure: str) -> Target:
    return Target("at least", 0.8, Figure(f"temporary-{measure}", "rate"), "temporary directory")


def _added(title: str, measure: str, key: str) -> Row:
    return _own(measure, f"{title}, added at run time", _UNITS[key], Figure(f"added-{measure}", key))


def _look_up(title: str, key: str) -> Row:
    empty = Target("at most", 10, Figure("no-history", key), "empty journal")
    return _own("history", f"{title}, 1,000,000 stored", "ms", Figure("history", key), empty)


def _backlog(title: str, unit: str, key: str, bound: float) -> Row:
    short = Target("at most", bound, Figure("short-backlog", key), "100,000")
    return _own("backlog", f"Backlog of 1,000,000: {title}", unit, Figure("long-backlog", key), short)


def _level(title: str, key: str) -> Row:
    earlier = Target("at most", 1.1, Figure("steady", f"earlier_{key}"), "middle third")
    return _own("steady", f"Steady load, last third: {title}", "MB", Figure("steady", key), earlier)


def _agent(title: str, measure: str, bound: float = 20) -> Row:
    return _own(
        "agent", f"Agent, private memory: {title}", "MB", Figure(measure, "mb"), Target("at most", bound)
    )


def _recovery(title: str, measure: str, *targets: Target) -> Row:
    return _own("recovery", f"SIGKILL to next reply{title}", "ms", Figure(measure, "ms"), *targets)


def _idle_actor(title: str, measure: str, bound: float) -> Row:
    title = f"Idle actor, private memory, {title}"
    return _own("memory", title, "MB", Figure(measure, "mb"), Target("at most", bound))


_NEAR_FORK = Target("at most", 2.5, Figure("fork-recovery", "ms"), '"fork"')

ROWS = [
    _compared("one-way", "One-way", "msg/s", "rate", ("at least", 12, "xoscar"), _near_temporary("one-way")),
    _temporary("One-way", "one-way", "rate", "at least", 1, "erlang"),
    _added("One-way", "one-way", "rate"),
    _compared(
        "volatile", "One-way, durable=False", "msg/s", "rate", ("at least", 1, "relay"), theirs="one-way"
    ),
    _compared(
        "in-flight",
        "Calls, 1,000 in flight",
        "msg/s",
        "rate",
        ("at least", 5, "xoscar"),
        _near_temporary("in-flight"),
    ),
    _temporary("Calls in flight", "in-flight", "rate", "at least", 1.5, "erlang"),
    _added("Calls in flight", "in-flight", "rate"),
    _compared("pipeline", "Three-stage pipeline", "msg/s", "rate", ("at least", 15, "xoscar")),
    _compared("round-trip", "Round trip, p50", "µs", "p50_us", ("below", 1, "xoscar")),
    _temporary("Round trip", "round-trip", "p50_us", "at most", 0.9, "xoscar"),
    _added("Round trip", "round-trip", "p50_us"),
    _compared(
        "busy", "Round trip, p99, cores busy", "µs", "p99_us", ("at most", 2, "relay"), without=("huey",)
    ),
    _compared("large", "1 MiB round trip, p50", "µs", "p50_us", ("at most", 2, "relay")),
    _temporary("1 MiB round trip", "large", "p50_us", "at most", 2, "relay"),
    _own(
        "cpu",
        "One-way: supervisor's CPU for each message",
        "µs",
        Figure("cpu", "supervisor_us"),
        Target("at most", 0.2, Figure("cpu", "actor_us"), "the actor's"),
    ),
    _own(
        "state",
        "10 MB of state: a message",
        "ms",
        Figure("state", "ms"),
        Target("at most", 1.5, Figure("state", "dump_ms"), "model_dump"),
    ),
    _own("state", "10 MB of state: written for a message", "KB", Figure("state", "kb")),
    _own("uploads", "Six 50 MB sends wait: supervisor's growth", "MB", Figure("uploads", "mb")),
    _compared("recovery", "SIGKILL to next reply", "ms", "ms", _NEAR_FORK, without=("direct",)),
    _recovery(", added at run time", "added-recovery", _NEAR_FORK),
    _recovery(
        ', "fork"',
        "fork-recovery",
        Target("at most", 3, Figure("recovery", "ms", "relay"), "relay"),
        Target("at most", 1 / 40, Figure("recovery", "ms", "xoscar"), "xoscar"),
    ),
    _own(
        "waking",
        "Sleeping key to its reply",
        "ms",
        Figure("waking", "ms"),
        Target("at most", 2, Figure("waking", "restart_ms"), "a restart"),
    ),
    _own(
        "watched",
        "One-way, dashboard open, metrics scraped",
        "msg/s",
        Figure("watched", "rate"),
        Target("at least", 0.9, Figure("watched", "unwatched_rate"), "without"),
    ),
    _own(
        "cluster",
        "Between nodes: one-way",
        "msg/s",
        Figure("cluster", "rate"),
        Target("at least", 1, Figure("cluster", "bare_rate"), "nats-py one by one"),
    ),
    _own("cluster", "Between nodes: bare nats-py, batched", "msg/s", Figure("cluster", "batched_rate")),
    _own("cluster", "Between nodes: one-way to a pool", "msg/s", Figure("cluster", "pool_rate")),
    _own("cluster", "Between nodes: round trip, p50", "µs", Figure("cluster", "p50_us")),
    _compared("memory", "Idle actor, private memory", "MB", "mb", ("at most", 8, None)),
    _idle_actor("added at run time", "added-memory", 8),
    _idle_actor('"fork"', "fork-memory", 4),
    _agent("after 20 tasks", "agent"),
    _agent("with a budget", "metered-agent"),
    _agent("with a budget, after three failures", "troubled-agent"),
    _agent("added at run time", "added-agent"),
    _agent('"fork"', "fork-agent", 15),
    _own("idle", "Idle node with 50 actors", "% of a core", Figure("idle", "percent"), Target("at most", 2)),
    _own("crowd", "1,000 actors: start", "s", Figure("crowd", "start_s")),
    _own("crowd", "1,000 actors: all answer", "s", Figure("crowd", "answer_s")),
    _own("crowd", "1,000 actors: stop", "s", Figure("crowd", "stop_s")),
    _own(
        "crowd",
        "1,000 actors: one pair",
        "msg/s",
        Figure("crowd", "rate"),
        Target("at least", 0.8, Figure("alone", "rate"), "alone"),
    ),
    _backlog("time per message", "µs", "us", 1.3),
    _backlog("supervisor's peak memory", "MB", "mb", 2),
    _look_up("node.trace", "trace_ms"),
    _look_up("node.dead_letters", "dlq_ms"),
    _look_up("bulkheads trace", "trace_command_ms"),
    _look_up("bulkheads dlq list", "dlq_command_ms"),
    _own(
        "restart",
        "Restart, 1,000 pending, 1,000,000 stored",
        "ms",
        Figure("history", "restart_ms"),
        Target("at most", 1.5, Figure("no-history", "restart_ms"), "empty journal"),
    ),
    _own("restart", "Restart, 100,000 pending, no history", "ms", Figure("pending", "restart_ms")),
    _level("disk", "disk_mb"),
    _level("supervisor's memory", "memory_mb"),
]
