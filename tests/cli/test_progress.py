"""`messages`, the bar of `result`, and sends and schedules at set times."""

import contextlib
import os
import subprocess
import sys

import pytest
from support import until
from support.cli import ACTORS, TREE, Project

import bulkheads

SLOW = """
class Slow(Actor):
    @handler
    def work(self, gate: str) -> str:
        self.ctx.progress(3, 8, "[red]pages\\x1b[2J")
        hold(gate)
        return "finished"
"""
SCHEDULED = """
[[children]]
name = "slow"
actor = "actors:Slow"
schedules = [{ kind = "work", payload = ".", cron = "0 0 29 2 *", tz = "Asia/Tokyo" }]
"""


@pytest.fixture(scope="module")
def cli(tmp_path_factory):
    with contextlib.closing(Project(tmp_path_factory.mktemp("progress"))) as project:
        project.write(TREE + SCHEDULED, ACTORS + SLOW).detach()
        yield project


@pytest.mark.slow
def test_a_terminal_gets_a_bar_and_a_pipe_only_the_reply(cli):
    job = cli.json("send", "slow", "work", '"gate"')["id"]
    until(lambda: cli.json("messages", job)["progress"])
    assert "3 of 8 [red]pages" in cli("messages", "--state", "running").stdout
    terminal, far = os.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
    drawing, piped = cli.spawn("result", job, stderr=far, env=environment), cli.spawn("result", job)
    seen = b""
    while b"3 of 8 [red]pages" not in seen:
        seen += os.read(terminal, 4096)
    (cli.folder / "gate").touch()
    assert (drawing.communicate()[0], piped.communicate()) == ("finished\n", ("finished\n", ""))
    assert b"running" in seen and b"\x1b[2J" not in seen
    os.close(terminal)
    os.close(far)


@pytest.mark.slow
def test_messages_are_counted_and_paged_and_timers_show_their_zone(cli):
    ids = [cli.json("send", "keeper", "add", "1", "--at", "2100-01-01T09:00+00:00")["id"] for _ in range(3)]
    assert cli("messages", "--actor", "keeper", "--state", "delayed", "--count").stdout == "3\n"
    first = cli.json("messages", "--kind", "add", "--limit", "2")
    rest = cli.json("messages", "--kind", "add", "--after", first[-1]["position"])
    assert ([each["id"] for each in first + rest], rest[0]["next_try_at"]) == (ids[::-1], 4102477200)
    assert "0 0 29 2 * in Asia/Tokyo" in cli("timers").stdout


def test_the_package_runs_as_the_command_and_knows_its_version():
    done = subprocess.run([sys.executable, "-m", "bulkheads", "--version"], capture_output=True, text=True)
    assert done.stdout.split()[-1] == bulkheads.__version__
