"""A prompt as a chain of prefixes: tools, then system, then messages, a block at a time.

Signatures, the prompt cache and token counts all rest on this chain. It is a pure function of the request,
so any server accepts the signatures of any other.
"""

from __future__ import annotations

import json
from dataclasses import dataclass
from hashlib import sha256

from .replies import to_json
from .request import Json, blocks_of

CHARS_PER_TOKEN = 4
_TOKENS_PER_FILE = 1_000
THINKING = ("thinking", "redacted_thinking")


@dataclass(frozen=True)
class Prefix:
    """Everything up to and including `block`. `path` is where errors say that the block is."""

    digest: str
    tokens: int
    block: Json
    path: str

    def then(self, role: str, block: Json, path: str = "") -> Prefix:
        plain = canonical(block)
        digest = digest_of(self.digest, role, plain)
        return Prefix(digest, self.tokens + count_tokens(_counted_text(plain)), block, path)

    def sign(self, thinking: str) -> str:
        """The signature of a thinking block that comes straight after this prefix."""
        return digest_of(self.digest, "signature", thinking)


def prefixes_of(body: Json) -> list[Prefix]:
    """Every prefix of the prompt, from the empty one to the whole."""
    chain = [Prefix("", 0, {}, "")]
    sections = [("tools", "tools", body.get("tools")), ("instructions", "system", body.get("system"))]
    sections += [(m["role"], f"messages.{i}.content", m["content"]) for i, m in enumerate(body["messages"])]
    for role, path, content in sections:
        for index, block in enumerate(blocks_of(content)):
            chain.append(chain[-1].then(role, block, f"{path}.{index}"))
    return chain


def canonical(block: Json) -> Json:
    """The block without what makes no difference to the model: cache marks, nulls and shorthand."""
    plain = {key: value for key, value in block.items() if value is not None and key != "cache_control"}
    if plain.get("type") == "tool_result":
        plain["content"] = [canonical(inner) for inner in blocks_of(plain.get("content"))]
        plain["is_error"] = bool(plain.get("is_error"))
    return plain


def digest_of(*values: object) -> str:
    return sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()


def count_tokens(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)


def _counted_text(block: Json) -> str:
    match block.get("type"):
        case "text" | "thinking" as kind:
            return str(block[kind])
        case "image" | "document":
            return " " * (_TOKENS_PER_FILE * CHARS_PER_TOKEN)
        case "tool_use":
            return to_json(block["input"])
        case "tool_result":
            return "".join(map(_counted_text, block["content"]))
        case _:
            return to_json(block)
