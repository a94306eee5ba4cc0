"""`events` and `timers`, which read the journal and so need no running node."""

from __future__ import annotations

from pathlib import Path

import click

from bulkheads import Event, History, NodeDown

from .common import attach, json_option, print_json, state_dir_option
from .display import clock, headline, remark, say, table
from .jsonio import to_json


@click.command()
@state_dir_option
@json_option
def timers(state_dir: Path, as_json: bool) -> None:
    """List the repeating timers. `bulkheads cancel ID` ends one."""
    found = History(state_dir).timers()
    if as_json:
        print_json(found)
    elif found:
        rows = (
            [
                t.id,
                t.recipient,
                t.kind,
                f"{t.cron} in {t.tz}" if t.cron else f"every {t.every_s:g} s",
                clock(t.next_at),
            ]
            for t in found
        )
        table(["ID", "RECIPIENT", "KIND", "WHEN", "NEXT"], rows)
    else:
        say("No timers.")


@click.command()
@click.option(
    "--follow", "-f", is_flag=True, help="Go on until the node ends. With --json, an object a line."
)
@click.option("--kind", help="Only events of this kind.")
@click.option("--name", help="Only events about this child or supervisor.")
@click.option(
    "--limit", type=click.IntRange(0), default=1000, metavar="N", help="The latest N.  [default: 1000]"
)
@state_dir_option
@json_option
def events(
    follow: bool, kind: str | None, name: str | None, limit: int, state_dir: Path, as_json: bool
) -> None:
    """List starts, crashes, restarts, escalations and dead letters, oldest first."""
    history = History(state_dir)
    found = history.events(kind=kind, name=name, limit=limit + 1)
    last_id = found[-1].id if found else 0
    if len(found) > limit:
        del found[0]
        if not follow:
            remark(f"Only the latest {limit} are shown. Raise --limit for more.")
    if as_json and not follow:
        print_json(found)
        return
    for event in found:
        _print_event(event, as_json)
    if not follow:
        if not found:
            say(
                f"No events of the kind {kind!r}. Without --kind, each shows its own."
                if kind
                else "No events."
            )
        return
    try:
        node = attach(state_dir)
    except NodeDown:
        remark("No node is running, so no more events will come.")
        return
    with node:
        for event in node.follow_events(last_id):
            if kind in (None, event.kind) and name in (None, event.name):
                _print_event(event, as_json)


def _print_event(event: Event, as_json: bool) -> None:
    if as_json:
        click.echo(to_json(event))
        return
    about = (
        f" (message {event.message_id})" if event.message_id and event.message_id not in event.text else ""
    )
    say(f"{clock(event.at)}  {event.kind:<12} {event.name:<12} {headline(event.text)}{about}")
