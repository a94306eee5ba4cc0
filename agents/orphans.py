"""What a program leaves running outside its process group, as after `setsid`.

The node kills those when their actor dies. To end them with each run, the actor inherits them itself.
"""

from __future__ import annotations

import contextlib
import os
import resource
import time
from collections.abc import Iterator

from ..runtime.system import processes

_PATIENCE_S = 2.0
_REAP_EVERY_S = 0.05


class ProgramRun:
    """Knows one program's processes by a limit that they inherit, and that only real-time ones would feel."""

    def __init__(self) -> None:
        self._mark = 1 << 62 | int.from_bytes(os.urandom(7))
        self._spare = set(processes.children_of(os.getpid()))
        self._reap_at = 0.0

    def mark(self) -> None:
        """In the program's process, before it execs."""
        if processes.LINUX:
            with contextlib.suppress(OSError, ValueError):
                resource.setrlimit(
                    resource.RLIMIT_RTTIME, (self._mark, resource.getrlimit(resource.RLIMIT_RTTIME)[1])
                )

    def reap(self, program: int) -> None:
        """Now and then, as init would: the program may wait for an orphan's pid to be gone."""
        if time.monotonic() >= self._reap_at:
            self._reap_at = time.monotonic() + _REAP_EVERY_S
            for pid in processes.children_of(os.getpid()):
                if pid != program and self.owns(pid):
                    processes.reap(pid)

    def owns(self, pid: int) -> bool:
        """Of a child of this process."""
        if pid in self._spare or not processes.LINUX:
            return False
        try:
            return resource.prlimit(pid, resource.RLIMIT_RTTIME)[0] == self._mark
        except OSError:  # a sandbox shows no limits, but there only a program's orphan has left our session
            with contextlib.suppress(OSError):
                return os.getsid(pid) != os.getsid(0)
        return False


@contextlib.contextmanager
def adopting() -> Iterator[ProgramRun]:
    """On leaving, kill what the program has left running, and nothing else. Only Linux can."""
    with processes.as_subreaper():
        run = ProgramRun()
        try:
            yield run
        finally:
            processes.kill_children(run.owns, _PATIENCE_S)
