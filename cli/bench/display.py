"""Progress, the table of results, and their JSON."""

from __future__ import annotations

import shutil
import sys
import time
from typing import Any

import click

from ..common import safe
from .plan import BenchPlan
from .trial import PERCENTILES, TrialResult


def number(value: float | None) -> str:
    """To three significant figures."""
    if value is None:
        return "-"
    return f"{float(f'{value:.3g}'):,.0f}" if value >= 100 else f"{value:.3g}"


class ProgressDisplay:
    """On standard error: one line that is redrawn on a terminal, and otherwise a line a second."""

    def __init__(self, plan: BenchPlan) -> None:
        self._title = safe(plan.label) + (f" at {number(plan.rate)}/s" if plan.rate else "")
        self._redraws = bool(sys.stderr and sys.stderr.isatty())
        self._began: float | None = None
        self._show("starting")

    def __call__(self, sent: int) -> None:
        now = time.monotonic()
        self._began = self._began or now
        if now - max(self._began, self._shown_at) >= (0.1 if self._redraws else 1):
            self._show(f"{sent:,} sent in {now - self._began:.1f} s")

    def close(self) -> None:
        if self._redraws:
            click.echo("\r\x1b[K", err=True, nl=False)

    def _show(self, text: str) -> None:
        self._shown_at, line = time.monotonic(), f"{self._title}: {text}"
        if self._redraws:
            line = f"\r{line[: shutil.get_terminal_size().columns - 1]}\x1b[K"
        click.echo(line, err=True, nl=not self._redraws)


def table(outcomes: list[TrialResult]) -> str:
    columns = {
        "scenario": [safe(outcome.plan.label) for outcome in outcomes],
        "offered/s": [number(outcome.plan.rate) for outcome in outcomes],
        "done/s": [number(outcome.rate) for outcome in outcomes],
        **{f"{name} ms": [number(outcome.latency_ms[name]) for outcome in outcomes] for name in PERCENTILES},
        "sent": [f"{outcome.sent:,}" for outcome in outcomes],
        "arrived": [_arrival(outcome) for outcome in outcomes],
    }
    if not any(outcome.plan.rate for outcome in outcomes):
        del columns["offered/s"]
    padded = []
    for title, cells in columns.items():
        width, pad = (
            max(map(len, [title, *cells])),
            str.ljust if title in ("scenario", "arrived") else str.rjust,
        )
        padded.append([pad(cell, width) for cell in (title, *cells)])
    return "\n".join("  ".join(cells).rstrip() for cells in zip(*padded, strict=True))


def _arrival(outcome: TrialResult) -> str:
    if outcome.problems:
        return f"FAILED after {outcome.arrived:,}"
    text = f"all, {outcome.dead_letters:,} as dead letters" if outcome.dead_letters else "all"
    return f"{text}; {outcome.unsent:,} more were due and not sent" if outcome.unsent else text


def as_data(outcome: TrialResult) -> dict[str, Any]:
    plan = outcome.plan
    shape: dict[str, Any] = (
        {"name": plan.target.name, "kind": plan.target.kind}
        if plan.target
        else {"actors": plan.actors, "payload_bytes": plan.payload_bytes, "durable": plan.durable}
    )
    return {
        "scenario": plan.scenario,
        **shape,
        "senders": plan.senders,
        "in_flight": plan.in_flight if plan.operation in ("call", "submit", "handler") else None,
        "batch_size": plan.batch_size,
        "offered_rate": plan.rate,
        "rate": outcome.rate,
        "elapsed_s": outcome.elapsed_s,
        "latency_ms": outcome.latency_ms,
        "sent": outcome.sent,
        "unsent": outcome.unsent,
        "arrived": outcome.arrived,
        "dead_letters": outcome.dead_letters,
        "problems": outcome.problems,
    }
