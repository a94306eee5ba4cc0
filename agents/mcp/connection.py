"""One connection to an MCP server, on the actor's event loop, which also runs while the actor idles.

It is never mended: any sign that the server is gone crashes the actor, whose subprocesses die with it.
Only a remote server's outage is waited out, since no restart would end that.
A pushed update only marks a thing as stale, and it is fetched when an agent asks. So a flood costs nothing.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Iterator
from typing import NoReturn

import psutil
from mcp import Client, MCPError, StdioServerParameters, stdio_client, types
from mcp.client.subscriptions import Subscription, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, RequestTimeoutError

from bulkheads import Reject, Retry, StartFailed

from ..text import digest, sendable, shorten
from .content import files_of_result, offer_of, text_of_resource, text_of_result
from .messages import Call, Resource, SeenListing, ToolAnswer, ToolListing, Updates
from .options import LOST_IN_CALL, MAX_RESOURCES, UNKNOWN_OUTCOME, Options
from .remote import Remote

MAX_TOOLS = 500
_MAX_PAGES = 100
_MAX_URI_CHARS = 2_000
_RELISTEN_S = 1.0
_EXIT_CHECK_S = 0.2


class ServerLost(SystemExit):
    """A `SystemExit`, since asyncio lets no ordinary exception out of a background task or its loop."""


class McpConnection:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._tools: dict[str, ToolListing] = {}
        self._tools_version = ""
        self._tools_are_stale = True
        self._resources: dict[str, Resource | None] = dict.fromkeys(options.resources)
        """None until it is read again. In order of their last update."""
        self._floor = asyncio.Lock()
        """Calls run side by side, and all else alone: a server may be deaf to a check while it works."""
        self._calls = 0
        self._has_no_calls = asyncio.Event()
        self._has_no_calls.set()
        self._is_in_doubt = False
        """A call has timed out since the last check."""
        token = os.environ[options.token_env] if options.token_env else None
        self._remote = Remote(token) if options.url else None
        self._is_refusing_calls = False
        """Checks may pass meanwhile, and must not cut the backoff short."""
        self._opened, self._closing = asyncio.Event(), asyncio.Event()

    async def open(self) -> None:
        self._holder = asyncio.create_task(self._hold())
        opened = asyncio.create_task(self._opened.wait())
        await asyncio.wait([self._holder, opened], return_when=asyncio.FIRST_COMPLETED)
        if not self._opened.is_set():
            opened.cancel()
            self._holder.result()

    async def close(self) -> None:
        self._closing.set()
        await self._holder

    def may_repeat(self, tool: str) -> bool:
        return tool in self._tools and self._tools[tool].repeatable

    async def call(self, call: Call, timeout_s: float) -> ToolAnswer:
        """Raises `Retry` if a remote server has not acted on it, or may be asked to again."""
        async with self._beside_other_calls():
            self._is_refusing_calls = False
            try:
                result = await self._client.call_tool(call.tool, call.arguments, timeout_s)
            except RequestTimeoutError:
                self._is_in_doubt = True
                return ToolAnswer(f"The server gave no answer in {timeout_s:.3g} s. {UNKNOWN_OUTCOME}", True)
            except Exception as error:
                if remote := self._note_outage(error):
                    if remote.was_refused or self.may_repeat(call.tool):
                        self._is_refusing_calls = True
                        raise remote.setback() from None
                    return ToolAnswer(LOST_IN_CALL, True)
                if isinstance(error, ConnectionClosedError):
                    _lose(error)
                return ToolAnswer(_describe(error), True)
        return ToolAnswer(text_of_result(result), result.is_error, files_of_result(result))

    @contextlib.asynccontextmanager
    async def _beside_other_calls(self) -> AsyncIterator[None]:
        async with self._floor:
            self._calls += 1
            self._has_no_calls.clear()
        try:
            yield
        finally:
            self._calls -= 1
            if not self._calls:
                self._has_no_calls.set()

    async def check(self) -> None:
        """Raises `ServerLost`, or `Retry` in an outage. It also brings in what was pushed before it."""
        session, remote = self._client.session, self._remote
        async with self._floor:
            if remote and remote.is_resting:
                raise remote.setback()
            if self._calls and not self._is_in_doubt:
                return
            await self._has_no_calls.wait()
            self._is_in_doubt = False
            with self._or_lost(), _optional():
                async with asyncio.timeout(self._options.check_timeout_s):
                    ask: Awaitable[object] = (
                        session.send_discover(self._client.protocol_version)
                        if self._is_modern
                        else session.send_ping()
                    )
                    await ask
            if remote and not self._is_refusing_calls:
                remote.note_success()

    async def news(self, known: SeenListing) -> Updates:
        await self.check()
        async with self._floor:
            if self._remote and self._remote.has_been_down and not self._is_modern:
                self._mark_all_stale()  # the SDK soon gives up the stream that the older protocol pushes on
            if self._tools_are_stale or (known.resources is not None and None in self._resources.values()):
                await self._has_no_calls.wait()
            with self._or_lost():
                await self._list_tools()
            wanted = [] if known.resources is None else list(self._resources.items())
            resources = [held or await self._read(uri) for uri, held in wanted]
        tools = None if known.tools == self._tools_version else list(self._tools.values())
        unseen = [resource for resource in resources if resource.version not in (known.resources or ())]
        return Updates(self._tools_version, tools, unseen)

    # The life of the connection

    async def _hold(self) -> None:
        """The SDK's contexts must be entered and left in one task."""
        others = _children()
        try:
            async with self._connect() as self._client, contextlib.AsyncExitStack() as listening:
                self._is_modern = self._client.session.initialize_result is None
                events = await self._subscribe(listening)
                await self._list_tools()
                self._opened.set()
                started = [child for child in _children() if child not in others]
                watches = [self._watch(), self._follow(events), *map(_watch_for_exit, started)]
                tasks = [asyncio.create_task(watch) for watch in watches]
                try:
                    await self._closing.wait()
                finally:
                    for task in tasks:
                        task.cancel()
        except Exception as error:
            if not self._opened.is_set():
                raise self._failed_start(_innermost(error)) from None
            if not self._closing.is_set():
                _lose(error)

    def _connect(self) -> Client:
        options = self._options
        if options.command:
            env = {name: os.environ[name] for name in options.pass_env} | options.env
            program = StdioServerParameters(command=options.command[0], args=options.command[1:], env=env)
        return Client(
            self._remote.transport(options.url)
            if self._remote and options.url
            else stdio_client(program, errlog=sys.__stderr__ or sys.stderr),
            mode="legacy" if options.legacy else "auto",
            message_handler=self._hear,
            cache=None,
            validate_tool_results=False,  # the tool has run by then, and only a model reads the result
        )

    def _failed_start(self, error: BaseException) -> StartFailed:
        if isinstance(error, StartFailed):
            return error
        if not self._options.command:  # the url may hold a secret
            cause = (self._remote and self._remote.trouble) or _describe(error)
            return StartFailed(f"no MCP server could be used at its url: {cause}")
        return StartFailed(
            f"{self._options.command[0]!r} did not start as an MCP server: {_describe(error)}. "
            "What it wrote to stderr is in the log."
        )

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(self._options.check_every_s)
            with contextlib.suppress(Retry, Reject):
                await self.check()

    @contextlib.contextmanager
    def _or_lost(self) -> Iterator[None]:
        try:
            yield
        except (Retry, Reject):
            raise
        except Exception as error:
            if remote := self._note_outage(error):
                raise remote.setback() from None
            if isinstance(error, TimeoutError):
                _end_process("its MCP server hung: it gave no answer in time")
            _lose(error)

    def _note_outage(self, error: Exception) -> Remote | None:
        """The remote server, if this failure is one of its that may pass."""
        remote = self._remote
        if remote and (remote.trouble or isinstance(error, TimeoutError | ConnectionClosedError)):
            remote.note_failure(type(error).__name__)
            return remote
        return None

    # What the server pushes

    async def _subscribe(self, listening: contextlib.AsyncExitStack) -> Subscription | None:
        """Either way, the updates come to `_hear`. The older protocol needs no stream for them."""
        uris, events, is_taken = self._options.resources, None, False
        with _optional():
            if self._is_modern:
                stream = self._client.listen(tools_list_changed=True, resource_subscriptions=uris)
                events = await listening.enter_async_context(stream)
                is_taken = set(uris) <= set(events.honored.resource_subscriptions or ())
            else:
                for uri in uris:
                    request = types.SubscribeRequest(params=types.SubscribeRequestParams(uri=uri))
                    await self._client.session.send_request(request, types.EmptyResult)
                is_taken = True
        if uris and not is_taken:
            raise StartFailed("its server takes no subscription to those resources. Remove `resources`.")
        return events

    async def _follow(self, events: Subscription | None) -> None:
        """A stream may end while the server lives, and nothing that was missed is sent again."""
        async with contextlib.AsyncExitStack() as listening:
            while events:
                with contextlib.suppress(Retry, Reject), self._or_lost():
                    with contextlib.suppress(SubscriptionLost):
                        async for _ in events:
                            pass
                    await listening.aclose()
                events = await self._listen_again(listening)

    async def _listen_again(self, listening: contextlib.AsyncExitStack) -> Subscription | None:
        while True:
            await asyncio.sleep(_RELISTEN_S)
            with contextlib.suppress(Retry, Reject), self._or_lost():
                await self.check()
                async with self._floor, asyncio.timeout(self._options.check_timeout_s):
                    events = await self._subscribe(listening)
                    self._mark_all_stale()
                    return events

    def _mark_all_stale(self) -> None:
        self._tools_are_stale, self._resources = True, dict.fromkeys(self._resources)

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._tools_are_stale = True
        elif isinstance(message, types.ResourceUpdatedNotification):
            uri, own = message.params.uri, self._options.resources
            if uri.startswith(tuple(own)) and len(uri) <= _MAX_URI_CHARS:  # it may be a part of one
                self._resources.pop(uri, None)
                self._resources[uri] = None
                for oldest in [part for part in self._resources if part not in own][:-MAX_RESOURCES]:
                    del self._resources[oldest]

    async def _list_tools(self) -> None:
        if not self._tools_are_stale:
            return
        self._tools_are_stale = False  # first, so that a change meanwhile is not missed
        found: dict[str, ToolListing] = {}
        cursor = None
        for _ in range(_MAX_PAGES if self._client.server_capabilities.tools else 0):
            try:
                async with asyncio.timeout(self._options.check_timeout_s):
                    page = await self._client.list_tools(cursor=cursor)
            except Exception:
                self._tools_are_stale = True
                raise
            found |= {tool.name: offer_of(tool) for tool in page.tools}
            if not (cursor := page.next_cursor) or len(found) > MAX_TOOLS:
                break
        if cursor or len(found) > MAX_TOOLS:
            raise StartFailed(
                f"its server lists more than {MAX_TOOLS} tools, or more than {_MAX_PAGES} pages."
            )
        self._tools = dict(sorted(found.items()))  # the cache and thinking blocks depend on their order
        self._tools_version = digest(self._tools)

    async def _read(self, uri: str) -> Resource:
        resource = Resource(uri, "", "")
        if uri in self._resources:
            self._resources[uri] = resource  # first, so that an update meanwhile makes it stale again
        try:
            async with asyncio.timeout(self._options.check_timeout_s):
                resource.text = text_of_resource(await self._client.read_resource(uri))
        except Exception as error:
            if uri in self._resources:
                self._resources[uri] = None
            if not isinstance(error, TimeoutError) and (remote := self._note_outage(error)):
                raise remote.setback() from None
            if isinstance(error, ConnectionClosedError):
                _lose(error)
            resource.text = f"It cannot be read: {_describe(error)}"
        resource.version = digest(uri, resource.text)
        return resource


