"""An actor's object, from its class and its stored state to the end of its `on_stop`."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

from ...protocols import codec, frames
from ...protocols.policies import ANY_KIND, Policy, policy_of
from ...protocols.specs import Child
from ..actor import Actor
from ..usercode import loading
from ..usercode.handlers import SHARED_TWIN
from ..usercode.schema import check_arguments, check_class, check_schedules, take_settings
from . import log_capture
from .context import Context, current_context
from .invoker import Invoker
from .state import ActorState


class ActorClass:
    def __init__(self, spec: Child) -> None:
        self.spec = spec
        self.cls: Any = loading.resolve(spec._actor_path)
        log_capture.lower_levels()
        self.schema = check_class(spec, self.cls)
        check_schedules(spec, self.cls, is_encoded=True)
        twins = {kind: getattr(getattr(self.cls, kind), SHARED_TWIN, None) for kind in self.schema.handlers}
        self.twins = {kind: twin for kind, twin in twins.items() if twin and spec.concurrency > 1}
        self.is_async = bool(self.twins) or any(
            signature.is_async for signature in self.schema.handlers.values()
        )
        self.policies: dict[str, Policy] = {}
        if any(signature.options.policy for signature in self.schema.handlers.values()):
            for kind, signature in self.schema.handlers.items():
                self.policies[kind] = policy_of(spec, signature.options.policy)
                if signature.options.any_kind:
                    self.policies.setdefault(ANY_KIND, self.policies[kind])

    def describe(self) -> frames.Ready:
        signatures = self.schema.handlers.items()
        return frames.Ready(
            {kind: s.payload.version for kind, s in signatures if s.payload and not s.options.any_kind},
            {
                kind: frames.Batching(s.options.batch_size, s.options.batch_wait_s)
                for kind, s in signatures
                if s.options.batch_size
            },
            self.cls.on_stop is not Actor.on_stop,
            self.policies,
            bool(self.schema.middleware),
        )

    def probe(self, ctx: Context) -> None:
        """Check what can be checked of a keyed child without a key, and so without its `__init__`."""
        check_arguments(self.spec, self.cls)
        if hasattr(self.cls, "__ready__") and self.cls.__init__ is object.__init__:
            actor = self.cls.__new__(self.cls)
            actor.ctx = ctx
            self.configure(actor)
            actor.__ready__()

    def configure(self, actor: Actor) -> dict[str, Any]:
        args = {key: codec.decode_classes(data, loading.resolve) for key, data in self.spec.args.items()}
        return take_settings(actor, args)


class Instance:
    def __init__(
        self,
        of: ActorClass,
        ctx: Context,
        stored_state: bytes | None,
        wait_for: Callable[[Awaitable[Any]], Any],
    ) -> None:
        """Runs `__init__`. `wait_for` runs what a handler returns on the event loop, from outside that."""
        self.ctx = ctx
        ctx._sender.policies = of.policies
        current_context.set(ctx)
        self.actor = actor = of.cls.__new__(of.cls)
        actor.ctx = ctx
        self.state = ctx._steps.state = state = (
            ActorState(actor, of.schema.state) if of.schema.state else None
        )
        if state:
            state.load(ctx.name, stored_state, of.schema.new_state)
        args = of.configure(actor)
        try:
            actor.__init__(**args)
        except TypeError:
            check_arguments(of.spec, of.cls)  # if that is the cause, this names the mend
            raise
        except RuntimeError as error:
            if error.args == ("no running event loop",):
                error.args = (f"{error}. __init__ has none, so make that in an async handler, on first use",)
            raise
        getattr(actor, "__ready__", lambda: None)()
        if state:
            state.settle()
        self.invoker = Invoker(actor, of.schema, of.spec, ctx, wait_for)
        for kind, twin in of.twins.items():
            handler = self.invoker.handlers[kind]
            handler.method, handler.is_async = twin.__get__(actor), True
        ctx._sender.flush()
        ctx._sender.set_serving(True)

    def stop(self) -> Any:
        """It may return an awaitable."""
        self.ctx._sender.set_serving(False)
        return self.actor.on_stop()
