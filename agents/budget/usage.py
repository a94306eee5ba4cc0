"""Where the tokens went, added up from the model calls in a journal."""

from __future__ import annotations

import contextlib
import math
import sqlite3
import time
import typing
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from bulkheads import Activity, BulkheadsError, History

from .prices import Tokens

Grouping = Literal["agent", "trace", "model"]

_GROUPS_IN_MEMORY = 2_000
_Count = Annotated[int, msgspec.Meta(ge=0, le=2**40)]


class _Call(msgspec.Struct):
    """The details that an agent records for each request."""

    agent: str
    input_tokens: _Count
    output_tokens: _Count
    cache_read_tokens: _Count
    cache_write_tokens: _Count
    cost_usd: Annotated[float, msgspec.Meta(ge=0, le=1e15)] | None
    shares: dict[str, _Count]
    error: Any = None


@dataclass
class Usage(Tokens):
    """`cost_usd` is None if any request had no price. `known_cost_usd` is that of the others."""

    requests: int = 0
    failed_requests: int = 0
    cost_usd: float | None = 0.0
    known_cost_usd: float = 0.0
    peak_context_tokens: int = 0
    shares: dict[str, int] = field(default_factory=dict)
    """Prompt tokens by part: "system", "tools", "messages", and "tool:NAME" for each tool's results."""

    @classmethod
    def of(cls, activity: Activity) -> Usage | None:
        """What one model call used. None for any other record, though it may have the kind "model" too."""
        if activity.kind != "model":
            return None
        try:
            call = msgspec.convert(activity.details, _Call)
        except msgspec.ValidationError:
            return None
        used = cls(call.input_tokens, call.output_tokens, call.cache_read_tokens, call.cache_write_tokens)
        used.requests, used.failed_requests = 1, int(call.error is not None)
        used.cost_usd, used.known_cost_usd = call.cost_usd, call.cost_usd or 0.0
        used.peak_context_tokens, used.shares = used.prompt_tokens, call.shares
        return used

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_read_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    def add(self, other: Usage) -> None:
        self.input_tokens += other.input_tokens
        self.output_tokens += other.output_tokens
        self.cache_read_tokens += other.cache_read_tokens
        self.cache_write_tokens += other.cache_write_tokens
        self.requests += other.requests
        self.failed_requests += other.failed_requests
        self.known_cost_usd += other.known_cost_usd
        self.cost_usd = None if self.cost_usd is None or other.cost_usd is None else self.known_cost_usd
        self.peak_context_tokens = max(self.peak_context_tokens, other.peak_context_tokens)
        for part, count in other.shares.items():
            self.shares[part] = self.shares.get(part, 0) + count


@dataclass
class UsageReport:
    total: Usage
    groups: dict[Grouping, dict[str, Usage]]
    """For each grouping, the groups that used the most tokens, largest first."""
    left_out: dict[Grouping, int]
    """How many groups were past the limit. They are in `total`."""


def usage(
    history: History, *, by: Grouping = "agent", trace_id: str | None = None, limit: int | None = None
) -> dict[str, Usage]:
    """Add up the model calls that the journal still holds, most tokens first: `usage(node.history)`."""
    return usage_report(history, by=[by], trace_id=trace_id, limit=limit).groups[by]


def usage_report(
    history: History, *, by: Sequence[Grouping], trace_id: str | None = None, limit: int | None = None
) -> UsageReport:
    """Several groupings from one reading. With a `limit`, memory does not grow with the journal."""
    for grouping in by:
        if grouping not in typing.get_args(Grouping):
            raise ValueError(f"by={grouping!r} must be 'agent', 'trace' or 'model'.")
    if limit is not None and limit < 0:
        raise ValueError(f"limit={limit} must be 0 or more, or None for all.")
    report = UsageReport(Usage(), {}, {})
    try:
        with contextlib.ExitStack() as stack:
            tallies = {grouping: stack.enter_context(contextlib.closing(_Tally())) for grouping in by}
            for call in history.activities(kind="model", trace_id=trace_id):
                if used := Usage.of(call):
                    report.total.add(used)
                    keys = {"agent": call.details["agent"], "trace": call.trace_id, "model": call.name}
                    for grouping, tally in tallies.items():
                        tally.add(keys[grouping], used)
            for grouping, tally in tallies.items():
                report.groups[grouping], report.left_out[grouping] = tally.largest(limit)
    except sqlite3.OperationalError as error:
        raise BulkheadsError(f"Adding up usage needs a temporary file ({error}). Check TMPDIR.") from None
    return report


