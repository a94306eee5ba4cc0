"""The requests that the API refuses with a 400. Each rule yields its faults, and the first is answered."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Container, Iterator
from itertools import pairwise
from typing import Any

from .cache import TTL_S, marks_of
from .prefixes import THINKING, Prefix, canonical, digest_of, prefixes_of
from .request import Json, Request, Turn, of_type, turns_of
from .schemas import schema_faults, tool_schema_faults

MAX_OUTPUT_TOKENS = 128_000
MAX_CACHE_MARKS = 4
TOOL_NAME = "^[a-zA-Z0-9_-]{1,64}$"
EFFORTS = ("low", "medium", "high", "xhigh", "max")
BINDING_BETA = "thinking-binding-controls-2026-08-01"
FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "thinking": {"thinking": str, "signature": str},
    "tool_use": {"id": str, "name": str, "input": dict},
    "tool_result": {"tool_use_id": str},
}


def first_fault(request: Request, paused: Container[str], *, counting: bool = False) -> str | None:
    """`paused` holds the `ending` of each reply that stopped with `pause_turn`."""
    try:
        return next(_faults(request, paused, counting), None)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        return f"The request does not have the shape that the API expects: {error!r}"


def ending(content: list[Json]) -> str:
    return digest_of(canonical(content[-1]))


def _faults(request: Request, paused: Container[str], counting: bool) -> Iterator[str]:
    # Only the first fault is taken, so each rule may rely on those before it.
    body = request.body
    yield from _parameter_faults(body)
    if not counting:
        yield from _max_tokens_faults(body.get("max_tokens"))
    yield from _tool_faults(body.get("tools") or [])
    yield from schema_faults(body)
    yield from _content_faults(body.get("system") or [], "system")
    yield from _message_faults(body["messages"])
    turns = turns_of(body["messages"])
    yield from _pairing_faults(turns)
    yield from _prefill_faults(turns, paused)
    chain = prefixes_of(body)
    yield from _cache_faults(body, chain)
    yield from _signature_faults(request, chain)


def _parameter_faults(body: Json) -> Iterator[str]:
    yield from (f"{name}: Field required" for name in ("model", "messages") if name not in body)
    for name in ("temperature", "top_p", "top_k"):
        if name in body:
            yield f"{name}: Extra inputs are not permitted"
    if (choice := (body.get("tool_choice") or {}).get("type", "auto")) not in ("auto", "none"):
        yield f"tool_choice: type {choice!r} is not supported for this model. Use 'auto' or 'none'."
    if (body.get("thinking") or {}).get("type") == "disabled":
        yield "thinking: type 'disabled' is not supported for this model. Omit `thinking`."
    if (body.get("output_config") or {}).get("effort") not in (None, *EFFORTS):
        yield f"output_config.effort: Input should be one of {', '.join(EFFORTS)}"


def _max_tokens_faults(tokens: object) -> Iterator[str]:
    if tokens is None:
        yield "max_tokens: Field required"
    elif type(tokens) is not int or not 0 <= tokens <= MAX_OUTPUT_TOKENS:
        yield f"max_tokens: Input should be an integer from 0 to {MAX_OUTPUT_TOKENS}, not {tokens!r:.80}"


def _tool_faults(tools: list[Json]) -> Iterator[str]:
    for index, tool in enumerate(tools):
        if not re.fullmatch(TOOL_NAME, tool.get("name", "")):
            yield f"tools.{index}.name: String should match pattern '{TOOL_NAME}'"
        is_custom = tool.get("type") in (None, "custom")
        if is_custom and tool.get("input_schema", {}).get("type") != "object":
            yield f"tools.{index}.input_schema.type: Input should be 'object'"
        if is_custom:
            path = f"tools.{index}.custom.input_schema"
            yield from (f"{path}{fault}" for fault in tool_schema_faults(tool["input_schema"]))
    if repeated := _repeated([tool["name"] for tool in tools]):
        yield f"tools: Tool names must be unique: {repeated}"


def _message_faults(messages: list[Json]) -> Iterator[str]:
    if not messages:
        yield "messages: at least one message is required"
    for index, message in enumerate(messages):
        if message.get("role") not in ("user", "assistant", "system"):
            yield f"messages.{index}.role: Input should be 'user', 'assistant' or 'system'"
        if not message.get("content"):
            yield f"messages.{index}: all messages must have non-empty content"
        yield from _content_faults(message["content"], f"messages.{index}.content")


def _content_faults(content: Any, path: str) -> Iterator[str]:
    if not isinstance(content, str | list):
        yield f"{path}: Input should be a string or a list of content blocks"
    blocks = [{"type": "text", "text": content}] if isinstance(content, str) else content
    for index, block in enumerate(blocks):
        if not isinstance(block, dict) or "type" not in block:
            yield f"{path}.{index}: Input should be a content block with a type"
        for name, kind in FIELDS.get(block["type"], {}).items():
            if not isinstance(block.get(name), kind):
                yield f"{path}.{index}.{name}: Field required, of type {kind.__name__}"
        if block["type"] == "text" and not block["text"].strip():
            yield f"{path}.{index}: text content blocks must be non-empty and not only whitespace"
        if block["type"] == "tool_result" and isinstance(block.get("content"), list | dict | int | float):
            yield from _content_faults(block["content"], f"{path}.{index}.content")


def _pairing_faults(turns: list[Turn]) -> Iterator[str]:
    if repeated := _repeated([use["id"] for turn in turns for use in of_type("tool_use", turn.blocks)]):
        yield f"messages: `tool_use` ids must be unique: {repeated}"
    nothing = Turn("user", [], 0)
    for before, turn in pairwise([nothing, *turns, nothing]):
        asked = [block["id"] for block in of_type("tool_use", before.blocks)]
        results = of_type("tool_result", turn.blocks)
        answered = [block["tool_use_id"] for block in results]
        if asked and before.role != "assistant":
            yield f"messages.{before.start}: `tool_use` blocks can only be in `assistant` messages"
        if results and turn.role != "user":
            yield f"messages.{turn.start}: `tool_result` blocks can only be in `user` messages"
        if orphans := [name for name in answered if name not in asked]:
            yield (
                f"messages.{turn.start}: unexpected `tool_use_id` found in `tool_result` blocks: "
                f"{', '.join(orphans)}. Each `tool_result` block must have a corresponding `tool_use` block "
                "in the previous message."
            )
        if missing := [name for name in asked if name not in answered]:
            yield (
                f"messages.{before.start}: `tool_use` ids were found without `tool_result` blocks "
                f"immediately after: {', '.join(missing)}. Each `tool_use` block must have a corresponding "
                "`tool_result` block in the next message."
            )
        if repeated := _repeated(answered):
            yield f"messages.{turn.start}: each `tool_use` must have a single result: {repeated}"
        if turn.blocks[: len(results)] != results:
            yield f"messages.{turn.start}: `tool_result` blocks must come first in their message"


def _prefill_faults(turns: list[Turn], paused: Container[str]) -> Iterator[str]:
    if turns[-1].role == "assistant" and ending(turns[-1].blocks) not in paused:
        yield (
            "This model does not support assistant message prefill. "
            "The conversation must end with a user message."
        )


def _cache_faults(body: Json, chain: list[Prefix]) -> Iterator[str]:
    for prefix in chain:
        if prefix.block.get("type") in THINKING and prefix.block.get("cache_control"):
            yield f"{prefix.path}.cache_control: Extra inputs are not permitted"
    marks = marks_of(body, chain)
    if len(marks) > MAX_CACHE_MARKS:
        yield f"A maximum of {MAX_CACHE_MARKS} blocks with cache_control may be provided. Found {len(marks)}."
    if any(ttl not in TTL_S for _, ttl in marks):
        yield "cache_control.ttl: Input should be '5m' or '1h'"


def _signature_faults(request: Request, chain: list[Prefix]) -> Iterator[str]:
    if binding := (request.body.get("thinking") or {}).get("block_binding"):
        if BINDING_BETA not in request.headers.get("anthropic-beta", ""):
            yield f"thinking.block_binding: Extra inputs are not permitted without the beta {BINDING_BETA}"
        if binding.get("prefix_mismatch_behavior") == "drop_block":
            return
    for before, prefix in pairwise(chain):
        block = prefix.block
        if block.get("type") == "thinking" and block["signature"] != before.sign(block["thinking"]):
            yield (
                f"{prefix.path}: Invalid `signature` in `thinking` block. "
                "The block is bound to a different conversation."
            )


def _repeated(names: list[str]) -> str:
    return ", ".join(name for name, count in Counter(names).items() if count > 1)
