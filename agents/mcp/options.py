"""An `McpServer`'s settings, and the texts that it and its connection share."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, Field

from ..programs import Command

MAX_RESOURCES = 20
UNKNOWN_OUTCOME = "It may or may not have taken effect. Find out before you call it again."
LOST_IN_CALL = f"The server was lost during this call. {UNKNOWN_OUTCOME}"

_Seconds = Annotated[float, Field(gt=0, lt=1e9, strict=True)]
_Variable = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]


class Options(BaseModel):
    command: Command | None
    env: dict[_Variable, Annotated[str, Field(pattern=r"^[^\x00]*$")]]
    pass_env: list[_Variable]
    url: Annotated[str, Field(pattern=r"^https?://[^\s/]\S*$")] | None
    token_env: _Variable | None
    resources: Annotated[list[Annotated[str, Field(pattern=r"^\S+$")]], Field(max_length=MAX_RESOURCES)]
    legacy: bool
    call_timeout_s: _Seconds
    check_every_s: _Seconds
    check_timeout_s: _Seconds
