"""A Pydantic AI agent, as it might stand in any project, with the capability that makes it resume."""

from typing import Literal

from pydantic import BaseModel
from pydantic_ai import Agent

from bulkheads.agents.pydantic_ai import BulkheadsDurability

ORDERS = {"A-17": "shipped on Monday", "B-42": "charged twice, not yet shipped"}


class Triage(BaseModel):
    team: Literal["billing", "shipping"]
    reply: str


agent = Agent(
    "anthropic:claude-sonnet-5-5",
    instructions="You sort support tickets.",
    output_type=Triage,
    name="support",
    capabilities=[BulkheadsDurability()],
)


@agent.tool_plain
def look_up_order(number: str) -> str:
    """What has become of an order."""
    return ORDERS.get(number, "There is no such order.")
