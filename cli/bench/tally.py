"""Count messages and their latencies in bounded memory, and tell whether all arrived."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

_BUCKETS_PER_E = 100  # each bucket is 1% wide, so an hour and a microsecond are 2,200 apart
_FLOOR_S = 1e-7


@dataclass
class SequenceCheck:
    """A set of message numbers. The checksum shows a loss that a duplicate would hide from the count."""

    count: int = 0
    checksum: int = 0

    def add(self, seq: int) -> None:
        self.count += 1
        self.checksum += hash((seq,))  # mixed, unlike an integer's hash, and the same in every process

    def __add__(self, other: SequenceCheck) -> SequenceCheck:
        return SequenceCheck(self.count + other.count, self.checksum + other.checksum)


@dataclass
class BenchTally:
    """What has arrived, and how long after it was due to be sent."""

    roll: SequenceCheck = field(default_factory=SequenceCheck)
    buckets: dict[int, int] = field(default_factory=dict)
    max_s: float = 0.0
    last_at: float = 0.0

    def add(self, seq: int, due_at: float, now: float) -> None:
        self.roll.add(seq)
        self.last_at = now
        latency_s = now - due_at
        if latency_s > self.max_s:
            self.max_s = latency_s
        bucket = math.ceil(math.log(latency_s if latency_s > _FLOOR_S else _FLOOR_S) * _BUCKETS_PER_E)
        self.buckets[bucket] = self.buckets.get(bucket, 0) + 1

    def percentile_s(self, percent: float) -> float | None:
        """At most 1% too high, and never too low."""
        left = math.ceil(round(self.roll.count * percent / 100, 6))
        for bucket, count in sorted(self.buckets.items()):
            if (left := left - count) <= 0:
                return min(self.max_s, math.exp(bucket / _BUCKETS_PER_E))
        return None


def merge(tallies: Iterable[BenchTally]) -> BenchTally:
    whole = BenchTally()
    for tally in tallies:
        whole.roll += tally.roll
        whole.max_s, whole.last_at = max(whole.max_s, tally.max_s), max(whole.last_at, tally.last_at)
        for bucket, count in tally.buckets.items():
            whole.buckets[bucket] = whole.buckets.get(bucket, 0) + count
    return whole


def discrepancy(sent: SequenceCheck, arrived: SequenceCheck) -> str | None:
    if arrived.count != sent.count:
        return f"{sent.count:,} sent, but {arrived.count:,} arrived"
    if arrived.checksum != sent.checksum:
        return f"{sent.count:,} sent and as many arrived, but some came twice and others never"
    return None
