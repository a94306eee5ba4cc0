"""A fan-out of 1,000 items beside bare `submit`, and what it costs to ask where a job is."""

from __future__ import annotations

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from bulkheads import Actor, Child, Node, Supervisor, handler, start
from bulkheads.agents import Task, delegate

ITEMS = list(range(1000))


class Pool(Actor):
    @handler
    def double(self, number: int) -> int:
        return 2 * number

    @handler
    def take(self, data: bytes) -> None:
        pass


class Coordinator(Actor):
    @handler
    def by_map(self) -> list[int | None]:
        return [result.value for result in self.ctx.ref("pool").map("double", ITEMS)]

    @handler
    def by_delegate(self) -> list[int]:
        return delegate(self.ctx, [Task("pool", number, kind="double") for number in ITEMS])


def in_turns(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The median seconds of each, after a round to warm up."""
    times: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            began = time.perf_counter()
            way()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(taken[1:]) for name, taken in times.items()}


def fan_out(node: Node, rounds: int) -> None:
    pool, coordinator = node.ref("pool"), node.ref("coordinator")
    ways: dict[str, Callable[[], object]] = {
        "`submit` for each": lambda: [reply.result() for reply in [pool.submit("double", n) for n in ITEMS]],
        "`map` from a host": lambda: [result.value for result in pool.map("double", ITEMS)],
        "`map` from a handler": lambda: coordinator.call("by_map"),
        "`delegate`": lambda: coordinator.call("by_delegate"),
    }
    if any(way() != [2 * number for number in ITEMS] for way in ways.values()):
        raise SystemExit("A way gave the wrong results.")
    medians = in_turns(ways, rounds)
    for name, took_s in medians.items():
        print(f"| {name} | {took_s * 1000:.0f} ms | {took_s / next(iter(medians.values())):.2f} |")


def polling(node: Node, rounds: int) -> None:
    pool, large = node.ref("pool"), bytes(50 * 2**20)
    ended = pool.send("take", large)
    node.drain()
    node.pause("pool")
    jobs = {
        "a queued job": pool.send("take", b""),
        "one of 50 MB": pool.send("take", large),
        "one that has ended": ended,
    }
    node.flush()
    ways = {name: lambda job=job: node.info(job) for name, job in jobs.items()}
    for name, took_s in in_turns(ways, rounds * 10).items():
        print(f"| `info` of {name} | {took_s * 1000:.2f} ms | |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    tree = Supervisor("root", [Child("pool", Pool, replicas=2), Child("coordinator", Coordinator)])
    with tempfile.TemporaryDirectory() as folder, start(tree, state_dir=Path(folder, "state")) as node:
        print("| Work | Took | Times `submit` |\n|---|--:|--:|")
        fan_out(node, rounds)
        polling(node, rounds)
