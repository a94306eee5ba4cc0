"""Notes between two processes, over a socket pair."""

from __future__ import annotations

import contextlib
import math
import select
import socket
import struct
import time
from typing import Any, Generic, TypeVar

import msgspec

from .processes import DARWIN

T = TypeVar("T")

_LENGTH = struct.Struct("!I")
_READ_BYTES = 65_536
_LONGEST_POLL_S = 86_400
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)
_DARWIN_SO_NOSIGPIPE = 0x1022


class Channel(Generic[T]):
    """One end of the pair. It owns its socket, and is not thread-safe.

    Only `wait` and `finish` block. A dead peer is never an error: what is sent to it is dropped,
    and `closed` turns true once everything that it sent has been received.
    """

    def __init__(self, sock: socket.socket, incoming_type: Any) -> None:
        sock.setblocking(False)
        if DARWIN:
            with contextlib.suppress(OSError):
                sock.setsockopt(socket.SOL_SOCKET, _DARWIN_SO_NOSIGPIPE, 1)
        self._sock = sock
        self._decoder: msgspec.msgpack.Decoder[T] = msgspec.msgpack.Decoder(incoming_type)
        self._unsent = bytearray()
        self._unread = bytearray()
        self.closed = False

    def fileno(self) -> int:
        return self._sock.fileno()

    @property
    def pending(self) -> int:
        """Bytes not yet written. While there are any, poll for writability and call `flush`."""
        return len(self._unsent)

    def send(self, note: msgspec.Struct) -> None:
        body = msgspec.msgpack.encode(note)
        self._unsent += _LENGTH.pack(len(body)) + body
        self.flush()

    def flush(self) -> None:
        """Write as much as the socket takes now."""
        try:
            while self._unsent:
                del self._unsent[: self._sock.send(self._unsent, _NO_SIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()  # Not `closed` yet: the peer's last words may still be unread.

    def receive(self) -> list[T]:
        """Every note that has arrived whole."""
        self._read()
        notes = []
        while len(self._unread) >= _LENGTH.size:
            end = _LENGTH.size + _LENGTH.unpack_from(self._unread)[0]
            if len(self._unread) < end:
                break
            body = self._unread[_LENGTH.size : end]
            del self._unread[:end]
            notes.append(self._decoder.decode(body))
        return notes

    def wait(self, timeout_s: float | None) -> list[T]:
        """Block until there are notes, flushing meanwhile. Empty if the peer or the time is gone."""
        deadline = _deadline(timeout_s)
        while True:
            self.flush()
            notes = self.receive()
            if notes or self.closed:
                return notes
            if not self._poll(select.POLLIN | (select.POLLOUT if self._unsent else 0), deadline):
                return []

    def finish(self, timeout_s: float | None) -> None:
        """Block until everything is written, or the peer or the time is gone."""
        deadline = _deadline(timeout_s)
        self.flush()
        while self._unsent and self._poll(select.POLLOUT, deadline):
            self.flush()

    def close(self) -> None:
        """Let go of this process's copy of the socket, and drop what is unsent."""
        self.closed = True
        self._unsent.clear()
        self._sock.close()

    def _read(self) -> None:
        while not self.closed:
            try:
                data = self._sock.recv(_READ_BYTES)
            except BlockingIOError:
                return
            except OSError:  # A peer that dies with notes unread resets the connection.
                data = b""
            self._unread += data
            self.closed = not data

    def _poll(self, events: int, deadline: float) -> bool:
        """Wait for the socket. False if the deadline had already passed."""
        left_s = deadline - time.monotonic()
        if left_s <= 0:
            return False
        poller = select.poll()
        poller.register(self._sock, events)
        poller.poll(math.ceil(min(left_s, _LONGEST_POLL_S) * 1000))
        return True


def _deadline(timeout_s: float | None) -> float:
    return math.inf if timeout_s is None else time.monotonic() + timeout_s
