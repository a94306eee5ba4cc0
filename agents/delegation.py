"""An agent's delegation: another actor as a tool, and groups of tasks under a strategy."""

from __future__ import annotations

import dataclasses
import inspect
import typing
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import TypeAdapter

from .errands import Ending, Errands, Kind, Target, Task
from .errors import DelegationFailed
from .tools import Arguments, definition

if TYPE_CHECKING:
    from .agent import Agent

Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]

_HOPELESS = {
    *("provider_error", "provider_spend_limit", "provider_down", "no_price", "no_budget"),
    *("unknown_actor", "no_handler", "too_deep"),
}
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

    def offer(self, name: str) -> dict[str, Any]:
        """Read the handler's annotations, which may name classes defined after the parent's."""
        handler, takes, described = self._task.handler, dict[str, tuple[Any, Any]](task=(str, ...)), ""
        if callable(handler):
            hints = typing.get_type_hints(handler, include_extras=True)
            parameters = list(inspect.signature(handler).parameters)[1:]
            takes = {key: (hints.get(key, Any), ...) for key in parameters}
            owner = self._task.helper_class
            described = inspect.cleandoc(handler.__doc__ or (owner.__doc__ if owner else None) or "")
        self._arguments = Arguments(name, takes)
        return definition(name, self._description or described, self._arguments.schema)

    def task_for(self, given: Any) -> Task:
        return dataclasses.replace(self._task, payload=next(iter(self._arguments.read(given).values()), None))


def to_redo(strategy: Strategy, failed: list[int], count: int) -> Sequence[int]:
    match strategy:
        case "one_for_one":
            return failed
        case "one_for_all":
            return range(count)
        case "rest_for_one":
            return range(min(failed), count)


def run_group(
    agent: Agent, step: str, tasks: Sequence[Task], strategy: Strategy, max_restarts: int
) -> list[Any]:
    """In rounds, each of which ends before the strategy is applied, so that a replay decides the same."""
    results: dict[int, Any] = {}
    runs, restarts, failure = [0] * len(tasks), 0, None
    while True:
        failed: dict[int, Ending] = {}
        while ready := _ready(tasks, results, failed):
            jobs = {}
            for place in ready:
                task = tasks[place]
                if callable(task.payload):
                    earlier = Earlier([results[before] for before in range(place)], failure)
                    task = dataclasses.replace(task, payload=task.payload(earlier))
                jobs[f"{step}/{place}/{runs[place]}"] = task
                runs[place] += 1
            for place, ending in zip(ready, send_all(agent, jobs).finish(), strict=True):
                if ending.reason:
                    failed[place] = ending
                else:
                    results[place] = _typed(tasks[place], ending.value)
        if not failed:
            return [results[place] for place in range(len(tasks))]
        # Failures from before the parent's dead letter was retried are redone, and count for nothing.
        recent = [place for place in failed if failed[place].life == agent.ctx.message.sent_at]
        hopeless = [place for place in recent if failed[place].reason in _HOPELESS]
        first = min(hopeless or recent or failed)
        failure = f"{tasks[first].name} failed ({failed[first].reason}): {failed[first].failure}"
        restarts += bool(recent)
        if hopeless or restarts > max_restarts:
            raise DelegationFailed(failure, index=first, cause=failed[first].reason)
        for place in to_redo(strategy, sorted(failed), len(tasks)):
            results.pop(place, None)


def _ready(tasks: Sequence[Task], results: dict[int, Any], failed: dict[int, Ending]) -> list[int]:
    first_open = next((place for place in range(len(tasks)) if place not in results), len(tasks))
    return [
        place
        for place, task in enumerate(tasks)
        if place not in results
        and place not in failed
        and (place == first_open or not callable(task.payload))
    ]


def _typed(task: Task, value: Any) -> Any:
    if not callable(handler := task.handler):
        return value
    gives = typing.get_type_hints(handler, include_extras=True).get("return", Any)
    return TypeAdapter(gives).validate_python(value, by_alias=True, by_name=True, strict=False)


def send_all(agent: Agent, jobs: dict[str, Task]) -> Errands:
    errands = Errands(agent.ctx, agent)
    for place, (step, task) in enumerate(jobs.items()):
        errands.send(step, task, key=str(place % agent.max_parallel))
    return errands
