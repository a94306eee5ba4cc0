"""The tree's one entrance."""

from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType

from ...protocols.specs import Spec, Supervisor
from . import operations, restarts
from .child import Intent
from .commands import (
    Changed,
    Command,
    Done,
    Exit,
    Listed,
    SaveStanding,
    StartProcess,
    StopProcess,
    Unlisted,
    View,
)
from .operations import Action, Answer
from .state import TreeState, placements
from .supervisor import Operation, SupervisorNode


class Tree:
    """OTP supervision with no I/O and no clock. Report what happened, then `take` what to do.

    `added` holds the children added in an earlier run, each with its supervisor's name, and `standing`
    the last `SaveStanding` of each name. Added children that no longer fit are named in `dropped`.
    Every operation is answered by exactly one `Done` that carries its token.
    """

    def __init__(
        self,
        root: Supervisor,
        added: Sequence[tuple[str, Spec]] = (),
        standing: Mapping[str, str] = MappingProxyType({}),
    ) -> None:
        self._plant(TreeState(standing), root, added)

    def _plant(self, shared: TreeState, root: Supervisor, added: Sequence[tuple[str, Spec]]) -> None:
        self._shared = shared
        self._root = shared.nodes[root.name] = SupervisorNode(shared, root, None, 0, added=False)
        shared.declare(root)
        shared.emit(Listed(root, None, added=False))
        self._root.list_declared(restoring=True)
        self.dropped = self._restore(added)

    def _restore(self, added: Sequence[tuple[str, Spec]]) -> list[str]:
        shared = self._shared
        dropped = []
        for parent, spec in added:
            supervisor = shared.nodes.get(parent)
            if isinstance(supervisor, SupervisorNode) and not (
                spec.name in shared.declared or shared.taken_name(spec, parent)
            ):
                supervisor.add(spec, restoring=True)
            else:
                dropped.append(spec)

        def unknown(name: str) -> bool:
            return name not in shared.nodes and name not in shared.declared

        for name in list(filter(unknown, shared.standings)):
            shared.set_standing(name, None)
        for spec in dropped:
            for name in filter(unknown, [spec.name, *dict(placements(spec))]):
                shared.emit(Unlisted(name))
        return [spec.name for spec in dropped]

    def take(self) -> list[Command]:
        """The commands since the last call, in order. Processes lost since then count as one lot."""
        shared = self._shared
        shared.recover()
        commands, shared.commands = shared.commands, []
        return [command for command in commands if not self._overtaken(command)]

    def _overtaken(self, command: Command) -> bool:
        if isinstance(command, Changed):
            return command.name not in self._shared.nodes
        return isinstance(command, StopProcess) and command.process not in self._shared.processes

    # Reloading

    def preview(self, root: Supervisor) -> list[View]:
        """What `replace` would list."""
        return list(Tree(root, self._added(), self._standings()).views())

    def slow_retries(self, least_backoff_s: float) -> None:
        """With no backoff, a child that keeps failing to start would never let the tree be `still`."""
        self._shared.least_backoff_s = least_backoff_s

    def replace(self, root: Supervisor, now: float) -> list[StartProcess]:
        """Become another tree, which is up at once. Returns the processes that it takes to be running.

        Call it only when `still`. Added children stay, and stopped ones stay stopped. No `Listed` or
        `Unlisted` is given, so compare the views.
        """
        old, added, shared = self._shared, self._added(), TreeState(self._standings())
        shared.serial = old.serial
        self._plant(shared, root, added)
        for name in shared.nodes.keys() & old.nodes.keys():
            shared.nodes[name].restarts = old.nodes[name].restarts
            shared.nodes[name].last_error = old.nodes[name].last_error
        self.boot(now)
        starts, kept = [], []
        while commands := self.take():
            kept += [command for command in commands if isinstance(command, SaveStanding | Changed)]
            for start in (command for command in commands if isinstance(command, StartProcess)):
                starts.append(start)
                self.ready(start.process, now)
        shared.commands += kept
        return starts

    def _added(self) -> list[tuple[str, Spec]]:
        return [(node.parent.name, node.spec) for node in self._root.walk() if node.added and node.parent]

    def _standings(self) -> dict[str, str]:
        held_down = {node.name: "stopped" for node in self._root.walk() if node.intent is Intent.DOWN}
        return held_down | self._shared.standings

    # Events

    def boot(self, now: float, *, recovering: bool = False) -> None:
        if self._root.down and not self.ending:
            self._shared.recovering = recovering
            self._root.begin()
            self._shared.run(now)

    def ready(self, process: str, now: float) -> None:
        if worker := self._shared.processes.get(process):
            worker.ready(process)
            self._shared.run(now)

    def exited(self, process: str, how: Exit, error: str, now: float) -> None:
        if worker := self._shared.processes.get(process):
            worker.exited(process, how, error)
            self._shared.run(now)

    def tick(self, now: float) -> None:
        for child, ticket in self._shared.timers.pop_due(now):
            if child.parent and child.parent.active:
                child.parent.submit(restarts.retry(child.parent, child, ticket))
        self._shared.run(now)

    def shutdown(self, now: float) -> None:
        """Stop everything, last to first. From here on nothing is started."""
        if not self.ending:
            self._root.end(f"{self._root.name} was stopped", clean=True)
            self._shared.run(now)

    # Operations

    def start_child(self, token: object, supervisor: str, spec: Spec, now: float) -> None:
        """List the child before returning, so that it can be sent mail, and start it in its turn."""
        parent = self._shared.nodes.get(supervisor)
        if not isinstance(parent, SupervisorNode):
            text = f"No supervisor named {supervisor!r} is listed. See status for those that are."
            self._answer(token, ("not_found", text))
        elif refusal := self._unless_alive(parent) or self._unless_free(spec, supervisor):
            self._answer(token, refusal)
        else:
            child = parent.add(spec)
            child.newcomer = True
            parent.submit(Operation(operations.start(parent, child), token, child))
            self._shared.run(now)

    def terminate_child(self, token: object, name: str, now: float) -> None:
        self._operate(operations.terminate, token, name, now)

    def restart_child(self, token: object, name: str, now: float) -> None:
        self._operate(operations.restart, token, name, now)

    def delete_child(self, token: object, name: str, now: float) -> None:
        self._operate(operations.delete, token, name, now)

    def remove_child(self, token: object, name: str, now: float) -> None:
        """Terminate, then delete."""
        self._operate(operations.remove, token, name, now)

    def recycle_child(self, token: object, name: str, now: float) -> None:
        """Terminate, then start. The child is never halted in between, and stays listed even if temporary."""
        self._operate(operations.recycle, token, name, now)

    def _operate(self, action: Action, token: object, name: str, now: float) -> None:
        child = self._shared.nodes.get(name)
        if child is None:
            self._answer(token, operations.not_found(name))
        elif child.parent is None:
            self._answer(token, ("not_found", f"{name!r} is the root, not a child. To end it, use stop."))
        elif refusal := self._unless_alive(child.parent):
            self._answer(token, refusal)
        else:
            child.parent.submit(Operation(operations.if_listed(action, child.parent, child), token))
            self._shared.run(now)

    def _unless_alive(self, supervisor: SupervisorNode) -> Answer | None:
        if self.ending:
            return "supervisor_stopped", "The whole tree is stopping. Start it again first."
        if supervisor.is_stopped:
            return "supervisor_stopped", f"Supervisor {supervisor.name!r} is stopped. Restart it first."
        return None

    def _unless_free(self, spec: Spec, parent: str) -> Answer | None:
        name = self._shared.taken_name(spec, parent)
        if name is None:
            return None
        holder = self._shared.nodes.get(name)
        if holder is None:
            owner = self._shared.declared[name].parent
            return "already_present", f"{name!r} is declared under {owner!r}. Choose another name."
        if holder.is_stopped:
            return "already_present", f"{name!r} is listed, and stopped. Restart it, or delete it first."
        return "already_started", f"{name!r} is already started. Choose another name."

    def _answer(self, token: object, answer: Answer) -> None:
        self._shared.emit(Done(token, *answer))

    # Questions

    def forget_error(self, name: str) -> None:
        if node := self._shared.nodes.get(name):
            node.last_error = None

    def view(self, name: str) -> View | None:
        node = self._shared.nodes.get(name)
        return node.view() if node else None

    @property
    def root(self) -> Supervisor:
        return self._root.spec

    def views(self) -> Iterator[View]:
        """The root and every listed child, in tree order."""
        return (node.view() for node in self._root.walk())

    @property
    def deadline(self) -> float | None:
        """When `tick` is next needed."""
        return self._shared.deadline

    @property
    def busy(self) -> bool:
        """Whether a start, stop, restart or backoff is pending anywhere."""
        return self._shared.busy

    @property
    def still(self) -> bool:
        """Whether no start or stop is under way. A backoff may be."""
        return self._shared.still

    @property
    def ending(self) -> bool:
        return self._shared.ending is not None
