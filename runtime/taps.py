"""The receiving end of streams, inside a handle: what has arrived, and when the next item may come."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable

from ..protocols import frames
from ..protocols.envelope import Outcome
from ..protocols.records import Retried

WINDOW_ITEMS = 16
WINDOW_BYTES = 2**20

Arrival = bytes | Retried | Outcome | Exception


class Tap:
    """Filled by the handle's thread, and emptied by the caller's."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.wake: Callable[[], object] | None = None
        """For a caller that waits on an event loop."""
        self.tell: Callable[[frames.Frame], None] = lambda _: None
        self.dropped = False
        """Its `Stream` was collected without being closed."""
        self._arrived: deque[Arrival] = deque()
        self._bytes = 0
        self._last = "", 0
        self._has_given = False
        self._owed: frames.Took | None = None

    def hear(self, item: frames.Item) -> None:
        with self.changed:
            if item.run != self._last[0] and self._has_given:
                self._arrived.append(Retried(item.attempt))
                self._has_given = False
            if item.data is not None:
                if (item.run, item.number) != self._last:  # it is sent again when a handle connects
                    self._arrived.append(item.data)
                    self._bytes += len(item.data)
                    self._has_given = True
                self._owed = frames.Took(item.id, item.run, item.number)
            self._last = item.run, item.number
            self._notify()
        self._acknowledge()

    def end(self, outcome: Outcome | Exception) -> None:
        with self.changed:
            self._arrived.append(outcome)
            self._notify()

    def take(self, wait_s: float | None) -> Arrival | None:
        with self.changed:
            if not self.changed.wait_for(lambda: self._arrived, wait_s):
                return None
            arrival = self._arrived.popleft()
            self._bytes -= len(arrival) if isinstance(arrival, bytes) else 0
        self._acknowledge()
        return arrival

    def _notify(self) -> None:
        self.changed.notify_all()
        if self.wake:
            self.wake()

    def _acknowledge(self) -> None:
        with self.changed:
            has_room = len(self._arrived) < WINDOW_ITEMS and self._bytes < WINDOW_BYTES
            owed, self._owed = (self._owed, None) if has_room else (None, self._owed)
        if owed:
            self.tell(owed)
