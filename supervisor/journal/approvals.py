"""Reading approvals. An open one is a step with no answer beside it, and an answered one has a row."""

import contextlib
import json
import sqlite3
import time
from collections.abc import Collection, Iterator

from ...protocols import approvals
from ...protocols.records import Approval, Decision
from . import checksums
from .lookup import MessageLookup
from .schema import format_of
from .spans import plain

_UNREADABLE = (TypeError, KeyError, ValueError, checksums.Damage)
"""A sandboxed actor can store anything."""
_LATEST = 1e11


def read_open(db: sqlite3.Connection, lookup: MessageLookup, wanted: str, after: int) -> Iterator[Approval]:
    """Oldest first. `wanted` is an id, or "*"."""
    unanswered = (
        "SELECT rowid FROM steps AS asked WHERE name GLOB ? AND id NOT IN (SELECT id FROM dead) "
        "AND NOT EXISTS "
        "(SELECT 1 FROM steps WHERE id = asked.id AND name = replace(asked.name, ':asked', ':answer'))"
    )
    query = (
        f"SELECT rowid, id, name, value FROM steps WHERE rowid > ? AND rowid IN ({unanswered}) ORDER BY rowid"
    )
    for position, message_id, name, asked in db.execute(query, (after, approvals.asked_step(wanted))):
        with contextlib.suppress(*_UNREADABLE):
            message = lookup.message(message_id)
            found = _approval(
                position, name.split(":")[1], message_id, message.recipient if message else "", asked
            )
            if time.time() < found.expires_at:
                yield found


def read_answered(
    db: sqlite3.Connection, wanted: str, after: int, of: Collection[str] | None = None
) -> Iterator[Approval]:
    """The latest answer first. `of` holds the ids of their messages."""
    if format_of(db) < 3:
        return
    query = (
        "SELECT position, id, message_id, actor, asked, answer, at FROM answers "
        "WHERE id GLOB ?1 AND position < ?2 "
        "AND (?3 IS NULL OR message_id IN (SELECT value FROM json_each(?3))) ORDER BY position DESC"
    )
    for row in db.execute(query, (wanted, after or 2**62, of and json.dumps(list(of)))):
        with contextlib.suppress(*_UNREADABLE):
            yield _approval(*row)


def _approval(
    position: int,
    approval_id: str,
    message_id: str,
    actor: str,
    question: bytes,
    answer: bytes | None = None,
    answered_at: float | None = None,
) -> Approval:
    asked, decision = plain(bytes(checksums.verify_any(question))), None
    times = float(asked["asked_at"]), float(asked["expires_at"])
    if not all(0 <= at < _LATEST for at in times):
        raise ValueError
    if answer:
        said = Decision(**plain(bytes(checksums.verify(answer))))
        decision = Decision(bool(said.approved), str(said.note), str(said.by), bool(said.timed_out))
    texts, label = (actor or str(asked["actor"]), str(asked["question"])), str(asked.get("label", ""))
    return Approval(
        approval_id,
        message_id,
        *texts,
        asked["details"],
        *times,
        label or None,
        decision,
        answered_at,
        position,
    )
