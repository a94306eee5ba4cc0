"""ZeroMQ sockets set up so that nothing is dropped, and the cheapest ways to use them."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import zmq

Socket = zmq.Socket[bytes]

# The methods of the compiled base class, with plain int flags, cost a third of the wrappers.
_base: Any = zmq.backend.Socket
send: Callable[..., None] = _base.send
recv: Callable[..., Any] = _base.recv
poll: Callable[[list[Any], int], list[tuple[Any, int]]] = zmq.zmq_poll
"""Takes sockets and descriptors, each with `READ` or `READ_WRITE`, and a timeout in milliseconds."""
_get: Callable[[Socket, int], int] = _base.get

MORE = int(zmq.SNDMORE)
NO_WAIT = int(zmq.DONTWAIT)
_EVENTS = int(zmq.EVENTS)
_FD = int(zmq.FD)
_IDENTITY = int(zmq.IDENTITY)
_OPTIONS = (
    # At a high-water mark ZeroMQ can lose the tail of a closed connection. Credits bound memory instead.
    (zmq.SNDHWM, 0),
    (zmq.RCVHWM, 0),
    (zmq.LINGER, 0),
    (zmq.RECONNECT_IVL, 5),
    (zmq.RECONNECT_IVL_MAX, 200),
)
READ = int(zmq.POLLIN)
READ_WRITE = int(zmq.POLLIN | zmq.POLLOUT)
COPY_BELOW = 2**19
"""Sending without a copy wakes a thread of pyzmq's, which costs more than copying this much."""


generation = 0
"""How many forks lie behind this process. No socket survives one, and this is quicker than the pid."""


def _count_fork() -> None:
    global generation
    generation += 1


os.register_at_fork(after_in_child=_count_fork)


def make(context: zmq.Context[Any], kind: int) -> Socket:
    socket: Socket = context.socket(kind)
    for option, value in _OPTIONS:
        _base.set(socket, option, value)
    return socket


def dealer(context: zmq.Context[Any], identity: str) -> Socket:
    socket = make(context, zmq.DEALER)
    _base.set(socket, _IDENTITY, identity.encode())
    return socket


def descriptor(socket: Socket) -> int:
    """It turns readable on an edge: read until `readable` is false before waiting on it."""
    return _get(socket, _FD)


def readable(socket: Socket) -> bool:
    return bool(_get(socket, _EVENTS) & READ)


class Wakeup:
    """A descriptor that one thread makes readable to end another's poll."""

    def __init__(self) -> None:
        self.fd, self._write_fd = os.pipe()
        os.set_blocking(self.fd, False)
        os.set_blocking(self._write_fd, False)

    def set(self) -> None:
        try:
            os.write(self._write_fd, b"!")
        except BlockingIOError:
            return  # it is readable already

    def clear(self) -> None:
        try:
            os.read(self.fd, 65_536)
        except BlockingIOError:
            return

    def close(self) -> None:
        os.close(self.fd)
        os.close(self._write_fd)
