"""Forked `multiprocessing` processes joined by `Pipe`, which is its fastest channel."""

from __future__ import annotations

import multiprocessing
import os
import threading
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from work import WINDOW, Item, System, Tally, item

FORK = multiprocessing.get_context("fork")
_CREDIT = 100


def _serve(inbox: Connection, outbox: Connection, is_last: bool) -> None:
    seen = Tally()
    while True:
        kind, payload = message = inbox.recv()
        if not is_last:
            outbox.send(message)
        elif kind == "take":
            seen.add(payload["seq"])
        elif kind == "echo":
            outbox.send(payload)
        else:
            outbox.send(seen.take() if kind == "tally" else os.getpid())


class Multiprocessing(System):
    def __init__(self, scratch: Path, stages: int) -> None:
        self._start(stages)

    def _start(self, stages: int) -> None:
        inbox, self.requests = FORK.Pipe(duplex=False)
        self.processes = []
        for stage in range(1, stages + 1):
            onward, outbox = FORK.Pipe(duplex=False)
            self.processes.append(FORK.Process(target=_serve, args=(inbox, outbox, stage == stages)))
            self.processes[-1].start()
            inbox = onward
        self.replies = inbox

    def _ask(self, kind: str, payload: Item | None = None) -> Any:
        self.requests.send((kind, payload))
        return self.replies.recv()

    def send_all(self, count: int) -> tuple[int, int]:
        send = self.requests.send
        for seq in range(count):
            send(("take", item(seq)))
        return self._ask("tally")

    def call(self, payload: Item) -> Item:
        return self._ask("echo", payload)

    def call_all(self, count: int) -> tuple[int, int]:
        # A pipe holds less than a window, so one thread that both wrote and read could deadlock.
        room, seen = threading.Semaphore(WINDOW // _CREDIT), Tally()

        def write() -> None:
            for seq in range(count):
                if seq % _CREDIT == 0:
                    room.acquire()
                self.requests.send(("echo", item(seq)))

        threading.Thread(target=write, daemon=True).start()
        while seen.count < count:
            seen.add(self.replies.recv()["seq"])
            if seen.count % _CREDIT == 0:
                room.release()
        return seen.take()

    def pid(self) -> int:
        return self._ask("pid")

    def pid_after_kill(self) -> int:
        """Nothing supervises, so the caller forks the replacement."""
        self.processes[0].join()
        self._start(1)
        return self.pid()

    def close(self) -> None:
        for process in self.processes:
            process.kill()
            process.join()
