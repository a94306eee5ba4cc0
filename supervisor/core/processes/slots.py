"""Maps the tree's slots to OS processes.

A slot is usually one process. But a reload swaps the process in a slot, and a keyed child's one slot stands
for all its keys. The tree hears of neither.
"""

from __future__ import annotations

from ...tree import Exit, Tree
from ..mail.keyed_mailbox import KeyedMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable
from .exits import ExitCause
from .process import Process
from .process_table import ProcessTable
from .watches import Watches


class Slots:
    def __init__(
        self,
        messages: MessageTable,
        process_table: ProcessTable,
        watches: Watches,
        tree: Tree,
    ) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._process_table = process_table
        self._watches = watches
        self._tree = tree
        self._holders: dict[str, Process | KeyedMailbox] = {}
        self._stopping: set[str] = set()
        self.standbys: dict[Mailbox, Process] = {}
        """Processes of new code that are up, and wait for a slot."""

    # What the tree asks for

    def start(self, slot: str, name: str) -> None:
        """For a keyed child this is a probe, which checks the class and ends."""
        self._assign(slot, self._process_table.launch(self._mailboxes[name], slot))

    def stop(self, slot: str) -> None:
        self._stopping.add(slot)
        holder = self._holders[slot]
        if isinstance(holder, Process):
            self._stop(holder)
            for unassigned in self._unassigned(holder.box):
                self._stop(unassigned)
            return
        holder.open = False
        for process in self._messages.processes.under(holder):
            self._stop(process)
        self._close_if_empty(holder)

    def _stop(self, process: Process) -> None:
        process.draining = False  # none succeeds it now, so its end is news
        if process.stop_by is None:
            self._process_table.stop(process)

    # What a reload asks for

    def reassign(self, slots: dict[Mailbox, list[str]]) -> None:
        """The tree is new, and takes these slots to be filled. Old processes keep them until they end."""
        for holder in self._holders.values():
            if isinstance(holder, KeyedMailbox):
                holder.open = False
            else:
                holder.slot = None
        self._holders = {}
        for process in list(self._messages.processes.all()):
            if process.generation != self._process_table.generation:
                self._process_table.drain(process)
        for box, places in slots.items():
            if isinstance(box, KeyedMailbox):
                self._open(places[0], box)
                continue
            sitting = list(self._messages.processes.in_slots(box))
            for place, slot in enumerate(places):
                if place < len(sitting):
                    self._assign(slot, sitting[place])
                else:
                    self._fill(slot, box)

    def _fill(self, slot: str, box: Mailbox, after: Process | None = None) -> None:
        standby = self.standbys.get(box)
        if standby and standby.generation != self._process_table.generation:
            standby = None  # it is on trial for the next reload
        elif standby:
            del self.standbys[box]
        # A standby loaded its state before the old process ended, so it may be stale.
        if standby and (
            standby.began_with != box.state or (after and after.has_on_stop) or standby.is_ending
        ):
            self._process_table.kill(standby, "dismissed")
            standby = None
        if standby:
            self._process_table.activate(standby)
        self._assign(slot, standby or self._process_table.launch(box))

    def _assign(self, slot: str, process: Process) -> None:
        process.slot, self._holders[slot] = slot, process

    def _open(self, slot: str, keyed_box: KeyedMailbox) -> None:
        self._holders[slot], keyed_box.open, keyed_box.generation = keyed_box, True, None
        self._mailboxes.mark_changed(keyed_box)

    # What processes do

    def ready(self, process: Process) -> None:
        if process.slot and not isinstance(process.box, KeyedMailbox):
            self._tree.ready(process.slot, self._tick.now)

    def exited(self, process: Process, cause: ExitCause) -> bool:
        """True if it failed to start in its slot, and its supervisor now decides."""
        box, slot, failure = process.box, process.slot, cause.failure
        if isinstance(box.child, KeyedMailbox) and not (process.is_standby or process.is_probe):
            self._close_if_empty(box.child)
        if slot is None:
            if self.standbys.get(box) is process:
                del self.standbys[box]
        elif slot in self._stopping and (unassigned := self._unassigned(box)):
            self._assign(slot, unassigned[0])  # the pool is not down until those that it has outgrown are
        elif slot in self._stopping or not _ended_as_planned(process, cause):
            error = "" if cause.how is Exit.NORMAL else failure.summary if process.ready else failure.report
            failed = not process.ready and slot not in self._stopping and cause.how is Exit.CRASHED
            self._vacate(slot, cause.how, error)
            return failed
        elif isinstance(box, KeyedMailbox):
            self._open(slot, box)
            self._tree.ready(slot, self._tick.now)
        else:
            self._succeed(slot, process)
        return False

    def _succeed(self, slot: str, old: Process) -> None:
        """Fill the slot. If the pool has shrunk, an old replica that has none may have to end first."""
        box = old.box
        if unassigned := self._unassigned(box):
            self._assign(slot, unassigned[0])
        else:
            self._fill(slot, box, old)

    def _close_if_empty(self, keyed_box: KeyedMailbox) -> None:
        if not (keyed_box.open or self._messages.processes.under(keyed_box)):
            for slot in [slot for slot in self._stopping if self._holders[slot] is keyed_box]:
                if not self._tree.ending:
                    self._watches.on_down(keyed_box.name, "stopped", None)
                self._vacate(slot, Exit.NORMAL, "")

    def _vacate(self, slot: str, how: Exit, error: str) -> None:
        del self._holders[slot]
        self._stopping.discard(slot)
        self._tree.exited(slot, how, error, self._tick.now)

    def _unassigned(self, box: Mailbox) -> list[Process]:
        return [process for process in self._messages.processes.in_slots(box) if process.slot is None]


def _ended_as_planned(process: Process, cause: ExitCause) -> bool:
    """A crash in its last handler, or its own `ctx.stop`, is the tree's business even during a reload."""
    if isinstance(process.box, KeyedMailbox):
        return process.ready
    return process.draining and cause.how is not Exit.MESSAGE and not process.quit
