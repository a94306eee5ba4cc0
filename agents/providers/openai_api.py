"""OpenAI's Chat Completions and Responses, through its SDK."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

import httpx2
import openai

from ..budget.prices import Tokens, overwrite
from ..conversation.messages import ModelReply, blocks_of
from ..errors import ProviderRefused
from ..text import digest
from . import chat_format, responses_format
from .failures import ApiError, Outcome
from .provider import BatchListing, Json, Provider
from .reading import MALFORMED, Events, StallWatch, ended_early, not_a_reply, or_malformed, until_cancelled

Reader = chat_format.ChatReader | responses_format.ResponsesReader

_PATIENCE = 10
"""Times `stall_s`. These servers send nothing while a model reasons, or reads a long prompt."""
_ENDED = ("completed", "failed", "expired", "cancelled")


class ChatProvider(Provider):
    vendor = "openai"
    sdk = openai
    hosted_url = "https://api.openai.com/v1"
    client_classes = openai.OpenAI, openai.AsyncOpenAI
    _reader: type[Reader] = chat_format.ChatReader
    _endpoint = "/v1/chat/completions"
    _translate = staticmethod(chat_format.body_of)

    def body_of(self, request: Json) -> Json:
        host = httpx2.URL(self._base_url or self.hosted_url).host
        is_openai = host.endswith((".openai.com", ".azure.com"))
        return self._with_options(self._translate(request, is_openai=is_openai))

    def _stream(self, client: Any, body: Json, **options: Any) -> Any:
        return client.chat.completions.with_streaming_response.create(
            model=body["model"],
            messages=[],
            stream_options={"include_usage": True},
            extra_body=body,
            **options,
        )

    def _open(self, client: Any, request: Json, reading: _Reading) -> Any:
        options = {"stream": True, "extra_headers": self._headers, "timeout": reading.timeout}
        return self._stream(client, self.body_of(request), **options)

    def _exchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], None] | None,
        tokens: Tokens,
    ) -> ModelReply:
        reading = _Reading(self._reader(), stall_s, tokens)
        with self._open(client, request, reading) as opened, until_cancelled(opened.http_response):
            reading.is_json = reading.begin(opened.http_response)
            for chunk in opened.http_response.iter_bytes():
                if (text := reading.take(chunk)) and on_text:
                    on_text(text)
        turn, unsaid = reading.finish(request)
        if unsaid and on_text:
            on_text(unsaid)
        return turn

    async def _aexchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], Awaitable[None]] | None,
        tokens: Tokens,
    ) -> ModelReply:
        reading = _Reading(self._reader(), stall_s, tokens)
        async with self._open(client, request, reading) as opened:
            reading.is_json = reading.begin(opened.http_response)
            async for chunk in opened.http_response.aiter_bytes():
                if (text := reading.take(chunk)) and on_text:
                    await on_text(text)
        turn, unsaid = reading.finish(request)
        if unsaid and on_text:
            await on_text(unsaid)
        return turn

    def submit_batch(self, label: str, bodies: dict[str, Json]) -> str:
        lines = (
            json.dumps({"custom_id": name, "method": "POST", "url": self._endpoint, "body": body})
            for name, body in bodies.items()
        )
        file = self._client.files.create(file=("batch.jsonl", "\n".join(lines).encode()), purpose="batch")
        options = {"endpoint": self._endpoint, "completion_window": "24h", "metadata": {"bulkheads": label}}
        return str(self._client.batches.create(input_file_id=file.id, **options).id)

    def batches(self) -> Iterator[BatchListing]:
        return map(_listing_of, self._client.batches.list())

    def batch(self, batch_id: str) -> BatchListing:
        return _listing_of(self._client.batches.retrieve(batch_id))

    def batch_results(self, batch_id: str) -> Iterator[tuple[str, Outcome]]:
        batch = self._client.batches.retrieve(batch_id)
        errors = batch.errors.data if batch.status == "failed" and batch.errors else []
        if errors and errors[0].code != "token_limit_exceeded":  # that one passes as other batches end
            text = self.scrub(f"the provider refused the batch: {errors[0].message}")
            raise ProviderRefused(text, reason="provider_error")
        for file_id in filter(None, (batch.output_file_id, batch.error_file_id)):
            with self._client.files.with_streaming_response.content(file_id) as content:
                for line in map(json.loads, filter(None, content.iter_lines())):
                    if response := line.get("response"):
                        yield line["custom_id"], self._result_of(line["custom_id"], response)

    def _result_of(self, name: str, response: Json) -> Outcome:
        try:
            if response["status_code"] != 200:
                raise ApiError.of(response["status_code"], response["body"])
            return self._scrubbed(_with_ids(self._reader.whole(response["body"]), set(), name))
        except ApiError as error:
            return self._outcome_of(error, Tokens())


class ResponsesProvider(ChatProvider):
    _reader = responses_format.ResponsesReader
    _endpoint = "/v1/responses"
    _translate = staticmethod(responses_format.body_of)

    def _stream(self, client: Any, body: Json, **options: Any) -> Any:
        return client.responses.with_streaming_response.create(
            model=body["model"], extra_body=body, **options
        )


def _listing_of(batch: Any) -> BatchListing:
    size = batch.request_counts.total if batch.request_counts else 0
    return BatchListing(batch.id, size, batch.status in _ENDED, (batch.metadata or {}).get("bulkheads", ""))


def _with_ids(turn: ModelReply, used: set[str], seed: object) -> ModelReply:
    """Some servers give calls no ids, or the same ones in each reply."""
    for place, call in enumerate(turn.calls):
        if not call["id"] or call["id"] in used:
            call["id"] = f"call_{digest(seed, place)}"
        used.add(call["id"])
    return turn


class _Reading(StallWatch):
    def __init__(self, reader: Reader, stall_s: float, tokens: Tokens) -> None:
        super().__init__(stall_s * _PATIENCE, stall_s * _PATIENCE)
        self._reader, self._tokens, self._events, self._body = reader, tokens, Events(), list[bytes]()
        self.is_json = False

    def take(self, chunk: bytes) -> str:
        if self.is_json:
            self._body.append(chunk)
            return ""
        reader, before = self._reader, self._reader.progress
        with or_malformed:
            text = "".join(reader.take(event) for _, event in self._events.feed(chunk) if event)
        if reader.progress > before:
            self.note_progress()
        # Usage comes last. Until then, this shows that the model has begun.
        overwrite(self._tokens, reader.tokens if reader.tokens.prompt_tokens else Tokens(0, reader.progress))
        return text

    def finish(self, request: Json) -> tuple[ModelReply, str]:
        """With the text that `take` has not returned."""
        turn = None
        if self.is_json:
            with contextlib.suppress(*MALFORMED):
                turn = self._reader.whole(json.loads(b"".join(self._body)))
            if turn is None:
                raise not_a_reply()
        elif self._reader.is_whole:
            with or_malformed:
                turn = self._reader.reply()
        else:
            raise ended_early()
        overwrite(self._tokens, turn.tokens)
        blocks = (block for message in request["messages"] for block in blocks_of(message))
        used = {block["id"] for block in blocks if block["type"] == "tool_use"}
        return _with_ids(turn, used, sorted(used)), turn.text if self.is_json else ""
