"""Whether to restart, how soon, and when to give up."""

from collections import deque
from typing import NamedTuple

from ...protocols.specs import Restart, Supervisor
from .commands import Exit

QUICK_RESTARTS = 3


def should_restart(restart: Restart, how: Exit) -> bool:
    return restart == "permanent" or (restart == "transient" and how is not Exit.NORMAL)


class Chain(NamedTuple):
    """Restart attempts with no successful start between them."""

    failures: int = 0
    counted: int = 0

    def extended(self, other: "Chain") -> "Chain":
        """The longer of two chains, after one more failed start."""
        return Chain(max(self.failures, other.failures) + 1, max(self.counted, other.counted) + 1)


def backoff_s(spec: Supervisor, failures: int) -> float:
    return min(spec.backoff_s * 2.0 ** min(failures - 1, 64), spec.max_backoff_s)


class Streak(NamedTuple):
    """A child's restarts in a row, each within `period_s` of the one before."""

    length: int = 0
    last_at: float = 0.0

    def extended(self, spec: Supervisor, now: float) -> tuple["Streak", float]:
        """With one more restart, and how long that is to wait."""
        length = self.length + 1 if now - self.last_at <= spec.period_s else 1
        is_slowed = spec.max_restarts == "auto" and length > QUICK_RESTARTS
        delay_s = backoff_s(spec, length - QUICK_RESTARTS) if is_slowed else 0.0
        return Streak(length, now + delay_s), delay_s


class RestartIntensity:
    """The restarts that one run of a supervisor has used."""

    def __init__(self, spec: Supervisor) -> None:
        self._spec = spec
        self._times: deque[float] = deque()

    def try_spend(self, now: float, chain: Chain) -> bool:
        """Count one restart. A chain never expires, or backing off would outlast any period."""
        if (limit := self._spec._restart_limit) is None:
            return True
        while self._times and now - self._times[0] > self._spec.period_s:
            self._times.popleft()
        self._times.append(now)
        return max(len(self._times), chain.counted) <= limit
