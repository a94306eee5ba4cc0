"""huey on SQLite: a queue and a one-worker consumer for each stage.

Like our journal it is in WAL mode and does not fsync. Its polling is set to 1 ms, from a default of 100 ms.
"""

from __future__ import annotations

import multiprocessing
import os
import signal
import time
from collections import deque
from pathlib import Path
from typing import Any

from huey import SqliteHuey
from work import WINDOW, Item, System, Tally, item

FORK = multiprocessing.get_context("fork")
POLL_S = 0.001


class Stage:
    def __init__(self, file: Path, onward: Stage | None) -> None:
        self.huey = huey = SqliteHuey(filename=str(file), fsync=False)
        seen = Tally()

        @huey.task()
        def take(payload: Item) -> None:
            if onward:
                onward.take(payload)
            else:
                seen.add(payload["seq"])

        @huey.task()
        def tally() -> tuple[int, int]:
            return wait(onward.tally()) if onward else seen.take()

        @huey.task()
        def echo(payload: Item) -> Item:
            return payload

        @huey.task()
        def pid() -> int:
            return os.getpid()

        self.take, self.tally, self.echo, self.pid = take, tally, echo, pid
        huey.storage.close()  # a connection must not cross a fork

    def consume(self) -> None:
        self.huey.create_consumer(
            worker_type="process",
            periodic=False,
            initial_delay=POLL_S,
            max_delay=POLL_S,
            backoff=1,
            health_check_interval=POLL_S,
        ).run()


def wait(result: Any) -> Any:
    """`get(blocking=True)` begins with a sleep of 100 ms."""
    while (value := result.get()) is None:
        time.sleep(POLL_S)
    return value


class Huey(System):
    def __init__(self, scratch: Path, stages: int) -> None:
        self.consumers = []
        onward = None
        for number in range(stages):
            self.first = onward = Stage(scratch / f"huey-{number}.db", onward)
            self.consumers.append(FORK.Process(target=onward.consume))
            self.consumers[-1].start()
        self.pid()

    def send_all(self, count: int) -> tuple[int, int]:
        for seq in range(count):
            self.first.take(item(seq))
        return wait(self.first.tally())

    def call(self, payload: Item) -> Item:
        return wait(self.first.echo(payload))

    def call_all(self, count: int) -> tuple[int, int]:
        seen = Tally()
        results: deque[Any] = deque()
        for seq in range(count):
            if len(results) == WINDOW:
                seen.add(wait(results.popleft())["seq"])
            results.append(self.first.echo(item(seq)))
        for result in results:
            seen.add(wait(result)["seq"])
        return seen.take()

    def pid(self) -> int:
        return wait(self.first.pid())

    def close(self) -> None:
        for consumer in self.consumers:
            assert consumer.pid
            os.kill(consumer.pid, signal.SIGINT)  # its graceful shutdown
        for consumer in self.consumers:
            consumer.join()
