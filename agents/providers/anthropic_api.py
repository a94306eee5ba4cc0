"""Anthropic's Messages API, through its SDK."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import anthropic

from ..budget.prices import Tokens, overwrite
from ..conversation.messages import ModelReply
from .failures import ApiError, Outcome
from .messages_format import reply_of, tokens_of
from .provider import BatchListing, Json, Provider
from .reading import MALFORMED, StallWatch, ended_early, not_a_reply, or_malformed, until_cancelled

_PING_PATIENCE = 5
_THINKING_PATIENCE = 60
"""Times `stall_s`. A model may think for over a quarter of an hour with only pings to show for it."""
_NEWS = ("message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop")


class AnthropicProvider(Provider):
    vendor = "anthropic"
    sdk = anthropic
    hosted_url = "https://api.anthropic.com"
    client_classes = anthropic.Anthropic, anthropic.AsyncAnthropic

    def body_of(self, request: Json) -> Json:
        return self._with_options(dict(request))

    def _stream(self, client: Any, request: Json, reading: _Reading) -> Any:
        """Streamed, since only then can a stall be told from a long reply."""
        body = self.body_of(request)
        extra = {name: body.pop(name) for name in self._options if name not in request}
        return client.messages.stream(
            **body, extra_body=extra or None, extra_headers=self._headers, timeout=reading.timeout
        )

    def _exchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], None] | None,
        tokens: Tokens,
    ) -> ModelReply:
        reading = _Reading(stall_s, tokens)
        with self._stream(client, request, reading) as stream, until_cancelled(stream.response):
            if reading.begin(stream.response) and (turn := reading.whole(stream.response.read())):
                if on_text and turn.text:
                    on_text(turn.text)
                return turn
            events = iter(stream)
            while True:
                with or_malformed:
                    event = next(events, None)
                if event is None:
                    return reading.finish(stream)
                if (text := reading.take(stream, event)) and on_text:
                    on_text(text)

    async def _aexchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], Awaitable[None]] | None,
        tokens: Tokens,
    ) -> ModelReply:
        reading = _Reading(stall_s, tokens)
        async with self._stream(client, request, reading) as stream:
            if reading.begin(stream.response) and (turn := reading.whole(await stream.response.aread())):
                if on_text and turn.text:
                    await on_text(turn.text)
                return turn
            events = aiter(stream)
            while True:
                with or_malformed:
                    event = await anext(events, None)
                if event is None:
                    return reading.finish(stream)
                if (text := reading.take(stream, event)) and on_text:
                    await on_text(text)

    def submit_batch(self, label: str, bodies: dict[str, Json]) -> str:
        requests = [{"custom_id": name, "params": body} for name, body in bodies.items()]
        return str(self._client.messages.batches.create(requests=requests, extra_headers=self._headers).id)

    def batches(self) -> Iterator[BatchListing]:
        return map(_listing_of, self._client.messages.batches.list())

    def batch(self, batch_id: str) -> BatchListing:
        return _listing_of(self._client.messages.batches.retrieve(batch_id))

    def batch_results(self, batch_id: str) -> Iterator[tuple[str, Outcome]]:
        for line in self._client.messages.batches.results(batch_id):
            result = line.result.to_dict()
            if result["type"] == "succeeded":
                yield line.custom_id, self._scrubbed(reply_of(result["message"]))
            elif result["type"] == "errored":
                yield line.custom_id, self._outcome_of(ApiError.of(200, result), Tokens())


def _listing_of(batch: Any) -> BatchListing:
    size = sum(batch.request_counts.to_dict().values())
    return BatchListing(batch.id, size, batch.processing_status == "ended")


class _Reading(StallWatch):
    """One response, as it comes. It fills `tokens` as it goes."""

    def __init__(self, stall_s: float, tokens: Tokens) -> None:
        super().__init__(stall_s, stall_s * _PING_PATIENCE)
        self._stall_s, self._tokens, self._has_ended = stall_s, tokens, False

    def whole(self, body: bytes) -> ModelReply | None:
        if not body.lstrip().startswith(b"{"):
            return None
        with contextlib.suppress(*MALFORMED):
            return self._counted(reply_of(json.loads(body)))
        raise not_a_reply()

    def take(self, stream: Any, event: Any) -> str:
        """Returns its text."""
        if event.type in _NEWS:
            if event.type in ("message_start", "message_delta"):
                overwrite(self._tokens, tokens_of(vars(stream.current_message_snapshot.usage)))
            self._has_ended = self._has_ended or event.type == "message_stop"
            is_thinking = event.type == "content_block_start" and "thinking" in event.content_block.type
            self.patience_s = self._stall_s * (_THINKING_PATIENCE if is_thinking else _PING_PATIENCE)
        elif event.type != "content_block_delta" or not any(
            part for name, part in vars(event.delta).items() if name != "type"
        ):
            return event.text if event.type == "text" else ""
        self.note_progress()
        return ""

    def finish(self, stream: Any) -> ModelReply:
        if not self._has_ended or (message := stream.current_message_snapshot).stop_reason is None:
            raise ended_early()
        with or_malformed:
            return self._counted(reply_of(message.to_dict()))

    def _counted(self, turn: ModelReply) -> ModelReply:
        overwrite(self._tokens, turn.tokens)
        return turn
