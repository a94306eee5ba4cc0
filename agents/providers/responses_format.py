"""To and from OpenAI's Responses API. The server is asked to store nothing. No I/O."""

from __future__ import annotations

import json
from collections.abc import Iterator
from typing import Any

from ..budget.prices import Tokens
from ..conversation.messages import Block, ModelReply, blocks_of, text_block
from . import openai_shapes as shapes
from .failures import ApiError

Json = dict[str, Any]

_ENDINGS = ("response.completed", "response.incomplete", "response.failed")
_STOP_REASONS = {"max_output_tokens": "max_tokens", "content_filter": "refusal"}


def body_of(request: Json, *, is_openai: bool) -> Json:
    items = [item for each in request["messages"] for item in _items(each["role"], blocks_of(each))]
    body = {"model": request["model"], "input": items, "max_output_tokens": request["max_tokens"]}
    body |= {"store": False, "include": ["reasoning.encrypted_content"]}
    if system := shapes.system_of(request):
        body["instructions"] = system
    if tools := request.get("tools"):
        body["tools"] = [{"type": "function", **shapes.function_of(tool), "strict": False} for tool in tools]
    if (schema := shapes.schema_of(request)) and (is_openai or not tools):
        body["text"] = {"format": {"type": "json_schema", **schema}}
    if effort := request.get("output_config", {}).get("effort"):
        body["reasoning"] = {"effort": effort}
    return body


def _items(role: str, blocks: list[Block]) -> Iterator[Json]:
    parts = []
    for block in blocks:
        match block["type"]:
            case "thinking" | "redacted_thinking":
                if block.get("signature", "").startswith("{") and block is not blocks[-1]:
                    yield json.loads(block["signature"])
            case "tool_use":
                call = {
                    "call_id": block["id"],
                    "name": block["name"],
                    "arguments": shapes.arguments_of(block),
                }
                yield {"type": "function_call", **call}
            case "tool_result":
                inner = shapes.result_blocks(block)
                is_text = all(each["type"] == "text" for each in inner)
                output = shapes.text_of(inner) if is_text else list(map(_part, inner))
                yield {"type": "function_call_output", "call_id": block["tool_use_id"], "output": output}
            case _ if role == "assistant":
                yield _assistant_message(block["text"])
            case _:
                parts.append(_part(block))
    if parts:
        yield {"type": "message", "role": role, "content": parts}


def _assistant_message(text: str) -> Json:
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "role": "assistant", "content": content}


def _part(block: Block) -> Json:
    if block["type"] == "image":
        return {"type": "input_image", "image_url": shapes.data_url(block), "detail": "auto"}
    if block["type"] == "document":
        return {"type": "input_file", "filename": "document.pdf", "file_data": shapes.data_url(block)}
    return {"type": "input_text", "text": block["text"]}


class ResponsesReader:
    def __init__(self) -> None:
        self.tokens, self.has_ended, self.is_whole = Tokens(), False, False
        self.progress = 0
        self._items: list[Json] = []
        self._response: Json = {}

    def take(self, event: Json) -> str:
        """Returns its text."""
        kind = event.get("type", "")
        if kind == "error" or event.get("error"):
            raise ApiError.of(200, event)
        self.progress += bool(event.get("delta") or event.get("item"))
        if kind == "response.output_item.done":  # only here is an item's encrypted reasoning whole
            self._items.append(event["item"])
        elif kind in _ENDINGS:
            self._end(event["response"])
        return event["delta"] if kind == "response.output_text.delta" else ""

    def _end(self, response: Json) -> None:
        self.tokens = shapes.tokens_of(response.get("usage") or {}, "input", "output")
        if response.get("error") or response.get("status") == "failed":
            raise ApiError.of(200, response)
        self._response, self.has_ended, self.is_whole = response, True, True

    def reply(self) -> ModelReply:
        content, refusal = [], ""
        for item in self._items or self._response["output"]:
            if item["type"] == "reasoning":
                said = "\n".join(part["text"] for part in item.get("summary") or item.get("content") or ())
                kept = {name: part for name, part in item.items() if part is not None and name != "status"}
                content.append({"type": "thinking", "thinking": said, "signature": json.dumps(kept)})
            elif item["type"] == "function_call":
                content.append(shapes.call_block(item.get("call_id"), item["name"], item.get("arguments")))
            elif item["type"] == "message":
                content += [text_block(part["text"]) for part in item["content"] if "text" in part]
                refusal += "".join(part.get("refusal", "") for part in item["content"])
        has_calls = any(block["type"] == "tool_use" for block in content)
        stop_reason = "refusal" if refusal else "tool_use" if has_calls else "end_turn"
        if cut := (self._response.get("incomplete_details") or {}).get("reason"):
            stop_reason = _STOP_REASONS.get(cut, cut)
        return ModelReply(stop_reason, content, self.tokens, refusal)

    @classmethod
    def whole(cls, response: Json) -> ModelReply:
        (reader := cls())._end(response)
        return reader.reply()
