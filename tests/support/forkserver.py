"""A real fork server whose actors run whatever code a test sends them."""

from __future__ import annotations

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from bulkheads.protocols import spec_codec
from bulkheads.protocols.control_frames import (
    Dump,
    Dumped,
    Exited,
    Fork,
    Forked,
    ForkServerNote,
    Imports,
    Kill,
    Loaded,
    LogSetup,
    Preload,
)
from bulkheads.protocols.specs import Child
from bulkheads.runtime.system.channel import Channel
from bulkheads.runtime.system.launch import launch
from support import is_alive, until

WAIT_S = 30
METHODS = pytest.mark.parametrize("method", ["fork", "exec"])

# As sitecustomize, this reaches exec'd actors too.
STAND_IN_WORKER = """
import os, socket, subprocess, sys, time, types

def preload_class(path):
    from bulkheads.runtime.usercode import loading
    loading.resolve(path)

def run(process, endpoint, cursor_fd, on_interrupt, rules=None):
    sock = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    sock.connect(endpoint)
    scope = dict(globals(), process=process, cursor_fd=cursor_fd, sock=sock, result=None)
    while code := sock.recv(65536):
        exec(code, scope)
        sock.send(repr(scope["result"]).encode())
    return 7

worker = sys.modules["bulkheads.runtime.worker.worker"] = types.ModuleType("bulkheads.runtime.worker.worker")
worker.preload, worker.preload_class, worker.run = lambda: None, preload_class, run
"""

SLEEPER = "subprocess.Popen(['sleep', '600'], {}).pid"
DAEMON = "int(subprocess.check_output('{} sleep 600 >/dev/null & echo $!', shell=True))"
FORKED_DAEMON = """
r, w = os.pipe()
if (middle := os.fork()) == 0:
    os.setsid()
    if os.fork() == 0:
        {}
        os.write(w, b"%d" % os.getpid())
        time.sleep(600)
    os._exit(0)
os.waitpid(middle, 0)
result = int(os.read(r, 20))
"""


class Puppet:
    def __init__(self, pid: int, sock: socket.socket) -> None:
        self.pid = pid
        self.sock = sock

    def begin(self, code: str) -> None:
        self.sock.send(textwrap.dedent(code).encode())

    def run(self, code: str) -> Any:
        self.begin(code)
        return eval(self.sock.recv(65536))

    def value(self, expression: str) -> Any:
        return self.run(f"result = {expression}")


class Rig:
    """Stands where the supervisor process would."""

    def __init__(self, directory: Path, stack: contextlib.ExitStack) -> None:
        self.directory = directory
        self.stack = stack
        self.notes: list[Any] = []
        (directory / "site").mkdir()
        (directory / "site/sitecustomize.py").write_text(STAND_IN_WORKER)
        self.env = {**os.environ, "PYTHONPATH": str(directory / "site")}
        self.listener = stack.enter_context(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
        self.listener.bind(str(directory / "s"))
        self.listener.listen(128)
        self.listener.settimeout(WAIT_S)

    def launch(self, *modules: str, runs_user_code: bool = True, **options: Any) -> None:
        self.server, sock = launch("bulkheads.runtime.forkserver", env=self.env, **options)
        self.channel: Channel[Any] = Channel(sock, ForkServerNote)
        self.stack.callback(self.stop)
        imports = Imports([bytes(self.directory)], [b"host", b"--flag"], {})
        logs = LogSetup(bytes(self.directory))
        endpoint = bytes(self.directory / "s")
        self.channel.send(Preload(imports, list(modules), endpoint, 500, 0, logs, runs_user_code))

    def start(self, *modules: str, **options: Any) -> None:
        self.launch(*modules, **options)
        self.expect(Loaded)

    def stop(self) -> None:
        self.channel.close()
        try:
            self.server.wait(WAIT_S)
        finally:
            self.server.kill()

    def expect(self, kind: type, process: str | None = None) -> Any:
        while True:
            for note in self.notes:
                if isinstance(note, kind) and getattr(note, "process", None) == process:
                    self.notes.remove(note)
                    return note
            arrived = self.channel.wait(WAIT_S)
            assert arrived, f"no {kind.__name__} for {process}, only {self.notes}"
            self.notes += arrived

    def request(self, process: str, **settings: Any) -> None:
        self.channel.send(
            Fork(process, spec_codec.encode_spec(Child("child", "module:Class", **settings)), process)
        )

    def fork(self, process: str = "a", **settings: Any) -> Puppet:
        self.request(process, **settings)
        pid = self.expect(Forked, process).pid
        sock = self.stack.enter_context(self.listener.accept()[0])
        sock.settimeout(WAIT_S)
        return Puppet(pid, sock)

    def kill(self, process: str = "a", *, with_stack: bool = False) -> Exited:
        self.channel.send(Kill(process, with_stack))
        return self.expect(Exited, process)

    def dump(self, process: str = "a") -> Dumped:
        self.channel.send(Dump(process))
        return self.expect(Dumped, process)

    def python(self, code: str, **env: str) -> str:
        command = [sys.executable, "-c", textwrap.dedent(code)]
        return subprocess.check_output(command, env=self.env | env, text=True, timeout=WAIT_S)


def await_death(pid: int) -> None:
    until(lambda: not is_alive(pid), WAIT_S)


@contextlib.contextmanager
def open_rig() -> Iterator[Rig]:
    with contextlib.ExitStack() as stack:
        directory = tempfile.mkdtemp()  # pytest's own can be too long for a socket's path.
        stack.callback(shutil.rmtree, directory)
        yield Rig(Path(directory), stack)
