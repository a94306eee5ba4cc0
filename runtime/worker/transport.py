"""How an actor's process reaches its node, and waits for it."""

from __future__ import annotations

import asyncio
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any, NoReturn, Protocol

import zmq

from ...protocols import frames
from ..system import sockets
from . import exiting

_PAUSE_S = 0.05


class ActorTransport(Protocol):
    def send(self, frame: frames.Frame) -> None: ...
    def receive(self) -> frames.ToActor: ...
    def readable(self) -> bool: ...
    def wake(self) -> None: ...
    def die(self) -> NoReturn: ...
    def listen(self, loop: asyncio.AbstractEventLoop, on_readable: Callable[[], None]) -> None:
        """From now on, the loop calls it when a frame comes or `wake` is called."""

    def idle(self, timeout_s: float, loop: asyncio.AbstractEventLoop | None) -> None:
        """Until a frame comes or `wake` is called, or if there is a loop, until that is stopped."""

    def pause(self, at_most_s: float) -> None:
        """In any thread. It returns soon after a frame has come, or earlier."""


class ActorSocket:
    def __init__(self, process: str, endpoint: bytes) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self._socket = sockets.dealer(self._context, process)
        self._socket.connect(os.fsdecode(endpoint))
        self._generation = sockets.generation
        self._wakeup = sockets.Wakeup()
        self._watched = (sockets.descriptor(self._socket), self._wakeup.fd)
        self._poller = select.poll()
        for fd in self._watched:
            self._poller.register(fd, select.POLLIN)

    def send(self, frame: frames.Frame) -> None:
        if self._generation != sockets.generation:
            os._exit(0)  # a handler forked, and the copy has returned into our loop
        data = frames.pack(frame)
        sockets.send(self._socket, data, 0, len(data) < sockets.COPY_BELOW)

    def receive(self) -> frames.ToActor:
        return frames.unpack_for_actor(sockets.recv(self._socket, 0, False))

    def readable(self) -> bool:
        return sockets.readable(self._socket)

    def wake(self) -> None:
        self._wakeup.set()

    def idle(self, timeout_s: float, loop: asyncio.AbstractEventLoop | None) -> None:
        if loop is None:
            if any(fd == self._wakeup.fd for fd, _ in self._poller.poll(max(timeout_s, 0) * 1000 + 1)):
                self._wakeup.clear()
            return
        timer = loop.call_later(timeout_s, loop.stop)
        try:
            loop.run_forever()
        finally:
            timer.cancel()

    def listen(self, loop: asyncio.AbstractEventLoop, on_readable: Callable[[], None]) -> None:
        def on_woken() -> None:
            self._wakeup.clear()
            on_readable()

        loop.add_reader(self._watched[0], on_readable)
        loop.add_reader(self._wakeup.fd, on_woken)

    def die(self) -> NoReturn:
        try:
            exiting.flush_files()
            os.kill(os.getpid(), signal.SIGKILL)
        finally:
            os._exit(1)

    def pause(self, at_most_s: float) -> None:
        time.sleep(min(at_most_s, _PAUSE_S))
