"""An async tool that asks, and whose own task uses an async tool in turn."""

import asyncio

import pytest
import support.agents

from bulkheads import handler
from bulkheads.agents import Agent, tool
from bulkheads.agents.testing import use

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig


class Nesting(Agent):
    @handler
    def run(self, task: str) -> str:
        return self.ask(task)

    @tool
    async def consult(self, in_thread: bool) -> str:
        return await asyncio.to_thread(self.ask, "Aside.") if in_thread else self.ask("Aside.")

    @tool
    async def look_up(self) -> str:
        await asyncio.sleep(0)
        return "found"


@pytest.mark.parametrize("in_thread", [False, True])
def test_a_plain_ask_inside_an_async_tool_can_use_async_tools(rig, in_thread):
    script = [use("consult", in_thread=in_thread), use("look_up"), "aside", "done"]
    agent = rig.add(Nesting, script)
    assert agent.call("run", "Go.", timeout_s=20) == "done"
    assert [request.last_text for request in rig.server.requests[2:]] == ["found", "aside"]
