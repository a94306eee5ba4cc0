"""What every part of the core shares: the time, what is due later, and what is to be said."""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Callable, Hashable

from ...protocols.control_frames import Log, ToForkServer, ToHost, wire_text
from ...protocols.envelope import Outcome
from ...protocols.frames import Frame

Action = Callable[[], None]


class TimerQueue:
    """Actions by time. Setting a key again replaces its action."""

    def __init__(self) -> None:
        self._heap: list[tuple[float, int, Hashable]] = []
        self._live: dict[Hashable, tuple[int, Action]] = {}
        self._tickets = itertools.count()

    def set(self, key: Hashable, at: float, action: Action) -> None:
        if len(self._heap) > 2 * len(self._live) + 64:
            self._heap = sorted(entry for entry in self._heap if self._is_live(entry))
        ticket = next(self._tickets)
        self._live[key] = ticket, action
        heapq.heappush(self._heap, (at, ticket, key))

    def drop(self, key: Hashable) -> None:
        self._live.pop(key, None)

    @property
    def next_at(self) -> float:
        return self._heap[0][0] if self._heap else math.inf

    def run(self, now: float) -> None:
        while self._heap and self._heap[0][0] <= now:
            if self._is_live(entry := heapq.heappop(self._heap)):
                self._live.pop(entry[2])[1]()

    def _is_live(self, entry: tuple[float, int, Hashable]) -> bool:
        return entry[2] in self._live and self._live[entry[2]][0] == entry[1]


class Tick:
    def __init__(self, now: float, wall: float) -> None:
        self.now = now
        """Steady time. It stands still while this process does not run, so a pause kills nobody."""
        self.wall = wall
        self.steady_timers = TimerQueue()
        self.wall_timers = TimerQueue()
        """By the wall clock, for the times that senders choose."""
        self.held_frames: list[tuple[str, Frame]] = []
        """Frames that say or assume that something is stored. They go once that is committed and synced."""
        self.outcomes: dict[str, list[Outcome]] = {}
        """Held likewise, and gathered into one frame for each socket."""
        self.confirmations: list[tuple[str, Frame]] = []
        """They assume only what is committed already, and go once that is synced."""
        self.once_synced: list[Callable[[bool], None]] = []
        self.frames: list[tuple[str, Frame]] = []
        self.to_forkserver: list[ToForkServer] = []
        self.to_host: list[ToHost] = []

    def reply(self, identity: str, outcome: Outcome) -> None:
        if identity in self.outcomes:
            self.outcomes[identity].append(outcome)
        else:
            self.outcomes[identity] = [outcome]

    def log(
        self, level: int, text: str, actor: str = "", trace: str | None = None, message: str | None = None
    ) -> None:
        self.to_host.append(Log(level, wire_text(text), actor, trace, message))
