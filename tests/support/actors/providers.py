"""Agents for the tests of providers, files and batches."""

import base64
import os

from pydantic import BaseModel

from bulkheads import handler
from bulkheads.agents import Agent, Conversation, http_client, subagent, tool

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
PDF = b"%PDF-1.4\n" + b"a page of plain letters " * 4000


class Sum(BaseModel):
    total: int


class Scan(BaseModel):
    title: str
    page: bytes


def add(a: int, b: int = 1) -> int:
    """Add two numbers."""
    return a + b


@tool(approval=True)
async def wipe() -> str:
    return "wiped"


def own_client():
    import openai

    return openai.OpenAI(
        base_url=os.environ["OPENAI_BASE_URL"], default_headers={"x-own": "yes"}, http_client=http_client()
    )


class Helper(Agent):
    @handler
    def run(self, task: str) -> str:
        """Helps."""
        return self.ask(task)


class Worker(Agent):
    system = "You work."
    tools = (add, wipe)
    helper = subagent(Helper)

    @tool
    def photo(self) -> bytes:
        return PNG

    @tool
    def scan(self) -> Scan:
        return Scan(title="Invoice", page=PDF)

    @handler
    def run(self, task):
        return self.ask(task, stream=True)

    @handler
    async def arun(self, task):
        return await self.aask(task, stream=True)

    @handler
    def total(self, task: str) -> Sum:
        return self.ask(task, output=Sum)


class Keeper(Worker):
    state: Conversation

    @handler
    def forget(self) -> None:
        self.state.clear()
