"""The kill test on somebody's running node. The node strikes its own processes: we signal nothing."""

from __future__ import annotations

import random
import time
from collections.abc import Callable

import psutil

from bulkheads import Node, NodeDown, Status

from . import pacing, processes
from .pacing import Tree
from .plan import NODE_KINDS, Kind
from .report import ChaosReport

_POLL_S = 0.01
_LOOK_AGAIN_S = 0.1
_EVENTS = 10_000


class AttachedNodeTest:
    def __init__(self, node: Node, seed: int, patience_s: float) -> None:
        self._node = node
        self._rng = random.Random(seed)
        self._patience_s = patience_s
        self._report = ChaosReport(seed, dict.fromkeys(("hung", "orphans", "unaccounted"), 0))
        self._notes: dict[str, str] = {}

    def run(self, kinds: list[Kind], on_round: Callable[[], None]) -> ChaosReport:
        report, began = self._report, time.monotonic()
        barred: set[str] = set()
        try:
            report.audit(self._node.stats())
            for kind in kinds:
                family = kind if kind in NODE_KINDS else "actor"
                if family not in barred and not self._inject_when_safe(kind):
                    barred.add(family)
                report.audit(self._node.stats())
                if report.violations["hung"]:
                    break
                on_round()
        except NodeDown as error:
            report.problems.append(f"The node went down: {error}")
        report.notes = list(self._notes.values())
        if barred:
            report.notes.append(
                f"Injected {report.delivered.total()} of {len(kinds)} faults. "
                f"The tree and its restart limits allowed no more within --patience {self._patience_s:g}."
            )
        report.elapsed_s = time.monotonic() - began
        return report

    def _inject_when_safe(self, kind: Kind) -> bool:
        deadline = time.monotonic() + self._patience_s
        while (left_s := deadline - time.monotonic()) > 0:
            tree = self._node.status()
            waits = self._node_waits(kind, tree) if kind in NODE_KINDS else self._actor_waits(tree)
            if ready := [name for name, wait_s in waits.items() if not wait_s]:
                if self._inject(kind, self._rng.choice(ready), tree):
                    return True
            elif pacing.is_settled(tree) and all(wait_s > left_s for wait_s in waits.values()):
                break
            time.sleep(_LOOK_AGAIN_S)
        return False

    def _actor_waits(self, tree: Tree) -> dict[str, float]:
        """The actors that may be struck, each with the time until its supervisor can afford it."""
        # From the journal, so that real crashes and an earlier run's faults count too.
        restarts = self._node.events(kind="restarted", limit=_EVENTS)
        waits, now = {}, time.time()
        for actor in tree.values():
            if actor.kind != "actor" or not actor.parent:
                continue
            if objection := pacing.objection(tree, actor.name):
                self._notes[actor.name] = f"Spared {actor.name!r}: {objection}."
                continue
            self._notes.pop(actor.name, None)
            parent = tree[actor.parent]
            # A child that has left the list may have been this supervisor's.
            spent_at = [e.at for e in restarts if tree.get(e.name, actor).parent == parent.name]
            waits[actor.name] = pacing.wait_s(parent.max_restarts, parent.period_s or 0, spent_at, now)
        return waits

    def _node_waits(self, kind: Kind, tree: Tree) -> dict[str, float]:
        if not pacing.is_settled(tree):
            return {}  # a child that cannot start could keep the whole tree from coming back
        if kind == "kill_fork_server":
            return {"": 0.0}
        limit = self._node.stats().max_supervisor_restarts
        spent_at = [event.at for event in self._node.events(kind="recovered", limit=_EVENTS)]
        return {"": pacing.wait_s(limit, pacing.SUPERVISOR_PERIOD_S, spent_at, time.time())}

    def _inject(self, kind: Kind, name: str, before: Tree) -> bool:
        """False if there was no process to strike after all."""
        node, report = self._node, self._report
        freeze_s = (before[name].heartbeat_timeout_s or 0) if kind == "freeze" else 0
        if freeze_s > self._patience_s:
            self._notes[f"freeze {name}"] = (
                f"Killed {name!r} rather than freeze it for its heartbeat_timeout_s = {freeze_s:g}."
            )
            kind, freeze_s = "kill", 0
        victims = [before[name]] if name else [status for status in before.values() if status.pids]
        pids = [pid for status in victims for pid in status.pids] if self._node._shares_pids else []
        families = {pid: processes.family(pid) for pid in pids}
        was = self._own_pid(kind)
        last_event = next((event.id for event in node.events(limit=1)), 0)

        struck_at = time.monotonic()
        pid = node.inject_fault(
            kind, name, self._rng.randrange(max(1, sum(len(status.pids) for status in victims)))
        )
        if name and pid is None:
            return False
        struck = {pid} if pid else set(families)
        while (was and self._own_pid(kind) == was) or not self._is_back(victims, struck, last_event):
            if time.monotonic() - struck_at > freeze_s + self._patience_s:
                report.violations["hung"] += 1
                report.problems.append(f"{name or 'The node'} did not recover from {kind}. See its status.")
                break
            time.sleep(_POLL_S)
        else:
            report.recoveries_s[kind].append(time.monotonic() - struck_at)
        report.delivered[kind] += 1
        doomed: list[psutil.Process] = [process for pid in struck for process in families.get(pid, ())]
        report.violations["orphans"] += len(processes.survivors(doomed))
        return True

    def _own_pid(self, kind: Kind) -> int | None:
        if kind not in NODE_KINDS:
            return None
        stats = self._node.stats()
        return stats.supervisor_pid if kind == "kill_supervisor" else stats.fork_server_pid

    def _is_back(self, victims: list[Status], struck: set[int], last_event: int) -> bool:
        tree = self._node.status()
        # A pool shows as running while a replica starts, so only this event says that one is up.
        started = {e.name for e in self._node.events(after=last_event, kind="started", limit=_EVENTS)}
        return all(
            victim.name in started and now.state not in pacing.IN_FLUX and struck.isdisjoint(now.pids)
            for victim in victims
            if (now := tree.get(victim.name))
        )
