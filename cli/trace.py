"""`trace`: one causal tree, or the recent and failed traces."""

from __future__ import annotations

from pathlib import Path

import click

from bulkheads import History, TraceSummary

from ..protocols.addresses import SLASH
from .common import json_option, print_json, reading, state_dir_option
from .display import clock, outline, say, table
from .jsonio import to_json
from .timeline import draw, open_approvals, state_text
from .transcript import draw as draw_transcript


@click.command("trace")
@click.argument("wanted", metavar="[ID]", required=False)
@click.option("--verbose", "-v", is_flag=True, help="Add payloads, replies, tracebacks and budget mail.")
@click.option("--transcript", "-t", is_flag=True, help="Print what was said. ID may then be an actor's name.")
@click.option("--follow", "-f", is_flag=True, help="Print the transcript as it grows, until Ctrl-C.")
@click.option(
    "--limit", type=click.IntRange(1), metavar="N", help="The last N traces (20), or entries (all)."
)
@state_dir_option
@json_option
def command(
    wanted: str | None,
    verbose: bool,
    transcript: bool,
    follow: bool,
    limit: int | None,
    state_dir: Path,
    as_json: bool,
) -> None:
    """Draw the causal tree of a message, trace or approval. With no id, list recent and failed traces.

    With --json, a transcript is JSON Lines. It all works while the node is down.
    """
    with reading(state_dir) as history:
        if not (transcript or follow or SLASH in (wanted or "")):
            _trace(history, wanted, verbose, limit or 20, as_json)
        elif wanted is None:
            raise click.UsageError("Say whose transcript: an actor's name, NAME/KEY, or an id.")
        elif as_json:
            for entry in history.transcript(wanted, last=limit, follow=follow):
                click.echo(to_json(entry))
        elif not draw_transcript(history.transcript(wanted, last=limit, follow=follow), verbose):
            raise click.ClickException(
                f"{wanted!r} has no transcript. A keyed child has one for each key, as NAME/KEY. "
                "None is kept with transcripts = false, or past retention."
            )


def _trace(history: History, wanted: str | None, verbose: bool, limit: int, as_json: bool) -> None:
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
        draw(roots, verbose, open_approvals(history, roots), history._message_of(wanted))
        if next(history.transcript(roots[0].trace_id), None):
            say(f"For what was said: bulkheads trace --transcript {roots[0].trace_id}")


def _list(which: str, traces: list[TraceSummary]) -> None:
    if not traces:
        say(f"No {which} traces.")
        return
    say(f"{which.capitalize()} traces, newest first")
    table(["TRACE", "SENT", "FIRST MESSAGE", "MESSAGES", "STATE", "FAILED AT", "PAYLOAD"], map(_row, traces))


def _row(trace: TraceSummary) -> list[object]:
    first = f"{trace.recipient}.{trace.kind}"
    failure = f"{trace.failed_at} ({trace.reason})" if trace.failed_at else None
    return [trace.id, clock(trace.sent_at), first, trace.messages, state_text(trace), failure, trace.preview]
