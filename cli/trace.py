"""`trace`: one causal tree, or the recent and failed traces."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import click

from bulkheads import History, Span, TraceSummary

from .common import json_option, print_json, safe, state_dir_option
from .display import block, clock, count, duration, headline, outline, say, state, table
from .jsonio import to_json


@click.command("trace")
@click.argument("wanted", metavar="[ID]", required=False)
@click.option("--verbose", "-v", is_flag=True, help="Show payloads, replies and tracebacks too.")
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
    lines = list(outline(roots, lambda span: span.children))
    if as_json:
        # Flat, since a long chain would nest deeper than JSON readers go.
        print_json(
            [
                vars(span) | {"depth": depth, "children": [child.id for child in span.children]}
                for span, depth, _, _ in lines
            ]
        )
        return
    say(f"Trace {roots[0].trace_id}: {count(len(lines), 'message')}, from {clock(roots[0].sent_at)}")
    for span, _, guide, indent in lines:
        name = safe(f"{guide}{span.recipient}.{span.kind}  {span.id}")
        click.echo("  ".join([name, state(span.state), ", ".join(_figures(span))]).rstrip())
        for text in _details(span, verbose):
            block(text, indent)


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


def _figures(span: Span) -> Iterator[str]:
    if span.wait_s is not None:
        yield f"waited {duration(span.wait_s)}"
    if span.duration_s is not None:
        yield f"took {duration(span.duration_s)}"
    if span.attempts > 1 or (span.attempts and span.state in ("dead", "pending")):
        yield count(span.attempts, "attempt")


def _details(span: Span, verbose: bool) -> Iterator[str]:
    if span.replay_of:
        yield f"replay of {span.replay_of}"
    if verbose:
        yield f"payload: {to_json(span.payload)}"
    for attempt in span.failures:
        yield f"attempt {attempt.number} {attempt.reason}: {headline(attempt.error)}"
    is_told = bool(span.failures) and headline(span.failures[-1].error) == headline(span.error)
    if span.error and (verbose or not is_told):
        yield f"{span.reason}: {span.error if verbose else headline(span.error)}"
    if verbose and span.reply is not None:
        yield f"reply: {to_json(span.reply)}"
