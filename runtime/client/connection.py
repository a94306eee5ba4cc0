"""Whether a handle has a node, through stops, restarts and forks.

- `ended`: its node has said goodbye, or has been missing for too long, and no other has been found.
- `down`: calls raise `NodeDown`. It comes with `ended`, or for a patient handle `wait_s` later.

For a handle that `rejoins`, both are cleared when a node runs in its directory again. Each use looks for
one first, so nobody waits for the transport's thread to notice.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from pathlib import Path
from time import monotonic

from ...protocols import frames
from ...protocols.errors import BulkheadsError, NodeDown
from ..system import statedir
from ..system.files import Lock
from .transport import NodeClosed, Transport
from .waiting import Clock

Locate = Callable[[], bytes | None]
"""The endpoint as it is now, or None while there is none. It raises `NodeDown` to give up."""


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


class Connection:
    """`lock` guards all the parts of one client, and `changed` tells of a change in any of them."""

    def __init__(
        self,
        transport: Transport,
        clock: Clock,
        lock: threading.RLock,
        locate: Locate,
        locator: NodeLocator | None,
        rejoins: bool,
    ) -> None:
        self.transport, self.clock, self.lock = transport, clock, lock
        self.changed = clock.condition("the node", lock)
        self.locator, self.rejoins = locator, rejoins
        self.connected = False
        self.node_pid = 0
        self.down: str | None = locator.absence if rejoins and locator and not locator.find() else None
        self.ended = self.down
        self._locate = locate

    def send(self, frame: frames.Frame) -> None:
        """Only if it is connected."""
        with self.lock:
            if self.connected:
                self.transport.send(frame)

    def check_may_wait(self) -> None:
        if self.transport.in_callback and (self.rejoins or not self.down):
            raise BulkheadsError("A future's callback cannot wait for the node. Use send or submit there.")

    def check_up(self) -> None:
        """Raise `NodeDown`, unless there is a node or this client is to wait for one."""
        with self.lock:
            if self.down and not self._find_next():
                if not self.is_patient:
                    raise NodeDown(self.down)
                self._seek_again()

    @property
    def is_patient(self) -> bool:
        return bool(self.rejoins and self.locator and self.locator.patient)

    @property
    def alive(self) -> bool:
        with self.lock:
            return not self.ended or self._find_next()

    @property
    def is_offline(self) -> bool:
        """No node runs, and this client will have the next."""
        with self.lock:
            return bool(self.rejoins and self.locator and not self.connected and not self.locator.find())

    def _find_next(self) -> bool:
        if not (self.rejoins and self.locator and self.locator.find()):
            return False
        self.ended = None
        self._seek_again()
        return True

    def _seek_again(self) -> None:
        assert self.locator
        self.down = self.locator.missing_since = None
        self.transport.wake()

    def wait_until_connected(self, timeout_s: float) -> bool:
        self.changed.until(lambda: self.connected or self.down, timeout_s)
        if why := self.down:
            raise NodeDown(why)
        return self.connected

    def wait_until_ended(self, timeout_s: float | None) -> bool:
        return not self.alive or self.changed.until(lambda: self.ended, timeout_s)

    async def await_until_ended(self, timeout_s: float | None) -> bool:
        return not self.alive or await self.changed.auntil(lambda: self.ended, timeout_s)

    # On the transport's thread

    def locate(self) -> bytes | None:
        with self.lock:
            if self.down and not self._find_next():
                return None
        return self._locate()

    def on_welcome(self, welcome: frames.Welcome) -> bool:
        """For the holder of the lock. False if the client was closed a moment ago."""
        if welcome.protocol != frames.PROTOCOL:
            raise NodeClosed("The node runs another version of bulkheads. Restart it with this one.")
        if not self.down:
            self.connected, self.node_pid, self.ended = True, welcome.pid, None
            self.changed.notify_all()
        return not self.down

    def on_absent(self, error: NodeDown) -> bool:
        """For the holder of the lock. True if it is to look for the next node."""
        if not (self.rejoins and self.locator):
            return False
        self.connected, self.ended = False, str(error)
        self.changed.notify_all()
        if isinstance(error, NodeClosed):
            self.locator.spent, self.locator.missing_since = self.transport.endpoint, None
        return True

    def end(self, why: str) -> str:
        """For good. Returns the first reason that was given."""
        with self.lock:
            if self.locator:
                self.locator.leave()
            self.rejoins, self.locator = False, None
            self.down = self.ended = why = self.down or why
            return why
