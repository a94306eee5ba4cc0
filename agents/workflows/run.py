"""One run of a workflow.

Each stage is a step, named by how often it has been visited, so a handler that runs again goes straight
to where it was, however its tracks happened to interleave. A track is a generator that yields what it
waits for: the step of a delegated task, or the `Park` of an approval.

Results pass from stage to stage still encoded, since only the stages may have their classes. Whatever
looks at one takes `codec.plain` of it.
"""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from pydantic import ValidationError

from bulkheads import Child, Context, InvalidMessage, Park

from ...protocols import codec
from ...protocols.spec_codec import encode_spec
from ...runtime.client.waiting import run_now
from ...runtime.usercode.validator import SchemaError, Validator
from ...runtime.worker.approvals import MAX_DETAILS_BYTES
from ..delegation.tasks import Target, Task, TaskGroup, TaskResult
from ..errors import HALTS, WorkflowFailed
from ..programs import Output
from ..text import digest, problems, render, shorten, steady
from . import fit
from .gates import Author, GateRunner
from .messages import StageReport, Verdict
from .plan import Plan, exits, hints_of, place_of
from .stages import END, Branch, Gate, Parallel, Review, SignOff, Stage, Step, case_key
from .tuning import tuned

T = TypeVar("T")
Waits = list[str | Park]
Steps = Generator[Waits, None, T]

_FINDINGS_CHARS = 1_500
_GATE_MARGIN_S = 60
_OUTPUT_FIELDS = {field.name for field in dataclasses.fields(Output)}
_HALTS = (*HALTS, WorkflowFailed.reason, "actor_gone", "cancelled")
"""A retry of the run resumes these: also a nested workflow, and a task that another track cut short."""


@dataclass
class Return:
    """Work on its way back to a stage."""

    to: str
    findings: list[str]


