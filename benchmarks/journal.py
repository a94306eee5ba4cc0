"""bulkheads with a long history: look-ups, restarts and retention."""

from __future__ import annotations

import contextlib
import functools
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import psutil
from on_bulkheads import Sink, chain, send_all, tree
from work import Figures, Setup, expect, item, time_checked

from bulkheads import Child, Node, Span, start

COMMAND = Path(sys.executable).with_name("bulkheads")
DEAD_LETTERS = 20
TREE = tree([*chain(3), Child("bulk", Sink), Child("later", Sink, mailbox_size=1_000_000)])


def _median_ms(action: Callable[[], None], times: int) -> float:
    """The first run is the warm-up."""
    marks = []
    for _ in range(times + 1):
        action()
        marks.append(time.perf_counter())
    return statistics.median(after - before for before, after in itertools.pairwise(marks)) * 1e3


def _size(spans: list[Span]) -> int:
    return sum(1 + _size(span.children) for span in spans)


def _fill(node: Node, count: int) -> list[str]:
    """Store `count` messages, with dead letters and three-message traces spread among them."""
    traced = []
    for seq in range(DEAD_LETTERS):
        traced.append(node.ref("actor-0").send("take", item(seq)))
        node.ref("bulk").send("refuse", item(seq))
        # At least one success, since an actor that only fails is slowed down.
        time_checked(functools.partial(send_all, node.ref("bulk")), max(1, count // DEAD_LETTERS))
    node.drain()
    return traced


def _look_ups(node: Node, traced: list[str], setup: Setup) -> Figures:
    def trace(id: str) -> None:
        expect("messages in the trace", _size(node.trace(id)), 3)

    def dlq() -> None:
        expect("dead letters", len(node.dead_letters()), DEAD_LETTERS)

    def command(shows: str, *words: str) -> None:
        line = [str(COMMAND), *words, "--json", "--state-dir", str(node.state_dir)]
        printed = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=True).stdout
        expect(f"{words[0]} shows {shows}", shows in printed, True)

    oldest, middle, newest = traced[0], traced[len(traced) // 2], traced[-1]
    last_letter, runs = node.dead_letters()[-1].id, 1 if setup.quick else 2
    return {
        "trace_ms": max(_median_ms(functools.partial(trace, id), 9) for id in (oldest, middle, newest)),
        "dlq_ms": _median_ms(dlq, 9),
        "trace_command_ms": _median_ms(lambda: command("actor-2", "trace", middle), runs),
        "dlq_command_ms": _median_ms(lambda: command(last_letter, "dlq", "list"), runs),
    }


def _postpone(node: Node, count: int) -> None:
    for seq in range(count):
        node.ref("later").send("take", item(seq), delay_s=86_400)
    node.flush()


def _restart_ms(state_dir: Path, pending: int) -> float:
    began = time.perf_counter()
    with start(TREE, state_dir=state_dir) as node:
        node.ref("bulk").call("pid")
        elapsed = time.perf_counter() - began
        expect("pending messages", node.status()["later"].queued, pending)
    return elapsed * 1e3


def history(setup: Setup, stored: int) -> Figures:
    state_dir = setup.scratch / "state"
    with start(TREE, state_dir=state_dir) as node:
        # The oldest trace is among those read, so retention cannot have shortened the history unseen.
        figures = _look_ups(node, _fill(node, setup.scaled(stored)), setup)
        _postpone(node, 1000)
    return figures | {"restart_ms": _restart_ms(state_dir, 1000)}


def pending(setup: Setup, count: int) -> Figures:
    state_dir, count = setup.scratch / "state", setup.scaled(count)
    with start(TREE, state_dir=state_dir) as node:
        _postpone(node, count)
    return {"restart_ms": _restart_ms(state_dir, count)}


def _disk_mb(directory: Path) -> float:
    total = 0
    for file in directory.rglob("*"):
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total / 1e6


def steady(setup: Setup) -> Figures:
    """Send ten times the retention limit, and compare the peaks of the last third and of the middle third."""
    limit_mb, burst = 2 if setup.quick else 8, 5000
    disk, memory = [], []
    with start(tree(chain(1)), state_dir=setup.scratch / "state", retention_mb=limit_mb) as node:
        supervisor = psutil.Process(node.pid)
        for _ in range(10 * limit_mb * 2**20 // (100 * burst)):
            time_checked(functools.partial(send_all, node.ref("actor-0")), burst)
            disk.append(_disk_mb(node.state_dir))
            memory.append(supervisor.memory_info().rss / 1e6)
    third = len(disk) // 3
    return {
        "disk_mb": max(disk[2 * third :]),
        "earlier_disk_mb": max(disk[third : 2 * third]),
        "memory_mb": max(memory[2 * third :]),
        "earlier_memory_mb": max(memory[third : 2 * third]),
    }
