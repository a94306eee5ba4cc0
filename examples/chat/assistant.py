"""The agent of one conversation. It runs in the daemon."""

from pydantic import BaseModel

from bulkheads import handler
from bulkheads.agents import Agent, Conversation


class Line(BaseModel):
    role: str
    text: str


class Assistant(Agent):
    system = "You are a helpful assistant. Keep your answers short."
    state: Conversation

    @handler
    async def say(self, text: str) -> str:
        return await self.aask(text, stream=True)

    @handler
    async def transcript(self) -> list[Line]:
        lines = []
        for message in self.state.messages:
            texts = [block["text"] for block in message["content"] if block["type"] == "text"]
            # What follows a user's own words is the agent's instructions to the model.
            texts = texts[:1] if message["role"] == "user" else texts
            lines.append(Line(role=message["role"], text="".join(texts)))
        return lines
