"""`Budget`: an actor that agents ask before each request. Its state is what lets limits span processes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from bulkheads import Actor, InvalidSpec, handler

from .accounts import Accounts, Claim, Grant, Limits, Receipt
from .prices import Dollars, Price
from .text import problems


def signal_of(budget: str) -> str:
    """What work that is parked at a cap of this budget waits for."""
    return f"budget:{budget}"


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid")

    usd: Dollars
    trace_id: str | None = None


class Budget(Actor):
    """List it as `Child("budget", Budget, args=...)`, and every agent of the node is held to it."""

    state: Accounts

    def __init__(
        self,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
        max_spend_usd: float | None = None,
        max_trace_spend_usd: float | None = None,
        prices: Mapping[str, Price | Mapping[str, float]] | None = None,
    ) -> None:
        try:
            self._limits = Limits.model_validate(
                {
                    "requests_per_minute": requests_per_minute,
                    "tokens_per_minute": tokens_per_minute,
                    "max_spend_usd": max_spend_usd,
                    "max_trace_spend_usd": max_trace_spend_usd,
                    "prices": prices or {},
                }
            )
        except ValidationError as error:
            raise InvalidSpec(f"its args are not valid: {problems(error)}.") from None
        self.ctx.wake(signal_of(self.ctx.name))  # a cap may have been raised

    @handler
    def reserve(self, claim: Claim) -> Grant:
        return self.state.reserve(self._limits, claim, self.ctx.now())

    @handler
    def settle(self, receipt: Receipt) -> None:
        self.state.settle(self._limits, receipt, self.ctx.now())

    @handler
    def extend(self, extension: Extension) -> None:
        """Allow this much more, for the node or for one trace, and resume the work that waits."""
        self.state.extend(self._limits, extension.usd, extension.trace_id)
        self.ctx.wake(signal_of(self.ctx.name))

    @handler
    def report(self) -> dict[str, Any]:
        """What has been spent since this budget's state began. Requests without a price are not in it."""
        state, cap = self.state, self._limits.max_spend_usd
        return {
            "spent_usd": round(state.spent_usd, 9),
            "cap_usd": None if cap is None else cap + state.credit_usd,
            "requests": state.requests,
            "unpriced_requests": state.unpriced_requests,
        }
