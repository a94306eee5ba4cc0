"""Pretend processes for the tree tests, and the invariants that hold in all of them."""

from collections import Counter
from typing import Any

from bulkheads.protocols.specs import Child, Spec, Supervisor
from bulkheads.supervisor.tree import (
    Changed,
    Command,
    Done,
    Ended,
    Exit,
    Listed,
    SaveStanding,
    StartProcess,
    StopProcess,
    Tree,
    Unlisted,
    View,
)


def worker(name: str, **settings: Any) -> Child:
    return Child(name, "actors:Actor", **settings)


class Rig:
    def __init__(self, root: Supervisor, added: Any = (), standing: Any = None) -> None:
        self.tree = Tree(root, added, standing or {})
        self.now = 0.0
        self.live: dict[str, str] = {}  # process -> name
        self.starting: dict[str, None] = {}
        self.stopping: dict[str, None] = {}
        self.failing: Counter[str] = Counter()  # how many coming starts fail
        self.slow: set[str] = set()  # names whose starts and stops `settle` leaves hanging
        self.events: list[str] = []
        self.commands: list[Command] = []
        self.views: dict[str, View | None] = {}  # as known to someone who reads only on Listed and Changed
        self.ever_halted: set[str] = set()
        self.added: dict[str, tuple[str, Spec]] = {}
        self.standing: dict[str, str] = dict(standing or {})
        self.answers: dict[object, Done] = {}
        self.tokens = 0
        self.ended: Ended | None = None
        self._seen: set[str] = set()

    def boot(self) -> "Rig":
        self.tree.boot(self.now)
        self.settle()
        return self

    def pump(self) -> None:
        for command in self.tree.take():
            self.commands.append(command)
            self._obey(command)

    def _obey(self, command: Command) -> None:
        match command:
            case StartProcess(process, spec):
                assert process not in self._seen and spec.name in self.views and not self.ended
                self._seen.add(process)
                self.live[process] = spec.name
                self.starting[process] = None
                assert len(self.processes(spec.name)) <= spec.replicas
            case StopProcess(process):
                assert process in self.live and process not in self.stopping
                self.starting.pop(process, None)
                self.stopping[process] = None
            case Listed(spec, parent, added):
                assert spec.name not in self.views and (parent is None or parent in self.views)
                self._look(spec.name)
                if added:
                    self.added[spec.name] = (parent, spec)
            case Unlisted(name):
                assert not self.processes(name)
                self.views.pop(name, None)
                self.added.pop(name, None)
            case Changed(name):
                assert name in self.views
                self._look(name)
            case SaveStanding(name, None):
                del self.standing[name]
            case SaveStanding(name, standing):
                self.standing[name] = standing
            case Done(token, reason, text):
                assert token not in self.answers and (reason is None or text)
                self.answers[token] = command
            case Ended():
                assert not self.live and not self.ended
                self.ended = command

    def _look(self, name: str) -> None:
        view = self.views[name] = self.tree.view(name)
        if view and view.is_stopped:
            self.ever_halted.add(name)

    def ready(self, process: str) -> None:
        del self.starting[process]
        self.tree.ready(process, self.now)
        self.pump()

    def exit(self, process: str, how: Exit, error: str = "boom", *, pump: bool = True) -> None:
        del self.live[process]
        self.starting.pop(process, None)
        self.stopping.pop(process, None)
        self.tree.exited(process, how, error, self.now)
        if pump:
            self.pump()

    def complete(self, process: str) -> None:
        name = self.live[process]
        if process in self.stopping:
            self.events.append(f"stop {name}")
            self.exit(process, Exit.NORMAL, "")
        elif self.failing[name] > 0:
            self.failing[name] -= 1
            self.events.append(f"start_failed {name}")
            self.exit(process, Exit.CRASHED, "bad init")
        else:
            self.events.append(f"start {name}")
            self.ready(process)

    def settle(self, *, timers: bool = False) -> list[str]:
        """Complete starts and stops until none is left, and return the events that this made."""
        first = len(self.events)
        self.pump()
        for _ in range(100_000):
            if pending := [p for p in (*self.stopping, *self.starting) if self.live[p] not in self.slow]:
                self.complete(pending[0])
            elif timers and self.tree.deadline is not None:
                self.tick()
            else:
                return self.events[first:]
        raise AssertionError("the tree never came to rest")

    def tick(self) -> None:
        self.now = max(self.now, self.tree.deadline)
        self.tree.tick(self.now)
        self.pump()

    def end(self, name: str, how: Exit = Exit.CRASHED) -> list[str]:
        self.exit(self.processes(name)[0], how)
        return self.settle()

    def release(self) -> list[str]:
        self.slow.clear()
        return self.settle()

    def ask(self, operation: str, *args: Any) -> int:
        self.tokens += 1
        getattr(self.tree, operation)(self.tokens, *args, self.now)
        self.pump()
        return self.tokens

    def do(self, operation: str, *args: Any) -> str:
        token = self.ask(operation, *args)
        self.settle()
        return self.answers[token].reason or "ok"

    def shutdown(self) -> list[str]:
        self.tree.shutdown(self.now)
        return self.settle()

    def processes(self, name: str) -> list[str]:
        return [process for process, owner in self.live.items() if owner == name]

    def state(self, name: str) -> str:
        return self.tree.view(name).state

    def seen(self, kind: type) -> list[Any]:
        return [command for command in self.commands if isinstance(command, kind)]