def _children() -> list[psutil.Process]:
    try:
        return psutil.Process().children()
    except (OSError, psutil.Error):  # a sandbox hides them, which leaves it to the checks
        return []


async def _watch_for_exit(server: psutil.Process) -> None:
    """The SDK waits for the pipe to close, which something that the server started may hold open."""
    while server.is_running():
        await asyncio.sleep(_EXIT_CHECK_S)
    raise ServerLost("its MCP server was lost: its process ended")


@contextlib.contextmanager
def _optional() -> Iterator[None]:
    """For a request that a sound server need not know."""
    try:
        yield
    except MCPError as error:
        if error.code != types.METHOD_NOT_FOUND:
            raise


def _lose(error: Exception) -> NoReturn:
    _end_process(f"its MCP server was lost: {_describe(error)}")


def _end_process(why: str) -> NoReturn:
    """From the loop as well, since under `concurrency` what a handler raises ends only that."""

    def end() -> NoReturn:
        raise ServerLost(why) from None

    asyncio.get_running_loop().call_soon(end)
    end()


def _innermost(error: BaseException) -> BaseException:
    return _innermost(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def _describe(error: BaseException) -> str:
    error = _innermost(error)
    text = str(error) if isinstance(error, MCPError | StartFailed) else f"{type(error).__name__}: {error}"
    return shorten(sendable(text.removesuffix(": ")), 2_000)
