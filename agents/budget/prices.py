"""What a request used, and what that costs."""

from __future__ import annotations

import contextlib
from dataclasses import asdict, dataclass
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

Dollars = Annotated[float, Field(ge=0, allow_inf_nan=False)]

_OUTPUT_TOKENS_PER_S = 80
_BATCH_SHARE = 0.5


def likely_output(duration_s: float, max_tokens: int) -> int:
    """Of a reply that was cut off. The provider counts output only at the end, and thinking is hidden."""
    return min(max(int(duration_s * _OUTPUT_TOKENS_PER_S), 0), max_tokens)


@dataclass
class Tokens:
    input_tokens: int = 0
    """Those of the prompt that the cache neither gave nor took."""
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0

    @property
    def prompt_tokens(self) -> int:
        return self.input_tokens + self.cache_read_tokens + self.cache_write_tokens


def overwrite(tokens: Tokens, newer: Tokens) -> None:
    vars(tokens).update(vars(newer))


class Price(BaseModel):
    """Dollars for a million tokens. By default a cache read costs 0.1 of `input`, and a write 1.25."""

    model_config = ConfigDict(extra="forbid")

    input: Dollars
    output: Dollars
    cache_read: Dollars | None = None
    cache_write: Dollars | None = None

    def cost_usd(self, tokens: Tokens) -> float:
        read = self.input * 0.1 if self.cache_read is None else self.cache_read
        write = self.input * 1.25 if self.cache_write is None else self.cache_write
        return (
            tokens.input_tokens * self.input
            + tokens.output_tokens * self.output
            + tokens.cache_read_tokens * read
            + tokens.cache_write_tokens * write
        ) / 1e6


def cost_usd(price: Price | None, model: str, tokens: Tokens, is_batched: bool = False) -> float | None:
    """At the user's own price, or else at the model's maker's listed one. None if there is neither."""
    share = _BATCH_SHARE if is_batched else 1
    if price:
        return price.cost_usd(tokens) * share
    import genai_prices  # here, since callers import this module too

    usage = genai_prices.Usage(**asdict(tokens) | {"input_tokens": tokens.prompt_tokens})
    for maker in ("anthropic", "openai"):
        with contextlib.suppress(LookupError):
            return float(genai_prices.calc_price(usage, model, provider_id=maker).total_price) * share
    return None
