"""A child that is a process, or a pool of them."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ...protocols.specs import Child
from .child import ChildNode, Intent, Steps
from .commands import Exit, StartProcess, StopProcess
from .policy import Chain, should_restart
from .state import TreeState

if TYPE_CHECKING:
    from .supervisor import SupervisorNode


class WorkerNode(ChildNode):
    spec: Child
    parent: SupervisorNode

    def __init__(
        self, shared: TreeState, spec: Child, parent: SupervisorNode, rank: int, added: bool
    ) -> None:
        super().__init__(shared, spec, parent, rank, added)
        self.starting: set[str] = set()
        self.owed = 0  # replicas that ended, and wait for the supervisor to restart them
        self._lost = 0  # replicas that wait for their turn in `TreeState.recover`
        self._live: dict[str, None] = {}  # an ordered set, so that commands are deterministic
        self._stopping = False
        self._awaited = False  # a job is waiting to hear how the starts went
        self._failure: str | None = None

    @property
    def running(self) -> bool:
        return not self._stopping and len(self._live) > len(self.starting)

    @property
    def down(self) -> bool:
        return not self._live and not self._lost

    def _start(self, afresh: bool) -> Steps[str | None]:
        self._stopping = False
        failure = yield from self._fill(self.spec.replicas, all_or_none=True)
        if failure:
            yield from self.stop()
        return failure

    def refill(self) -> Steps[str | None]:
        """Restart the replicas that are owed and leave the others be. Those that fail are owed again."""
        self.restarts += self.owed
        failure = yield from self._fill(self.owed, all_or_none=False)
        if failure is None:
            self.chain = Chain()
        return failure

    def _fill(self, count: int, *, all_or_none: bool) -> Steps[str | None]:
        self.owed, self._awaited, self._failure = 0, True, None
        self._launch(count)
        while (self.starting or self._lost) and not (all_or_none and self._failure):
            yield
        self._awaited = False
        return self._failure

    def _launch(self, count: int) -> None:
        for _ in range(count):
            process = f"p{next(self.shared.serial)}"
            self._live[process] = None
            self.starting.add(process)
            self.shared.unready.add(process)
            self.shared.processes[process] = self
            self.shared.emit(StartProcess(process, self.spec))
        self.changed()

    def _stop(self) -> None:
        self.owed = self._lost = 0
        self._awaited = False
        if not self._stopping:
            self._stopping = True
            for process in reversed(self._live):
                self.shared.emit(StopProcess(process))
            self.changed()

    def recover(self) -> bool:
        """Start the lost replicas again. False if they are no longer wanted."""
        if not (self._lost and self.parent.active):
            return False
        count, self._lost = self._lost, 0
        self._launch(count)
        return True

    def ready(self, process: str) -> None:
        if process in self.starting:
            self._first_start = False
            self._settle(process)

    def exited(self, process: str, how: Exit, error: str) -> None:
        was_starting = process in self.starting
        del self._live[process], self.shared.processes[process]
        self._settle(process)
        if self._stopping or not self.parent.active:
            return
        if how is Exit.REPLACED:
            self._launch(1)
        elif how is Exit.LOST:
            self._lost += 1
            self.shared.lose(self)
        elif was_starting:
            self._failed_to_start(error or "it exited before it was ready")
        else:
            if how is not Exit.NORMAL:
                self.last_error = error or "it crashed"
            self._ended(how, "it ended normally" if how is Exit.NORMAL else error or "it crashed")

    def _settle(self, process: str) -> None:
        self.starting.discard(process)
        self.shared.unready.discard(process)
        self.changed()
        self.parent.wake()

    def _failed_to_start(self, error: str) -> None:
        self.last_error = error
        failure = f"{self.name} failed to start: {error}"
        if self._awaited:
            self.owed += 1
            self._failure = self._failure or failure
        else:  # a free replacement failed, and from here on the supervisor decides
            self._ended(Exit.CRASHED, failure)

    def _ended(self, how: Exit, cause: str) -> None:
        if should_restart(self.spec.restart, how):
            self.owed += 1
            self.parent.child_needs_restart(self, cause, counted=how is not Exit.MESSAGE)
        elif self.down and not self.owed:
            if self.intent is Intent.UP:
                self.hold_down(journal=not self.temporary)
            self.parent.child_finished(self)
