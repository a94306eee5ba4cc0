"""The commands that talk to a running node. They share one daemon."""

import contextlib
import json
import os
import pty

import pytest
from support import until
from support.cli import Project, read_until

import bulkheads


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("cli")).write()) as project:
        project.detach()
        yield project


@pytest.fixture
def node(cli):
    with bulkheads.connect(cli.state_dir) as node:
        node.purge_dead_letters(letter.id for letter in node.dead_letters(limit=10_000))
        yield node


def test_status_is_a_tree_or_an_object_by_name(cli):
    assert [entry["state"] for entry in cli.json("status").values()] == ["running"] * 3
    assert "└─ keeper" in cli("status").stdout
    assert "`- keeper" in cli("status", env={"PYTHONIOENCODING": "ascii"}).stdout


@pytest.mark.parametrize("no_color", ["", "1"])
def test_a_terminal_gets_colour_unless_it_is_refused(cli, no_color):
    ours, theirs = pty.openpty()
    command = cli.spawn("status", stdout=theirs, env=os.environ | {"NO_COLOR": no_color, "TERM": "xterm"})
    assert command.wait() == 0
    assert (b"\x1b[" in os.read(ours, 4096)) == (not no_color)
    os.close(ours)
    os.close(theirs)


def test_a_payload_comes_from_the_line_a_file_or_standard_input(cli):
    (cli.folder / "payload.json").write_text('{"é": [1]}', encoding="utf-16")
    assert cli("call", "--json", "worker", "echo", "-1.5e1").stdout == "-15.0\n"
    assert cli.json("call", "worker", "echo", "@payload.json") == {"é": [1]}
    assert cli("call", "worker", "echo", "-", input='"two\\nlines"').stdout == "two\nlines\n"


def test_a_reply_that_json_lacks_is_still_json(cli):
    expected = {"1": "aGk=", "set": [1, 2], "nan": "NaN", "day": "2024-01-02", "big": 2**70}
    assert cli.json("call", "worker", "exotic") == expected


def test_a_failed_call_gives_the_reason_and_the_remote_traceback(cli):
    error = cli("call", "worker", "fail", '"on purpose"', code=1).stderr
    assert "crashed: ValueError: on purpose" in error
    assert "in fail" in error


def test_send_takes_options_and_result_gives_the_reply(cli, node):
    args = [
        "send",
        "worker",
        "double",
        4,
        "--idempotency-key",
        "-1",
        "--priority",
        "high",
        "--reply-to",
        "worker",
    ]
    message_id = cli(*args).stdout.strip()
    assert node.history.message(message_id).priority == "high"
    assert cli.json(*args) == {"id": message_id}
    assert cli.json("result", message_id) == 8
    until((cli.folder / message_id).exists)


def test_publish_reaches_a_subscriber(cli, node):
    (root,) = node.trace(cli.json("publish", "news.today", "double", 3)["id"])
    assert [node.result(copy.id) for copy in root.children] == [6]


def test_cancel_withdraws_a_delayed_message_or_ends_a_timer(cli, node):
    message_id = cli.json("send", "worker", "echo", "--delay", 1000, "--ttl", 2000)["id"]
    cli("cancel", message_id)
    assert "ended already (cancelled)" in cli.refusal("cancel", message_id)
    timer = node.ref("worker").every(1000, "echo")
    node.flush()
    assert timer in cli("timers").stdout
    cli("cancel", timer)
    assert cli.json("timers") == []


def test_a_paused_actor_keeps_its_mail_until_it_is_resumed(cli, node):
    cli("pause", "worker")
    assert "not cancelled" in cli.refusal("call", "worker", "echo", "--timeout", 0.5)
    cli("resume", "worker")
    assert node.ref("worker").call("double", 1) == 2


def test_restart_keeps_state_unless_it_is_reset_and_events_follow_it(cli, node):
    keeper = node.ref("keeper")
    total = keeper.call("add", 2)
    feed = cli.spawn("events", "-f", "--json", "--name", "keeper", "--kind", "started", "--limit", "1")
    before = json.loads(feed.stdout.readline())
    cli("restart", "keeper")
    assert json.loads(read_until(feed.stdout, "started"))["id"] > before["id"]
    assert keeper.call("add", 0) == total
    cli("restart", "keeper", "--reset-state")
    assert keeper.call("add", 0) == 0


def test_a_dead_letter_is_retried_with_a_corrected_payload(cli, node):
    message_id = node.ref("worker").send("double", "seven")
    node.drain()
    assert "nope" in cli.refusal("dlq", "retry", message_id, "nope")
    assert cli.json("dlq", "retry", message_id, "--payload", "-7") == {"retried": [message_id]}
    assert node.result(message_id) == -14


@pytest.mark.slow
def test_bulk_commands_page_through_all_and_retry_each_letter_once(cli, node):
    ids = [node.ref("worker").send("reject", "no") for _ in range(510)]
    other = node.ref("nobody").send("echo")
    node.drain()
    assert [letter["id"] for letter in cli.json("dlq", "list", "--recipient", "worker")] == ids
    cut = cli("dlq", "list", "--limit", 2, "--json")
    assert (len(json.loads(cut.stdout)), "--limit" in cut.stderr) == (2, True)
    assert cli.json("dlq", "retry", "--reason", "rejected") == {"retried": ids}
    node.drain()
    assert "--all" in cli.refusal("dlq", "purge", code=2)
    assert cli.json("dlq", "purge", "--kind", "reject") == {"purged": 510}
    assert [letter.id for letter in node.dead_letters()] == [other]


def test_replay_takes_another_payload_and_links_to_the_old_message(cli, node):
    old = node.ref("worker").send("double", 1)
    node.flush()
    new = cli("replay", old, "--payload", 5).stdout.strip()
    assert node.result(new) == 10
    assert f"replay of {old}" in cli("trace", new).stdout
    assert "Did you mean 'keeper'?" in cli.refusal("replay", old, "--to", "keper", "--dry-run")


@pytest.mark.parametrize(
    ("args", "code", "said"),
    [
        (["send", "worker", "echo", "{'a': 1}"], 1, "not valid JSON"),
        (["send", "workre", "echo"], 1, "Did you mean 'worker'?"),
        (["call", "workre", "echo"], 1, "Did you mean 'worker'?"),
        (["result", "nope"], 1, "'nope'"),
        (["send", "worker", "echo", "--delya", "1"], 2, "--delay"),
        (["call", "worker", "echo", "--timeout", "nan"], 2, "seconds"),
        (["status", "--state-dir", "elsewhere"], 1, "bulkheads run"),
    ],
)
def test_bad_input_gets_one_line(cli, args, code, said):
    assert said in cli.refusal(*args, code=code)
