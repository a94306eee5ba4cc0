"""A turn as a step: within the budget, through any outage, recorded, and paid for once."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from bulkheads import Retry

from ..runtime.client.waiting import run_now
from .batches.files import TurnFiles
from .batches.turns import through_batch
from .budget.prices import Tokens
from .conversation.messages import ModelContext, ModelReply
from .errors import ProviderRefused
from .limits import is_metered
from .media import Media
from .metering import Meter, Pacing
from .providers.failures import ProviderUnavailable
from .providers.provider import Provider
from .settings import AgentSettings
from .text import map_text
from .waits import Waits


class ModelCaller:
    def __init__(
        self, agent: AgentSettings, provider: Provider, pacing: Pacing, waits: Waits, media: Media
    ) -> None:
        self._agent, self._pacing, self._waits, self._ctx = agent, pacing, waits, waits.ctx
        self.provider, self.media = provider, media
        self.spoken: list[str] = []
        """What has been emitted of the reply that is coming."""

    async def take_turn(
        self,
        step: str,
        context: ModelContext,
        extras: dict[str, Any],
        stream: bool,
        on_reply: Callable[[ModelReply], None] = lambda _: None,
    ) -> ModelReply:
        """`on_reply` is not called in a replay."""
        meter = Meter(self._agent, self._pacing, self._waits, step, lambda: context.tokens, context.shares)
        stream = stream and self._ctx.streaming
        comes_whole = self._ctx.has_step(step) or self._agent.batch_api

        ticket = ""

        async def ask() -> ModelReply:
            nonlocal ticket
            request = context.request(cache=self._agent.cache) | extras
            request["messages"] = self.media.shown_in(request["messages"])
            if self._agent.batch_api:
                turn, asked, ticket = await through_batch(
                    meter, self.provider, request, context.fingerprint()
                )
            else:
                turn, asked = await self._send_with_retries(meter, request, stream), context.fingerprint()
            on_reply(turn := self._fit_to_store(turn, asked))
            self.spoken = []
            return turn

        turn = await self._waits.step(step, ask)
        if ticket:
            TurnFiles(self._ctx).remove(ticket)
        if stream and comes_whole and turn.text:
            await self._waits.emit(turn.text)
        await meter.pay(turn.tokens)
        return turn

    async def _send_with_retries(self, meter: Meter, request: dict[str, Any], stream: bool) -> ModelReply:
        agent, ctx = self._agent, self._ctx

        async def speak(waits: Waits, text: str) -> None:
            self.spoken.append(text)
            await waits.emit(self.provider.scrub(text))

        while True:
            await meter.begin()
            # A stall must show before the handler's deadline does, which would cost an attempt.
            stall_s = min(agent.stall_s, max((ctx.time_left_s or agent.stall_s * 2) * 0.8, 0.1))
            used = Tokens()
            try:
                with ctx._awaiting_reply():
                    turn = await self._send(request, stall_s, speak if stream else None, used)
            except ProviderUnavailable as outage:
                await meter.unavailable(outage)
                if self.spoken:  # only a new run of the handler tells the caller that the text is void
                    raise Retry(str(outage), after_s=0, charge=False, reason="broken_stream") from None
            except ProviderRefused as refusal:
                await meter.refused(str(refusal))
                raise
            except BaseException as error:
                await meter.cut_off(used, type(error).__name__)
                raise
            else:
                meter.succeeded(turn.tokens, turn.stop_reason)
                return turn

    async def _send(
        self,
        request: dict[str, Any],
        stall_s: float,
        speak: Callable[[Waits, str], Awaitable[None]] | None,
        used: Tokens,
    ) -> ModelReply:
        waits, connection = self._waits, self._ctx._connection
        work = self._ctx._work("ask")
        is_in_thread = waits.blocks and connection.is_read_by_another and connection.watches and not work.task
        if is_in_thread and connection.loop and not self.provider.has_own_client:
            # Nothing can interrupt a thread's read, so the shared loop makes the request.
            speaking = speak and partial(speak, Waits(self._ctx, blocks=False))
            sending = partial(self.provider.asend, request, stall_s, speaking, used, connection.notes)
            return work.run_on(connection.loop, sending)
        if waits.blocks or self.provider.has_own_client:
            blocking = Waits(self._ctx, blocks=True)
            on_text = (lambda text: run_now(speak(blocking, text))) if speak else None
            token = is_metered.set(True)
            try:
                return await waits.in_thread(lambda: self.provider.send(request, stall_s, on_text, used))
            finally:
                is_metered.reset(token)
        kept = connection.notes if connection.is_on_loop else None
        return await self.provider.asend(request, stall_s, speak and partial(speak, waits), used, kept)

    def _fit_to_store(self, turn: ModelReply, asked: str) -> ModelReply:
        """A reply that had to be altered answers no request, and so its thinking is not sent back."""
        content = map_text(self.provider.scrub, turn.content)
        asked = asked if content == turn.content else ""
        return replace(turn, content=content, detail=self.provider.scrub(turn.detail), asked=asked)
