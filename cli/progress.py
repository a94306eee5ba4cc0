"""Where messages stand: `messages`, and the bar that `result` draws."""

import contextlib
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bulkheads import BulkheadsError, MessageInfo, Node, Progress

from ..supervisor.journal.infos import STATES
from .common import json_option, print_json, reading, state_dir_option
from .display import clock, remark, say, table
from .text import safe

_LOOK_S = 0.2


@click.command()
@click.argument("message_id", metavar="[ID]", required=False)
@click.option("--actor", metavar="NAME", help="Only those to this actor, or to any of its keys.")
@click.option("--kind", help="Only those of this kind.")
@click.option("--state", type=click.Choice(STATES), metavar="STATE", help="Only those that are, say, queued.")
@click.option("--count", "only_counts", is_flag=True, help="Print only how many there are.")
@click.option("--limit", type=click.IntRange(1, 2**31), default=20, metavar="N", help="[default: 20]")
@click.option("--after", type=click.IntRange(1, 2**62), metavar="N", help="Read on from this position.")
@state_dir_option
@json_option
def messages(
    message_id: str | None,
    only_counts: bool,
    limit: int,
    after: int | None,
    state_dir: Path,
    as_json: bool,
    **filters: Any,
) -> None:
    """Show where the message ID stands, or list or count messages, newest first."""
    with reading(state_dir) as history:
        if only_counts:
            return print_json(history.count(**filters))
        found = (
            [history.info(message_id)]
            if message_id
            else history.messages(after=after, limit=limit, **filters)
        )
    if as_json:
        print_json(found[0] if message_id else found)
    elif found:
        rows = (
            [m.id, clock(m.sent_at), f"{m.recipient}.{m.kind}", m.state, m.attempts, _detail(m)]
            for m in found
        )
        table(["ID", "SENT", "MESSAGE", "STATE", "ATTEMPTS", "DETAIL"], rows)
    else:
        say("No message matches.")
    if len(found) == limit and not message_id:
        remark(f"There may be more: add --after {found[-1].position}.")
    return None


def _detail(info: MessageInfo) -> str:
    next_try = f"next try at {clock(info.next_try_at)}" if info.next_try_at else ""
    return ", ".join(filter(None, [_counted(info.progress), next_try, info.error]))


def _counted(progress: Progress | None) -> str:
    if progress is None:
        return ""
    amounts = (f"{round(each, 2):,}" for each in (progress.done, progress.total) if each is not None)
    return f"{' of '.join(amounts)} {progress.note}".rstrip()


@contextlib.contextmanager
def showing_progress(node: Node, message_id: str) -> Iterator[None]:
    """On standard error, if that is a terminal. The bar is gone before the reply is printed."""
    done = threading.Event()
    drawer = threading.Thread(target=_draw, args=(node, message_id, done), daemon=True)
    if sys.stderr.isatty():
        drawer.start()
    try:
        yield
    finally:
        done.set()
        if drawer.is_alive():
            drawer.join()


def _draw(node: Node, message_id: str, done: threading.Event) -> None:
    if done.wait(_LOOK_S):
        return
    from rich import console, progress

    state, detail = (
        progress.TextColumn(f"{{task.fields[{name}]}}", markup=False) for name in ("state", "detail")
    )
    with progress.Progress(
        state, progress.BarColumn(), detail, console=console.Console(stderr=True), transient=True
    ) as bar:
        task = bar.add_task("", total=None, state="", detail="")
        while not done.is_set():
            with contextlib.suppress(BulkheadsError):  # the wait for the reply tells of that
                info = node.info(message_id)
                reached, total = (info.progress.done, info.progress.total) if info.progress else (0, None)
                bar.update(task, completed=reached, total=total, state=info.state, detail=safe(_detail(info)))
            done.wait(_LOOK_S)
