"""bulkheads with its default settings: journalled, and each payload validated into a model."""

from __future__ import annotations

import os
from collections import deque
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from work import WINDOW, Item, System, Tally, item

from bulkheads import Actor, Child, Ref, Reject, Reply, Supervisor, handler, start


class Reading(BaseModel):
    seq: int
    key: str
    text: str


class Sink(Actor):
    def __init__(self) -> None:
        self.seen = Tally()

    @handler
    def take(self, reading: Reading) -> None:
        self.seen.add(reading.seq)

    @handler
    def tally(self) -> tuple[int, int]:
        return self.seen.take()

    @handler
    def echo(self, reading: Reading) -> Reading:
        return reading

    @handler
    def refuse(self, reading: Reading) -> None:
        raise Reject("the benchmark needs dead letters")

    @handler
    def pid(self) -> int:
        return os.getpid()


class Stage(Actor):
    def __init__(self, onward: str) -> None:
        self.onward = self.ctx.ref(onward)

    @handler
    def take(self, reading: Reading) -> None:
        self.onward.send("take", reading)

    @handler
    def tally(self) -> Any:
        self.ctx.forward(self.onward)


def chain(stages: int, **options: Any) -> list[Child]:
    """From "actor-0" to a sink."""
    passing = [
        Child(f"actor-{n}", Stage, args={"onward": f"actor-{n + 1}"}, **options) for n in range(stages - 1)
    ]
    return [*passing, Child(f"actor-{stages - 1}", Sink, **options)]


def tree(children: list[Child]) -> Supervisor:
    return Supervisor("bench", children, max_restarts=None)


def send_all(ref: Ref, count: int) -> tuple[int, int]:
    for seq in range(count):
        ref.send("take", item(seq))
    return tuple(ref.call("tally"))


class Bulkheads(System):
    def __init__(
        self, scratch: Path, stages: int, added: bool = False, temporary: bool = False, **options: Any
    ) -> None:
        children = chain(stages, **options)
        self.node = start(tree([] if added else children), state_dir=None if temporary else scratch / "state")
        for child in children if added else ():
            self.node.start_child("bench", child)
        self.first = self.node.ref("actor-0")

    def send_all(self, count: int) -> tuple[int, int]:
        return send_all(self.first, count)

    def call(self, payload: Item) -> Item:
        return self.first.call("echo", payload)

    def call_all(self, count: int) -> tuple[int, int]:
        seen = Tally()
        replies: deque[Reply[Item]] = deque()
        for seq in range(count):
            if len(replies) == WINDOW:
                seen.add(replies.popleft().result()["seq"])
            replies.append(self.first.submit("echo", item(seq)))
        for reply in replies:
            seen.add(reply.result()["seq"])
        return seen.take()

    def pid(self) -> int:
        return self.first.call("pid")

    def close(self) -> None:
        self.node.stop()
