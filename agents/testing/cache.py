"""The prompt cache: which part of a prompt is billed as read, as written and as plain input."""

from __future__ import annotations

from collections import OrderedDict

from .prefixes import THINKING, Prefix
from .request import Json, blocks_of

MIN_TOKENS = 512
MAX_ENTRIES = 10_000
TTL_S = {"5m": 300.0, "1h": 3600.0}

Marks = list[tuple[int, str]]


def marks_of(body: Json, chain: list[Prefix]) -> Marks:
    """The place in the chain and the `ttl` of each cache mark, in order."""
    marks = []
    for index, prefix in enumerate(chain):
        is_result = prefix.block.get("type") == "tool_result"
        inner = blocks_of(prefix.block.get("content")) if is_result else []
        controls = [block.get("cache_control") for block in (*inner, prefix.block)]
        marks += [(index, control.get("ttl", "5m")) for control in controls if control]
    if control := body.get("cache_control"):
        last = max(index for index, prefix in enumerate(chain) if prefix.block.get("type") not in THINKING)
        if not marks or marks[-1][0] < last:
            marks.append((last, control.get("ttl", "5m")))
    return marks


class PromptCache:
    """Each model has entries of its own. The least recently used goes when the cache is full."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[str, str], tuple[float, str]] = OrderedDict()

    def read(self, model: str, chain: list[Prefix], marks: Marks, now_s: float) -> Json:
        """The input side of a request's usage. A hit starts the entry's lifetime again."""
        read = 0
        for prefix in reversed(chain[: marks[-1][0] + 1] if marks else []):
            used_s, ttl = self._entries.get((model, prefix.digest), (0.0, ""))
            if ttl and now_s < used_s + TTL_S[ttl]:
                self._keep(model, prefix, ttl, now_s)
                read = prefix.tokens
                break
        cached, written = read, dict.fromkeys(TTL_S, 0)
        for index, ttl in marks:
            if (tokens := chain[index].tokens) >= max(cached, MIN_TOKENS):
                written[ttl] += tokens - cached
                cached = tokens
        return {
            "input_tokens": chain[-1].tokens - cached,
            "cache_creation_input_tokens": cached - read,
            "cache_read_input_tokens": read,
            "cache_creation": {f"ephemeral_{ttl}_input_tokens": tokens for ttl, tokens in written.items()},
        }

    def write(self, model: str, chain: list[Prefix], marks: Marks, now_s: float) -> None:
        """Called when the reply starts and not before, so simultaneous requests all miss."""
        for index, ttl in marks:
            if chain[index].tokens >= MIN_TOKENS:
                self._keep(model, chain[index], ttl, now_s)

    def _keep(self, model: str, prefix: Prefix, ttl: str, now_s: float) -> None:
        self._entries[model, prefix.digest] = now_s, ttl
        self._entries.move_to_end((model, prefix.digest))
        if len(self._entries) > MAX_ENTRIES:
            self._entries.popitem(last=False)
