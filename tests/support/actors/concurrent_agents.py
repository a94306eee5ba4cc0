"""An agent for processes that run many tasks."""

import threading
from pathlib import Path

from bulkheads import handler
from bulkheads.agents import Agent, tool
from support import note


class Busy(Agent):
    def __init__(self, folder):
        self.folder = Path(folder)

    @tool
    async def echo(self, text: str) -> str:
        note(self.folder / "echoed", text)
        return text

    @handler
    async def work(self, task: str) -> str:
        return await self.aask(task)

    @handler
    async def threads(self) -> int:
        return threading.active_count()
