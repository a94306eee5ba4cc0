"""`search`."""

import itertools
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bulkheads import Match

from ..protocols.traces import STATES
from .common import json_option, print_json, reading, state_dir_option
from .display import clock, remark, say, table
from .times import moment

_QUIET_S = 0.7


@click.command("search")
@click.argument("word", default="")
@click.option("--actor", metavar="NAME", help="Only those to this actor, or to any of its keys.")
@click.option("--kind", help="Only those of this kind.")
@click.option("--state", type=click.Choice(STATES), metavar="STATE", help="Only those that are, say, dead.")
@click.option("--since", type=moment, metavar="TIME", help="Sent since, as in 2h or 2026-01-31T09:00.")
@click.option("--until", type=moment, metavar="TIME", help="Sent until then.")
@click.option("--limit", type=click.IntRange(1, 2**31), default=20, metavar="N", help="[default: 20]")
@state_dir_option
@json_option
def command(word: str, limit: int, state_dir: Path, as_json: bool, **filters: Any) -> None:
    """Find the messages that have WORD in a payload, reply, error or transcript, newest first.

    WORD may be part of a word, a phrase, a number or an id. It works while the node is down.
    """
    with reading(state_dir) as history:
        found = list(itertools.islice(_with_progress(history._search(word, **filters)), limit))
    if as_json:
        print_json(found)
    elif found:
        rows = (
            [m.id, clock(m.sent_at), f"{m.recipient}.{m.kind}".rstrip("."), m.state, m.where, m.line]
            for m in found
        )
        table(["ID", "SENT", "MESSAGE", "STATE", "IN", "TEXT"], rows)
    else:
        say("No message matches.")
    if len(found) == limit:
        remark(f"These are the latest {limit}. There may be more: raise --limit, or set --until.")


def _with_progress(found: Iterator[Match | float]) -> Iterator[Match]:
    tell_at, count = time.monotonic() + _QUIET_S, 0
    for each in found:
        if isinstance(each, Match):
            count += 1
            yield each
        elif time.monotonic() >= tell_at:
            is_redrawn = sys.stderr.isatty()
            click.echo(
                f"Searched {each:.0%}, and found {count}." + ("\r" if is_redrawn else "\n"),
                nl=False,
                err=True,
            )
            tell_at = time.monotonic() + (0.2 if is_redrawn else 5)
