"""`Workflow`: the actor that takes each message through a list of stages."""

from __future__ import annotations

import contextlib
import logging
import pkgutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar

from bulkheads import Actor, CallFailed, CallTimeout, Child, InvalidSpec, Reject, handler

from ...protocols import codec
from ..delegation.tasks import Task, TaskGroup, given_name
from ..errors import WorkflowFailed, drop_own_frames
from .config import nearest, read_stages
from .messages import RunReport
from .plan import WHOLE, Plan, plans_of
from .run import WorkflowRun
from .stages import Stage, Step, walk
from .tuning import settings_of, tuned

log = logging.getLogger("bulkheads.agents")

_OBSERVER_WAIT_S = 10


class Workflow(Actor):
    """Set `stages` in a subclass, or in the `args` of a TOML entry. Send it `run`, or a subset's name.

    One process takes one run at a time, but for parked ones. `replicas` or `concurrency` gives more.
    """

    __settings__: ClassVar[tuple[str, ...]] = ("stages", "subsets", "observer")

    stages: Sequence[Step | Mapping[str, Any]] = ()
    subsets: Mapping[str, Sequence[str]] = {}
    observer: str | None = None

    @classmethod
    def __preload__(cls) -> None:
        """What its stages' actors need is loaded ahead too."""
        with contextlib.suppress(Exception):  # what is wrong with them is said at the start
            for stage in walk(read_stages(cls.stages)):
                if isinstance(stage, Stage) and (helper := Task(stage.to)._helper_class) is not cls:
                    getattr(helper, "__preload__", lambda: None)()

    @classmethod
    def __named_actors__(cls, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        if isinstance(observer := args.get("observer", cls.observer), str):
            yield "observer", observer
        for stage in walk(read_stages(args.get("stages", cls.stages))):
            if isinstance(stage, Stage) and isinstance(stage.to, str):
                yield f"the stage {stage.name!r}", stage.to

    def __ready__(self) -> None:
        self.__plans = plans_of(self.stages, self.subsets, self.__class_of)
        self.__waited: dict[str, float] = {}
        if self.observer is not None:
            self.__class_of(self.observer)

    def __class_of(self, name: str) -> type | None:
        status = self.ctx.status(name.partition("/")[0])
        if status and status.kind == "remote":
            return None
        if status is None or status.actor is None:
            raise InvalidSpec(f"no actor is named {name!r}. List it in the tree.")
        return importable(status.actor)

    @handler(any_kind=True)
    def run(self, request: Any) -> Any:
        ctx, kind = self.ctx, self.ctx.message.kind
        if (plan := self.__plans.get(kind)) is None:
            raise Reject(
                f"{ctx.name!r} has no subset {kind!r}. {nearest(kind, self.__plans)}", reason="no_handler"
            )
        # A dead letter that is retried has a new `sent_at`, and so takes up what has changed since.
        life = ctx.message.sent_at
        changes = ctx.step(f"settings:{life}", lambda: self.__tell("settings", self.__name) or {})
        task_group = TaskGroup(ctx, waited=self.__waited)
        run = WorkflowRun(ctx, task_group, plan, changes)

        def report() -> None:
            settings = {
                k: v
                for stage in walk(self.__plans[WHOLE].stages)
                for k, v in settings_of(tuned(stage, changes)).items()
            }
            told = RunReport(
                workflow=self.__name, message_id=ctx.message.id, stages=run.reports, settings=settings
            )
            self.__tell("observe", told, key=f"{ctx.message.id}/{life}")

        # An override of this method may read or change the request and the result, as plain data.
        is_own = type(self).run is Workflow.run
        try:
            result = run.finish(codec.Encoded(ctx._work("message").envelope.payload) if is_own else request)
        except WorkflowFailed as error:
            task_group.cancel()
            report()
            drop_own_frames(error)
            raise
        report()
        return result if is_own else codec.plain(result)

    @property
    def __name(self) -> str:
        return given_name(self.ctx.name)

    def __tell(self, kind: str, payload: Any, key: str | None = None) -> Any:
        """An observer only advises, so a run goes on without one that does not answer."""
        if self.observer is None:
            return None
        try:
            return self.ctx.ref(self.observer).call(
                kind, payload, timeout_s=_OBSERVER_WAIT_S, idempotency_key=key
            )
        except (CallFailed, CallTimeout) as error:
            log.warning("The observer %r did not take %r: %s", self.observer, kind, error)
            return None


def importable(path: str) -> type | None:
    """A listed child may have its own `env` or `cwd`, without which it cannot be imported."""
    try:
        cls: type = pkgutil.resolve_name(path)
    except Exception:
        return None
    return cls


def plans_of_child(workflow: type[Workflow] | Child) -> dict[str, Plan]:
    """Without a node, so the types of listed children are not known."""
    child = workflow if isinstance(workflow, Child) else None
    cls = Task(workflow)._helper_class
    if not (cls and issubclass(cls, Workflow)):
        raise InvalidSpec(f"{Task(workflow)._name!r} is not a Workflow.")
    args = child.args if child else {}
    return plans_of(args.get("stages", cls.stages), args.get("subsets", cls.subsets), lambda _: None)
