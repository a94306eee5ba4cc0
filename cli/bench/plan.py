"""The scenarios, and the settings of one run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

Operation = Literal["send", "publish", "call", "submit", "spawn", "kill", "handler"]

TOPIC = "load"
ROOT = "bench"
BATCH_SIZES = (1, 10, 100, 1000)
WARM_UP = -1
"""The number of a message that is handled but not counted."""


@dataclass(frozen=True)
class Scenario:
    operation: Operation
    actors: int = 1
    in_flight: int = 1


SCENARIOS = {
    "one-way": Scenario("send"),
    "round-trip": Scenario("call"),
    "pipelined": Scenario("submit", in_flight=1000),
    "pipeline": Scenario("send", actors=3),
    "fan-out": Scenario("publish", actors=4),
    "pool": Scenario("send", actors=4),
    "spawn": Scenario("spawn", actors=0),
    "recovery": Scenario("kill"),
    "batch": Scenario("submit", in_flight=2 * max(BATCH_SIZES)),
    "dead-letters": Scenario("send"),
}


@dataclass(frozen=True)
class Target:
    """A handler of the user's own node."""

    name: str
    kind: str
    payload: Any


@dataclass(frozen=True, kw_only=True)
class BenchPlan:
    """`messages` and `rate` are totals over the senders. `in_flight` is for each."""

    scenario: str
    seconds: float | None = None
    messages: int | None = None
    rate: float | None = None
    payload_bytes: int = 100
    senders: int = 1
    actors: int = 1
    in_flight: int = 1
    durable: bool = True
    batch_size: int | None = None
    timeout_s: float = 60
    target: Target | None = None

    @property
    def operation(self) -> Operation:
        return "handler" if self.target else SCENARIOS[self.scenario].operation

    @property
    def label(self) -> str:
        if self.target:
            return f"{self.target.name} {self.target.kind}"
        return f"batch of {self.batch_size}" if self.batch_size else self.scenario

    @property
    def entrances(self) -> list[str]:
        """The actors that senders take in turn."""
        return [actor_name(n) for n in range(1 if self.scenario in ("pipeline", "pool") else self.actors)]


def actor_name(number: int) -> str:
    return f"actor-{number}"


def is_doomed(seq: int) -> bool:
    """Whether this is the one message in a hundred that the dead-letters scenario rejects."""
    return seq % 100 == 99
