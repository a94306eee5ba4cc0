"""Tasks for other actors, alone or in groups. Each is a step, and its parent sees only how it ended."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import inspect
import pkgutil
import typing
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal

from pydantic import TypeAdapter

from bulkheads import (
    Actor,
    CallFailed,
    CallTimeout,
    Child,
    ChildError,
    InvalidSpec,
    Park,
    Reply,
    Retry,
    handlers,
)

from .errors import DelegationFailed
from .settings import AgentSettings
from .text import digest, shorten
from .tools import Arguments, definition

if TYPE_CHECKING:
    from .agent import Agent

Target = type[Actor] | Child | str
Kind = Callable[..., Any] | str | None
Strategy = Literal["one_for_one", "one_for_all", "rest_for_one"]

_WAITING = "it is waiting for work that it delegated"
_FAILURE_CHARS = 300
_PARKED_CHECK_S = 0.5
_RECHECK_PARKED_S = 3600.0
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


@dataclass(frozen=True)
class Task:
    """Work for `to`: the name of a listed child, or a class or a `Child` to run in a process of its own.

    `kind` is the handler, which a class with only one need not be told. If `payload` is a function, the
    task waits for those before it in its group, and the function makes its payload from `Earlier`.
    """

    to: Target
    payload: Any = None
    _: KW_ONLY
    kind: Kind = None

    def __post_init__(self) -> None:
        is_class = isinstance(self.to, type) and issubclass(self.to, Actor)
        if not (is_class or isinstance(self.to, Child | str)):
            raise InvalidSpec(f"A task goes to an actor class, a Child or a name, not to {self.to!r:.80}.")

    @property
    def helper_class(self) -> type | None:
        """None for a listed child."""
        if isinstance(self.to, str):
            return None
        found = self.to.actor if isinstance(self.to, Child) else self.to
        cls: type = pkgutil.resolve_name(found) if isinstance(found, str) else found
        if any("state" in inspect.get_annotations(base) for base in cls.__mro__):
            raise InvalidSpec(f"{self.name} keeps state, so list it in the tree and delegate to its name.")
        return cls

    @property
    def handler(self) -> Callable[..., Any] | str:
        cls = self.helper_class
        if callable(self.kind) or cls is None:
            return self.kind or "run"
        found = handlers(cls)
        if self.kind in found or (self.kind is None and len(found) == 1):
            return found[self.kind or next(iter(found))]
        raise InvalidSpec(f"{cls.__name__} has the handlers {sorted(found)}. Name one of them with kind=.")

    @property
    def name(self) -> str:
        if isinstance(self.to, Child):
            return self.to.name
        return self.to if isinstance(self.to, str) else self.to.__name__


@dataclass
class Ending:
    """How a task ended. Steps store it, so it stays here, and new fields have defaults."""

    value: Any = None
    reason: str = ""
    failure: str = ""
    life: float = 0.0
    """The parent message's `sent_at`, which is new when its dead letter is retried."""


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
            for place, ending in zip(ready, Wave(agent, jobs).finish(), strict=True):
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


class Wave:
    """Tasks that run side by side, each under the name of its step. Making it sends them.

    The step's name is also the idempotency key, so after a kill the parent rejoins what it had sent.
    """

    def __init__(self, agent: Agent, jobs: dict[str, Task]) -> None:
        self._agent = agent
        self._ctx = ctx = agent.ctx
        self._steps = list(jobs)
        self._waiting: dict[Reply[Any], str] = {}
        for place, (step, task) in enumerate(jobs.items()):
            if ctx.has_step(step):
                continue
            kind = task.handler
            try:
                to = (
                    ctx.ref(task.to)
                    if isinstance(task.to, str)
                    else ctx.spawn(self._helper(task, place), now=True)
                )
            except ChildError as error:
                self._store(step, Ending(reason=error.reason, failure=str(error)))
                continue
            key = f"{ctx.message.id}/{step}"
            reply = to.submit(
                kind if isinstance(kind, str) else kind.__name__, task.payload, idempotency_key=key
            )
            self._waiting[reply] = step

    def finish(self) -> list[Ending]:
        while self._waiting:
            done, _ = concurrent.futures.wait(self._waiting, _PARKED_CHECK_S, "FIRST_COMPLETED")
            for reply in [reply for reply in self._waiting if reply in done]:
                self._store(self._waiting.pop(reply), _ending_of(reply))
            if not done:
                self._ctx.sleep(0.001, _WAITING)  # notices a stop
            if not done and all(self._ctx.is_parked(reply.message_id) for reply in self._waiting):
                first = next(iter(self._waiting)).message_id
                raise Park("the work that it delegated is parked", until=first, after_s=_RECHECK_PARKED_S)
        return [self._ctx.step(step, Ending) for step in self._steps]

    def _store(self, step: str, ending: Ending) -> None:
        ending.failure, ending.life = shorten(ending.failure, _FAILURE_CHARS), self._ctx.message.sent_at
        self._ctx.step(step, lambda: ending)

    def _helper(self, task: Task, place: int) -> Child:
        """It lasts until the parent's message ends. Later waves use it again, each with a fresh context."""
        agent, to = self._agent, task.to
        child = to if isinstance(to, Child) else Child(task.name, to, restart="transient")
        if (cls := task.helper_class) and issubclass(cls, AgentSettings):
            if not agent.max_depth:
                raise ChildError("sub-agents are nested as deep as max_depth allows", "too_deep")
            depth = min(agent.max_depth - 1, child.args.get("max_depth", cls.max_depth))
            args = _inherited(agent, child, cls) | dict(child.args) | {"max_depth": depth}
            child = dataclasses.replace(child, args=args)
        own = digest(self._ctx.message.id, child.actor_path, child.args)[:12]
        return dataclasses.replace(child, name=f"{child.name:.100}-{own}-{place % agent.max_parallel}")


def _inherited(parent: Agent, child: Child, cls: type) -> dict[str, Any]:
    """What a sub-agent does not set is its parent's, so that its task goes to no other provider unasked."""
    bases = [base for base in cls.__mro__ if base is not AgentSettings]
    own = {*child.args, *(name for base in bases for name in vars(base))}
    args: dict[str, Any] = {"label": f"{parent._usage_name}/{child.name}"}
    args["workspace"] = str(parent.workspace or parent.ctx.workspace)
    for together in (("base_url", "api_key_env"), ("model", "price"), ("budget",)):
        if own.isdisjoint(together):
            args |= {name: getattr(parent, name) for name in together}
    if "base_url" not in own:
        args["base_url"] = parent.base_url
    return {name: value for name, value in args.items() if name not in own}


def _ending_of(reply: Reply[Any]) -> Ending:
    try:
        return Ending(reply.result())
    except CallFailed as error:
        return Ending(reason=error.reason, failure=error.remote_text or str(error))
    except CallTimeout:
        # The parent's deadline is near. Its tasks go on, and its next run waits for them again.
        raise Retry(_WAITING, after_s=0, charge=False, reason="waiting") from None
