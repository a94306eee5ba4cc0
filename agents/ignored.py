"""Attributes that other frameworks read and that an `Agent` does not, which would be ignored in silence."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Iterator
from types import CodeType
from typing import Any

from bulkheads import InvalidSpec, handlers

from .settings import AgentSettings
from .tools.toolbox import is_tool_list, toolbox_of

_MENDS = {
    "instructions": "Call it `system`.",
    "system_prompt": "Call it `system`.",
    "tools": "Make it a list of plain functions, or each tool a method with @tool.",
    "temperature": "If the model takes one, put it in `request_options`. `effort` sets how hard it thinks.",
}


def refuse_ignored(agent: Any, base: type) -> None:
    cls, box = type(agent), toolbox_of(type(agent))
    for name, mend in _MENDS.items():
        if not any(name in vars(owner) for owner in (agent, *cls.__mro__) if owner is not AgentSettings):
            continue
        value, offered = inspect.getattr_static(agent, name), {*handlers(cls), *box.methods, *box.subagents}
        if name == "tools" and is_tool_list(value):
            continue
        if value is None or name in offered or (isinstance(value, str) and value.strip() in agent.system):
            continue
        members = (member for own in cls.__mro__ if own not in base.__mro__ for member in vars(own).values())
        if not any(_reads(code, name) for member in members for code in _codes_of(member)):
            what = "a list of functions" if name == "tools" else "a setting"
            raise InvalidSpec(f"{cls.__name__}.{name} is not {what}, and nothing reads it. {mend}")


def _codes_of(member: Any) -> Iterator[CodeType]:
    """Of a method, a property or a cached property, through its decorators, and of the functions it calls."""
    if inspect.isfunction(member):
        yield member.__code__
        helpers = (member.__globals__.get(name) for name in member.__code__.co_names)
        yield from (helper.__code__ for helper in helpers if inspect.isfunction(helper))
    for name in ("fget", "func", "__wrapped__"):
        if hasattr(type(member), "__get__") and callable(inner := getattr(member, name, None)):
            yield from _codes_of(inner)


def _reads(code: CodeType, name: str) -> bool:
    """As an attribute, or by its name as `getattr` or a format string takes it."""
    loads = (each for each in dis.get_instructions(code) if each.opname.startswith("LOAD_"))
    if any(each.argval == name and "FAST" not in each.opname for each in loads):
        return True
    if any(isinstance(text, str) and f".{name}}}" in text for text in code.co_consts):
        return True
    return any(_reads(inner, name) for inner in code.co_consts if isinstance(inner, CodeType))
