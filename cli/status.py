"""`status` and `stack`: what each actor is doing now."""

from __future__ import annotations

import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from bulkheads import NodeDown, Status

from .common import attach, json_option, name_argument, print_json, safe, seconds, state_dir_option
from .display import age, block, clock, count, headline, is_terminal, outline, say, table_lines
from .jsonio import to_json

_LONG_S = 5.0
_PATIENCE_S = 2.0
_SHOWN_PIDS = 3
_SHOWN_SLOW = 10
_HEADINGS = "NAME STATE PIDS RESTARTS QUEUED PARKED RUNNING HANDLED DEAD OLDEST HANDLING".split()
_OWN_SCREEN, _OLD_SCREEN = "\x1b[?1049h\x1b[?25l\x1b[?7l", "\x1b[?7h\x1b[?25h\x1b[?1049l"


@click.command()
@click.option("--running", is_flag=True, help="List every running message, and not only the slowest.")
@click.option("--watch", "-w", is_flag=True, help="Show it again and again, until Ctrl-C.")
@click.option("--every", type=seconds, default=1.0, metavar="SECONDS", help="For --watch.  [default: 1]")
@state_dir_option
@json_option
def status(running: bool, watch: bool, every: float, state_dir: Path, as_json: bool) -> None:
    """Show every supervisor and actor, what each is handling, and how long its oldest mail has waited."""
    if watch:
        _watch(state_dir, max(every, 0.05), as_json, running)
        return
    with attach(state_dir) as node:
        found, outbound = node.status(), sum(other.waiting for other in node.nodes())
    if as_json:
        print_json(found)
        return
    click.echo("\n".join(_lines(found, running)))
    if outbound:
        say(f"\nWaiting for other nodes or pools: {count(outbound, 'message')}. See `bulkheads nodes`.")


def _lines(found: dict[str, Status], lists_all: bool) -> Iterator[str]:
    under: defaultdict[str | None, list[Status]] = defaultdict(list)
    for entry in found.values():
        under[entry.parent if entry.parent in found else None].append(entry)
    tree = outline(under[None], lambda entry: under[entry.name])
    yield from table_lines([*_HEADINGS, "LAST ERROR"], (_row(entry, guide) for entry, _, guide, _ in tree))
    if limited := [f"{entry.name}: {entry.waiting_for}" for entry in found.values() if entry.waiting_for]:
        yield from ("", *map(safe, limited))
    listed = sorted(
        (work for entry in found.values() for work in entry.handling), key=lambda work: -work.for_s
    )
    if listed := listed if lists_all else [work for work in listed[:_SHOWN_SLOW] if work.for_s >= _LONG_S]:
        yield ""
        yield from table_lines(
            ["RUNNING" if lists_all else "SLOWEST", "KIND", "FOR", "MESSAGE"],
            ([work.recipient, work.kind, age(work.for_s), work.message_id] for work in listed),
        )


def _row(entry: Status, guide: str) -> list[object]:
    is_actor = entry.kind == "actor"
    name = guide + (entry.name if is_actor else f"{entry.name} ({entry.strategy})")
    mail = [entry.queued, entry.parked, entry.running, entry.handled, entry.dead] if is_actor else ["-"] * 5
    pids = ",".join(map(str, entry.pids))
    if len(entry.pids) > _SHOWN_PIDS and is_terminal():
        pids = f"{entry.pids[0]} +{len(entry.pids) - 1}"
    oldest = None if entry.oldest_wait_s is None else age(entry.oldest_wait_s)
    doing = None
    if longest := max(entry.handling, key=lambda work: work.for_s, default=None):
        others = f" +{len(entry.handling) - 1}" if len(entry.handling) > 1 else ""
        doing = f"{longest.kind} {age(longest.for_s)}{others}"
    state = entry.state if entry.next_try_s is None else f"{entry.state} in {entry.next_try_s:.0f} s"
    state += ", paused" * (entry.paused and entry.state != "paused")
    return [name, state, pids, entry.restarts, *mail, oldest, doing, headline(entry.last_error)]


def _looks(state_dir: Path) -> Iterator[dict[str, Status] | str]:
    """The status each time that it is asked for, or why there is none."""
    while True:
        try:
            with attach(state_dir) as node:
                while True:
                    try:
                        yield node.status(_PATIENCE_S)
                    except TimeoutError:
                        yield f"The supervisor process (pid {node.pid}) does not answer."
        except NodeDown as error:
            yield safe(str(error))


def _watch(state_dir: Path, every_s: float, as_json: bool, lists_all: bool) -> None:
    """A terminal is redrawn. Anything else gets one view after another."""
    is_redrawn = is_terminal() and not as_json
    try:
        click.echo(_OWN_SCREEN * is_redrawn, nl=False, color=True)
        for found in _looks(state_dir):
            if isinstance(found, str):
                lines = ["null" if as_json else found]
            else:
                lines = [to_json(found)] if as_json else list(_lines(found, lists_all))
            if is_redrawn:
                room = shutil.get_terminal_size().lines - 2
                if len(lines) > room:
                    lines[room - 1 :] = [f"... and {len(lines) - room + 1} more lines"]
                click.echo("\x1b[H" + "\x1b[K\n".join([clock(time.time()), *lines]) + "\x1b[J", nl=False)
            else:
                click.echo("\n".join(lines if as_json else [clock(time.time()), *lines, ""]))
            time.sleep(every_s)
    finally:
        click.echo(_OLD_SCREEN * is_redrawn, nl=False, color=True)


@click.command()
@name_argument
@state_dir_option
@json_option
def stack(name: str, state_dir: Path, as_json: bool) -> None:
    """Print where each thread and task of NAME is now, in each of its processes, without disturbing it."""
    with attach(state_dir) as node:
        stacks = node.stack(name)
    if as_json:
        print_json(stacks)
    for number, found in enumerate(() if as_json else stacks):
        click.echo("\n" * bool(number), nl=False)
        say(f"{found.actor}, pid {found.pid}")
        block(found.problem or found.text.rstrip(), "  ")
    if not any(found.text for found in stacks):
        why = "gave no stack" if stacks else "has no process now"
        raise click.ClickException(f"{name!r} {why}. See `bulkheads status`.")
