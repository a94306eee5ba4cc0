"""Where the cost falls: on which process, and with a large state or large payloads."""

from __future__ import annotations

import statistics
import time

import psutil
from on_bulkheads import Reading, chain, send_all, tree
from pydantic import BaseModel
from scale import cpu_s
from work import Figures, Setup, expect, item, time_checked

from bulkheads import Actor, Child, handler, start

UPLOAD_BYTES = 50 * 10**6


class Readings(BaseModel):
    readings: list[Reading] = []


class Store(Actor):
    state: Readings

    @handler
    def add(self, count: int) -> int:
        known = len(self.state.readings)
        self.state.readings += [Reading(**item(known + n)) for n in range(count)]
        return len(self.state.readings)

    @handler
    def time_a_dump(self) -> float:
        began = time.perf_counter()
        self.state.model_dump()
        return time.perf_counter() - began

    @handler
    def upload(self, data: bytes) -> int:
        return len(data)


def cpu(setup: Setup) -> Figures:
    """Of each process, for each message that is sent one way."""
    count = setup.scaled(200_000)
    with start(tree(chain(1)), state_dir=setup.scratch / "state") as node:
        ref = node.ref("actor-0")
        send_all(ref, count // 10)
        processes = {"supervisor_us": psutil.Process(node.pid), "actor_us": psutil.Process(ref.call("pid"))}
        before = {name: cpu_s(process) for name, process in processes.items()}
        time_checked(lambda count: send_all(ref, count), count)
        return {name: (cpu_s(process) - before[name]) / count * 1e6 for name, process in processes.items()}


def large_state(setup: Setup) -> Figures:
    """A message adds one model to a list of 10 MB of them."""
    count, times = setup.scaled(70_000), []
    with start(tree([Child("store", Store)]), state_dir=setup.scratch / "state") as node:
        ref, supervisor = node.ref("store"), psutil.Process(node.pid)
        ref.call("add", count)
        dump_s = statistics.median(ref.call("time_a_dump") for _ in range(3))
        written = supervisor.io_counters().write_bytes
        for added in range(1, 6):
            began = time.perf_counter()
            expect("readings", ref.call("add", 1), count + added)
            times.append(time.perf_counter() - began)
        written = supervisor.io_counters().write_bytes - written
    return {"ms": statistics.median(times) * 1e3, "dump_ms": dump_s * 1e3, "kb": written / len(times) / 1e3}


def uploads(setup: Setup) -> Figures:
    """What the supervisor process grows by, while six wait for a paused actor."""
    size = setup.scaled(UPLOAD_BYTES)
    with start(tree([Child("store", Store, mailbox_mb=1024)]), state_dir=setup.scratch / "state") as node:
        supervisor = psutil.Process(node.pid)
        node.pause("store")
        before, sent = supervisor.memory_info().rss, []
        for number in range(6):  # the node holds a send that has options in another way
            key = str(number) if number % 2 else None
            sent.append(node.ref("store").send("upload", bytes(size), idempotency_key=key))
            node.flush()
        node.status()
        grown = supervisor.memory_info().rss - before
        node.resume("store")
        expect("sizes", [node.result(each) for each in sent], [size] * 6)
    return {"mb": grown / 1e6}
