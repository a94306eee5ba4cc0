"""The agent of one conversation. It runs in the daemon."""

from bulkheads import handler
from bulkheads.agents import Agent, Conversation, tool


class Assistant(Agent):
    system = "You are a helpful assistant. Keep your answers short."
    state: Conversation

    @tool(approval=True, repeat=False)
    def send_email(self, to: str, body: str) -> str:
        """Send an email for the user, who is asked to confirm it first."""
        with (self.ctx.workspace / "outbox.txt").open("a", encoding="utf-8") as outbox:
            outbox.write(f"To: {to}\n\n{body}\n\n")
        return "Sent."

    @handler
    async def say(self, text: str) -> str:
        return await self.aask(text, stream=True)
