"""An MCP server written with the SDK, for the tests to start: `mcp_program.py FOLDER [stubborn | PORT]`."""

import asyncio
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

gc.disable()  # the SDK imports a quarter faster

from mcp import types  # noqa: E402
from mcp.server.mcpserver import Context, MCPServer  # noqa: E402
from mcp.server.mcpserver.exceptions import ToolError  # noqa: E402

folder, mode = Path(sys.argv[1]), "".join(sys.argv[2:])
server = MCPServer("notes", log_level="ERROR")
subscribed = set()


def note(text):
    with open(folder / "calls", "a") as file:
        file.write(f"{text}\n")


async def subscribe(ctx, params):
    subscribed.add(params.uri)
    return types.EmptyResult()


server._lowlevel_server.add_request_handler("resources/subscribe", types.SubscribeRequestParams, subscribe)


@server.tool()
def add(a: int, b: int) -> int:
    """The sum of two numbers."""
    note(f"add {a} {b}")
    return a + b


@server.tool(name="odd.name/" + "x" * 70)
def odd() -> str:
    return "odd"


@server.tool()
def refuse() -> str:
    raise ToolError("The shelf is locked.")


@server.tool()
def large() -> str:
    return "0123456789" * 10_000 + "THE END"


@server.tool()
def mixed() -> types.CallToolResult:
    content = [
        types.TextContent(text="A chart."),
        types.ImageContent(data="AAAAAA==", mime_type="image/png"),
        types.EmbeddedResource(resource=types.TextResourceContents(uri="note://b", text="inside")),
        types.ResourceLink(uri="note://c", name="more"),
    ]
    return types.CallToolResult(content=content, structured_content={"rows": 2})


@server.tool()
def chart() -> types.CallToolResult:
    image = types.ImageContent(data="iVBORw0KGgoAAAAA", mime_type="image/png")
    return types.CallToolResult(content=[types.TextContent(text="Sales."), image])


@server.tool()
def variables(names: list[str]) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in names}


@server.tool()
def token(ctx: Context) -> str:
    return ctx.headers["authorization"]


@server.tool()
async def hold(until: str) -> str:
    """Blocks the whole server, as a careless tool does."""
    note("hold")
    while not (folder / until).exists():
        time.sleep(0.01)
    return "let go"


@server.tool()
async def meet(others: int) -> str:
    """Returns once so many more have come."""
    note("meet")
    while (folder / "calls").read_text().count("meet") <= others:
        await asyncio.sleep(0.01)
    return "met"


@server.tool()
def die() -> str:
    note("die")
    os._exit(1)


@server.tool(annotations=types.ToolAnnotations(read_only_hint=True))
def die_once() -> str:
    note("die_once")
    if (folder / "calls").read_text().count("die_once") == 1:
        os._exit(1)
    return "lived"


@server.resource("note://a")
def note_a() -> str:
    return (folder / "a").read_text() if (folder / "a").exists() else "blank"


@server.resource("note://a/{part}")
def note_part(part: str) -> str:
    return f"part {part}"


@server.tool()
async def write(text: str, ctx: Context, parts: int = 0) -> str:
    (folder / "a").write_text(text)
    await ctx.notify_resource_updated("note://a")
    if "note://a" in subscribed:  # the older protocol
        for uri in ["note://a", "note://other", *(f"note://a/{part}" for part in range(parts))]:
            await ctx.session.send_resource_updated(uri)
    return "written"


@server.tool()
async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="fresh", description="It came late.")
    server.remove_tool("grow")
    await (ctx.session.send_tool_list_changed() if subscribed else ctx.notify_tools_changed())
    return "grown"


if mode.isdigit():
    server.run("streamable-http", host="127.0.0.1", port=int(mode))
elif mode == "stubborn":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen(["sleep", "300"], stdin=subprocess.DEVNULL, start_new_session=True)
    server.run()
    time.sleep(300)
else:
    server.run()
