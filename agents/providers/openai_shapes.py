"""What OpenAI's two formats have in common. No I/O."""

from __future__ import annotations

import json
from typing import Any

from ..budget.prices import Tokens
from ..conversation.messages import INVALID_JSON, Block, blocks_of
from ..output import is_all_required

Json = dict[str, Any]


def tokens_of(usage: Json, prompt: str, output: str) -> Tokens:
    """Its count of the prompt includes what the cache gave."""
    total = int(usage.get(f"{prompt}_tokens") or 0)
    cached = min(int((usage.get(f"{prompt}_tokens_details") or {}).get("cached_tokens") or 0), total)
    return Tokens(total - cached, int(usage.get(f"{output}_tokens") or 0), cached)


def call_block(call_id: str | None, name: str, arguments: str | Json | None) -> Block:
    try:
        given = arguments if isinstance(arguments, dict) else json.loads(arguments or "{}")
    except ValueError:
        given = None
    given = given if isinstance(given, dict) else {INVALID_JSON: arguments}
    return {"type": "tool_use", "id": call_id or "", "name": name, "input": given}


def arguments_of(call: Block) -> str:
    return json.dumps(call["input"], ensure_ascii=False)


def system_of(request: Json) -> str:
    return "\n\n".join(block["text"] for block in request.get("system", ()))


def function_of(tool: Json) -> Json:
    return {"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]}


def schema_of(request: Json) -> Json | None:
    """The API can hold a model to a schema only if every field is required."""
    if not (wanted := request.get("output_config", {}).get("format")):
        return None
    return {"name": "output", "schema": wanted["schema"], "strict": is_all_required(wanted["schema"])}


def result_blocks(result: Block) -> list[Block]:
    """There is no flag for a call that failed, so its text says so."""
    first, *rest = blocks_of(result)
    return [first | {"text": f"Error: {first['text']}"} if result.get("is_error") else first, *rest]


def text_of(blocks: list[Block]) -> str:
    return "\n\n".join(block["text"] for block in blocks if block["type"] == "text")


def data_url(block: Block) -> str:
    return f"data:{block['source']['media_type']};base64,{block['source']['data']}"
