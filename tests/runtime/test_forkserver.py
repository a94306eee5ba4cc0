"""The fork server, `launch` and `processes`, with a real worker that runs what a test sends it."""

from __future__ import annotations

import fcntl
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path

import pytest
from support import is_alive, until
from support.forkserver import (
    DAEMON,
    FORKED_DAEMON,
    METHODS,
    SLEEPER,
    WAIT_S,
    Puppet,
    Rig,
    await_death,
    open_rig,
)

from bulkheads.protocols.control_frames import Exited, Fork, Frozen, Kill, Signal
from bulkheads.protocols.specs import Child
from bulkheads.runtime.system import processes
from bulkheads.runtime.system.launch import needs_exec

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prctl")


@pytest.fixture
def idle_rig() -> Iterator[Rig]:
    with open_rig() as rig:
        yield rig


@pytest.fixture
def rig(idle_rig: Rig) -> Rig:
    idle_rig.start()
    return idle_rig


@METHODS
def test_an_exit_reports_the_code_the_cursor_and_the_end_of_stderr(rig: Rig, method: str) -> None:
    actor = rig.fork(start_method=method)
    actor.run("os.lseek(cursor_fd, 2**40 + 1, 0); os.write(2, b'x' * 20_000 + b'last \\xff words')")
    actor.sock.close()
    exited = rig.expect(Exited, "a")
    assert (exited.code, exited.cursor, exited.cause) == (7, 2**40 + 1, None)
    assert exited.stderr.endswith("xlast \ufffd words")
    assert len(exited.stderr) < 10_000


@pytest.mark.parametrize(
    ("code", "status", "said"),
    [("sys.exit(3)", 3, ""), ("sys.exit()", 0, ""), ("sys.exit('why')", 1, "why"), ("1 / 0", 1, "Zero")],
)
def test_an_actor_never_falls_back_into_the_fork_server(rig: Rig, code: str, status: int, said: str) -> None:
    rig.fork().begin(code)
    exited = rig.expect(Exited, "a")
    assert exited.code == status
    assert said in exited.stderr


@METHODS
def test_a_segfault_leaves_its_stack(rig: Rig, method: str) -> None:
    rig.fork(start_method=method).begin("import ctypes\ndef culprit(): ctypes.string_at(0)\nculprit()")
    exited = rig.expect(Exited, "a")
    assert processes.describe_exit(exited.code) == "SIGSEGV"
    assert "in culprit" in exited.stack
    assert "forkserver" not in exited.stack


@METHODS
def test_a_kill_gets_the_stack_of_an_actor_that_holds_the_gil(rig: Rig, method: str) -> None:
    rig.fork(start_method=method).run("def culprit(): sock.send(b'0'); sum(range(10**14))\nculprit()")
    exited = rig.kill(with_stack=True)
    assert exited.code in (-signal.SIGUSR2, -signal.SIGKILL)
    assert "in culprit" in exited.stack


def test_an_actor_that_gives_no_stack_is_killed_all_the_same(rig: Rig) -> None:
    rig.fork().run("import signal; signal.signal(signal.SIGUSR2, signal.SIG_IGN)")
    assert rig.kill(with_stack=True).code == -signal.SIGKILL


@METHODS
def test_a_signal_sent_right_behind_the_fork_is_not_lost(rig: Rig, method: str) -> None:
    rig.request("a", start_method=method)
    rig.channel.send(Signal("a", "SIGTERM"))
    rig.request("b", start_method=method)
    assert rig.kill("b", with_stack=True).code in (-signal.SIGUSR2, -signal.SIGKILL)
    assert rig.expect(Exited, "a").code == -signal.SIGTERM


def test_stopping_and_continuing_are_reported(rig: Rig) -> None:
    rig.fork()
    for name, frozen in [("SIGSTOP", True), ("SIGCONT", False), ("SIGSTOP", True)]:
        rig.channel.send(Signal("a", name))
        assert rig.expect(Frozen, "a").frozen is frozen
    assert rig.kill(with_stack=True).code == -signal.SIGKILL


