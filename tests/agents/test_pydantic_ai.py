"""Pydantic AI's own conformance suite for durable engines, and its MCP tools."""

import sys
from typing import ClassVar

import pytest
from pydantic_ai import Agent
from pydantic_ai.durable_exec.conformance import DurableEngineSuite, EngineRun
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel
from support import TESTS, notes

from bulkheads import Actor, CallFailed, Child, Reject, handler
from bulkheads.agents.pydantic_ai import BulkheadsDurability
from bulkheads.protocols import frames
from bulkheads.testing import Harness


class Host(Actor):
    """Each run ends as a dead letter, which keeps its steps. To retry that is to recover the run."""

    job: ClassVar[dict] = {}

    @handler
    async def run(self) -> None:
        job, work = self.job, self.ctx._work("step")
        for name in units(work)[job["after"] :] if job["after"] is not None else ():
            await self.ctx._aask(frames.DropStep(work.envelope.id, name))
            del work.past.steps[name]
        try:
            job["output"] = (await job["agent"].run(job["prompt"])).output
        except Exception as error:
            job["output"] = error
        job["units"] = [name.split(":", 1)[1].rsplit(":", 2)[0] for name in units(work)]
        raise Reject("kept for its recovery")


def units(work):
    return [name for name in (work.past.steps if work.past else ()) if name.startswith(("unit:", "reply:"))]


class Engine:
    name = "bulkheads"

    def __init__(self, h):
        self.h = h

    def durability(self):
        return BulkheadsDurability()

    async def run(self, agent, prompt):
        Host.job = {"agent": agent, "prompt": prompt, "after": None}
        return self.ended(self.h.ref("host").send("run"))

    async def recover(self, run, *, after=None):
        Host.job["after"] = after
        self.h.retry_dead_letter(run.id)
        return self.ended(run.id)

    def ended(self, message_id):
        with pytest.raises(CallFailed, match="kept for its recovery"):
            self.h.result(message_id)
        return EngineRun(message_id, Host.job["output"], Host.job["units"])


class TestConformance(DurableEngineSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture
    def engine(self):
        with Harness(Host) as h:
            yield Engine(h)


class Librarian(Actor):
    def __init__(self, folder):
        from pydantic_ai.mcp import MCPToolset, StdioTransport

        def respond(messages, info):
            call = ToolCallPart("add", {"a": 2, "b": 3})
            return ModelResponse([TextPart(str(messages[-1].parts[0].content)) if messages[1:] else call])

        server = MCPToolset(
            StdioTransport(sys.executable, [str(TESTS / "support/mcp_program.py"), folder], keep_alive=False),
            id="notes",
        )
        self.agent = Agent(
            FunctionModel(respond), name="a", toolsets=[server], capabilities=[BulkheadsDurability()]
        )

    @handler
    async def run(self) -> str:
        return (await self.agent.run("Add.")).output


@pytest.mark.slow
def test_an_mcp_tool_is_not_called_again(harness, tmp_path):
    h = harness(Child("a", Librarian, args={"folder": str(tmp_path)}))
    h.crash("a", before_commit=True)
    assert (h.ref("a").call("run"), len(notes(tmp_path / "calls"))) == ("5", 1)
