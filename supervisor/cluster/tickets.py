"""The work queue's tickets for the jobs that this node has borrowed."""

from __future__ import annotations

from ...protocols.envelope import Outcome


class Tickets:
    def __init__(self) -> None:
        self.open: dict[str, list[str]] = {}
        """By message id. A message that is lent to us again has several."""
        self.ended: dict[bool, list[str]] = {True: [], False: []}
        """To settle, by whether the work was done."""

    def clear(self) -> None:
        self.open, self.ended = {}, {True: [], False: []}

    def note_told(self, outcomes: list[Outcome]) -> None:
        """Their senders have been sent these, so the jobs are done."""
        for outcome in outcomes if self.open else ():
            self.ended[True] += self.open.pop(outcome.id, ())