def test_requests_that_make_no_sense_harm_nobody(rig: Rig) -> None:
    actor = rig.fork()
    for note in [Kill("gone", True), Signal("gone", "SIGKILL"), Signal("a", "SIGNOPE"), Fork("b", b"junk")]:
        rig.channel.send(note)
    assert "could not be made" in rig.expect(Exited, "b").cause.text
    assert actor.value("1") == 1


def test_running_out_of_descriptors_fails_only_the_new_actor(rig: Rig) -> None:
    import resource

    rig.fork()
    held = os.listdir(f"/proc/{rig.server.pid}/fd")
    limits = resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE, (max(map(int, held)) + 2, limits[1]))
    rig.request("b")
    assert "Too many open files" in rig.expect(Exited, "b").cause.text
    assert os.listdir(f"/proc/{rig.server.pid}/fd") == held
    resource.prlimit(rig.server.pid, resource.RLIMIT_NOFILE, limits)
    assert rig.fork("c").value("process") == "c"


@METHODS
def test_an_actor_starts_clean(idle_rig: Rig, method: str) -> None:
    with open(idle_rig.directory / "lock", "w") as lock:
        idle_rig.start(keep_fds=[lock.fileno()])
    idle_rig.fork("neighbour")
    actor = idle_rig.fork(start_method=method)
    assert actor.value("os.environ['BULKHEADS_ACTOR'], os.getsid(0)") == ("a", actor.pid)
    assert actor.value("sys.argv, sys.path[0]") == (["host", "--flag"], str(idle_rig.directory))
    assert actor.value("__import__('resource').getrlimit(7)[0]") == 500
    assert len(os.listdir(f"/proc/{actor.pid}/fd")) == 7  # the standard three, log, cursor, stack and socket
    assert "SigBlk:\t0000000000000000" in Path(f"/proc/{actor.pid}/status").read_text()
    assert actor.value("subprocess.check_output(['ls', '/proc/self/fd'], close_fds=False)") == b"0\n1\n2\n3\n"


def test_the_spec_shapes_the_process(rig: Rig) -> None:
    actor = rig.fork(env={"COLOUR": "red"}, cwd=rig.directory / "site", nice=3, max_open_files=40)
    assert processes.variable_of(actor.pid, "COLOUR") == "red"
    assert actor.value("os.path.basename(os.getcwd()), os.nice(0)") == ("site", min(19, os.nice(0) + 3))
    assert actor.value("__import__('resource').getrlimit(7)") == (40, 40)


def test_only_what_must_precede_an_import_needs_exec() -> None:
    assert not needs_exec(Child("a", "m:C", nice=1, max_open_files=50))
    for settings in [{"env": {"A": "b"}}, {"cwd": "/"}, {"start_method": "exec"}]:
        assert needs_exec(Child("a", "m:C", **settings))


def test_a_missing_directory_is_named(rig: Rig) -> None:
    rig.request("a", cwd=rig.directory / "missing")
    exited = rig.expect(Exited, "a")
    assert exited.code == 1
    assert "missing': No such file or directory" in exited.stderr


def test_what_imports_set_up_reaches_actors_and_outlives_them(idle_rig: Rig) -> None:
    (idle_rig.directory / "quits.py").write_text("raise SystemExit(2)")
    (idle_rig.directory / "good.py").write_text(
        "import random, signal, subprocess\n"
        "file = open(__file__)\n"
        "helper = subprocess.Popen(['sleep', '600'], start_new_session=True).pid\n"
        "signal.signal(signal.SIGHUP, print)\n"
        "class Good: pass"
    )
    idle_rig.start("quits:Quits", "absent:Absent", "good:Good")
    first, second = idle_rig.fork("a"), idle_rig.fork("b")
    for actor in (first, second):
        actor.run("good = sys.modules['good']")
    assert first.value("good.file.read(6), good.signal.getsignal(1) is print") == ("import", True)
    assert first.value("good.random.random()") != second.value("good.random.random()")
    helper = first.value("good.helper")
    idle_rig.kill("a")
    assert is_alive(helper)
    idle_rig.stop()
    assert not is_alive(helper)


