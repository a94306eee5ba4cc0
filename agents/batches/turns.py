"""An agent's side: hand a turn to the `Batcher`, park, and take its result."""

from __future__ import annotations

import contextvars
import itertools
import json
import time
from typing import Any

from bulkheads import CallFailed, CallTimeout, Child, ChildError, Context, Park

from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..metering import Meter
from ..providers.failures import ProviderUnavailable
from ..providers.provider import Provider
from ..settings import AgentSettings
from ..text import digest
from .actor import GIVE_UP_S, BatchedTurn, Batcher, BatchResult

_RECHECK_S = 3600.0
_SHARED = ("provider", "model", "base_url", "api_key_env", "sdk_client")


async def through_batch(
    meter: Meter, provider: Provider, request: dict[str, Any], fingerprint: str
) -> tuple[ModelReply, str]:
    """With the fingerprint of the request that was submitted."""
    waits, ctx, batcher = meter.waits, meter.waits.ctx, _batcher_for(meter.agent)
    for number in itertools.count(1):
        step = f"{meter.step}/batch/{number}"
        ticket = f"{digest(ctx.message.id, step)}{digest(step, ctx.message.id)}"
        if ctx.has_step(f"{step}/failed"):
            continue
        if is_new := not ctx.has_step(step):
            await meter.begin()
            turn = BatchedTurn(ticket, json.dumps(provider.body_of(request)))
            # With no context, so that it takes effect though this handler parks.
            await waits.in_thread(lambda: contextvars.Context().run(_hand_over, ctx, batcher, turn))  # noqa: B023
        meter.price, asked, since = await waits.keep(step, lambda: (meter.price, fingerprint, ctx.now()))
        meter.began_at = time.monotonic() - max(0.0, ctx.now() - since)
        result = None if is_new else await _collect(meter, batcher.name, ticket)
        if result is None and ctx.now() - since < GIVE_UP_S + 86_400:
            raise Park("its turn is in a batch", until=ticket, after_s=_RECHECK_S)
        result = result or BatchResult(error=f"{batcher.name!r} gave no result", reason="provider_down")
        if result.reply:
            meter.succeeded(result.reply.tokens, result.reply.stop_reason)
            return result.reply, asked
        await waits.keep(f"{step}/failed", lambda: True)
        if result.reason:
            await meter.refused(result.error)
            raise ProviderRefused(result.error, reason=result.reason)
        await meter.unavailable(ProviderUnavailable(result.error))
    raise AssertionError


def _batcher_for(agent: AgentSettings) -> Child:
    settings = {name: getattr(agent, name) for name in _SHARED}
    if headers := agent.request_options.get("extra_headers"):
        settings["request_options"] = {"extra_headers": headers}
    return Child(f"batches-{digest(settings)[:8]}", Batcher, args={"settings": settings}, mailbox_mb=4096)


def _hand_over(ctx: Context, batcher: Child, turn: BatchedTurn) -> None:
    try:
        ref = ctx.ref(batcher.name) if ctx.status(batcher.name) else ctx.spawn(batcher)
    except ChildError as error:
        text = f"batch_api needs the child {batcher.name!r}, which could not be added: {error}"
        raise ProviderRefused(text, reason="provider_error") from None
    ref.send("add", turn, idempotency_key=turn.ticket, priority="low")
    ctx._sender.flush()


async def _collect(meter: Meter, name: str, ticket: str) -> BatchResult | None:
    try:
        result: BatchResult | None = await meter.waits.call(name, Batcher.collect, ticket)
    except (CallFailed, CallTimeout):
        raise Park(f"{name!r} does not answer", until=ticket, after_s=60) from None
    return result
