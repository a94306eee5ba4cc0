"""Between the tree and the processes.

A seat is what the tree takes for one process. Mostly it is one. But a reload changes the process in a
seat, and a keyed child's seat stands for all its keys, and the tree hears of neither.
"""

from __future__ import annotations

from collections.abc import Callable

from ..tree import Exit, Tree
from .blame import Verdict
from .crew import Crew
from .family import Family, KeyBox
from .keys import Keys
from .mailbox import Mailbox
from .office import Office
from .process import Process


class Seats:
    def __init__(self, office: Office, crew: Crew, keys: Keys, tree: Tree) -> None:
        self._office = office
        self._turn = office.turn
        self._crew = crew
        self._keys = keys
        self._tree = tree
        self._holders: dict[str, Process | Family] = {}
        self._stopping: set[str] = set()
        self.understudies: dict[Mailbox, Process] = {}
        """Processes of new code that are up, and wait for a seat."""
        self.on_unseated_exit: Callable[[Process, Verdict], None]
        self.on_failed_start: Callable[[Process, str], None]

    # What the tree asks for

    def start(self, seat: str, name: str) -> None:
        """For a keyed child this is a probe, which checks the class and ends."""
        self._seat(seat, self._crew.launch(self._office.boxes[name], seat))

    def stop(self, seat: str) -> None:
        self._stopping.add(seat)
        holder = self._holders[seat]
        if isinstance(holder, Process):
            self._stop(holder)
            for seatless in _seatless(holder.box):
                self._stop(seatless)
            return
        holder.open = False
        for process in holder.live:
            self._stop(process)
        self._close_if_empty(holder)

    def _stop(self, process: Process) -> None:
        process.retiring = False  # none succeeds it now, so its end is news
        if process.stop_by is None:
            self._crew.stop(process)

    # What a reload asks for

    def reseat(self, seats: dict[Mailbox, list[str]]) -> None:
        """The tree is new, and takes these seats to be filled. Old processes keep them until they end."""
        for holder in self._holders.values():
            if isinstance(holder, Family):
                holder.open = False
            else:
                holder.seat = None
        self._holders = {}
        for process in list(self._crew.processes.values()):
            if process.generation != self._crew.generation:
                self._crew.retire(process)
        for box, places in seats.items():
            if isinstance(box, Family):
                self._open(places[0], box)
                continue
            sitting = list(box.processes)
            for place, seat in enumerate(places):
                if place < len(sitting):
                    self._seat(seat, sitting[place])
                else:
                    self._fill(seat, box)

    def _fill(self, seat: str, box: Mailbox, after: Process | None = None) -> None:
        understudy = self.understudies.get(box)
        if understudy and understudy.generation != self._crew.generation:
            understudy = None  # it is on trial for the next reload
        elif understudy:
            del self.understudies[box]
        # It read the state when it started, and could not see what the old process's `on_stop` left.
        if understudy and (
            understudy.began_with != box.state or (after and after.has_on_stop) or understudy.is_ending
        ):
            self._crew.kill(understudy, "dismissed")
            understudy = None
        if understudy:
            self._crew.promote(understudy)
        self._seat(seat, understudy or self._crew.launch(box))

    def _seat(self, seat: str, process: Process) -> None:
        process.seat, self._holders[seat] = seat, process

    def _open(self, seat: str, family: Family) -> None:
        self._holders[seat], family.open, family.generation = family, True, None
        self._office.changed[family] = None

    # What processes do

    def ready(self, process: Process) -> None:
        if process.seat and not isinstance(process.box, Family):
            self._tree.ready(process.seat, self._turn.now)

    def exited(self, process: Process, verdict: Verdict) -> None:
        box, seat, failure = process.box, process.seat, verdict.failure
        if isinstance(box, KeyBox) and not process.aside:
            self._keys.exited(process, box, verdict)
            self._close_if_empty(box.family)
        if seat is None:
            if self.understudies.get(box) is process:
                del self.understudies[box]
            self.on_unseated_exit(process, verdict)
        elif seat in self._stopping and (seatless := _seatless(box)):
            self._seat(seat, seatless[0])  # the pool is not down until those that it has outgrown are
        elif seat in self._stopping or not _ended_as_planned(process, verdict):
            error = "" if verdict.how is Exit.NORMAL else failure.summary if process.ready else failure.report
            if not process.ready and seat not in self._stopping and verdict.how is Exit.CRASHED:
                self.on_failed_start(process, error)
            self._vacate(seat, verdict.how, error)
        elif isinstance(box, Family):
            self._open(seat, box)
            self._tree.ready(seat, self._turn.now)
        else:
            self._succeed(seat, process)

    def _succeed(self, seat: str, old: Process) -> None:
        """Fill the seat. If the pool has shrunk, an old replica that has none may have to end first."""
        box = old.box
        if seatless := _seatless(box):
            self._seat(seat, seatless[0])
        else:
            self._fill(seat, box, old)

    def _close_if_empty(self, family: Family) -> None:
        if not (family.open or family.awake):
            for seat in [seat for seat in self._stopping if self._holders[seat] is family]:
                if not self._tree.ending:
                    self._crew.on_down(family.name, "stopped", None)
                self._vacate(seat, Exit.NORMAL, "")

    def _vacate(self, seat: str, how: Exit, error: str) -> None:
        del self._holders[seat]
        self._stopping.discard(seat)
        self._tree.exited(seat, how, error, self._turn.now)


def _seatless(box: Mailbox) -> list[Process]:
    return [process for process in box.processes if process.seat is None]


def _ended_as_planned(process: Process, verdict: Verdict) -> bool:
    """A crash in its last handler, or its own `ctx.stop`, is the tree's business even during a reload."""
    if isinstance(process.box, Family):
        return process.ready
    return process.retiring and verdict.how is not Exit.MESSAGE and not process.quit
