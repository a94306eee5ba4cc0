"""LLM agents as supervised actors. The `anthropic` SDK is imported only where an agent runs."""

from .agent import Agent
from .budget import Budget
from .conversation import Conversation
from .delegation import Earlier, Task, subagent
from .errors import AgentFailed, DelegationFailed, ProviderRefused
from .prices import Price
from .simple import ChatAgent, SimpleAgent
from .tools import ToolError, tool
from .usage import Grouping, Usage, UsageReport, usage, usage_report

__all__ = [
    "Agent",
    "AgentFailed",
    "Budget",
    "ChatAgent",
    "Conversation",
    "DelegationFailed",
    "Earlier",
    "Grouping",
    "Price",
    "ProviderRefused",
    "SimpleAgent",
    "Task",
    "ToolError",
    "Usage",
    "UsageReport",
    "subagent",
    "tool",
    "usage",
    "usage_report",
]
