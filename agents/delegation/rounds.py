"""One round of `delegate`. Its tasks go to the node as one join, as a map's items do.

A task that halts is handed to a `TaskGroup`, which rejoins it by its key and knows how it goes on.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from functools import partial

from bulkheads import CallTimeout, ChildError, Context, Park

from ...protocols import addresses, frames
from ...protocols.envelope import Envelope, Outcome
from ...runtime.client.envelopes import build_envelope, check_address
from ...runtime.worker import joining
from .. import cancelling
from ..errors import HALTS, reason_of
from ..limits import limits_of
from ..settings import AgentSettings
from ..text import shorten
from .tasks import CHECK_S, FAILURE_CHARS, RECHECK_PARKED_S, WAITING, Task, TaskGroup, TaskResult, options_of

_NOT_FINAL = HALTS | {"too_large"}


def run_round(
    ctx: Context, agent: AgentSettings | None, width: int, jobs: dict[str, Task], labels: Mapping[str, str]
) -> list[TaskResult]:
    """`jobs` are by their steps. `width` is how many processes each kind of helper may have."""
    group, name = TaskGroup(ctx, agent, max_parallel=width), f"{next(iter(jobs))}/round"
    keys = {step: str(place % width) for place, step in enumerate(jobs)}
    targets = {} if ctx.has_step(name) else _targets(group, jobs)

    def plan() -> tuple[float, list[str]]:
        """A message from journal format 2 may have begun on its tasks singly."""
        begun = {step for step in jobs if ctx.has_step(f"{step}/sent/0") or ctx.has_step(step)}
        return ctx.message.sent_at, [step for step in targets if step not in begun]

    def call(step: str) -> Envelope:
        task, to = jobs[step], targets.get(step) or group.spawn_helper(jobs[step])
        to = check_address(to) if isinstance(task.to, str) else addresses.address(to, keys[step])
        options = options_of(ctx, f"{step}/sent/0", labels[step])
        return build_envelope(to, task._kind_name, task.payload, options, ctx.now())

    life, joined = ctx.step(f"{name}/begun", plan, keep_state=False)
    endings: dict[str, TaskResult] = {}
    for step, outcome in zip(joined, _outcomes(ctx, name, lambda: list(map(call, joined))), strict=True):
        if (ending := _ending_of(outcome, life)).reason in _NOT_FINAL:
            ctx.step(f"{step}/sent/0", partial(tuple, (life, outcome.id)), keep_state=False)
        else:
            endings[step] = ending
    rest = [step for step in jobs if step not in endings]
    for step in rest:
        group.send(step, jobs[step], key=keys[step], halts=HALTS, label=labels[step])
    endings.update(zip(rest, group.finish(), strict=True))
    return [endings[step] for step in jobs]


def _targets(group: TaskGroup, jobs: dict[str, Task]) -> dict[str, str]:
    """The name of each task's child, unless that is a helper which cannot be added."""
    helpers: dict[int, str] = {}
    for task in {id(task.to): task for task in jobs.values()}.values():
        with contextlib.suppress(ChildError):
            helpers[id(task.to)] = task.to if isinstance(task.to, str) else group.spawn_helper(task)
    return {step: helpers[id(task.to)] for step, task in jobs.items() if id(task.to) in helpers}


def _outcomes(ctx: Context, step: str, make_calls: Callable[[], list[Envelope]]) -> list[Outcome]:
    """The handler keeps its process and its place in the order, unless all that it waits for is parked."""
    work, sender = ctx._work("step"), ctx._sender
    if (outcomes := joining.stored(work, step)) is not None:
        return outcomes
    request = sender.join(work, step, make_calls(), holds=True)
    while (join := joining.read(work, step, ctx._ask(request))).outcomes is None:
        if join.is_parked:
            signal = frames.join_signal(work.envelope.id, step)
            raise Park("the work that it delegated is parked", until=signal, after_s=RECHECK_PARKED_S)
        cancelling.check()
        request = frames.Join(work.envelope.id, step, [])
        try:
            sender.connect().requests.outcome(join.last_missing, sender.limit(CHECK_S))
        except CallTimeout:
            ctx.sleep(0.001, WAITING)  # notices a stop, or the deadline
    limits_of(ctx).is_fresh = False
    return join.outcomes


def _ending_of(outcome: Outcome, life: float) -> TaskResult:
    if outcome.failure is None:
        return TaskResult(data=outcome.reply, life=life)
    error = outcome.failure.as_error(outcome.id)
    failure = shorten(error.remote_text or str(error), FAILURE_CHARS)
    return TaskResult(reason=reason_of(error), failure=failure, life=life)
