"""The tools that an agent offers: its methods, its functions and its sub-agents."""

from __future__ import annotations

import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any

from bulkheads import InvalidSpec

from ..conversation.messages import Block
from ..conversation.unfinished import WITHDRAW
from ..conversation.waiting import WaitingCalls
from ..delegation.subagents import subagent
from ..settings import AgentSettings
from .definition import MARK, MethodTool
from .workspace import Workspace


class Toolbox:
    def __init__(self, cls: type, functions: tuple[Callable[..., Any], ...] = ()) -> None:
        self.methods: dict[str, MethodTool] = {}
        self.subagents: dict[str, subagent] = {}
        self.definitions: list[Block] = []
        for name in sorted(dir(cls)):  # in a steady order, as the cache and thinking blocks depend on it
            member = inspect.getattr_static(cls, name)
            if isinstance(member, subagent):
                self.subagents[name] = member
                self.definitions.append(member._offer(name))
            elif marked := _marked_method(cls, name):
                self.methods[name] = MethodTool(name, marked)
                self.definitions.append(self.methods[name].definition)
        for function in functions:
            if (name := function.__name__) in self.methods or name in self.subagents:
                raise InvalidSpec(f"two tools of {cls.__name__} are named {name}. Rename one.")
            self.methods[name] = MethodTool(name, function, is_method=False)
            self.definitions.append(self.methods[name].definition)
        for name in BUILT_IN.keys() & {*self.methods, *self.subagents}:
            raise InvalidSpec(f"{cls.__name__}.{name} has the name of a built-in tool. Rename it.")


def _marked_method(cls: type, name: str) -> Any:
    """An override is a tool if the method that it overrides is."""
    members = (vars(base).get(name) for base in cls.__mro__)
    found = next((m for m in members if inspect.isfunction(m) and hasattr(m, MARK)), None)
    return found if callable(inspect.getattr_static(cls, name)) else None


WORKSPACE_TOOLS = {name: MethodTool(name, getattr(Workspace, name)) for name in ("read_result", "write_todo")}
BUILT_IN = WORKSPACE_TOOLS | {WITHDRAW: MethodTool(WITHDRAW, WaitingCalls.withdraw_waiting_call)}
toolbox_of: Callable[[type], Toolbox] = functools.cache(Toolbox)


def toolbox_for(agent: AgentSettings) -> Toolbox:
    """Kept on the agent, since its functions may be closures of its own."""
    tools, cls = agent.tools, type(agent)
    if not (tools and is_tool_list(tools)):
        return toolbox_of(cls)
    kept: tuple[Any, Toolbox] | None = vars(agent).get("_toolbox")
    if kept is None or kept[0] != tuple(tools):
        functions = tuple(pkgutil.resolve_name(each) if isinstance(each, str) else each for each in tools)
        kept = vars(agent)["_toolbox"] = tuple(tools), Toolbox(cls, functions)
    return kept[1]


def is_tool_list(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        inspect.isroutine(each) or (isinstance(each, str) and ":" in each) for each in value
    )
