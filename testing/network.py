"""What stands for the sockets: frames are queued, and taken in the node's turns."""

from __future__ import annotations

import math
import threading
import time
from collections import deque
from functools import partial

from ..protocols import frames
from ..runtime.client.client import Client
from ..runtime.client.transport import TransportListener
from .clock import FakeClock

NO_PID = 2**30
"""No process has this pid or a higher one, so a test that signals one that we give cannot kill itself."""


class Network:
    def __init__(self) -> None:
        self.to_node: deque[tuple[str, bytes]] = deque()
        self.clients: dict[str, FakeTransport] = {}

    def tell(self, identity: str, frame: frames.Frame) -> None:
        self.to_node.append((identity, frames.pack(frame)))

    def new_client(self, clock: FakeClock) -> Client:
        name = clock.actor.name if clock.actor else ""
        return Client(lambda: None, name, new_transport=partial(FakeTransport, self, clock), clock=clock)


class FakeTransport:
    """A client's. The thread that gives the node its turns plays the part of its thread."""

    endpoint = b""
    batch_messages = 1  # so that the node's next turn has all that was sent before it

    def __init__(
        self, network: Network, clock: FakeClock, origin: str, listener: TransportListener, _: object
    ) -> None:
        self.origin, self.listener, self.actor = origin, listener, clock.actor
        self.due_at = math.inf
        self.direct_lock = threading.Lock()
        self.direct_lock.acquire()
        self._network = network
        self._scheduler = clock.scheduler

    @property
    def in_callback(self) -> bool:
        return self._scheduler.in_callback

    def start(self) -> None:
        if not (self.actor and self.actor.dead):
            self._network.clients[self.origin] = self
            self._network.tell(self.origin, frames.Hello(frames.PROTOCOL))

    def send(self, frame: frames.Frame, direct: bool = False) -> None:
        if self.origin in self._network.clients:
            self._network.tell(self.origin + frames.SENDING, frame)
        if self.actor:
            self.actor.seen_at = time.monotonic()

    def receive_direct(self, timeout_s: float) -> None:
        raise AssertionError("nobody can have taken direct_lock")

    def wake(self) -> None:
        self.due_at = -math.inf

    def close(self) -> None:
        self.send(frames.Bye())
        self._network.clients.pop(self.origin, None)

    def hear(self, frame: frames.Frame) -> None:
        self.listener.on_frame(frames.unpack_for_handle(frames.pack(frame)))
        self.wake()

    def run_if_due(self) -> bool:
        if is_due := self.due_at <= self._scheduler.now:
            self.due_at = math.inf
            next_at = self.listener.on_time()
            self.due_at = min(self.due_at, next_at)
        return is_due
