"""Replies of the Messages API. No I/O."""

from __future__ import annotations

from typing import Any

from ..budget.prices import Tokens
from ..conversation.messages import ModelReply
from .failures import ApiError
from .openai_shapes import call_block

_USAGE = ("input_tokens", "output_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
_PIECES = ("text", "thinking", "partial_json")
_BLOCK_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "tool_use": {"id": str, "name": str, "input": dict},
}


def tokens_of(usage: dict[str, Any]) -> Tokens:
    return Tokens(*(int(n) if isinstance(n := usage.get(name), int | float) else 0 for name in _USAGE))


def reply_of(message: dict[str, Any]) -> ModelReply:
    """Raises one of `reading.MALFORMED` if it is none."""
    stop_reason, content = message["stop_reason"], message["content"]
    fields = ((block, _BLOCK_FIELDS.get(block["type"], {})) for block in content)
    is_whole = all(isinstance(block[name], kind) for block, kinds in fields for name, kind in kinds.items())
    if not (is_whole and isinstance(stop_reason, str) and isinstance(content, list)):
        raise TypeError
    detail = (message.get("stop_details") or {}).get("explanation") or ""
    return ModelReply(stop_reason, content, tokens_of(message.get("usage") or {}), str(detail))


class MessagesReader:
    """Follows a stream that another program reads."""

    def __init__(self) -> None:
        self.tokens, self.has_ended, self.is_whole = Tokens(), False, False
        self._usage: dict[str, Any] = {}
        self._stop_reason = ""
        self._blocks: dict[int, tuple[dict[str, Any], list[str]]] = {}
        """Each as it began, and the pieces that followed."""

    def take(self, event: dict[str, Any]) -> str:
        if event.get("type") == "error":
            raise ApiError.of(200, event)
        if usage := event.get("message", event).get("usage"):
            self._usage |= {name: count for name, count in usage.items() if count is not None}
            self.tokens = tokens_of(self._usage)
        self._stop_reason = event.get("delta", {}).get("stop_reason") or self._stop_reason
        self.has_ended = self.is_whole = event.get("type") == "message_stop"
        if "content_block" in event:
            self._blocks[event["index"]] = event["content_block"], []
        delta = event.get("delta", {})
        if event.get("index") in self._blocks:
            self._blocks[event["index"]][1].extend(delta[name] for name in _PIECES if name in delta)
        return str(delta.get("text", ""))

    def reply(self) -> ModelReply:
        return ModelReply(self._stop_reason, [_joined(*each) for each in self._blocks.values()], self.tokens)

    whole = staticmethod(reply_of)


def _joined(block: dict[str, Any], pieces: list[str]) -> dict[str, Any]:
    if block["type"] in ("text", "thinking"):
        return block | {block["type"]: block.get(block["type"], "") + "".join(pieces)}
    return block | {"input": call_block("", "", "".join(pieces))["input"]} if any(pieces) else block
