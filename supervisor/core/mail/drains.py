"""`drain`: who waits for the node to run out of work, and when it has."""

from __future__ import annotations

from collections.abc import Callable

from ....protocols import frames
from ...tree import Tree
from .messages import MessageTable


class Drains:
    def __init__(self, messages: MessageTable, tree: Tree) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._tree = tree
        self._draining: list[tuple[float, Callable[[], None]]] = []
        """Each with the time by which its asker has given up."""
        self._pinged: list[tuple[float, Callable[[], None]]] = []

    def add(self, timeout_s: float, respond: Callable[[], None]) -> None:
        self._draining = [drain for drain in self._draining if drain[0] >= self._tick.now]
        self._draining.append((self._tick.now + timeout_s + 1, respond))

    def review(self) -> None:
        """Answer drains once all is quiet, and every process has shown that it is alive since."""
        if not (self._draining or self._pinged):
            return
        processes = self._messages.processes.all()
        if not self._is_quiet():
            self._draining, self._pinged = self._pinged + self._draining, []
        elif not self._pinged:
            self._draining, self._pinged = [], self._draining
            for process in processes:
                process.awaiting_pong = True
                self._tick.frames.append((process.id, frames.Ping()))
            if not processes:
                self.review()
        elif not any(process.awaiting_pong for process in processes):
            for _, respond in self._pinged:
                respond()
            self._pinged = []
            self.review()

    def _is_quiet(self) -> bool:
        if self._tree.busy or any(p.holds_mail or not p.serving for p in self._messages.processes.all()):
            return False
        remote_boxes = self._mailboxes.remote.values()
        if any((box.in_lanes or box.away) and box.is_reachable() for box in remote_boxes):
            return False
        if self._mailboxes.cluster.awaits_claims:
            return False
        waiting = (box for box in self._mailboxes.local if box.in_lanes or box.retrying)
        return all(self._messages.deadlocks.is_blocked(box) for box in waiting)
