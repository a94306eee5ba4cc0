"""`Budget`: an actor that agents ask before each request. Its state is what lets limits span processes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import psutil
from pydantic import BaseModel, ConfigDict, ValidationError

from bulkheads import Actor, InvalidSpec, handler

from ..text import problems
from .policy import BudgetState, Grant, Holder, Limits, Receipt, ReserveRequest
from .prices import Dollars, Price

_START_DRIFT_S = 2.0
"""A start time is reckoned from the time of the boot, which moves a little with the clock."""


def signal_of(budget: str) -> str:
    """What work that is parked at a cap of this budget waits for."""
    return f"budget:{budget}"


def this_holder() -> Holder | None:
    """None where a sandbox hides it."""
    try:
        process = psutil.Process()
        return process.pid, process.create_time()
    except (psutil.Error, OSError):
        return None


def is_dead(holder: Holder) -> bool:
    try:
        process = psutil.Process(holder[0])
        is_another = abs(process.create_time() - holder[1]) > _START_DRIFT_S
        return is_another or process.status() == psutil.STATUS_ZOMBIE
    except (psutil.Error, OSError) as error:
        return isinstance(error, psutil.NoSuchProcess)


class Extension(BaseModel):
    model_config = ConfigDict(extra="forbid")

    usd: Dollars
    trace_id: str | None = None


class Budget(Actor):
    """List it as `Child("budget", Budget, args=...)`, and every agent of the node is held to it."""

    state: BudgetState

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
    def reserve(self, claim: ReserveRequest) -> Grant:
        state, now = self.state, self.ctx.now()
        grant = state.reserve(self._limits, claim, now)
        if grant.held and state.drop_orphans(self._limits, is_dead, now):
            return state.reserve(self._limits, claim, now)
        return grant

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
        state, cap, now = self.state, self._limits.max_spend_usd, self.ctx.now()
        state.drop_orphans(self._limits, is_dead, now)
        return {
            "spent_usd": round(state.spent_usd, 9),
            "held_usd": round(sum((ticket.held_usd for ticket in state.holds(now)), 0.0), 9),
            "cap_usd": None if cap is None else cap + state.credit_usd,
            "requests": state.requests,
            "unpriced_requests": state.unpriced_requests,
        }
