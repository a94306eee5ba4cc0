"""The descriptors through which an actor speaks, and leaves word of how it died even without warning."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import socket
import tempfile
from typing import NamedTuple

from ...protocols.control_frames import MAX_PACKET_BYTES, wire_text
from ..system.processes import LINUX

_STACK_BYTES = 32_000
_ROOM_BELOW = 64

# A dump ends with the main thread, whose outermost frame is the `-c` program, unless it is cut short.
_END_OF_DUMP = re.compile(rb'(File "<string>", line \d+ in <module>|\n  \.\.\.)\n\Z')
_OUR_FRAMES = re.compile(r'  File "[^"]*/runtime/forkserver/child\.py".*\n(?:  File .*\n)*')
_STACK_THREAD = re.compile(
    r"(?m)^(?:Current t|T)hread .*\n(?:  File .*\n)*"
    r'  File "[^"]*/forkserver/stack_thread\.py".* in _answer\n\n?'
)


def ends_dump(tail: bytes | bytearray) -> bool:
    return _END_OF_DUMP.search(tail) is not None


def tidy_stack(dump: bytes | bytearray) -> str:
    return wire_text(_OUR_FRAMES.sub("", _STACK_THREAD.sub("", dump.decode(errors="replace"))))


class ActorDescriptors(NamedTuple):
    stdout: int
    stderr: int
    log: int
    cursor: int
    stack: int


def scratch_file(name: str) -> int:
    """A descriptor of an empty file that has no path."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create(f"bulkheads-{name}")
    fd, path = tempfile.mkstemp(prefix=f"bulkheads-{name}-")
    os.unlink(path)
    return fd


def _packet_pair() -> tuple[int, int]:
    """Each write to it arrives whole, whichever threads and forks share it."""
    pair = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET if LINUX else socket.SOCK_DGRAM)
    for sock in pair:
        sock.setblocking(True)  # whatever default timeout an import has set
        if not LINUX:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2 * MAX_PACKET_BYTES)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 * MAX_PACKET_BYTES)
    return pair[0].detach(), pair[1].detach()


class HighDescriptors:
    """Keeps the fork server's ends above all other descriptors, so a new actor closes thousands at once.

    Those below stay open in actors, since they may be files that the user's modules opened.
    """

    def __init__(self) -> None:
        listing = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
        self._low = self._high = max(map(int, os.listdir(listing))) + _ROOM_BELOW

    def copy(self, fd: int) -> int:
        copy = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, self._low)
        self._high = max(self._high, copy)
        return copy

    def close_all(self) -> None:
        os.closerange(self._low, self._high + 1)


class CrashFiles:
    """The fork server's ends. It closes `actor_ends` itself once it has forked."""

    def __init__(self, shelf: HighDescriptors) -> None:
        with contextlib.ExitStack() as on_failure:

            def own(fd: int) -> int:
                on_failure.callback(os.close, fd)
                return fd

            self.streams: dict[str, int] = {}
            written = []
            for stream, make in (("stdout", os.pipe), ("stderr", os.pipe), ("log", _packet_pair)):
                read_end, write_end = make()
                try:
                    written.append(own(write_end))
                    self.streams[stream] = own(shelf.copy(read_end))
                finally:
                    os.close(read_end)
                os.set_blocking(self.streams[stream], False)
            stdout, stderr, log = written
            cursor, stack = own(scratch_file("cursor")), own(scratch_file("stack"))
            self.actor_ends = ActorDescriptors(stdout, stderr, log, cursor, stack)
            self._cursor_fd = own(shelf.copy(cursor))
            self._stack_fd = own(shelf.copy(stack))
            on_failure.pop_all()
        self._stack_start = 0

    def cursor(self) -> int:
        return os.lseek(self._cursor_fd, 0, os.SEEK_CUR)

    def expect_dump(self) -> None:
        """Set earlier dumps aside."""
        self._stack_start = os.fstat(self._stack_fd).st_size

    def has_dump(self) -> bool:
        return ends_dump(self._read_stack(100))

    def stack(self) -> str:
        return tidy_stack(self._read_stack(_STACK_BYTES))

    def written(self) -> bytes:
        """All that is in the stack's file, where a survey leaves its report."""
        return os.pread(self._stack_fd, os.fstat(self._stack_fd).st_size, 0)

    def close(self) -> None:
        for fd in (*self.streams.values(), self._cursor_fd, self._stack_fd):
            os.close(fd)

    def _read_stack(self, last_bytes: int) -> bytes:
        start = max(self._stack_start, os.fstat(self._stack_fd).st_size - last_bytes)
        return os.pread(self._stack_fd, last_bytes, start)
