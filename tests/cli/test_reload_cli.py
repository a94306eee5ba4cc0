"""`reload`, SIGHUP and `run --watch`."""

import contextlib
import fcntl
import os
import signal
import termios

import pytest
from support import is_alive, kill, until
from support.cli import ACTORS, TREE, Project, family, read_until

from bulkheads.cli import watch

KEYED = TREE + '\n[[children]]\nname = "chat"\nactor = "actors:Keeper"\nkeyed = true\n'


@pytest.fixture
def cli(tmp_path):
    with contextlib.closing(Project(tmp_path).write(KEYED)) as project:
        yield project


def multiply(cli, factor):
    (cli.folder / "actors.py").write_text(ACTORS.replace("2 * number", f"{factor} * number"))


@pytest.mark.slow
def test_a_detached_node_reloads_on_the_command_and_on_sighup(cli):
    host = cli.detach()
    assert cli.json("call", "chat/Ann Lee", "add", 2) == 2
    multiply(cli, "(")
    assert "SyntaxError" in cli("reload", code=1).stderr
    multiply(cli, 3)
    cli("reload")
    assert cli.json("call", "worker", "double", 1) == 3
    multiply(cli, 4)
    kill(host, signal.SIGHUP)
    until(lambda: cli("logs").stdout.count("runs the new code") == 2)
    assert cli.json("call", "worker", "double", 1) == 4
    assert cli.json("call", "chat/Ann%20Lee", "add", 2) == 4


@pytest.mark.slow
def test_sighup_reloads_a_foreground_node_and_a_closed_terminal_stops_it(cli):
    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)

    window, terminal = os.openpty()
    host = cli.spawn("run", stdin=terminal, preexec_fn=take_terminal)
    os.close(terminal)
    read_until(host.stderr, "The tree is up")
    kill(host.pid, signal.SIGHUP)
    read_until(host.stderr, "runs the new code")
    pids = family(host.pid)
    os.close(window)
    assert "Stopped by SIGHUP" in host.communicate(timeout=60)[1]
    assert not any(map(is_alive, pids))


@pytest.mark.slow
def test_watching_goes_on_after_a_failed_reload(cli):
    host = cli.spawn("run", "--watch")
    read_until(host.stderr, "The tree is up")
    multiply(cli, "(")
    assert "actors.py" in read_until(host.stderr, "Reloading")
    assert "SyntaxError" in read_until(host.stderr, "the old code still serves")
    multiply(cli, 3)
    read_until(host.stderr, "runs the new code")
    assert cli.json("call", "worker", "double", 1) == 3
    (cli.folder / "bulkheads.toml").write_text(TREE)
    read_until(host.stderr, "runs the new code")
    assert "chat" not in cli.json("status")


def test_only_the_projects_own_files_are_watched_and_only_once_they_settle(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_PAUSE_S", 0)
    monkeypatch.setattr(watch, "_PAUSE_PER_SCAN", 0)

    def write(name, text=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
        return watcher.changed()

    watcher = watch.Watcher(tmp_path / "tree.toml", tmp_path / "state")
    ignored = ["env/pyvenv.cfg", "env/lib/a.py", ".git/a.py", ".#a.py", "state/workspaces/a.py", "notes.txt"]
    assert [*map(write, ignored), watcher.changed()] == [None] * 7
    assert [write("deep/a.py", "x" * size) for size in range(3)] == [None] * 3
    assert [watcher.changed(), watcher.changed()] == ["deep/a.py", None]
    (tmp_path / "deep/a.py").unlink()
    assert [watcher.changed(), watcher.changed()] == [None, "deep/a.py"]
