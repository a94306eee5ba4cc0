"""Where the tokens went, added up from the model calls in a journal."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from bulkheads import Activity, History

from .prices import Tokens


@dataclass
class Usage(Tokens):
    """`cost_usd` is None if any request had no price. `known_cost_usd` is that of the others."""

    requests: int = 0
    failed_requests: int = 0
    cost_usd: float | None = 0.0
    known_cost_usd: float = 0.0
    peak_context_tokens: int = 0
    shares: dict[str, int] = field(default_factory=dict)
    """Prompt tokens by part: "system", "tools", "messages", and "tool:NAME" for each tool's results."""

    @property
    def cache_hit_rate(self) -> float:
        return self.cache_read_tokens / self.prompt_tokens if self.prompt_tokens else 0.0

    def add(self, call: Activity) -> None:
        details = call.details
        tokens = Tokens(**{name: details[name] for name in Tokens.__dataclass_fields__})
        for name, count in vars(tokens).items():
            setattr(self, name, getattr(self, name) + count)
        self.requests += 1
        self.failed_requests += "error" in details
        self.known_cost_usd += details["cost_usd"] or 0.0
        self.cost_usd = None if self.cost_usd is None or details["cost_usd"] is None else self.known_cost_usd
        self.peak_context_tokens = max(self.peak_context_tokens, tokens.prompt_tokens)
        for part, count in details["shares"].items():
            self.shares[part] = self.shares.get(part, 0) + count


def is_model_call(activity: Activity) -> bool:
    """Users' own records may have this kind too."""
    return activity.kind == "model" and activity.details.keys() >= _FIELDS


_FIELDS = {"agent", "cost_usd", "shares", *Tokens.__dataclass_fields__}


def usage(
    history: History, *, by: Literal["agent", "trace", "model"] = "agent", trace_id: str | None = None
) -> dict[str, Usage]:
    """Add up the model calls that the journal still holds: `usage(node.history)`."""
    if by not in ("agent", "trace", "model"):
        raise ValueError(f"by={by!r} must be 'agent', 'trace' or 'model'.")
    totals: dict[str, Usage] = {}
    for call in filter(is_model_call, history.activities(kind="model", trace_id=trace_id)):
        key = call.details["agent"] if by == "agent" else call.trace_id if by == "trace" else call.name
        totals.setdefault(key, Usage()).add(call)
    return totals
