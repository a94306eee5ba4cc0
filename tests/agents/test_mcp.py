"""Agents with the tools of a real MCP server process, which takes a second or more to start."""

import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
import support.agents
from support import TESTS, is_alive, kill, notes, pid_of, until
from support.agents import blocks, failure_of, is_append_only
from support.machine import can_confine

from bulkheads import Child, ChildError, Sandbox, start
from bulkheads.agents import ChatAgent, McpServer, SimpleAgent
from bulkheads.agents.mcp.tools import offered_name
from bulkheads.agents.testing import say, think, use

pytestmark = pytest.mark.sdk

rig, shared_rig = support.agents.rig, support.agents.shared_rig

PROGRAM = [sys.executable, str(TESTS / "support" / "mcp_program.py")]


@pytest.fixture(scope="module")
def notes_server(shared_rig, tmp_path_factory):
    folder = tmp_path_factory.mktemp("notes")
    args = {
        "command": [*PROGRAM, str(folder), "stubborn"],
        "env": {"GIVEN": "yes"},
        "pass_env": ["OTHER_KEY"],
        "check_every_s": 0.05,
        "check_timeout_s": 30,
    }
    child = Child("notes", McpServer, args=args, retry_backoff_s=0.001, shutdown_s=0.2)
    shared_rig.node.start_child("root", child)
    return folder


@pytest.fixture
def folder(notes_server):
    """Where the shared server, `notes`, lists the calls that reached it."""
    (notes_server / "calls").write_text("")
    return notes_server


def test_an_image_reaches_the_model_as_one(rig, folder):
    rig.add(SimpleAgent, [use("notes-chart"), say("seen")], mcp=["notes"]).call("run", "go")
    (result,) = blocks(rig.server.requests[-1], "tool_result")
    text, image = result["content"]
    assert text["text"].startswith("Sales.\n[image/png ") and image["source"]["data"] == "iVBORw0KGgoAAAAA"


def results(rig, turn=-1):
    return [(result.text, result.is_error) for result in rig.server.finished[turn].tool_results]


def processes_of(node, name):
    return [process.pid for process in psutil.Process(pid_of(node, name)).children(recursive=True)]


def call(server, tool, **arguments):
    return server.call("call", {"tool": tool, "arguments": arguments}, timeout_s=60)


def wait_for_restart(node, name, before):
    until(lambda: (status := node.status()[name]).restarts > before and status.state == "running")


def test_results_of_every_kind_reach_the_model(rig, folder):
    odd = offered_name("notes", "odd.name/" + "x" * 70)
    calls = use("notes-add", a=1, b=2) + use(odd) + use("notes-mixed") + use("notes-refuse")
    calls += use("notes-add", a="one") + use(
        "notes-variables", names=["GIVEN", "OTHER_KEY", "ANTHROPIC_API_KEY"]
    )
    reply = rig.add(SimpleAgent, [think("hm") + calls, say("done")], mcp=["notes"]).submit("run", "go")
    assert reply.result(60) == "done"

    added, named, mixed, refused, invalid, variables = results(rig)
    assert (added, named) == (("3", False), ("odd", False))
    assert mixed[0].splitlines() == [
        "A chart.",
        "[image/png, 4 bytes, not shown]",
        "[resource note://b]",
        "inside",
        "[link to the resource note://c: more]",
        '{"rows":2}',
    ]
    assert refused[1] and "The shelf is locked." in refused[0]
    assert invalid[1] and "valid integer" in invalid[0]
    assert "".join(variables[0].split()) == (
        '{"GIVEN":"yes","OTHER_KEY":"sk-other-dummy-key","ANTHROPIC_API_KEY":null}'
    )
    (offered,) = [tool for tool in rig.server.finished[0].body["tools"] if tool["name"] == "notes-add"]
    assert (offered["description"], offered["input_schema"]["required"]) == (
        "The sum of two numbers.",
        ["a", "b"],
    )
    assert is_append_only(rig.server.finished)


