"""Images and PDFs reach the model as what they are, and are stored once."""

import base64

import pytest
import support.agents
from support.actors.providers import PDF, PNG, Keeper, Worker
from support.agents import failure_of

from bulkheads.agents.testing import use

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig
ALL = pytest.mark.parametrize("provider", ["anthropic", "openai", "openai-responses"])


def files(request):
    outer = [block for message in request.messages for block in message["content"]]
    inner = [each for block in outer if isinstance(block.get("content"), list) for each in block["content"]]
    found = [block for block in outer + inner if "source" in block]
    return sorted((block["type"], base64.b64decode(block["source"]["data"])) for block in found)


@ALL
def test_tasks_and_tools_results_have_them_through_a_replay(rig, provider):
    agent = rig.add(Worker, [use("photo") + use("scan"), use("wipe"), "seen"], provider=provider, model="m")
    reply = agent.submit("run", ["What is this?", PNG + b"2"])
    rig.node.approve(rig.node.approvals()[0].id)
    assert reply.result() == "seen"
    first, _, last = rig.server.requests
    assert files(first) == [("image", PNG + b"2")] and first.prompt.startswith("What is this?\n[image/png ")
    assert files(last) == [("document", PDF), ("image", PNG), ("image", PNG + b"2")]
    assert "Invoice" in str(last.messages) and "plain letters" not in str(last.messages)


def test_either_providers_blocks_are_understood(rig):
    data = base64.b64encode(PNG).decode()
    agent = rig.add(Worker, lambda _: "seen", child={"max_attempts": 1})
    for block in (
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}},
    ):
        agent.call("run", [block, {"type": "text", "text": "Look."}])
        assert files(rig.server.requests[-1]) == [("image", PNG)]
    linked = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    assert "Give its bytes" in str(failure_of(agent.submit("run", [linked])))


def test_a_kept_conversation_holds_only_labels_and_drops_what_it_forgets(rig):
    agent = rig.add(Keeper, [use("scan"), "read", "again", "new"])
    agent.call("run", ["Read.", PNG])
    rig.node.restart(agent.name)
    agent.call("run", "And now?")
    assert files(rig.server.requests[-1]) == [("document", PDF), ("image", PNG)]
    assert len(rig.node.state(agent.name).model_dump_json()) < 2000
    assert len(list(rig.state_dir.glob("workspaces/*/conversation-media/*"))) == 2
    agent.call("forget")
    agent.call("run", "Anew.")
    assert not files(rig.server.requests[-1]) and not list(
        rig.state_dir.glob("workspaces/*/conversation-media/*")
    )
