"""LLM agents and teams, as supervised actors. The `anthropic` SDK is imported only where an agent runs."""

from .agent import Agent
from .budget import Budget
from .conversation import Conversation
from .delegation import Earlier, delegate, subagent
from .errands import Task
from .errors import AgentFailed, DelegationFailed, ProviderRefused, WorkflowFailed
from .mcp.server import McpServer
from .prices import Price
from .programs import JsonProgram, Output, Program, run_program
from .simple import ChatAgent, SimpleAgent
from .teams.drawing import mermaid
from .teams.messages import Evidence, Verdict, Work
from .teams.observer import Observer
from .teams.stages import END, Branch, Gate, Parallel, Review, SignOff, Stage
from .teams.workflow import Workflow
from .tools import ToolError, tool
from .usage import Grouping, Usage, usage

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
    "delegate",
    "mermaid",
    "run_program",
    "subagent",
    "tool",
    "usage",
]
