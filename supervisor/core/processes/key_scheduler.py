"""Which keys have a process: each wakes for its mail, and sleeps when idle or when another needs its place.

Keys are not in the tree. One that crashes is simply asleep, and no strategy or restart limit applies.
"""

from __future__ import annotations

import itertools
from functools import partial

from ....protocols.envelope import Failure
from ...tree import Exit
from ..mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable
from ..mail.retries import Retries
from .exits import ExitCause
from .process import Process
from .process_table import ProcessTable

TURN_S = 1.0
"""While keys wait for a process, a busy one keeps its own for this long, and to the end of a message."""


class KeyScheduler:
    def __init__(self, messages: MessageTable, process_table: ProcessTable, retries: Retries) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._process_table = process_table
        self._retries = retries

    def review(self, box: KeyMailbox) -> None:
        """Call it after each delivery."""
        keyed_box, steady_timers = box.keyed_box, self._tick.steady_timers
        if box not in keyed_box.keys:
            return
        if self._messages.processes.of(box):
            keyed_box.awake[box] = keyed_box.awake.pop(box, None)
            steady_timers.set(
                ("idle", box.name), self._tick.now + keyed_box.spec.idle_s, partial(self._doze, box)
            )
        elif self._has_work(box):
            keyed_box.queue[box] = None
        else:
            keyed_box.queue.pop(box, None)
            if not box.size and (box.durable or box.state is None):
                del keyed_box.keys[box]
                self._mailboxes.remove(box)
        if keyed_box.recount(box) or keyed_box.queue:
            self._mailboxes.mark_changed(keyed_box)

    def fill(self, keyed_box: KeyedMailbox) -> None:
        """Wake the keys that wait, or make room for them."""
        while keyed_box.open and keyed_box.queue and len(keyed_box.awake) < keyed_box.spec.max_live:
            box = next(iter(keyed_box.queue))
            del keyed_box.queue[box]
            if self._has_work(box):
                keyed_box.awake[box] = None
                self._process_table.launch(box, generation=keyed_box.generation)
        if not (keyed_box.open and keyed_box.queue):
            return
        now, live = self._tick.now, self._messages.processes.under(keyed_box)
        serving = [process for process in live if process.serving]
        idle = [process for process in serving if self._is_idle(process)]
        # One that is draining in a long handler frees no place soon, so another must go as well.
        leaving = [p for p in live if p.draining and not (p.in_flight and now - p.busy_since >= TURN_S)]
        wanted = len(keyed_box.queue) + len(live) - keyed_box.spec.max_live
        chosen = idle[: max(0, wanted - sum(not process.in_flight for process in leaving))]
        overdue = (p for p in serving if not self._is_idle(p) and now - p.serving_since >= TURN_S)
        short = wanted - len(chosen) - len(leaving)
        for process in [*chosen, *itertools.islice(overdue, max(0, short))]:
            self._process_table.drain(process)
        again = partial(self._mailboxes.mark_changed, keyed_box)
        self._tick.steady_timers.set(("turn", keyed_box.name), now + TURN_S / 4, again)

    def _doze(self, box: KeyMailbox) -> None:
        for process in self._messages.processes.of(box):
            if process.serving and self._is_idle(process):
                self._process_table.drain(process)

    def exited(self, process: Process, box: KeyMailbox, cause: ExitCause) -> None:
        keyed_box = box.keyed_box
        del keyed_box.awake[box]
        self._tick.steady_timers.drop(("idle", box.name))
        self._mailboxes.mark_changed(keyed_box)
        while box.once_asleep:
            box.once_asleep.pop(0)()
        crashed = cause.how in (Exit.CRASHED, Exit.MESSAGE) and (process.ready or process.stop_by is None)
        if crashed:
            keyed_box.crashes += 1
            keyed_box.last_error = cause.failure.summary
        if process.first > 1 or cause.begun:
            box.failed_starts = 0
        elif (crashed or process.quit) and process.stop_by is None:
            # It ended before its first message, and would for ever. One key must not fell the tree, so
            # its mail pays. The first time may be a kill from outside.
            box.failed_starts += 1
            if box.failed_starts > 1:
                why = cause.failure.summary if crashed else "it called ctx.stop() before any message"
                failure = Failure("start_failed", f"it failed to start: {why}", "", cause.failure.traceback)
                self._retries.charge_next(box, failure)

    def _has_work(self, box: Mailbox) -> bool:
        is_open = box.in_lanes and not (box.paused or box.is_held_up or self._mailboxes.is_held_back(box))
        return bool(is_open) and box.next_lane() is not None

    def _is_idle(self, process: Process) -> bool:
        return not (process.in_flight or self._has_work(process.box))
