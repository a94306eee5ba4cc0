"""bulkheads against itself: idle, crowded and behind."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import statistics
import sys
import time
from pathlib import Path

import psutil
from on_bulkheads import Sink, chain, send_all, tree
from pydantic import BaseModel
from work import Figures, Setup, expect, item, rate, time_checked

from bulkheads import Actor, Child, Node, handler, start


class Visits(BaseModel):
    count: int = 0


class Keeper(Actor):
    state: Visits

    @handler
    def visit(self) -> int:
        self.state.count += 1
        return os.getpid()


def _start_sinks(state_dir: Path, count: int) -> Node:
    return start(tree([Child(f"actor-{n}", Sink) for n in range(count)]), state_dir=state_dir)


def _call_each(node: Node, count: int) -> list[psutil.Process]:
    replies = [node.ref(f"actor-{n}").submit("pid") for n in range(count)]
    pids = {reply.result() for reply in replies}
    expect("processes that answered", len(pids), count)
    return [psutil.Process(pid) for pid in pids]


def cpu_s(process: psutil.Process) -> float:
    if sys.platform == "linux":
        # The process's CPU clock. psutil counts in ticks of 10 ms, more than an idle actor uses.
        return time.clock_gettime(~process.pid << 3 | 2)
    return sum(process.cpu_times()[:2])


def peak_mb(pid: int) -> float:
    """The most that a process has had resident, or what it has now where the system keeps no record."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("VmHWM:"):
                return int(line.split()[1]) * 1024 / 1e6
    return psutil.Process(pid).memory_info().rss / 1e6


def idle(setup: Setup) -> Figures:
    """The CPU of the host, the supervisor, the fork server and 50 actors together."""
    with _start_sinks(setup.scratch / "state", 50) as node:
        processes = {psutil.Process(), *_call_each(node, 50), *psutil.Process().children(recursive=True)}
        time.sleep(setup.seconds)
        before, began = sum(map(cpu_s, processes)), time.perf_counter()
        time.sleep(1 if setup.quick else 5)
        return {"percent": 100 * (sum(map(cpu_s, processes)) - before) / (time.perf_counter() - began)}


def crowd(setup: Setup, actors: int) -> Figures:
    actors = max(1, setup.scaled(actors))
    began = time.perf_counter()
    with _start_sinks(setup.scratch / "state", actors) as node:
        started = time.perf_counter()
        processes = _call_each(node, actors)
        answered = time.perf_counter()
        pair = rate(functools.partial(send_all, node.ref("actor-0")), setup.seconds)
        stopping = time.perf_counter()
    stop_s = time.perf_counter() - stopping
    expect("actors left after stop", sum(process.is_running() for process in processes), 0)
    return {"rate": pair, "start_s": started - began, "answer_s": answered - started, "stop_s": stop_s}


def waking(setup: Setup) -> Figures:
    """A call to a sleeping key, and one to a killed actor, in turns. Both load a stored state."""
    children = [Child("keys", Keeper, keyed=True, idle_s=0), Child("plain", Keeper)]
    times: dict[str, list[float]] = {"ms": [], "restart_ms": []}
    with start(tree(children), state_dir=setup.scratch / "state") as node:
        key, plain = node.ref("keys", "one"), node.ref("plain")
        key_pid, plain_pid = key.call("visit"), plain.call("visit")
        for _ in range(3 if setup.quick else 40):
            while node.status()["keys"].pids:
                time.sleep(0.005)
            began, old = time.perf_counter(), key_pid
            key_pid = key.call("visit")
            times["ms"].append(time.perf_counter() - began)
            expect("a new process for the key", key_pid != old, True)
            time.sleep(0.05)
            began, old = time.perf_counter(), plain_pid
            os.kill(old, signal.SIGKILL)
            while (plain_pid := plain.call("visit")) == old:
                pass
            times["restart_ms"].append(time.perf_counter() - began)
            time.sleep(0.05)
    return {name: statistics.median(found) * 1000 for name, found in times.items()}


def backlog(setup: Setup, count: int) -> Figures:
    """Fill the mailbox of a paused actor, then let it catch up. Both halves are timed."""
    children = chain(1, mailbox_size=2 * count, mailbox_mb=4096)
    with start(tree(children), state_dir=setup.scratch / "state") as node:
        ref = node.ref("actor-0")
        time_checked(functools.partial(send_all, ref), 5000)

        def fill_and_drain(count: int) -> tuple[int, int]:
            node.pause(ref.name)
            for seq in range(count):
                ref.send("take", item(seq))
            node.flush()
            expect("backlog", node.status()[ref.name].queued, count)
            node.resume(ref.name)
            return tuple(ref.call("tally"))

        count = setup.scaled(count)
        return {"us": time_checked(fill_and_drain, count) / count * 1e6, "mb": peak_mb(node.pid)}
