"""`trace`: one causal tree, or the recent and failed traces."""

from __future__ import annotations

from pathlib import Path

import click

from bulkheads import History, TraceSummary

from .common import json_option, print_json, state_dir_option
from .display import clock, outline, say, table
from .timeline import draw


@click.command("trace")
@click.argument("wanted", metavar="[ID]", required=False)
@click.option("--verbose", "-v", is_flag=True, help="Add payloads, replies, tracebacks and budget mail.")
@click.option(
    "--limit", type=click.IntRange(1), default=20, metavar="N", help="Traces a list.  [default: 20]"
)
@state_dir_option
@json_option
def command(wanted: str | None, verbose: bool, limit: int, state_dir: Path, as_json: bool) -> None:
    """Draw the causal tree of a message or trace id. With no id, list recent and failed traces.

    It works while the node is down.
    """
    history = History(state_dir)
    if wanted is None:
        lists = {"recent": history.traces(limit=limit), "failed": history.traces(failed=True, limit=limit)}
        if as_json:
            print_json(lists)
            return
        _list("recent", lists["recent"])
        say("")
        _list("failed", lists["failed"])
        return
    roots = history.trace(wanted)
    if as_json:
        # Flat, since a long chain would nest deeper than JSON readers go.
        print_json(
            [
                vars(span) | {"depth": depth, "children": [child.id for child in span.children]}
                for span, depth, _, _ in outline(roots, lambda span: span.children)
            ]
        )
    else:
        draw(roots, verbose)


def _list(which: str, traces: list[TraceSummary]) -> None:
    if not traces:
        say(f"No {which} traces.")
        return
    say(f"{which.capitalize()} traces, newest first")
    table(["TRACE", "SENT", "FIRST MESSAGE", "MESSAGES", "STATE", "FAILED AT"], map(_row, traces))


def _row(trace: TraceSummary) -> list[object]:
    first = f"{trace.recipient}.{trace.kind}"
    failure = f"{trace.failed_at} ({trace.reason})" if trace.failed_at else None
    return [trace.id, clock(trace.sent_at), first, trace.messages, trace.state, failure]
