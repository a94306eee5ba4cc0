"""What an operator does first: start a project, see what is stuck, and see where."""

import json
import os
import pty
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support import kill, until
from support.cli import ACTORS, COMMAND, TREE, Project, read_until

STUCK = """
class Stuck(Actor):
    @handler
    def wait_at_gate(self, path: str) -> str:
        hold(path)
        return "through"

    @handler
    async def wait_a_little(self) -> int:
        import asyncio
        turns = 0
        sleeping = asyncio.ensure_future(self.ctx.asleep(0.05))
        while not sleeping.done():
            turns += await asyncio.sleep(0, 1)
        assert (await self.ctx.astatus("keys")).running == 1
        return turns
"""
MORE = """
[[children]]
name = "stuck"
actor = "actors:Stuck"

[[children]]
name = "pool"
actor = "actors:Stuck"
replicas = 2

[[children]]
name = "keys"
actor = "actors:Stuck"
keyed = true

[[children]]
name = "shared"
actor = "actors:Stuck"
keyed = true
max_live = 1
concurrency = 2

[[children]]
name = "limited"
actor = "actors:Stuck"
key_rate_limit = 1
rate_period_s = 600
"""


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("operating")).write(TREE + MORE, ACTORS + STUCK)
    project.detach()
    yield project
    project.close()


@pytest.mark.slow
def test_status_and_stack_show_what_is_stuck_and_leave_it_be(cli):
    held, behind = (cli("send", "stuck", "wait_at_gate", '"gate"').stdout.strip() for _ in range(2))
    until((cli.folder / "gate.held").exists)
    status = cli.json("status")["stuck"]
    assert [(work["message_id"], work["kind"]) for work in status["handling"]] == [(held, "wait_at_gate")]
    assert status["oldest_wait_s"] > 0 and status["handling"][0]["for_s"] > 0
    row = next(line for line in cli("status").stdout.splitlines() if "stuck" in line)
    assert re.search(r"[\d.]+s +wait_at_gate [\d.]+s", row)
    assert re.search("in wait_at_gate", cli("stack", "stuck").stdout)
    until(lambda: held in cli("status").stdout)
    doomed = cli("send", "worker", "reject", '"no"').stdout.strip()
    until(lambda: "ended after" in cli("trace", doomed).stdout)
    (cli.folder / "gate").touch()
    assert cli("result", behind).stdout == "through\n"
    after = cli.json("status")["stuck"]
    assert (after["pids"], after["handling"], after["oldest_wait_s"]) == (status["pids"], [], None)


def test_status_lists_each_running_message_and_names_the_limits(cli):
    ids = [cli("send", f"shared/{key}", "wait_at_gate", '"shared"').stdout.strip() for key in "abc"]
    for host in "aba":
        cli("send", "limited", "wait_at_gate", '"."', "--rate-key", host)
    until(lambda: cli.json("status")["limited"]["handled"] == 2)
    shown = cli("status", "--running").stdout
    assert [each in shown for each in ids] == [True, True, False]
    assert "shared: 1 of its keys wait for a process: max_live = 1 and concurrency = 2" in shown
    assert "limited: 1 of its messages wait for key_rate_limit = 1 in 600 s." in shown
    (cli.folder / "shared").touch()
    assert cli("result", ids[2]).stdout == "through\n"


def test_a_pool_has_a_stack_for_each_replica_and_a_frozen_one_says_so(cli):
    pids = cli.json("status")["pool"]["pids"]
    kill(pids[0], signal.SIGSTOP)
    try:
        frozen, live = until(lambda: (found := cli.json("stack", "pool"))[0]["problem"] and found)
    finally:
        kill(pids[0], signal.SIGCONT)
    assert [frozen["pid"], live["pid"]] == pids
    assert "stopped" in frozen["problem"].lower() and live["text"] and not live["problem"]


def test_stack_says_why_there_is_none(cli):
    assert "Did you mean 'stuck'" in cli.refusal("stack", "stuk")
    assert "has no process" in cli.refusal("stack", "keys/asleep")
    assert cli.json("call", "keys/awake", "wait_a_little") > 1
    assert cli.json("stack", "keys/awake")[0]["actor"] == "keys/awake"


def test_watch_redraws_a_terminal_and_gives_it_back(cli):
    ours, theirs = pty.openpty()
    command = cli.spawn("status", "--watch", "--every", "0.05", stdout=theirs)
    seen = b""
    while seen.count(b"keeper") < 2:
        seen += os.read(ours, 65_536)
    command.send_signal(signal.SIGINT)
    while b"\x1b[?1049l" not in seen:
        seen += os.read(ours, 65_536)
    assert command.wait() == 130 and seen.count(b"\x1b[H") >= 2
    os.close(ours)
    os.close(theirs)


@pytest.mark.slow
def test_watch_says_when_there_is_no_node_or_it_does_not_answer(tmp_path):
    project = Project(tmp_path).write()
    try:
        watch = project.spawn("status", "--watch", "--every", "0.05")
        read_until(watch.stdout, "No node is running")
        project.detach()
        read_until(watch.stdout, "keeper")
        pid = json.loads((project.state_dir / "node.json").read_text())["supervisor_pid"]
        kill(pid, signal.SIGSTOP)
        read_until(watch.stdout, f"(pid {pid}) does not answer")
        kill(pid, signal.SIGCONT)
        read_until(watch.stdout, "keeper")
    finally:
        project.close()


def test_names_are_completed_from_the_node(cli):
    def complete(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        return cli(env={"_BULKHEADS_COMPLETE": "bash_complete", **words}).stdout.split()

    assert complete("bulkheads sta") == ["plain,status", "plain,stack", "plain,state"]
    assert complete("bulkheads stack ke") == ["plain,keeper", "plain,keys"]
    assert complete("bulkheads --state-dir nowhere call ke") == []


@pytest.mark.skipif(not shutil.which("bash"), reason="bash is not installed")
def test_the_completion_script_works_in_bash(cli):
    script = (
        'eval "$(bulkheads completion bash)"; COMP_WORDS=(bulkheads rel); COMP_CWORD=1; '
        '_bulkheads_completion bulkheads; echo "${COMPREPLY[@]}"'
    )
    path = os.pathsep.join([str(Path(COMMAND).parent), os.environ["PATH"]])
    done = subprocess.run(["bash", "-c", script], capture_output=True, env=os.environ | {"PATH": path})
    assert done.stdout == b"reload\n"


def test_init_writes_a_project_that_does_what_it_says(tmp_path):
    project = Project(tmp_path)
    assert "bulkheads run --detach" in project("init").stdout
    try:
        project.detach()
        watch = project.spawn("status", "--watch", "--json", "--every", "0.05")
        assert (
            project("call", "reader", "read", '{"title": "t", "text": "hello hello world"}').stdout == "3\n"
        )
        assert project.json("call", "tally", "top", "1") == {"hello": 2}
        assert json.loads(read_until(watch.stdout, "tally"))["reader"]["state"] == "running"
        project("stop")
        read_until(watch.stdout, "null")
    finally:
        project.close()
    tests = subprocess.run(
        [sys.executable, "-m", "pytest", "-q"], cwd=tmp_path, capture_output=True, text=True
    )
    assert "2 passed" in tests.stdout, tests.stdout

    (tmp_path / "actors.py").write_text("mine")
    (tmp_path / "bulkheads.toml").unlink()
    assert "actors.py exists" in project.refusal("init")
    assert (tmp_path / "actors.py").read_text() == "mine" and not (tmp_path / "bulkheads.toml").exists()
