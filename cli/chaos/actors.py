"""The tree. Numbers go to a sink through a worker and two shared processes, beside a bystander."""

from __future__ import annotations

import asyncio
import os
import subprocess
import time
from typing import Any

from pydantic import BaseModel

from bulkheads import Actor, Child, Supervisor, handler

from .tally import ChaosTally

HEARTBEAT_TIMEOUT_S = 0.5
"""Every freeze lasts this long. If a busy machine misses it, the extra restart harms no count."""
KEYS = 8
_WAIT_S = 0.005
"""So that a fault finds several messages running."""


class Presence(BaseModel):
    pid: int
    fork_server_pid: int
    at: float
    """On the monotonic clock, which processes share."""


class Probed(Actor):
    @handler
    def probe(self) -> Presence:
        return Presence(pid=os.getpid(), fork_server_pid=os.getppid(), at=time.monotonic())


class ChaosWorker(Probed):
    def __init__(self, mark: dict[str, str]) -> None:
        self.sink = self.ctx.ref("sink")
        # Nothing here ever ends these two. The second leaves the process group, as a daemon would.
        self.subprocesses = [
            subprocess.Popen(
                ["sleep", "86400"],
                env=os.environ | mark,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=setsid,
            )
            for setsid in (False, True)
        ]

    @handler
    def work(self, number: int) -> None:
        self.sink.send(ChaosSink.record, number)

    @handler
    def work_and_reply(self, number: int) -> int:
        self.work(number)
        return number


class ChaosCrowd(Probed):
    @handler
    async def work(self, number: int) -> None:
        self.ctx.ref("sink").send(ChaosSink.record_for, (self.ctx.name, number))
        await asyncio.sleep(_WAIT_S)


class ChaosKey(ChaosCrowd):
    state: ChaosTally

    @handler
    async def work(self, number: int) -> None:
        self.state.see(number)
        await super().work(number)

    @handler
    def tally(self) -> ChaosTally:
        return self.state


class ChaosSink(Probed):
    state: ChaosTally  # stored with each acknowledgement, so the judge outlives its own deaths

    @handler
    def record(self, number: int) -> None:
        self.state.see(number)

    @handler
    def record_for(self, sent: tuple[str, int]) -> None:
        self.state.of_senders.setdefault(sent[0], ChaosTally()).see(sent[1])

    @handler
    def tally(self) -> ChaosTally:
        return self.state


def tree(mark: dict[str, str]) -> Supervisor:
    """`mark` goes into the environment of the worker's subprocesses, so that orphans can be found."""
    shapes: dict[str, tuple[type[Actor], dict[str, Any]]] = {
        "sink": (ChaosSink, {}),
        "worker": (ChaosWorker, {"args": {"mark": mark}}),
        "crowd": (ChaosCrowd, {"concurrency": 4 * KEYS}),
        "keys": (ChaosKey, {"concurrency": KEYS, "keyed": True, "max_live": 1}),
    }
    victims = [
        Child(
            name,
            actor,
            **shape,
            heartbeat_timeout_s=HEARTBEAT_TIMEOUT_S,
            max_attempts=1000,  # a fault costs the message in hand an attempt, and none of these is poison
            retry_backoff_s=0,
            mailbox_size=10_000,  # keeps the load from running far ahead of the faults
        )
        for name, (actor, shape) in shapes.items()
    ]
    return Supervisor("chaos", [*victims, Child("bystander", Probed)], max_restarts=None)
