"""Agents in the harness, with the real SDK and a scripted model."""

import asyncio

import pytest
from pydantic import BaseModel

from bulkheads import Child, handler
from bulkheads.agents import Agent, Task, tool
from bulkheads.agents.testing import ModelServer, fail, say, use


class Answer(BaseModel):
    value: int


class Clerk(Agent):
    @tool
    def add(self, amount: int) -> int:
        """Add to the counter."""
        return self.ctx.ref("counter").call("add", amount)

    @handler
    def work(self, task: str) -> Answer:
        return self.ask(task, output=Answer)

    @handler
    async def both(self, task: str) -> list[Answer]:
        return await asyncio.gather(self.aask(task, output=Answer), self.aask(task, output=Answer))


class Boss(Agent):
    @handler
    def lead(self, task: str) -> Answer:
        return self.delegate([Task(Clerk, task, kind="work")])[0]


@pytest.fixture
def model():
    with ModelServer([]) as server, server.sealed():
        yield server
    assert not server.violations


def test_an_agent_goes_on_from_the_turn_that_it_had_reached(model, harness):
    model.script = [use("add", amount=2), say({"value": 2})]
    h = harness(Clerk)
    counter = h.stub("counter", add=2)
    h.crash("clerk", before_commit=True)
    assert h.ref("clerk").call(Clerk.work, "count") == Answer(value=2)
    assert (len(model.requests), counter.payloads(), h.status()["clerk"].restarts) == (2, [2], 1)


def test_an_async_agent_asks_in_parallel(model, harness):
    model.script = lambda request: say({"value": 1}) if request.tool_results else use("add", amount=1)
    h = harness(Clerk)
    counter = h.stub("counter", add=1)
    assert h.ref("clerk").call(Clerk.both, "count") == [Answer(value=1)] * 2
    assert counter.payloads() == [1, 1]


def test_a_provider_s_pause_passes_on_the_fake_clock(model, harness):
    model.script = [fail(429, retry_after_s=50), say({"value": 1})]
    h = harness(Clerk)
    began = h.now()
    assert h.ref("clerk").call(Clerk.work, "count") == Answer(value=1)
    assert h.now() - began > 45


def test_delegation(model, harness):
    model.script = [say({"value": 3})]
    assert harness(Child("boss", Boss)).ref("boss").call(Boss.lead, "count") == Answer(value=3)
