"""One request's place in the budget and in the trace, and its waits in an outage."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from bulkheads import CallFailed, CallTimeout, Park, Reject, Retry

from .backoff import backoff_s
from .budget.actor import Budget, signal_of, this_holder
from .budget.policy import Grant, Holder, Receipt, ReserveRequest
from .budget.prices import Price, Tokens, cost_usd, likely_output
from .errors import ProviderRefused
from .limits import limits_of, need_time
from .providers.failures import ProviderUnavailable
from .settings import DEFAULT_BUDGET, AgentSettings, usage_name, vendor_of
from .waits import Waits

log = logging.getLogger("bulkheads.agents")

_LONGEST_NAP_S = 5.0
"""A wait for the budget is cut up, since requests in flight may use less than they claimed."""
_RECHECK_CAP_S = 3600.0
_RECHECK_HOLD_S = 300.0
_LONG_HOLD_S = 30.0
_MAX_BILLED_FAILURES = 4
_FEWEST_FAILURES = 3
"""Before an outage is given up on, since the node may have been stopped for most of it."""


@dataclass
class Pacing:
    """What a caller of one provider keeps from one message to the next."""

    last_pause: str = ""
    failures: int = 0
    resume_at: float = 0.0
    """So that a pool does not try its whole mailbox on a provider that is down."""
    holder: Holder | None = field(default_factory=this_holder)
    held_s: float = 0.0


@dataclass
class Meter:
    """Each try is begun, and then ended in one of four ways. `pay` follows once the reply is stored."""

    agent: AgentSettings
    pacing: Pacing
    waits: Waits
    step: str
    prompt_tokens: Callable[[], int]
    shares: Callable[[int], dict[str, int]] = lambda _: {}
    price: Price | None = None
    began_at: float = 0.0

    def __post_init__(self) -> None:
        self._ctx = self.waits.ctx

    async def begin(self) -> None:
        ctx = self._ctx
        await self._wait(self.pacing.resume_at - ctx.now(), "the provider is unavailable")
        self.price = await self._reserve()
        try:
            need_time(ctx)  # the budget may have been slow to answer
        except BaseException:
            await self._settle_if_able(Tokens())
            raise
        limits_of(ctx).is_fresh, self.began_at = False, time.monotonic()

    def succeeded(self, tokens: Tokens, stop_reason: str) -> None:
        self._record(tokens, stop_reason=stop_reason)
        self.pacing.failures, self.pacing.resume_at = 0, 0.0

    async def refused(self, why: str) -> None:
        self._record(Tokens(), error=why)
        await self._settle(Tokens())

    async def cut_off(self, used: Tokens, cause: str) -> None:
        """We hung up, so the provider bills the prompt even if it had not yet counted it."""
        self._record(used := self._estimated(used), error=f"it was cut off ({cause})")
        await self._settle_if_able(used)

    async def unavailable(self, outage: ProviderUnavailable) -> None:
        """Raises `ProviderRefused` if it is time to give up. Otherwise the next `begin` waits."""
        ctx, limit_s, pacing = self._ctx, self.agent.max_outage_s, self.pacing
        tokens = self._estimated(outage.tokens) if outage.is_billed else outage.tokens
        self._record(tokens, error=str(outage))
        pacing.failures += 1
        wait_s = backoff_s(pacing.failures, outage.retry_after_s)
        pacing.resume_at = ctx.now() + wait_s
        await self._settle(tokens, outage.retry_after_s)
        # A dead letter that is retried has a new `sent_at`, and so a new allowance.
        since = await self.waits.keep(f"{self.step}/down/{ctx.message.sent_at}", ctx.now)
        if ctx.now() - since >= limit_s and pacing.failures >= _FEWEST_FAILURES:
            text = f"{outage}. It has failed for over max_outage_s={limit_s:g}."
            raise ProviderRefused(text, reason="provider_down") from None
        if outage.is_billed and await self._count_billed() >= _MAX_BILLED_FAILURES:
            text = f"{outage}. That has cut off {_MAX_BILLED_FAILURES} replies, which were probably billed."
            raise ProviderRefused(text, reason="provider_down") from None
        log.warning("%s. Trying again in %.1f s.", str(outage).rstrip("."), wait_s)

    async def pay(self, tokens: Tokens) -> None:
        if not self._ctx.has_step(paid := f"{self.step}/paid") and await self._budget(is_known=True):
            await self.waits.step(paid, lambda: self._settle(tokens))

    def _estimated(self, used: Tokens) -> Tokens:
        likely = likely_output(time.monotonic() - self.began_at, self.agent.max_tokens)
        used = used if used.prompt_tokens else replace(used, input_tokens=self.prompt_tokens())
        return replace(used, output_tokens=max(used.output_tokens, likely))

    async def _wait(self, wait_s: float, why: str) -> None:
        if wait_s > 0:
            limits_of(self._ctx).is_fresh = False
            await self.waits.sleep(wait_s, why)

    async def _count_billed(self) -> int:
        """In steps, since the handler may run again between two tries."""
        ctx, count = self._ctx, 1
        while ctx.has_step(name := f"{self.step}/billed/{ctx.message.sent_at}/{count}"):
            count += 1
        await self.waits.keep(name, lambda: True)
        return count

    def _record(self, tokens: Tokens, **ending: str) -> None:
        agent, has_cost = self.agent, self.price or tokens.prompt_tokens
        self._ctx.record(
            "model",
            agent.model,
            duration_s=time.monotonic() - self.began_at,
            agent=usage_name(agent, self._ctx),
            provider=vendor_of(agent.provider),
            cost_usd=cost_usd(self.price, agent.model, tokens, agent.batch_api) if has_cost else 0.0,
            shares=self.shares(tokens.prompt_tokens) if tokens.prompt_tokens else {},
            **asdict(tokens),
            **ending,
        )

    # The budget

    async def _reserve(self) -> Price | None:
        agent, message, pacing = self.agent, self._ctx.message, self.pacing
        if (budget := await self._budget()) is None:
            return agent.price
        ticket = f"{message.id}/{self.step}"
        claim = ReserveRequest(
            ticket, message.trace_id, agent.model, self.prompt_tokens(), agent.max_tokens, agent.price
        )
        claim.holder, claim.is_batched = None if agent.batch_api else pacing.holder, agent.batch_api
        while True:
            need_time(self._ctx)
            grant: Grant = await self._ask(budget, Budget.reserve, claim)
            if grant.refused:
                raise Reject(grant.refused, reason="no_price")
            if grant.capped:
                more = json.dumps(
                    {"usd": 10} | ({"trace_id": grant.capped_trace} if grant.capped_trace else {})
                )
                text = f"{grant.capped}. Raise it, or `bulkheads call {budget} extend '{more}'`."
                if text != pacing.last_pause:  # a whole mailbox may be parked for one cause
                    pacing.last_pause = text
                    log.warning("Paused: %s", text)
                raise Park(text, until=signal_of(budget), after_s=_RECHECK_CAP_S)
            if not grant.wait_s:
                pacing.last_pause, pacing.held_s = "", 0.0
                return grant.price
            why = "it is at its rate limit"
            if grant.held:
                why = "requests in flight hold back all that is left under a spend cap"
                if pacing.held_s < _LONG_HOLD_S <= pacing.held_s + grant.wait_s:
                    log.warning("Waiting: %s. See `bulkheads call %s report`.", why, budget)
                pacing.held_s += grant.wait_s
            if agent.batch_api:  # those requests may take a day
                raise Park(
                    "it waits for room in its budget", until=signal_of(budget), after_s=_RECHECK_HOLD_S
                )
            await self._wait(min(grant.wait_s, _LONGEST_NAP_S), why)

    async def _settle_if_able(self, tokens: Tokens) -> None:
        """On the way out with an exception, which a failure here must not replace."""
        with contextlib.suppress(Exception):
            await self._settle(tokens)

    async def _settle(self, tokens: Tokens, retry_after_s: float = 0.0) -> None:
        if budget := await self._budget(is_known=True):
            receipt = Receipt(f"{self._ctx.message.id}/{self.step}", tokens, retry_after_s)
            await self._ask(budget, Budget.settle, receipt)

    async def _budget(self, *, is_known: bool = False) -> str | None:
        """The default one is optional. One that was named must be there, or its limits would not hold.

        If it `is_known`, what this run last found will do.
        """
        name, limits = self.agent.budget, limits_of(self._ctx)
        if name != DEFAULT_BUDGET:
            return name or None
        if limits.has_budget is None or not is_known:
            limits.has_budget = await self.waits.status(name) is not None
        return name if limits.has_budget else None

    async def _ask(self, budget: str, kind: Callable[..., Any], payload: Any) -> Any:
        try:
            return await self.waits.call(budget, kind, payload)
        except (CallFailed, CallTimeout) as error:
            if isinstance(error, CallFailed) and error.reason not in ("actor_stopped", "interrupted"):
                mend = "" if error.reason == "forbidden" else " List a Budget, or set budget=False."
                text = f"{budget!r} cannot serve as its budget ({error}).{mend}"
                raise Reject(text, reason="no_budget") from None
            raise Retry(
                f"its budget {budget!r} does not answer", after_s=1, charge=False, reason="waiting"
            ) from None
