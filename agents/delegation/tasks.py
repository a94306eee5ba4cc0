"""Tasks that a handler gives to other actors. Each is a step, and the handler sees only how it ended."""

from __future__ import annotations

import concurrent.futures
import dataclasses
import itertools
import pkgutil
import re
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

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

from ...protocols import addresses, codec
from ...protocols.specs import DEFAULT_SHUTDOWN_S
from ...runtime.client.envelopes import CallOptions, kind_of
from ...runtime.client.replies import Unread
from ...runtime.usercode.annotations import is_annotated
from .. import cancelling
from ..errors import reason_of
from ..limits import limits_of
from ..settings import PARENTS_CLIENT, SUB_AGENT_RESULT_TOKENS, AgentSettings, inheritable, usage_name
from ..text import digest, shorten, steady

Target = type[Actor] | Child | str
Kind = Callable[..., Any] | str | None

STEPS_PER_TASK = 2

_INHERITED = ("base_url", "api_key_env", "model", "price", "budget")
_INHERITED_IF_SET = ("provider", "sdk_client", "request_options", "batch_api")
WAITING = "it is waiting for work that it delegated"
FAILURE_CHARS = 300
CHECK_S = 0.5
RECHECK_PARKED_S = 3600.0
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
    def _helper_class(self) -> type | None:
        """None for a listed child."""
        if isinstance(self.to, str):
            return None
        found = self.to.actor if isinstance(self.to, Child) else self.to
        cls: type = pkgutil.resolve_name(found) if isinstance(found, str) else found
        if is_annotated(cls, "state"):
            raise InvalidSpec(f"{self._name} keeps state, so list it in the tree and delegate to its name.")
        return cls

    @property
    def _child(self) -> Child:
        return self.to if isinstance(self.to, Child) else Child(self._name, self.to)

    @property
    def _handler(self) -> Callable[..., Any] | str:
        cls = self._helper_class
        return only_handler(cls, self.kind) if cls else self.kind or "run"

    @property
    def _kind_name(self) -> str:
        handler = self.kind or self._handler
        return handler if isinstance(handler, str) else kind_of(handler)

    @property
    def _name(self) -> str:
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
class TaskResult:
    """How a task ended. Steps store it, so it stays here, and new fields have defaults."""

    value: Any = None
    """The result as plain data, in steps that were stored without `data`."""
    reason: str = ""
    failure: str = ""
    life: float = 0.0
    """The parent message's `sent_at`, which is new when its dead letter is retried."""
    duration_s: float = 0.0
    data: bytes | None = None

    @property
    def result(self) -> Any:
        """Still encoded, so that it keeps classes that only its next receiver may have."""
        return self.value if self.data is None else codec.Encoded(self.data)


@dataclass
class _StartedTask:
    step: str
    to: Ref
    task: Task
    timeout_s: float | None
    halts: Collection[str]
    label: str | None
    sends: int = 0
    is_stale: bool = False
    """It was sent in an earlier life, and had no dead letter to retry."""


