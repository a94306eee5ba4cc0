"""The actors of the tests of `bulkheads.testing`."""

import asyncio
import concurrent.futures
import os
import signal
import time
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from pydantic import BaseModel

from bulkheads import Actor, CallFailed, CallTimeout, Child, Down, Park, Reject, Result, Retry, handler
from support import note, notes


class Total(BaseModel):
    value: int = 0


class Counter(Actor):
    state: Total

    def __init__(self):
        self.seen = []

    @handler
    def add(self, amount: int) -> int:
        self.seen.append(amount)
        self.state.value += amount
        return self.state.value

    @handler
    def spoil(self, how: str) -> int:
        self.state.value += 1000
        self.ctx.ref("log").send("write", how)
        if how == "state":
            self.state.value = "many"
            return 0
        if how == "reply":
            return "many"
        raise {"reject": Reject("no", reason="declined"), "retry": Retry(), "crash": KeyError("k")}[how]

    @handler
    def flaky(self) -> tuple[int, str | None]:
        message = self.ctx.message
        if message.attempt < 3:
            raise ValueError(f"attempt {message.attempt}")
        return message.attempt, message.last_error.splitlines()[0]

    @handler
    def recall(self) -> list[int]:
        return self.seen

    @handler
    def leave(self) -> None:
        self.ctx.stop()


class Lines(BaseModel):
    lines: list = []


class Log(Actor):
    state: Lines

    @handler
    def write(self, line) -> None:
        self.state.lines.append(line)

    @handler
    def result(self, result: Result) -> None:
        self.state.lines.append(result.value)

    @handler
    def follow(self, name: str) -> None:
        self.ctx.watch(name)

    @handler
    def down(self, down: Down) -> None:
        self.state.lines.append([down.name, down.reason])

    @handler
    def read(self) -> list:
        return self.state.lines


class Order(BaseModel):
    trail: str
    repeat: bool = True
    die_at: str = ""


class Shop(Actor):
    """With `die_at` it sends itself a real SIGKILL there, once."""

    state: Total

    def _mark(self, order, point):
        if order.die_at == point and not Path(f"{order.trail}.died").exists():
            Path(f"{order.trail}.died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    def _charge(self, order):
        note(order.trail, "charged")
        self._mark(order, "in_step")
        return len(notes(order.trail))

    @handler
    def buy(self, order: Order) -> tuple[int, int]:
        self.state.value += 1
        self.ctx.ref("log").send("write", "bought")
        try:
            self._mark(order, "before_step")
            receipt = self.ctx.step("card", lambda: self._charge(order), repeat=order.repeat)
            self._mark(order, "after_step")
        except BaseException as error:
            note(order.trail, f"caught {type(error).__name__}")
            raise
        finally:
            note(order.trail, "finally")
        self._mark(order, "before_commit")
        return receipt, self.ctx.message.attempt

    @handler
    async def abuy(self, trail: str) -> int:
        async def charge():
            note(trail, "charged")

        try:
            await self.ctx.astep("card", charge)
        finally:
            note(trail, "finally")
        return self.ctx.message.attempt

    @handler
    def total(self) -> int:
        return self.state.value


class Paid(BaseModel):
    ids: set[str] = set()


class Shipper(Actor):
    state: Paid

    @handler
    def ship(self, order: str) -> str:
        if order not in self.state.ids:
            raise Park(until=f"paid:{order}")
        return f"shipped {order}"

    @handler
    def pay(self, order: str) -> None:
        self.state.ids.add(order)
        self.ctx.wake(f"paid:{order}")


class Caller(Actor):
    @handler
    def relay(self, path: list[str]) -> str:
        if not path:
            return self.ctx.name
        try:
            return self.ctx.ref(path[0]).call("relay", path[1:])
        except CallFailed as error:
            return error.reason

    @handler
    async def gather(self, amounts: list[int]) -> list[int]:
        return await asyncio.gather(*(self.ctx.ref("counter").acall(Counter.add, n) for n in amounts))

    @handler
    async def in_thread(self, amount: int) -> int:
        return await asyncio.to_thread(self.ctx.ref("counter").call, Counter.add, amount)

    @handler
    def futures(self) -> list:
        counter = self.ctx.ref("counter")
        replies = [counter.submit("add", 1), counter.submit("flaky")]
        concurrent.futures.wait(replies)
        return [replies[0].result(), counter.submit("flaky").result()[0]]

    @handler
    def with_helper(self) -> int:
        return self.ctx.spawn(Child("helper", Counter), now=True).call("add", 7)

    @handler
    def impatient(self, timeout_s: float) -> str:
        try:
            return self.ctx.ref("shipper").call("ship", "never", timeout_s=timeout_s)
        except CallTimeout:
            return "timed out"

    @handler
    async def sum_stream(self, count: int) -> int:
        return sum([item async for item in self.ctx.ref("source").astream("count", count)])


class Source(Actor):
    @handler
    def count(self, to: int) -> Iterator[int]:
        yield from range(to)

    @handler
    async def stumble(self) -> AsyncIterator[str]:
        yield "a"
        if self.ctx.message.attempt == 1:
            raise ValueError("once")
        yield "b"


class Sink(Actor):
    @handler(batch_size=3, batch_wait_s=0.05)
    def insert(self, rows: list[int]) -> list[list[int] | Reject]:
        if 13 in rows:
            raise ValueError("unlucky")
        return [Reject("negative") if row < 0 else rows for row in rows]


class Timed(Actor):
    def __init__(self, trail=None):
        self.times, self.trail = [], trail

    @handler
    def tick(self) -> None:
        self.times.append(self.ctx.now())

    @handler
    def later(self, delay_s: float) -> None:
        self.ctx.ref(self.ctx.name).send("tick", delay_s=delay_s)

    @handler
    def nap(self, durations_s: list[float]) -> None:
        for duration_s in durations_s:
            self.ctx.sleep(duration_s)
        self.tick()

    @handler
    async def doze(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)
        self.tick()

    @handler
    async def beat(self, every_s: float) -> None:
        async def forever():
            while True:
                await asyncio.sleep(every_s)
                self.tick()

        self.task = asyncio.create_task(forever())

    @handler
    def park(self, after_s: float) -> None:
        self.tick()
        if len(self.times) == 1:
            raise Park(until="never", after_s=after_s)

    @handler
    def fail(self) -> None:
        self.tick()
        raise Retry()

    @handler
    def clocks(self) -> tuple[float, float, float]:
        return time.time(), self.ctx.now(), self.ctx.message.sent_at

    @handler
    def limits(self) -> tuple[float, float]:
        self.ctx.sleep(100)
        return self.ctx.time_left_s, signal.getitimer(signal.ITIMER_PROF)[0]

    @handler
    def block(self, path: str) -> None:
        while not Path(path).exists():
            time.sleep(0.005)

    def on_stop(self):
        if self.trail:
            note(self.trail, "stopped")


class Broken(Actor):
    def __init__(self):
        raise OSError("no database")

    @handler
    def send(self, mail: Total) -> int: ...

    @handler
    def ping(self) -> None: ...

    @handler
    def words(self) -> Iterator[str]:
        yield ""
