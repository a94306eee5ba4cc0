"""The rules of a budget: who may send a request now, and what has been spent. No I/O, and no clock.

A request is charged for its prompt when it is granted, since its agent may be killed before it reports,
and holds back the most that its reply could cost. Its receipt puts both right, or else an estimate does.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from .prices import Dollars, Price, Tokens, cost_usd, likely_output

MINUTE_S = 60
MAX_TRACES = 2_000
MAX_TICKETS = 2_000
HOLD_S = 900
BATCH_HOLD_S = 4 * 86_400
_HELD_WAIT_S = 0.25

Holder = tuple[int, float]
"""The pid and the start time of an agent's process."""
PerMinute = Annotated[int, Field(ge=1, strict=True)]


class Limits(BaseModel):
    requests_per_minute: PerMinute | None = None
    tokens_per_minute: PerMinute | None = None
    max_spend_usd: Dollars | None = None
    max_trace_spend_usd: Dollars | None = None
    prices: dict[str, Price] = {}


@dataclass
class ReserveRequest:
    ticket: str
    trace_id: str
    model: str
    prompt_tokens: int
    max_tokens: int
    price: Price | None = None
    holder: Holder | None = None
    is_batched: bool = False


@dataclass
class Grant:
    """With neither `wait_s`, `capped` nor `refused`, the request may go."""

    price: Price | None = None
    wait_s: float = 0.0
    capped: str = ""
    capped_trace: str = ""
    """The trace's id, if the cap is its own and not the node's."""
    refused: str = ""
    held: bool = False
    """The wait is for requests in flight, which may yet reach a cap."""


@dataclass
class Receipt:
    ticket: str
    tokens: Tokens
    retry_after_s: float = 0.0


@dataclass
class Reservation:
    at: float
    trace_id: str
    price: Price | None
    tokens: int
    charged_usd: float
    held_usd: float
    holder: Holder | None = None
    is_orphan: bool = False
    """Its holder is dead, so it holds nothing. The reply may be stored, so a receipt can still come."""
    model: str = ""
    max_tokens: int = 0
    is_batched: bool = False

    def cost_usd(self, tokens: Tokens) -> float:
        return cost_usd(self.price, self.model, tokens, self.is_batched) or 0.0

    def holds(self, now: float) -> bool:
        return abs(now - self.at) < (BATCH_HOLD_S if self.is_batched else HOLD_S) and not self.is_orphan


