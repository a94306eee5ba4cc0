"""A rehearsal in the fork server, so that agents share all that the SDK builds on first use.

It opens no socket, starts no thread and reads no key.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import logging
import typing
from typing import Any

import anthropic
import httpx2

from bulkheads import handlers

from ..budget.prices import Tokens, cost_usd
from ..conversation.messages import ModelContext, text_block
from ..output import OutputSchema, output_schema_for
from ..settings import AgentSettings, check_settings
from .anthropic_api import AnthropicProvider
from .failures import ProviderUnavailable
from .provider import tls_context

log = logging.getLogger("bulkheads.agents")

_ROUNDS = 10
"""Python rewrites a function's code once it has run a few times, which in a fork would copy its pages."""
_LATE_IMPORTS = ("encodings.idna", "opentelemetry.propagate")
"""What a real request imports and a rehearsed one does not."""
_BLOCKS: list[tuple[dict[str, Any], dict[str, Any]]] = [
    ({"type": "thinking", "thinking": "", "signature": ""}, {"type": "thinking_delta", "thinking": "t"}),
    ({"type": "thinking", "thinking": "", "signature": ""}, {"type": "signature_delta", "signature": "s"}),
    ({"type": "text", "text": ""}, {"type": "text_delta", "text": "t"}),
    (
        {"type": "tool_use", "id": "t", "name": "t", "input": {}},
        {"type": "input_json_delta", "partial_json": "{}"},
    ),
]


def warm_up(cls: type | None = None) -> None:
    """It only saves memory and time, so whatever goes wrong here, the agents carry on."""
    _try_to_rehearse()
    for method in handlers(cls).values() if cls else ():
        # A handler most often asks for what it returns. If that has no schema, `ask` will say so.
        with contextlib.suppress(Exception):
            _ = output_schema_for(typing.get_type_hints(method)["return"]).format


@functools.cache
def _try_to_rehearse() -> None:
    try:
        for _ in range(_ROUNDS):
            _rehearse()
    except Exception as error:
        log.warning("The warm-up failed (%r), so each agent will use more memory.", error)


def _rehearse() -> None:
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    _rehearse_connection()
    check_settings(AgentSettings())
    cost_usd(None, AgentSettings.model, Tokens(1, 1, 1, 1))
    context = ModelContext("m", "s", [{"name": "t", "input_schema": {"type": "object"}}], None)
    context.add_user([text_block("t")])
    extras = {"max_tokens": 1, "output_config": {"format": OutputSchema(Tokens).format}}
    request = context.request(cache=True) | extras

    context.add_reply(_MockProvider(_reply()).send(request, 1, None))
    # The SDK's model of an error is the largest by far: 9 MB in each agent that has met one.
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "m"}}
    with contextlib.suppress(ProviderUnavailable):
        _MockProvider(httpx2.Response(529, json=error)).send(request, 1, None)


def _rehearse_connection() -> None:
    import httpcore2  # here, since it is the SDK's dependency and not ours

    anthropic.DefaultHttpxClient(verify=tls_context()).close()
    wire = httpcore2.MockBackend([b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n0\r\n\r\n"])
    with httpcore2.ConnectionPool(network_backend=wire) as pool:
        pool.request("POST", "http://127.0.0.1", content=b"{}")


class _MockProvider(AnthropicProvider):
    """It has one response ready, and takes nothing from the environment."""

    def __init__(self, response: httpx2.Response) -> None:
        client = anthropic.Anthropic(
            api_key="none",
            webhook_key="none",
            base_url="http://127.0.0.1",
            http_client=httpx2.Client(transport=httpx2.MockTransport(lambda _: response), trust_env=False),
            open_telemetry=False,
        )
        super().__init__(AgentSettings(), client)


def _reply() -> httpx2.Response:
    usage = {
        "input_tokens": 1,
        "output_tokens": 1,
        "cache_creation": {"ephemeral_5m_input_tokens": 1, "ephemeral_1h_input_tokens": 1},
        "output_tokens_details": {"thinking_tokens": 1},
    }
    message = {"id": "m", "type": "message", "role": "assistant", "model": "m", "content": [], "usage": usage}
    events: list[dict[str, Any]] = [{"type": "message_start", "message": message}]
    for index, (block, delta) in enumerate(_BLOCKS):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events.append({"type": "content_block_delta", "index": index, "delta": delta})
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": usage})
    events.append({"type": "message_stop"})
    body = "".join(f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events)
    return httpx2.Response(200, content=body)
