"""`dashboard`: a web page on a node, for this machine alone."""

from __future__ import annotations

import importlib.util
import secrets
import socket
from pathlib import Path

import click

from bulkheads import History

from ...runtime.system.extras import install_command
from ..common import json_option, print_json, seconds, state_dir_option
from ..display import remark, say

_LOOPBACK = "127.0.0.1"


@click.command("dashboard")
@click.option("--port", type=click.IntRange(0, 65535), default=0, metavar="N", help="[default: a free one]")
@click.option(
    "--stuck-after",
    "stuck_s",
    type=seconds,
    default="30",
    metavar="SECONDS",
    help="Point out a handler that has run, or mail that has waited, this long.  [default: 30]",
)
@state_dir_option
@json_option
def command(port: int, stuck_s: float, state_dir: Path, as_json: bool) -> None:
    """Serve a page with the live tree, crashes, traces, dead letters and token use, until Ctrl-C.

    It listens on 127.0.0.1 and prints a URL with a token. Whoever has that URL can read payloads and restart
    actors. While the node is down, the page shows its journal.
    """
    if not all(map(importlib.util.find_spec, ("starlette", "uvicorn"))):
        raise click.ClickException(
            f"The dashboard needs Starlette and uvicorn. Install them: {install_command('dashboard')}"
        )
    from .server import serve

    History(state_dir).events(limit=1)  # a wrong directory would otherwise look like a node that is down
    with _listen(port) as listener:
        token = secrets.token_urlsafe(32)
        # A browser sends no fragment, so the token reaches no log and no Referer.
        url = f"http://{_LOOPBACK}:{listener.getsockname()[1]}/#token={token}"
        if as_json:
            print_json({"url": url})
        else:
            say(url)
            remark("Open that in a browser, and keep it to yourself. Ctrl-C ends only the dashboard.")
        serve(listener, token, state_dir.absolute(), stuck_s)


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server((_LOOPBACK, port))
    except OSError as error:
        why = (error.strerror or "").partition(" (")[0]
        raise click.ClickException(
            f"Cannot listen on port {port}: {why}. Choose another, or leave --port out."
        ) from None
