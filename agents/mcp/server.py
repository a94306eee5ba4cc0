"""`McpServer`: the actor that owns one MCP server, and lives and dies with it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import shutil
from collections.abc import Mapping, Sequence

from pydantic import ValidationError

from bulkheads import Actor, InvalidSpec, Reject, Retry, StartFailed, handler

from ...runtime.system.extras import install_command
from ..text import problems
from .messages import Call, SeenListing, ToolAnswer, Updates
from .options import LOST_IN_CALL, Options

_MAX_REFUSALS = 20


class McpServer(Actor):
    """Starts `command`, or connects to `url`. If a server that it started dies or hangs, this actor crashes.

    An agent gets its tools, and the `resources` that it subscribes to, with `mcp = ["its name"]`.
    """

    @classmethod
    def __preload__(cls) -> None:
        with contextlib.suppress(ImportError):  # `__init__` says so
            from . import connection  # noqa: F401

    def __init__(
        self,
        command: Sequence[str] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        pass_env: Sequence[str] = (),
        url: str | None = None,
        token_env: str | None = None,
        resources: Sequence[str] = (),
        legacy: bool = False,
        call_timeout_s: float = 120,
        check_every_s: float = 5,
        check_timeout_s: float = 10,
    ) -> None:
        options = _checked(
            command=command,
            env=env or {},
            pass_env=pass_env,
            url=url,
            token_env=token_env,
            resources=resources,
            legacy=legacy,
            call_timeout_s=call_timeout_s,
            check_every_s=check_every_s,
            check_timeout_s=check_timeout_s,
        )
        try:
            from .connection import McpConnection
        except ImportError as error:
            raise StartFailed(f"it needs the MCP SDK ({error}). Run: {install_command('mcp')}") from None
        self._call_timeout_s = options.call_timeout_s
        self._connection = McpConnection(options)
        asyncio.get_event_loop().run_until_complete(self._connection.open())

    @handler
    async def news(self, known: SeenListing | None = None) -> Updates:
        """The tools and the subscribed resources, less what the asker has seen."""
        return await self._connection.news(known or SeenListing())

    @handler
    async def call(self, call: Call) -> ToolAnswer:
        """Use a tool. A call that a crash cut short is sent again only if the server says that it may be."""
        ctx, connection = self.ctx, self._connection
        if ctx.has_step("answer"):
            return ctx.step("answer", lambda: ToolAnswer(""))
        sent, refusals = "sent", 0
        while ctx.has_step(f"{sent}/refused"):
            refusals += 1
            sent = f"sent/{refusals}"
        if ctx.has_step(sent) and not connection.may_repeat(call.tool):
            return ToolAnswer(LOST_IN_CALL, True)
        await connection.check()  # a call that never reached a server is simply tried again
        await ctx.astep(sent, _true, keep_state=False)
        # Short of the handler's deadline, so that the answer can still be stored.
        timeout_s = min(self._call_timeout_s, (ctx.time_left_s or float("inf")) * 0.9)
        try:
            answer = await ctx.astep("answer", lambda: connection.call(call, timeout_s), keep_state=False)
        except (Retry, Reject):
            await ctx.astep(f"{sent}/refused", _true, keep_state=False)
            if refusals + 1 >= _MAX_REFUSALS:
                return ToolAnswer(
                    f"The server refused this call {_MAX_REFUSALS} times. Go on without it.", True
                )
            raise
        if answer.is_error:
            with contextlib.suppress(Retry, Reject):
                await connection.check()  # it may have hung, and the next call must not wait on it too
        return answer

    async def on_stop(self) -> None:
        await self._connection.close()


async def _true() -> bool:
    return True


def _checked(**given: object) -> Options:
    if isinstance(command := given["command"], str):
        raise InvalidSpec(f"command must be a list, such as {command.split()!r:.80}. No shell is used.")
    try:
        options = Options.model_validate(given)
    except ValidationError as error:
        raise InvalidSpec(f"its args are not valid: {problems(error)}.") from None
    if bool(options.command) == bool(options.url):
        raise InvalidSpec("its args need either a command, which starts the server, or a url.")
    if (options.env or options.pass_env) if options.url else options.token_env:
        raise InvalidSpec("env and pass_env go with a command, and token_env goes with a url.")
    if options.command and not shutil.which(options.command[0], path=options.env.get("PATH")):
        raise InvalidSpec(f"the program {options.command[0]!r} was not found. Install it, or give its path.")
    for name in options.pass_env:
        if name not in os.environ:
            raise StartFailed(f"the variable {name}, which pass_env names, is not set.")
    if options.token_env and not os.environ.get(options.token_env):  # it may be the token itself
        raise StartFailed("the variable that token_env names is not set.")
    return options