def start_subprocesses(actor: Puppet) -> list[int]:
    return [
        actor.value(SLEEPER.format("")),
        actor.value(SLEEPER.format("start_new_session=True")),
        actor.value(DAEMON.format("")),
        actor.value(DAEMON.format("setsid")),
        actor.value(DAEMON.format("env -i setsid")),
        actor.run(FORKED_DAEMON.format("")),
    ]


@METHODS
def test_subprocesses_die_with_their_own_actor_and_before_the_report(rig: Rig, method: str) -> None:
    theirs = start_subprocesses(rig.fork("neighbour", start_method=method))
    ours = start_subprocesses(rig.fork(start_method=method))
    rig.kill()
    assert not any(map(is_alive, ours))
    assert all(map(is_alive, theirs))


def test_a_subprocess_without_a_brand_is_known_by_its_marker_or_its_age(rig: Rig) -> None:
    def unbranded_daemons(actor: Puppet) -> list[int]:
        actor.run("import resource; resource.setrlimit(10, (resource.getrlimit(10)[1],) * 2)")
        pids = [actor.value(DAEMON.format(prefix)) for prefix in ("setsid", "env -i setsid")]
        until(lambda: all(processes.read_proc(pid, "comm") == b"sleep\n" for pid in pids))
        return pids

    theirs = unbranded_daemons(rig.fork("older"))
    marked, unmarked = unbranded_daemons(rig.fork())
    rig.kill()
    assert not is_alive(marked)
    assert all(map(is_alive, theirs))
    rig.kill("older")
    assert not any(map(is_alive, [unmarked, *theirs]))


def test_a_deep_chain_of_sessions_is_gone_before_the_report(rig: Rig) -> None:
    actor = rig.fork()
    actor.run("""
        for _ in range(20):
            if os.fork():
                time.sleep(600)
            os.setsid()
    """)
    chain = processes.descendants_of(actor.pid)
    assert len(chain) == 20
    rig.kill()
    assert not any(map(is_alive, chain))


