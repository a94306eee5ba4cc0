"""Many agents' tasks in one process."""

import sys
import threading
from pathlib import Path

import pytest
import support.agents
from support import TESTS, kill, notes, pid_of, until
from support.actors.concurrent_agents import Busy

from bulkheads import CallFailed
from bulkheads.agents import ChatAgent, McpServer, usage
from bulkheads.agents.testing import say, use

pytestmark = pytest.mark.sdk

rig, shared_rig = support.agents.rig, support.agents.shared_rig


def test_requests_wait_side_by_side_with_no_thread_each(rig, tmp_path):
    gate = threading.Event()

    def answer(request):
        if request.tool_results:
            return say(request.tool_results[0].text)
        gate.wait(60)
        return use("echo", text=request.last_text)

    agent = rig.add(Busy, answer, child={"concurrency": 50}, folder=str(tmp_path))
    before = agent.call("threads")
    replies = [agent.submit("work", f"task {number}") for number in range(40)]
    rig.server.wait_for(40)
    assert agent.call("threads") < before + 20
    gate.set()
    assert [reply.result(60) for reply in replies] == [f"task {number}" for number in range(40)]
    assert usage(rig.node.history)[agent.name].requests == 80


def test_a_kill_repeats_only_the_requests_that_were_in_flight(rig, tmp_path):
    gate = threading.Event()

    def answer(request):
        if not request.tool_results:
            return use("echo", text=request.last_text)
        gate.wait(60)
        return say(request.tool_results[0].text)

    agent = rig.add(Busy, answer, child={"concurrency": 6}, folder=str(tmp_path))
    replies = [agent.submit("work", f"task {number}") for number in range(6)]
    rig.server.wait_for(12)
    kill(pid_of(rig.node, agent.name))
    rig.server.wait_for(13)
    gate.set()
    assert [reply.result(60) for reply in replies] == [f"task {number}" for number in range(6)]
    assert sum(not request.tool_results for request in rig.server.requests) == 6
    assert sorted(notes(tmp_path / "echoed")) == [f"task {number}" for number in range(6)]
    assert not any(map(rig.failures, replies))


def test_a_cancel_ends_one_request_and_leaves_the_others(rig, tmp_path):
    gate = threading.Event()
    agent = rig.add(
        Busy, lambda r: gate.wait(60) and r.last_text, child={"concurrency": 2}, folder=str(tmp_path)
    )
    doomed, spared = agent.submit("work", "doomed"), agent.submit("work", "spared")
    rig.server.wait_for(2)
    pid = pid_of(rig.node, agent.name)
    assert rig.node.cancel(doomed.message_id)
    with pytest.raises(CallFailed, match="cancel"):
        doomed.result(30)
    gate.set()
    assert (spared.result(30), pid_of(rig.node, agent.name), len(rig.server.requests)) == ("spared", pid, 2)


def test_chats_in_one_process_keep_their_own_conversations(rig):
    together = threading.Barrier(10)

    def answer(request):
        together.wait(60)
        return " ".join(
            block["text"] for block in support.agents.blocks(request, "text") if "#" in block["text"][:1]
        )

    chat = rig.add(ChatAgent, lambda r: f"<{answer(r)}>", child={"keyed": True, "concurrency": 10})
    for turn, expected in (("a", "<#a{0}>"), ("b", "<#a{0} #b{0}>")):
        replies = [rig.node.ref(chat.name, str(n)).submit("run", f"#{turn}{n}") for n in range(10)]
        assert [reply.result(60) for reply in replies] == [expected.format(n) for n in range(10)]
    assert len(rig.node.status()[chat.name].pids) == 1


def test_an_mcp_server_takes_calls_side_by_side(rig, tmp_path):
    command = [sys.executable, str(Path(TESTS, "support", "mcp_program.py")), str(tmp_path)]
    server = rig.add(McpServer, child={"concurrency": 4}, command=command)
    replies = [server.submit("call", {"tool": "meet", "arguments": {"others": 3}}) for _ in range(4)]
    assert [reply.result(60)["text"] for reply in replies] == ["met"] * 4
    assert len(until(lambda: rig.node.status()[server.name].pids)) == 1
