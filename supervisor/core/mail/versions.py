"""The schema versions that each child has run, and since when.

Plain data states no version. It is taken to be at the one that its last recipient ran when it was first
sent, which may be long before a router, a topic or a replay brings it there.
"""

from __future__ import annotations

from ....protocols.addresses import child_of
from ....protocols.envelope import UNSTATED
from ...journal.schema import VersionHistory
from ...journal.writer import Journal


class Versions:
    def __init__(self, journal: Journal, started_at: float) -> None:
        self._journal = journal
        self.loaded_at = started_at
        self.history: dict[str, VersionHistory] = {}

    def note(self, name: str, running: dict[str, int]) -> None:
        known = self.history.setdefault(name, {})
        changed = {kind: v for kind, v in running.items() if kind not in known or known[kind][-1][1] != v}
        for kind, version in changed.items():
            known[kind] = [*known.get(kind, ())[-99:], (self.loaded_at, version)]
        if changed:
            self._journal.save_versions(name, known)

    def when(self, name: str, kind: str, sent_at: float) -> int:
        """The version that ran then, if that was before the running code was loaded."""
        if sent_at >= self.loaded_at or not (changes := self.history.get(child_of(name), {}).get(kind)):
            return UNSTATED
        return next((version for since, version in reversed(changes) if since <= sent_at), changes[0][1])
