"""Which keys are awake: each wakes for its mail, and sleeps when idle or when another needs its place.

A place is a process, or with `concurrency`, a share of one. Keys are not in the tree. One that crashes is
simply asleep, and no strategy or restart limit applies.
"""

from __future__ import annotations

import itertools
from functools import partial

from ....protocols.envelope import Failure
from ...tree import Exit
from ..mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from ..mail.messages import MessageTable
from ..mail.retries import Retries
from .exits import ExitCause
from .process import Consumer, Phase, Process
from .process_table import ProcessTable
from .shared import SharedProcesses

TURN_S = 1.0
"""While keys wait for a place, a busy one keeps its own for this long, and to the end of a message."""


class KeyScheduler:
    def __init__(
        self, messages: MessageTable, process_table: ProcessTable, shared: SharedProcesses, retries: Retries
    ) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._processes = messages.processes
        self._tick = messages.tick
        self._process_table = process_table
        self._shared = shared
        self._retries = retries

    def review(self, box: KeyMailbox) -> None:
        """Call it after each delivery."""
        keyed_box, has_work = box.keyed_box, self._has_work(box)
        if box not in keyed_box.keys:
            return
        if consumer := self._processes.consumer_of(box):
            keyed_box.idle.pop(box, None)
            if not (consumer.in_flight or has_work):
                keyed_box.idle[box] = None
            at = self._tick.now + keyed_box.spec.idle_s
            self._tick.steady_timers.set(("idle", box.name), at, partial(self._doze, box))
            if consumer.suspicion and not box.suspicion:  # it is cleared, and makes way for other suspects
                consumer.suspicion = None
                if consumer.process.company(self._tick.now):
                    self.drain(consumer)
        elif has_work:
            (keyed_box.suspect_keys if box.suspicion else keyed_box.queue)[box] = None
        else:
            keyed_box.queue.pop(box, None)
            keyed_box.suspect_keys.pop(box, None)
            if not box.size and (box.durable or box.state is None):
                del keyed_box.keys[box]
                self._mailboxes.remove(box)
        if keyed_box.recount(box) or keyed_box.waiting:
            self._mailboxes.mark_changed(keyed_box)

    def fill(self, keyed_box: KeyedMailbox) -> None:
        """Wake the keys that wait, or make room for them."""
        if not keyed_box.open:
            return
        self._wake_all(keyed_box, keyed_box.suspect_keys)
        self._wake_all(keyed_box, keyed_box.queue)
        if keyed_box.waiting:
            self._make_room(keyed_box)
            again = partial(self._mailboxes.mark_changed, keyed_box)
            self._tick.steady_timers.set(("turn", keyed_box.name), self._tick.now + TURN_S / 4, again)

    def _wake_all(self, keyed_box: KeyedMailbox, queue: dict[KeyMailbox, None]) -> None:
        while queue:
            if self._has_work(box := next(iter(queue))) and not self._wake(keyed_box, box):
                return
            del queue[box]

    def _wake(self, keyed_box: KeyedMailbox, box: KeyMailbox) -> bool:
        """Processes are filled one after another, so that there are as few as will do."""
        spec, now, live = keyed_box.spec, self._tick.now, self._processes.under(keyed_box)
        if spec.concurrency == 1:
            if len(live) >= spec.max_live:
                return False
            self._process_table.launch(box, generation=keyed_box.generation)
            return True
        fitting = (
            p for p in live if p.admits(box.suspicion, now) and not self._is_reserved(keyed_box, p, box)
        )
        if (process := next(fitting, None)) is None:
            if len(live) >= spec.max_live:
                return False
            process = self._process_table.launch(keyed_box, generation=keyed_box.generation, holds_keys=True)
        self._shared.add(process, box).suspect(box.suspicion, now)
        self._tick.steady_timers.drop(("empty", process.id))
        return True

    def _is_reserved(self, keyed_box: KeyedMailbox, process: Process, box: KeyMailbox) -> bool:
        if not keyed_box.suspect_keys or box in keyed_box.suspect_keys:
            return False
        return process is self._processes.reserved_under(keyed_box, self._tick.now)

    def _make_room(self, keyed_box: KeyedMailbox) -> None:
        now = self._tick.now
        reserved = self._processes.reserved_under(keyed_box, now) if keyed_box.suspect_keys else None
        if reserved and not reserved.company(now):
            for consumer in list(reserved.consumers.values()):
                self.drain(consumer)
        live = self._processes.under(keyed_box)
        wanted = len(keyed_box.queue) + max(0, len(live) - keyed_box.spec.max_live)
        leaving = [c for box in keyed_box.leaving if (c := self._processes.consumer_of(box))]
        idle = (c for box in keyed_box.idle if (c := self._processes.consumer_of(box)) and c.serving)
        chosen = list(itertools.islice(idle, max(0, wanted - sum(not c.in_flight for c in leaving))))
        # One that is draining in a long handler frees no place soon, so another must go as well.
        short = wanted - len(chosen) - sum(not c.in_flight or now - c.busy_since < TURN_S for c in leaving)
        if short > 0 and (keyed_box.spec.concurrency == 1 or now >= keyed_box.next_turn_at):
            keyed_box.next_turn_at = now + TURN_S / 5  # there may be thousands to look through
            busy = (c for p in live for c in p.consumers.values() if c.box not in keyed_box.idle)
            overdue = [c for c in busy if c.serving and now - c.serving_since >= TURN_S]
            chosen += sorted(overdue, key=lambda consumer: consumer.serving_since)[:short]
        for consumer in chosen:
            self.drain(consumer)

    def drain(self, consumer: Consumer) -> None:
        """Put a key to sleep between messages."""
        assert isinstance(consumer.box, KeyMailbox)
        consumer.box.keyed_box.leaving[consumer.box] = None
        if consumer.phase is Phase.REQUESTED:  # its process is not up, and knows nothing of it
            cause = ExitCause(Exit.NORMAL, Failure("normal", "it was put to sleep"), 0, was_told=True)
            self._process_table.settle(consumer, cause)
            self.on_asleep(consumer, cause)
        elif consumer.process.is_shared:
            self._shared.close(consumer)
        else:
            self._process_table.drain(consumer.process)

    def _doze(self, box: KeyMailbox) -> None:
        consumer = self._processes.consumer_of(box)
        if consumer and consumer.serving and not (consumer.in_flight or self._has_work(box)):
            self.drain(consumer)

    def _retire_if_empty(self, process: Process) -> None:
        if self._processes.get(process.id) and not process.consumers:
            self._process_table.drain(process)

    def on_asleep(self, consumer: Consumer, cause: ExitCause) -> None:
        box, process = consumer.box, consumer.process
        assert isinstance(box, KeyMailbox)
        keyed_box = box.keyed_box
        keyed_box.idle.pop(box, None)
        keyed_box.leaving.pop(box, None)
        self._tick.steady_timers.drop(("idle", box.name))
        self._mailboxes.mark_changed(keyed_box)
        if process.is_shared and not process.consumers:
            retire = partial(self._retire_if_empty, process)
            self._tick.steady_timers.set(("empty", process.id), self._tick.now + TURN_S, retire)
        while box.once_asleep:
            box.once_asleep.pop(0)()
        if cause.has_crashed:
            keyed_box.crashes += 1
            keyed_box.last_error = cause.failure.summary
        if consumer.first > 1 or cause.begun:
            box.failed_starts = 0
        elif (cause.has_crashed or (cause.how is Exit.NORMAL and cause.has_quit)) and not cause.was_told:
            # It ended before its first message, and would for ever. One key must not fell the tree, so
            # its mail pays. The first time may be a kill from outside.
            box.failed_starts += 1
            if box.failed_starts > 1:
                why = (
                    cause.failure.summary if cause.has_crashed else "it called ctx.stop() before any message"
                )
                failure = Failure("start_failed", f"it failed to start: {why}", "", cause.failure.traceback)
                self._retries.charge_next(box, failure)

    def _has_work(self, box: KeyMailbox) -> bool:
        is_open = box.in_lanes and not (box.paused or box.is_held_up or self._mailboxes.is_held_back(box))
        return self._messages.rates.permits(box, box.next_lane() if is_open else None)
