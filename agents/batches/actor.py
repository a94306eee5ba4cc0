"""`Batcher`: gathers the turns of all agents that use one model, submits them, and hands out the results."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import msgspec

from bulkheads import Actor, Park, handler

from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..settings import AgentSettings
from .files import BatchedTurn, BatchResult, TurnFiles

if TYPE_CHECKING:
    from ..providers.failures import Outcome

GIVE_UP_S = 3 * 86_400
_GATHER_S = 5
_MAX_TURNS = 10_000
_MAX_BYTES = 64 * 2**20
_SETTLE_S = 60
"""After a submission that may have got through, until the provider's list can be trusted not to gain it."""


class Batcher(Actor):
    def __init__(self, settings: dict[str, Any]) -> None:
        from ..providers.choice import provider_for

        vars(agent := AgentSettings()).update(settings)
        self._provider = provider_for(agent)
        self._files = TurnFiles(self.ctx)

    @handler(batch_size=_MAX_TURNS, batch_wait_s=_GATHER_S)
    def add(self, turns: list[BatchedTurn]) -> None:
        """Send these at low priority, so that no other mail cuts the gathering short."""
        for group in _groups(turns):
            self.ctx.ref(self.ctx.name).send("run", group)

    @handler
    def run(self, turns: list[BatchedTurn]) -> None:
        from ..providers.failures import ProviderUnavailable

        tickets, rest = (
            {turn.ticket: turn for turn in turns},
            BatchResult(error="its batch ended without running it"),
        )
        try:
            self._provider.guarded(lambda: self._see_through(tickets))
        except ProviderRefused as refusal:
            rest = BatchResult(error=str(refusal), reason=refusal.reason)
        except ProviderUnavailable as outage:
            if self._age_s() < GIVE_UP_S:
                raise self._later(str(outage)) from None
            rest = BatchResult(error=str(outage), reason="provider_down")
        self._files.put_results((turn, rest) for turn in turns)
        for ticket in tickets:
            self.ctx.wake(ticket)

    def _see_through(self, tickets: dict[str, BatchedTurn]) -> None:
        """Neither API takes an idempotency key. So a try is stored first, and a lost one is looked for."""
        ctx, provider = self.ctx, self._provider
        for number in itertools.count(1):
            is_new = not ctx.has_step(f"{number}/begun")
            requests = ((ticket, self._files.request(turn)) for ticket, turn in tickets.items() if is_new)
            bodies = {ticket: msgspec.json.decode(body) for ticket, body in requests if body}
            if is_new and not bodies:  # their keys have been erased
                return
            begin = functools.partial(self._before_submitting, len(bodies))
            newest, began_at, size = ctx.step(f"{number}/begun", begin)
            if is_new or ctx.has_step(f"{number}/id"):
                batch_id = ctx.step(f"{number}/id", lambda: provider.submit_batch(ctx.message.id, bodies))  # noqa: B023
                if not provider.batch(batch_id).has_ended:
                    raise self._later("its batch is running")
                self._take_results(batch_id, tickets)
                return
            if ctx.has_step(f"{number}/lost"):
                continue
            if ctx.now() - began_at < _SETTLE_S:
                raise self._later("its batch may have been submitted")
            if self._find(newest, size, tickets):
                return
            ctx.step(f"{number}/lost", lambda: True)

    def _before_submitting(self, size: int) -> tuple[str, float, int]:
        newest = next(self._provider.batches(), None)
        return newest.id if newest else "", self.ctx.now(), size

    def _find(self, newest: str, size: int, tickets: dict[str, BatchedTurn]) -> bool:
        """Without a label, only the results of a batch show whose it is."""
        since = itertools.takewhile(lambda batch: batch.id != newest, self._provider.batches())
        label, is_running = self.ctx.message.id, False
        for batch in list(since):
            if batch.label == label or (batch.label is None and batch.size == size):
                is_running = is_running or not batch.has_ended
                if batch.has_ended and (self._take_results(batch.id, tickets) or batch.label):
                    return True
        if is_running:
            raise self._later("a batch that may be its own is running")
        return False

    def _take_results(self, batch_id: str, tickets: dict[str, BatchedTurn]) -> bool:
        """False if it has none of these turns."""
        results = self._provider.batch_results(batch_id)
        own = [(tickets[ticket], _result_of(outcome)) for ticket, outcome in results if ticket in tickets]
        self._files.put_results(own)
        return bool(own)

    def _age_s(self) -> float:
        return self.ctx.now() - self.ctx.message.sent_at

    def _later(self, why: str) -> Park:
        return Park(why, until=self.ctx.name, after_s=min(max(self._age_s() / 5, 1), 300))


def _groups(turns: list[BatchedTurn]) -> Iterator[list[BatchedTurn]]:
    group, size = list[BatchedTurn](), 0
    for turn in turns:
        if group and size + turn.size > _MAX_BYTES:
            yield group
            group, size = [], 0
        group.append(turn)
        size += turn.size
    yield group


def _result_of(outcome: Outcome) -> BatchResult:
    if isinstance(outcome, ModelReply):
        return BatchResult(outcome)
    return BatchResult(error=str(outcome), reason=getattr(outcome, "reason", ""))