def test_a_large_result_goes_to_a_file(rig, folder):
    def script(request):
        if request.turn == 1:
            return use(
                "read_result", file=re.search(r"result-\w+\.txt", request.last_text)[0], offset=100_000
            )
        return say(request.last_text) if request.turn else use("notes-large")

    assert rig.add(SimpleAgent, script, mcp=["notes"]).call("run", "go").startswith("THE END")
    assert len(rig.server.finished[1].last_text) < 2_000


def test_only_allowed_tools_run_and_some_wait_for_a_person(rig, folder):
    access = {"server": "notes", "tools": ["add"], "approval": ["add"]}
    script = [use("notes-die") + use("notes-add", a=1, b=1) + use("notes-add", a=2, b=2), say("done")]
    reply = rig.add(SimpleAgent, script, mcp=[access]).submit("run", "go")
    (first,) = until(rig.node.approvals)
    assert first.details == {"a": 1, "b": 1}
    assert notes(folder / "calls") == []
    rig.node.reject(first.id)
    (second,) = until(lambda: [asked for asked in rig.node.approvals() if asked.id != first.id])
    rig.node.approve(second.id)

    assert reply.result(60) == "done"
    assert rig.server.finished[0].tools == ["read_result", "notes-add"]
    assert [failed for _, failed in results(rig)] == [True, True, False]
    assert notes(folder / "calls") == ["add 2 2"]


def test_a_misspelt_approval_or_a_child_that_is_no_server_asks_the_model_nothing(rig, folder):
    misspelt = rig.add(SimpleAgent, say("no"), mcp=[{"server": "notes", "approval": ["ad"]}])
    failure = failure_of(misspelt.submit("run", "go"))
    assert failure.reason == "no_mcp_tool" and "Its tools are: add," in str(failure)
    failure = failure_of(rig.add(SimpleAgent, mcp=["analyst"]).submit("run", "go"))
    assert failure.reason == "no_mcp_server" and "'analyst', which is no McpServer" in str(failure)
    assert not rig.server.requests


def test_a_killed_agent_rejoins_its_call_and_repeats_none(rig, folder):
    script = [
        think("a") + use("notes-add", a=1, b=2),
        think("b") + use("notes-hold", until="go"),
        say("done"),
    ]
    agent = rig.add(SimpleAgent, script, mcp=["notes"])
    reply = agent.submit("run", "go")
    until(lambda: "hold" in notes(folder / "calls"))
    kill(pid_of(rig.node, agent.name))
    wait_for_restart(rig.node, agent.name, 0)
    (folder / "go").touch()

    assert reply.result(60) == "done"
    assert notes(folder / "calls") == ["add 1 2", "hold"]
    assert results(rig) == [("let go", False)]
    assert len(rig.server.requests) == 3 and is_append_only(rig.server.requests)


@pytest.mark.slow
def test_a_call_that_the_server_died_in_is_sent_again_only_if_it_is_harmless(rig, folder):
    before = processes_of(rig.node, "notes")
    agent = rig.add(SimpleAgent, [use("notes-die") + use("notes-die_once"), say("done")], mcp=["notes"])
    assert agent.call("run", "go", timeout_s=90) == "done"

    died, lived = results(rig)
    assert died[1] and "may or may not have taken effect" in died[0]
    assert lived == ("lived", False)
    assert notes(folder / "calls") == ["die", "die_once", "die_once"]
    assert len(before) == 2 and not any(map(is_alive, before))
    assert not rig.node.dead_letters(recipient="notes")


@pytest.mark.parametrize("victim", ["server", "actor"])
@pytest.mark.slow
def test_a_kill_while_idle_replaces_both_and_leaves_no_orphan(rig, folder, victim):
    actor, restarts = pid_of(rig.node, "notes"), rig.node.status()["notes"].restarts
    server, its_child = processes_of(rig.node, "notes")
    kill(server if victim == "server" else actor)
    wait_for_restart(rig.node, "notes", restarts)
    assert not any(map(is_alive, [actor, server, its_child]))
    assert call(rig.node.ref("notes"), "add", a=2, b=3) == {"text": "5", "is_error": False, "files": []}


