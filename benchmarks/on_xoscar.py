"""xoscar: one sub-pool for each actor, uvloop in every process, and loopback only."""

from __future__ import annotations

import asyncio
import os
import time
from pathlib import Path
from typing import Any

import uvloop
import xoscar as xo
from work import WINDOW, Item, System, Tally, expect, item
from xoscar.backends.allocate_strategy import ProcessIndex


class Sink(xo.Actor):
    def __init__(self) -> None:
        self.seen = Tally()

    def take(self, payload: Item) -> None:
        self.seen.add(payload["seq"])

    def count(self) -> int:
        return self.seen.count

    def tally(self) -> tuple[int, int]:
        return self.seen.take()

    def echo(self, payload: Item) -> Item:
        return payload

    def pid(self) -> int:
        return os.getpid()


class Stage(xo.Actor):
    def __init__(self, onward: Any) -> None:
        self.onward = onward

    async def take(self, payload: Item) -> None:
        await self.onward.take.tell(payload)


class Xoscar(System):
    def __init__(self, scratch: Path, stages: int) -> None:
        loop = uvloop.new_event_loop()
        asyncio.set_event_loop(loop)
        self.run = loop.run_until_complete
        self.run(self._start(stages))

    async def _start(self, stages: int) -> None:
        self.pool = await xo.create_actor_pool("127.0.0.1", n_process=stages, use_uvloop=True)
        address = self.pool.external_address
        self.first = self.last = await xo.create_actor(
            Sink, address=address, allocate_strategy=ProcessIndex(stages)
        )
        for index in range(stages - 1, 0, -1):
            self.first = await xo.create_actor(
                Stage, self.first, address=address, allocate_strategy=ProcessIndex(index)
            )

    def send_all(self, count: int) -> tuple[int, int]:
        async def send() -> tuple[int, int]:
            tell = self.first.take.tell
            for seq in range(count):
                await tell(item(seq))  # it waits for no reply, so concurrent tells are no faster
            while await self.last.count() < count:  # a call may overtake what is still in the chain
                await asyncio.sleep(0.002)
            return await self.last.tally()

        return self.run(send())

    def call(self, payload: Item) -> Item:
        return self.run(self.first.echo(payload))

    def time_calls(self, count: int, text: str) -> list[float]:
        # Within one coroutine, so that no call pays for entering the event loop.
        async def calls() -> list[float]:
            latencies = []
            for seq in range(count):
                payload = item(seq, text)
                began = time.perf_counter()
                reply = await self.first.echo(payload)
                latencies.append(time.perf_counter() - began)
                expect("reply", reply, payload)
            return latencies

        return self.run(calls())

    def call_all(self, count: int) -> tuple[int, int]:
        seen, echo, todo = Tally(), self.first.echo, iter(range(count))

        async def lane() -> None:
            for seq in todo:
                seen.add((await echo(item(seq)))["seq"])

        self.run(asyncio.gather(*(lane() for _ in range(WINDOW))))
        return seen.take()

    def pid(self) -> int:
        async def ask() -> int:
            return await self.first.pid()

        return self.run(ask())

    def pid_after_kill(self) -> int:
        # Calling again is quicker than `wait_actor_pool_recovered`, which waits for the monitor's next pass.
        while True:
            try:
                return self.pid()
            except (OSError, xo.ServerClosed, xo.ActorNotExist):
                self.pause(0.005)

    def pause(self, seconds: float) -> None:
        self.run(asyncio.sleep(seconds))  # the pool's monitor runs on this loop

    def close(self) -> None:
        self.run(self.pool.stop())
