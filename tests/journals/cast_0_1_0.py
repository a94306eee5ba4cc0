"""The actors that wrote release-0.1.0.tar.xz. It names this module and these classes, so they stay here.

The era is "old" when the journal is written and "new" when it is tested, so a result tells when it was made.
"""

from collections import deque
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath
from typing import Any
from uuid import UUID

from pydantic import BaseModel

from bulkheads import Actor, Child, Down, Reject, Result, Retry, Supervisor, handler
from bulkheads.agents import Agent, Budget, Conversation, Observer, Workflow, tool
from bulkheads.agents.mcp.messages import Resource, ToolAnswer, ToolListing, Updates

CENTURIES_S = 9e9
PRICES = {"scripted": {"input": 0, "output": 1e6}}  # a dollar for each token of output
LARGE = "all work and no play " * 13_000
VALUES = {
    "plain": [None, True, -1, 0.5, "Grüße, 世界", b"\x00\xff", {1: "one"}],
    "collections": [(1, 2), {3, 4}, frozenset({5}), deque([6], 7)],
    "times": [datetime(2024, 1, 2, 3, 4, 5, 6, UTC), date(2024, 1, 2), time(3, 4), timedelta(1, 2, 3)],
    "numbers": [-(2**70), Decimal("1.10"), Fraction(1, 3), 1 + 2j],
    "names": [UUID(int=1), Path("a/b"), PurePosixPath("c/d")],
}
FROM_MCP = [
    Updates("1", [ToolListing("add", "Adds.", {"type": "object"})], [Resource("a:b", "2", "c")]),
    ToolAnswer("3"),
]


class Pages(BaseModel):
    lines: list[Any] = []


class Diary(Actor):
    state: Pages

    def __init__(self, title: str = "diary"):
        self.title = title

    @handler
    def write(self, line: Any) -> int:
        self.state.lines.append(line)
        return len(self.state.lines)

    @handler
    def describe(self, value: Any) -> None:
        self.state.lines.append(repr(value))

    @handler
    def read(self) -> tuple[str, list[Any]]:
        return self.title, self.state.lines

    @handler
    def result(self, result: Result) -> None:
        self.state.lines.append(result.value)

    @handler
    def watch(self, name: str) -> None:
        self.ctx.watch(name)

    @handler
    def down(self, down: Down) -> None:
        self.state.lines.append(f"{down.name} {down.reason}")


class Parcel(BaseModel):
    packed_in: str


class Courier(Actor):
    state: Pages

    def __init__(self, era: str):
        self.era = era

    @handler
    def deliver(self) -> tuple[str, int, list[Any]]:
        parcel = self.ctx.step("pack", self._pack)
        from_mcp = self.ctx.step("mcp", lambda: FROM_MCP if self.era == "old" else None)
        if self.era == "old":
            raise Retry("nobody is in", after_s=3600)
        assert from_mcp == FROM_MCP
        return parcel.packed_in, self.ctx.message.attempt, self.state.lines

    def _pack(self) -> Parcel:
        self.state.lines.append(f"packed in the {self.era} era")
        self.ctx.ref("chat", "receipts").send("write", self.era)
        return Parcel(packed_in=self.era)

    @handler
    def drop(self, what: Any) -> tuple[str, Any]:
        lifted_in = self.ctx.step("lift", lambda: self.era)
        if self.era == "old":
            raise ValueError("it slipped")
        return lifted_in, what

    @handler
    def refund(self, cents: int) -> tuple[str, bool, str]:
        counted_in = self.ctx.step("count", lambda: self.era)
        decision = self.ctx.approval("Refund this?", {"cents": cents}, timeout_s=CENTURIES_S)
        return counted_in, decision.approved, decision.by

    @handler
    def refuse(self) -> None:
        raise Reject("not today")

    @handler
    def announce(self, text: str) -> None:
        print(text, flush=True)
        self.ctx.record("door", "opened", floor=3)
        self.ctx.forward("chat/ann", "write", text)


class Analyst(Agent):
    state: Conversation
    model = "scripted"

    def __init__(self, era: str):
        self.era = era

    @tool
    def read_era(self) -> str:
        """The present era."""
        return self.era

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


class Writer(Actor):
    def __init__(self, era: str):
        self.era = era

    @handler
    def write(self, title: str) -> str:
        return f"{title}, written in the {self.era} era"


def tree(era):
    stages = [
        {"name": "write", "actor": f"{__name__}:Writer", "args": {"era": era}},
        {"name": "ship", "type": "sign_off", "question": "Publish it?", "timeout_s": 3600},
    ]
    children = [
        Child("diary", Diary, subscribe=["news.*"]),
        Child("chat", Diary, keyed=True),
        Child("courier", Courier, args={"era": era}, max_attempts=2, retry_backoff_s=0.001),
        Child("budget", Budget, args={"prices": PRICES}),
        Child("analyst", Analyst, args={"era": era}, retry_backoff_s=0.001, shutdown_s=0),
        Child("observer", Observer),
        Child("desk", Workflow, args={"stages": stages, "observer": "observer"}),
    ]
    return Supervisor("shop", children)
