"""The ids that have come from other nodes, so that a repeat is known long after its history is pruned.

A sender's ids count up, so one row of bits holds 256 of them.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Sequence
from typing import Any

_BITS = {f"{place:02x}": 1 << place for place in range(256)}


class SeenIds:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self.unsaved: dict[str, int] = {}

    def __contains__(self, message_id: str) -> bool:
        bucket, bit = _place(message_id)
        return bool(self._bits(bucket) & bit)

    def add(self, message_id: str) -> bool:
        """False if it had arrived before."""
        bucket, bit = _place(message_id)
        bits = self._bits(bucket)
        self.unsaved[bucket] = bits | bit
        return not bits & bit

    def writes(self, now: float) -> list[tuple[str, Sequence[Any]]]:
        return [
            ("REPLACE INTO arrivals VALUES (?, ?, ?)", (bucket, now, bits.to_bytes(32)))
            for bucket, bits in self.unsaved.items()
        ]

    def _bits(self, bucket: str) -> int:
        if bucket in self.unsaved:
            return self.unsaved[bucket]
        found = self._db.execute("SELECT bits FROM arrivals WHERE bucket = ?", (bucket,)).fetchone()
        return int.from_bytes(found[0]) if found else 0


def _place(message_id: str) -> tuple[str, int]:
    bit = _BITS.get(message_id[-2:])
    return (message_id[:-2], bit) if bit else (f"={message_id}", 1)
