"""Launching our own processes, and finding and killing descendants."""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator

import pytest
from support import until
from support.forkserver import WAIT_S, Rig, open_rig

from bulkheads.runtime.system import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and prctl")


@pytest.fixture
def idle_rig() -> Iterator[Rig]:
    with open_rig() as rig:
        yield rig


PROBE = """
import os, signal, sys
def main(sock):
    import msgspec
    from bulkheads.runtime.system import launch
    print("into the void", flush=True)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    inheritable = [os.get_inheritable(fd) for fd in (sock.fileno(), *launch.kept_fds())]
    facts = signal.getsignal(signal.SIGCHLD).name, mask, inheritable, os.getsid(0) == os.getpid()
    sock.send(repr(facts).encode())
"""


def test_launch_owes_nothing_to_an_odd_host(idle_rig: Rig) -> None:
    directory = idle_rig.directory
    (directory / "site/probe.py").write_text(PROBE)
    for shadow in ("socket", "msgspec", "bulkheads"):
        (directory / f"{shadow}.py").write_text("raise SystemExit('shadowed')")
    host = f"""
        import os, signal, sys
        sys.path[:] = {[entry for entry in sys.path if entry]!r}
        from bulkheads.runtime.system.launch import launch
        os.chdir({str(directory)!r})
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        output = os.dup(1)
        os.closerange(0, 3)
        process, sock = launch("probe", keep_fds=[os.open(".", os.O_RDONLY)])
        os.write(output, sock.recv(1000))
    """
    command = [sys.executable, "-S", "-c", textwrap.dedent(host)]  # Without site, only the edits find us.
    output = subprocess.check_output(command, env=idle_rig.env, timeout=WAIT_S)
    assert eval(output) == ("SIG_DFL", set(), [False, False], True)


def test_kill_descendants_spares_whom_it_is_told_to(idle_rig: Rig) -> None:
    output = idle_rig.python("""
        import os, subprocess
        from bulkheads.runtime.system import processes
        processes.become_subreaper()
        def family():
            shell = subprocess.Popen("setsid sleep 600 & echo $!; wait", shell=True, stdout=subprocess.PIPE)
            return [shell.pid, int(shell.stdout.readline())]
        spared, doomed = family(), family()
        processes.kill_descendants(spare=spared[:1])
        print(processes.descendants_of(os.getpid()) == spared)
        processes.kill_descendants()
        print(processes.children_of(os.getpid()))
    """)
    assert output.split() == ["True", "[]"]


def test_kill_marked_takes_exact_matches_but_not_its_caller(idle_rig: Rig) -> None:
    token = os.urandom(8).hex()
    environments = [{"MARK": token}, {"MARK": token + "0"}, {"XMARK": token}]
    sleepers = [subprocess.Popen([shutil.which("sleep"), "600"], env=env) for env in environments]
    try:
        until(lambda: processes.variable_of(sleepers[0].pid, "MARK"))
        code = (
            f"from bulkheads.runtime.system import processes; print(processes.kill_marked('MARK', '{token}'))"
        )
        parent = f"import subprocess, sys; subprocess.run([sys.executable, '-c', {code!r}])"
        assert idle_rig.python(parent, MARK=token) == "1\n"
        assert [sleeper.poll() for sleeper in sleepers] == [-signal.SIGKILL, None, None]
    finally:
        for sleeper in sleepers:
            sleeper.kill()
            sleeper.wait()


def test_the_dead_have_no_start_time() -> None:
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
        assert processes.start_time(child.pid) >= processes.start_time(os.getpid())
        child.kill()
        os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        assert processes.start_time(child.pid) is None
    for pid in (0, -1):
        assert (processes.start_time(pid), processes.descendants_of(pid)) == (None, [])


def test_exits_are_described() -> None:
    assert [processes.describe_exit(code) for code in (3, -11, -200)] == [
        "exit code 3",
        "SIGSEGV",
        "signal 200",
    ]
