"""Carry out one plan, and check that every message arrived."""

from __future__ import annotations

import contextlib
import logging
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from bulkheads import CallTimeout, DeadLetter, Node, start

from . import actors
from .plan import BenchPlan, is_doomed
from .sender import SenderReport
from .senders import run_senders
from .tally import BenchTally, SequenceCheck, discrepancy, merge

PERCENTILES = {"p50": 50, "p90": 90, "p99": 99, "p99.9": 99.9, "max": 100}


@dataclass(frozen=True)
class TrialResult:
    """In a fan-out, `arrived` counts each subscriber's copy, and `rate` counts publications."""

    plan: BenchPlan
    sent: int
    arrived: int
    dead_letters: int
    elapsed_s: float
    rate: float
    latency_ms: dict[str, float | None]
    problems: list[str]
    unsent: int = 0
    """Due at the fixed rate, but the senders were too far behind. They are in no percentile."""


def run(plan: BenchPlan, state_dir: Path, progress: Callable[[int], None]) -> TrialResult:
    """`state_dir` is used only for a handler of the user's. A scenario gets a node of its own."""
    if plan.target:
        return judge(plan, *run_senders(plan, state_dir, progress), [], SequenceCheck())
    with tempfile.TemporaryDirectory(prefix="bulkheads-bench-") as name, _hushed(plan):
        folder = Path(name)
        with start(actors.tree(plan, folder), state_dir=folder / "state", dead_letter_alert=2**31) as node:
            start_at, reports = run_senders(plan, node.state_dir, progress)
            with contextlib.suppress(CallTimeout):  # what is still on its way then counts as missing
                node.drain(plan.timeout_s)
            rejected = SequenceCheck()
            for letter in _dead_letters(node) if plan.scenario == "dead-letters" else ():
                if letter.reason == "rejected" and is_doomed(letter.payload["seq"]):
                    rejected.add(letter.payload["seq"])
        return judge(plan, start_at, reports, actors.read_tallies(folder), rejected)


@contextlib.contextmanager
def _hushed(plan: BenchPlan) -> Iterator[None]:
    """Keep the reports of deliberate crashes off the terminal."""
    log = logging.getLogger("bulkheads")
    level = log.level
    if plan.operation == "kill":
        log.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        log.setLevel(level)


def _dead_letters(node: Node) -> Iterator[DeadLetter]:
    page = node.dead_letters(limit=50)
    while page:
        yield from page
        page = node.dead_letters(limit=50, after=page[-1])


def _due(plan: BenchPlan) -> int:
    if not (plan.rate and plan.seconds):
        return 0
    return min(int(plan.rate * plan.seconds), plan.messages or sys.maxsize)


def judge(
    plan: BenchPlan,
    start_at: float,
    reports: list[SenderReport],
    sinks: list[BenchTally],
    rejected: SequenceCheck,
) -> TrialResult:
    """Compare what the senders sent with what the sinks saw, or with the replies."""
    sent = sum((report.sent for report in reports), SequenceCheck())
    seen = merge([*sinks, *(report.replies for report in reports)])
    if plan.scenario == "fan-out":
        rolls = [sink.roll for sink in sinks] + [SequenceCheck()] * (plan.actors - len(sinks))
    else:
        rolls = [seen.roll + rejected]
    problems = [*(discrepancy(sent, roll) for roll in rolls), *(report.error for report in reports)]
    elapsed_s = max(0.0, seen.last_at - start_at)
    done = sum(roll.count for roll in rolls) / len(rolls)
    if plan.rate:
        elapsed_s = max(elapsed_s, sent.count / plan.rate)  # the last message has its interval too
    latencies = {name: seen.percentile_s(percent) for name, percent in PERCENTILES.items()}
    return TrialResult(
        plan=plan,
        sent=sent.count,
        arrived=seen.roll.count,
        dead_letters=rejected.count,
        elapsed_s=elapsed_s,
        rate=done / elapsed_s if elapsed_s else 0.0,
        latency_ms={name: None if value is None else value * 1000 for name, value in latencies.items()},
        problems=list(dict.fromkeys(filter(None, problems))),
        unsent=0 if any(problems) else max(0, _due(plan) - sent.count),
    )
