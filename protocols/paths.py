"""Why a value cannot travel, and the path to the part of it that is at fault."""

from __future__ import annotations

import dataclasses
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any


class NotRoundTrippable(Exception):
    """The value cannot travel unchanged. `path` leads to the part at fault."""

    def __init__(self, why: str, path: str = "") -> None:
        super().__init__(why)
        self.path = path


class Fields(dict[str, Any]):
    """Those of a record that has not been made."""


def is_model(value: Any) -> bool:
    return hasattr(type(value), "__pydantic_fields_set__")


def is_record_class(cls: Any) -> bool:
    """Whether it is a pydantic model or a dataclass."""
    return hasattr(cls, "__pydantic_fields_set__") or hasattr(cls, "__dataclass_fields__")


def fields_of(value: Any) -> dict[str, Any] | None:
    """The fields of a model or dataclass instance; None for any other value."""
    if is_model(value):
        held = vars(value)
        fields = {name: held[name] for name in type(value).__pydantic_fields__ if name in held}
        for name, extra in (value.__pydantic_extra__ or {}).items():
            fields.setdefault(name, extra)
        return fields
    if hasattr(type(value), "__dataclass_fields__"):
        names = (field.name for field in dataclasses.fields(value))
        return {name: getattr(value, name) for name in names if hasattr(value, name)}
    return None


def parts_of(value: Any) -> Iterator[tuple[str, Any]]:
    """What it holds, each with the step of a path that leads there."""
    if (fields := value if type(value) is Fields else fields_of(value)) is not None:
        yield from ((f".{name}", part) for name, part in fields.items())
    elif isinstance(value, Mapping):
        for key, part in value.items():
            yield f"[{key!r:.60}]", part
            yield f" (the key {key!r:.60})", key
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from ((f"[{index}]", part) for index, part in enumerate(value))


def walk(value: Any) -> Iterator[tuple[str, Any]]:
    """It and all that it holds, each with its path. It must not hold itself."""
    waiting = [("", value)]
    while waiting:
        yield (found := waiting.pop())
        waiting += [(found[0] + step, part) for step, part in parts_of(found[1])][::-1]


def path_to(wanted: Any, value: Any) -> str | None:
    """Where `value` holds that very object."""
    return next((path for path, part in walk(value) if part is wanted), None)


def path_of(location: tuple[Any, ...]) -> str:
    """From the location of a pydantic error, less the steps that only name a validator."""
    steps = (step for step in location if not str(step).startswith("function-"))
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)


def is_equal(first: Any, second: Any) -> bool:
    try:
        return first is second or bool(first == second)
    except Exception:  # arrays, for one, have no single answer
        return False
