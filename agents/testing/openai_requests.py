"""Requests of Chat Completions and Responses: what the API refuses, and each as a Messages request."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import Any

from .request import Json, blocks_of
from .rules import TOOL_NAME

_NOT_THEIRS = ("system", "cache_control", "output_config", "thinking", "top_k")
_ONLY_CHAT = ("messages", "max_tokens", "max_completion_tokens", "response_format", "reasoning_effort")
_ONLY_RESPONSES = ("input", "instructions", "max_output_tokens", "text", "reasoning", "include")
_TEXTS = ("text", "input_text", "output_text")


def first_fault(body: Json, *, is_chat: bool) -> str | None:
    try:
        return next(_faults(body, is_chat), None)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        return f"The request does not have the shape that the API expects: {error!r}"


def _faults(body: Json, is_chat: bool) -> Iterator[str]:
    for name in ("model", "messages" if is_chat else "input"):
        if not body.get(name):
            yield f"Missing required parameter: {name!r}."
    for name in (*_NOT_THEIRS, *(_ONLY_RESPONSES if is_chat else _ONLY_CHAT)):
        if name in body:
            yield f"Unknown parameter: {name!r}."
    if body.get("stream_options") and not body.get("stream"):
        yield "The 'stream_options' parameter is only allowed when 'stream' is enabled."
    if body.get("previous_response_id"):
        yield "Previous response not found: this server stores none. Send the whole input."
    for place, function in enumerate(_functions(body, is_chat)):
        if not re.fullmatch(TOOL_NAME, function["name"]):
            yield f"Invalid 'tools[{place}].name': string does not match pattern {TOOL_NAME!r}."
        if function.get("strict"):
            yield from _strict_faults(function["parameters"], f"function {function['name']!r}")
    wanted = (body.get("response_format") or {}).get("json_schema") or (body.get("text") or {}).get("format")
    if wanted and wanted.get("strict"):
        yield from _strict_faults(wanted["schema"], f"response_format {wanted['name']!r}")
    yield from _chat_faults(body["messages"]) if is_chat else _item_faults(body)
    yield from _pairing_faults(as_messages(body, is_chat=is_chat)["messages"])


def _strict_faults(node: Any, what: str) -> Iterator[str]:
    if isinstance(node, dict) and node.get("type") == "object":
        if node.get("additionalProperties") is not False:
            yield f"Invalid schema for {what}: 'additionalProperties' must be supplied, and be false."
        if missing := sorted(node.get("properties", {}).keys() - set(node.get("required", ()))):
            yield f"Invalid schema for {what}: 'required' must include every key. Missing {missing[0]!r}."
    for inner in node.values() if isinstance(node, dict) else node if isinstance(node, list) else ():
        yield from _strict_faults(inner, what)


def _chat_faults(messages: list[Json]) -> Iterator[str]:
    for place, message in enumerate(messages):
        if message["role"] not in ("system", "developer", "user", "assistant", "tool"):
            yield f"Invalid value for 'messages[{place}].role': {message['role']!r}."
        allowed = ("text", "image_url", "file") if message["role"] == "user" else ("text", "refusal")
        for part in blocks_of(message.get("content")):
            if part["type"] not in allowed:
                yield f"Invalid 'messages[{place}]': role {message['role']!r} cannot hold {part['type']!r}."
        if message.get("tool_calls") == []:
            yield f"Invalid 'messages[{place}].tool_calls': empty array."
        if not all(
            isinstance(call["function"]["arguments"], str) for call in message.get("tool_calls") or ()
        ):
            yield f"Invalid type for the arguments in 'messages[{place}].tool_calls': expected a string."


def _item_faults(body: Json) -> Iterator[str]:
    items = _items(body)
    for item, following in zip(items, [*items[1:], {}], strict=True):
        if item.get("type") == "reasoning":
            if body.get("store") is False and not item.get("encrypted_content"):
                yield f"Item {item['id']!r} not found. Items are not persisted when `store` is set to false."
            if (
                following.get("type") not in ("reasoning", "function_call")
                and following.get("role") != "assistant"
            ):
                yield f"Item {item['id']!r} of type 'reasoning' lacks its required following item."
        wrong = ("text", "input_text" if item.get("role") == "assistant" else "output_text")
        if "role" in item and isinstance(item["content"], list):
            yield from (
                f"Invalid value: {part['type']!r}." for part in item["content"] if part["type"] in wrong
            )


def _pairing_faults(messages: list[Json]) -> Iterator[str]:
    open_calls: set[str] = set()
    for message in messages:
        for block in message["content"]:
            if block["type"] == "tool_result":
                if block["tool_use_id"] not in open_calls:
                    yield f"No tool call found for the output with the id {block['tool_use_id']!r}."
                open_calls.remove(block["tool_use_id"])
            elif block["type"] == "tool_use":
                open_calls.add(block["id"])
            elif open_calls and message["role"] == "user":
                yield f"No tool output found for the call {min(open_calls)!r}."
    yield from (f"No tool output found for the call {name!r}." for name in sorted(open_calls))


def as_messages(body: Json, *, is_chat: bool) -> Json:
    """What scripts read, whichever API was asked."""
    system, messages = blocks_of(body.get("instructions")), list[Json]()
    for item in body["messages"] if is_chat else _items(body):
        role, blocks = _blocks_of_item(item)
        if role in ("system", "developer"):
            system += blocks
        elif messages and messages[-1]["role"] == role:
            messages[-1]["content"] += blocks
        elif blocks:
            messages.append({"role": role, "content": blocks})
    limits = (body.get(name) for name in ("max_completion_tokens", "max_tokens", "max_output_tokens"))
    tools = [{"name": f["name"], "input_schema": f.get("parameters")} for f in _functions(body, is_chat)]
    most = next(filter(None, limits), 128_000)
    return {
        "model": body["model"],
        "system": system,
        "messages": messages,
        "tools": tools,
        "max_tokens": most,
    }


def _items(body: Json) -> list[Json]:
    return [{"role": "user", "content": body["input"]}] if isinstance(body["input"], str) else body["input"]


def _functions(body: Json, is_chat: bool) -> list[Json]:
    tools = [tool for tool in body.get("tools") or () if tool["type"] == "function"]
    return [tool["function"] for tool in tools] if is_chat else tools


def _blocks_of_item(item: Json) -> tuple[str, list[Json]]:
    match item:
        case {"role": "tool", "tool_call_id": call_id, "content": content} | {
            "call_id": call_id,
            "output": content,
        }:
            return "user", [{"type": "tool_result", "tool_use_id": call_id, "content": _parts(content)}]
        case {"type": "function_call"}:
            return "assistant", [_call(item["call_id"], item)]
        case {"role": role}:
            calls = [_call(call["id"], call["function"]) for call in item.get("tool_calls") or ()]
            return role, [*_parts(item.get("content")), *calls]
    return "assistant", []


def _call(call_id: str, function: Json) -> Json:
    try:
        given = json.loads(function["arguments"])
    except ValueError:
        given = {}
    return {"type": "tool_use", "id": call_id, "name": function["name"], "input": given}


def _parts(content: Any) -> list[Json]:
    return list(map(_part, blocks_of(content)))


def _part(part: Json) -> Json:
    match part:
        case (
            {"image_url": {"url": url}}
            | {"image_url": url}
            | {"file": {"file_data": url}}
            | {"file_data": url}
        ):
            media_type, _, data = url.removeprefix("data:").partition(";base64,")
            source = {"type": "base64", "media_type": media_type, "data": data}
            return {"type": "image" if "image_url" in part else "document", "source": source}
    return {"type": "text", "text": part["text"]} if part["type"] in _TEXTS else part
