"""Things that fall due at given times. The caller says what time it is."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class TimerQueue(Generic[T]):
    """Setting a key again replaces its value. Those of one time come in the order in which they were set."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []
        self._live: dict[Hashable, tuple[int, T]] = {}
        self._tickets = itertools.count()

    def set(self, key: Hashable, at: float, value: T) -> None:
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(entry for entry in self._heap if self._is_live(entry))
        ticket = next(self._tickets)
        self._live[key] = ticket, value
        heapq.heappush(self._heap, (at, ticket, key))

    def __len__(self) -> int:
        return len(self._live)

    def drop(self, key: Hashable) -> None:
        self._live.pop(key, None)

    @property
    def next_at(self) -> float:
        while self._heap and not self._is_live(self._heap[0]):
            heapq.heappop(self._heap)
        return self._heap[0][0] if self._heap else math.inf

    def pop_due(self, now: float) -> Iterator[T]:
        while self._heap and self._heap[0][0] <= now:
            if self._is_live(entry := heapq.heappop(self._heap)):
                yield self._live.pop(entry[2])[1]

    def _is_live(self, entry: tuple[float, int, Hashable]) -> bool:
        return entry[2] in self._live and self._live[entry[2]][0] == entry[1]
