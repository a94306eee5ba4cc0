"""The bridge process: one session after another, for as long as its supervisor process lives."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import random
import signal
import socket
import time

from ...protocols import cluster_frames
from ...protocols.frames import Frame
from ...runtime.system import processes
from ...runtime.system.channel import Channel
from .connect import ConnectError
from .session import Session

_FIRST_PAUSE_S = 0.1
_LEAVE_S = 1.5


def main(sock: socket.socket) -> None:
    processes.set_name("bulkheads-bridge")
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # sent to the whole service, it must outlast the tree's stop
    for name in ("nats", "asyncio"):
        logging.getLogger(name).disabled = True  # each trouble is told once, by the node
    asyncio.run(NatsBridge(sock).run())


class NatsBridge:
    def __init__(self, sock: socket.socket) -> None:
        self._channel: Channel[cluster_frames.ToBridge] = Channel(sock, cluster_frames.ToBridge)
        self._session: Session | None = None
        self._asked = asyncio.Event()
        self._join: cluster_frames.Join
        self._leaving: asyncio.Task[None] | None = None

    async def run(self) -> None:
        asyncio.get_running_loop().add_reader(self._channel.fileno(), self._read)
        await self._asked.wait()
        pause_s = _FIRST_PAUSE_S
        while self._leaving is None:
            self._session = session = Session(self._join, self._tell)
            began = time.monotonic()
            try:
                await session.run()
            except ConnectError as trouble:
                self._tell(cluster_frames.Disconnected(str(trouble), trouble.cause))
            self._join.has_joined |= session.has_joined
            beat_s = self._join.cluster._beat_s
            has_lasted = session.has_joined and time.monotonic() - began > beat_s
            pause_s = _FIRST_PAUSE_S if has_lasted else min(2 * pause_s, beat_s)
            await asyncio.sleep(pause_s * random.uniform(0.5, 1))
        await self._leaving

    def _read(self) -> None:
        for note in self._channel.receive():
            match note:
                case cluster_frames.Join():
                    self._join = note
                    self._asked.set()
                case cluster_frames.Leave():
                    self._leaving = asyncio.create_task(self._leave(note.for_good))
                case cluster_frames.BridgeHeartbeat():
                    self._join.node_info = note.node_info
                    if not (self._session and self._session.has_joined):  # one that has must show it itself
                        self._tell(cluster_frames.Alive())
            if self._session:
                self._session.hear(note)
        if self._channel.closed:
            os._exit(0)

    async def _leave(self, for_good: bool) -> None:
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_LEAVE_S):
                if self._session:
                    await self._session.leave(for_good)
        os._exit(0)

    def _tell(self, note: Frame) -> None:
        self._channel.send(note)
        if self._channel.pending:
            asyncio.get_running_loop().add_writer(self._channel.fileno(), self._flush)

    def _flush(self) -> None:
        self._channel.flush()
        if not self._channel.pending:
            asyncio.get_running_loop().remove_writer(self._channel.fileno())
