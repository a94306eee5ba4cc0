"""The kill test on a node of our own.

The verdict rests on what the sender sent, the sink saw and the operating system shows. The node's
counters can add a violation, but cannot clear one.
"""

from __future__ import annotations

import os
import random
import signal
import statistics
import time
from collections.abc import Callable
from concurrent.futures import wait

import psutil

import bulkheads
from bulkheads import BulkheadsError, CallTimeout, MailboxFull, Node, Reply

from . import actors, processes, senders
from .actors import ChaosSink, Presence, Probed
from .load import BystanderProbe, Load
from .plan import NODE_KINDS, Round
from .report import ChaosReport
from .tally import ChaosTally

_SIGNALS = {"freeze": signal.SIGSTOP, "freeze_supervisor": signal.SIGSTOP, "segfault": signal.SIGSEGV}
_VIOLATIONS = ("hung", "orphans", "bad_replies", "unaccounted")
_CALM_ROUNDS = 8
_CALM_ROUND_MESSAGES = 2000
_CALM_PAUSE_S = 0.1


def run(
    rounds: list[Round], messages: int, seed: int, patience_s: float, on_round: Callable[[], None]
) -> ChaosReport:
    report, token, began = (
        ChaosReport(seed, dict.fromkeys(_VIOLATIONS, 0)),
        os.urandom(12).hex(),
        time.monotonic(),
    )
    tree = actors.tree({processes.MARK: token})
    orphans: set[psutil.Process] = set()
    try:
        with bulkheads.start(tree, max_supervisor_restarts=2 * len(rounds) + 10) as node:
            OwnNodeTest(node, report, orphans, patience_s).run(rounds, messages, on_round)
            last = processes.family(node.pid) if node.alive else []
        orphans.update(processes.survivors([*last, *processes.marked(token)]))
    finally:
        processes.end(orphans)
    report.violations["orphans"] = len(orphans)
    report.elapsed_s = time.monotonic() - began
    return report