def test_the_end_of_the_channel_ends_everything_and_frees_the_lock(idle_rig: Rig) -> None:
    with open(idle_rig.directory / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        idle_rig.start(keep_fds=[lock.fileno()])
    actor = idle_rig.fork()
    pids = [actor.pid, *start_subprocesses(actor)]
    with open(idle_rig.directory / "lock") as lock:
        with pytest.raises(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        idle_rig.stop()
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    assert idle_rig.server.returncode == 0
    assert not any(map(is_alive, pids))


@METHODS
def test_actors_die_with_the_fork_server(rig: Rig, method: str) -> None:
    actor = rig.fork(start_method=method)
    rig.server.kill()
    await_death(actor.pid)
    assert rig.channel.wait(WAIT_S) == []
    assert rig.channel.closed


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_polite_signals_end_actors_but_not_the_fork_server(rig: Rig, number: int) -> None:
    rig.server.send_signal(number)
    os.kill(rig.fork().pid, number)
    assert rig.expect(Exited, "a").code == -number


PARENT = """
    import os, signal
    from bulkheads.protocols.control_frames import *
    from bulkheads.runtime.system.channel import Channel
    from bulkheads.runtime.system.launch import launch
    output = os.dup(1)
    os.dup2(2, 1)
    server, sock = launch("bulkheads.runtime.forkserver")
    os.write(output, b"%d" % server.pid)
    channel = Channel(sock, FromForkServer)
    home = os.environb[b"HOME"]
"""


def test_a_stopped_fork_server_wakes_to_clean_up_after_its_parent(idle_rig: Rig) -> None:
    ending = """
    channel.send(Preload(Imports([], [], {}), [], b"", 500))
    channel.wait(None)
    server.send_signal(signal.SIGSTOP)
    os.waitpid(server.pid, os.WUNTRACED)
    os._exit(0)
    """
    await_death(int(idle_rig.python(PARENT + ending, HOME=str(idle_rig.directory))))


def test_a_fork_server_stuck_in_an_import_dies_with_its_parent(idle_rig: Rig) -> None:
    os.mkfifo(idle_rig.directory / "fifo")
    (idle_rig.directory / "stuck.py").write_text(
        "import os, time; open(os.environ['HOME'] + '/fifo', 'w'); time.sleep(600)"
    )
    ending = """
    channel.send(Preload(Imports([home], [], {}), ["stuck:Stuck"], b"", 500))
    open(home + b"/fifo")
    os._exit(0)
    """
    await_death(int(idle_rig.python(PARENT + ending, HOME=str(idle_rig.directory))))


@pytest.mark.parametrize("kind", ["pipe", "socket", "terminal"])
def test_a_stuck_reader_of_stderr_holds_up_nobody(idle_rig: Rig, kind: str) -> None:
    make = {"pipe": os.pipe, "terminal": os.openpty}.get(kind)
    reader, writer = make() if make else (sock.detach() for sock in socket.socketpair())
    idle_rig.stack.callback(os.close, reader)
    saved = os.dup(2)
    os.dup2(writer, 2)
    try:
        idle_rig.start()
        assert os.get_blocking(2)
    finally:
        os.dup2(saved, 2)
        os.close(saved)
        os.close(writer)
    idle_rig.fork().run("sys.stderr.write('first' + 'x' * 5_000_000 + 'last\\n')")
    assert idle_rig.kill().stderr.endswith("last\n")
    forwarded = b""
    while b"that nobody read" not in forwarded[-100:]:
        forwarded += os.read(reader, 1 << 20)
    assert forwarded.startswith(b"first")
    assert len(forwarded) < 2_000_000


HOG = "hoard = b'x' * (80 << 20)"


@pytest.mark.parametrize(
    "code",
    [
        HOG,
        f"{HOG}; os.fork() or time.sleep(600)",
        f'subprocess.run([sys.executable, "-c", "{HOG}; import time; time.sleep(600)"])',
        FORKED_DAEMON.format(HOG),
    ],
    ids=["itself", "shared with its fork", "a subprocess", "a daemon"],
)
def test_an_actor_over_its_memory_limit_is_killed(rig: Rig, code: str) -> None:
    rig.fork(max_memory_mb=50).begin(code)
    exited = rig.expect(Exited, "a")
    assert exited.cause.reason == "crashed"
    assert exited.cause.text.endswith(" MB, over max_memory_mb=50")
    assert "in run" in exited.stack


def test_memory_shared_with_the_fork_server_is_free(idle_rig: Rig) -> None:
    (idle_rig.directory / "large.py").write_text(f"{HOG}\nclass Large: pass")
    idle_rig.start("large:Large")
    modest = idle_rig.fork("modest", max_memory_mb=50)
    modest.run("some = b'x' * (30 << 20)")
    for witness in ("b", "c"):  # Their deaths show that checks have been made.
        idle_rig.fork(witness, max_memory_mb=50).begin(HOG)
        assert idle_rig.expect(Exited, witness).cause
    assert modest.value("1") == 1


@pytest.mark.slow
def test_many_actors_come_and_go_without_a_leak(rig: Rig) -> None:
    held = os.listdir(f"/proc/{rig.server.pid}/fd")
    names = [f"a{index}" for index in range(400)]  # More descriptors than `select` can take.
    actors = [rig.fork(name) for name in names]
    assert len(os.listdir(f"/proc/{actors[-1].pid}/fd")) == 7
    for name in names:
        rig.channel.send(Kill(name, False))
    assert {rig.expect(Exited, name).code for name in names} == {-signal.SIGKILL}
    until(lambda: os.listdir(f"/proc/{rig.server.pid}/fd") == held)