class WorkflowRun:
    def __init__(self, ctx: Context, task_group: TaskGroup, plan: Plan, changes: Mapping[str, float]) -> None:
        self._ctx = ctx
        self._errands = task_group
        self._plan = plan
        self._changes = changes
        self._life = ctx.message.sent_at
        """New when the run's dead letter is retried. Failures and loops from before then do not count."""
        self._visits: Counter[str] = Counter()
        self._inputs: dict[str, Any] = {}
        self._sources: dict[str, str | None] = {}
        """For each stage, the one whose result its input is."""
        self._tasks: dict[str, str] = {}
        """The step of each stage's latest task."""
        self._results: dict[str, Any] = {}
        self._tracks: defaultdict[str, dict[str, Any]] = defaultdict(dict)
        self.reports: defaultdict[str, StageReport] = defaultdict(StageReport)

    def finish(self, request: Any) -> Any:
        steps = self._follow(self._plan.stages, request, None, None)
        while True:
            try:
                waits = next(steps)
            except StopIteration as end:
                return end.value
            # Any answer wakes the message, so only the approval that runs out first matters.
            parks = sorted((wait for wait in waits if isinstance(wait, Park)), key=lambda p: p.after_s or 0)
            self._errands.wait(parks[:1])

    def _follow(
        self, stages: Sequence[Step], value: Any, source: str | None, back: Return | None
    ) -> Steps[Any]:
        place = 0
        while True:
            if back:
                place = place_of(stages, back.to) or 0
                value, source = self._inputs[stages[place].name], self._sources[stages[place].name]
            stage = tuned(stages[place], self._changes)
            self._inputs[stage.name], self._sources[stage.name] = value, source
            self._visits[stage.name] += 1
            self.reports[stage.name].runs += 1
            step, target = f"stage:{stage.name}:{self._visits[stage.name]}", exits(stages, place)[0]
            try:
                if isinstance(stage, Review | Gate | SignOff):
                    findings = yield from self._judge(step, stage, value)
                    if back := self._send_back(step, stage, findings):
                        continue
                elif isinstance(stage, Branch):
                    target = self._choose(step, stage, value)
                elif isinstance(stage, Parallel):
                    value, source = (yield from self._join(step, stage, value, back)), None
                elif isinstance(stage, Stage):
                    value, source = (yield from self._work(step, stage, value, back)), stage.name
                self._results[stage.name], back = value, None
                if target == END:
                    return value
                if (onward := place_of(stages, target) or 0) <= place:
                    self._loop(step, stage, target, f"it leads to {target!r} again")
            except InvalidMessage as error:  # too large, too many steps, or not data
                raise self._failure(stage.name, "invalid_message", str(error)) from None
            place = onward

    # Stages that give a result

    def _work(self, step: str, stage: Stage, value: Any, back: Return | None) -> Steps[Any]:
        port, payload = self._plan.ports[stage.name], value
        if port.takes_nothing:
            payload = None
        elif port.takes_work or back or stage.sees:
            payload = {"input": value, "seen": {name: self._plain_result(name) for name in stage.sees}}
            if back:
                payload |= {"findings": back.findings, "previous": self._plain_result(stage.name)}
        may_be_empty = stage.allow_empty or fit.choices_of(port.gives) == (type(None),)

        def fault(result: Any) -> tuple[str, str] | None:
            if isinstance(stage, Review):
                return _verdict_fault(result)
            return ("empty_result", f"it gave {result!r}") if _is_empty(result) and not may_be_empty else None

        task = Task(_target(stage), payload, kind=port.kind)
        return (yield from self._delegate(step, stage.name, task, stage.timeout_s, fault))

    def _plain_result(self, stage: str) -> Any:
        return codec.plain(self._results.get(stage))

    def _delegate(
        self,
        step: str,
        name: str,
        task: Task,
        timeout_s: float,
        fault: Callable[[Any], tuple[str, str] | None],
    ) -> Steps[Any]:
        numbers = itertools.count()
        while True:  # past the failures of the run's earlier lives
            own = self._tasks[name] = f"{step}:{next(numbers)}"
            self._errands.send(
                own, task, key=self._key(own, name), timeout_s=timeout_s, halts=_HALTS, role=name, label=name
            )
            while (ending := self._errands.ending(own)) is None:
                yield [own]
            failure = (ending.reason, ending.failure) if ending.reason else fault(codec.plain(ending.result))
            if failure is None or ending.life == self._life:
                self.reports[name].durations_s.append(ending.duration_s)
                if failure:
                    raise self._failure(name, *failure)
                return ending.result

    def _key(self, step: str, stage: str) -> str:
        """One for all of a stage's rounds, which so share a workspace. In format 2, it was the step."""
        if self._ctx.has_step(f"{step}/sent/0") and not self._ctx.has_step(f"{step}/key"):
            return step
        return self._ctx.step(f"{step}/key", lambda: stage, keep_state=False)

    def _join(self, step: str, stage: Parallel, value: Any, back: Return | None) -> Steps[Any]:
        """Work that is sent back into one track leaves the results of the others as they are."""
        results = self._tracks[stage.name]
        running = {
            name: self._follow(track, value, self._sources[stage.name], back)
            for name, track in stage.tracks.items()
            if back is None or place_of(track, back.to) is not None
        }
        while running:
            waits: Waits = []
            for name, track in list(running.items()):
                try:
                    waits += next(track)
                except StopIteration as end:
                    results[name] = end.value
                    del running[name]
            if running:
                yield waits
        joined = {name: results[name] for name in stage.tracks}
        if (reducer := stage.reducer) is None:
            return joined

        def reduce() -> Any:
            result = reducer(**_typed(hints_of(reducer)[0], joined))
            if _is_empty(result):
                raise self._failure(stage.name, "empty_result", f"its reducer gave {result!r}")
            return result

        return self._own_code(step, stage, reduce)

    # Stages that decide

    def _judge(self, step: str, stage: Review | Gate | SignOff, value: Any) -> Steps[list[str]]:
        """What is wrong with the work, if anything is."""
        if isinstance(stage, SignOff):
            return (yield from self._sign_off(step, stage, codec.plain(value)))
        if isinstance(stage, Review):
            answer = yield from self._work(step, stage, value, None)
        else:
            timeout_s = 2 * stage.timeout_s + _GATE_MARGIN_S
            inspection = _inspection(stage, codec.plain(value)) | {"authors": list(self._authors(stage))}
            task = Task(Child(stage.name, GateRunner, handler_timeout_s=timeout_s), inspection)
            answer = yield from self._delegate(step, stage.name, task, timeout_s, _verdict_fault)
        verdict = Verdict.model_validate(codec.plain(answer))
        return [] if verdict.approved else verdict.findings

    def _authors(self, gate: Gate) -> Iterator[Author]:
        checked = [name for name in (self._sources[gate.name], gate.back_to) if name]
        for name in dict.fromkeys([*checked, *reversed(self._inputs)]):
            if name in self._tasks:
                owner = self._errands.message_of(self._tasks[name])
                yield from self._authors_in(self._plan, name, "", owner, is_checked=name in checked)

    def _authors_in(
        self, plan: Plan, name: str, owner: str, inner_owner: str, *, is_checked: bool
    ) -> Iterator[Author]:
        """A stage, and if it is a workflow, its own stages from last to first."""
        if not isinstance(stage := tuned(plan.by_name[name], self._changes), Stage):
            return
        address = self._errands.address_of(Task(_target(stage)), name, name, owner)
        yield Author(address=address, spec=_confining_spec(stage), is_checked=is_checked)
        if inner := plan.ports[name].inner:
            for each in reversed(inner.ports):  # two levels down, their helpers' workspaces are not known
                yield from self._authors_in(inner, each, inner_owner or "?", "", is_checked=is_checked)

    def _sign_off(self, step: str, stage: SignOff, value: Any) -> Steps[list[str]]:
        """Stored, so that a rejection that the run went on from is not asked again after a retry."""
        question = stage.question or f"May {self._ctx.name} go on past {stage.name}?"
        step = f"{step}:{digest(steady(value))}"  # a retry may bring a result that nobody has seen
        while not self._ctx.has_step(step):
            try:
                asking = self._ctx._approval(
                    question, _shown(value), step, stage.timeout_s, blocks=True, label=stage.name
                )
                decision = run_now(asking)
            except Park as park:
                yield [park.with_traceback(None)]  # as if never raised, since the run may yet go on
                continue
            if decision.timed_out:
                raise self._failure(
                    stage.name, "approval_timeout", f"nobody answered in {stage.timeout_s:g} s"
                )
            findings = [] if decision.approved else [decision.note or "A person rejected it."]
            if findings and stage.back_to is None:
                raise self._failure(stage.name, "rejected", findings[0])
            self._ctx.step(step, findings.copy)
        return self._ctx.step(step, list)

    def _send_back(self, step: str, stage: Review | Gate | SignOff, findings: list[str]) -> Return | None:
        if not findings:
            return None
        told = shorten(" ".join(findings), _FINDINGS_CHARS)
        if stage.back_to is None or stage.back_to not in self._inputs:
            if self._stamp(step) == self._life:
                raise self._failure(stage.name, "blocked", told)
            return Return(stage.name, [])  # the run has been retried, so the stage looks again
        self._loop(step, stage, stage.back_to, told)
        return Return(stage.back_to, findings)

    def _loop(self, step: str, stage: Step, to: str, why: str) -> None:
        report = self.reports[stage.name]
        if self._stamp(step) != self._life:
            return
        if report.loops >= stage.max_loops:
            text = f"it has sent the work back as often as max_loops={stage.max_loops} allows. Last: {why}"
            raise self._failure(stage.name, "loop_limit", text)
        report.loops += 1
        told: dict[str, Any] = {"to": to, "number": report.loops, "of": stage.max_loops}
        self._ctx.step(
            f"{step}:recorded", lambda: self._ctx.record("loop", stage.name, why=shorten(why, 300), **told)
        )

    def _stamp(self, step: str) -> float:
        """The life in which the work first got to be sent back from here."""
        return self._ctx.step(f"{step}:back", lambda: self._life)

    def _choose(self, step: str, stage: Branch, value: Any) -> str:
        if callable(on := stage.on):
            takes = hints_of(on)[0]
            given = {next(iter(takes), ""): value}
            found = codec.plain(self._own_code(step, stage, lambda: on(*_typed(takes, given).values())))
        else:
            found = codec.plain(value)
            for key in filter(None, on.split(".")):
                found = found.get(key) if isinstance(found, dict) else None
        cases = {case_key(case): target for case, target in stage.cases.items()}
        if target := cases.get(case_key(found), stage.default):
            return target
        raise self._failure(stage.name, "no_branch", f"it has no case for {found!r:.200}, and no default")

    def _own_code(self, step: str, stage: Step, code: Callable[[], Any]) -> Any:
        def run() -> Any:
            try:
                result = code()
            except WorkflowFailed:
                raise
            except Exception as error:
                cause = problems(error) if isinstance(error, ValidationError) else str(error)
                kind = "ValidationError" if isinstance(error, SchemaError) else type(error).__name__
                raise self._failure(stage.name, "crashed", f"{kind}: {cause}") from error
            return TaskResult(data=codec.encode(result, "its result"))

        stored = self._ctx.step(step, run)
        # Journal format 2 has the plain result.
        return stored.result if isinstance(stored, TaskResult) else stored

    def _failure(self, stage: str, cause: str, why: str) -> WorkflowFailed:
        self.reports[stage].failure = cause
        return WorkflowFailed(stage, cause, why)


