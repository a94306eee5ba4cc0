"""`approvals`, `approve` and `reject`."""

from __future__ import annotations

import os
import pwd
from pathlib import Path

import click

from bulkheads import Approval, History

from .common import attach, json_option, print_json, state_dir_option
from .display import block, clock, say, table
from .jsonio import to_json

_id_argument = click.argument("approval_id", metavar="ID")
_note_option = click.option("--note", default="", metavar="TEXT", help="Why. The actor that asked gets it.")


def os_user() -> str:
    """By the process's user id, since anyone can set $USER."""
    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:
        return f"uid {os.getuid()}"


@click.command()
@click.argument("approval_id", metavar="[ID]", required=False)
@state_dir_option
@json_option
def approvals(approval_id: str | None, state_dir: Path, as_json: bool) -> None:
    """List the open approvals, oldest first, or show one with its details. Works while the node is down."""
    history = History(state_dir)
    found = history.approvals(limit=None) if approval_id is None else history.approval(approval_id)
    if as_json:
        print_json(found)
    elif isinstance(found, Approval):
        _show(found)
    elif found:
        rows = (
            [a.id, clock(a.asked_at), clock(a.expires_at), a.actor, a.question.strip().splitlines()[0]]
            for a in found
        )
        table(["ID", "ASKED", "EXPIRES", "ACTOR", "QUESTION"], rows)
    else:
        say("Nothing waits for a person.")


def _show(approval: Approval) -> None:
    facts = {"id": approval.id, "actor": approval.actor, "message": approval.message_id}
    for label, text in (
        facts | {"asked": clock(approval.asked_at), "expires": clock(approval.expires_at)}
    ).items():
        say(f"{label + ':':<9} {text}")
    # Indented, so that neither can pass for one of the lines above.
    say("question:")
    block(approval.question, "  ")
    if (details := approval.details) is not None:
        say("details:")
        block(details if isinstance(details, str) else to_json(details, 2), "  ")


@click.command()
@_id_argument
@_note_option
@state_dir_option
def approve(approval_id: str, note: str, state_dir: Path) -> None:
    """Let the work go on. The first answer stands."""
    with attach(state_dir) as node:
        node.approve(approval_id, note, by=os_user())
    say(f"Approved {approval_id}.")


@click.command()
@_id_argument
@_note_option
@state_dir_option
def reject(approval_id: str, note: str, state_dir: Path) -> None:
    """Refuse it. The first answer stands."""
    with attach(state_dir) as node:
        node.reject(approval_id, note, by=os_user())
    say(f"Rejected {approval_id}.")
