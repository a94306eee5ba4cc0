"""The node's one ZeroMQ socket."""

from __future__ import annotations

import os
from typing import Any

import zmq

from ..protocols import frames
from ..runtime import sockets

_FRAMES_PER_TURN = 256
_BYTES_PER_TURN = 4 * 2**20
_MORE_NOW = sockets.MORE | sockets.NO_WAIT


class Switchboard:
    def __init__(self, endpoint: bytes) -> None:
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = sockets.make(self._context, zmq.ROUTER)
        self.socket.router_mandatory = 1
        self.socket.router_handover = 1
        self.socket.backlog = 4096
        self.socket.bind(os.fsdecode(endpoint))
        os.chmod(endpoint.removeprefix(b"ipc://"), 0o600)

    def receive(self) -> list[tuple[str, frames.ToNode | None]]:
        """What has arrived, up to a turn's worth. None stands for a malformed frame."""
        heard: list[tuple[str, frames.ToNode | None]] = []
        socket, size = self.socket, 0
        while len(heard) < _FRAMES_PER_TURN and size < _BYTES_PER_TURN and sockets.readable(socket):
            identity, body = sockets.recv(socket).decode("latin-1"), sockets.recv(socket, 0, False)
            frame = frames.unpack_for_node(body)
            size += len(body)
            while body.more:
                frame, body = None, sockets.recv(socket, 0, False)
            heard.append((identity, frame))
        return heard

    def send(self, identity: str, frame: frames.Frame) -> bool:
        """False if nobody is connected under that identity."""
        # First, since an error between the two sends would misdirect the next frame.
        data = frames.pack(frame)
        try:
            sockets.send(self.socket, identity.encode(), _MORE_NOW)
        except zmq.ZMQError:
            return identity.endswith(frames.DIRECT) and self.send(identity[:-1], frame)
        sockets.send(self.socket, data, 0, len(data) < sockets.COPY_BELOW)
        return True

    def close(self) -> None:
        self.socket.close(linger=200)
        self._context.term()
