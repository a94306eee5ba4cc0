"""A handle's sockets, and the thread that listens and follows the node to each new supervisor process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from time import monotonic
from typing import Any, Protocol

import zmq

from ...protocols import frames
from ...protocols.errors import NodeDown
from ..system import sockets
from ..system.sockets import READ, Socket, Wakeup
from .outbox import BATCH_MESSAGES

CLOSED = "This handle is closed."
_SEARCH_MS = 10
_SEARCH_WHILE_DOWN_MS = 250


class NodeClosed(NodeDown):
    """The node itself has said that this connection is over."""


class TransportListener(Protocol):
    @property
    def is_down(self) -> bool: ...
    def locate(self) -> bytes | None: ...
    def on_frame(self, frame: frames.ToHandle) -> None: ...
    def on_lost(self) -> None: ...
    def on_down(self, why: str) -> None: ...
    def on_absent(self, error: NodeDown) -> bool:
        """There is no node. True to go on looking for one."""

    def on_time(self) -> float:
        """Do what is due, and return the time at which more is."""


class Transport(Protocol):
    """`send` and `wake` are for the holder of the client's lock. `direct` needs `direct_lock` too."""

    endpoint: bytes
    batch_messages: int
    direct_lock: threading.Lock

    @property
    def in_callback(self) -> bool: ...
    def start(self) -> None: ...
    def send(self, frame: frames.Frame, direct: bool = False) -> None: ...
    def receive_direct(self, timeout_s: float) -> frames.ToHandle | None: ...
    def wake(self) -> None: ...
    def close(self) -> None: ...


NewTransport = Callable[[str, TransportListener, "threading.RLock"], Transport]


class SocketTransport:
    """Three sockets, as none may be shared: one to listen on, one to send on, and one for blocking calls.

    The third spares a lone caller two thread switches.
    """

    batch_messages = BATCH_MESSAGES

    def __init__(self, origin: str, listener: TransportListener, lock: threading.RLock) -> None:
        self._origin = origin
        self._listener = listener
        self._lock = lock
        self._context: zmq.Context[Any] = zmq.Context()
        self._wakeup = Wakeup()
        self.endpoint = b""
        self._sending: Socket | None = None
        self._closing = False
        self.direct_lock = threading.Lock()
        self._direct: Socket | None = None
        self._next_direct: Socket | None = None
        """Made with each connection, and taken up by the next caller: the last may still be on the old."""
        self._thread = threading.Thread(target=self._run, name="bulkheads-handle", daemon=True)

    @property
    def in_callback(self) -> bool:
        return threading.get_ident() == self._thread.ident

    def start(self) -> None:
        self._thread.start()

    def send(self, frame: frames.Frame, direct: bool = False) -> None:
        if direct and self._next_direct:
            if self._direct:
                self._direct.close()
            self._direct, self._next_direct = self._next_direct, None
        if (socket := self._direct if direct else self._sending) is not None:
            data = frames.pack(frame)
            sockets.send(socket, data, 0, len(data) < sockets.COPY_BELOW)

    def receive_direct(self, timeout_s: float) -> frames.ToHandle | None:
        assert self._direct
        if sockets.poll([(self._direct, READ)], int(timeout_s * 1000) + 1):
            return frames.unpack_for_handle(sockets.recv(self._direct, 0, False))
        return None

    def wake(self) -> None:
        if not self._closing:
            self._wakeup.set()

    def close(self) -> None:
        with self._lock:
            was_open, self._closing = not self._closing, True
            if was_open:
                self._wakeup.set()
        if not self.in_callback:
            self._thread.join(5)

    def _connect(self, suffix: str) -> Socket:
        socket = sockets.dealer(self._context, self._origin + suffix)
        socket.connect(os.fsdecode(self.endpoint))
        return socket

    def _run(self) -> None:
        why = CLOSED
        try:
            while not self._closing:
                try:
                    self._follow()
                except NodeDown as error:
                    if not self._listener.on_absent(error):
                        raise
        except NodeDown as error:
            why = str(error)
        except Exception as error:
            why = f"The connection to the node failed: {type(error).__name__}: {error}"
        self._listener.on_down(why)
        with self.direct_lock, self._lock:
            self._closing, self._sending = True, None
            self._context.destroy()
            self._wakeup.close()

    def _follow(self) -> None:
        if endpoint := self._listener.locate():
            try:
                self._listen(endpoint)
            finally:
                self._listener.on_lost()
        else:
            self._listener.on_time()
            sockets.poll(
                [(self._wakeup.fd, READ)], _SEARCH_WHILE_DOWN_MS if self._listener.is_down else _SEARCH_MS
            )
            self._wakeup.clear()

    def _listen(self, endpoint: bytes) -> None:
        """Serve one connection, until it breaks or the node moves."""
        listening = sockets.dealer(self._context, self._origin)
        monitor = listening.get_monitor_socket(zmq.EVENT_DISCONNECTED, f"inproc://{os.urandom(8).hex()}")
        try:
            listening.connect(os.fsdecode(endpoint))
            with self._lock:
                self.endpoint = endpoint
                self._sending = self._connect(frames.SENDING)
                if self._next_direct:
                    self._next_direct.close()
                self._next_direct = self._connect(frames.DIRECT)
            listening.send(frames.pack(frames.Hello(frames.PROTOCOL)))
            self._serve(listening, monitor, endpoint)
        finally:
            with self._lock:
                if self._sending:
                    self._sending.close(200 if self._closing else 0)
                    self._sending = None
            listening.disable_monitor()
            monitor.close(0)
            listening.close()

    def _serve(self, listening: Socket, monitor: Socket, endpoint: bytes) -> None:
        watched = [(listening, READ), (monitor, READ), (self._wakeup.fd, READ)]
        welcomed, looked_at = False, monotonic()
        while not self._closing:
            wait_ms = int(min(max(self._listener.on_time() - monotonic(), 0), 3600) * 1000) + 1
            ready = [source for source, _ in sockets.poll(watched, wait_ms if welcomed else _SEARCH_MS)]
            while sockets.readable(listening):
                welcomed = True
                self._listener.on_frame(frames.unpack_for_handle(sockets.recv(listening)))
            if monitor in ready:
                return
            if self._wakeup.fd in ready:
                self._wakeup.clear()
            # A socket that never connected reports no disconnection.
            if not welcomed and monotonic() - looked_at > _SEARCH_MS / 1000:
                looked_at = monotonic()
                if self._listener.locate() != endpoint:
                    return
