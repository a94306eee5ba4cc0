"""What makes the agents of other frameworks durable: their model requests and their tools, as steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal

from ..budget.prices import Price
from ..settings import DEFAULT_BUDGET, AgentSettings

if TYPE_CHECKING:
    import httpx2


def http_client(
    *,
    budget: str | Literal[False] = DEFAULT_BUDGET,
    price: Price | None = None,
    label: str | None = None,
    max_outage_s: float = AgentSettings.max_outage_s,
    **options: Any,
) -> httpx2.Client:
    """For the `anthropic` and `openai` SDKs. Inside a handler, each model request is a step.

    The named arguments are an `Agent`'s settings, and the others go to `httpx2.Client`.
    """
    from .http import DurableClient

    return DurableClient(
        {"budget": budget, "price": price, "label": label, "max_outage_s": max_outage_s}, options
    )


def async_http_client(
    *,
    budget: str | Literal[False] = DEFAULT_BUDGET,
    price: Price | None = None,
    label: str | None = None,
    max_outage_s: float = AgentSettings.max_outage_s,
    **options: Any,
) -> httpx2.AsyncClient:
    """`http_client`, for the SDKs' async clients."""
    from .http import AsyncDurableClient

    settings = {"budget": budget, "price": price, "label": label, "max_outage_s": max_outage_s}
    return AsyncDurableClient(settings, options)
