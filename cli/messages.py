"""Commands on messages: `send`, `call`, `publish`, `result`, `cancel` and `replay`."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

import bulkheads
from bulkheads import History, Node, NodeDown, Replay, UnknownActor, UnknownMessage

from .common import F, attach, json_option, name_argument, print_json, seconds, state_dir_option
from .display import block, remark, say
from .jsonio import read_payload, to_json
from .progress import showing_progress
from .times import future_moment

_PAYLOAD_HELP = "JSON is the payload: JSON text, - for standard input, or @FILE. Without it, null is sent."


class _PayloadCommand(click.Command):
    """Takes a negative number as JSON, and still refuses a mistyped option."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [param for param in self.params if isinstance(param, click.Option) and not param.is_flag]
        take_values = {name for option in options for name in option.opts}
        marked = list(args)
        for place, word in enumerate(args):
            if word == "--":
                break
            if re.match(r"-\d", word) and not (place and args[place - 1] in take_values):
                marked[place] = f" {word}"  # to click it is no option, and to JSON it is the same number
        return super().parse_args(ctx, marked)


def _message_options(command: F) -> F:
    """KIND and JSON, and options that are named as the keywords of `send`."""
    for decorate in (
        json_option,
        state_dir_option,
        click.option("--traceparent", envvar="TRACEPARENT", show_envvar=True, help="The caller's W3C span."),
        click.option("--ttl", "ttl_s", type=seconds, help="Dead-letter it if it waits for longer."),
        click.option("--delay", "delay_s", type=seconds, default=0, help="Deliver it after this long."),
        click.option("--at", type=future_moment, metavar="TIME", help="Deliver it then: 2026-01-31T09:00."),
        click.option("--idempotency-key", help="A repeat with this key is the same message."),
        click.option("--interrupt", is_flag=True, help="Stop the answer that an agent is giving."),
        click.option("--rate-key", help="What it counts against under key_rate_limit, such as a host."),
        click.option("--priority", type=click.Choice(["low", "normal", "high", "urgent"]), default="normal"),
        click.argument("payload", metavar="[JSON]", required=False),
        click.argument("kind"),
    ):
        command = decorate(command)
    return command


_timeout_option = click.option(
    "--timeout", "timeout_s", type=seconds, help="Give up waiting after this long. Nothing is cancelled."
)


@contextlib.contextmanager
def _sending(state_dir: Path) -> Iterator[Node]:
    """A directory in which a node has run keeps sends for the next. Any other is likely a mistake."""
    has_run = (state_dir / "journal.db").exists()
    with bulkheads.connect(state_dir, wait_s=0, offline=True) if has_run else attach(state_dir) as node:
        yield node
        node.flush()
        if not node.alive:
            remark(
                f"No node is running in {state_dir.absolute()}. The message is kept there for the next one."
            )


def _print_id(message_id: str, as_json: bool) -> None:
    if as_json:
        print_json({"id": message_id})
    else:
        say(message_id)


def _print_reply(reply: Any, as_json: bool) -> None:
    if isinstance(reply, str) and not as_json:
        block(reply)
    else:
        print_json(reply)


@click.command(cls=_PayloadCommand, epilog=_PAYLOAD_HELP)
@name_argument
@_message_options
@click.option("--reply-to", metavar="NAME", help="The actor whose `result` handler gets the outcome.")
def send(name: str, kind: str, payload: str | None, state_dir: Path, as_json: bool, **options: Any) -> None:
    """Send NAME a message, and print its id once it is stored. If no node runs, it waits for the next."""
    value = read_payload(payload)
    with _sending(state_dir) as node:
        message_id = node.ref(name).send(kind, value, **options)
    with contextlib.suppress(UnknownMessage):
        if (letter := History(state_dir).dead_letter(message_id)).reason == "unknown_actor":
            raise UnknownActor(f"{letter.reason}: {letter.error} The message is dead letter {message_id}.")
    _print_id(message_id, as_json)


@click.command(cls=_PayloadCommand, epilog=_PAYLOAD_HELP)
@name_argument
@_message_options
@_timeout_option
def call(name: str, kind: str, payload: str | None, state_dir: Path, as_json: bool, **options: Any) -> None:
    """Send NAME a message, and print the reply."""
    value = read_payload(payload)
    with attach(state_dir) as node:
        reply = node.ref(name).call(kind, value, **options)
    _print_reply(reply, as_json)


@click.command(cls=_PayloadCommand, epilog=_PAYLOAD_HELP)
@click.argument("topic")
@_message_options
def publish(
    topic: str, kind: str, payload: str | None, state_dir: Path, as_json: bool, **options: Any
) -> None:
    """Send a copy to each subscriber of TOPIC, and print the publication's id once it is stored."""
    value = read_payload(payload)
    with _sending(state_dir) as node:
        message_id = node.publish(topic, kind, value, **options)
    _print_id(message_id, as_json)


@click.command()
@click.argument("message_id", metavar="ID")
@_timeout_option
@state_dir_option
@json_option
def result(message_id: str, timeout_s: float | None, state_dir: Path, as_json: bool) -> None:
    """Wait for a message to end, and print its reply as `call` would have. A terminal shows its progress."""
    with attach(state_dir) as node, showing_progress(node, message_id.strip()):
        reply = node.result(message_id.strip(), timeout_s)
    _print_reply(reply, as_json)


@click.command()
@click.argument("message_id", metavar="ID")
@state_dir_option
def cancel(message_id: str, state_dir: Path) -> None:
    """Withdraw a waiting message, stop a running one and its nested calls, or end a timer."""
    with attach(state_dir) as node:
        if not node.cancel(message_id.strip()):
            state = node.history.message(message_id).state
            raise click.ClickException(f"{message_id} has ended already ({state}), so nothing was cancelled.")
    say(f"Cancelled {message_id}.")


@click.command()
@click.argument("message_id")
@click.option("--to", metavar="NAME", help="Deliver it to this actor instead.")
@click.option("--payload", metavar="JSON", help="Deliver this instead: JSON text, - or @FILE.")
@click.option("--dry-run", is_flag=True, help="Show what would be sent. Works while the node is down.")
@state_dir_option
@json_option
def replay(
    message_id: str, to: str | None, payload: str | None, dry_run: bool, state_dir: Path, as_json: bool
) -> None:
    """Deliver a stored message again, as a new trace linked to the old, and print the new id.

    Nothing upstream of it runs.
    """
    change = {} if payload is None else {"payload": read_payload(payload)}
    try:
        node = attach(state_dir)
    except NodeDown:
        if not dry_run:
            raise
        old = History(state_dir).message(message_id)
        sent = Replay(None, old.id, to or old.recipient, old.kind, change.get("payload", old.payload))
    else:
        with node:
            sent = node.replay(message_id, to=to, dry_run=dry_run, **change)
    if as_json:
        print_json(sent)
    else:
        say(sent.id or f"Would send {sent.kind} to {sent.recipient}, with {to_json(sent.payload)}")
