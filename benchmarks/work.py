"""The work that every system does, and how it is timed and checked."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

Item = dict[str, Any]
Figures = dict[str, float]

SMALL = "x" * 72  # an item is then about 100 bytes of msgpack
LARGE_BYTES = 2**20
WINDOW = 1000
MAX_MESSAGES = 2_000_000


def item(seq: int, text: str = SMALL) -> Item:
    return {"seq": seq, "key": "sensor", "text": text}


class Lost(Exception):
    """What arrived is not what was sent."""


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise Lost(f"{what}: expected {wanted!r:.80}, found {found!r:.80}")


class Tally:
    """What a sink has seen. The sum shows a single loss that a duplicate would hide from the count."""

    def __init__(self) -> None:
        self.count = self.total = 0

    def add(self, seq: int) -> None:
        self.count += 1
        self.total += seq

    def take(self) -> tuple[int, int]:
        seen = self.count, self.total
        self.count = self.total = 0
        return seen


class System(ABC):
    """A chain of actors, each in its own process. Calls go to the first; sends pass through to the last."""

    @abstractmethod
    def send_all(self, count: int) -> tuple[int, int]:
        """Send items 0 to count - 1, one message each, and return the last actor's tally once it is done."""

    @abstractmethod
    def call(self, payload: Item) -> Item:
        """Have the item echoed."""

    @abstractmethod
    def call_all(self, count: int) -> tuple[int, int]:
        """Have items 0 to count - 1 echoed, `WINDOW` in flight, and return the tally of the replies."""

    @abstractmethod
    def pid(self) -> int:
        """Ask the first actor for its process id."""

    @abstractmethod
    def close(self) -> None: ...

    def pid_after_kill(self) -> int:
        """`pid`, with whatever a caller must do to reach a replacement."""
        return self.pid()

    def pause(self, seconds: float) -> None:
        time.sleep(seconds)

    def time_calls(self, count: int, text: str) -> list[float]:
        latencies = []
        for seq in range(count):
            payload = item(seq, text)
            began = time.perf_counter()
            reply = self.call(payload)
            latencies.append(time.perf_counter() - began)
            expect("reply", reply, payload)
        return latencies


@dataclass(frozen=True)
class Setup:
    scratch: Path
    quick: bool

    @property
    def seconds(self) -> float:
        """How long a timed stretch should last."""
        return 0.15 if self.quick else 0.5

    def scaled(self, count: int) -> int:
        return count // 20 if self.quick else count


def time_checked(run: Callable[[int], tuple[int, int]], count: int) -> float:
    began = time.perf_counter()
    tally = run(count)
    elapsed = time.perf_counter() - began
    expect("count and sum of the messages", tally, (count, count * (count - 1) // 2))
    return elapsed


def rate(run: Callable[[int], tuple[int, int]], seconds: float) -> float:
    """Messages a second. Systems differ a hundredfold, so the warm-up also chooses the count."""
    count = 500
    while (elapsed := time_checked(run, count)) < seconds / 6 and count < MAX_MESSAGES:
        count *= 3
    count = min(MAX_MESSAGES, max(3 * WINDOW, int(count * seconds / elapsed)))
    return count / time_checked(run, count)


def one_way(system: System, setup: Setup) -> Figures:
    return {"rate": rate(system.send_all, setup.seconds)}


def in_flight(system: System, setup: Setup) -> Figures:
    return {"rate": rate(system.call_all, setup.seconds)}


def _latencies(system: System, text: str, seconds: float, at_least: int) -> Figures:
    typical = statistics.median(system.time_calls(max(5, at_least // 4), text))
    ordered = sorted(system.time_calls(max(at_least, int(seconds / typical)), text))
    return {"p50_us": statistics.median(ordered) * 1e6, "p99_us": ordered[int(len(ordered) * 0.99)] * 1e6}


def round_trip(system: System, setup: Setup) -> Figures:
    return _latencies(system, SMALL, setup.seconds, setup.scaled(400))


def large(system: System, setup: Setup) -> Figures:
    return _latencies(system, "x" * LARGE_BYTES, setup.seconds, setup.scaled(40))


@contextlib.contextmanager
def _every_core_busy() -> Iterator[None]:
    spin = "import signal; signal.alarm(120); print(flush=True)\nwhile True: pass"
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with contextlib.ExitStack() as stack:
        for _ in range(cores):
            spinner = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", spin], stdout=subprocess.PIPE)
            )
            stack.callback(spinner.kill)
            assert spinner.stdout
            spinner.stdout.readline()
        yield


def busy(system: System, setup: Setup) -> Figures:
    with _every_core_busy():
        return _latencies(system, SMALL, setup.seconds / 2, setup.scaled(2000))


def recovery(system: System, setup: Setup) -> Figures:
    system.time_calls(20, SMALL)
    pid, times = system.pid(), []
    deadline = time.monotonic() + 2 * setup.seconds
    while len(times) < (1 if setup.quick else 3) or time.monotonic() < deadline:
        # The actor falls idle, and the kill does not keep step with a monitor that polls.
        system.pause(random.uniform(0.05, 0.15))
        began = time.perf_counter()
        os.kill(pid, signal.SIGKILL)
        old, pid = pid, system.pid_after_kill()
        times.append(time.perf_counter() - began)
        expect("the reply came from a new process", pid != old, True)
    return {"ms": statistics.median(times) * 1e3}


def memory(system: System, setup: Setup) -> Figures:
    system.time_calls(1, SMALL)
    process = psutil.Process(system.pid())
    system.pause(0.2)
    return {"mb": process.memory_full_info().uss / 1e6}