class TaskGroup:
    """A task's step is also its idempotency key, so after a kill the handler rejoins what it had sent.

    A task that is halted has ended only for this life of the message. When the message's dead letter is
    retried, so is that of each task that has no ending, which then goes on from where it was.

    `agent` is the parent whose settings helpers take. `waited` holds how long each task has been waited
    for, across runs of the handler: a stopped node and a parked task use none of its time.
    """

    def __init__(
        self,
        ctx: Context,
        agent: AgentSettings | None = None,
        waited: dict[str, float] | None = None,
        max_parallel: int = 1,
    ) -> None:
        self._ctx = ctx
        self._agent = agent
        self._waited = {} if waited is None else waited
        self._max_parallel = max_parallel
        self._life = ctx.message.sent_at
        self._steps: list[str] = []
        self._waiting: dict[Reply[Any], _StartedTask] = {}

    def send(
        self,
        step: str,
        task: Task,
        *,
        key: str,
        timeout_s: float | None = None,
        halts: Collection[str] = (),
        role: str | None = None,
        label: str | None = None,
    ) -> None:
        """Tasks for one kind of helper run side by side if their keys differ. `halts` are reasons.

        Each `role` has a helper of its own, which stays the same one when its settings are changed.
        """
        ctx = self._ctx
        self._steps.append(step)
        if ctx.has_step(step) or ctx.has_step(self._halt(step)):
            return
        try:
            to = ctx.ref(task.to) if isinstance(task.to, str) else ctx.ref(self.spawn_helper(task, role), key)
        except ChildError as error:
            self._store(step, TaskResult(reason=error.reason, failure=str(error)))
            return
        started = _StartedTask(step, to, task, timeout_s, halts, label)
        while ctx.has_step(f"{step}/sent/{started.sends + 1}"):
            started.sends += 1
        self._submit(started)

    def ending(self, step: str) -> TaskResult | None:
        """None while the task is under way."""
        stored = next(filter(self._ctx.has_step, (step, self._halt(step))), None)
        return self._ctx.step(stored, TaskResult) if stored else None

    def finish(self) -> list[TaskResult]:
        while self._waiting:
            self.wait()
        return [ending for step in self._steps if (ending := self.ending(step))]

    def wait(self, parks: Sequence[Park] = ()) -> None:
        """Until a task ends. If all that it waits for is parked, `parks` included, the message parks too."""
        ctx, count = self._ctx, len(self._waiting)
        if parks and not count:
            raise _together(parks)
        while self._waiting and len(self._waiting) == count:
            cancelling.check()
            began = time.monotonic()
            done, _ = concurrent.futures.wait(self._waiting, CHECK_S, "FIRST_COMPLETED")
            parked = [] if done else [reply for reply in self._waiting if ctx.is_parked(reply.message_id)]
            for reply in [reply for reply in self._waiting if reply not in parked]:
                self._review(reply, reply in done, time.monotonic() - began)
            if len(parked) == count:
                why = "the work that it delegated is parked"
                raise _together([*parks, *(Park(why, until=reply.message_id) for reply in parked)])
            if not done:
                ctx.sleep(0.001, WAITING)  # notices a stop
            if parks:  # the caller looks whether one has been answered
                return

    def cancel(self) -> None:
        """All that is under way. If the message's dead letter is retried, these go on with it."""
        for reply in self._waiting:
            self._ctx.cancel(reply.message_id)

    def _halt(self, step: str) -> str:
        return f"{step}/halted/{self._life}"

    def _submit(self, started: _StartedTask) -> None:
        ctx, task, sent = self._ctx, started.task, f"{started.step}/sent/{started.sends}"
        life, message_id = ctx.step(sent, lambda: (0.0, "")) if ctx.has_step(sent) else (self._life, "")
        started.is_stale = life != self._life and not ctx.step(
            f"{sent}/{self._life}", lambda: ctx.retry_dead_letter(message_id), keep_state=False
        )
        reply = started.to.submit(
            Unread(task._kind_name), task.payload, **options_of(ctx, sent, started.label)
        )
        ctx.step(sent, lambda: (self._life, reply.message_id), keep_state=False)
        self._waiting[reply] = started

    def _review(self, reply: Reply[Any], is_done: bool, more_s: float) -> None:
        started = self._waiting[reply]
        timeout_s = started.timeout_s
        waited_s = self._waited[reply.message_id] = self._waited.get(reply.message_id, 0.0) + more_s
        if len(self._waited) > _MAX_TIMED:
            del self._waited[next(iter(self._waited))]
        if is_done:
            ending = _ending_of(reply)
        elif timeout_s is not None and waited_s >= timeout_s:
            self._ctx.cancel(reply.message_id)
            ending = TaskResult(reason="timeout", failure=f"it gave no result within timeout_s={timeout_s:g}")
        else:
            return
        del self._waiting[reply]
        ending.duration_s = self._waited.pop(reply.message_id, waited_s)
        if ending.reason not in started.halts:
            self._store(started.step, ending)
        elif started.is_stale:  # its letter was purged, and its key would only ever give the old failure
            started.sends += 1
            self._submit(started)
        else:
            self._store(self._halt(started.step), ending)

    def _store(self, step: str, ending: TaskResult) -> None:
        ending.failure, ending.life = shorten(ending.failure, FAILURE_CHARS), self._life
        self._ctx.step(step, lambda: ending)
        limits_of(self._ctx).is_fresh = False

    def message_of(self, step: str) -> str:
        """The id of the message that last carried this task, or "" if none did."""
        sent = itertools.takewhile(
            self._ctx.has_step, (f"{step}/sent/{sends}" for sends in itertools.count())
        )
        return next((self._ctx.step(last, lambda: (0.0, ""))[1] for last in list(sent)[-1:]), "")

    def address_of(self, task: Task, key: str, role: str | None, owner: str = "") -> str:
        """`owner` is the message that gave the task, if that is not this one."""
        if isinstance(task.to, str):
            return task.to
        # Not named for what it inherits, which may be just what is mended before a halted task goes on.
        child = task._child
        what = (role, child._actor_path) if role else dataclasses.replace(child, actor=child._actor_path)
        return addresses.address(
            f"{child.name:.100}-{digest(owner or self._ctx.message.id, steady(what))[:12]}", key
        )

    def spawn_helper(self, task: Task, role: str | None = None) -> str:
        """It is listed until the message ends. It is keyed, so it has a process only while it works."""
        child = task._child
        name, args = addresses.child_of(self.address_of(task, "0", role)), dict(child.args)
        if (cls := task._helper_class) and issubclass(cls, AgentSettings):
            args["_inherited"] = self._inherited(child, cls)
        is_default = child.shutdown_s == DEFAULT_SHUTDOWN_S
        child = dataclasses.replace(
            child,
            shutdown_s=self._ctx._sender.spec.shutdown_s if is_default else child.shutdown_s,
            name=name,
            args=args,
            replicas=1,
            keyed=True,
            max_live=self._max_parallel,
            idle_s=_HELPER_IDLE_S,
        )
        try:
            self._ctx.spawn(child, now=True)
        except ChildError as error:
            if error.reason != "already_started":  # the parent's settings have changed since it began
                raise
        return name

    def _inherited(self, child: Child, cls: type) -> dict[str, Any]:
        """What a sub-agent does not set is its parent's, so that it goes to no other provider unasked."""
        offered: dict[str, Any] = {}
        if (parent := self._agent) is None:
            label = given_name(self._ctx.name)
        elif not parent.max_depth:
            raise ChildError("sub-agents are nested as deep as max_depth allows", "too_deep")
        else:
            label, offered = (
                usage_name(parent, self._ctx),
                {name: getattr(parent, name) for name in _INHERITED},
            )
            for name in _INHERITED_IF_SET:
                if (value := getattr(parent, name)) != getattr(AgentSettings, name):
                    offered[name] = (
                        PARENTS_CLIENT if name == "sdk_client" and type(value) is not str else value
                    )
            offered["max_result_tokens"] = SUB_AGENT_RESULT_TOKENS
            offered["workspace"] = str(parent.workspace or self._ctx.workspace)
        bases = [base for base in cls.__mro__ if base is not AgentSettings]
        own = {*child.args, *(name for base in bases for name in vars(base))}
        provider = child.args.get("provider", cls.provider)  # type: ignore[attr-defined]
        inherited = inheritable(offered | {"label": f"{label}/{child.name}"}, own, provider)
        return inherited | {"max_depth": parent.max_depth - 1} if parent else inherited


def options_of(ctx: Context, sent: str, label: str | None) -> CallOptions:
    shown = "".join(filter(str.isprintable, label or ""))[:255]
    return {"idempotency_key": f"{ctx.message.id}/{sent}", "label": shown or None}


def given_name(address: str) -> str:
    """Without a key, or the digest that makes a helper's name its message's own."""
    return re.sub(r"-[0-9a-f]{12}$", "", address.partition("/")[0])


def _together(parks: Sequence[Park]) -> Park:
    """A message is parked until one signal, so it looks now and then for the others."""
    waits_s = [park.after_s or RECHECK_PARKED_S for park in parks] + [_RECHECK_SEVERAL_S] * (len(parks) > 1)
    return Park(str(parks[0]), until=parks[0].until, after_s=min(waits_s))


def _ending_of(reply: Reply[Any]) -> TaskResult:
    try:
        return TaskResult(data=reply.result().data)
    except CallFailed as error:
        return TaskResult(reason=reason_of(error), failure=error.remote_text or str(error))
    except CallTimeout:
        # The parent's deadline is near. Its tasks go on, and its next run waits for them again.
        raise Retry(WAITING, after_s=0, charge=False, reason="waiting") from None
