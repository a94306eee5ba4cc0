"""What an HTTP request asks of a model, and what stands for it in a replay. No I/O."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import httpx2
import msgspec

from ..providers.chat_format import ChatReader
from ..providers.messages_format import MessagesReader
from ..providers.responses_format import ResponsesReader
from ..text import BYTES_PER_TOKEN, TOKENS_PER_FILE

Reader = MessagesReader | ChatReader | ResponsesReader

_APIS: dict[str, tuple[str, type[Reader]]] = {
    "/messages": ("anthropic", MessagesReader),
    "/chat/completions": ("openai", ChatReader),
    "/responses": ("openai-responses", ResponsesReader),
}
_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_INVENTED_ID = re.compile(rb"pyd_ai_[0-9a-f]{32}")
_FILE = re.compile(rb"[A-Za-z0-9+/]{4000,}")
_BYTES_PER_FILE = TOKENS_PER_FILE * BYTES_PER_TOKEN
_ANSWERED_CALL = ("tool_use_id", "tool_call_id", "call_id")


@dataclass
class ModelRequest:
    http: httpx2.Request
    body: dict[str, Any]
    provider: str
    reader: type[Reader]

    @classmethod
    def of(cls, http: httpx2.Request) -> ModelRequest | None:
        api = next((api for end, api in _APIS.items() if http.url.path.endswith(end)), None)
        if api is None or http.method != "POST" or "json" not in http.headers.get("content-type", ""):
            return None
        body = msgspec.json.decode(http.content)
        return cls(http, body, *api) if isinstance(body, dict) and "model" in body else None

    @property
    def key(self) -> str:
        headers = self.http.headers
        bearer = headers.get("authorization", "").partition(" ")[2]
        return str(headers.get("x-api-key") or headers.get("api-key") or bearer)

    @property
    def max_tokens(self) -> int | None:
        return next((limit for name in _LIMITS if isinstance(limit := self.body.get(name), int)), None)

    def prompt_tokens(self) -> int:
        size, files = len(self.http.content), list(map(len, _FILE.findall(self.http.content)))
        return (size - sum(files) + _BYTES_PER_FILE * len(files)) // BYTES_PER_TOKEN

    def digest(self) -> str:
        """Without what frameworks make anew in each run: a cache key, and ids for calls that came with none.

        Identical calls that run side by side may swap their results, so those count in any order.
        """
        body = {name: part for name, part in self.body.items() if name != "prompt_cache_key"}
        results: list[bytes] = []
        for name in {"messages", "input"} & body.keys():
            body[name] = _without_results(body[name], results)
        data = msgspec.json.encode([self.http.url.path, body], order="sorted") + b"".join(sorted(results))
        return hashlib.blake2b(_INVENTED_ID.sub(b"", data), digest_size=12).hexdigest()

    def with_usage(self) -> httpx2.Request | None:
        """A copy that asks for its usage, if it is a stream that would not report any."""
        options = self.body.get("stream_options") or {}
        if self.reader is not ChatReader or not self.body.get("stream") or options.get("include_usage"):
            return None
        http, body = self.http, self.body | {"stream_options": options | {"include_usage": True}}
        headers = [pair for pair in http.headers.multi_items() if pair[0] != "content-length"]
        content = msgspec.json.encode(body)
        return httpx2.Request("POST", http.url, headers=headers, content=content, extensions=http.extensions)


def _without_results(items: Any, results: list[bytes]) -> Any:
    if not isinstance(items, list):
        return items
    kept = []
    for item in items:
        if not isinstance(item, dict):
            kept.append(item)
        elif "arguments" not in item and not item.keys().isdisjoint(_ANSWERED_CALL):
            result = {name: part for name, part in item.items() if name not in _ANSWERED_CALL}
            results.append(msgspec.json.encode(result, order="sorted"))
        else:
            kept.append(item | {"content": _without_results(item.get("content"), results)})
    return kept
