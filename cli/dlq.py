"""`dlq list|show|retry|purge`."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from bulkheads import ChildError, DeadLetter, History, UnknownMessage

from ..protocols.words import preview
from .common import F, attach, json_option, print_json, state_dir_option
from .display import block, clock, count, headline, remark, say, table
from .jsonio import read_payload, to_json

_PAGE = 500


def _filter_options(command: F) -> F:
    """Named as the keywords of `History.dead_letters`."""
    for decorate in (
        click.option("--trace", "trace_id", metavar="ID", help="Only those of this trace."),
        click.option("--kind", help="Only those of this kind."),
        click.option("--reason", help="Only those with this reason, such as crashed."),
        click.option("--recipient", metavar="NAME", help="Only those for this actor."),
    ):
        command = decorate(command)
    return command


def _letters(history: History, filters: dict[str, Any], page_size: int = _PAGE) -> Iterator[DeadLetter]:
    after = 0
    while True:
        page = history.dead_letters(after=after, limit=page_size, **filters)
        yield from page
        if len(page) < page_size:
            return
        after = page[-1].position


def _check_choice(ids: tuple[str, ...], everything: bool, filters: dict[str, Any]) -> None:
    is_bulk = everything or any(value is not None for value in filters.values())
    if ids and is_bulk:
        raise click.UsageError("Give ids, or else filters or --all, but not both.")
    if not ids and not is_bulk:
        raise click.UsageError("Say which dead letters: give ids, a filter, or --all.")


def _chosen(history: History, ids: tuple[str, ...], filters: dict[str, Any]) -> list[str]:
    """Settled before anything changes: one wrong id changes nothing, and a second death is not retried."""
    letters = map(history.dead_letter, ids) if ids else _letters(history, filters)
    return list(dict.fromkeys(letter.id for letter in letters))


@click.group("dlq")
@state_dir_option
def command(state_dir: Path) -> None:
    """Messages that were given up on. `list` and `show` work while the node is down."""


@command.command("list")
@_filter_options
@click.option("--limit", type=click.IntRange(0, 2**31), metavar="N", help="Only the oldest N.")
@state_dir_option
@json_option
def list_letters(limit: int | None, state_dir: Path, as_json: bool, **filters: Any) -> None:
    """List dead letters, oldest first."""
    matching = _letters(History(state_dir), filters, _PAGE if limit is None else min(_PAGE, limit + 1))
    letters = itertools.islice(matching, limit)
    if as_json:
        _stream_array(letters)
    elif rows := [_row(letter) for letter in letters]:
        table(["ID", "DIED", "RECIPIENT", "KIND", "REASON", "ATTEMPTS", "PAYLOAD", "ERROR"], rows)
    elif limit != 0:
        say("No dead letters match." if any(filters.values()) else "No dead letters.")
    if next(matching, None):
        remark(f"Only the oldest {limit} are shown. Raise --limit, or leave it out, for more.")


def _row(letter: DeadLetter) -> list[object]:
    names = [letter.recipient, letter.kind, letter.reason]
    return [
        letter.id,
        clock(letter.dead_at),
        *names,
        letter.attempts,
        preview(letter.payload)[:40],
        headline(letter.error),
    ]


def _stream_array(letters: Iterator[DeadLetter]) -> None:
    """A long queue's payloads need not fit in memory together."""
    lead = "["
    for letter in letters:
        click.echo(lead + to_json(letter), nl=False)
        lead = ",\n "
    click.echo("[]" if lead == "[" else "]")


@command.command()
@click.argument("message_id", metavar="ID")
@state_dir_option
@json_option
def show(message_id: str, state_dir: Path, as_json: bool) -> None:
    """Show a dead letter with its payload and traceback."""
    letter = History(state_dir).dead_letter(message_id)
    if as_json:
        print_json(letter)
        return
    facts = {
        "id": letter.id,
        "trace": letter.trace_id,
        "sender": letter.sender,
        "recipient": letter.recipient,
        "kind": letter.kind,
        "priority": letter.priority,
        "version": letter.version,
        "sent": clock(letter.sent_at),
        "died": clock(letter.dead_at),
        "reason": letter.reason,
        "attempts": letter.attempts,
        "payload": to_json(letter.payload),
    }
    for name, value in facts.items():
        say(f"{name:<11}{value}")
    block(f"\n{letter.error}")


@command.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@_filter_options
@click.option("--all", "everything", is_flag=True, help="Every dead letter.")
@click.option("--payload", metavar="JSON", help="A corrected payload for one id: JSON text, - or @FILE.")
@state_dir_option
@json_option
def retry(
    ids: tuple[str, ...],
    everything: bool,
    payload: str | None,
    state_dir: Path,
    as_json: bool,
    **filters: Any,
) -> None:
    """Queue dead letters again, each once. They keep their ids and steps, and get new attempts."""
    _check_choice(ids, everything, filters)
    if payload is not None and len(ids) != 1:
        raise click.UsageError("--payload corrects one dead letter. Give exactly one id.")
    change = {} if payload is None else {"payload": read_payload(payload)}
    retried, refusals = [], []
    with attach(state_dir) as node:
        for message_id in _chosen(node.history, ids, filters):
            try:
                node.retry_dead_letter(message_id, **change)
                retried.append(message_id)
            except (UnknownMessage, ChildError) as error:  # one refusal must not hold up the rest
                refusals.append(str(error))
    if as_json:
        print_json({"retried": retried})
    else:
        say(f"Retried {count(len(retried), 'dead letter')}.")
    if refusals:
        raise click.ClickException(f"{len(refusals)} could not be retried. {refusals[0]}")


@command.command()
@click.argument("ids", nargs=-1, metavar="[ID]...")
@_filter_options
@click.option("--all", "everything", is_flag=True, help="Every dead letter.")
@state_dir_option
@json_option
def purge(ids: tuple[str, ...], everything: bool, state_dir: Path, as_json: bool, **filters: Any) -> None:
    """Delete dead letters for good."""
    _check_choice(ids, everything, filters)
    with attach(state_dir) as node:
        chosen = _chosen(node.history, ids, filters)
        # In pages, since the node serves nobody else during one.
        purged = sum(node.purge_dead_letters(chosen[at : at + _PAGE]) for at in range(0, len(chosen), _PAGE))
    if as_json:
        print_json({"purged": purged})
    else:
        say(f"Purged {count(purged, 'dead letter')}.")
