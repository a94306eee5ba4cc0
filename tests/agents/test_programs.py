"""`Program`, with small programs of the tests' own."""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from support import is_alive, kill, note, notes, pid_of, until, wait_for_file
from support.cli import Project

from bulkheads import CallFailed, Child, InvalidSpec, Sandbox, Supervisor, start
from bulkheads.agents import Program, run_program
from bulkheads.runtime.sandbox import landlock

PYTHON = [sys.executable, "-I", "-S", "-c"]
ECHO = "import sys; sys.stdout.buffer.write(sys.stdin.buffer.read())"
ARGUMENTS = "import json, sys; print(json.dumps([sys.argv[1:], sys.stdin.read()]))"
SCRIPT = [*PYTHON, "import os, signal, sys, time; exec(sys.stdin.read())"]
"""Runs its task, so that one child can play many programs."""

FAMILY = """
def leave(setsid):
    ready, tell = os.pipe()
    if not (pid := os.fork()):
        if setsid:
            os.setsid()
        below = os.fork()
        if below:
            os.write(tell, b"%d" % below)
        os.execve("/bin/sleep", ["sleep", "100"], {{}})
    return [pid, int(os.read(ready, 20))]
with open({path!r}, "a") as file:
    print(os.getpid(), *leave(False), *leave(True), file=file)
time.sleep({then_s})
"""

can_confine = pytest.mark.skipif(
    sys.platform != "linux" or landlock.version() < 6, reason="a sandbox needs Linux 6.12 with Landlock"
)


def program(name, command=SCRIPT, args=None, **settings):
    return Child(name, Program, args={"command": command} | (args or {}), **{"max_attempts": 1} | settings)


@pytest.fixture(scope="module")
def node():
    children = [
        program("stdin", [*PYTHON, ECHO], {"max_output_bytes": 2**24}),
        program("argument", [*PYTHON, ARGUMENTS, "{task}", "--also={task}"]),
        program("dashes", [*PYTHON, ARGUMENTS, "--", "{task}"]),
        program("deaf", [*PYTHON, "print('done')"]),
        program("script", args={"max_output_bytes": 1000}),
        program("retried", max_attempts=3, retry_backoff_s=0.001),
        program("lenient", args={"ok_codes": [0, 1]}),
        program("any", args={"ok_codes": []}),
        program("hasty", args={"max_output_bytes": 1000}, handler_timeout_s=3),
        program("memory", max_memory_mb=100),
        program("cpu", max_cpu_s=1),
    ]
    with start(Supervisor("root", children, max_restarts=None)) as node:
        yield node


def ask(node, name, task):
    return node.ref(name).call(Program.run, task, timeout_s=60)


def failure(node, name, task):
    with pytest.raises(CallFailed) as caught:
        ask(node, name, task)
    return caught.value


def family(path):
    pids = [int(pid) for pid in until(lambda: notes(path))[0].split()]
    assert len(pids) == 5
    return pids


def test_a_task_on_stdin_arrives_as_it_is(node):
    for task in ["", "-rf", "a\0b", "$(id) `id`; * 'é' \"\n", "x" * 5_000_000]:
        assert ask(node, "stdin", task).stdout == task
    assert json.loads(ask(node, "stdin", {"goal": [1]}).stdout) == {"goal": [1]}
    assert ask(node, "stdin", b"a\xff").stdout == "a\ufffd"


def test_a_task_in_an_argument_is_one_word_and_no_shell_sees_it(node, tmp_path):
    task = f"a b; touch {tmp_path}/x $(touch {tmp_path}/y) * {{task}} 'é\n"
    assert json.loads(ask(node, "argument", task).stdout) == [[task, f"--also={task}"], ""]
    assert not list(tmp_path.iterdir())
    assert json.loads(ask(node, "dashes", "--help").stdout)[0] == ["--", "--help"]


@pytest.mark.parametrize(
    ("task", "mend"),
    [("--help", 'Put "--" before'), ("a\0b", "on stdin"), ("x" * 3_000_000, "on stdin")],
    ids=["dash", "nul", "huge"],
)
def test_a_task_that_cannot_be_an_argument_is_refused(node, task, mend):
    error = failure(node, "argument", task)
    assert (error.reason, mend in str(error)) == ("invalid_payload", True)


