"""The three descriptors through which an actor leaves word of how it died, even if it had no warning."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import tempfile
from typing import NamedTuple

from ...protocols.pipes import wire_text

_STDERR_TAIL_BYTES = 4096
_STACK_BYTES = 32_000
_READ_BYTES = 65_536
_ROOM_BELOW = 64

# A dump ends with the main thread, whose outermost frame is the `-c` program, unless it is cut short.
_END_OF_DUMP = re.compile(rb'(File "<string>", line \d+ in <module>|\n  \.\.\.)\n\Z')
_OUR_FRAMES = re.compile(r'  File ".*/runtime/forkserver/actor\.py".*\n(?:  File .*\n)*')


class ActorEnds(NamedTuple):
    stderr: int
    cursor: int
    stack: int


def scratch_file(name: str) -> int:
    """A descriptor of an empty file that has no path."""
    with contextlib.suppress(AttributeError, OSError):
        return os.memfd_create(f"bulkheads-{name}")
    fd, path = tempfile.mkstemp(prefix=f"bulkheads-{name}-")
    os.unlink(path)
    return fd


class Shelf:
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


class Evidence:
    """The fork server's ends. It closes `actor_ends` itself once it has forked."""

    def __init__(self, shelf: Shelf) -> None:
        with contextlib.ExitStack() as on_failure:

            def own(fd: int) -> int:
                on_failure.callback(os.close, fd)
                return fd

            read_end, write_end = os.pipe()
            try:
                self.actor_ends = ActorEnds(
                    own(write_end), own(scratch_file("cursor")), own(scratch_file("stack"))
                )
                self.stderr_fd = own(shelf.copy(read_end))
            finally:
                os.close(read_end)
            self._cursor_fd = own(shelf.copy(self.actor_ends.cursor))
            self._stack_fd = own(shelf.copy(self.actor_ends.stack))
            os.set_blocking(self.stderr_fd, False)
            on_failure.pop_all()
        self._stderr_tail = b""
        self._stack_start = 0

    def read_stderr(self) -> bytes | None:
        """What has been written since the last call, or None once nobody can write any more."""
        try:
            data = os.read(self.stderr_fd, _READ_BYTES)
        except BlockingIOError:
            return b""
        self._stderr_tail = (self._stderr_tail + data)[-_STDERR_TAIL_BYTES:]
        return data or None

    def stderr_tail(self) -> str:
        return self._stderr_tail.decode(errors="replace")

    def cursor(self) -> int:
        return os.lseek(self._cursor_fd, 0, os.SEEK_CUR)

    def expect_dump(self) -> None:
        """Set earlier dumps aside."""
        self._stack_start = os.fstat(self._stack_fd).st_size

    def has_dump(self) -> bool:
        return _END_OF_DUMP.search(self._read_stack(100)) is not None

    def stack(self) -> str:
        return wire_text(_OUR_FRAMES.sub("", self._read_stack(_STACK_BYTES).decode(errors="replace")))

    def close(self) -> None:
        for fd in (self.stderr_fd, self._cursor_fd, self._stack_fd):
            os.close(fd)

    def _read_stack(self, last_bytes: int) -> bytes:
        start = max(self._stack_start, os.fstat(self._stack_fd).st_size - last_bytes)
        return os.pread(self._stack_fd, last_bytes, start)
