"""LLM agents and teams, as supervised actors. An SDK is imported only where an agent runs."""

from .agent import Agent
from .budget.actor import Budget
from .budget.prices import Price
from .budget.usage import Grouping, Usage, usage
from .conversation.messages import Conversation
from .delegation.subagents import Earlier, delegate, subagent
from .delegation.tasks import Task
from .errors import AgentFailed, DelegationFailed, ProviderRefused, WorkflowFailed
from .frameworks import async_http_client, http_client
from .frameworks.durable import durable
from .mcp.server import McpServer
from .programs import JsonProgram, Output, Program, run_program
from .simple import ChatAgent, SimpleAgent
from .tools.definition import ToolError, tool
from .workflows.mermaid import mermaid
from .workflows.messages import Evidence, Verdict, Work
from .workflows.observer import Observer
from .workflows.stages import END, Branch, Gate, Parallel, Review, SignOff, Stage
from .workflows.workflow import Workflow

__all__ = [
    "END",
    "Agent",
    "AgentFailed",
    "Branch",
    "Budget",
    "ChatAgent",
    "Conversation",
    "DelegationFailed",
    "Earlier",
    "Evidence",
    "Gate",
    "Grouping",
    "JsonProgram",
    "McpServer",
    "Observer",
    "Output",
    "Parallel",
    "Price",
    "Program",
    "ProviderRefused",
    "Review",
    "SignOff",
    "SimpleAgent",
    "Stage",
    "Task",
    "ToolError",
    "Usage",
    "Verdict",
    "Work",
    "Workflow",
    "WorkflowFailed",
    "async_http_client",
    "delegate",
    "durable",
    "http_client",
    "mermaid",
    "run_program",
    "subagent",
    "tool",
    "usage",
]
