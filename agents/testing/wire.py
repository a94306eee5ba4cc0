"""A reply in the formats of the Messages API: a whole message, or the events of a stream."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .prefixes import CHARS_PER_TOKEN, Prefix, count_tokens
from .replies import Error, Part, Response
from .request import Json

DELTAS_PER_BLOCK = 4
DELTAS = {
    "text": ("text_delta", "text"),
    "thinking": ("thinking_delta", "thinking"),
    "tool_use": ("input_json_delta", "partial_json"),
}
PING: Json = {"type": "ping"}


@dataclass(frozen=True)
class Wire:
    """One reply, in one API's formats."""

    whole: Json
    events: list[bytes]
    half: int
    """How many events a broken stream gives."""
    ping: bytes
    failure: bytes
    """The event of its error, if it has one."""


def messages(reply: Response, message: Json, body: Json) -> Wire:
    events, failure = events_of(reply, message), sse(error_of(reply.error)) if reply.error else b""
    return Wire(message, list(map(sse, events)), len(first_half(events)), sse(PING), failure)


def pieces(text: str) -> list[str]:
    size = -(-len(text) // DELTAS_PER_BLOCK) or 1
    return [text[start : start + size] for start in range(0, len(text) or 1, size)]


def with_thinking(reply: Response) -> Response:
    if not reply.parts or reply.parts[0].kind == "thinking":
        return reply
    return replace(reply, parts=(Part("thinking", ""), *reply.parts))


def within(reply: Response, tokens: int, stop_reason: str) -> Response:
    """The reply, cut short with this stop reason if it is longer than `tokens`."""
    for index, part in enumerate(reply.parts):
        if count_tokens(part.text) > tokens:
            last = (part.cut(tokens * CHARS_PER_TOKEN),) if tokens else ()
            return replace(reply, parts=reply.parts[:index] + last, stop_reason=stop_reason)
        tokens -= count_tokens(part.text)
    return reply


def message_of(reply: Response, model: str, prompt: Prefix, input_usage: Json) -> Json:
    """Ids come from the prefix, so they are the same on each run and never repeat in a conversation."""
    content, prefix = [], prompt
    for part in reply.parts:
        content.append(_block(part, prefix))
        prefix = prefix.then("assistant", content[-1])
    usage = input_usage | {"output_tokens": sum(count_tokens(part.text) for part in reply.parts)}
    if "cache_creation_input_tokens" in reply.usage:
        usage["cache_creation"] = None  # The split by lifetime would no longer add up.
    refusal = {"type": "refusal", "category": None, "explanation": None}
    return {
        "id": f"msg_{prefix.digest[:24]}",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": reply.stop_reason,
        "stop_sequence": None,
        "stop_details": refusal if reply.stop_reason == "refusal" else None,
        "usage": usage | reply.usage,
    }


def events_of(reply: Response, message: Json) -> list[Json]:
    stop = {name: message[name] for name in ("stop_reason", "stop_sequence", "stop_details")}
    usage = message["usage"]
    start: Json = message | dict.fromkeys(stop) | {"content": [], "usage": usage | {"output_tokens": 1}}
    events = [{"type": "message_start", "message": start}, PING]
    for index, (part, block) in enumerate(zip(reply.parts, message["content"], strict=True)):
        events.append({"type": "content_block_start", "index": index, "content_block": _blank(block)})
        events += ({"type": "content_block_delta", "index": index, "delta": d} for d in _deltas(part, block))
        events.append({"type": "content_block_stop", "index": index})
    totals = {name: figure for name, figure in usage.items() if name != "cache_creation"}
    return [*events, {"type": "message_delta", "delta": stop, "usage": totals}, {"type": "message_stop"}]


def first_half(events: list[Json]) -> list[Json]:
    """The events up to the middle of the last block."""
    starts = [index for index, event in enumerate(events) if event["type"] == "content_block_start"]
    closing = len(events) - 2
    return events[: (starts[-1] + closing) // 2 if starts else closing]


def error_of(error: Error) -> Json:
    return {"type": "error", "error": error.body}


def sse(event: Json) -> bytes:
    return f"event: {event['type']}\ndata: {json.dumps(event)}\n\n".encode()


def _block(part: Part, before: Prefix) -> Json:
    match part.kind:
        case "text":
            return {"type": "text", "text": part.text}
        case "thinking":
            return {"type": "thinking", "thinking": part.text, "signature": before.sign(part.text)}
        case "tool_use":
            call_id = f"toolu_{before.digest[:24]}"
            return {"type": "tool_use", "id": call_id, "name": part.name, "input": part.input}


def _blank(block: Json) -> Json:
    blanks: Json = {"text": "", "thinking": "", "signature": "", "input": {}}
    return {name: blanks.get(name, value) for name, value in block.items()}


def _deltas(part: Part, block: Json) -> Iterator[Json]:
    kind, field = DELTAS[part.kind]
    yield from ({"type": kind, field: piece} for piece in pieces(part.text))
    if part.kind == "thinking":
        yield {"type": "signature_delta", "signature": block["signature"]}