@pytest.mark.slow
def test_a_server_that_hangs_is_replaced_in_a_call_and_while_idle(rig, tmp_path):
    limits = {"call_timeout_s": 0.3, "check_every_s": 0.05, "check_timeout_s": 1}
    server = rig.add(McpServer, command=[*PROGRAM, str(tmp_path)], legacy=True, **limits)
    (first,) = processes_of(rig.node, server.name)
    assert "gave no answer in 0.3 s" in call(server, "hold", until="never")["text"]
    assert notes(tmp_path / "calls") == ["hold"]
    assert not is_alive(first)

    (second,) = processes_of(rig.node, server.name)
    kill(second, signal.SIGSTOP)
    until(lambda: not is_alive(second))
    assert "hung" in until(lambda: rig.node.status()[server.name].last_error)


@pytest.mark.parametrize("legacy", [False, True])
@pytest.mark.slow
def test_pushed_updates_reach_the_next_turn(rig, tmp_path, legacy):
    command = [*PROGRAM, str(tmp_path)]
    server = rig.add(McpServer, name="live", command=command, resources=["note://a"], legacy=legacy)
    script = [
        think("a") + use("live-write", text="first"),
        think("b") + use("live-grow"),
        think("c") + use("live-fresh"),
        think("d") + say("done"),
        say("again"),
        use("live-hold", until="go"),
        say("last"),
    ]
    agent = rig.add(ChatAgent, script, mcp=["live"])
    assert agent.call("run", "one") == "done"
    opening, written, grown, used = asked = rig.server.finished[:]
    assert "'note://a'" in opening.last_text and "\nblank" in opening.last_text
    assert "'note://a'" in written.last_text and "\nfirst" in written.last_text
    assert "Added: live-fresh. Removed: live-grow." in grown.last_text
    assert ["live-fresh" in request.tools for request in asked] == [False, False, True, True]
    assert [len(blocks(request, "thinking")) for request in asked] == [0, 1, 0, 1]
    assert used.last_text == "new"

    assert agent.call("run", "two") == "again"
    assert "MCP" not in rig.server.finished[-1].last_text
    assert is_append_only(rig.server.finished[2:])

    # Between tasks, and many times. A replay then has what it had, though the server has moved on.
    for text in ("second", "third"):
        call(server, "write", text=text, parts=50)
    reply = agent.submit("run", "three")
    until(lambda: notes(tmp_path / "calls"))
    told = rig.server.finished[-1].last_text
    assert "\nthird" in told and "second" not in told and "note://other" not in told
    assert re.findall(r"\npart (\d+)", told) == [str(part) for part in range(30, 50) if legacy]
    later = server.submit("call", {"tool": "write", "arguments": {"text": "fourth"}})
    kill(pid_of(rig.node, agent.name))
    until(lambda: (status := rig.node.status()["live"]).queued + status.running == 2)
    (tmp_path / "go").touch()
    assert (later.result(60)["text"], reply.result(60)) == ("written", "last")
    assert "\nfourth" in rig.server.finished[-1].last_text
    assert len(rig.server.requests) == 7 and is_append_only(rig.server.finished[2:])


@can_confine
@pytest.mark.slow
def test_a_server_in_a_sandbox(rig, tmp_path):
    rules = Sandbox(read=[PROGRAM[1]], write=[str(tmp_path)])
    server = rig.add(McpServer, command=[*PROGRAM, str(tmp_path)], child={"sandbox": rules})
    assert call(server, "add", a=1, b=2) == {"text": "3", "is_error": False, "files": []}


@pytest.mark.slow
def test_a_server_at_a_url(rig, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    with subprocess.Popen([*PROGRAM, str(tmp_path), str(port)]) as process:
        try:
            until(lambda: any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()))
            args = {"url": f"http://127.0.0.1:{port}/mcp", "token_env": "OTHER_KEY", "check_every_s": 0.05}
            rig.add(McpServer, name="far", **args)
            agent = rig.add(SimpleAgent, [use("far-token"), say("done")], mcp=["far"])
            assert agent.call("run", "go") == "done"
            assert results(rig) == [("Bearer sk-other-dummy-key", False)]
        finally:
            process.kill()
    reply = rig.node.ref("far").submit("news")
    until(lambda: rig.node.trace(reply.message_id) and rig.node.trace(reply.message_id)[0].failures)
    assert (rig.failures(reply), rig.node.status()["far"].state) == ([], "running")
    rig.node.cancel(reply.message_id)
    with pytest.raises(ChildError, match="no MCP server could be used at its url"):
        rig.add(McpServer, **args)


