"""Whether a handle has a node, through stops, restarts and forks.

- `ended`: its node has said goodbye, or has been missing for too long, and no other has been found.
- `down`: calls raise `NodeDown`. It comes with `ended`, or for a patient handle `wait_s` later.

For a handle that `rejoins`, both are cleared when a node runs in its directory again. Each use looks for
one first, so nobody waits for the link's thread to notice.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from ..protocols import frames
from ..protocols.errors import BulkheadsError, NodeDown
from . import sockets, statedir
from .changes import Changes
from .link import Farewell, Link, Locate

_CLOSED = "This handle is closed."


class Seeker:
    """Finds whichever node runs in a state directory."""

    def __init__(self, directory: Path, wait_s: float = 10, *, patient: bool = False) -> None:
        self.directory = directory
        self.wait_s = wait_s
        self.patient = patient
        self.absence = f"No node is running in {directory}. Start one, or check the state directory."
        self.missing_since: float | None = None
        self.spent = b""
        """The endpoint that said goodbye. Its address stays on the disk a little longer."""

    def find(self) -> bytes | None:
        address = statedir.read_address(self.directory)
        is_live = address and address.endpoint != self.spent and address.host_is_alive
        return address.endpoint if address and is_live else None

    def locate(self) -> bytes | None:
        if endpoint := self.find():
            self.missing_since = None
            return endpoint
        since = self.missing_since = self.missing_since or monotonic()
        if monotonic() - since >= self.wait_s:
            raise NodeDown(self.absence)
        return None


class Presence(ABC):
    _link: Link

    def __init__(self, locate: Locate, seeker: Seeker | None) -> None:
        """With a `seeker`, a fork of this process makes a connection of its own when it needs one."""
        self._locate = locate
        self._seeker = seeker
        self._fork_locks: dict[int, threading.Lock] = {}
        self.rejoins = False
        self.node_pid = 0
        self.down: str | None = None
        self.ended: str | None = None
        self._begin()

    @abstractmethod
    def _open(self) -> Link:
        """Make all that belongs to one process."""

    @abstractmethod
    def _fail_waits(self, why: str, *, for_good: bool) -> None: ...

    def _begin(self) -> None:
        self._lock = threading.RLock()
        self._changed = Changes(self._lock)
        self._connected = False
        self._link = self._open()
        self._generation = sockets.generation  # last, since it tells other threads that all is ready
        self._link.thread.start()

    def check_process(self) -> None:
        if self._generation == sockets.generation:
            return
        # Any lock from before the fork may be held by a thread that did not come along.
        with self._fork_locks.setdefault(sockets.generation, threading.Lock()):
            if self._generation == sockets.generation:
                return
            if not (seeker := self._seeker):
                raise NodeDown(
                    self.down
                    or "This handle was made before a fork. In the new process, call connect(state_dir)."
                )
            self._inherited = self._link  # never collected, since its sockets are the parent's
            self._locate, self.rejoins, seeker.missing_since = seeker.locate, True, None
            self.down = self.ended = None if seeker.find() else seeker.absence
            self._begin()

    def check_may_wait(self) -> None:
        self.check_process()
        if threading.get_ident() == self._link.thread.ident and (self.rejoins or not self.down):
            raise BulkheadsError("A future's callback cannot wait for the node. Use send or submit there.")

    def check_up(self) -> None:
        """Raise `NodeDown`, unless there is a node or this handle is to wait for one."""
        self.check_process()
        with self._lock:
            if self.down and not self._find_next():
                if not (self.rejoins and self._seeker and self._seeker.patient):
                    raise NodeDown(self.down)
                self._seek_again(self._seeker)

    @property
    def alive(self) -> bool:
        if self._generation != sockets.generation and not self._seeker:
            return False
        self.check_process()
        with self._lock:
            return not self.ended or self._find_next()

    def _find_next(self) -> bool:
        if not (self.rejoins and self._seeker and self._seeker.find()):
            return False
        self.ended = None
        self._seek_again(self._seeker)
        return True

    def _seek_again(self, seeker: Seeker) -> None:
        self.down = seeker.missing_since = None
        self._link.wake()

    def stay_with_this_node(self) -> None:
        """From now on, the end of this node is the end of the handle."""
        self.check_process()
        with self._lock:
            why = None if self.alive else self.ended
            self.rejoins = False
        if why:
            self.on_down(why)

    def wait_until_connected(self, timeout_s: float) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._connected or self.down, timeout_s)
            if self.down:
                raise NodeDown(self.down)
            return self._connected

    def wait_until_ended(self, timeout_s: float | None) -> bool:
        has_ended = self._watch_for_end()
        with self._lock:
            return self._changed.wait_for(has_ended, timeout_s)

    async def await_until_ended(self, timeout_s: float | None) -> bool:
        has_ended = self._watch_for_end()
        return await self._changed.until(has_ended, timeout_s)

    def _watch_for_end(self) -> Callable[[], bool]:
        was_alive = self.alive
        return lambda: not was_alive or bool(self.ended)

    @property
    def is_inherited(self) -> bool:
        """It was made before a fork, and has not been used since."""
        return self._generation != sockets.generation

    def close(self, why: str = _CLOSED) -> None:
        if self.is_inherited:
            self._seeker, self.down = None, why
            return
        with self._lock:
            if self._connected and not self.down:
                self._link.send(frames.Bye())
            if self.rejoins:
                self.down = why
        self.on_down(why)
        self._link.close()

    # On the link's thread

    def locate(self) -> bytes | None:
        with self._lock:
            if self.down and not self._find_next():
                return None
        return self._locate()

    def on_absent(self, error: NodeDown) -> bool:
        with self._lock:
            if not (self.rejoins and (seeker := self._seeker)):
                return False
            self._connected, self.ended = False, str(error)
            self._changed.notify_all()
            if isinstance(error, Farewell):
                seeker.spent, seeker.missing_since = self._link.endpoint, None
                if seeker.patient:
                    return True
        self._fail_waits(str(error), for_good=False)
        return True

    def on_down(self, why: str) -> None:
        with self._lock:
            self.rejoins, self._seeker = False, None
            self.down = self.ended = why = self.down or why
        self._fail_waits(why, for_good=True)
