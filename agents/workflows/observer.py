"""`Observer`: the actor that keeps the runs of workflows and the changes to their settings."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from typing import Annotated

from pydantic import BaseModel, Field, StrictBool, StrictFloat, StrictInt, ValidationError

from bulkheads import Actor, InvalidSpec, Reject, handler

from ..text import problems
from .config import nearest
from .messages import RunReport
from .observer_policy import KNOBS, Change, in_force, propose, refusal, trimmed

log = logging.getLogger("bulkheads.agents")

MAX_RUNS = 100
MAX_CHANGES = 200
MAX_WORKFLOWS = 20
_HOLD = 4
"""A reverted setting is left alone for this many times `min_runs`."""


class Watched(BaseModel):
    runs: list[RunReport] = []
    """Since the last change that took effect."""
    new_runs: int = 0
    """Since the last proposal."""
    settings: list[str] = []


class ObserverState(BaseModel):
    workflows: dict[str, Watched] = {}
    changes: list[Change] = []


class _Options(BaseModel):
    bounds: dict[str, tuple[StrictFloat, StrictFloat]]
    min_runs: Annotated[StrictInt, Field(ge=1, le=MAX_RUNS)]
    apply: StrictBool


class Observer(Actor):
    """Proposes one small change of a workflow's settings at a time, and applies it only within `bounds`.

    `bounds` gives the least and the most for each "stage.setting". With `apply=False`, each change
    waits for `accept`.
    """

    state: ObserverState

    def __init__(
        self, bounds: Mapping[str, Sequence[float]] | None = None, min_runs: int = 5, apply: bool = True
    ) -> None:
        given = {"bounds": {} if bounds is None else bounds, "min_runs": min_runs, "apply": apply}
        try:
            options = _Options.model_validate(given)
        except ValidationError as error:
            example = '{"review.max_loops": [1, 5]}'
            raise InvalidSpec(
                f"its args are not valid: {problems(error)}. Bounds look like {example}."
            ) from None
        for name, (low, high) in options.bounds.items():
            _check_bound(name, low, high)
        self._bounds, self._min_runs, self._applies = options.bounds, options.min_runs, options.apply
        self._warned: set[str] = set()

    # What workflows send

    @handler
    def settings(self, workflow: str) -> dict[str, float]:
        """Those that differ from the workflow's own."""
        changes = in_force(self.state.changes, workflow, self._bounds)
        return {name: change.new for name, change in changes.items()}

    @handler
    def observe(self, report: RunReport) -> None:
        watched = self._watch(report.workflow)
        watched.runs = [*watched.runs, report][-MAX_RUNS:]
        watched.new_runs += 1
        watched.settings = list(report.settings)
        for name, text in self.unknown_bounds().items():
            if name not in self._warned:
                self._warned.add(name)
                log.warning("The bound %r has no effect. %s", name, text)
        if watched.new_runs >= self._min_runs and (
            change := propose(watched.runs, self.state.changes, self._bounds, self._min_runs)
        ):
            watched.new_runs = 0
            self._add(change)
        for change in self.state.changes:
            if change.held_runs and change.workflow == report.workflow:
                change.held_runs -= 1

    # What people send

    @handler
    def changes(self) -> list[dict[str, object]]:
        """Oldest first. `note` says why a change has no effect."""
        return [self._shown(change) for change in self.state.changes]

    @handler
    def accept(self, id: StrictInt) -> dict[str, object]:
        change = self._find(id)
        if change.status not in ("proposed", "applied"):
            raise Reject(f"change {id} is {change.status}, so it cannot be accepted.", reason="not_open")
        if why := refusal(change, self._bounds):
            mend = "Change the observer's bounds, and reload."
            raise Reject(f"change {id} cannot be applied: {why}. {mend}", reason="out_of_bounds")
        if change.status == "proposed":
            change.status = "applied"
            self._start_afresh(change)
            self._tell(change)
        return self._shown(change)

    @handler
    def revert(self, id: StrictInt) -> dict[str, object]:
        """Undo a change, or turn a proposal down."""
        change = self._find(id)
        if change.status == "applied":
            if later := [o.id for o in self._alike(change) if o.status == "applied" and o.id > id]:
                raise Reject(f"change {later[-1]} builds on change {id}. Revert it first.", reason="not_last")
            self._start_afresh(change)
        if change.status != "reverted":
            change.status, change.held_runs = "reverted", _HOLD * self._min_runs
            self._tell(change)
        return self._shown(change)

    @handler
    def unknown_bounds(self) -> dict[str, str]:
        """The bounds that name no setting of any workflow that has run."""
        known = sorted({name for watched in self.state.workflows.values() for name in watched.settings})
        unknown = [name for name in self._bounds if name not in known] if self.state.workflows else []
        return {name: f"No run has had that setting. {nearest(name, known)}" for name in unknown}

    def _watch(self, workflow: str) -> Watched:
        workflows = self.state.workflows
        if workflow not in workflows and len(workflows) >= MAX_WORKFLOWS:
            del workflows[next(iter(workflows))]
        workflows[workflow] = workflows.pop(workflow, Watched())  # the latest is last
        return workflows[workflow]

    def _add(self, change: Change) -> None:
        changes = self.state.changes
        change.id, change.at = changes[-1].id + 1 if changes else 1, self.ctx.now()
        self._supersede(change)
        if self._applies and not refusal(change, self._bounds):
            change.status = "applied"
            self._start_afresh(change)
        self.state.changes = trimmed([*changes, change], self._bounds, MAX_CHANGES)
        self._tell(change)

    def _start_afresh(self, change: Change) -> None:
        """What was seen and proposed before says nothing of the settings as they are now."""
        self._supersede(change)
        if watched := self.state.workflows.get(change.workflow):
            watched.runs, watched.new_runs = [], 0

    def _supersede(self, change: Change) -> None:
        for other in self._alike(change):
            if other.status == "proposed":
                other.status = "superseded"

    def _alike(self, change: Change) -> list[Change]:
        own = change.workflow, change.setting
        return [other for other in self.state.changes if (other.workflow, other.setting) == own]

    def _find(self, id: int) -> Change:
        for change in self.state.changes:
            if change.id == id:
                return change
        mend = f"See `bulkheads call {self.ctx.name} changes`."
        raise Reject(f"there is no change {id}. {mend}", reason="not_found")

    def _shown(self, change: Change) -> dict[str, object]:
        is_live = change.status in ("proposed", "applied")
        return change.model_dump() | {"note": refusal(change, self._bounds) if is_live else None}

    def _tell(self, change: Change) -> None:
        what = f"{change.setting} of {change.workflow} from {change.old} to {change.new}"
        note = f" It is not applied: {why}." if (why := self._shown(change)["note"]) else ""
        log.info("Change %d %s: %s, since %s.%s", change.id, change.status, what, change.reason, note)
        self.ctx.record("change", change.setting, status=change.status, old=change.old, new=change.new)


def _check_bound(name: str, low: float, high: float) -> None:
    stage, _, key = name.partition(".")
    if not stage or key not in KNOBS:
        mend = nearest(key or name, KNOBS)
        raise InvalidSpec(f'the bound {name!r} names no setting. Write "stage.setting". {mend}')
    knob, is_count = KNOBS[key], key != "timeout_s"
    if not knob.least <= low <= high <= knob.most or (is_count and (low % 1 or high % 1)):
        raise InvalidSpec(
            f"the bound {name!r} = [{low:g}, {high:g}] must be two {'whole ' * is_count}numbers "
            f"from {knob.least:,} to {knob.most:,.0f}, the lesser first."
        )
