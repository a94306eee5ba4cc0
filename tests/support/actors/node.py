"""Actors for the tests of a node's storage and limits."""

import os
import signal
import threading
import time
from pathlib import Path

from bulkheads import Actor, Park, Reject, Retry, handler


class Keeper(Actor):
    state: list[int] = []  # noqa: RUF012

    @handler
    def keep(self, number: int) -> int:
        self.state.append(number)
        return len(self.state)

    @handler
    def kept(self) -> list[int]:
        return self.state

    @handler
    def take(self, data: bytes = b"") -> int:
        return len(data)

    @handler
    def make(self, size: int) -> bytes:
        return bytes(size)

    @handler
    def refuse(self, data: bytes) -> None:
        raise Reject("no")

    @handler
    def wait(self, data: bytes) -> int:
        if not self.state:
            raise Park(until="kept")
        return len(data)

    @handler
    def remind(self, size: int) -> None:
        self.ctx.ref(self.ctx.name).send("take", bytes(size), delay_s=0.5)

    @handler
    def pay(self, text: str) -> None:
        self.ctx.step("quote", lambda: text.upper())
        raise Park(until="never")

    @handler
    def send_and_die(self, count: int) -> None:
        def send():
            for number in range(count):
                self.ctx.ref("a").send("keep", number)
            os.kill(os.getpid(), signal.SIGKILL)

        threading.Thread(target=send).start()
        time.sleep(60)


class Dependent(Actor):
    """It needs a service, which is down while the file `down` exists."""

    def __init__(self, down: str, needed_at_start: bool = False, dies_soon: bool = False):
        self.down = Path(down)
        if self.down.exists() and needed_at_start:
            raise ConnectionError("the database is down")
        if self.down.exists() and dies_soon:
            threading.Timer(0.2, os._exit, [1]).start()

    @handler
    def use(self, how: str = "retry") -> str:
        if self.down.exists() or how == "bad":
            raise Retry("the database is down") if how != "crash" else ConnectionError("it is down")
        return "done"
