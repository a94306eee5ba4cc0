"""How long a message may run, how often it is tried, and how long it waits between attempts."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any

from msgspec import Meta, Struct

from .envelope import Seconds, derived_id
from .specs import Child

ANY_KIND = "*"
FIRST_BACKOFF_S = 0.1
MIN_WAIT_BEFORE_LAST_ATTEMPT_S = 4.0
"""By default the last attempt waits this long at least, and so outlasts a short outage of a dependency."""


class Policy(Struct, frozen=True, array_like=True, gc=False):
    """A child's settings, with what one handler has put in their place."""

    max_attempts: Annotated[int, Meta(ge=1)]
    retry_backoff_s: Seconds | None
    max_retry_backoff_s: Seconds
    retry_jitter: Annotated[float, Meta(ge=0, le=1)]
    handler_timeout_s: Seconds | None

    def wait_s(self, message_id: str, attempt: int, *, is_charged: bool) -> float:
        """After this attempt has failed. Jitter comes from the id, so a simulation can be run again."""
        first_s, most_s = self.retry_backoff_s, self.max_retry_backoff_s
        wait_s = doubled(FIRST_BACKOFF_S if first_s is None else first_s, attempt, most_s)
        if first_s is None and is_charged and attempt + 1 >= self.max_attempts:
            wait_s = max(wait_s, min(MIN_WAIT_BEFORE_LAST_ATTEMPT_S, most_s))
        chance = int(derived_id(message_id, str(attempt))[:8], 16) / 2**32
        return wait_s * (1 - self.retry_jitter * chance)


def doubled(first_s: float, attempt: int, most_s: float) -> float:
    return float(min(first_s * 2 ** min(attempt - 1, 40), max(first_s, most_s)))


def policy_of(spec: Child, own: Mapping[str, Any] = {}) -> Policy:
    return Policy(*(own.get(name, getattr(spec, name)) for name in Policy.__struct_fields__))


def policy_for(policies: Mapping[str, Policy], kind: str, default: Policy) -> Policy:
    return (policies.get(kind) or policies.get(ANY_KIND, default)) if policies else default


def outlasts(policy: Policy, spec: Child) -> bool:
    return (policy.handler_timeout_s or math.inf) > (spec.handler_timeout_s or math.inf)
