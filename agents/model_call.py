"""A turn as a step: within the budget, through any outage, recorded, and paid for once."""

from __future__ import annotations

import contextlib
import json
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import asdict, replace
from typing import Any

from bulkheads import CallFailed, CallTimeout, Park, Reject, Retry

from ..runtime.client.waiting import run_now
from .backoff import backoff_s
from .budget.actor import Budget, signal_of, this_holder
from .budget.policy import Grant, Receipt, ReserveRequest
from .budget.prices import Price, Tokens, cost_usd, likely_output
from .conversation.messages import ModelReply, Transcript
from .errors import ProviderRefused
from .limits import limits_of, need_time
from .providers.anthropic_api import Provider, ProviderUnavailable
from .settings import DEFAULT_BUDGET, AgentSettings, usage_name
from .text import map_text
from .waits import Waits

log = logging.getLogger("bulkheads.agents")

_LONGEST_NAP_S = 5.0
"""A wait for the budget is cut up, since requests in flight may use less than they claimed."""
_RECHECK_CAP_S = 3600.0
_LONG_HOLD_S = 30.0
_MAX_BILLED_FAILURES = 4
_FEWEST_FAILURES = 3
"""Before an outage is given up on, since the node may have been stopped for most of it."""


class ProviderState:
    """What an agent keeps from one message to the next."""

    def __init__(self, agent: AgentSettings) -> None:
        self.provider = Provider(agent.base_url, agent.api_key_env)
        self.last_pause = ""
        self.failures = 0
        self.resume_at = 0.0
        """Kept across messages, so that a pool does not try its whole mailbox on a provider that is down."""
        self.holder = this_holder()
        self.held_s = 0.0


