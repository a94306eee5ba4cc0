"""One child's rate limits: what it has begun within the period, and whose turn is next. No clock, no I/O.

What waits is queued by priority and rate key. The keys of a priority take turns, so a long queue holds up
only itself. An item that is taken has a reservation, which is then either spent or released.
"""

from __future__ import annotations

import heapq
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Generic, TypeVar

from ....protocols.specs import Child

T = TypeVar("T")


@dataclass(slots=True)
class Spending:
    key: str
    count: int
    until: float


class Throttle(Generic[T]):
    def __init__(self) -> None:
        self.spent: deque[Spending] = deque()
        self._used: Counter[str] = Counter()
        self._total = 0
        self._queues: dict[tuple[int, str], list[tuple[int, int, T]]] = {}
        self._turns: list[OrderedDict[str, None]] = [OrderedDict() for _ in range(4)]
        """The keys that have a queue, but for those that were found at their limit."""
        self._added = 0

    @property
    def has_waiting(self) -> bool:
        return bool(self._queues)

    def add(self, item: T, priority: int, key: str, ticket: int) -> None:
        """Within a queue, the lowest ticket goes first."""
        self._added += 1
        heapq.heappush(self._queues.setdefault((priority, key), []), (ticket, self._added, item))
        self._turns[priority].setdefault(key)

    def take(
        self, spec: Child, still_waits: Callable[[T, str], bool], held_up: Container[int] = ()
    ) -> tuple[T, str] | None:
        if spec.rate_limit is not None and self._total >= spec.rate_limit:
            return None
        for priority in (3, 2, 1, 0):
            turns = self._turns[priority]
            while turns and priority not in held_up:
                key, _ = turns.popitem(last=False)
                if spec.key_rate_limit is not None and self._used[key] >= spec.key_rate_limit:
                    continue
                item = heapq.heappop(queue := self._queues[priority, key])[2]
                if queue:
                    turns[key] = None
                else:
                    del self._queues[priority, key]
                if still_waits(item, key):
                    self.reserve(key, 1)
                    return item, key
        return None

    def move_turn(self, priority: int, key: str, *, to_end: bool) -> None:
        if key in self._turns[priority]:
            self._turns[priority].move_to_end(key, to_end)

    def reserve(self, key: str, count: int) -> None:
        self._used[key] += count
        self._total += count

    def release(self, key: str, count: int = 1) -> None:
        self.reserve(key, -count)
        if not self._used[key]:
            del self._used[key]
        for priority, turns in enumerate(self._turns):
            if (priority, key) in self._queues:
                turns.setdefault(key)

    def reopen(self) -> None:
        """The limits have changed."""
        for priority, key in self._queues:
            self._turns[priority].setdefault(key)

    def expire(self, now: float) -> None:
        while self.spent and self.spent[0].until <= now:
            spending = self.spent.popleft()
            self.release(spending.key, spending.count)
            spending.count = 0