def _target(stage: Stage) -> Target:
    if isinstance(stage.to, Child) and stage.to.cwd is not None:  # from the workflow's folder, as a gate's is
        return dataclasses.replace(stage.to, cwd=os.path.abspath(stage.to.cwd))
    return stage.to


def _confining_spec(stage: Stage) -> bytes | None:
    to = _target(stage)
    return encode_spec(dataclasses.replace(to, args={})) if isinstance(to, Child) and to.sandbox else None


def _shown(value: Any) -> Any:
    """What a person is shown of a result: all of it, or if an approval cannot hold that, its beginning."""
    if (size := len(codec.encode(value, "details"))) <= MAX_DETAILS_BYTES:
        return value
    return {
        "note": f"Only the beginning is shown. Your answer is for the whole result, of {size:,} bytes.",
        "beginning": shorten(render(value), MAX_DETAILS_BYTES // 8),  # a character may take 4 bytes
    }


def _is_empty(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return not value.strip()
    if isinstance(value, dict):  # as a model travels; one that lacks its evidence is a gate's to send back
        return "evidence" not in value and all(map(_is_empty, value.values()))
    return value is None or (isinstance(value, list | tuple | set) and not value)


def _verdict_fault(answer: Any) -> tuple[str, str] | None:
    try:
        Verdict.model_validate(answer)
    except ValidationError as error:
        return "invalid_reply", f"it gave no Verdict: {problems(error)}"
    return None


def _typed(takes: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    """As the types that a function takes. A copy, since the function may change it."""
    return {
        key: Validator(takes.get(key, Any), "payload").load(codec.encode(value), 0)
        for key, value in values.items()
    }


def _inspection(gate: Gate, value: Any) -> dict[str, Any]:
    rules = {key: getattr(gate, key) for key in ("command", "files", "tests", "min_tests", "timeout_s")}
    evidence = value.get("evidence") if isinstance(value, dict) else None
    if isinstance(value, dict) and value.keys() == _OUTPUT_FIELDS:
        evidence = {"exit_code": value["exit_code"]}
    return rules | {
        "evidence": evidence,
        "cwd": os.path.abspath(gate.cwd or "."),
        "has_cwd": gate.cwd is not None,
    }
