"""The keys of a keyed child that the journal has anything of."""

import heapq
import sqlite3

from .lookup import MessageLookup
from .schema import format_of


def addresses_under(
    db: sqlite3.Connection, lookup: MessageLookup, child: str, after: str, limit: int
) -> list[str]:
    """In order, from the first that follows `after`. `limit` is -1 for all."""
    first, end = f"{child}/", f"{child}0"  # "0" follows the slash
    columns = [("states", "name"), ("dead", "recipient"), *[("transcripts", "actor")] * (format_of(db) >= 3)]
    found = {
        e.recipient
        for e in lookup.unfinished(whole=False)
        if first <= e.recipient < end and e.recipient > after
    }
    for table, column in columns:
        query = (
            f"SELECT DISTINCT {column} FROM {table} WHERE {column} >= ? AND {column} < ? ORDER BY 1 LIMIT ?"
        )
        found.update(name for (name,) in db.execute(query, (f"{after}\1" if after else first, end, limit)))
    return sorted(found) if limit < 0 else heapq.nsmallest(limit, found)
