"""Actors for the tests of streams and of embedding."""

import asyncio
import itertools
import multiprocessing
import os
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ProcessPoolExecutor

from pydantic import BaseModel

from bulkheads import Actor, Child, Reject, Retry, handler
from support import note, notes, wait_for_file


class Point(BaseModel):
    x: int


class Job(BaseModel):
    """Yield `count` numbers. The first run stops halfway for `trouble`, and each run is noted in `log`."""

    log: str
    count: int = 6
    trouble: str = ""


class Source(Actor):
    @handler
    def points(self, count: int) -> Iterator[Point]:
        yield from (Point(x=x) for x in range(count))

    @handler
    async def apoints(self, count: int) -> AsyncIterator[Point]:
        for x in range(count):
            await asyncio.sleep(0)
            yield Point(x=x)

    @handler
    def emits(self, count: int) -> bool:
        for x in range(count):
            self.ctx.emit({"x": x})
        return self.ctx.streaming

    @handler
    async def aemits(self, count: int) -> bool:
        for x in range(count):
            await self.ctx.aemit({"x": x})
        return self.ctx.streaming

    @handler
    def job(self, job: Job) -> Iterator[int]:
        is_first = not notes(job.log)
        note(job.log, os.getpid())
        for number in range(job.count):
            if number == job.count // 2 and is_first and job.trouble:
                self._trouble(job)
            yield number

    @handler
    def dawdle(self, log: str) -> Iterator[int]:
        try:
            while True:
                yield os.getpid()
                time.sleep(0.1)
        finally:
            note(log, "unwound")

    def _trouble(self, job: Job) -> None:
        errors = {"crash": RuntimeError("boom"), "retry": Retry(after_s=0), "reject": Reject("no")}
        if job.trouble in errors:
            raise errors[job.trouble]
        wait_for_file(f"{job.log}.gate")

    @handler
    def endless(self, terms: tuple[str, int]) -> Iterator[bytes]:
        log, size = terms
        for number in itertools.count():
            note(log, number)
            yield bytes(size)

    @handler
    def mistyped(self) -> Iterator[int]:
        yield 1
        yield "two"

    @handler
    def relay(self, count: int) -> Iterator[int]:
        for point in self.ctx.ref("plain").stream(Source.points, count):
            yield point.x * 2

    @handler
    async def arelay(self, count: int) -> AsyncIterator[int]:
        async for point in self.ctx.ref("plain").astream(Source.apoints, count):
            yield point.x * 2

    @handler
    def relay_endless(self, log: str) -> Iterator[bytes]:
        yield from self.ctx.ref("plain").stream("endless", (log, 1))

    @handler
    def pass_on(self, terms: tuple[int, bool]) -> None:
        if terms[1]:
            self.ctx.emit("mine")
        self.ctx.forward("plain", "emits", terms[0])

    @handler
    def echo(self, value: int) -> int:
        return value

    @handler
    def reject(self, should: bool) -> None:
        if should:
            raise Reject("no")

    @handler
    def spawn_local(self) -> None:
        class Local(Actor):
            pass

        self.ctx.spawn(Child("local", Local))


class Seen(BaseModel):
    values: list[int] = []


class Keeper(Source):
    state: Seen

    @handler
    def keep(self, value: int) -> list[int]:
        self.state.values.append(value)
        return self.state.values

    @handler
    def kept(self) -> list[int]:
        return self.state.values


def square(number: int) -> int:
    return number * number


class Pools(Actor):
    @handler
    def work(self, method: str) -> list[int]:
        """Its pools and its subprocess are left running."""
        context = multiprocessing.get_context(method)
        self.pool, self.executor = context.Pool(1), ProcessPoolExecutor(1, context)
        self.sleeper = subprocess.Popen(["sleep", "600"])
        printed = subprocess.run([sys.executable, "-Sc", "print(16)"], capture_output=True, check=True).stdout
        return [self.pool.apply(square, (2,)), self.executor.submit(square, 3).result(), int(printed)]
