"""A crash at the end of a handler changes nothing of what its steps and tools come to."""

import asyncio
import functools
import itertools
import threading
from collections import defaultdict, deque
from uuid import UUID

import pytest
from pydantic import BaseModel, Field

from bulkheads import Actor, Child, handler
from bulkheads.agents import Agent, AgentFailed, tool
from bulkheads.agents.testing import ModelServer, refuse, say, use


class Shelf(BaseModel):
    items: list[str] = []


class Store(BaseModel):
    n: int = 0
    done: int = 0
    shelves: dict[str, list[Shelf]] = {"a": [Shelf()]}
    tags: set[str] = set()


class Keeper(Actor):
    state: Store

    def count(self):
        self.state.n += 1

    @handler
    def aliases(self):
        items, tags = self.state.shelves["a"][0].items, self.state.tags
        self.ctx.step("fill", lambda: (items.append("step"), tags.add("step")))
        items.append("after")
        tags.add("after")

    @handler
    def replaced(self):
        def replace():
            self.state.shelves = {"b": self.state.shelves["a"], "a": []}

        old, moved = self.state.shelves, self.state.shelves["a"][0]
        self.ctx.step("replace", replace)
        assert list(old) == ["a"]
        old.clear()
        moved.items.append("after")

    @handler
    def kept_inside_unkept(self):
        def inner():
            for name in "ab":
                self.ctx.step(name, self.count, keep_state=True)

        self.ctx.step("outer", inner, keep_state=False)

    @handler
    async def in_a_thread(self):
        await asyncio.to_thread(self.ctx.step, "count", self.count)


class Plain(Actor):
    state: dict[str, list[str]]

    @handler
    def aliases(self):
        log = self.state.setdefault("log", [])
        self.ctx.step("other", lambda: self.state.update(other=["x"]))
        log.append("after")


class Odd(BaseModel):
    n: int = 0
    by_id: dict[UUID, Shelf] = {}
    queue: deque[Shelf] = deque()
    lists: dict[str, list[int]] = Field(default_factory=lambda: defaultdict(list))
    pair: tuple[list[int]] = ([],)


class Looper(Actor):
    state: Odd

    @handler
    def loops(self):
        state, held = self.state, self.state.pair[0]
        state.by_id |= {UUID(int=n): Shelf() for n in range(4)}
        del state.by_id[UUID(int=0)]
        state.queue += [Shelf(), Shelf()]
        for number, shelf in enumerate(itertools.chain(state.by_id.values(), state.queue)):
            self.ctx.step(f"fill {number}", functools.partial(shelf.items.append, "step"))
            shelf.items.append("after")
        self.ctx.step("list", lambda: state.lists["a"].append(1))
        state.lists["b"].append(2)
        held.append(3)


class Booker(Agent):
    state: Store

    def __init__(self):
        self.began, self.may_end = threading.Event(), threading.Event()

    @tool
    def book(self) -> str:
        """Book one."""
        self.state.n += 1
        self.ctx.ref("sink").send("booked")
        return "booked"

    @tool
    def wait(self) -> bool:
        """Change nothing."""
        self.began.set()
        return self.may_end.wait(30)

    @handler
    async def beside(self):
        async def meanwhile():
            if not self.ctx.has_step("met"):
                await asyncio.to_thread(self.began.wait, 30)
            self.state.done += 1
            self.may_end.set()

        await asyncio.gather(self.aask("wait"), meanwhile())
        self.ctx.step("met", lambda: True)

    @handler
    async def awaited(self):
        await self.aask("book")

    @handler
    def caught(self):
        with pytest.raises(AgentFailed):
            self.ask("book, then refuse")

    @handler
    def uncaught(self):
        self.ask("book, then refuse")


class Shadowing(Booker):
    state: Store = Store()


def script(request):
    if request.turn == 0:
        return use(request.prompt[:4])
    refuses = "then refuse" in request.prompt and "Earlier attempts" not in request.prompt
    return refuse() if refuses else say("done")


BOTH = Shelf(items=["step", "after"])
FILLED = Store(shelves={"a": [BOTH]}, tags={"step", "after"})
LOOPED = Odd(
    by_id={UUID(int=n): BOTH for n in (1, 2, 3)}, queue=[BOTH] * 2, lists={"a": [1], "b": [2]}, pair=([3],)
)


@pytest.mark.parametrize("crashes", [False, True])
@pytest.mark.parametrize(
    ("cls", "kind", "state", "sends"),
    [
        (Keeper, "aliases", FILLED, 0),
        (Plain, "aliases", {"log": ["after"], "other": ["x"]}, 0),
        (Keeper, "replaced", Store(shelves={"b": [Shelf(items=["after"])], "a": []}), 0),
        (Looper, "loops", LOOPED, 0),
        (Keeper, "kept_inside_unkept", Store(n=2), 0),
        (Keeper, "in_a_thread", Store(n=1), 0),
        (Booker, "beside", Store(done=1), 0),
        (Booker, "awaited", Store(n=1), 1),
        (Shadowing, "awaited", Store(n=1), 1),
        (Booker, "caught", Store(n=1), 1),
        (Booker, "uncaught", Store(n=1), 1),
    ],
)
def test_it_ends_the_same(harness, cls, kind, state, sends, crashes):
    with ModelServer(script) as server, server.sealed():
        h = harness(Child("a", cls))
        sink = h.stub("sink")
        if crashes:
            h.crash("a", before_commit=True)
        h.ref("a").call(kind)
        assert (h.state("a"), len(sink.received), h.status()["a"].restarts) == (state, sends, crashes)
