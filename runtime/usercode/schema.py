"""Read an actor class: what its handlers take and give, its state, and the arguments of its `__init__`."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...protocols import codec
from ...protocols.envelope import NO_REPLY, UNSTATED
from ...protocols.errors import InvalidSpec, suggest
from ...protocols.policies import outlasts, policy_of
from ...protocols.specs import Child
from ..actor import Actor
from .annotations import annotation_in, bindings_of, parameters_of, substitute
from .middleware import middleware_in
from .signatures import Signature, first_line, signatures_in
from .validator import SchemaError, Validator


@dataclass(frozen=True)
class ActorSchema:
    """All that the runtime needs to know of an actor class."""

    handlers: dict[str, Signature]
    state: Validator | None
    new_state: Callable[[], Any]
    middleware: list[Any]


@functools.lru_cache(maxsize=1024)
def schema_of(cls: Any) -> ActorSchema:
    if not (isinstance(cls, type) and issubclass(cls, Actor)):
        raise InvalidSpec(f"{cls!r} is not an actor. Make it a subclass of bulkheads.Actor.")
    bindings = bindings_of(cls)
    signatures = signatures_in(cls, bindings)
    if claimed := signatures.keys() & {"ctx", "state", "on_stop"}:
        raise InvalidSpec(f"{cls.__name__}.{claimed.pop()} cannot be a handler, since Actor claims the name.")
    middleware = middleware_in(cls, signatures)
    try:
        states = (substitute(annotation_in(base, "state"), bindings.get(base, {})) for base in cls.__mro__)
        state: Any = next((found for found in states if found is not None), None)
        return ActorSchema(
            signatures, None if state is None else Validator(state, "state"), state, middleware
        )
    except Exception as error:
        raise InvalidSpec(f"{cls.__name__}.state cannot be stored: {first_line(error)}") from None


def check_class(child: Child, cls: Any) -> ActorSchema:
    """Raise `InvalidSpec` unless `cls` can be this child's actor."""
    try:
        actor_schema = schema_of(cls)
    except InvalidSpec as error:
        raise InvalidSpec(f"child {child.name!r}: {error}") from None
    if actor_schema.state and child.replicas > 1:
        raise InvalidSpec(
            f"child {child.name!r}: replicas = {child.replicas} cannot share the state that "
            f"{cls.__name__} declares. Use replicas = 1, or keep the state in another actor."
        )
    if actor_schema.state and child.concurrency > 1 and not child.keyed:
        raise InvalidSpec(
            f"child {child.name!r}: messages that run at once cannot share the state that {cls.__name__} "
            "declares. Add keyed = True, which gives each key its own, or keep the state in another actor."
        )
    for kind, signature in actor_schema.handlers.items() if child.sandbox else ():
        if outlasts(policy_of(child, signature.options.policy), child):
            raise InvalidSpec(
                f"child {child.name!r}: sandboxed code cannot give itself more time, so the timeout_s of "
                f"{kind!r} must be within the child's handler_timeout_s."
            )
    return actor_schema


def check_schedules(child: Child, cls: Any, *, is_encoded: bool) -> None:
    """So that a mistake fails the start, and not a tick in the night."""
    handlers = schema_of(cls).handlers
    fallback = next((signature for signature in handlers.values() if signature.options.any_kind), None)
    for each in child.schedules:
        where = f"child {child.name!r}: the schedule of {each.kind!r}"
        if (signature := handlers.get(each.kind, fallback)) is None:
            raise InvalidSpec(f"{where} names no handler. {suggest(each.kind, handlers)}")
        data = each.payload if is_encoded else codec.encode(each.payload)
        if data != NO_REPLY and not signature.payload:
            raise InvalidSpec(f"{where} has a payload, and that handler takes none.")
        try:
            if signature.payload and not (data == NO_REPLY and signature.default):
                signature.payload.load(data, UNSTATED)
        except SchemaError as error:
            raise InvalidSpec(f"{where} does not fit its handler: {error}") from None


def _init_parameters(cls: Any) -> list[inspect.Parameter]:
    return [] if cls.__init__ is object.__init__ else parameters_of(inspect.unwrap(cls.__init__))[1:]


def take_settings(actor: Actor, args: dict[str, Any]) -> dict[str, Any]:
    """Set the attributes that the class lists in `__settings__`. Returns the arguments of `__init__`."""
    settings = args.keys() & getattr(actor, "__settings__", ())
    for key in settings:
        setattr(actor, key, args[key])
    if settings:
        settings -= {parameter.name for parameter in _init_parameters(type(actor))}
    return {key: value for key, value in args.items() if key not in settings}


def check_arguments(child: Child, cls: type) -> None:
    """Raise `InvalidSpec` unless `__init__` and `__settings__` take this child's `args`."""
    parameters = _init_parameters(cls)
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    names += getattr(cls, "__settings__", ())
    where = f"child {child.name!r}: {cls.__name__}.__init__"
    if not any(p.kind is p.VAR_KEYWORD for p in parameters):
        for key in child.args:
            if key not in names:
                raise InvalidSpec(f"{where} has no argument {key!r}. {suggest(key, names)}")
    for p in parameters:
        if p.name in names and p.default is p.empty and p.name not in child.args:
            raise InvalidSpec(f"{where} needs the argument {p.name!r}. Add it to args.")
