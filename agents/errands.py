"""Tasks that a handler gives to other actors. Each is a step, and the handler sees only how it ended."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import inspect
import pkgutil
import time
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any

from bulkheads import (
    Actor,
    CallFailed,
    CallTimeout,
    Child,
    ChildError,
    Context,
    InvalidSpec,
    Park,
    Ref,
    Reply,
    Retry,
    handlers,
)

from .settings import AgentSettings
from .text import digest, shorten

if TYPE_CHECKING:
    from .agent import Agent

Target = type[Actor] | Child | str
Kind = Callable[..., Any] | str | None

_WAITING = "it is waiting for work that it delegated"
_FAILURE_CHARS = 300
_CHECK_S = 0.5
_RECHECK_PARKED_S = 3600.0
_RECHECK_SEVERAL_S = 10.0
_HELPER_IDLE_S = 1.0
_MAX_TIMED = 1_000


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
        return only_handler(cls, self.kind) if cls else self.kind or "run"

    @property
    def kind_name(self) -> str:
        handler = self.kind or self.handler
        return handler if isinstance(handler, str) else handler.__name__

    @property
    def name(self) -> str:
        if isinstance(self.to, Child):
            return self.to.name
        return self.to if isinstance(self.to, str) else self.to.__name__


def only_handler(cls: type | None, kind: Kind) -> Callable[..., Any]:
    """The handler for this kind. With no kind, the class's only handler, or else its `run`."""
    if callable(kind):
        return kind
    found = handlers(cls) if cls else {}
    if (name := kind or (next(iter(found)) if len(found) == 1 else "run")) in found:
        return found[name]
    if kind and hasattr(cls, "subsets") and "run" in found:  # a workflow takes each subset as a kind
        return found["run"]
    raise InvalidSpec(f"{cls and cls.__name__} has the handlers {sorted(found)}. Name one with kind=.")


@dataclass
class Ending:
    """How a task ended. Steps store it, so it stays here, and new fields have defaults."""

    value: Any = None
    reason: str = ""
    failure: str = ""
    life: float = 0.0
    """The parent message's `sent_at`, which is new when its dead letter is retried."""
    duration_s: float = 0.0


class Errands:
    """A task's step is also its idempotency key, so after a kill the handler rejoins what it had sent.

    `agent` is the parent whose settings helpers take. `waited` holds how long each task has been waited
    for, across runs of the handler: a stopped node and a parked task use none of its time.
    """

    def __init__(
        self, ctx: Context, agent: Agent | None = None, waited: dict[str, float] | None = None
    ) -> None:
        self._ctx = ctx
        self._agent = agent
        self._waited = {} if waited is None else waited
        self._steps: list[str] = []
        self._waiting: dict[Reply[Any], tuple[str, float | None]] = {}

    def send(self, step: str, task: Task, *, key: str, timeout_s: float | None = None) -> None:
        """Tasks for one kind of helper run side by side if their keys differ."""
        ctx = self._ctx
        self._steps.append(step)
        if ctx.has_step(step):
            return
        kind = task.kind_name
        try:
            to = ctx.ref(task.to) if isinstance(task.to, str) else self._helper(task, key)
        except ChildError as error:
            self._store(step, Ending(reason=error.reason, failure=str(error)))
            return
        reply = to.submit(kind, task.payload, idempotency_key=f"{ctx.message.id}/{step}")
        self._waiting[reply] = step, timeout_s

    def finish(self) -> list[Ending]:
        while self._waiting:
            self.wait()
        return [self._ctx.step(step, Ending) for step in self._steps]

    def wait(self, parks: Sequence[Park] = ()) -> None:
        """Until a task ends. If all that it waits for is parked, `parks` included, the message parks too."""
        ctx, count = self._ctx, len(self._waiting)
        if parks and not count:
            raise _together(parks)
        while self._waiting and len(self._waiting) == count:
            began = time.monotonic()
            done, _ = concurrent.futures.wait(self._waiting, _CHECK_S, "FIRST_COMPLETED")
            parked = [] if done else [reply for reply in self._waiting if ctx.is_parked(reply.message_id)]
            for reply in [reply for reply in self._waiting if reply not in parked]:
                self._review(reply, reply in done, time.monotonic() - began)
            if len(parked) == count:
                why = "the work that it delegated is parked"
                raise _together([*parks, *(Park(why, until=reply.message_id) for reply in parked)])
            if not done:
                ctx.sleep(0.001, _WAITING)  # notices a stop

    def _review(self, reply: Reply[Any], is_done: bool, more_s: float) -> None:
        step, timeout_s = self._waiting[reply]
        waited_s = self._waited[reply.message_id] = self._waited.get(reply.message_id, 0.0) + more_s
        if len(self._waited) > _MAX_TIMED:
            del self._waited[next(iter(self._waited))]
        if is_done:
            ending = _ending_of(reply)
        elif timeout_s is not None and waited_s >= timeout_s:
            ending = Ending(reason="timeout", failure=f"it gave no result within timeout_s={timeout_s:g}")
        else:
            return
        del self._waiting[reply]
        ending.duration_s = self._waited.pop(reply.message_id, waited_s)
        self._store(step, ending)

    def _store(self, step: str, ending: Ending) -> None:
        ending.failure, ending.life = shorten(ending.failure, _FAILURE_CHARS), self._ctx.message.sent_at
        self._ctx.step(step, lambda: ending)

    def _helper(self, task: Task, key: str) -> Ref:
        """It is listed until the message ends. It is keyed, so it has a process only while it works."""
        agent, to = self._agent, task.to
        child = to if isinstance(to, Child) else Child(task.name, to)
        if (cls := task.helper_class) and issubclass(cls, AgentSettings):
            args = {"label": f"{self._ctx.name.partition('/')[0]}/{child.name}"} | dict(child.args)
            if agent:
                if not agent.max_depth:
                    raise ChildError("sub-agents are nested as deep as max_depth allows", "too_deep")
                depth = min(agent.max_depth - 1, child.args.get("max_depth", cls.max_depth))
                args = _inherited(agent, child, cls) | dict(child.args) | {"max_depth": depth}
            child = dataclasses.replace(child, args=args)
        own = digest(self._ctx.message.id, child.actor_path, child.args, child.max_attempts)[:12]
        name, live = f"{child.name:.100}-{own}", agent.max_parallel if agent else 1
        child = dataclasses.replace(
            child, name=name, replicas=1, keyed=True, max_live=live, idle_s=_HELPER_IDLE_S
        )
        self._ctx.spawn(child, now=True)
        return self._ctx.ref(name, key)


def _together(parks: Sequence[Park]) -> Park:
    """A message is parked until one signal, so it looks now and then for the others."""
    waits_s = [park.after_s or _RECHECK_PARKED_S for park in parks] + [_RECHECK_SEVERAL_S] * (len(parks) > 1)
    return Park(str(parks[0]), until=parks[0].until, after_s=min(waits_s))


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
