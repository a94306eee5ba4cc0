"""The actors of the keyed tests."""

import os
import time
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from bulkheads import Actor, CallFailed, Down, Park, Reject, Result, handler
from support import is_alive, note, wait_for_file


class Log(BaseModel):
    items: list[Any] = []


class Chat(Actor):
    state: Log

    def __init__(self, folder: str = "", start_s: float = 0) -> None:
        self.folder = Path(folder)
        time.sleep(start_s)
        if self.ctx.key == "bad":
            raise RuntimeError("this key cannot start")
        if self.ctx.key == "quitter":
            self.ctx.stop()

    def on_stop(self):
        if self.folder.name:
            note(self.folder / "stops", self.ctx.key)

    @handler
    def add(self, item: Any) -> list[Any]:
        self.state.items.append(item)
        return self.state.items

    @handler
    def items(self) -> list[Any]:
        return self.state.items

    @handler
    def pid(self) -> int:
        return os.getpid()

    @handler
    def key(self) -> tuple[bytes, str]:
        return self.ctx.key.encode(errors="surrogatepass"), str(self.ctx.workspace)

    @handler
    def count(self, item: int) -> tuple[list[int], int]:
        """Also how many processes the fork server has made that are alive."""
        self.state.items.append(item)
        pids = Path(f"/proc/{os.getppid()}/task/{os.getppid()}/children").read_text().split()
        # The list may change as it is read, so if it is long, count those that outlast the reading.
        alive = len(pids) if len(pids) <= 20 else sum(is_alive(int(pid)) for pid in pids)
        return self.state.items, alive

    @handler
    def hold(self, gate: str) -> None:
        note(gate + ".held", os.getpid())
        wait_for_file(gate)

    @handler
    def spin(self, gate: str) -> None:
        time.sleep(0.005)
        if not Path(gate).exists():
            self.ctx.ref(self.ctx.name).send("spin", gate)

    @handler
    def crash(self) -> None:
        self.state.items.append("never stored")
        os._exit(1)

    @handler
    def once_there(self, gate: str) -> None:
        if not Path(gate).exists():
            raise Reject("not there")
        self.state.items.append("there")

    @handler
    def park(self, gate: str) -> str:
        if not Path(gate).exists():
            raise Park(until="go")
        return self.ctx.key

    @handler
    def ask(self, keys: list[str]) -> str:
        if not keys:
            return self.ctx.key
        try:
            return self.ctx.ref(self.ctx.name.partition("/")[0], keys[0]).call("ask", keys[1:])
        except CallFailed as error:
            return error.reason

    @handler
    def tell(self, name: str) -> None:
        self.ctx.ref(name).send("add", self.ctx.key)

    @handler
    def pass_on(self, name: str) -> None:
        self.ctx.forward(name, "add", "forwarded")

    @handler
    def result(self, result: Result) -> None:
        self.state.items.append(result.value)

    @handler
    def watch(self, name: str) -> None:
        self.ctx.watch(name)

    @handler
    def down(self, down: Down) -> None:
        self.state.items.append([down.name, down.reason])


class Numbers(BaseModel):
    items: list[int] = []


class Strict(Actor):
    state: Numbers

    @handler
    def items(self) -> list[int]:
        return self.state.items
