"""What the commands share: options, reaching the node, and harmless output."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

import bulkheads

from .jsonio import parse_json, print_json
from .text import safe

if TYPE_CHECKING:
    from bulkheads import History, Node

__all__ = ["attach", "complain", "json_option", "parse_json", "print_json", "safe", "state_dir_option"]

F = TypeVar("F", bound=Callable[..., Any])

_COMPLETION_S = 3.0
DEFAULT_STATE_DIR = Path(".bulkheads")
STATE_DIR_HELP = "The node's state directory.  [default: .bulkheads]"


def json_option(command: F) -> F:
    """Add `--json`, which the command gets as `as_json: bool`."""
    return click.option("--json", "as_json", is_flag=True, help="Print JSON.")(command)


def state_dir_option(command: F) -> F:
    """Add `--state-dir`, which the command gets as `state_dir: Path` wherever on the line it was given."""
    return click.option(
        "--state-dir",
        type=click.Path(path_type=Path),
        metavar="DIR",
        callback=lambda ctx, _, value: value or inherited_state_dir(ctx) or DEFAULT_STATE_DIR,
        help=STATE_DIR_HELP,
    )(command)


def name_argument(command: F) -> F:
    """Add the argument NAME, which a shell can complete from the running node."""
    return click.argument("name", shell_complete=complete_name)(command)


def complete_name(ctx: click.Context, _: click.Parameter, begun: str) -> list[str]:
    state_dir = ctx.params.get("state_dir") or inherited_state_dir(ctx) or DEFAULT_STATE_DIR
    names: list[str] = []

    def ask() -> None:
        with contextlib.suppress(bulkheads.BulkheadsError), attach(state_dir) as node:
            names.extend(node.status())

    # A node that does not answer must not freeze the shell.
    asking = threading.Thread(target=ask, daemon=True)
    asking.start()
    asking.join(_COMPLETION_S)
    return [name for name in names if name.startswith(begun)]


def inherited_state_dir(ctx: click.Context) -> Path | None:
    """The `--state-dir` that was given before this command's name."""
    return ctx.parent.params.get("state_dir") if ctx.parent else None


def attach(state_dir: str | os.PathLike[str]) -> Node:
    """Join the node, for use in a `with` block. Raises `NodeDown` at once if there is none."""
    try:
        return bulkheads.connect(state_dir, wait_s=0)
    except bulkheads.NodeDown as error:
        if not str(error).startswith("No node is running"):
            raise
        raise bulkheads.NodeDown(
            f"No node is running in {Path(state_dir).absolute()}. "
            "Start one with `bulkheads run`, or name its directory with --state-dir."
        ) from None


@contextlib.contextmanager
def reading(state_dir: Path) -> Iterator[History]:
    """The journal. Only to tell which pending messages are running does it join the node, if there is one."""
    from ..supervisor.journal.live import LiveNode  # not above, where `--help` would wait for it

    with contextlib.ExitStack() as handles:

        @functools.cache
        def join() -> Node | None:
            with contextlib.suppress(bulkheads.BulkheadsError):
                return handles.enter_context(attach(state_dir))
            return None

        history = bulkheads.History(state_dir)
        history._node = LiveNode(lambda request: (node := join()) and node._ask_briefly(request))
        yield history


def unwind_on_sigterm() -> None:
    """For a command with a temporary node, which SIGTERM would otherwise leave on the disk."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    click.get_current_context().call_on_close(lambda: signal.signal(signal.SIGTERM, previous))


def complain(text: str) -> None:
    """Report a failure on standard error."""
    with contextlib.suppress(OSError):
        click.echo(f"Error: {safe(text.rstrip(), multiline=True)}", err=True)


def seconds(text: str) -> float:
    """The type of an option that takes a time."""
    with contextlib.suppress(ValueError):
        if 0 <= (value := float(text)) < 1e9:
            return value
    raise ValueError(f"{text!r} must be a number of seconds, 0 or more, such as 1.5.")
