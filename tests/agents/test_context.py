"""Kept conversations, the cache, large results and todo.md."""

import json
import os
import re
from pathlib import Path

import pytest
import support.agents
from support.actors.agents import Chat, Plain, Redeployed, Worker
from support.agents import blocks, failure_of, tasks_in

from bulkheads.agents import usage
from bulkheads.agents.conversation.messages import REPAIR, Conversation, ModelContext
from bulkheads.agents.testing import fail, refuse, too_long, use
from bulkheads.agents.tools import workspace
from bulkheads.agents.tools.definition import ToolError
from bulkheads.testing import Harness

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig

STALE = fail(400, message="Invalid `signature` in `thinking` block.")


def test_failed_tasks_stay_in_the_conversation_with_every_call_answered(rig):
    chat = rig.add(Chat, ["one", *[use("add", a=1), refuse()] * 3, use("trip", how="reject"), "four"])
    chat.call("run", "Task 1")
    assert failure_of(chat.submit("run", "Task 2")).reason == "refusal"
    assert failure_of(chat.submit("run", "Task 3")).reason == "rejected"
    assert chat.call("run", "Task 4") == "four"
    assert tasks_in(rig.server.requests[-1]) == ["Task 1", "Task 2", "Task 3", "Task 4"]
    assert [result["is_error"] for result in blocks(rig.server.requests[-1], "tool_result")] == [True]


def test_two_asks_of_one_message_are_kept_once_each_when_the_second_fails_at_first(rig):
    chat = rig.add(Chat, ["one", refuse(), "two", "three"])
    assert chat.call("each", ["Task 1", "Task 2"]) == ["one", "two"]
    chat.call("run", "Task 3")
    assert tasks_in(rig.server.requests[-1]) == ["Task 1", "Task 2", "Task 3"]


@pytest.mark.parametrize(("kind", "payload"), [("run", "Task 2"), ("together", ["Task 2"])])
def test_an_ask_inside_a_tool_has_a_context_of_its_own(rig, kind, payload):
    chat = rig.add(Chat, ["one", use("consult", question="Task 9"), "aside", "two"], max_parallel=1)
    chat.call("run", "Task 1")
    chat.call(kind, payload, timeout_s=30)
    *_, inner, outer = rig.server.requests
    assert (tasks_in(inner), tasks_in(outer)) == (["Task 9"], ["Task 1", "Task 2"])
    assert outer.tool_results[0].text == "aside"


def redeploy(rig, chat, **settings):
    (rig.state_dir / f"{chat.name}.json").write_text(json.dumps(settings))
    rig.node.restart(chat.name)


@pytest.mark.parametrize("change", [{"system": "New."}, {"todo": True}, {"model": "other"}], ids=str)
def test_a_changed_prompt_tool_set_or_model_drops_the_old_thinking_only(rig, change):
    chat = rig.add(Redeployed, [use("add", a=1), "one", "two", "three"], folder=str(rig.state_dir))
    chat.call("run", "Task 1")
    redeploy(rig, chat, **change)
    chat.call("run", "Task 2")
    chat.call("run", "Task 3")
    *_, second, third = rig.server.requests
    assert (len(blocks(second, "thinking")), len(blocks(third, "thinking"))) == (0, 1)
    assert (tasks_in(third), len(blocks(third, "tool_result"))) == (["Task 1", "Task 2", "Task 3"], 1)


def test_a_change_in_the_middle_of_a_task_keeps_its_finished_turns(rig):
    script = [use("add", a=1), fail(400), use("add", a=2), "fine"]
    chat = rig.add(Redeployed, script, folder=str(rig.state_dir))
    failure = failure_of(chat.submit("run", "Task 1"))
    redeploy(rig, chat, system="New.")
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(chat)
    assert [(r.turn, len(blocks(r, "thinking"))) for r in rig.server.requests] == [
        (0, 0),
        (1, 1),
        (1, 0),
        (2, 1),
    ]


