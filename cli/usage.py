"""`usage`: where the tokens went."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

import click
from rich.cells import cell_len

from bulkheads import History, UnknownMessage
from bulkheads.agents import Grouping, Usage

from ..agents.budget.usage import usage_report
from .common import json_option, print_json, safe, state_dir_option
from .display import dollars, heading, remark, say

_WIDTH = 100
_HEADINGS = ["REQUESTS", "FAILED", "PROMPT", "OUTPUT", "CACHE HITS", "COST", "PEAK CONTEXT"]


@click.command("usage")
@click.argument("wanted", metavar="[ID]", required=False)
@click.option(
    "--by",
    type=click.Choice(["agent", "trace", "model"]),
    multiple=True,
    default=["agent", "trace"],
    help="How to group. It may be repeated.  [default: agent and trace]",
)
@click.option("--limit", type=click.IntRange(1), default=20, metavar="N", help="Rows a table.  [default: 20]")
@state_dir_option
@json_option
def command(wanted: str | None, by: tuple[Grouping, ...], limit: int, state_dir: Path, as_json: bool) -> None:
    """Add up agents' model calls: all of them, or those in the trace of a message or trace id.

    Under each row is what its prompts were made of. It works while the node is down.
    """
    history = History(state_dir)
    trace_id = None if wanted is None else _trace_of(history, wanted)
    report = usage_report(history, by=by, trace_id=trace_id, limit=limit)
    if as_json:
        tables = {
            f"by_{grouping}": {name: _record(used) for name, used in groups.items()}
            for grouping, groups in report.groups.items()
        }
        print_json({"total": _record(report.total), **tables})
    elif report.total.requests:
        _tables(report.groups, report.total)
    else:
        say("No model calls are recorded" + (f" in the trace {trace_id}." if trace_id else "."))
    for grouping, more in report.left_out.items():
        if more:
            remark(f"The total includes {more:,} more by {grouping}. Raise --limit to see them.")


def _trace_of(history: History, wanted: str) -> str:
    try:
        return history.message(wanted).trace_id
    except UnknownMessage:
        # Records can outlive their messages, and a trace its first message.
        record = next(history.activities(trace_id=wanted), None)
        return (record or history.trace(wanted)[0]).trace_id


def _record(used: Usage) -> dict[str, Any]:
    return vars(used) | {"prompt_tokens": used.prompt_tokens, "cache_hit_rate": used.cache_hit_rate}


def _tables(groups: dict[Grouping, dict[str, Usage]], total: Usage) -> None:
    """They share their columns, so that the total stands under each."""
    rows = [("Total", total), *(row for found in groups.values() for row in found.items())]
    columns = zip(_HEADINGS, *(_figures(used) for _, used in rows), strict=True)
    widths = [max(map(len, column)) + 2 for column in columns]
    room = min(max(cell_len(safe(name)) for name, _ in rows), _WIDTH - sum(widths))

    def line(name: str, figures: list[str]) -> str:
        return name + " " * (room - cell_len(name)) + "".join(map(str.rjust, figures, widths))

    def show(name: str, used: Usage) -> None:
        if cell_len(name := safe(name)) > room:  # names are never cut
            say(name)
            name = ""
        say(line(name, _figures(used)))
        for text in textwrap.wrap(_shares(used), _WIDTH - 2, break_on_hyphens=False):
            say("  " + text.replace("\0", " "))

    for grouping, found in groups.items():
        heading(line(grouping.upper(), _HEADINGS))
        for name, used in found.items():
            show(name, used)
        say("")
    show("Total", total)
    if total.cost_usd is None:
        remark(f"Some requests had no price. The others cost {dollars(total.known_cost_usd)}.")


def _figures(used: Usage) -> list[str]:
    counts = [used.requests, used.failed_requests, used.prompt_tokens, used.output_tokens]
    rest = [_percent(used.cache_hit_rate), dollars(used.cost_usd), f"{used.peak_context_tokens:,}"]
    return [*(f"{number:,}" for number in counts), *rest]


def _shares(used: Usage) -> str:
    """With NUL for the spaces at which a line must not break."""
    if not (whole := sum(used.shares.values())):
        return ""
    system, tools = used.shares.get("system", 0), used.shares.get("tools", 0)
    results = [(f"{part[5:]} results", size) for part, size in used.shares.items() if part[:5] == "tool:"]
    parts = [("system prompt", system), ("tool definitions", tools), *sorted(results, key=lambda p: -p[1])]
    parts.append(("the rest", whole - sum(size for _, size in parts)))
    return ", ".join(
        f"{safe(name)} {_percent(size / whole)}".replace(" ", "\0") for name, size in parts if size
    )


def _percent(share: float) -> str:
    return "<1%" if 0 < share < 0.01 else f"{share:.0%}"