class OwnNodeTest:
    def __init__(
        self, node: Node, report: ChaosReport, orphans: set[psutil.Process], patience_s: float
    ) -> None:
        self._node = node
        self._report = report
        self._orphans = orphans
        self._patience_s = patience_s
        self._load = Load(node)
        self._bystander_probe = BystanderProbe(node, patience_s)
        self._warm_up = 0
        self._second_blows = 0
        self._returned: dict[str, int] = {}
        """How many sends of each killed sender had returned."""

    def run(self, rounds: list[Round], messages: int, on_round: Callable[[], None]) -> None:
        report, load, bystander_probe = self._report, self._load, self._bystander_probe
        try:
            with bystander_probe:
                self._run_calm(min(messages // max(1, len(rounds)), _CALM_ROUND_MESSAGES))
                for round in rounds:
                    (self._kill_sender if round.kind == "kill_sender" else self._run_round)(round)
                    on_round()
                load.send_until(self._warm_up + messages)
        except BulkheadsError as error:
            self._note_failure("The run was cut short", error)
        try:
            self._drain()
        except BulkheadsError as error:
            self._note_failure("The load did not finish", error)
        report.violations["hung"] += load.check_replies(self._patience_s) + bystander_probe.hung
        report.violations["bad_replies"] = load.bad_replies + bystander_probe.bad_replies
        report.bystander_s = {phase: times for phase, times in bystander_probe.latencies_s.items() if times}
        report.facts = {
            "messages": load.sent - self._warm_up,
            "warm_up_messages": self._warm_up,
            "calls": load.calls,
            "shared_messages": load.to_shared.total(),
            "killed_senders_messages": sum(self._returned.values()),
            "kills_during_recovery": self._second_blows,
        }
        try:
            self._judge()
        except BulkheadsError as error:
            self._note_failure("The sink gave no tally, so lost, duplicated and reordered are unknown", error)

    def _note_failure(self, what: str, error: BulkheadsError) -> None:
        self._report.violations["hung"] += isinstance(error, CallTimeout | MailboxFull)
        self._report.problems.append(f"{what}: {error}")

    def _drain(self) -> None:
        """A slow machine may take as long as it needs, so long as the sink moves."""
        seen = None
        while True:
            try:
                return self._node.drain(self._patience_s)
            except CallTimeout:
                if seen == (seen := self._tally()):
                    raise

    def _tally(self, name: str = "sink") -> ChaosTally:
        return self._node.ref(name).call(ChaosSink.tally, timeout_s=self._patience_s, priority="urgent")

    def _judge(self) -> None:
        tally, report = self._tally(), self._report
        streams, others = [(tally, self._load.sent)], self._returned | self._load.to_shared
        streams += [(tally.of_senders.get(name, ChaosTally()), sent) for name, sent in others.items()]
        keys = {name: sent for name, sent in self._load.to_shared.items() if name != "crowd"}
        streams += [(self._tally(name), sent) for name, sent in keys.items()]
        tally.of_senders.get("crowd", ChaosTally()).reordered = 0  # it is promised no order
        counts = {
            "lost": sum(stream.lost(sent) for stream, sent in streams),
            "duplicated": sum(stream.duplicated for stream, _ in streams),
            "reordered": sum(stream.reordered for stream, _ in streams),
        }
        report.violations = counts | report.violations  # only now, so that unknown never reads as zero
        report.audit(self._node.stats())
        for letter in self._node.dead_letters(limit=3):
            report.problems.append(f"{letter.recipient!r} dead-lettered {letter.id} as {letter.reason}.")

    # Rounds

    def _run_calm(self, share: int) -> None:
        """The bystander's baseline: the same bursts of load, with a pause in place of each recovery."""
        for _ in range(_CALM_ROUNDS):
            self._load.send_until(self._load.sent + share)
            self._warm_up = self._load.sent
            self._find("worker")
            time.sleep(_CALM_PAUSE_S)
        self._drain()

    def _kill_sender(self, round: Round) -> None:
        self._bystander_probe.phase = "actor_faults"
        name, share = f"s{len(self._returned)}", random.Random(self._report.seed + round.end_at).random()
        self._load.send_until(self._warm_up + round.end_at)
        self._returned[name] = senders.kill_one(self._node, name, share, self._patience_s)
        self._report.delivered[round.kind] += 1

    def _run_round(self, round: Round) -> None:
        is_node_fault = round.kind in NODE_KINDS or round.second_blow is not None
        bystander = self._find("bystander")
        self._bystander_probe.phase = "node_faults" if is_node_fault else "actor_faults"
        victim, doomed, struck_at = self._strike(round)
        probe = self._probe(round.victim)
        self._load.send_until(self._warm_up + round.end_at)
        if round.second_blow is not None:
            doomed += self._strike_again(round, doomed[0], struck_at, probe)
        # A signal takes a moment to land, and a reply that was stored before it still arrives.
        while (heir := self._await(probe, round.victim)).pid == victim.pid:
            if time.monotonic() - struck_at > self._patience_s:
                raise CallTimeout(f"{round.victim!r} was not replaced after {round.kind}.")
            probe = self._probe(round.victim)
        if round.second_blow is None:
            self._report.recoveries_s[round.kind].append(heir.at - struck_at)
        if self._find("bystander").pid != bystander.pid and not is_node_fault:
            self._report.problems.append(
                f"The bystander was replaced after a {round.kind} of {round.victim}."
            )
        self._orphans.update(processes.survivors(set(doomed) - self._orphans))
        self._load.check_replies()

    def _strike(self, round: Round) -> tuple[Presence, list[psutil.Process], float]:
        """Deliver the fault. Returns the victim, every process that must die, and the time."""
        deadline = time.monotonic() + self._patience_s
        while True:  # it misses only if the target has just died by itself
            victim = self._find(round.victim)
            pids = dict.fromkeys(NODE_KINDS, self._node.pid) | {"kill_fork_server": victim.fork_server_pid}
            doomed = processes.family(pids.get(round.kind, victim.pid))
            self._load.send_until(self._warm_up + round.strike_at)
            if doomed and processes.strike(doomed[0], _SIGNALS.get(round.kind, signal.SIGKILL)):
                self._report.delivered[round.kind] += 1
                return victim, doomed, time.monotonic()
            if time.monotonic() > deadline:
                raise CallTimeout(f"{round.victim!r} kept dying by itself before it could be struck.")

    def _strike_again(
        self, round: Round, first: psutil.Process, struck_at: float, probe: Reply[Presence]
    ) -> list[psutil.Process]:
        """Kill the supervisor process while the node recovers from the round's fault."""
        assert round.second_blow is not None
        usual_s = statistics.median(self._report.recoveries_s.get(round.kind) or [0.0])
        wait([probe], max(0, struck_at + round.second_blow * usual_s - time.monotonic()))
        while self._node.alive and time.monotonic() - struck_at < self._patience_s:
            doomed = processes.family(self._node.pid)
            in_time = not probe.done()
            if doomed and doomed[0] != first and processes.strike(doomed[0], signal.SIGKILL):
                self._report.delivered["kill_supervisor"] += 1
                self._second_blows += in_time
                return doomed
            time.sleep(0.002)
        raise CallTimeout("The supervisor process was not replaced.")

    # Probes. They are urgent, so that they time the recovery and not the backlog.

    def _probe(self, name: str) -> Reply[Presence]:
        return self._node.ref(name).submit(Probed.probe, priority="urgent")

    def _await(self, probe: Reply[Presence], name: str) -> Presence:
        if not wait([probe], self._patience_s).done:
            raise CallTimeout(f"{name!r} gave no reply within {self._patience_s:g} s.")
        return probe.result()

    def _find(self, name: str) -> Presence:
        return self._await(self._probe(name), name)
