"""`logs`, which reads the state directory and so needs no running node."""

from __future__ import annotations

import logging
from pathlib import Path

import click

from bulkheads import History, LogEntry

from .common import complete_name, json_option, state_dir_option
from .display import clock, remark
from .jsonio import to_json
from .text import safe


@click.command()
@click.argument("name", required=False, shell_complete=complete_name)
@click.option("--follow", "-f", is_flag=True, help="Go on until Ctrl-C, also across restarts of the node.")
@click.option(
    "--lines", "-n", type=click.IntRange(0), default=1000, metavar="N", help="The latest N.  [default: 1000]"
)
@click.option("--trace", "trace_id", metavar="ID", help="Only the records of this trace.")
@state_dir_option
@json_option
def logs(
    name: str | None, follow: bool, lines: int, trace_id: str | None, state_dir: Path, as_json: bool
) -> None:
    """Show what actors print and log, and the node's own records, oldest first.

    NAME is an actor, a keyed child or one of its keys. With --json, each entry is an object on its own line.
    """
    shown = 0
    for entry in History(state_dir).logs(name, lines=lines, follow=follow, trace_id=trace_id):
        click.echo(to_json(entry) if as_json else _as_text(entry))
        shown += 1
    if lines and shown == lines:
        remark(f"These are the latest {lines}. Raise --lines for more.")
    elif lines and not shown:
        remark("The log has nothing" + (f" from {name!r}." if name is not None else " to show."))


def _as_text(entry: LogEntry) -> str:
    kind = entry.stream if entry.level is None else logging.getLevelName(entry.level)
    who = "-" if not entry.actor else entry.actor if entry.stream == "node" else f"{entry.actor}[{entry.pid}]"
    logger = f"{entry.logger}: " if entry.logger else ""
    trace = f"[trace {entry.trace_id}] " if entry.trace_id else ""
    head = safe(f"{clock(entry.at)}.{int(entry.at % 1 * 1000):03} {kind:<7} {who} {trace}{logger}")
    # Further lines are indented, so that they cannot pass for entries of their own.
    return head + safe(entry.text, multiline=True).replace("\n", "\n    ")
