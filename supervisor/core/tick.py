"""What every part of the core shares: the time, what is due later, and what is to be said."""

from __future__ import annotations

from collections.abc import Callable

from ...protocols.control_frames import Log, ToForkServer, ToHost, wire_text
from ...protocols.envelope import Outcome
from ...protocols.frames import Frame, Item
from ...protocols.timers import TimerQueue

Action = Callable[[], None]


class Tick:
    def __init__(self, now: float, wall: float) -> None:
        self.now = now
        """Steady time. It stands still while this process does not run, so a pause kills nobody."""
        self.wall = wall
        self.steady_timers = TimerQueue[Action]()
        self.wall_timers = TimerQueue[Action]()
        """By the wall clock, for the times that senders choose."""
        self.held_frames: list[tuple[str, Frame]] = []
        """Frames that say or assume that something is stored. They go once that is committed and synced."""
        self.outcomes: dict[str, list[Outcome]] = {}
        """Held likewise, and gathered into one frame for each socket."""
        self.items: dict[str, list[Item]] = {}
        """Likewise. They go before the outcomes, which end their streams."""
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
