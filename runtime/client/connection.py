"""Whether a handle has a node, through stops, restarts and forks.

- `ended`: its node has said goodbye, or has been missing for too long, and no other has been found.
- `down`: calls raise `NodeDown`. It comes with `ended`, or for a patient handle `wait_s` later.

For a handle that `rejoins`, both are cleared when a node runs in its directory again. Each use looks for
one first, so nobody waits for the link's thread to notice.
"""

from __future__ import annotations

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from ...protocols import frames
from ...protocols.errors import BulkheadsError, NodeDown
from ..system import sockets, statedir
from ..system.files import Lock
from .condition import AsyncCondition
from .transport import ClientTransport, Locate, NodeClosed

_CLOSED = "This handle is closed."


class NodeLocator:
    """Finds whichever node runs in a state directory."""

    def __init__(self, directory: Path, wait_s: float = 10, *, patient: bool = False) -> None:
        self.directory = directory
        self.wait_s = wait_s
        self.patient = patient
        self.missing_since: float | None = None
        self.spent = b""
        """The endpoint that said goodbye. Its address stays on the disk a little longer."""
        self._slot: tuple[str, Lock] | None = None
        self._full_at: int | None = None

    @property
    def absence(self) -> str:
        if self._full_at is not None:
            return (
                f"The node in {self.directory} has file descriptors for only {self._full_at:,} handles, "
                "and all are in use. Close some, or raise its hard limit (`ulimit -Hn`)."
            )
        return f"No node is running in {self.directory}. Start one, or check the state directory."

    def find(self) -> bytes | None:
        address, self._full_at = statedir.live_address(self.directory), None
        if address is None or (endpoint := address.endpoint_from(self.directory)) == self.spent:
            return None
        if not (self._slot and self._slot[0] == address.node_id and self._slot[1].is_held):
            self.leave()
            with contextlib.suppress(OSError):  # its folder is gone for the moment, or cannot be written
                if (lock := statedir.take_slot(endpoint, address.max_handles)) is None:
                    self._full_at = address.max_handles
                    return None
                self._slot = address.node_id, lock
        return endpoint

    def leave(self) -> None:
        slot, self._slot = self._slot, None
        if slot:
            slot[1].release()

    def locate(self) -> bytes | None:
        if endpoint := self.find():
            self.missing_since = None
            return endpoint
        since = self.missing_since = self.missing_since or monotonic()
        if monotonic() - since >= self.wait_s:
            raise NodeDown(self.absence)
        return None


class ConnectionState(ABC):
    _link: ClientTransport

    def __init__(self, locate: Locate, locator: NodeLocator | None, *, rejoins: bool = False) -> None:
        """With a `locator`, a fork of this process makes a connection of its own when it needs one."""
        self._locate = locate
        self._locator = locator
        self._fork_locks: dict[int, threading.Lock] = {}
        self.rejoins = rejoins
        self.node_pid = 0
        self.down: str | None = locator.absence if rejoins and locator and not locator.find() else None
        self.ended = self.down
        self._begin()

    @abstractmethod
    def _open(self) -> ClientTransport:
        """Make all that belongs to one process."""

    @abstractmethod
    def _fail_waits(self, why: str, *, for_good: bool) -> None: ...

    def _begin(self) -> None:
        self._lock = threading.RLock()
        self._changed = AsyncCondition(self._lock)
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
            if not (locator := self._locator):
                raise NodeDown(
                    self.down
                    or "This handle was made before a fork. In the new process, call connect(state_dir)."
                )
            self._inherited = self._link  # never collected, since its sockets are the parent's
            self._locate, self.rejoins, locator.missing_since = locator.locate, True, None
            self.down = self.ended = None if locator.find() else locator.absence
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
                if not (self.rejoins and self._locator and self._locator.patient):
                    raise NodeDown(self.down)
                self._seek_again(self._locator)

    @property
    def alive(self) -> bool:
        if self._generation != sockets.generation and not self._locator:
            return False
        self.check_process()
        with self._lock:
            return not self.ended or self._find_next()

    @property
    def is_offline(self) -> bool:
        """No node runs, and this handle will have the next."""
        self.check_process()
        with self._lock:
            return bool(self.rejoins and self._locator and not self._connected and not self._locator.find())

    def _find_next(self) -> bool:
        if not (self.rejoins and self._locator and self._locator.find()):
            return False
        self.ended = None
        self._seek_again(self._locator)
        return True

    def _seek_again(self, locator: NodeLocator) -> None:
        self.down = locator.missing_since = None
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
            self._locator, self.down = None, why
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
            if not (self.rejoins and (locator := self._locator)):
                return False
            self._connected, self.ended = False, str(error)
            self._changed.notify_all()
            if isinstance(error, NodeClosed):
                locator.spent, locator.missing_since = self._link.endpoint, None
                if locator.patient:
                    return True
        self._fail_waits(str(error), for_good=False)
        return True

    def on_down(self, why: str) -> None:
        with self._lock:
            if self._locator:
                self._locator.leave()
            self.rejoins, self._locator = False, None
            self.down = self.ended = why = self.down or why
        self._fail_waits(why, for_good=True)