@pytest.mark.slow
def test_in_toml_alone_and_no_orphan_when_the_supervisor_is_killed_or_stops(rig, tmp_path):
    (tmp_path / "bulkheads.toml").write_text(f"""
        name = "app"
        [[children]]
        name = "helper"
        actor = "bulkheads.agents:SimpleAgent"
        args = {{ mcp = [{{ server = "my-notes", tools = ["add"] }}] }}
        [[children]]
        name = "my-notes"
        actor = "bulkheads.agents:McpServer"
        args = {{ command = {[*PROGRAM, str(tmp_path), "stubborn"]} }}
        shutdown_s = 0.2
    """)
    rig.server.script = [use(offered_name("my-notes", "add"), a=20, b=22), say("done")]
    with start(tmp_path / "bulkheads.toml", state_dir=tmp_path / "state") as node:
        first = processes_of(node, "my-notes")
        kill(node.pid)
        assert node.ref("helper").call("run", "go", timeout_s=90) == "done"
        assert results(rig) == [("42", False)]
        assert len(first) == 2 and not any(map(is_alive, first))
        second = processes_of(node, "my-notes")
    assert len(second) == 2 and not any(map(is_alive, second))


@pytest.mark.parametrize(
    ("actor", "args", "message"),
    [
        (McpServer, {}, "either a command, which starts the server, or a url"),
        (McpServer, {"command": "serve files"}, r"must be a list, such as \['serve', 'files'\]"),
        (McpServer, {"command": ["no-such-server"]}, "'no-such-server' was not found"),
        (McpServer, {"command": ["false"]}, "'false' did not start as an MCP server"),
        (McpServer, {"command": ["false"], "pass_env": ["UNSET_NAME"]}, "UNSET_NAME, which pass_env names"),
        (McpServer, {"command": ["false"], "call_timeout_s": 0}, "call_timeout_s: Input should be greater"),
        (SimpleAgent, {"mcp": ["nobody"]}, "mcp names 'nobody', but no other actor has that name"),
        (SimpleAgent, {"mcp": "analyst"}, "mcp = 'analyst' is not valid"),
        (SimpleAgent, {"mcp": ["analyst", "analyst"]}, "twice"),
        (SimpleAgent, {"mcp": [{"server": "analyst", "aproval": True}]}, "aproval: Extra inputs"),
        (
            SimpleAgent,
            {"mcp": [{"server": "analyst", "tools": ["a"], "approval": ["b"]}]},
            "not in its tools",
        ),
    ],
)
def test_a_wrong_declaration_fails_the_start(rig, actor, args, message):
    with pytest.raises(ChildError, match=message):
        rig.add(actor, **args)


@pytest.mark.slow
def test_without_the_sdk_agents_import_and_a_server_names_the_extra(tmp_path):
    (tmp_path / "mcp.py").write_text("raise ImportError('it is not installed')")
    code = """if True:
        from bulkheads import Child, Supervisor, start
        from bulkheads.agents import McpServer
        start(Supervisor("app", [Child("files", McpServer, args={"command": ["false"]})]))
    """
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.stderr.count("-m pip install 'mcp>=") == 1, done.stderr


def test_names_are_valid_and_never_collide():
    parts = ["a", "b", "a-b", "b-c", "c", "a.b", "a_b", "-", "é", "x" * 80, "x" * 81]
    parts.append(offered_name("a", "a.b").removeprefix("a-"))
    names = [offered_name(server, tool) for server in parts for tool in parts]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-zA-Z0-9_-]{1,64}", name) and not name.isidentifier() for name in names)