def test_a_program_need_not_read_its_task(node):
    assert ask(node, "deaf", "x" * 5_000_000).stdout == "done\n"


def test_exit_codes_and_signals(node):
    error = failure(node, "script", "print('why', file=sys.stderr); sys.exit(3)")
    assert (error.reason, "exited with 3.\nwhy" in str(error)) == ("exit_code", True)
    assert "killed by SIGTERM" in str(failure(node, "script", "signal.raise_signal(signal.SIGTERM)"))
    output = ask(node, "lenient", "print('out'); sys.exit('err')")
    assert (output.exit_code, output.stdout, output.stderr) == (1, "out\n", "err\n")
    assert failure(node, "lenient", "sys.exit(2)").reason == "exit_code"
    assert ask(node, "any", "signal.raise_signal(signal.SIGKILL)").exit_code == -9


def test_a_failure_is_tried_again_without_a_restart(node, tmp_path):
    task = "f = open({!r}, 'a'); print(file=f); sys.exit(f.tell() < {})"
    assert ask(node, "retried", task.format(str(tmp_path / "a"), 3)).exit_code == 0
    assert failure(node, "retried", task.format(str(tmp_path / "b"), 4)).reason == "exit_code"
    assert [len(notes(tmp_path / name)) for name in "ab"] == [3, 3]
    assert node.status()["retried"].restarts == 0


def test_of_long_output_both_ends_are_kept(node):
    output = ask(node, "script", "print('first', 'x' * 20_000_000, 'last')")
    assert output.truncated
    assert (output.stdout[:5], output.stdout[-5:]) == ("first", "last\n")
    assert "19,999,012 bytes left out" in output.stdout
    assert len(output.stdout) < 1100


def test_nothing_is_left_after_a_success(node, tmp_path):
    actor = pid_of(node, "script")
    ask(node, "script", FAMILY.format(path=str(tmp_path / "pids"), then_s=0))
    assert not any(Path(f"/proc/{pid}").exists() for pid in family(tmp_path / "pids"))
    assert pid_of(node, "script") == actor


@pytest.mark.slow
def test_a_deadline_ends_endless_output_and_leaves_nothing(node, tmp_path):
    task = FAMILY.format(path=str(tmp_path / "pids"), then_s=0) + "while True: print('more ' * 1000)"
    error = failure(node, "hasty", task)
    assert (error.reason, "handler_timeout_s" in str(error)) == ("timeout", True)
    assert len(str(error)) < 5000
    assert not any(map(is_alive, family(tmp_path / "pids")))


@pytest.mark.parametrize("how", ["cancelled", "interrupted"])
def test_nothing_is_left_after_a_cancel_or_a_kill(node, tmp_path, how):
    reply = node.ref("script").submit("run", FAMILY.format(path=str(tmp_path / "pids"), then_s=100))
    pids = family(tmp_path / "pids")
    assert all(map(is_alive, pids))
    node.cancel(reply.message_id) if how == "cancelled" else kill(pid_of(node, "script"))
    assert reply.exception(60).reason == how
    until(lambda: not any(map(is_alive, pids)))


def test_a_daemon_that_ends_is_reaped_while_the_program_runs(node):
    task = """
ready, tell = os.pipe()
if not os.fork():
    if pid := os.fork():
        os.write(tell, b"%d" % pid)
    os._exit(0)
daemon = int(os.read(ready, 20))
while os.path.exists(f"/proc/{daemon}"):
    time.sleep(0.01)
"""
    assert ask(node, "script", task).exit_code == 0


def test_the_limits_of_the_child_hold_for_its_program(node):
    assert "max_memory_mb=100" in str(failure(node, "memory", "held = b'x' * 200_000_000; time.sleep(100)"))
    error = failure(node, "cpu", "while True: pass")
    assert (error.reason, "max_cpu_s" in str(error)) == ("timeout", True)
    limit = "import resource; print(resource.getrlimit(resource.RLIMIT_CPU))"
    assert ask(node, "cpu", limit).stdout == "(1, 2)\n"


