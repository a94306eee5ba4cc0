"""An agent's delegation: another actor as a tool, and groups of tasks under a strategy."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bulkheads import Context, Reject, Retry

from ...protocols import codec
from ...runtime.client.envelopes import kind_of
from ...runtime.usercode.schema import schema_of
from ...runtime.usercode.signatures import Signature, signature_of
from ..errors import HALTS, DelegationFailed, drop_own_frames
from ..limits import limits_of
from ..settings import AgentSettings
from ..tools.definition import Arguments, definition
from .rounds import run_round
from .tasks import STEPS_PER_TASK, Kind, Target, Task, TaskGroup, TaskResult

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]

_HOPELESS = HALTS | {"unknown_actor", "no_handler", "too_deep"}
"""A task that ends so would end so again, until somebody mends the cause."""


@dataclass(frozen=True)
class Earlier:
    """What a task's payload can be made from."""

    results: list[Any]
    """Of the tasks before it in its group."""
    failure: str | None
    """What last went wrong in the group, if this is a redo."""


class subagent:
    """Offer another agent, or any actor, as a tool: `research = subagent(Researcher)` in an agent's class."""

    def __init__(self, to: Target, *, kind: Kind = None, description: str | None = None) -> None:
        self._task = Task(to, kind=kind)
        self._description = description

    def _offer(self, name: str) -> dict[str, Any]:
        """Read the handler's annotations, which may name classes defined after the parent's."""
        handler, takes, described = self._task._handler, dict[str, tuple[Any, Any]](task=(str, ...)), ""
        if signature := _signature(self._task):
            takes = {signature.parameter: (signature.payload.annotation, ...)} if signature.payload else {}
            owner = self._task._helper_class
            described = inspect.cleandoc(handler.__doc__ or (owner.__doc__ if owner else None) or "")
        self._arguments = Arguments(name, takes)
        return definition(name, self._description or described, self._arguments.schema)

    def _task_for(self, given: Any) -> Task:
        return dataclasses.replace(self._task, payload=next(iter(self._arguments.read(given).values()), None))


def to_redo(strategy: Strategy, failed: list[int], count: int) -> Sequence[int]:
    match strategy:
        case "one_for_one":
            return failed
        case "one_for_all":
            return range(count)
        case "rest_for_one":
            return range(min(failed), count)


def delegate(
    ctx: Context,
    tasks: Sequence[Task],
    *,
    strategy: Strategy = "one_for_one",
    max_restarts: int = 2,
    name: str | None = None,
    max_parallel: int = AgentSettings.max_parallel,
) -> list[Any]:
    """`Agent.delegate` for any actor, which needs no key for it and has no settings to hand down."""
    if not isinstance(ctx, Context):
        raise TypeError(f"delegate takes self.ctx first, not {ctx!r:.80}.")
    if not (isinstance(max_parallel, int) and 1 <= max_parallel <= 256):
        raise ValueError(f"max_parallel={max_parallel!r:.80} must be a whole number from 1 to 256.")
    try:
        return run_group(Delegator(ctx, None, max_parallel), list(tasks), strategy, max_restarts, name)
    except (Reject, Retry) as error:
        drop_own_frames(error)
        raise


@dataclass
class Delegator:
    ctx: Context
    agent: AgentSettings | None
    max_parallel: int

    def send_all(self, jobs: dict[str, Task], halts: Collection[str]) -> TaskGroup:
        task_group = TaskGroup(self.ctx, self.agent, max_parallel=self.max_parallel)
        for place, (step, task) in enumerate(jobs.items()):
            task_group.send(step, task, key=str(place % self.max_parallel), halts=halts)
        return task_group

    def run_all(self, jobs: dict[str, Task], labels: Mapping[str, str]) -> list[TaskResult]:
        return run_round(self.ctx, self.agent, self.max_parallel, jobs, labels)


def run_group(
    sender: Delegator, tasks: list[Task], strategy: Strategy, max_restarts: int, name: str | None
) -> list[Any]:
    """In rounds, each of which ends before the strategy is applied, so that a replay decides the same."""
    if strategy not in typing.get_args(Strategy):
        raise ValueError(f"strategy={strategy!r} must be one of {', '.join(typing.get_args(Strategy))}.")
    sender.ctx._refuse_batch("delegate")
    limits = limits_of(sender.ctx)
    limits.take_steps(len(tasks) * STEPS_PER_TASK, f"a group of {len(tasks):,} tasks")
    work = [(task._name, task._kind_name, callable(task.payload) or task.payload) for task in tasks]
    step = limits.name("group", name or work)
    first_number, results = limits.number_tasks(len(tasks)), dict[int, Any]()
    runs, restarts, failure = [0] * len(tasks), 0, None
    while True:
        failed: dict[int, TaskResult] = {}
        while ready := _ready(tasks, results, failed):
            jobs, labels = {}, {}
            for place in ready:
                task = tasks[place]
                if callable(task.payload):
                    earlier = Earlier([results[before] for before in range(place)], failure)
                    task = dataclasses.replace(task, payload=task.payload(earlier))
                jobs[own := f"{step}/{place}/{runs[place]}"] = task
                labels[own] = f"task {first_number + place}: {task._name}"
                runs[place] += 1
            for place, ending in zip(ready, sender.run_all(jobs, labels), strict=True):
                if ending.reason:
                    failed[place] = ending
                else:
                    results[place] = _typed(tasks[place], ending.result)
        if not failed:
            return [results[place] for place in range(len(tasks))]
        # Failures from before the parent's dead letter was retried are redone, and count for nothing.
        recent = [place for place in failed if failed[place].life == sender.ctx.message.sent_at]
        hopeless = [place for place in recent if failed[place].reason in _HOPELESS]
        first = min(hopeless or recent or failed)
        failure = f"{tasks[first]._name} failed ({failed[first].reason}): {failed[first].failure}"
        restarts += bool(recent)
        if hopeless or restarts > max_restarts:
            raise DelegationFailed(failure, index=first, cause=failed[first].reason)
        for place in to_redo(strategy, sorted(failed), len(tasks)):
            results.pop(place, None)
        limits.take_steps((len(tasks) - len(results)) * STEPS_PER_TASK, f"another round, after {failure!r},")


def _ready(tasks: Sequence[Task], results: dict[int, Any], failed: dict[int, TaskResult]) -> list[int]:
    first_open = next((place for place in range(len(tasks)) if place not in results), len(tasks))
    return [
        place
        for place, task in enumerate(tasks)
        if place not in results
        and place not in failed
        and (place == first_open or not callable(task.payload))
    ]


def _signature(task: Task) -> Signature | None:
    """None for a listed child whose handler is given by name."""
    if not callable(handler := task._handler):
        return None
    known = schema_of(cls).handlers if (cls := task._helper_class) else {}
    return known.get(kind_of(handler)) or signature_of(handler)


def _typed(task: Task, value: Any) -> Any:
    signature = _signature(task)
    return signature.reply.load(codec.encode(value), 0) if signature else codec.plain(value)
