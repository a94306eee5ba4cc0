"""The actors of the built-in scenarios, and the tree of each."""

from __future__ import annotations

import dataclasses
import json
import os
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter

from bulkheads import Actor, Child, Reject, Supervisor, handler

from .plan import ROOT, TOPIC, WARM_UP, BenchPlan, actor_name, is_doomed
from .tally import BenchTally


class Sample(BaseModel):
    seq: int
    due_at: float
    """On the monotonic clock, which all processes of a machine share."""
    padding: str


class BenchSink(Actor):
    """Leaves its tally in a file as it stops, since one replica of a pool cannot be called by name."""

    def __init__(self, folder: str, rejects: bool = False) -> None:
        self.file = Path(folder, f"{os.getpid()}.tally")
        self.rejects = rejects
        self.tally = BenchTally()

    @handler
    def take(self, sample: Sample) -> None:
        if sample.seq == WARM_UP:
            return
        if self.rejects and is_doomed(sample.seq):
            raise Reject("one message in a hundred is rejected on purpose")
        self.tally.add(sample.seq, sample.due_at, time.monotonic())

    def on_stop(self) -> None:
        self.file.write_text(json.dumps(dataclasses.asdict(self.tally)))


def read_tallies(folder: Path) -> list[BenchTally]:
    return [TypeAdapter(BenchTally).validate_json(file.read_bytes()) for file in folder.glob("*.tally")]


class Relay(Actor):
    def __init__(self, onward: str) -> None:
        self.onward = self.ctx.ref(onward)

    @handler
    def take(self, sample: Sample) -> None:
        self.onward.send("take", sample)


class Echo(Actor):
    @handler
    def take(self, sample: Sample) -> Sample:
        return sample

    @handler
    def pid(self) -> int:
        return os.getpid()


# A batch size is part of a handler's declaration, so each has a class.


class Batch1(Actor):
    @handler(batch_size=1)
    def take(self, samples: list[Sample]) -> list[Sample]:
        return samples


class Batch10(Actor):
    @handler(batch_size=10)
    def take(self, samples: list[Sample]) -> list[Sample]:
        return samples


class Batch100(Actor):
    @handler(batch_size=100)
    def take(self, samples: list[Sample]) -> list[Sample]:
        return samples


class Batch1000(Actor):
    @handler(batch_size=1000)
    def take(self, samples: list[Sample]) -> list[Sample]:
        return samples


_REPLIERS = {None: Echo, 1: Batch1, 10: Batch10, 100: Batch100, 1000: Batch1000}


def tree(plan: BenchPlan, folder: Path) -> Supervisor:
    def child(number: int, actor: type, **options: Any) -> Child:
        return Child(actor_name(number), actor, durable=plan.durable, **options)

    sink = {"folder": str(folder), "rejects": plan.scenario == "dead-letters"}
    numbers = range(plan.actors)
    match plan.scenario:
        case "one-way" | "dead-letters":
            children = [child(n, BenchSink, args=sink) for n in numbers]
        case "fan-out":
            children = [child(n, BenchSink, args=sink, subscribe=[TOPIC]) for n in numbers]
        case "pool":
            children = [child(0, BenchSink, args=sink, replicas=plan.actors)]
        case "pipeline":
            children = [child(n, Relay, args={"onward": actor_name(n + 1)}) for n in numbers[:-1]]
            children.append(child(numbers[-1], BenchSink, args=sink))
        case _:
            # Spawning starts with one too, so that the fork server has surveyed this class.
            children = [child(n, _REPLIERS[plan.batch_size]) for n in numbers or [0]]
    return Supervisor(ROOT, children, max_restarts=None)