class RunningUsage:
    """Sums by agent and model that follow a journal, and read each of its records once. Not thread-safe."""

    def __init__(self, history: History, most_groups: int, others: str, *, after: int = 0) -> None:
        """Groups past `most_groups` are added up under the name `others`."""
        self._history, self._most_groups, self._others = history, most_groups, others
        self._after = after
        self._last_at: float | None = None
        self.since: float | None = None
        self.groups: dict[tuple[str, str], Usage] = {}
        self.unpriced: Counter[tuple[str, str]] = Counter()

    def read_on(self, at_most_s: float = math.inf, *, keeps_sums: bool = False) -> bool:
        """False if there is more to read. A journal that was begun anew is read from its start."""
        deadline = time.monotonic() + at_most_s
        if self._is_replaced():
            self._after, self._last_at = 0, None
            if not keeps_sums:
                self.since, self.groups, self.unpriced = None, {}, Counter()
        for record in self._history.activities(after=self._after):
            self._after, self._last_at = record.id, record.at
            if used := Usage.of(record):
                key, self.since = (record.details["agent"], record.name), self.since or record.at
                if key not in self.groups and len(self.groups) >= self._most_groups:
                    key = self._others, self._others
                self.groups.setdefault(key, Usage()).add(used)
                self.unpriced[key] += used.cost_usd is None
            if time.monotonic() > deadline:
                return False
        return True

    def _is_replaced(self) -> bool:
        if self._history.last_activity_id() < self._after:
            return True
        again = next(self._history.activities(after=self._after - 1), None) if self._last_at else None
        return again is not None and again.id == self._after and again.at != self._last_at


class _Tally:
    """Sums by key. Each call may have a trace of its own, so partial sums overflow to a temporary file."""

    def __init__(self) -> None:
        self._sums: dict[str, Usage] = {}
        self._db = sqlite3.connect("")
        self._db.execute("CREATE TABLE sums (key TEXT, tokens REAL, body BLOB)")

    def add(self, key: str, used: Usage) -> None:
        if key not in self._sums:
            if len(self._sums) >= _GROUPS_IN_MEMORY:
                self._spill()
            self._sums[key] = Usage()
        self._sums[key].add(used)

    def largest(self, limit: int | None) -> tuple[dict[str, Usage], int]:
        """The groups with the most tokens, and the number of the others."""
        self._spill()
        db, bound = self._db, -1 if limit is None else min(limit, 2**62)
        ranking = "SELECT key FROM sums GROUP BY key ORDER BY sum(tokens) DESC, key LIMIT ?"
        db.execute(f"CREATE TABLE top AS {ranking}", (bound,))
        found = {key: Usage() for (key,) in db.execute("SELECT key FROM top ORDER BY rowid")}
        for key, body in db.execute("SELECT key, body FROM sums WHERE key IN (SELECT key FROM top)"):
            found[key].add(msgspec.msgpack.decode(body, type=Usage))
        (count,) = db.execute("SELECT count(DISTINCT key) FROM sums").fetchone()
        return found, count - len(found)

    def close(self) -> None:
        self._db.close()

    def _spill(self) -> None:
        rows = (
            (key, used.prompt_tokens + used.output_tokens, msgspec.msgpack.encode(used))
            for key, used in self._sums.items()
        )
        self._db.executemany("INSERT INTO sums VALUES (?, ?, ?)", rows)
        self._sums.clear()
