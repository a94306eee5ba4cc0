"""The fixed tags under which our own classes are stored, where a class no longer lives at its tag.

A class's tag is the path that it had when it was first released. It cannot be migrated, since it is
also hashed into the names of stored steps. To move or rename a class that can be stored, give it a row here.
"""

_AGENTS = {
    "accounts:Accounts": "budget.policy:BudgetState",
    "accounts:Claim": "budget.policy:ReserveRequest",
    "accounts:Grant": "budget.policy:Grant",
    "accounts:Limits": "budget.policy:Limits",
    "accounts:Receipt": "budget.policy:Receipt",
    "accounts:Ticket": "budget.policy:Reservation",
    "budget:Budget": "budget.actor:Budget",
    "budget:Extension": "budget.actor:Extension",
    "conversation:Conversation": "conversation.messages:Conversation",
    "conversation:Turn": "conversation.messages:ModelReply",
    "delegation:Earlier": "delegation.subagents:Earlier",
    "errands:Ending": "delegation.tasks:TaskResult",
    "errands:Task": "delegation.tasks:Task",
    "inquiry:Failed": "loop:FailedConversation",
    "mcp.messages:Answer": "mcp.messages:ToolAnswer",
    "mcp.messages:Known": "mcp.messages:SeenListing",
    "mcp.messages:News": "mcp.messages:Updates",
    "mcp.messages:Offer": "mcp.messages:ToolListing",
    "prices:Price": "budget.prices:Price",
    "prices:Tokens": "budget.prices:Tokens",
    "teams.advice:Change": "workflows.observer_policy:Change",
    "teams.advice:Knob": "workflows.observer_policy:Tunable",
    "teams.gates:Gatekeeper": "workflows.gates:GateRunner",
    "teams.gates:Inspection": "workflows.gates:Inspection",
    "teams.messages:Evidence": "workflows.messages:Evidence",
    "teams.messages:RunReport": "workflows.messages:RunReport",
    "teams.messages:StageReport": "workflows.messages:StageReport",
    "teams.messages:Verdict": "workflows.messages:Verdict",
    "teams.messages:Work": "workflows.messages:Work",
    "teams.observer:Notebook": "workflows.observer:ObserverState",
    "teams.observer:Observer": "workflows.observer:Observer",
    "teams.observer:Watched": "workflows.observer:Watched",
    "teams.stages:Branch": "workflows.stages:Branch",
    "teams.stages:Gate": "workflows.stages:Gate",
    "teams.stages:Parallel": "workflows.stages:Parallel",
    "teams.stages:Review": "workflows.stages:Review",
    "teams.stages:SignOff": "workflows.stages:SignOff",
    "teams.stages:Stage": "workflows.stages:Stage",
    "teams.stages:Step": "workflows.stages:Step",
    "teams.workflow:Workflow": "workflows.workflow:Workflow",
    "usage:Usage": "budget.usage:Usage",
}

PATHS = {f"bulkheads.agents.{tag}": f"bulkheads.agents.{path}" for tag, path in _AGENTS.items()}
TAGS = {path: tag for tag, path in PATHS.items()}
