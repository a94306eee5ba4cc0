"""A reply in the formats of Chat Completions and Responses, made from its Messages form."""

from __future__ import annotations

import json
from collections.abc import Iterator

from .replies import Error, Response
from .request import Json
from .wire import Wire, pieces, sse

_FINISH_REASONS = {"end_turn": "stop", "tool_use": "tool_calls", "refusal": "content_filter"}
_CUT = {"length": "max_output_tokens", "content_filter": "content_filter"}


def error_of(error: Error) -> Json:
    body = error.body
    code = body.get("details", {}).get("error_code")
    if str(code).endswith("spend_limit_reached"):
        code = "insufficient_quota"
    elif "prompt is too long" in body["message"]:
        code = "context_length_exceeded"
    return {"error": {"message": body["message"], "type": body["type"], "param": None, "code": code}}


def _usage(message: Json, prompt: str, output: str) -> Json:
    usage = {name: count or 0 for name, count in message["usage"].items() if name.endswith("tokens")}
    written = usage.pop("output_tokens")
    return {
        f"{prompt}_tokens": sum(usage.values()),
        f"{prompt}_tokens_details": {
            "cached_tokens": usage["cache_read_input_tokens"],
            "cache_write_tokens": 0,
        },
        f"{output}_tokens": written,
        f"{output}_tokens_details": {"reasoning_tokens": 0},
        "total_tokens": sum(usage.values()) + written,
    }


def _call_id(block: Json) -> str:
    return str(block["id"]).replace("toolu_", "call_")


def _finish_reason(message: Json) -> str:
    return _FINISH_REASONS.get(message["stop_reason"], "length")


def chat(reply: Response, message: Json, body: Json) -> Wire:
    said: Json = {"role": "assistant", "content": None}
    deltas: list[Json] = [{"role": "assistant", "content": ""}]
    for part, block in zip(reply.parts, message["content"], strict=True):
        if part.kind == "tool_use":
            calls = said.setdefault("tool_calls", [])
            call = {
                "id": _call_id(block),
                "type": "function",
                "function": {"name": part.name, "arguments": ""},
            }
            fragments: list[Json] = [
                call,
                *({"function": {"arguments": piece}} for piece in pieces(part.text)),
            ]
            deltas += [{"tool_calls": [{"index": len(calls), **each}]} for each in fragments]
            calls.append(call | {"function": {"name": part.name, "arguments": part.text}})
        elif part.text:
            name = "content" if part.kind == "text" else "reasoning_content"
            said[name] = (said.get(name) or "") + part.text
            deltas += [{name: piece} for piece in pieces(part.text)]
    head = {"id": f"chatcmpl-{message['id'][4:]}", "created": 1, "model": message["model"]}
    ending, usage = (
        {"index": 0, "finish_reason": _finish_reason(message)},
        _usage(message, "prompt", "completion"),
    )
    chunks: list[Json] = [
        {"choices": [{"index": 0, "delta": each, "finish_reason": None}]} for each in deltas
    ]
    chunks.append({"choices": [ending | {"delta": {}}]})
    if (body.get("stream_options") or {}).get("include_usage"):
        chunks.append({"choices": [], "usage": usage})
    events = [_data(head | {"object": "chat.completion.chunk"} | chunk) for chunk in chunks]
    whole = head | {"object": "chat.completion", "choices": [ending | {"message": said}], "usage": usage}
    failure = _data(error_of(reply.error)) if reply.error else b""
    return Wire(whole, [*events, b"data: [DONE]\n\n"], (len(deltas) + 1) // 2, b": ping\n\n", failure)


def _data(chunk: Json) -> bytes:
    return f"data: {json.dumps(chunk)}\n\n".encode()


def responses(reply: Response, message: Json, body: Json) -> Wire:
    items, events = [], list[Json]()
    for index, (part, block) in enumerate(zip(reply.parts, message["content"], strict=True)):
        name = f"{message['id'][4:]}{index}"
        if part.kind == "thinking":
            summary = [{"type": "summary_text", "text": part.text}] if part.text else []
            item: Json = {"type": "reasoning", "id": f"rs_{name}", "summary": summary}
            if "reasoning.encrypted_content" in (body.get("include") or ()):
                item["encrypted_content"] = block["signature"]
        elif part.kind == "tool_use":
            item = {
                "type": "function_call",
                "id": f"fc_{name}",
                "call_id": _call_id(block),
                "name": part.name,
            }
            item |= {"arguments": part.text, "status": "completed"}
        else:
            text = {"type": "output_text", "text": part.text, "annotations": [], "logprobs": []}
            item = {"type": "message", "id": f"msg_{name}", "role": "assistant", "content": [text]}
            item["status"] = "completed"
        items.append(item)
        events += ({"output_index": index} | event for event in _events_of(item))
    cut = _CUT.get(_finish_reason(message))
    begun = {
        "id": f"resp_{message['id'][4:]}",
        "object": "response",
        "created_at": 1,
        "model": message["model"],
    }
    begun |= {
        "status": "in_progress",
        "output": [],
        "tools": [],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
    }
    whole = begun | {"status": "incomplete" if cut else "completed", "output": items}
    whole |= {"incomplete_details": cut and {"reason": cut}, "usage": _usage(message, "input", "output")}
    events.insert(0, {"type": "response.created", "response": begun})
    events.append({"type": f"response.{whole['status']}", "response": whole})
    stream = [sse(event | {"sequence_number": number}) for number, event in enumerate(events)]
    failure = sse({"type": "error", **error_of(reply.error)}) if reply.error else b""
    return Wire(whole, stream, max(1, len(stream) - 5), b": ping\n\n", failure)


def _events_of(item: Json) -> Iterator[Json]:
    blank = {name: type(item[name])() for name in ("arguments", "content", "summary") if name in item}
    yield {"type": "response.output_item.added", "item": item | blank}
    at = {"item_id": item["id"]}
    if item["type"] == "function_call":
        kind = "response.function_call_arguments"
        yield from (at | {"type": f"{kind}.delta", "delta": piece} for piece in pieces(item["arguments"]))
        yield at | {"type": f"{kind}.done", "name": item["name"], "arguments": item["arguments"]}
    elif item["type"] == "message":
        part, at = item["content"][0], at | {"content_index": 0}
        yield at | {"type": "response.content_part.added", "part": part | {"text": ""}}
        for piece in pieces(part["text"]):
            yield at | {"type": "response.output_text.delta", "delta": piece, "logprobs": []}
        yield at | {"type": "response.output_text.done", "text": part["text"], "logprobs": []}
        yield at | {"type": "response.content_part.done", "part": part}
    yield {"type": "response.output_item.done", "item": item}
