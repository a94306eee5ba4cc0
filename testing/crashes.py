"""Points at which an actor is to be killed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from ..protocols.addresses import child_of

Point = Literal["before_step", "in_step", "after_step", "before_commit"]

_MAX_SEEN = 20


class CrashNotReached(AssertionError):
    """The test asked for a crash that never happened, so it has not tested what it meant to."""


@dataclass(eq=False)
class Crash:
    """Made by `Harness.crash`. `count` is how often it has happened."""

    name: str
    point: Point
    step: str = ""
    kind: str | None = None
    times: int = 1
    count: int = 0
    _seen: dict[str, None] = field(default_factory=dict, repr=False)

    def _strikes(self, name: str, kind: str, point: Point, step: str) -> bool:
        if self.count == self.times or self.name not in (name, child_of(name)) or point != self.point:
            return False
        if step == self.step and self.kind in (None, kind):
            self.count += 1
            return True
        if len(self._seen) < _MAX_SEEN:
            self._seen[f"{step!r} in {kind!r}" if step else repr(kind)] = None
        return False

    def _complaint(self) -> str:
        where = f"{self.point}={self.step or True!r}" + (f" in {self.kind!r}" if self.kind else "")
        how = f"got there only {self.count} of {self.times} times" if self.count else "never got there"
        seen = f" It did reach {', '.join(self._seen)}." if self._seen else ""
        return f"{self.name!r} was to crash at {where}, and {how}.{seen}"