def test_thinking_that_the_provider_refuses_is_dropped(rig):
    reply = rig.add(Worker, [use("add", a=1), STALE, use("add", a=2), "fine"]).submit("run", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("fine", [])
    assert [len(blocks(request, "thinking")) for request in rig.server.requests] == [0, 1, 0, 1]


def test_a_refusal_of_thinking_that_is_not_there_is_not_stored_for_ever(rig):
    agent = rig.add(Plain, [STALE, "fine"])
    failure = failure_of(agent.submit("run", "Go."))
    assert (failure.reason, len(rig.server.requests)) == ("provider_error", 1)
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(agent)


def test_a_long_conversation_that_drops_loses_its_oldest_tasks_whole(rig):
    def script(request):
        return "fine" if request.tool_results else use("repeat", text="x", times=2000)

    chat = rig.add(Chat, script, max_context_tokens=5000, on_overflow="drop")
    replies = [chat.submit("run", f"Task {number}") for number in range(10)]
    assert [(reply.result(), rig.failures(reply)) for reply in replies] == [("fine", [])] * 10
    kept = tasks_in(rig.server.requests[-1])
    assert 2 <= len(kept) < 10
    assert kept == [f"Task {number}" for number in range(10 - len(kept), 10)]
    assert rig.server.requests[-1].prompt.startswith(kept[0])


def test_a_conversation_that_the_model_finds_too_long_is_trimmed_whatever_the_system_prompts_size(rig):
    chat = rig.add(Chat, ["one", "two", too_long(), "three"], system="rules " * 5000, on_overflow="drop")
    assert [chat.call("run", f"Task {number}") for number in (1, 2, 3)] == ["one", "two", "three"]
    assert tasks_in(rig.server.requests[-1]) == ["Task 3"]


def test_a_trim_does_not_take_a_repair_for_a_task():
    texts = ["x" * 4000, "wrong", f"{REPAIR}no", "right", "Task 2", "two"]
    messages = [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]
    context = ModelContext("m", "", [], Conversation(messages=messages))
    assert [message["content"][0]["text"] for message in context.oldest(500)] == texts[:4]


def test_toml_alone_declares_agents(rig, tmp_path):
    (tmp_path / "bulkheads.toml").write_text("""
        name = "app"
        [[children]]
        name = "triage"
        actor = "bulkheads.agents:SimpleAgent"
        [children.args]
        system = "You sort tickets."
        model = "claude-haiku-5-5"
        price = { input = 1, output = 5 }
        [children.args.output]
        team = ["billing", "support"]
        tags = "list[str]"
        due = "str | None"
        items = [{ n = "int" }]
        [[children]]
        name = "chat"
        actor = "bulkheads.agents:ChatAgent"
    """)
    ticket = {"team": "billing", "tags": ["a"], "due": None, "items": [{"n": 1}]}
    rig.server.script = [ticket | {"team": "sales"}, ticket, "one", "two", "three"]
    with Harness(tmp_path / "bulkheads.toml") as node:
        assert node.ref("triage").call("run", {"text": "Refund me."}) == ticket
        chat = node.ref("chat")
        assert [chat.call("run", "Task 1"), chat.call("run", "Task 2")] == ["one", "two"]
        chat.call("forget")
        chat.call("run", "Task 3")
    first, *_, second, third = rig.server.requests
    assert (first.system, first.model) == ("You sort tickets.", "claude-haiku-5-5")
    assert (tasks_in(second), tasks_in(third)) == (["Task 1", "Task 2"], ["Task 3"])


@pytest.mark.parametrize("cache", [True, False])
def test_later_turns_and_later_tasks_read_the_cache(rig, cache):
    script = [use("repeat", text="x", times=4000), use("add", a=1), "one", "two"]
    agent = rig.add(Worker, script, system="rules " * 500, cache=cache)
    agent.call("run", "One.")
    agent.call("run", "Two.")
    reads = [request.usage["cache_read_input_tokens"] for request in rig.server.requests]
    assert (0 == reads[0] < reads[3] < reads[1] < reads[2]) if cache else reads == [0] * 4
    rig.node.drain()
    assert usage(rig.node.history)[agent.name].cache_read_tokens == sum(reads)


def test_a_large_result_goes_to_a_file_that_the_model_can_read_whole(rig):
    text, parts = "aé€\r\n" * 300, []

    def script(request):
        if request.turn == 0:
            return use("repeat", text=text, times=1)
        parts.append(request.tool_results[0].text)
        file = re.search(r'file="(.+?)"', parts[0])[1]
        if request.turn == 1:
            return use("read_result", file=file)
        more = re.search(r"at offset (\d+)", parts[-1])
        return use("read_result", file=file, offset=int(more[1])) if more else "fine"

    agent = rig.add(Worker, script, max_tool_result_tokens=100)
    assert agent.call("run", "Go.") == "fine"
    path = Path(re.search(r"in the file (.+)", parts[0])[1])
    assert path.is_relative_to(rig.state_dir / "workspaces" / agent.name)
    assert path.read_bytes().decode() == text
    assert "".join(part.rpartition("\n[")[0] for part in parts[1:]) == text
    assert max(map(len, parts)) < 600


@pytest.mark.parametrize("file", ["todo.md", "../../../journal.db", "result-0123456789abcdef.txt"])
def test_only_saved_results_can_be_read(rig, file):
    script = [use("write_todo", text="- a") + use("read_result", file=file), "fine"]
    rig.add(Worker, script, todo=True).call("run", "Go.")
    assert [result.is_error for result in rig.server.requests[1].tool_results] == [False, True]


def test_a_workspace_that_cannot_be_written_costs_only_the_rest_of_the_result(rig, tmp_path):
    (tmp_path / "file").touch()
    script = [use("repeat", text="x", times=50_000), "fine"]
    reply = rig.add(Worker, script, workspace=str(tmp_path / "file")).submit("run", "Go.")
    assert (reply.result(), rig.failures(reply)) == ("fine", [])
    assert "could not be saved" in rig.server.requests[1].last_text


def test_the_files_of_a_kept_conversation_outlast_those_of_later_tasks(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_FOLDERS", 1)
    for name in (workspace.KEPT, *"abc"):
        workspace.Workspace(lambda: tmp_path, name, 10).write_todo(name)
        os.utime(tmp_path / "tasks" / workspace.KEPT, (0, 0))
    assert (tmp_path / "tasks/conversation/todo.md").exists()
    assert len(list((tmp_path / "tasks").iterdir())) == 2


def test_a_workspace_is_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(workspace, "MAX_FOLDERS", 3)
    monkeypatch.setattr(workspace, "MAX_FOLDER_BYTES", 250)
    for name in "abcdef":
        desk = workspace.Workspace(lambda: tmp_path, name, 10)
        for letter in "wxyz":
            desk.put_away(letter * 100)
    assert [len(list(folder.iterdir())) for folder in (tmp_path / "tasks").iterdir()] == [2, 2, 2]
    with pytest.raises(ToolError, match="Shorten it"):
        desk.write_todo("x" * (workspace.MAX_TODO_CHARS + 1))
