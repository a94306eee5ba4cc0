"""What an observer decides. No I/O.

- A setting is judged only by runs that went through its stage with the value that it has now.
- The value in force is that of the newest applied change that the bounds allow, and else the workflow's own.
- A setting is never lowered to a value that it once had to be raised from, so it does not swing.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel

from .messages import RunReport, StageReport

Bounds = Mapping[str, tuple[float, float]]


@dataclass(frozen=True)
class Tunable:
    causes: tuple[str, ...]
    """The failures that more of it may prevent."""
    least: float
    most: float
    by_one: bool = False


KNOBS = {
    "max_loops": Tunable(("loop_limit",), 0, 1_000, by_one=True),
    "timeout_s": Tunable(("timeout",), 0.001, 1e8),
    "max_attempts": Tunable(("crashed", "retries_exhausted", "exit_code"), 1, 100, by_one=True),
    "max_turns": Tunable(("turn_limit",), 1, 500),
    "max_tokens": Tunable(("truncated",), 1, 1_000_000),
    "max_repairs": Tunable(("invalid_output",), 0, 100, by_one=True),
}

_STEP = 0.25
_RARE = 10
"""A failure in fewer than one run of so many is taken for chance."""
_NEAR, _FAR = 0.8, 0.25
_SHORTEST_TIMEOUT_S = 10


class Change(BaseModel):
    """One proposal, and what became of it."""

    id: int = 0
    workflow: str
    setting: str
    old: int | float
    new: int | float
    reason: str
    status: Literal["proposed", "applied", "reverted", "superseded"] = "proposed"
    at: float = 0
    held_runs: int = 0
    """After a revert, for how many more runs its setting is left alone."""


def refusal(change: Change, bounds: Bounds) -> str | None:
    """Why it may not be applied."""
    if change.setting not in bounds:
        return f"{change.setting} has no bounds"
    low, high = bounds[change.setting]
    return None if low <= change.new <= high else f"{change.new} is outside the bounds [{low:g}, {high:g}]"


def in_force(changes: Sequence[Change], workflow: str, bounds: Bounds) -> dict[str, Change]:
    return {
        change.setting: change
        for change in changes
        if change.workflow == workflow and change.status == "applied" and not refusal(change, bounds)
    }


def propose(
    runs: Sequence[RunReport], changes: Sequence[Change], bounds: Bounds, min_runs: int
) -> Change | None:
    """The most pressing change for one workflow: failures come first, then what the bounds allow."""
    found = list(_candidates(runs, changes, bounds, min_runs)) if runs else []
    found.sort(key=lambda item: (item[0] == 0, bool(refusal(item[1], bounds)), -item[0]))
    return found[0][1] if found else None


def _candidates(
    runs: Sequence[RunReport], changes: Sequence[Change], bounds: Bounds, min_runs: int
) -> Iterator[tuple[int, Change]]:
    """Each with the number of failures that it answers."""
    workflow = runs[-1].workflow
    values = {name: value for run in runs for name, value in run.settings.items()}
    values |= {name: change.new for name, change in in_force(changes, workflow, bounds).items()}
    for name, value in values.items():
        stage, _, key = name.partition(".")
        past = [change for change in changes if (change.workflow, change.setting) == (workflow, name)]
        seen = [run.stages[stage] for run in runs if stage in run.stages and run.settings.get(name) == value]
        if key not in KNOBS or not KNOBS[key].least <= value <= KNOBS[key].most:
            continue
        if len(seen) < min_runs or any(change.held_runs for change in past):
            continue
        if not (advice := _advise(stage, key, value, seen)):
            continue
        failures, wanted, reason = advice
        new = _within(value, min(wanted, KNOBS[key].most), bounds.get(name))
        change = Change(workflow=workflow, setting=name, old=_tidy(value), new=_tidy(new), reason=reason)
        if _is_news(change, past) and not (new < value and name in bounds and new < bounds[name][0]):
            yield failures, change


def _advise(stage: str, key: str, value: float, seen: Sequence[StageReport]) -> tuple[int, float, str] | None:
    count, knob = len(seen), KNOBS[key]
    failed = [report.failure or "" for report in seen if _is_to_blame(key, value, report)]
    more = value + 1 if knob.by_one else value * (1 + _STEP)
    more = more if key == "timeout_s" else math.ceil(more)
    if len(failed) * _RARE >= count:
        causes = " or ".join(sorted(set(failed)))
        return len(failed), more, f"{len(failed)} of {count} runs failed at {stage} with {causes}"
    if any(report.failure for report in seen):
        return None  # a run that was cut short does not show what the stage needs
    if key == "max_loops" and (loops := max(report.loops for report in seen)) <= value - 2:
        return 0, value - 1, f"in {count} runs {stage} used at most {loops} of its {value:g} loops"
    if key == "timeout_s" and (times_s := [time_s for report in seen for time_s in report.durations_s]):
        reason = f"in {count} runs {stage} took at most {max(times_s):.1f} s of its {value:g} s"
        if max(times_s) >= value * _NEAR:
            return 0, more, reason
        if max(times_s) <= value * _FAR and value > _SHORTEST_TIMEOUT_S:
            return 0, max(round(value * (1 - _STEP)), _SHORTEST_TIMEOUT_S), reason
    return None


def _is_to_blame(key: str, value: float, report: StageReport) -> bool:
    if key == "timeout_s" and 0 < report.runs == len(report.durations_s) and report.durations_s[-1] < value:
        return False  # it was the actor's own deadline that passed
    return report.failure in KNOBS[key].causes


def _within(value: float, wanted: float, bound: tuple[float, float] | None) -> float:
    """A step that would cross a bound stops at it. One from the bound itself is left to be refused."""
    if bound is None or not bound[0] <= value <= bound[1]:
        return wanted
    clamped = min(max(wanted, bound[0]), bound[1])
    return wanted if clamped == value else clamped


def _is_news(change: Change, past: Sequence[Change]) -> bool:
    return change.new != change.old and not any(
        (other.status == "proposed" and (other.old, other.new) == (change.old, change.new))
        or (other.status == "applied" and change.new < change.old and change.new <= other.old < other.new)
        for other in past
    )


def _tidy(value: float) -> int | float:
    return int(value) if value == int(value) else round(value, 6)


def trimmed(changes: Sequence[Change], bounds: Bounds, limit: int) -> list[Change]:
    """Forget the oldest, and applied ones last. One that is in force, or holds its setting, stays."""
    workflows = {change.workflow for change in changes}
    kept = {change.id for name in workflows for change in in_force(changes, name, bounds).values()}
    spare = [change for change in changes[:-1] if change.id not in kept and not change.held_runs]
    spare.sort(key=lambda change: change.status == "applied")
    dropped = {change.id for change in spare[: max(0, len(changes) - limit)]}
    return [change for change in changes if change.id not in dropped]
