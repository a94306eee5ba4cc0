"""The messages in another framework's request, put in the format of the Messages API. No I/O."""

import json
from typing import Any

from ..conversation.messages import Block, Message, text_block
from ..providers.openai_shapes import call_block

_TEXTS = ("text", "input_text", "output_text")
_SYSTEM = ("system", "developer")


def read(body: dict[str, Any]) -> tuple[str, list[Message]]:
    """Its system prompt and its other messages, in any of the three APIs."""
    given = body.get("messages") or body.get("input") or []
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages = [
        _message(item) for item in items if isinstance(item, dict) and item.get("type") != "reasoning"
    ]
    prompts = _blocks(body.get("system") or body.get("instructions"))
    prompts += [block for message in messages if message["role"] in _SYSTEM for block in message["content"]]
    system = "\n\n".join(str(block.get("text", "")) for block in prompts)
    return system, [message for message in messages if message["role"] not in _SYSTEM]


def _message(item: dict[str, Any]) -> Message:
    match item:
        case {"type": "function_call"}:
            role, blocks = (
                "assistant",
                [call_block(item.get("call_id"), item.get("name", ""), item.get("arguments"))],
            )
        case {"type": "function_call_output"}:
            role, blocks = "user", [_result(item.get("call_id"), item.get("output"))]
        case {"role": "tool"}:
            role, blocks = "user", [_result(item.get("tool_call_id"), item.get("content"))]
        case {"role": role}:
            calls = ((call.get("id"), call.get("function") or {}) for call in item.get("tool_calls") or ())
            blocks = _blocks(item.get("content"))
            blocks += [
                call_block(id, function.get("name", ""), function.get("arguments")) for id, function in calls
            ]
        case _:
            role, blocks = "user", [item]
    return {"role": role, "content": blocks}


def _result(call_id: Any, content: Any) -> Block:
    return {"type": "tool_result", "tool_use_id": call_id, "content": _blocks(content)}


def _blocks(content: Any) -> list[Block]:
    return [] if content is None else list(map(_block, content if isinstance(content, list) else [content]))


def _block(part: Any) -> Block:
    match part:
        case str():
            return text_block(part)
        case {"type": kind, "text": str(text)} if kind in _TEXTS:
            return text_block(text)
        case {"type": "tool_result"}:
            return part | {"content": _blocks(part.get("content"))}  # type: ignore[no-any-return]
        case (
            {"image_url": {"url": str(url)}}
            | {"image_url": str(url)}
            | {"file": {"file_data": str(url)}}
            | {"file_data": str(url)}
        ) if url.startswith("data:"):
            head, _, data = url.removeprefix("data:").partition(",")
            return {
                "type": "file",
                "source": {"type": "base64", "media_type": head.partition(";")[0], "data": data},
            }
    return part if isinstance(part, dict) else text_block(json.dumps(part))