def test_a_program_that_has_gone_is_a_dead_letter(node, tmp_path):
    (path := tmp_path / "tool").touch(0o755)
    node.start_child("root", program("gone", [str(path)], max_attempts=3))
    path.unlink()
    assert failure(node, "gone", "").reason == "cannot_run"


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ({"command": "ls -l"}, r"\['ls', '-l'\]"),
        ({"command": []}, "command"),
        ({"command": ["ls", "a\0"]}, "command.1"),
        ({"command": ["no-such-program-here"]}, "not found"),
        ({"command": ["{task}"]}, "not found"),
        ({"command": ["ls"], "ok_codes": 0}, "ok_codes"),
        ({"command": ["ls"], "max_output_bytes": 2**30}, "max_output_bytes"),
    ],
)
def test_wrong_args_are_refused(args, text):
    with pytest.raises(InvalidSpec, match=text):
        Program(**args)


def test_run_program_reports_a_timeout(tmp_path):
    assert run_program([*PYTHON, "import time; time.sleep(100)"], timeout_s=0.05).timed_out
    assert run_program(["pwd"], cwd=tmp_path).stdout.strip() == os.path.realpath(tmp_path)
    with pytest.raises(TypeError, match="No shell"):
        run_program("ls -l")


@can_confine
def test_a_sandbox_confines_the_program_and_nothing_is_left(run, tmp_path, monkeypatch):
    (out := tmp_path / "out").mkdir()
    (tmp_path / "private").write_text("text")
    monkeypatch.setenv("WITHHELD", "dummy")
    node = run(program("confined", sandbox=Sandbox(write=[out]), max_cpu_s=20))
    assert ask(node, "confined", "print(os.environ.get('WITHHELD'))").stdout == "None\n"
    assert "PermissionError" in str(failure(node, "confined", f"open({str(tmp_path / 'private')!r})"))
    ask(node, "confined", FAMILY.format(path=str(out / "pids"), then_s=0))
    assert not any(map(is_alive, family(out / "pids")))


def test_several_kinds_run_side_by_side_from_toml_alone(tmp_path):
    commands = {"coder": SCRIPT, "checker": SCRIPT, "shout": ["tr", "a-z", "A-Z"]}
    entry = '[[children]]\nname = "{}"\nactor = "bulkheads.agents:Program"\nargs = {{ command = {} }}\n'
    tree = 'name = "tools"\n' + "".join(entry.format(name, json.dumps(c)) for name, c in commands.items())
    project = Project(tmp_path).write(tree, "")
    try:
        project.detach()
        for name in ("coder", "checker"):
            project("send", name, "run", json.dumps(f"open({name!r}, 'w'); time.sleep(100)"))
        until(lambda: (tmp_path / "coder").exists() and (tmp_path / "checker").exists())
        assert project.json("call", "shout", "run", '"hi"')["stdout"] == "HI"
        shown = {name: (row["running"], row["handled"]) for name, row in project.json("status").items()}
        assert [shown[name] for name in commands] == [(1, 0), (1, 0), (0, 1)]
    finally:
        project.close()


class Sociable(Program):
    """A thread of its own starts a process while the program runs."""

    def __init__(self, folder: str):
        super().__init__(
            command=["sh", "-c", f"cd {folder}; touch begun; until [ -e pid ]; do sleep 0.01; done"]
        )
        threading.Thread(target=self.start_own, args=[Path(folder)], daemon=True).start()

    def start_own(self, folder):
        wait_for_file(folder / "begun")
        self.own = subprocess.Popen(["sleep", "60"], start_new_session=True)
        note(folder / "pid", self.own.pid)


def test_it_kills_only_what_its_program_started(run, tmp_path):
    node = run(Child("a", Sociable, args={"folder": str(tmp_path)}))
    node.ref("a").call("run", "")
    assert is_alive(int(*until(lambda: notes(tmp_path / "pid"))))
