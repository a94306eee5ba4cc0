"""The receiving end of streams, inside a handle: what has arrived, and when the next item may come."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from ...protocols import frames
from ...protocols.envelope import Outcome
from ...protocols.records import Retried
from .waiting import AsyncCondition

WINDOW_ITEMS = 16
WINDOW_BYTES = 2**20

Arrival = bytes | Retried | Outcome | Exception


class StreamBuffer:
    """Filled by the handle's thread, and emptied by the caller's."""

    def __init__(self, changed: AsyncCondition) -> None:
        self.tell: Callable[[frames.Frame], None] = lambda _: None
        self.dropped = False
        """Its `Stream` was collected without being closed."""
        self.attempt = 0
        """Of the last run that it has heard of, or 0 if there was none."""
        self.has_given = False
        """It has had an item since the last `Retried`."""
        self.was_cut_off = False
        """The connection broke after the last item, so a whole run may have gone by unheard."""
        self.has_ended = False
        self._changed = changed
        self._arrived: deque[Arrival] = deque()
        self._bytes = 0
        self._last = "", 0
        self._owed: frames.ItemAck | None = None

    def hear(self, item: frames.Item) -> frames.ItemAck | None:
        """Returns its acknowledgement, if there is room for more."""
        with self._changed:
            if self.has_ended:
                return None
            if item.number == frames.CUT_OFF:
                self.was_cut_off = True
                return None
            if item.run != self._last[0] and self.has_given:
                self._arrived.append(Retried(item.attempt))
                self.has_given = False
            if item.data is not None:
                if (item.run, item.number) != self._last:  # it is sent again when a handle connects
                    self._arrived += item.data
                    self._bytes += sum(map(len, item.data))
                    self.has_given = True
                self._owed = frames.ItemAck(item.id, item.run, item.number)
                self._changed.notify_all()
            elif self._arrived:
                self._changed.notify_all()
            self._last, self.attempt, self.was_cut_off = (item.run, item.number), item.attempt, False
            return self._take_owed()

    def cut_off(self) -> None:
        self.was_cut_off = self.was_cut_off or not self.has_ended

    def end(self, outcome: Outcome | Exception) -> None:
        with self._changed:
            if not self.has_ended:
                self.has_ended = True
                self._arrived.append(outcome)
                self._changed.notify_all()

    def take(self) -> Arrival:
        while (arrival := self._pop()) is None:
            self._changed.until(lambda: self._arrived)
        return arrival

    async def atake(self) -> Arrival:
        while (arrival := self._pop()) is None:
            await self._changed.auntil(lambda: self._arrived)
        return arrival

    def _pop(self) -> Arrival | None:
        with self._changed:
            arrival = self._arrived[0] if self._arrived else None
            if isinstance(arrival, bytes | Retried):  # the end stays, for readers in other threads
                self._arrived.popleft()
                self._bytes -= len(arrival) if isinstance(arrival, bytes) else 0
            owed = self._take_owed()
        if owed:
            self.tell(frames.ItemAcks([owed]))
        return arrival

    def _take_owed(self) -> frames.ItemAck | None:
        if len(self._arrived) >= WINDOW_ITEMS or self._bytes >= WINDOW_BYTES:
            return None
        owed, self._owed = self._owed, None
        return owed
