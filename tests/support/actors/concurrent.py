"""Actors that run many messages at once. Files in `folder` tell what has begun, and let it go on."""

import asyncio
import ctypes
import logging
import os
import sqlite3
import threading
import time
from collections.abc import AsyncIterator
from pathlib import Path

from pydantic import BaseModel

from bulkheads import Actor, Park, Reject, Retry, handler
from support import note, until, wait_for_file


class Job(BaseModel):
    name: str = "job"
    gate: str = ""
    then: str = ""


async def passing(gate):
    while not gate.exists():
        await asyncio.sleep(0.005)


class Many(Actor):
    def __init__(self, folder):
        self.folder = Path(folder)

    def note(self, text):
        note(self.folder / "log", text)

    def finish(self, job):
        match job.then:
            case "raise":
                raise ValueError(f"{job.name} is bad")
            case "exit":
                raise SystemExit(3)
            case "segfault":
                ctypes.string_at(0)
            case "reject":
                raise Reject("no")
            case "retry" if self.ctx.message.attempt == 1:
                raise Retry(after_s=0)
            case "park" if not self.ctx.has_step("parked"):
                self.ctx.step("parked", lambda: None)
                raise Park(until="go")
            case "block":
                time.sleep(100)
            case "hold_gil":
                ctypes.PyDLL(None).sleep(100)
            case "stop":
                self.ctx.stop()
        return {"name": job.name, "attempt": self.ctx.message.attempt, "pid": os.getpid()}

    @handler
    async def task(self, job: Job) -> dict:
        self.note(f"began {job.name}")
        try:
            if job.gate:
                await passing(self.folder / job.gate)
            while job.then == "ignore":
                try:
                    await asyncio.sleep(100)
                except asyncio.CancelledError:
                    self.note("ignored")
            return self.finish(job)
        finally:
            await asyncio.sleep(0)
            self.note(f"finally {job.name}")

    @handler
    def thread(self, job: Job) -> dict:
        self.note(f"began {job.name}")
        try:
            if job.gate:
                wait_for_file(self.folder / job.gate)
            if job.then == "sleep":
                self.ctx.sleep(100)
            return self.finish(job)
        finally:
            self.note(f"finally {job.name}")

    @handler
    async def relay(self, job: Job) -> dict:
        logging.getLogger("many").warning("relaying %s", job.name)
        self.ctx.ref("sink").send("keep", job.name)
        return await self.task(job)

    @handler
    async def once(self, job: Job) -> dict:
        return await self.ctx.astep("once", lambda: self.task(job), repeat=False)

    @handler
    async def stepped(self, job: Job) -> dict:
        async def first():
            self.note(f"step {job.name}")

        await self.ctx.astep("first", first)
        return await self.task(job)

    @handler
    async def nap(self, seconds: float) -> int:
        self.note("napping")
        await self.ctx.asleep(seconds)
        return self.ctx.message.attempt

    @handler
    async def count(self, upto: int) -> AsyncIterator[int]:
        for number in range(upto):
            yield number

    @handler
    async def approved(self, question: str) -> bool:
        return bool(await self.ctx.aapproval(question))

    @handler
    async def recurse(self, depth: int) -> int:
        return depth and 1 + await self.ctx.ref(self.ctx.name).acall("recurse", depth - 1)

    @handler(batch_size=3)
    async def doubled(self, numbers: list[int]) -> list[int]:
        return [number * 2 for number in numbers]

    def on_stop(self):
        self.note(f"stopped {self.ctx.name}")


class Seen(BaseModel):
    names: list[str] = []


class Keys(Many):
    state: Seen

    def __init__(self, folder):
        super().__init__(folder)
        self.note(f"init {self.ctx.key}")
        if self.ctx.key == "unborn":
            raise ValueError("it cannot start")
        if self.ctx.key == "fatal":
            ctypes.string_at(0)
        self.ticker = asyncio.get_event_loop().create_task(self.tick())

    async def tick(self):
        try:
            await asyncio.Event().wait()
        finally:
            self.note(f"ticker of {self.ctx.key} ended")

    def finish(self, job):
        self.state.names.append(job.name)
        return super().finish(job) | {"seen": self.state.names, "workspace": str(self.ctx.workspace)}


class Ledger(Actor):
    """sqlite3 refuses a connection that another thread made."""

    def __init__(self):
        self.db = sqlite3.connect(":memory:")

    @handler
    def thread_id(self) -> int:
        self.db.execute("SELECT 1")
        return threading.get_ident()

    def on_stop(self):
        self.db.close()


class Contended(Actor):
    @handler
    async def ask(self) -> bool:
        """Another thread has the connection when the answer comes, and its own send takes the edge."""
        connection, is_held = self.ctx._connection, threading.Event()

        def hold():
            with connection.lock:
                is_held.set()
                until(connection.transport.readable)
                connection.transport.wake()
                time.sleep(0.1)

        await asyncio.sleep(0.2)  # past the watcher's one send, which would wake the loop
        asking = asyncio.ensure_future(self.ctx.astatus("a"))
        await asyncio.sleep(0)
        threading.Thread(target=hold).start()
        is_held.wait()
        return await asking is not None


class Sink(Actor):
    state: Seen

    @handler
    def keep(self, name: str) -> None:
        self.state.names.append(name)

    @handler
    def kept(self) -> list[str]:
        return self.state.names
