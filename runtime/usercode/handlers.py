"""`@handler` and `@upgrades`, and how to find what they have marked."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypedDict, TypeVar, Unpack, overload

from ...protocols import checks
from ...protocols.errors import InvalidSpec, suggest
from ...protocols.policies import Policy
from ...protocols.specs import Child

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)

MARK = "__bulkheads_handler__"
SHARED_TWIN = "_bulkheads_shared_twin"
"""On a plain handler of ours: an async function that takes its place under `concurrency`."""
PLACE = "__bulkheads_place__"
"""Of a handler's method: its class and its kind, which neither an override nor a wrapper knows itself."""
UPGRADES = "__bulkheads_upgrades__"
MAX_BATCH = 100_000
_MAX_DECORATORS = 32


Errors = type[Exception] | tuple[type[Exception], ...] | list[type[Exception]]


@dataclass(frozen=True)
class HandlerOptions:
    batch_size: int | None
    batch_wait_s: float
    any_kind: bool
    policy: dict[str, Any]
    """What it has in place of its child's settings."""
    retry_on: tuple[type[Exception], ...]
    reject_on: tuple[type[Exception], ...]


class Options(TypedDict, total=False):
    batch_size: int | None
    batch_wait_s: float
    any_kind: bool
    max_attempts: int
    timeout_s: float | None
    retry_backoff_s: float | None
    max_retry_backoff_s: float
    retry_jitter: float
    retry_on: Errors
    reject_on: Errors


def _errors(value: Any) -> tuple[type[Exception], ...]:
    found = tuple(value) if isinstance(value, list | tuple) else (value,)
    if not all(isinstance(each, type) and issubclass(each, Exception) for each in found):
        raise checks.InvalidValue("must be exception classes, such as (ConnectionError, TimeoutError).")
    return found


_SETTINGS = {name: name for name in Policy.__struct_fields__ if name != "handler_timeout_s"}
_SETTINGS["timeout_s"] = "handler_timeout_s"
_RULES = {option: Child._RULES[setting] for option, setting in _SETTINGS.items()} | {
    "batch_size": checks.optional(checks.whole(1, MAX_BATCH)),
    "batch_wait_s": checks.amount(zero=True),
    "any_kind": bool,
    "retry_on": _errors,
    "reject_on": _errors,
}


@overload
def handler(method: F, /) -> F: ...
@overload
def handler(**options: Unpack[Options]) -> Callable[[F], F]: ...
def handler(method: Any = None, /, **options: Any) -> Any:
    """Make a method handle the messages that have its name as their kind. Its annotations are the schema.

    With `batch_size` it takes a list of up to that many payloads, gathered for at most `batch_wait_s`.
    It returns None, or a list with a reply, a `Reject` or a `Retry` for each.
    With `any_kind` it also takes every kind that has no handler of its own.
    An exception in `retry_on` counts as `Retry`, and one in `reject_on` as `Reject`.
    The other options take the place of the child's settings.
    """
    marked = _checked(options)

    def mark(function: F) -> F:
        if not callable(function) or isinstance(function, type | staticmethod):
            raise InvalidSpec(f"@handler goes on a method that takes self, not on {function!r}.")
        setattr(function, MARK, marked)
        return function

    return mark if method is None else mark(method)


def _checked(given: dict[str, Any]) -> HandlerOptions:
    for key, value in given.items():
        if key not in _RULES:
            raise InvalidSpec(f"@handler: {key!r} is not an option. {suggest(key, _RULES)}")
        try:
            given[key] = _RULES[key](value)
        except checks.InvalidValue as wrong:
            raise InvalidSpec(f"@handler: {key} = {value!r} {wrong}") from None
    options = HandlerOptions(
        given.get("batch_size"),
        float(given.get("batch_wait_s", 0.05)),
        given.get("any_kind", False),
        {setting: given[option] for option, setting in _SETTINGS.items() if option in given},
        given.get("retry_on", ()),
        given.get("reject_on", ()),
    )
    if options.any_kind and options.batch_size:
        raise InvalidSpec("@handler: a batch is of one kind, so any_kind and batch_size do not go together.")
    for both in set(options.retry_on) & set(options.reject_on):
        raise InvalidSpec(f"@handler: {both.__name__} is in both retry_on and reject_on. Choose one.")
    return options


def upgrades(*steps: Callable[[Any], Any]) -> Callable[[C], C]:
    """Give a payload or state class a schema version: one more than the number of steps.

    The first step turns the plain data of version 1 into that of version 2, and so on. Only ever add steps.
    """
    if not steps or not all(callable(step) and not isinstance(step, type) for step in steps):
        raise InvalidSpec("@upgrades takes one function for each change, as in @upgrades(v1_to_v2).")

    def mark(cls: C) -> C:
        setattr(cls, UPGRADES, steps)
        return cls

    return mark


def handlers(cls: type) -> dict[str, Callable[..., Any]]:
    """An actor class's handlers, by kind. For an override that is not marked, the method that is."""
    return {
        name: marked
        for base in reversed(cls.__mro__)
        for name, member in vars(base).items()
        if (marked := marked_in(member, name))
    }


def marked_in(member: Any, name: str | None) -> Callable[..., Any] | None:
    marked = (each for each in layers_of(member, name) if inspect.getattr_static(each, MARK, None))
    return next(marked, None)


def layers_of(method: Any, name: str | None) -> Iterator[Any]:
    """A method, and each function that decorators have wrapped in it, outermost first.

    A wrapper made without `functools.wraps` is known by its closure, which holds the function of that `name`.
    """
    for _ in range(_MAX_DECORATORS):
        yield method
        if inspect.getattr_static(method, "__wrapped__", None) is not None:
            inner = method.__wrapped__
        else:
            inner = next((each for each in _held_by(method, _MAX_DECORATORS) if _leads_to(each, name)), None)
        if (method := inner) is None:
            return


def _held_by(function: Any, depth: int) -> Iterator[Any]:
    for cell in function.__closure__ or () if inspect.isfunction(function) and depth else ():
        with contextlib.suppress(ValueError):  # the cell is empty
            if inspect.isfunction(held := cell.cell_contents) and held is not function:
                yield held


def _leads_to(function: Any, name: str | None, depth: int = 4) -> bool:
    if function.__name__ == name or (name is None and hasattr(function, MARK)):
        return True
    return any(_leads_to(each, name, depth - 1) for each in _held_by(function, depth))


def place_of(method: Any) -> tuple[type | None, str] | None:
    """The class and the kind of a handler that is given as its method. None if it is no handler."""
    method = getattr(method, "__func__", method)
    if (place := getattr(method, PLACE, None)) is None and (marked := marked_in(method, None)):
        return getattr(marked, PLACE, (None, marked.__name__))
    return place
