"""What a run found, as data and as text."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from bulkheads import Stats

from ..common import safe

_LABELS = {
    "kill_fork_server": "fork server kill",
    "kill_supervisor": "supervisor kill",
    "freeze_supervisor": "supervisor freeze",
    "kill_sender": "sender kill",
    "node_faults": "node kills",
}


@dataclass
class ChaosReport:
    seed: int
    violations: dict[str, int]
    """Each must be zero."""
    facts: dict[str, int] = field(default_factory=dict)
    delivered: Counter[str] = field(default_factory=Counter)
    recoveries_s: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    bystander_s: dict[str, list[float]] = field(default_factory=dict)
    accounts: dict[str, int] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Violations that no count describes."""
    notes: list[str] = field(default_factory=list)
    elapsed_s: float = 0.0

    @property
    def ok(self) -> bool:
        return not (any(self.violations.values()) or self.problems)

    def audit(self, stats: Stats) -> None:
        ends = {name: getattr(stats, name) for name in ("handled", "dead", "cancelled", "queued")}
        self.accounts = {"accepted": stats.accepted, **ends}
        off_by = abs(stats.accepted - sum(ends.values()))
        self.violations["unaccounted"] = max(self.violations["unaccounted"], off_by)

    def as_data(self) -> dict[str, Any]:
        return {
            "ok": self.ok,
            "seed": self.seed,
            **self.facts,
            "faults": self.delivered.total(),
            "faults_by_kind": dict(sorted(self.delivered.items())),
            **self.violations,
            "recovery_ms": {kind: percentiles_ms(times) for kind, times in sorted(self.recoveries_s.items())},
            "bystander_ms": {phase: percentiles_ms(times) for phase, times in self.bystander_s.items()},
            "accounts": self.accounts,
            "problems": self.problems,
            "notes": self.notes,
            "elapsed_s": round(self.elapsed_s, 2),
        }

    def as_text(self) -> str:
        kinds = ", ".join(f"{_label(kind)} {count:,}" for kind, count in sorted(self.delivered.items()))
        lines = [f"{self.delivered.total():,} faults in {self.elapsed_s:.1f} s with seed {self.seed}"]
        lines[0] += f": {kinds}" if kinds else ""
        for counts in (self.facts, self.violations):
            if counts:
                lines += ["", *(f"{_label(name):<24}{count:>10,}" for name, count in counts.items())]
        lines += _table("Recovery, ms", dict(sorted(self.recoveries_s.items())))
        lines += _table("Bystander latency, ms", self.bystander_s)
        if self.accounts:
            accepted, *ends = (f"{name} {count:,}" for name, count in self.accounts.items())
            sign = "=" if sum(self.accounts.values()) == 2 * self.accounts["accepted"] else "!="
            lines += ["", f"Accounts: {accepted} {sign} {' + '.join(ends)}"]
        lines += ["", *(safe(text) for text in (*self.notes, *self.problems)), self._verdict()]
        return "\n".join(lines)

    def _verdict(self) -> str:
        if self.ok:
            return "PASSED" if self.delivered else "No fault was injected."
        broken = [f"{_label(name)} {count:,}" for name, count in self.violations.items() if count]
        return f"FAILED: {', '.join(broken)}" if broken else "FAILED"


def percentiles_ms(times_s: list[float]) -> dict[str, float]:
    """By nearest rank, so each figure is a time that was measured."""
    ranked = sorted(times_s)
    shares = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
    return {"count": len(ranked)} | {
        name: round(ranked[math.ceil(share * len(ranked)) - 1] * 1000, 2) for name, share in shares.items()
    }


def _label(name: str) -> str:
    return _LABELS.get(name, name.replace("_", " "))


def _table(title: str, rows: Mapping[str, list[float]]) -> list[str]:
    if not rows:
        return []
    lines = ["", f"{title:<24}" + "".join(f"{name:>10}" for name in ("count", "p50", "p90", "p99", "max"))]
    for name, times in rows.items():
        count, *figures = percentiles_ms(times).values()
        lines.append(f"  {_label(name):<22}{count:>10,}" + "".join(f"{ms:>10,.1f}" for ms in figures))
    return lines
