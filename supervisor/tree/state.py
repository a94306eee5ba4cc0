"""What all the nodes of one tree share: the outbox, the names, the timers and the turn to run."""

from __future__ import annotations

import heapq
import itertools
import math
from collections import deque
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Literal, NamedTuple

from ...protocols.specs import Spec, Supervisor
from ...protocols.timers import TimerQueue
from .commands import Command, Ended, SaveStanding

if TYPE_CHECKING:
    from .child import ChildNode
    from .supervisor import SupervisorNode
    from .worker import WorkerNode


class Declaration(NamedTuple):
    """Keeps a name free for its supervisor's next fresh start, for as long as `owner` is listed."""

    parent: str
    owner: str


def placements(spec: Spec) -> Iterator[tuple[str, str]]:
    """The name of each descendant, with that of its supervisor."""
    if isinstance(spec, Supervisor):
        for child in spec.children:
            yield child.name, spec.name
            yield from placements(child)


class TreeState:
    def __init__(self, standings: Mapping[str, str]) -> None:
        self.now = 0.0
        self.least_backoff_s = 0.0
        self.recovering = False  # it is booting in place of a supervisor process that died
        self.commands: list[Command] = []
        self.serial = itertools.count(1)
        self.ending: Ended | None = None  # the verdict, held until the last process has exited

        self.nodes: dict[str, ChildNode] = {}
        self.declared: dict[str, Declaration] = {}
        self.standings = dict(standings)

        self.processes: dict[str, WorkerNode] = {}
        self.unready: set[str] = set()
        self.working: set[SupervisorNode] = set()
        self.woken: deque[SupervisorNode] = deque()

        self.timers: TimerQueue[tuple[ChildNode, int]] = TimerQueue()
        self._lost: list[tuple[tuple[int, ...], int, WorkerNode]] = []
        self._recovering: WorkerNode | None = None

    def emit(self, command: Command) -> None:
        self.commands.append(command)

    def run(self, now: float) -> None:
        """Advance every job that can move."""
        self.now = now
        while self.woken:
            self.woken.popleft().advance()

    @property
    def still(self) -> bool:
        return not (self.working or self.unready or self._lost)

    @property
    def busy(self) -> bool:
        return not self.still or self.deadline is not None

    def set_standing(self, name: str, standing: Literal["stopped", "removed"] | None) -> None:
        if self.standings.get(name) == standing:
            return
        if standing is None:
            del self.standings[name]
        else:
            self.standings[name] = standing
        self.emit(SaveStanding(name, standing))

    def declare(self, spec: Spec) -> None:
        for name, parent in placements(spec):
            self.declared.setdefault(name, Declaration(parent, spec.name))

    def undeclare(self, spec: Spec) -> None:
        for name, parent in placements(spec):
            if self.declared.get(name) == Declaration(parent, spec.name):
                del self.declared[name]

    def taken_name(self, spec: Spec, parent: str) -> str | None:
        """The first name in `spec` that is listed, or declared under another supervisor."""
        for name, under in ((spec.name, parent), *placements(spec)):
            if name in self.nodes or (name in self.declared and self.declared[name].parent != under):
                return name
        return None

    @property
    def deadline(self) -> float | None:
        return None if (at := self.timers.next_at) == math.inf else at

    def lose(self, worker: WorkerNode) -> None:
        heapq.heappush(self._lost, (worker.path, next(self.serial), worker))

    def recover(self) -> None:
        """Bring lost workers back one at a time, in tree order, since later ones may need earlier ones.

        This is no supervisor's job: the order spans supervisors, whose jobs may be waiting for it.
        """
        while not (self._recovering and self._recovering.starting):
            if not self._lost:
                self._recovering = None
                return
            worker = heapq.heappop(self._lost)[2]
            self._recovering = worker if worker.recover() else None