class ModelCaller:
    def __init__(self, agent: AgentSettings, kept: ProviderState, waits: Waits) -> None:
        self._agent, self._kept, self._waits, self._ctx = agent, kept, waits, waits.ctx
        self.provider = kept.provider

    async def take_turn(
        self, step: str, transcript: Transcript, extras: dict[str, Any], stream: bool
    ) -> ModelReply:
        stream, is_replay = stream and self._ctx.streaming, self._ctx.has_step(step)
        turn = await self._waits.step(step, lambda: self._send_with_retries(step, transcript, extras, stream))
        if stream and is_replay and turn.text:
            await self._waits.emit(turn.text)
        await self._waits.step(f"{step}/paid", lambda: self._settle(step, turn.tokens))
        return turn

    async def _send_with_retries(
        self, step: str, transcript: Transcript, extras: dict[str, Any], stream: bool
    ) -> ModelReply:
        agent, ctx = self._agent, self._ctx
        request = transcript.request(cache=agent.cache) | extras
        has_spoken = False

        async def speak(text: str) -> None:
            nonlocal has_spoken
            has_spoken = True
            await self._waits.emit(self.provider.scrub(text))

        while True:
            await self._wait(self._kept.resume_at - ctx.now(), "the provider is unavailable")
            price = await self._reserve(step, transcript)
            try:
                need_time(ctx)  # the budget may have been slow to answer
            except BaseException:
                await self._settle_if_able(step, Tokens())
                raise
            limits_of(ctx).is_fresh = False
            # A stall must show before the handler's deadline does, which would cost an attempt.
            stall_s = min(agent.stall_s, max((ctx.time_left_s or agent.stall_s * 2) * 0.8, 0.1))
            began, used = time.monotonic(), Tokens()
            try:
                with ctx._awaiting_reply():
                    turn = await self._send(request, stall_s, speak if stream else None, used)
            except ProviderUnavailable as outage:
                if outage.is_billed:
                    outage.tokens = self._with_output(outage.tokens, began)
                self._record(transcript, outage.tokens, price, began, error=str(outage))
                await self._back_off(step, outage)
                if has_spoken:  # only a new run of the handler tells the caller that the text is void
                    raise Retry(str(outage), after_s=0, charge=False, reason="broken_stream") from None
            except ProviderRefused as refusal:
                self._record(transcript, Tokens(), price, began, error=str(refusal))
                await self._settle(step, Tokens())
                raise
            except BaseException as error:
                # We hung up, so the provider bills the prompt even if it had not yet counted it.
                used = self._with_output(used if used.prompt_tokens else Tokens(transcript.tokens), began)
                self._record(transcript, used, price, began, error=f"it was cut off ({type(error).__name__})")
                await self._settle_if_able(step, used)
                raise
            else:
                self._record(transcript, turn.tokens, price, began, stop_reason=turn.stop_reason)
                self._kept.failures, self._kept.resume_at = 0, 0.0
                return self._fit_to_store(turn, transcript)

    async def _send(
        self,
        request: dict[str, Any],
        stall_s: float,
        speak: Callable[[str], Awaitable[None]] | None,
        used: Tokens,
    ) -> ModelReply:
        if self._waits.blocks:
            return self.provider.send(request, stall_s, speak and (lambda text: run_now(speak(text))), used)
        connection = self._ctx._connection
        kept = connection.notes if connection.is_on_loop else None
        return await self.provider.asend(request, stall_s, speak, used, kept)

    def _with_output(self, used: Tokens, began: float) -> Tokens:
        likely = likely_output(time.monotonic() - began, self._agent.max_tokens)
        return replace(used, output_tokens=max(used.output_tokens, likely))

    async def _wait(self, wait_s: float, why: str) -> None:
        if wait_s > 0:
            limits_of(self._ctx).is_fresh = False
            await self._waits.sleep(wait_s, why)

    def _fit_to_store(self, turn: ModelReply, transcript: Transcript) -> ModelReply:
        """A reply that had to be altered answers no request, and so its thinking is not sent back."""
        content = map_text(self.provider.scrub, turn.content)
        asked = transcript.fingerprint() if content == turn.content else ""
        return replace(turn, content=content, detail=self.provider.scrub(turn.detail), asked=asked)

    async def _back_off(self, step: str, outage: ProviderUnavailable) -> None:
        ctx, limit_s = self._ctx, self._agent.max_outage_s
        self._kept.failures += 1
        wait_s = backoff_s(self._kept.failures, outage.retry_after_s)
        self._kept.resume_at = ctx.now() + wait_s
        await self._settle(step, outage.tokens, outage.retry_after_s)
        # A dead letter that is retried has a new `sent_at`, and so a new allowance.
        since = await self._waits.keep(f"{step}/down/{ctx.message.sent_at}", ctx.now)
        if ctx.now() - since >= limit_s and self._kept.failures >= _FEWEST_FAILURES:
            text = f"{outage}. It has failed for over max_outage_s={limit_s:g}."
            raise ProviderRefused(text, reason="provider_down") from None
        if outage.is_billed and await self._count_billed(step) >= _MAX_BILLED_FAILURES:
            text = f"{outage}. That has cut off {_MAX_BILLED_FAILURES} replies, which were probably billed."
            raise ProviderRefused(text, reason="provider_down") from None
        log.warning("%s. Trying again in %.1f s.", str(outage).rstrip("."), wait_s)

    async def _count_billed(self, step: str) -> int:
        """In steps, since the handler may run again between two tries."""
        ctx, count = self._ctx, 1
        while ctx.has_step(name := f"{step}/billed/{ctx.message.sent_at}/{count}"):
            count += 1
        await self._waits.keep(name, lambda: True)
        return count

    def _record(
        self, transcript: Transcript, tokens: Tokens, price: Price | None, began: float, **ending: str
    ) -> None:
        self._ctx.record(
            "model",
            transcript.model,
            duration_s=time.monotonic() - began,
            agent=usage_name(self._agent, self._ctx),
            cost_usd=cost_usd(price, transcript.model, tokens) if price or tokens.prompt_tokens else 0.0,
            shares=transcript.shares(tokens.prompt_tokens) if tokens.prompt_tokens else {},
            **asdict(tokens),
            **ending,
        )

    # The budget

    async def _reserve(self, step: str, transcript: Transcript) -> Price | None:
        agent, message = self._agent, self._ctx.message
        if (budget := await self._budget()) is None:
            return agent.price
        ticket = f"{message.id}/{step}"
        claim = ReserveRequest(
            ticket, message.trace_id, agent.model, transcript.tokens, agent.max_tokens, agent.price
        )
        claim.holder = self._kept.holder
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
                if text != self._kept.last_pause:  # a whole mailbox may be parked for one cause
                    self._kept.last_pause = text
                    log.warning("Paused: %s", text)
                raise Park(text, until=signal_of(budget), after_s=_RECHECK_CAP_S)
            if not grant.wait_s:
                self._kept.last_pause, self._kept.held_s = "", 0.0
                return grant.price
            why = "it is at its rate limit"
            if grant.held:
                why = "requests in flight hold back all that is left under a spend cap"
                if self._kept.held_s < _LONG_HOLD_S <= self._kept.held_s + grant.wait_s:
                    log.warning("Waiting: %s. See `bulkheads call %s report`.", why, budget)
                self._kept.held_s += grant.wait_s
            await self._wait(min(grant.wait_s, _LONGEST_NAP_S), why)

    async def _settle_if_able(self, step: str, tokens: Tokens) -> None:
        """On the way out with an exception, which a failure here must not replace."""
        with contextlib.suppress(Exception):
            await self._settle(step, tokens)

    async def _settle(self, step: str, tokens: Tokens, retry_after_s: float = 0.0) -> None:
        if budget := await self._budget():
            await self._ask(
                budget, Budget.settle, Receipt(f"{self._ctx.message.id}/{step}", tokens, retry_after_s)
            )

    async def _budget(self) -> str | None:
        """The default one is optional. One that was named must be there, or its limits would not hold."""
        name = self._agent.budget
        return (
            None if not name or (name == DEFAULT_BUDGET and await self._waits.status(name) is None) else name
        )

    async def _ask(self, budget: str, kind: Callable[..., Any], payload: Any) -> Any:
        try:
            return await self._waits.call(budget, kind, payload)
        except (CallFailed, CallTimeout) as error:
            if isinstance(error, CallFailed) and error.reason not in ("actor_stopped", "interrupted"):
                mend = "" if error.reason == "forbidden" else " List a Budget, or set budget=False."
                text = f"{budget!r} cannot serve as its budget ({error}).{mend}"
                raise Reject(text, reason="no_budget") from None
            raise Retry(
                f"its budget {budget!r} does not answer", after_s=1, charge=False, reason="waiting"
            ) from None
