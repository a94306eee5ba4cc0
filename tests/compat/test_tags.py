"""Our own classes are stored under the names that they were released with, wherever they have moved."""

import dataclasses

import pydantic
import pytest

import bulkheads
import bulkheads.agents
from bulkheads.protocols.class_paths import name_of
from bulkheads.protocols.tags import PATHS
from bulkheads.runtime.usercode.loading import resolve

RELEASED = """
    bulkheads.agents.agent:Agent bulkheads.agents.mcp.messages:Call bulkheads.agents.mcp.messages:Resource
    bulkheads.agents.mcp.server:McpServer bulkheads.agents.programs:JsonProgram
    bulkheads.agents.programs:Output bulkheads.agents.programs:Program bulkheads.agents.simple:ChatAgent
    bulkheads.agents.simple:SimpleAgent bulkheads.protocols.cluster:Cluster
    bulkheads.protocols.records:Activity bulkheads.protocols.records:Approval
    bulkheads.protocols.records:Attempt bulkheads.protocols.records:DeadLetter
    bulkheads.protocols.records:Decision bulkheads.protocols.records:Down bulkheads.protocols.records:Event
    bulkheads.protocols.records:Handling bulkheads.protocols.records:LogEntry
    bulkheads.protocols.records:Message bulkheads.protocols.records:NodeStatus
    bulkheads.protocols.records:Replay bulkheads.protocols.records:Result
    bulkheads.protocols.records:Retried bulkheads.protocols.records:Span bulkheads.protocols.records:Stack
    bulkheads.protocols.records:Stats bulkheads.protocols.records:Status bulkheads.protocols.records:Timer
    bulkheads.protocols.records:MessageInfo bulkheads.protocols.records:Progress
    bulkheads.protocols.specs:Schedule
    bulkheads.protocols.records:Match bulkheads.protocols.records:TranscriptEntry
    bulkheads.protocols.records:TraceSummary bulkheads.protocols.specs:Child
    bulkheads.protocols.specs:Sandbox bulkheads.protocols.specs:Supervisor bulkheads.runtime.actor:Actor
    bulkheads.runtime.router:Router bulkheads.supervisor.journal.tail:Bookmark
    bulkheads.supervisor.journal.tail:Finished bulkheads.supervisor.journal.tail:FinishedPage
""".split()


@pytest.mark.parametrize("tag", sorted({*PATHS, *RELEASED}))
def test_each_tag_leads_to_a_class_that_is_stored_under_it(tag):
    assert name_of(resolve(tag)) == tag


def test_every_public_class_that_can_be_stored_has_its_tag_pinned():
    public = [getattr(package, name) for package in (bulkheads, bulkheads.agents) for name in package.__all__]
    classes = [cls for cls in public if isinstance(cls, type)]
    storable = [
        c
        for c in classes
        if dataclasses.is_dataclass(c) or issubclass(c, tuple | pydantic.BaseModel | bulkheads.Actor)
    ]
    assert {name_of(cls) for cls in storable} - {*PATHS, *RELEASED} == set()


def test_a_generic_class_keeps_its_parameters():
    assert name_of(bulkheads.agents.Work[int]) == "bulkheads.agents.teams.messages:Work[int]"
