"""The `mcp` setting: which servers an agent uses, and which of their tools."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictBool, ValidationError

from bulkheads import Context, InvalidSpec

from ..text import problems


class Access(BaseModel):
    """Tools are named as their server names them."""

    model_config = ConfigDict(extra="forbid")

    server: Annotated[str, Field(min_length=1, max_length=255, pattern=r"^[^\s\x00-\x1f]+$")]
    tools: list[str] | None = None
    approval: StrictBool | list[str] = False

    @property
    def named_for_approval(self) -> set[str]:
        return set() if isinstance(self.approval, bool) else set(self.approval)


def accesses(setting: Sequence[str | Mapping[str, Any]]) -> list[Access]:
    try:
        return [Access.model_validate({"server": e} if isinstance(e, str) else dict(e)) for e in setting]
    except ValidationError as error:
        raise InvalidSpec(f"an entry of mcp is not valid: {problems(error)}.") from None


def check_access(ctx: Context, setting: Sequence[str | Mapping[str, Any]]) -> None:
    """The servers are not asked, since they may start after this agent."""
    seen: set[str] = set()
    for access in accesses(setting):
        name = access.server
        if name in seen:
            raise InvalidSpec(f"mcp names {name!r} twice.")
        seen.add(name)
        if access.tools is not None and (stray := access.named_for_approval - set(access.tools)):
            raise InvalidSpec(f"mcp asks approval for {min(stray)!r} of {name!r}, which is not in its tools.")
        if (status := ctx.status(name)) is None or status.kind != "actor" or name == ctx.name:
            raise InvalidSpec(
                f"mcp names {name!r}, but no other actor has that name. "
                f"List a child {name!r} with actor = 'bulkheads.agents:McpServer'."
            )
