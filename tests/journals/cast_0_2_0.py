"""What release-0.2.0.tar.xz has beside the cast of 0.1.0. It names these classes, so they stay here."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple
from zoneinfo import ZoneInfo

from pydantic import BaseModel

from bulkheads import Actor, Child, Supervisor, handler

from . import cast_0_1_0
from .cast_0_1_0 import CENTURIES_S, Diary

BURST = list(range(600))
PAGES = [f"page {number:04}" * 10 for number in range(500)]


class Colour(enum.Enum):
    RED = "red"


class Point(NamedTuple):
    x: int
    y: int


@dataclass
class Label:
    text: str


class Crate(BaseModel):
    things: list[Any]
    note: str = "unset"


CRATE = Crate(
    things=[
        *(Colour.RED, Point(1, 2), Label("fragile"), Counter("aab"), defaultdict(list, a=[1])),
        datetime(2024, 1, 2, tzinfo=ZoneInfo("Europe/Paris")),
    ]
)


class Store(Actor):
    state: list[Any]

    @handler
    def put(self, things: list[Any]) -> None:
        self.state += things

    @handler
    def unpack(self, crate: Crate) -> None:
        self.state.append(crate)

    @handler
    def count(self, number: int) -> int:
        self.state.append(number)
        return -number

    @handler
    def sum_up(self, numbers: list[int]) -> int:
        return sum(result.value for result in self.ctx.ref("counter").map("count", numbers))

    @handler
    def show(self) -> list[str]:
        return list(map(repr, self.state))


def tree(era):
    children = [
        Child("store", Store),
        Child("counter", Store),
        Child("limited", Diary, rate_limit=1, rate_period_s=CENTURIES_S),
    ]
    return Supervisor("shop", [*cast_0_1_0.tree(era).children, *children])
