"""The sink's judgement of a stream that should read 0, 1, 2 and so on."""

from __future__ import annotations

from pydantic import BaseModel


class ChaosTally(BaseModel):
    """It keeps the gaps and not the numbers, so a sound stream of any length takes a few bytes."""

    expected: int = 0
    gaps: list[tuple[int, int]] = []
    """Half-open ranges below `expected` that have not arrived."""
    duplicated: int = 0
    reordered: int = 0
    of_senders: dict[str, ChaosTally] = {}
    """The streams of the shared processes, and of the senders that were killed."""

    def see(self, number: int) -> None:
        if number >= self.expected:
            if number > self.expected:
                self.gaps.append((self.expected, number))
            self.expected = number + 1
            return
        for place, (low, high) in enumerate(self.gaps):
            if low <= number < high:
                self.gaps[place : place + 1] = [
                    (a, b) for a, b in ((low, number), (number + 1, high)) if a < b
                ]
                self.reordered += 1
                return
        self.duplicated += 1

    def lost(self, sent: int) -> int:
        return sum(high - low for low, high in self.gaps) + max(0, sent - self.expected)
