"""Which keys have a process: each wakes for its mail, and sleeps when idle or when another needs its place.

Keys are not in the tree. One that crashes is simply asleep, and no strategy or restart limit applies.
"""

from __future__ import annotations

import itertools
from functools import partial

from ...protocols.envelope import Failure
from ..tree import Exit
from .attempts import Attempts
from .blame import Verdict
from .crew import Crew
from .family import Family, KeyBox
from .mailbox import Mailbox
from .office import Office
from .process import Process

TURN_S = 1.0
"""While keys wait for a process, a busy one keeps its own for this long, and to the end of a message."""


class Keys:
    def __init__(self, office: Office, crew: Crew, attempts: Attempts) -> None:
        self._office = office
        self._turn = office.turn
        self._crew = crew
        self._attempts = attempts

    def review(self, box: KeyBox) -> None:
        """Call it after each delivery."""
        family, agenda = box.family, self._turn.agenda
        if box not in family.keys:
            return
        if box.processes:
            family.awake[box] = family.awake.pop(box, None)
            agenda.set(("idle", box.name), self._turn.now + family.spec.idle_s, partial(self._doze, box))
        elif self._has_work(box):
            family.queue[box] = None
        else:
            family.queue.pop(box, None)
            if not box.size and (box.durable or box.state is None):
                del family.keys[box], self._office.boxes[box.name]
        if family.recount(box) or family.queue:
            self._office.changed.setdefault(family)

    def fill(self, family: Family) -> None:
        """Wake the keys that wait, or make room for them."""
        while family.open and family.queue and len(family.awake) < family.spec.max_live:
            box = next(iter(family.queue))
            del family.queue[box]
            if self._has_work(box):
                family.awake[box] = None
                self._crew.launch(box, generation=family.generation)
        if not (family.open and family.queue):
            return
        now, live = self._turn.now, family.live
        serving = [process for process in live if process.serving]
        idle = [process for process in serving if self._is_idle(process)]
        # One that is retired in a long handler frees no place soon, so another must go as well.
        leaving = [p for p in live if p.retiring and not (p.held and now - p.busy_since >= TURN_S)]
        wanted = len(family.queue) + len(live) - family.spec.max_live
        chosen = idle[: max(0, wanted - sum(not process.held for process in leaving))]
        overdue = (p for p in serving if not self._is_idle(p) and now - p.serving_since >= TURN_S)
        short = wanted - len(chosen) - len(leaving)
        for process in [*chosen, *itertools.islice(overdue, max(0, short))]:
            self._crew.retire(process)
        again = partial(self._office.changed.__setitem__, family, None)
        self._turn.agenda.set(("turn", family.name), now + TURN_S / 4, again)

    def _doze(self, box: KeyBox) -> None:
        for process in box.processes:
            if process.serving and self._is_idle(process):
                self._crew.retire(process)

    def exited(self, process: Process, box: KeyBox, verdict: Verdict) -> None:
        family = box.family
        del family.awake[box]
        self._turn.agenda.drop(("idle", box.name))
        self._office.changed[family] = None
        while box.once_asleep:
            box.once_asleep.pop(0)()
        crashed = verdict.how in (Exit.CRASHED, Exit.MESSAGE) and (process.ready or process.stop_by is None)
        if crashed:
            family.crashes += 1
            family.last_error = verdict.failure.summary
        if process.first > 1 or verdict.begun:
            box.failed_starts = 0
        elif (crashed or process.quit) and process.stop_by is None:
            # It ended before its first message, and would for ever. One key must not fell the tree, so
            # its mail pays. The first time may be a kill from outside.
            box.failed_starts += 1
            if box.failed_starts > 1:
                why = verdict.failure.summary if crashed else "it called ctx.stop() before any message"
                failure = Failure("start_failed", f"it failed to start: {why}", "", verdict.failure.traceback)
                self._attempts.charge_next(box, failure)

    def _has_work(self, box: Mailbox) -> bool:
        is_open = box.in_lanes and not (box.paused or box.is_held_up or box in self._office.held_back)
        return bool(is_open) and box.next_lane() is not None

    def _is_idle(self, process: Process) -> bool:
        return not (process.held or self._has_work(process.box))
