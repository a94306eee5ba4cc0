"""The provider that an agent's settings name."""

from __future__ import annotations

import inspect
import os
import pkgutil
import socket

from bulkheads import InvalidSpec, StartFailed

from ...runtime.system.extras import install_command
from ..settings import AgentSettings
from .provider import Provider


def provider_class(name: str, url: str = "") -> type[Provider]:
    if name == "anthropic":
        from .anthropic_api import AnthropicProvider

        return AnthropicProvider
    try:
        from .openai_api import ChatProvider, ResponsesProvider
    except ImportError as error:
        raise StartFailed(f"it needs OpenAI's SDK ({error}). Run: {install_command('openai')}") from None
    # OpenAI's newest models use tools while they reason only through Responses, which few others speak.
    is_hosted = url.rstrip("/") in ("", ChatProvider.hosted_url)
    return (
        ResponsesProvider if name == "openai-responses" or (name == "openai" and is_hosted) else ChatProvider
    )


def provider_for(agent: AgentSettings) -> Provider:
    provider = _make(agent)
    _check_network()
    return provider


def _make(agent: AgentSettings) -> Provider:
    if (client := agent.sdk_client) is None:
        url = agent.base_url or os.environ.get("OPENAI_BASE_URL", "").strip()
        return provider_class(agent.provider, url)(agent)
    if agent.base_url or agent.api_key_env:
        raise InvalidSpec("sdk_client has its own address and key. Leave out base_url and api_key_env.")
    client = pkgutil.resolve_name(client)() if isinstance(client, str) else client
    cls = provider_class(agent.provider, str(getattr(client, "base_url", "")))
    if not any(base.__module__.partition(".")[0] == cls.vendor for base in type(client).__mro__):
        raise InvalidSpec(
            f"sdk_client is a {type(client).__name__}, and provider = {agent.provider!r} needs a client of "
            f"the package {cls.vendor}."
        )
    if inspect.iscoroutinefunction(client.close):
        raise InvalidSpec(f"sdk_client is async. Give {type(client).__name__.removeprefix('Async')} instead.")
    return cls(agent, client)


def _check_network() -> None:
    try:
        socket.socket().close()
    except PermissionError:
        raise StartFailed("it cannot reach its model. Set network = true in its sandbox.") from None
