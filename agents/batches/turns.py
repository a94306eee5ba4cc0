"""An agent's side: hand a turn to the `Batcher`, park, and take its result."""

from __future__ import annotations

import contextvars
import itertools
import json
import time
from typing import Any

from bulkheads import Child, ChildError, Context, Park

from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..metering import Meter
from ..providers.failures import ProviderUnavailable
from ..providers.provider import Provider
from ..settings import AgentSettings
from ..text import digest
from .actor import GIVE_UP_S, Batcher
from .files import BatchResult, TurnFiles

_RECHECK_S = 3600.0
_SHARED = ("provider", "model", "base_url", "api_key_env", "sdk_client")


async def through_batch(
    meter: Meter, provider: Provider, request: dict[str, Any], fingerprint: str
) -> tuple[ModelReply, str, str]:
    """With the fingerprint of the request that was submitted, and the ticket of its files."""
    waits, ctx, batcher = meter.waits, meter.waits.ctx, _batcher_for(meter.agent)
    for number in itertools.count(1):
        step = f"{meter.step}/batch/{number}"
        ticket = f"{digest(ctx.message.id, step)}{digest(step, ctx.message.id)}"
        if ctx.has_step(f"{step}/failed"):
            continue
        if is_new := not ctx.has_step(step):
            await meter.begin()
            body = json.dumps(provider.body_of(request)).encode()
            # With no context, so that it takes effect though this handler parks.
            await waits.in_thread(lambda: contextvars.Context().run(_hand_over, ctx, batcher, ticket, body))  # noqa: B023
        meter.price, asked, since = await waits.keep(step, lambda: (meter.price, fingerprint, ctx.now()))
        meter.began_at = time.monotonic() - max(0.0, ctx.now() - since)
        result = None if is_new else TurnFiles(ctx).result(ticket)
        if result is None and ctx.now() - since < GIVE_UP_S + 86_400:
            raise Park("its turn is in a batch", until=ticket, after_s=_RECHECK_S)
        result = result or BatchResult(error=f"{batcher.name!r} gave no result", reason="provider_down")
        if result.reply:
            meter.succeeded(result.reply.tokens, result.reply.stop_reason)
            return result.reply, asked, ticket
        await waits.keep(f"{step}/failed", lambda: True)
        TurnFiles(ctx).remove(ticket)
        if result.reason:
            await meter.refused(result.error)
            raise ProviderRefused(result.error, reason=result.reason)
        await meter.unavailable(ProviderUnavailable(result.error))
    raise AssertionError


def _batcher_for(agent: AgentSettings) -> Child:
    settings = {name: getattr(agent, name) for name in _SHARED}
    if headers := agent.request_options.get("extra_headers"):
        settings["request_options"] = {"extra_headers": headers}
    return Child(f"batches-{digest(settings)[:8]}", Batcher, args={"settings": settings})


def _hand_over(ctx: Context, batcher: Child, ticket: str, body: bytes) -> None:
    try:
        ref = ctx.ref(batcher.name) if ctx.status(batcher.name) else ctx.spawn(batcher)
    except ChildError as error:
        text = f"batch_api needs the child {batcher.name!r}, which could not be added: {error}"
        raise ProviderRefused(text, reason="provider_error") from None
    ref.send("add", TurnFiles(ctx).put_request(ticket, body), idempotency_key=ticket, priority="low")
    ctx._sender.flush()
