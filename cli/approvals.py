"""`approvals`, `approve` and `reject`."""

from __future__ import annotations

import os
import pwd
from pathlib import Path
from typing import Any

import click

from bulkheads import Approval, History

from ..protocols.approvals import outcome_of
from ..protocols.words import preview
from .arguments import arguments_of
from .common import attach, json_option, print_json, state_dir_option
from .display import block, clock, remark, say, table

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
@click.option("--answered", is_flag=True, help="List those that were answered, latest first.")
@click.option("--actor", metavar="NAME", help="Only those of this actor, or of any of its keys.")
@click.option("--word", default="", help="Only those with this text in a question, details or note.")
@click.option("--limit", type=click.IntRange(1, 2**31), metavar="N", help="Only the first N.")
@click.option("--after", metavar="ID", help="Only those that follow this one.")
@state_dir_option
@json_option
def approvals(
    approval_id: str | None,
    limit: int | None,
    after: str | None,
    state_dir: Path,
    as_json: bool,
    **filters: Any,
) -> None:
    """List the open approvals, oldest first, or show one with its details. Works while the node is down."""
    history = History(state_dir)
    if approval_id is not None:
        (print_json if as_json else _show)(history.approval(approval_id, answered=True))
        return
    last = history.approval(after, answered=filters["answered"]) if after else None
    found = history.approvals(limit=limit and limit + 1, after=last, **filters)
    if as_json:
        print_json(found[:limit])
    elif found and filters["answered"]:
        table(["ID", "ANSWERED", "ANSWER", "BY", "ACTOR", "QUESTION"], map(_answered_row, found[:limit]))
        for approval in found[:limit]:
            if approval.decision is not None and approval.decision.note:
                say(f"The note on {approval.id}:")
                block(approval.decision.note, "  ")
    elif found:
        rows = ([a.id, clock(a.asked_at), clock(a.expires_at), a.actor, _gist(a)] for a in found[:limit])
        table(["ID", "ASKED", "EXPIRES", "ACTOR", "QUESTION"], rows)
    else:
        say("No approval matches." if after or any(filters.values()) else "Nothing waits for a person.")
    if limit and len(found) > limit:
        remark(f"There are more. Add --after {found[limit - 1].id}.")


def _gist(approval: Approval) -> str:
    return "  ".join([*approval.question.strip().splitlines()[:1], preview(approval.details)]).rstrip()


def _answered_row(approval: Approval) -> list[object]:
    assert approval.decision is not None and approval.answered_at is not None
    answer = [clock(approval.answered_at), outcome_of(approval.decision), approval.decision.by]
    return [approval.id, *answer, approval.actor, _gist(approval)]


def _show(approval: Approval) -> None:
    facts = {
        "id": approval.id,
        "actor": approval.actor,
        "stage": approval.label,
        "message": approval.message_id,
    }
    facts["asked"] = clock(approval.asked_at)
    if (decision := approval.decision) is None:
        facts["expires"] = clock(approval.expires_at)
    else:
        facts |= {
            "answer": outcome_of(decision),
            "by": decision.by,
            "answered": clock(approval.answered_at or 0),
        }
    for label, text in facts.items():
        if text:
            say(f"{label + ':':<9} {text}")
    # Indented, so that none can pass for one of the lines above.
    for label, text in {
        "note": decision.note if decision is not None else "",
        "question": approval.question,
    }.items():
        if text:
            say(f"{label}:")
            block(text, "  ")
    if arguments := arguments_of(approval.details):
        say("details:")
    for name, text, is_block in arguments:
        if is_block:
            if name:
                say(f"  {name}:")
            block(text.rstrip("\n"), "  | ")
        else:
            say(f"  {name}: {text}" if name else f"  {text}")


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
