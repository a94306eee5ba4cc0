"""Stored states. A large one is a whole copy followed by deltas, so that a write costs what has changed."""

from __future__ import annotations

import sqlite3
from typing import Any, NamedTuple

from . import checksums, deltas

_LARGE_BYTES = 32 * 1024
_MOST_DELTAS = 1000
"""Each slows a load."""
_MOST_REMEMBERED = 10_000
_unpack_delta = checksums.reader(deltas.Delta)

Write = tuple[str, tuple[Any, ...]]


class _Chain(NamedTuple):
    state_hash: int
    length: int
    size: int


class StateWriter:
    def __init__(self) -> None:
        self._chains: dict[str, _Chain] = {}
        """What has been written for each large state since it was last whole."""

    def write(self, name: str, state: bytes | None, previous: bytes | None) -> Write:
        """`previous` is used only if it is what was written last."""
        chain = self._chains.pop(name, None)
        if state is None:
            return "DELETE FROM states WHERE name = ?", (name,)
        if len(state) >= _LARGE_BYTES:
            if len(self._chains) >= _MOST_REMEMBERED:
                self.forget()
            if chain and previous and chain.state_hash == hash(previous) and chain.length < _MOST_DELTAS:
                delta = deltas.between(previous, state, most_bytes=(len(state) - chain.size) // 2)
                if delta is not None:
                    body = checksums.pack(delta)
                    self._chains[name] = _Chain(hash(state), chain.length + 1, chain.size + len(body))
                    return "INSERT INTO state_deltas VALUES (NULL, ?, ?)", (name, body)
            self._chains[name] = _Chain(hash(state), 0, 0)
        return "REPLACE INTO states VALUES (?, ?)", (name, checksums.add(state))

    def forget(self) -> None:
        """Each state is next written whole."""
        self._chains.clear()


def read_state(db: sqlite3.Connection, name: str, *, journal_format: int) -> bytes | None:
    """Raises `checksums.Damage`."""
    query = "SELECT 0, body FROM states WHERE name = ?1"
    if journal_format >= 3:
        query += " UNION ALL SELECT position, body FROM state_deltas WHERE name = ?1"
    rows = sorted(db.execute(query, (name,)))
    if not rows or rows[0][0]:
        return None
    whole = checksums.verify(rows[0][1]) if journal_format >= 3 else rows[0][1]
    return deltas.apply(whole, (_unpack_delta(body) for _, body in rows[1:]))
