"""The node's one ZeroMQ socket."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import zmq

from ...protocols import frames
from ...runtime.system import sockets, statedir
from .outflow import MAX_PINGS, PING_EVERY_BYTES, Outflow

_FRAMES_PER_TURN = 256
_BYTES_PER_TURN = 4 * 2**20
_MORE_NOW = sockets.MORE | sockets.NO_WAIT


class RouterSocket:
    def __init__(self, endpoint: bytes, state_dir: Path) -> None:
        self._endpoint = endpoint
        self._state_dir = state_dir
        self._outflows: dict[str, Outflow] = {}
        self._context: zmq.Context[Any] = zmq.Context()
        self.socket = sockets.make(self._context, zmq.ROUTER)
        self.socket.router_mandatory = 1
        self.socket.router_handover = 1
        self.socket.backlog = 4096
        self.bind()

    def bind(self) -> None:
        """Again, if its file was removed. To unbind first would end the connections that it has."""
        self.socket.bind(os.fsdecode(self._endpoint))
        statedir.socket_of(self._endpoint).chmod(0o600)

    def receive(self) -> list[tuple[str, frames.ToNode | None]]:
        """What has arrived, up to a tick's worth. None stands for a malformed frame."""
        heard: list[tuple[str, frames.ToNode | None]] = []
        socket, size = self.socket, 0
        while len(heard) < _FRAMES_PER_TURN and size < _BYTES_PER_TURN and sockets.readable(socket):
            identity, body = sockets.recv(socket).decode("latin-1"), sockets.recv(socket, 0, False)
            frame = frames.unpack_for_node(body)
            size += len(body)
            while body.more:
                frame, body = None, sockets.recv(socket, 0, False)
            if type(frame) is frames.Heartbeat and identity.endswith(frames.SENDING):
                heard += self._hear_pong(identity[:-1])
            else:
                heard.append((identity, frame))
        return heard

    def _hear_pong(self, origin: str) -> list[tuple[str, frames.ToNode | None]]:
        """A handle that has missed frames is welcomed anew, as if it had just connected."""
        if (outflow := self._outflows.get(origin)) is None or not outflow.pings:
            return []
        outflow.pings -= 1
        for data in outflow.take():
            self._send_counted(origin, data, outflow)
        had_gap, outflow.has_gap = outflow.has_gap, False
        return [(origin, frames.Hello(frames.PROTOCOL))] * had_gap

    def forget(self, origin: str) -> None:
        if outflow := self._outflows.pop(origin, None):
            outflow.close()

    def is_connected(self, origin: str) -> bool:
        """It sends a confirmation of nothing."""
        return self._send(origin, frames.pack(frames.Stored(0, {})))

    @property
    def handles(self) -> list[str]:
        return list(self._outflows)

    def send(self, identity: str, frame: frames.Frame) -> None:
        data = frames.pack(frame)
        if outflow := self._outflows.get(identity):
            outflow.keep(data) if outflow.is_behind else self._send_counted(identity, data, outflow)
        elif self._send(identity, data):
            if type(frame) is frames.Welcome:
                self._outflows[identity] = Outflow(self._state_dir)
        elif identity.endswith(frames.DIRECT):
            self.send(identity[:-1], frame)

    def _send_counted(self, origin: str, data: bytes, outflow: Outflow) -> None:
        self._send(origin, data)
        outflow.unpinged_bytes += len(data)
        # One for each stretch, so that a single huge frame counts for what it is.
        for _ in range(min(outflow.unpinged_bytes // PING_EVERY_BYTES, MAX_PINGS)):
            outflow.unpinged_bytes, outflow.pings = 0, outflow.pings + 1
            self._send(origin, frames.pack(frames.Ping()))

    def _send(self, identity: str, data: bytes) -> bool:
        """False if nobody is connected under that identity."""
        try:
            sockets.send(self.socket, identity.encode(), _MORE_NOW)
        except zmq.ZMQError:
            return False
        sockets.send(self.socket, data, 0, len(data) < sockets.COPY_BELOW)
        return True

    def close(self) -> None:
        self.socket.close(linger=200)
        self._context.term()
