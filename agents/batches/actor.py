"""`Batcher`: gathers the turns of all agents that use one model, submits them, and keeps the results."""

from __future__ import annotations

import contextlib
import itertools
import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import msgspec

from bulkheads import Actor, Park, handler

from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..settings import AgentSettings

if TYPE_CHECKING:
    from ..providers.failures import Outcome

GIVE_UP_S = 3 * 86_400
_GATHER_S = 5
_MAX_TURNS = 10_000
_MAX_BYTES = 64 * 2**20
_SETTLE_S = 60
"""After a submission that may have got through, until the provider's list can be trusted not to gain it."""
_KEEP_S = 30 * 86_400
_KEEP_READ_S = 86_400


@dataclass
class BatchedTurn:
    ticket: str
    body: str
    """As JSON, in the provider's format."""


@dataclass
class BatchResult:
    """With no reply and no `reason`, the turn may be tried again."""

    reply: ModelReply | None = None
    error: str = ""
    reason: str = ""


class Batcher(Actor):
    def __init__(self, settings: dict[str, Any]) -> None:
        from ..providers.choice import provider_for

        vars(agent := AgentSettings()).update(settings)
        self._provider = provider_for(agent)
        self._db = sqlite3.connect(self.ctx.workspace / "results.db")
        self._db.execute(
            "CREATE TABLE IF NOT EXISTS results (ticket TEXT PRIMARY KEY, body BLOB, until REAL)"
        )

    @handler(batch_size=_MAX_TURNS, batch_wait_s=_GATHER_S)
    def add(self, turns: list[BatchedTurn]) -> None:
        """Send these at low priority, so that no other mail cuts the gathering short."""
        for group in _groups(turns):
            self.ctx.ref(self.ctx.name).send("run", group)

    @handler
    def run(self, turns: list[BatchedTurn]) -> None:
        from ..providers.failures import ProviderUnavailable

        tickets, rest = (
            {turn.ticket for turn in turns},
            BatchResult(error="its batch ended without running it"),
        )
        try:
            self._provider.guarded(lambda: self._see_through(turns, tickets))
        except ProviderRefused as refusal:
            rest = BatchResult(error=str(refusal), reason=refusal.reason)
        except ProviderUnavailable as outage:
            if self._age_s() < GIVE_UP_S:
                raise self._later(str(outage)) from None
            rest = BatchResult(error=str(outage), reason="provider_down")
        self._store((ticket, rest) for ticket in tickets)
        for ticket in tickets:
            self.ctx.wake(ticket)

    @handler
    def collect(self, ticket: str) -> BatchResult | None:
        with self._db:
            statement = "UPDATE results SET until = ? WHERE ticket = ? RETURNING body"
            found = self._db.execute(statement, (self.ctx.now() + _KEEP_READ_S, ticket)).fetchall()
        return msgspec.json.decode(found[0][0], type=BatchResult) if found else None

    def _see_through(self, turns: list[BatchedTurn], tickets: set[str]) -> None:
        """Neither API takes an idempotency key. So a try is stored first, and a lost one is looked for."""
        ctx, provider = self.ctx, self._provider
        for number in itertools.count(1):
            is_new = not ctx.has_step(f"{number}/begun")
            newest, began_at = ctx.step(f"{number}/begun", self._before_submitting)
            if is_new or ctx.has_step(f"{number}/id"):
                bodies = {turn.ticket: msgspec.json.decode(turn.body) for turn in turns} if is_new else {}
                batch_id = ctx.step(f"{number}/id", lambda: provider.submit_batch(ctx.message.id, bodies))  # noqa: B023
                if not provider.batch(batch_id).has_ended:
                    raise self._later("its batch is running")
                self._take_results(batch_id, tickets)
                return
            if ctx.has_step(f"{number}/lost"):
                continue
            if ctx.now() - began_at < _SETTLE_S:
                raise self._later("its batch may have been submitted")
            if self._find(newest, tickets):
                return
            ctx.step(f"{number}/lost", lambda: True)

    def _before_submitting(self) -> tuple[str, float]:
        newest = next(self._provider.batches(), None)
        return newest.id if newest else "", self.ctx.now()

    def _find(self, newest: str, tickets: set[str]) -> bool:
        """Without a label, only the results of a batch show whose it is."""
        since = itertools.takewhile(lambda batch: batch.id != newest, self._provider.batches())
        label, is_running = self.ctx.message.id, False
        for batch in list(since):
            if batch.label == label or (batch.label is None and batch.size == len(tickets)):
                is_running = is_running or not batch.has_ended
                if batch.has_ended and (self._take_results(batch.id, tickets) or batch.label):
                    return True
        if is_running:
            raise self._later("a batch that may be its own is running")
        return False

    def _take_results(self, batch_id: str, tickets: set[str]) -> bool:
        results = self._provider.batch_results(batch_id)
        return self._store((ticket, _result_of(outcome)) for ticket, outcome in results if ticket in tickets)

    def _store(self, results: Iterable[tuple[str, BatchResult]]) -> bool:
        """The first result for a ticket stands. False if there were none."""
        now, count = self.ctx.now(), 0
        with self._db:
            self._db.execute("DELETE FROM results WHERE until < ?", (now,))
            for ticket, result in results:
                row, count = (ticket, msgspec.json.encode(result), now + _KEEP_S), count + 1
                self._db.execute("INSERT OR IGNORE INTO results VALUES (?, ?, ?)", row)
        return count > 0

    def _age_s(self) -> float:
        return self.ctx.now() - self.ctx.message.sent_at

    def _later(self, why: str) -> Park:
        return Park(why, until=self.ctx.name, after_s=min(max(self._age_s() / 5, 1), 300))

    def on_stop(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()


def _groups(turns: list[BatchedTurn]) -> Iterator[list[BatchedTurn]]:
    group, size = list[BatchedTurn](), 0
    for turn in turns:
        if group and size + len(turn.body) > _MAX_BYTES:
            yield group
            group, size = [], 0
        group.append(turn)
        size += len(turn.body)
    yield group


def _result_of(outcome: Outcome) -> BatchResult:
    if isinstance(outcome, ModelReply):
        return BatchResult(outcome)
    return BatchResult(error=str(outcome), reason=getattr(outcome, "reason", ""))
