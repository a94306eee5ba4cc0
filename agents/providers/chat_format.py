"""To and from Chat Completions, which llama.cpp, vLLM and Ollama speak too. No I/O."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..budget.prices import Tokens
from ..conversation.messages import Block, ModelReply, blocks_of, text_block
from . import openai_shapes as shapes
from .failures import ApiError
from .reading import DONE

Json = dict[str, Any]

_REASONING = ("reasoning_content", "reasoning")
_STOP_REASONS = {"length": "max_tokens", "content_filter": "refusal"}


def body_of(request: Json, *, is_openai: bool) -> Json:
    """Other servers ignore `max_completion_tokens`, and call no tool while they keep to a schema."""
    messages = [{"role": "system", "content": system}] if (system := shapes.system_of(request)) else []
    for message in request["messages"]:
        messages += (_said if message["role"] == "assistant" else _told)(blocks_of(message))
    body = {"model": request["model"], "messages": messages}
    body["max_completion_tokens" if is_openai else "max_tokens"] = request["max_tokens"]
    if tools := request.get("tools"):
        body["tools"] = [{"type": "function", "function": shapes.function_of(tool)} for tool in tools]
    if (schema := shapes.schema_of(request)) and (is_openai or not tools):
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    if effort := request.get("output_config", {}).get("effort"):
        body["reasoning_effort"] = effort
    return body


def _said(blocks: list[Block]) -> Iterator[Json]:
    message: Json = {"role": "assistant", "content": shapes.text_of(blocks)}
    for block in blocks:
        if block["type"] == "thinking" and block["signature"] in _REASONING:
            message[block["signature"]] = block["thinking"]
        elif block["type"] == "tool_use":
            function = {"name": block["name"], "arguments": shapes.arguments_of(block)}
            call = {"id": block["id"], "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
    yield message


def _told(blocks: list[Block]) -> Iterator[Json]:
    """A tool's message can hold only text, so its files follow in one of the user's."""
    rest: list[Block] = []
    for block in blocks:
        if block["type"] == "tool_result":
            inner = shapes.result_blocks(block)
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": shapes.text_of(inner)}
            if files := [each for each in inner if each["type"] != "text"]:
                rest += [text_block(f"From the result of the call {block['tool_use_id']}:"), *files]
        else:
            rest.append(block)
    if rest:
        is_text = all(block["type"] == "text" for block in rest)
        yield {"role": "user", "content": shapes.text_of(rest) if is_text else list(map(_part, rest))}


def _part(block: Block) -> Json:
    if block["type"] == "image":
        return {"type": "image_url", "image_url": {"url": shapes.data_url(block)}}
    if block["type"] == "document":
        return {"type": "file", "file": {"filename": "document.pdf", "file_data": shapes.data_url(block)}}
    return text_block(block["text"])


class ChatReader:
    def __init__(self) -> None:
        self.tokens, self.has_ended, self.is_whole = Tokens(), False, False
        self.progress = 0
        self._texts: dict[str, list[str]] = {name: [] for name in (*_REASONING, "content", "refusal")}
        self._calls: dict[int, dict[str, Any]] = {}
        self._finish_reason = ""

    def take(self, event: Json) -> str:
        """Returns its text."""
        if event is DONE:
            self.has_ended = True
            return ""
        if event.get("error"):
            raise ApiError.of(200, event)
        if usage := event.get("usage"):
            self.tokens = shapes.tokens_of(usage, "prompt", "completion")
        choice: Json = next((each for each in event.get("choices") or () if not each.get("index")), {})
        self._finish_reason = choice.get("finish_reason") or self._finish_reason
        self.is_whole = bool(self._finish_reason)
        delta = choice.get("delta") or choice.get("message") or {}
        for name, pieces in self._texts.items():
            if isinstance(piece := delta.get(name), str) and piece:
                pieces.append(piece)
                self.progress += 1
        for place, fragment in enumerate(delta.get("tool_calls") or ()):
            self._take_call(fragment.get("index", place), fragment.get("id"), fragment.get("function") or {})
        return text if isinstance(text := delta.get("content"), str) else ""

    def _take_call(self, index: int, call_id: str | None, function: Json) -> None:
        call = self._calls.setdefault(index, {"id": "", "name": "", "arguments": []})
        call["id"], call["name"] = call["id"] or call_id, call["name"] or function.get("name") or ""
        call["arguments"].append(function.get("arguments") or "")
        self.progress += 1

    def reply(self) -> ModelReply:
        texts = {name: "".join(pieces) for name, pieces in self._texts.items()}
        thoughts = [{"type": "thinking", "thinking": texts[name], "signature": name} for name in _REASONING]
        content = [*[block for block in thoughts if block["thinking"]][:1]]
        content += [text_block(texts["content"])] if texts["content"] else []
        content += [
            shapes.call_block(c["id"], c["name"], "".join(c["arguments"])) for c in self._calls.values()
        ]
        usual = "refusal" if texts["refusal"] else "tool_use" if self._calls else "end_turn"
        return ModelReply(
            _STOP_REASONS.get(self._finish_reason, usual), content, self.tokens, texts["refusal"]
        )

    @classmethod
    def whole(cls, completion: Json) -> ModelReply:
        (reader := cls()).take(completion)
        if not reader.is_whole:
            raise ValueError
        return reader.reply()
