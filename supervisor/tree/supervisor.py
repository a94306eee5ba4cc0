"""A supervisor: its list of children, its queue of jobs, and its own start and end.

- It runs one job at a time, and only its own jobs start and stop its children.
- A job waits only for children, never for a parent or a timer, so no wait is circular.
- Ending drops the current job wherever it stands. That is safe because the nodes, not the jobs,
  know which processes exist.
- When a supervisor is down, so is everything under it.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ...protocols.specs import Spec, Supervisor
from . import restarts
from .child import ChildNode, Intent, Steps
from .commands import Booted, Done, Ended, Listed, TreeEvent, Unlisted
from .policy import Chain, RestartIntensity
from .state import TreeState, placements
from .worker import WorkerNode


class SupervisorPhase(Enum):
    DOWN = auto()
    STARTING = auto()
    RUNNING = auto()
    STOPPING = auto()


@dataclass(slots=True)
class Operation:
    """A job that somebody waits for. Its steps return the reason and the text of the answer."""

    steps: Steps[tuple[str | None, str]]
    token: object
    newcomer: ChildNode | None = None


Job = Steps[None] | Operation


class SupervisorNode(ChildNode):
    spec: Supervisor

    def __init__(
        self, shared: TreeState, spec: Supervisor, parent: SupervisorNode | None, rank: int, added: bool
    ) -> None:
        super().__init__(shared, spec, parent, rank, added)
        self.children: dict[str, ChildNode] = {}
        self.budget = RestartIntensity(spec)
        self._phase = SupervisorPhase.DOWN
        self._job: Job | None = None
        self._queue: deque[Job] = deque()
        self._awaited = False  # the parent is waiting to hear how the start went
        self._failure: str | None = None

    @property
    def running(self) -> bool:
        return self._phase is SupervisorPhase.RUNNING

    @property
    def down(self) -> bool:
        return self._phase is SupervisorPhase.DOWN

    @property
    def active(self) -> bool:
        """Whether it reacts to its children. Nothing does once the root has begun to end."""
        return self._phase in (SupervisorPhase.STARTING, SupervisorPhase.RUNNING) and not self.shared.ending

    def walk(self) -> Iterator[ChildNode]:
        stack: list[ChildNode] = [self]
        while stack:
            node = stack.pop()
            yield node
            if isinstance(node, SupervisorNode):
                stack.extend(reversed(node.children.values()))

    # The list

    def add(self, spec: Spec, *, restoring: bool = False) -> ChildNode:
        """List an undeclared child, last."""
        self.shared.declare(spec)
        rank = len(self.spec.children) + next(self.shared.serial)
        return self._enlist(spec, rank, added=True, restoring=restoring)

    def list_declared(self, *, restoring: bool = False) -> None:
        """List each declared child that is missing. When `restoring`, the standings apply."""
        for rank, spec in enumerate(self.spec.children):
            removed = restoring and self.shared.standings.get(spec.name) == "removed"
            if spec.name not in self.children and not removed:
                self._enlist(spec, rank, added=False, restoring=restoring)

    def _enlist(self, spec: Spec, rank: int, *, added: bool, restoring: bool) -> ChildNode:
        shared = self.shared
        child: ChildNode
        if isinstance(spec, Supervisor):
            child = SupervisorNode(shared, spec, self, rank, added)
        else:
            child = WorkerNode(shared, spec, self, rank, added)
        self.children[spec.name] = shared.nodes[spec.name] = child
        shared.emit(Listed(spec, self.name, added))
        if restoring and shared.standings.get(spec.name) == "stopped":
            child.intent = Intent.DOWN
        else:
            shared.set_standing(spec.name, None)
        if isinstance(child, SupervisorNode):
            child.list_declared(restoring=restoring)
        return child

    def unlist(self, child: ChildNode) -> None:
        assert child.down
        shared = self.shared
        child.refuse_operations()
        del self.children[child.name]
        for node in reversed(list(child.walk())):
            if node.added or node is child:
                for name, _ in placements(node.spec):
                    shared.set_standing(name, None)
            if node.added:
                shared.undeclare(node.spec)
            shared.set_standing(
                node.name, "removed" if node is child and node.name in shared.declared else None
            )
            del shared.nodes[node.name]
            shared.emit(Unlisted(node.name))

    def _reset(self) -> None:
        """Go back to the declared children. Newcomers stay: they were added for this very run."""
        for child in list(self.children.values()):
            if not child.added:
                child.chain = Chain()
                child.expect_start()
            elif not child.newcomer:
                self.unlist(child)
        self.list_declared()
        self.children = dict(sorted(self.children.items(), key=lambda item: item[1].path))

    # Jobs

    def submit(self, job: Job, *, first: bool = False) -> None:
        """Queue a job. The queue moves only while this supervisor is running."""
        if first:
            self._queue.appendleft(job)
        else:
            self._queue.append(job)
        self.wake()

    def wake(self) -> None:
        self.shared.woken.append(self)

    def advance(self) -> None:
        while self.active or self._phase is SupervisorPhase.STOPPING:
            if self._job is None:
                if not self._queue:
                    break
                self._job = self._queue.popleft()
            job = self._job
            try:
                next(job.steps if isinstance(job, Operation) else job)
            except StopIteration as result:
                if isinstance(job, Operation):
                    self.shared.emit(Done(job.token, *result.value))
                if self._job is job:  # unless it ended this supervisor, and so has a successor
                    self._job = None
            else:
                break
        if self._job is None:
            self.shared.working.discard(self)
        else:
            self.shared.working.add(self)

    def refuse_operations(self) -> None:
        for node in self.walk():
            if isinstance(node, SupervisorNode):
                node._queue = deque(job for job in node._queue if not node._refuse(job))

    def _refuse(self, job: Job | None) -> bool:
        if not isinstance(job, Operation):
            return False
        if job.newcomer:
            job.newcomer.newcomer = False
        text = f"Supervisor {self.name!r} stopped before it could do this. Ask again once it is running."
        self.shared.emit(Done(job.token, "supervisor_stopped", text))
        return True

    def child_needs_restart(self, child: ChildNode, cause: str, *, counted: bool) -> None:
        self.submit(restarts.restart(self, child, child.epoch, cause, counted))

    def child_finished(self, child: ChildNode) -> None:
        self.submit(restarts.finish(self, child, child.epoch))

    # Its own start and end

    def begin(self, *, afresh: bool = False) -> None:
        if afresh:
            self._reset()
        self.budget = RestartIntensity(self.spec)
        self._awaited, self._failure = True, None
        self._job = self._start_children()
        self._enter(SupervisorPhase.STARTING)

    def _start(self, afresh: bool) -> Steps[str | None]:
        self.begin(afresh=afresh)
        while self._awaited:
            yield
        return self._failure

    def _start_children(self) -> Steps[None]:
        for child in list(self.children.values()):
            if child.newcomer or child.intent is Intent.DOWN:
                continue
            failure = yield from child.start()
            if failure and self.shared.recovering and self.spec.max_restarts == "auto":
                if restarts.retry_after_boot(self, child, failure):
                    break
            elif failure and child.added:
                # It came from the journal, so no edit to the declared tree could mend the boot.
                child.hold_down(journal=False)
                self.shared.emit(TreeEvent("start_failed", child.name, failure))
            elif failure:
                self._failure = self.last_error = failure
                self.refuse_operations()
                self.end(failure, clean=False)
                return
        self._awaited = self._first_start = False
        self._enter(SupervisorPhase.RUNNING)
        if self.parent is None:
            self.shared.recovering = False
            self.shared.emit(Booted())

    def _stop(self) -> None:
        if self._phase in (SupervisorPhase.STARTING, SupervisorPhase.RUNNING):
            self._wind_down(self._stop_children())

    def end(self, why: str, *, clean: bool) -> None:
        """End of its own accord. If one of its jobs calls this, that job must then return."""
        if self.parent is None:
            self.shared.ending = Ended(why, clean)
            self.refuse_operations()
            self.all_changed()
        elif not self._failure and self.intent is Intent.UP:
            # Settle its fate now, so that callers know whether to wait while its children stop.
            if self.spec.restart == "permanent":
                self.expect_start()
            else:
                self.hold_down(journal=not self.temporary)
        self._wind_down(self._end(why, self.epoch))

    def _end(self, why: str, epoch: int) -> Steps[None]:
        yield from self._stop_children()
        if self.parent is None:
            assert self.shared.ending
            self.shared.emit(self.shared.ending)
        elif self._failure or self.epoch != epoch or not self.parent.active:
            return  # the parent is starting or stopping it, and knows
        elif self.spec.restart == "permanent":
            self.parent.child_needs_restart(self, why, counted=True)
        else:
            self.parent.child_finished(self)

    def _wind_down(self, last_job: Steps[None]) -> None:
        for job in (self._job, *self._queue):
            self._refuse(job)
        self._queue.clear()
        self._job = last_job
        self._enter(SupervisorPhase.STOPPING)

    def _stop_children(self) -> Steps[None]:
        for child in reversed(list(self.children.values())):
            yield from child.stop()
        self._awaited = False
        self._enter(SupervisorPhase.DOWN)

    def _enter(self, phase: SupervisorPhase) -> None:
        self._phase = phase
        self.changed()
        self.wake()
        if self.parent:
            self.parent.wake()
