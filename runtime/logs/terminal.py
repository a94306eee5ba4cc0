"""Passing on what actors print, without ever waiting for whoever reads it."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import stat
import time

from ..system.processes import LINUX

_MAX_UNSENT_BYTES = 1 << 20
_RESERVE_BYTES = 1 << 19
"""Room that a flood cannot take from the others."""
_BEHIND_BYTES = 1 << 18
_STUCK_S = 0.5


class NonBlockingWriter:
    """Our stdout or stderr. It is shared with the host, so it cannot simply be made non-blocking.

    A pipe or a terminal is opened afresh where the system allows that, and a socket is sent to without
    waiting. Anything else is asked first whether it has room, and then given no more than must fit.
    """

    def __init__(self, fd: int) -> None:
        self._shared_fd = fd
        self._moved_at = 0.0
        self._unsent = bytearray()
        self._dropped_bytes = 0
        self._socket: socket.socket | None = None
        self._fd = fd
        self._chunk_bytes = select.PIPE_BUF
        with contextlib.suppress(OSError):
            mode = os.fstat(fd).st_mode
            if stat.S_ISREG(mode):
                self._chunk_bytes = _MAX_UNSENT_BYTES
            elif stat.S_ISSOCK(mode) and socket.getdefaulttimeout() is None:  # A timeout sets O_NONBLOCK.
                self._socket = socket.socket(fileno=os.dup(fd))
            elif LINUX:
                self._fd = os.open(f"/proc/self/fd/{fd}", os.O_WRONLY | os.O_NONBLOCK | os.O_NOCTTY)

    def fileno(self) -> int:
        return self._fd

    @property
    def pending(self) -> int:
        return len(self._unsent)

    @property
    def is_behind(self) -> bool:
        """Much is waiting, and the reader is slow rather than stuck."""
        return len(self._unsent) > _BEHIND_BYTES and time.monotonic() - self._moved_at < _STUCK_S

    def write(self, data: bytes, *, is_flood: bool = False) -> None:
        if len(self._unsent) + len(data) > _MAX_UNSENT_BYTES + (0 if is_flood else _RESERVE_BYTES):
            self._dropped_bytes += len(data)
        else:
            self._unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._write_some()]
                self._moved_at = time.monotonic()
                if self._dropped_bytes and not self._unsent:
                    notice = (
                        f"\nbulkheads: dropped {self._dropped_bytes:,} bytes of output that nobody read\n"
                    )
                    self._unsent += notice.encode()
                    self._dropped_bytes = 0
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
            self._dropped_bytes = 0

    def finish(self, timeout_s: float) -> None:
        deadline = time.monotonic() + timeout_s
        while self._unsent and (left_s := deadline - time.monotonic()) > 0:
            self._has_room(left_s)
            self.flush()

    def close(self) -> None:
        if self._socket:
            self._socket.close()
        elif self._fd != self._shared_fd:
            os.close(self._fd)

    def _write_some(self) -> int:
        if self._socket:
            return self._socket.send(self._unsent, socket.MSG_DONTWAIT)
        if self._fd != self._shared_fd:
            return os.write(self._fd, self._unsent)
        if not self._has_room(0):
            raise BlockingIOError
        return os.write(self._fd, self._unsent[: self._chunk_bytes])

    def _has_room(self, wait_s: float) -> bool:
        poller = select.poll()
        poller.register(self._fd, select.POLLOUT)
        return bool(poller.poll(wait_s * 1000))
