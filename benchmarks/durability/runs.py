"""One framework's agent on each system, in turns. It prints the median time of a run on each, in ms."""

from __future__ import annotations

import asyncio
import contextlib
import statistics
import sys
import time
from collections.abc import Awaitable, Callable
from typing import Any

from bulkheads import Actor, Child, Supervisor, astart, handler
from bulkheads.agents import async_http_client, durable

TURNS, ROUNDS = 20, 9
CALLS = 2 * TURNS - 1
"""Model requests and tool calls."""
MODEL = "gpt-4.1"
FRAMEWORKS = ("pydantic_ai", "langgraph", "agents_sdk")

Run = Callable[[], Awaitable[str]]


async def double(number: int) -> int:
    """Twice a number."""
    return 2 * number


def pydantic_ai(system: str) -> Run:
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    tool: Any = durable(double) if system == "bulkheads" else double
    capabilities: list[Any] = []
    if system == "hooks":
        from bulkheads.agents.pydantic_ai import BulkheadsDurability

        capabilities = [BulkheadsDurability()]
    elif system == "dbos":
        from dbos import DBOS
        from pydantic_ai.durable_exec.dbos import DBOSDurability

        tool, capabilities = DBOS.step()(double), [DBOSDurability()]
    provider = OpenAIProvider(http_client=async_http_client() if system in ("bulkheads", "hooks") else None)
    agent = Agent(
        OpenAIChatModel(MODEL, provider=provider), name="a", tools=[tool], capabilities=capabilities
    )

    async def run() -> str:
        return (await agent.run("Go.")).output

    return DBOS.workflow()(run) if system == "dbos" else run


def langgraph(system: str) -> Run:
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model=MODEL, http_async_client=None if system == "bare" else async_http_client())
    graph = create_agent(model, [double if system == "bare" else durable(double)])

    async def run() -> str:
        return (await graph.ainvoke({"messages": [("user", "Go.")]}, {"recursion_limit": 100}))["messages"][
            -1
        ].text

    return run


def agents_sdk(system: str) -> Run:
    import openai

    import agents

    client = openai.AsyncOpenAI(http_client=None if system == "bare" else async_http_client())
    tool = agents.function_tool(double if system == "bare" else durable(double))
    agent = agents.Agent("a", model=agents.OpenAIChatCompletionsModel(MODEL, client), tools=[tool])

    async def run() -> str:
        return (await agents.Runner.run(agent, "Go.", max_turns=TURNS)).final_output

    return run


class Host(Actor):
    def __init__(self, framework: str, system: str) -> None:
        self.agent = globals()[framework](system)

    @handler
    async def run(self) -> str:
        return await self.agent()


async def main(framework: str, state_dir: str) -> None:
    ours = ["bulkheads", "hooks"] if framework == "pydantic_ai" else ["bulkheads"]
    tree = Supervisor(
        "root", [Child(name, Host, args={"framework": framework, "system": name}) for name in ours]
    )
    async with (
        await astart(tree, state_dir=f"{state_dir}/node") as node,
        contextlib.AsyncExitStack() as stack,
    ):
        runs = {"bare": globals()[framework]("bare")}
        runs |= {name: lambda name=name: node.ref(name).acall("run") for name in ours}
        if framework == "pydantic_ai":
            from dbos import DBOS

            url = f"sqlite:///{state_dir}/dbos.sqlite"
            DBOS(
                config={
                    "name": "bench",
                    "system_database_url": url,
                    "run_admin_server": False,
                    "log_level": "ERROR",
                }
            )
            runs["dbos"] = pydantic_ai("dbos")
            DBOS.launch()
            stack.callback(DBOS.destroy)
        times: dict[str, list[float]] = {name: [] for name in runs}
        for _ in range(ROUNDS + 1):
            for name, run in runs.items():
                began = time.monotonic()
                assert await run() == "done"
                times[name].append(time.monotonic() - began)
    for name, each in times.items():
        print(name, statistics.median(each[1:]) * 1000)


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
