"""The two runs: one left in peace, and one in which every stage is killed, frozen and segfaulted."""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from bulkheads import CallTimeout, Node, Status

from .pipeline import STAGES, Catalogue, Document, Index, Parser

Kind = Literal["kill", "freeze", "segfault"]

_KINDS: tuple[Kind, ...] = ("kill", "segfault", "freeze")
FAULTS = [(_KINDS[(lap + place) % 3], name) for lap in range(3) for place, name in enumerate(STAGES)]
"""Each kind for each stage, with no two alike in a row."""

_POLL_S = 0.04
_PATIENCE_S = 60


@dataclass
class Fault:
    kind: Kind
    name: str
    pid: int
    at: float
    heir: int | None = None
    """The pid of the process that took over."""
    recovery_s: float = 0.0


@dataclass
class Scene:
    """What there is to show."""

    total: int
    tree: dict[str, Status] = field(default_factory=dict)
    faults: list[Fault] = field(default_factory=list)

    @property
    def indexed(self) -> int:
        return min(self.tree["index"].handled, self.total)


class DemoRun:
    def __init__(self, node: Node, documents: Sequence[Document], show: Callable[[Scene], None]) -> None:
        self._node = node
        self._unsent = iter(documents)
        self._sent = 0
        self._show = show
        self.scene = Scene(len(documents))

    def in_peace(self) -> Catalogue:
        self._feed(1)
        while True:
            try:
                self._node.drain(2 * _POLL_S)
            except CallTimeout:
                self._look()
            else:
                self._look()
                return self._node.ref("index").call(Index.catalogue, timeout_s=_PATIENCE_S)

    def under_fire(self, beat_s: float) -> Catalogue:
        """Each fault lands in the middle of a share of the files, and takes at least `beat_s`."""
        for place, (kind, name) in enumerate(FAULTS):
            next_at = time.monotonic() + beat_s
            self._feed((place + 0.5) / len(FAULTS))
            self._node.flush()
            fault = self._strike(kind, name)
            self._feed((place + 1) / len(FAULTS))
            self._await_heir(fault)
            while time.monotonic() < next_at:
                self._look(_POLL_S)
        return self.in_peace()

    def _feed(self, share: float) -> None:
        parser = self._node.ref("parser")
        for document in itertools.islice(self._unsent, round(share * self.scene.total) - self._sent):
            parser.send(Parser.parse, document)
            self._sent += 1

    def _strike(self, kind: Kind, name: str) -> Fault:
        deadline = time.monotonic() + _PATIENCE_S
        while time.monotonic() < deadline:
            at = time.time()
            if pid := self._node.inject_fault(kind, name, replica=len(self.scene.faults) // len(STAGES)):
                self.scene.faults.append(Fault(kind, name, pid, at))
                return self.scene.faults[-1]
            self._look(_POLL_S)  # none of its processes is up just now
        raise CallTimeout(f"{name!r} had no process for {_PATIENCE_S} s.")

    def _await_heir(self, fault: Fault) -> None:
        deadline = time.monotonic() + _PATIENCE_S
        while fault.heir is None:
            if time.monotonic() > deadline:
                raise CallTimeout(
                    f"{fault.name!r} was not replaced within {_PATIENCE_S} s of a {fault.kind}."
                )
            self._look(_POLL_S)
            (start,) = self._node.events(kind="started", name=fault.name, limit=1)
            if start.at >= fault.at and fault.pid not in self.scene.tree[fault.name].pids:
                fault.heir, fault.recovery_s = start.details["pid"], start.at - fault.at
        self._look()

    def _look(self, after_s: float = 0) -> None:
        time.sleep(after_s)
        self.scene.tree = self._node.status()
        self._show(self.scene)
