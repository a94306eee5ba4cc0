"""What can be set for each agent: in its class, in its `__init__`, or in its child's `args`."""

from __future__ import annotations

import functools
import typing
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, TypeAdapter, ValidationError

from bulkheads import Actor, Context, InvalidSpec

from .budget.prices import Price
from .mcp.access import accesses, check_access
from .text import problems

Count = Annotated[int, Field(ge=1, strict=True)]
Seconds = Annotated[float, Field(gt=0, lt=1e9, strict=True)]
Name = Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\s\x00-\x1f]+$")]

DEFAULT_BUDGET = "budget"
KEY_VARIABLES = {"anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"), "openai": ("OPENAI_API_KEY",)}
SUB_AGENT_RESULT_TOKENS = 4_000
PARENTS_CLIENT = "(its parent's)"
"""Stands for an `sdk_client` that cannot be passed to a sub-agent's process."""

_OF_PROVIDER = {"base_url", "api_key_env", "sdk_client", "model", "price", "request_options", "batch_api"}
_OUR_OPTIONS = (
    "model",
    "messages",
    "input",
    "system",
    "instructions",
    "tools",
    "stream",
    "max_tokens",
    "timeout",
)


class AgentSettings:
    system: str = ""
    provider: Literal["anthropic", "openai", "openai-chat", "openai-responses"] = "anthropic"
    model: Name = "claude-sonnet-5-5"
    base_url: Annotated[str, Field(pattern=r"^https?://[^\s/]\S*$")] | None = None
    api_key_env: Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")] | None = None
    sdk_client: Any = None
    request_options: Mapping[str, Any] = {}
    batch_api: bool = False
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    cache: bool = True
    todo: bool = False
    tools: Any = ()
    mcp: Sequence[str | Mapping[str, Any]] = ()

    max_tokens: Count = 16_000
    max_turns: Annotated[int, Field(ge=1, le=500, strict=True)] = 30
    max_context_tokens: Count = 200_000
    on_overflow: Literal["summary", "drop"] = "summary"
    max_result_tokens: Count | None = None
    max_tool_result_tokens: Count | None = 5_000
    max_repairs: Annotated[int, Field(ge=0, strict=True)] = 2
    max_repeats: Count = 3
    max_parallel: Annotated[int, Field(ge=1, le=256, strict=True)] = 8
    max_depth: Annotated[int, Field(ge=0, le=9, strict=True)] = 4
    stall_s: Seconds = 60
    max_outage_s: Seconds = 86_400

    budget: Name | Literal[False] = DEFAULT_BUDGET
    price: Price | None = None
    workspace: Path | None = None
    label: Annotated[str, Field(min_length=1, max_length=1000)] | None = None


NAMES = tuple(AgentSettings.__annotations__)


@functools.cache
def validators() -> dict[str, TypeAdapter[Any]]:
    hints = typing.get_type_hints(AgentSettings, include_extras=True)
    return {name: TypeAdapter(hint) for name, hint in hints.items()}


def inheritable(offered: dict[str, Any], own: set[str], provider: str) -> dict[str, Any]:
    """What a sub-agent that sets `own` takes of its parent's. A key is for one provider alone."""
    left_out = own | ({"api_key_env", "sdk_client"} if "base_url" in own else set())
    if "sdk_client" in own:
        left_out |= {"base_url", "api_key_env"}
    if own & {"model", "price"}:
        left_out |= {"model", "price"}
    if "provider" in own and vendor_of(provider) != vendor_of(offered.get("provider", "anthropic")):
        left_out |= _OF_PROVIDER
    return {name: value for name, value in offered.items() if name not in left_out}


def vendor_of(provider: object) -> str:
    return str(provider).partition("-")[0]


def usage_name(agent: AgentSettings, ctx: Context) -> str:
    """All the keys of a keyed child count as one agent."""
    return agent.label or ctx.name.partition("/")[0]


def named_actors(budget: Any, mcp: Any) -> Iterator[tuple[str, str]]:
    """The settings that name an actor. They are not validated yet, and the default budget is optional."""
    if isinstance(budget, str) and budget != DEFAULT_BUDGET:
        yield "budget", budget
    if isinstance(mcp, list | tuple):
        for access in accesses([entry for entry in mcp if isinstance(entry, str | Mapping)]):
            yield "mcp", access.server


def check_settings(agent: AgentSettings) -> None:
    """Raise `InvalidSpec` for a wrong setting, and convert those that were given as plain data."""
    for name, adapter in validators().items():
        value = getattr(agent, name)
        try:
            checked = adapter.validate_python(value)
        except ValidationError as error:
            if callable(value):
                raise InvalidSpec(
                    f"{name} is a setting of every agent. Give the method another name."
                ) from None
            if name == "api_key_env":  # it may be the key itself
                raise InvalidSpec("api_key_env must be the name of a variable, and not the key.") from None
            if name == "base_url":  # it may hold a password
                raise InvalidSpec("base_url must begin with http:// or https://, and a host.") from None
            raise InvalidSpec(f"{name} = {value!r:.80} is not valid: {problems(error)}.") from None
        if type(checked) is not type(value):
            setattr(agent, name, checked)
    _check_provider(agent)
    if agent.mcp and isinstance(agent, Actor):
        check_access(agent.ctx, agent.mcp)


def _check_provider(agent: AgentSettings) -> None:
    has_model = any(
        "model" in vars(owner) for owner in (agent, *type(agent).__mro__) if owner is not AgentSettings
    )
    if agent.provider != "anthropic" and not has_model:
        raise InvalidSpec(f"provider = {agent.provider!r} has no default model. Set model.")
    for name in agent.request_options.keys() & _OUR_OPTIONS:
        raise InvalidSpec(f"request_options cannot have {name!r}, which the agent's settings make.")
    mend = 'Set sdk_client = "module:function", to name a function that makes it.'
    if agent.sdk_client == PARENTS_CLIENT:
        raise InvalidSpec(f"its parent's sdk_client cannot be passed to another process. {mend}")
    if agent.batch_api and not isinstance(agent.sdk_client, str | None):
        raise InvalidSpec(f"batches are submitted by another process, which needs its own client. {mend}")
