"""`run`, `check` and `stop`: starting, signals, detaching and refusals."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest
from support import is_alive, kill, until
from support.cli import ACTORS, TREE, Project, family, read_until

import bulkheads

GATED = TREE + '\n[[children]]\nname = "late"\nactor = "actors:Worker"\nargs = { gate = "gate" }\n'


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Project(tmp_path).write()) as project:
        yield project


@pytest.mark.parametrize(
    ("send", "number"),
    [(os.kill, signal.SIGTERM), (os.killpg, signal.SIGINT)],
    ids=["term-host", "int-group"],
)
@pytest.mark.slow
def test_a_signal_stops_the_node_in_order_and_a_second_does_not_hurry_it(cli, send, number):
    (cli.folder / "slow-stop").touch()
    host = cli.spawn("run", preexec_fn=lambda: signal.signal(number, signal.SIG_DFL))
    assert re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d", read_until(host.stderr, "The tree is up"))
    pids = family(host.pid)
    send(host.pid, number)
    until((cli.folder / "stop-gate.held").exists)
    send(host.pid, number)
    (cli.folder / "stop-gate").touch()
    assert "Traceback" not in host.communicate()[1]
    assert host.returncode == 0
    assert (cli.folder / "worker.stopped").exists()
    assert not any(map(is_alive, pids))


@pytest.mark.parametrize(("flags", "code"), [((), 0), (("--detach",), 1)])
def test_a_signal_stops_a_node_that_is_still_starting(cli, flags, code):
    command = cli.write(GATED + "shutdown_s = 0.1\n").spawn("run", *flags)
    until((cli.folder / "gate.held").exists)
    pids = family(command.pid)
    os.killpg(command.pid, signal.SIGINT)
    assert "Traceback" not in command.communicate()[1]
    assert command.returncode == code
    assert (cli.folder / "worker.stopped").exists()
    assert not any(map(is_alive, pids))


def test_stop_ends_a_foreground_host_that_nobody_has_reaped(cli):
    host = cli.spawn("run")
    read_until(host.stderr, "The tree is up")
    cli("stop")
    assert not is_alive(host.pid)
    assert host.wait() == 0


def test_stop_does_not_wait_for_a_host_that_is_a_service(cli):
    with bulkheads.start(bulkheads.Supervisor("app"), state_dir=cli.state_dir) as node:
        cli("stop")
        assert not is_alive(node.pid)


def test_run_fails_with_the_reason_when_the_root_gives_up(cli):
    host = cli.write("max_restarts = 0\n" + TREE).spawn("run")
    read_until(host.stderr, "The tree is up")
    kill(cli.json("status")["worker"]["pids"][0])
    reason = host.communicate()[1].partition("Error: ")[2]
    assert host.returncode == 1
    assert "worker" in reason


@pytest.mark.slow
def test_a_daemon_lets_go_of_every_pipe_and_keeps_its_files_private(tmp_path):
    folder = tmp_path / ("données 数据 " * 8) / ("long" * 30)
    with contextlib.closing(Project(folder).write()) as cli:
        reading, writing = os.pipe()
        host = cli.detach(folder / "bulkheads.toml", "--fsync", cwd=tmp_path, pass_fds=[writing], umask=0)
        os.close(writing)
        with open(reading) as pipe:
            assert pipe.read() == ""
        assert os.getsid(host) == host
        assert cli.json("--state-dir", cli.state_dir, "call", "worker", "double", 2, cwd=tmp_path) == 4
        assert not any(path.stat().st_mode & 0o077 for path in [cli.state_dir, *cli.state_dir.iterdir()])
        pids = family(host)
        cli("stop", "--state-dir", cli.state_dir, cwd=tmp_path)
        assert not any(map(is_alive, pids))


@pytest.mark.slow
def test_the_log_is_bounded_and_a_second_node_leaves_it_alone(cli):
    cli.detach()
    before = until(lambda: "The tree is up" in (text := cli("logs").stdout) and text)
    assert "connect" in cli.refusal("run", "--detach")
    assert "connect" in cli.refusal("run")
    assert cli("logs").stdout == before
    cli("call", "worker", "shout", 24)
    cli("call", "worker", "fail", '"\\u001b[2J"', code=1)
    cli("stop")
    assert 8 < sum(path.stat().st_size for path in (cli.state_dir / "node.logs").iterdir()) / 2**20 < 14
    assert "ValueError: \\x1b[2J" in cli("logs", "-n", 100).stdout


def test_a_failed_detached_start_gives_the_cause_and_the_output(cli):
    error = cli.write(TREE.replace("Keeper", "Broken"))("run", "--detach", code=1).stderr
    assert "RuntimeError: no database" in error
    assert "last words" in error


def test_a_wrong_file_is_refused_in_one_line_and_leaves_nothing(cli):
    assert cli.json("check")["actors"] == ["worker", "keeper"]
    cli.write(TREE.replace("max_attempts", "max_atempts"))
    assert "Did you mean 'max_attempts'?" in cli.refusal("check")
    assert "Did you mean 'max_attempts'?" in cli.refusal("run", "--detach")
    assert "absent.toml" in cli.refusal("run", "absent.toml")
    assert not cli.state_dir.exists()


def test_state_that_keeps_a_node_from_starting_can_be_reset_while_it_is_down(cli):
    cli.detach()
    assert cli.json("call", "keeper", "add", 5) == 5
    cli("stop")
    assert "bulkheads run" in cli.refusal("restart", "keeper")
    cli.write(actors=ACTORS.replace("total: int = 0", "total: list[int] = []"))
    assert "state" in cli("run", "--detach", code=1).stderr
    cli("restart", "keeper", "--reset-state")
    cli.detach()
    cli("stop")


def test_the_module_runs_as_the_command_and_help_imports_no_subcommand():
    command = [sys.executable, "-v", "-m", "bulkheads.cli", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "dlq" in done.stdout
    assert not re.search(r"import '(rich|anthropic|bulkheads\.cli\.(demo|bench|chaos|serve))'", done.stderr)