class BudgetState(BaseModel):
    spent_usd: float = 0.0
    credit_usd: float = 0.0
    requests: int = 0
    unpriced_requests: int = 0
    traces: dict[str, float] = {}
    """What counts against each trace's cap, least recently used first."""
    tickets: dict[str, Reservation] = {}
    window: dict[int, tuple[int, int]] = {}
    """Requests and tokens in each second of the last minute."""
    pause: tuple[float, float] = (0.0, 0.0)
    """From when until when the provider asked for no requests."""

    def reserve(self, limits: Limits, claim: ReserveRequest, now: float) -> Grant:
        price = claim.price or limits.prices.get(claim.model)
        charged = cost_usd(price, claim.model, Tokens(claim.prompt_tokens), claim.is_batched)
        if charged is None and (limits.max_spend_usd is not None or limits.max_trace_spend_usd is not None):
            text = f"there is a spend cap, and no price for {claim.model!r}. Add it to the budget's prices."
            return Grant(refused=text)
        if claim.is_batched and claim.ticket in self.tickets:
            return Grant(price)  # it is submitted once, however often it is asked for
        if (old := self.tickets.pop(claim.ticket, None)) and not old.is_orphan:
            self._charge_cut_off(limits, old, now)  # its agent died in that request
        if refusal := self._over_cap(limits, claim.trace_id, now):
            return refusal
        if claim.is_batched:  # a batch has limits of its own, and its tickets must last
            if len(self.holds(now)) >= MAX_TICKETS // 2:
                return Grant(wait_s=_HELD_WAIT_S)
        elif (wait_s := self._wait_s(limits, claim.prompt_tokens, now)) > 0:
            return Grant(wait_s=wait_s)
        ticket = Reservation(
            now, claim.trace_id, price, claim.prompt_tokens, charged or 0.0, 0.0, claim.holder
        )
        ticket.model, ticket.max_tokens, ticket.is_batched = claim.model, claim.max_tokens, claim.is_batched
        ticket.held_usd = ticket.cost_usd(Tokens(claim.prompt_tokens, claim.max_tokens)) - ticket.charged_usd
        self.tickets[claim.ticket] = ticket
        if len(self.tickets) > MAX_TICKETS:
            del self.tickets[
                next(key for key, t in self.tickets.items() if not (t.is_batched and t.holds(now)))
            ]
        self.requests += 1
        self.unpriced_requests += charged is None
        self._spend(limits, claim.trace_id, ticket.charged_usd)
        if not claim.is_batched:
            self._use(now, 1, claim.prompt_tokens)
        return Grant(price)

    def settle(self, limits: Limits, receipt: Receipt, now: float) -> None:
        """A repeat changes nothing."""
        if (ticket := self.tickets.pop(receipt.ticket, None)) is None:
            return
        used = receipt.tokens
        if receipt.retry_after_s:
            self.pause = now, max(self._resume_at(now), now + receipt.retry_after_s)
        self._spend(limits, ticket.trace_id, ticket.cost_usd(used) - ticket.charged_usd)
        if ticket.is_batched:
            return
        if int(ticket.at) in self.window:
            self._use(ticket.at, 0, used.input_tokens + used.cache_write_tokens - ticket.tokens)
        self._use(now, 0, used.output_tokens)

    def extend(self, limits: Limits, usd: float, trace_id: str | None) -> None:
        if trace_id is None:
            self.credit_usd += usd
        else:
            self._add_to_trace(limits, trace_id, -usd)

    def holds(self, now: float) -> list[Reservation]:
        return [held for held in self.tickets.values() if held.holds(now)]

    def drop_orphans(self, limits: Limits, is_dead: Callable[[Holder], bool], now: float) -> bool:
        """False if there were none."""
        orphans = [ticket for ticket in self.holds(now) if ticket.holder and is_dead(ticket.holder)]
        for ticket in orphans:
            ticket.is_orphan = True
            self._charge_cut_off(limits, ticket, now)
        return bool(orphans)

    def _charge_cut_off(self, limits: Limits, ticket: Reservation, now: float) -> None:
        """Its prompt is charged already. If a receipt comes after all, that puts this right."""
        likely = ticket.cost_usd(Tokens(ticket.tokens, likely_output(now - ticket.at, ticket.max_tokens)))
        self._spend(limits, ticket.trace_id, likely - ticket.charged_usd)
        ticket.charged_usd = likely

    def _over_cap(self, limits: Limits, trace_id: str, now: float) -> Grant | None:
        holds = self.holds(now)
        caps = []
        if limits.max_spend_usd is not None:
            caps.append(("", limits.max_spend_usd + self.credit_usd, self.spent_usd, holds))
        if limits.max_trace_spend_usd is not None:
            self._add_to_trace(limits, trace_id, 0.0)
            own = [ticket for ticket in holds if ticket.trace_id == trace_id]
            caps.append((trace_id, limits.max_trace_spend_usd, self.traces[trace_id], own))
        for trace, cap, spent, tickets in caps:
            # What is charged for requests in flight is only an estimate, and may yet be given back.
            if spent - sum(ticket.charged_usd for ticket in tickets) >= cap:
                who = f"the trace {trace}" if trace else "the node"
                return Grant(capped=f"{who} has reached its spend cap of ${cap:g}", capped_trace=trace)
        if any(spent + sum(ticket.held_usd for ticket in tickets) >= cap for _, cap, spent, tickets in caps):
            return Grant(wait_s=_HELD_WAIT_S, held=True)
        return None

    def _wait_s(self, limits: Limits, tokens: int, now: float) -> float:
        """Until this request fits in the last minute. One that could never fit goes alone."""
        # Seconds in the future are left by a clock that was set back.
        self.window = {at: used for at, used in sorted(self.window.items()) if -1 < now - at <= MINUTE_S + 1}
        requests, tokens = 1 + self.recent[0], tokens + self.recent[1]
        free_at = now
        for second, (old_requests, old_tokens) in self.window.items():
            if requests <= (limits.requests_per_minute or requests) and tokens <= (
                limits.tokens_per_minute or tokens
            ):
                break
            requests, tokens, free_at = (
                requests - old_requests,
                tokens - old_tokens,
                second + MINUTE_S + 1.001,
            )
        return max(free_at, self._resume_at(now)) - now

    def _resume_at(self, now: float) -> float:
        """A clock that was set back must not stretch a pause."""
        return self.pause[1] if now >= self.pause[0] else now

    @property
    def recent(self) -> tuple[int, int]:
        return sum(used[0] for used in self.window.values()), sum(used[1] for used in self.window.values())

    def _use(self, at: float, requests: int, tokens: int) -> None:
        old_requests, old_tokens = self.window.get(int(at), (0, 0))
        self.window[int(at)] = old_requests + requests, old_tokens + tokens

    def _spend(self, limits: Limits, trace_id: str, usd: float) -> None:
        self.spent_usd += usd
        if limits.max_trace_spend_usd is not None:
            self._add_to_trace(limits, trace_id, usd)

    def _add_to_trace(self, limits: Limits, trace_id: str, usd: float) -> None:
        self.traces[trace_id] = self.traces.pop(trace_id, 0.0) + usd
        if len(self.traces) > MAX_TRACES:
            # One that waits at its cap is idle, but to forget it would give it a whole new cap.
            cap, older = limits.max_trace_spend_usd or 0.0, list(self.traces)[:-1]
            del self.traces[next((old for old in older if self.traces[old] < cap), older[0])]
