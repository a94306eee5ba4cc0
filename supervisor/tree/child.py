"""What workers and supervisors have in common as children."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from enum import Enum, auto
from typing import TYPE_CHECKING, TypeVar

from ...protocols.specs import Spec
from .commands import Changed, State, View
from .policy import Chain, Streak
from .state import TreeState

if TYPE_CHECKING:
    from .supervisor import SupervisorNode

T = TypeVar("T")

# A job yields when it must wait. It may be woken early, so it always waits in a loop on a condition.
Steps = Generator[None, None, T]


class Intent(Enum):
    """What a child's supervisor wants of it, whatever its processes are doing."""

    UP = auto()
    AFRESH = auto()  # to be stopped if need be, then started again
    DOWN = auto()


class ChildNode(ABC):
    spec: Spec

    def __init__(
        self, shared: TreeState, spec: Spec, parent: SupervisorNode | None, rank: int, added: bool
    ) -> None:
        self.shared = shared
        self.spec = spec
        self.name = spec.name
        self.parent = parent
        self.path: tuple[int, ...] = (*parent.path, rank) if parent else ()  # sorts in tree order
        self.added = added
        self.intent = Intent.UP
        self.newcomer = False  # listed by start_child, whose job has yet to run
        self.epoch = 0  # moves at each start and stop, which makes queued news of an exit stale
        self.retry: int | None = None  # the ticket of a pending attempt after a failed start
        self.retry_at = 0.0
        self.chain = Chain()
        self.streak = Streak()
        self.restarts = 0
        self.last_error: str | None = None
        self._first_start = True

    @property
    @abstractmethod
    def running(self) -> bool: ...

    @property
    @abstractmethod
    def down(self) -> bool: ...

    @abstractmethod
    def _start(self, afresh: bool) -> Steps[str | None]: ...

    @abstractmethod
    def _stop(self) -> None: ...

    def start(self) -> Steps[str | None]:
        """Start a child that is down. If that fails it is down again, and the result says why."""
        assert self.down
        afresh = self.intent is Intent.AFRESH
        self.intent = Intent.UP
        self.epoch += 1
        self.cancel_retry()
        self.restarts += afresh
        failure = yield from self._start(afresh)
        if failure is None:
            self.chain = Chain()
        return failure

    def stop(self) -> Steps[None]:
        """Stop it, whatever it is doing, and cancel any restart that it has coming."""
        self.epoch += 1
        self.cancel_retry()
        self._stop()
        while not self.down:
            yield

    def plan_retry(self, delay_s: float) -> int:
        """Returns its ticket. One with no delay has no timer, and is the caller's to run."""
        self.cancel_retry()
        self.retry = next(self.shared.serial)
        if delay_s:
            self.retry_at = self.shared.now + delay_s
            self.shared.timers.set(self, self.retry_at, (self, self.retry))
        return self.retry

    def cancel_retry(self) -> None:
        self.retry = None
        self.shared.timers.drop(self)

    def expect_start(self) -> None:
        self.intent = Intent.AFRESH
        self._first_start = False
        self.shared.set_standing(self.name, None)
        self.all_changed()

    def hold_down(self, *, journal: bool = True) -> None:
        self.intent = Intent.DOWN
        self.chain = Chain()
        if journal:
            self.shared.set_standing(self.name, "stopped")
        self.refuse_operations()
        self.all_changed()

    def refuse_operations(self) -> None:  # noqa: B027
        """Answer the operations that are queued here and below. A worker has none."""

    def walk(self) -> Iterator[ChildNode]:
        """This node and all under it, in tree order."""
        yield self

    def changed(self) -> None:
        self.shared.emit(Changed(self.name))

    def all_changed(self) -> None:
        for node in self.walk():
            node.changed()

    @property
    def listed(self) -> bool:
        return self.shared.nodes.get(self.name) is self

    @property
    def temporary(self) -> bool:
        return self.spec.restart == "temporary"

    @property
    def is_stopped(self) -> bool:
        """Outer intents overrule inner ones, except that a fresh start brings back nothing added."""
        is_stopped = added = False
        node: ChildNode | None = self
        while node:
            if node.intent is Intent.DOWN:
                is_stopped = True
            elif node.intent is Intent.AFRESH and not added:
                is_stopped = False
            added |= node.added
            node = node.parent
        return is_stopped

    def view(self) -> View:
        is_stopped = self.is_stopped
        state: State
        if self.running:
            state = "running"
        elif is_stopped or self.shared.ending:
            state = "stopped" if self.down else "stopping"
        else:
            state = "starting" if self._first_start else "restarting"
        parent = self.parent.name if self.parent else None
        return View(
            self.spec,
            parent,
            state,
            self.restarts,
            self.last_error,
            is_stopped,
            None if self.retry is None else self.retry_at,
        )
