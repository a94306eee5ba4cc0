"""Deleting a key's rows. The counts of what was handled stay as they are."""

import json
import sqlite3

from ....protocols import addresses
from ....protocols.envelope import NO_REPLY, Failure, Outcome
from ....protocols.runs import count_of
from ..index import SerialSet
from ..lookup import row_with
from ..schema import pack, unpack_endings, unpack_mail, unpack_unopened
from .reach import Owner, Reach

ERASED = Failure("erased", "the key that it belonged to has been erased")
_EACH = "IN (SELECT value FROM json_each(:ids))"
_FIRST_OF_ROW = "SELECT max(serial) FROM mail WHERE serial <= ?"


def erase(db: sqlite3.Connection, owner: Owner, reach: Reach) -> bool:
    """Within the caller's transaction. False if there were none."""
    child, before = addresses.child_of(owner.address), db.total_changes
    db.create_function("is_own", 1, lambda name: name is not None and owner.is_named(name))
    db.create_function("is_about", 3, reach.is_about)
    given = {"ids": json.dumps(list(reach.ids)), "address": owner.address, "child": child}
    _drop_mail(db, reach.serials)
    # An idempotency key stays taken, or a sender that repeats it would bring the message back.
    kept = db.execute(
        f"SELECT id FROM outcomes WHERE is_own(recipient) OR is_own(sender) OR id {_EACH}",
        {"ids": json.dumps(list(reach.outcomes))},
    )
    db.executemany(
        "UPDATE outcomes SET body = ?, recipient = NULL, sender = NULL WHERE id = ?",
        [(pack(Outcome(message_id, NO_REPLY, ERASED)), message_id) for (message_id,) in kept.fetchall()],
    )
    recorded = f"(is_own(actor) OR message_id {_EACH})"
    for statement in (
        "DELETE FROM states WHERE name = :address",
        f"DELETE FROM steps WHERE id {_EACH}",
        f"DELETE FROM dead WHERE id {_EACH}",
        f"DELETE FROM transcripts WHERE {recorded}",
        f"DELETE FROM answers WHERE {recorded}",
        f"DELETE FROM activities WHERE {recorded} AND id < (SELECT max(id) FROM activities)",
        # The last stays as a blank, so that its id is not used again.
        f"UPDATE activities SET (actor, message_id, trace_id, kind, name, details) = "
        f"('', '', '', 'erased', '', x'80') WHERE {recorded}",
        "DELETE FROM helpers WHERE owner = :address",
    ):
        db.execute(statement, given)
    db.executemany("DELETE FROM states WHERE name = ?", [(name,) for name in reach.left_helpers])
    db.execute("DELETE FROM rates WHERE name = ? AND key = ?", (child, addresses.key_of(owner.address)))
    db.execute("DELETE FROM events WHERE is_own(name) OR is_about(name, message_id, at)")
    has_any = db.total_changes > before
    # The report of a shared process's crash ends with what any of its keys printed.
    db.execute("DELETE FROM events WHERE name = :child AND kind = 'crashed'", given)
    return has_any


def _drop_mail(db: sqlite3.Connection, serials: set[int]) -> None:
    db.executemany("DELETE FROM attempts WHERE serial = ?", [(serial,) for serial in serials])
    for first in {db.execute(_FIRST_OF_ROW, (serial,)).fetchone()[0] for serial in serials} - {None}:
        mail = row_with(db, first).values()
        if len(rest := [envelope for envelope in mail if envelope.serial not in serials]) < len(mail):
            db.execute("UPDATE mail SET body = ? WHERE serial = ?", (pack(rest), first))


def drop_orphans(db: sqlite3.Connection) -> SerialSet:
    """Drop the replies and errors of all messages that are gone. Returns those that are left."""
    left, emptied = _stored_serials(db), []
    for row, body in db.execute("SELECT row, body FROM endings"):
        endings, has_changed = unpack_endings(body), False
        for ending in endings:
            for place in [place for place in ending.replies if ending.serials[place] not in left]:
                del ending.replies[place]
                has_changed = True
            if ending.failure not in (None, ERASED) and not any(serial in left for serial in ending.serials):
                ending.failure, has_changed = ERASED, True
        if has_changed:
            emptied.append((pack(endings), row))
    with db:
        db.execute("BEGIN IMMEDIATE")
        db.executemany("UPDATE endings SET body = ? WHERE row = ?", emptied)
    return left


def _stored_serials(db: sqlite3.Connection) -> SerialSet:
    serials = SerialSet()
    for first, count, body in db.execute("SELECT serial, count, body FROM mail"):
        if count_of(unpack_unopened(body)) == count:
            serials.add_run(first, count)
        else:
            for envelope in unpack_mail(body):
                serials.add_run(envelope.serial, 1)
    return serials
