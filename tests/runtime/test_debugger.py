"""`breakpoint()` in a handler."""

import os
import select
import subprocess
import sys
import time

import pytest

PROGRAM = """
import fcntl, os, sys, termios
from bulkheads import Actor, Child, Supervisor, handler, start

class Sums(Actor):
    @handler
    def plain(self, number: int) -> int:
        doubled = number * 2
        breakpoint()
        return doubled

    @handler
    async def awaited(self, number: int) -> int:
        doubled = number * 2
        breakpoint()
        return doubled

if __name__ == "__main__":
    if os.isatty(0):
        fcntl.ioctl(0, termios.TIOCSCTTY)
    limits = {"handler_timeout_s": float(sys.argv[3]), "heartbeat_timeout_s": float(sys.argv[3])}
    child = Child("sums", Sums, concurrency=int(sys.argv[2]), max_attempts=1, **limits)
    with start(Supervisor("root", [child])) as node:
        print("reply", node.ref("sums").call(sys.argv[1], 21), "crashes", len(node.events(kind="crashed")))
"""


def command(tmp_path, *arguments):
    (tmp_path / "program.py").write_text(PROGRAM)
    return [sys.executable, tmp_path / "program.py", *map(str, arguments)]


def read_until(terminal, text):
    seen = b""
    while text not in seen:
        assert select.select([terminal], [], [], 30)[0], seen
        seen += os.read(terminal, 4096)
    return seen


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "concurrency"), [("plain", 1), ("plain", 2), ("awaited", 2)])
def test_it_opens_on_the_hosts_terminal_and_outlasts_every_limit(tmp_path, monkeypatch, kind, concurrency):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    terminal, far = os.openpty()
    streams = {"stdin": far, "stdout": far, "stderr": far}
    with subprocess.Popen(command(tmp_path, kind, concurrency, 3), start_new_session=True, **streams) as host:
        try:
            read_until(terminal, b"(Pdb sums) ")
            time.sleep(5)  # the limits are what is tested
            os.write(terminal, b"p doubled + 1000\n")
            assert b"blocks the event loop" not in read_until(terminal, b"1042")
            os.write(terminal, b"continue\n")
            read_until(terminal, b"reply 42 crashes 0")
            assert host.wait(60) == 0
        finally:
            host.kill()
            os.close(terminal)
            os.close(far)


@pytest.mark.slow
def test_with_no_terminal_it_is_passed_over_with_a_warning(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    streams = {"stdin": subprocess.DEVNULL, "capture_output": True, "text": True}
    done = subprocess.run(command(tmp_path, "plain", 1, 60), start_new_session=True, **streams)
    assert (done.stdout, "program.py:9 was passed over" in done.stderr) == ("reply 42 crashes 0\n", True)
