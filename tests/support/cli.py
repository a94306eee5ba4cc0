"""What the tests of the command share: a project folder, and the installed command run in it."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path

import psutil

from support import is_alive, kill, until

COMMAND = str(Path(sys.executable).parent / "bulkheads")

ACTORS = """
import datetime, os, pathlib, sys, time
from typing import Any
from pydantic import BaseModel
from bulkheads import Actor, Reject, Result, handler

def hold(path):
    pathlib.Path(path + ".held").write_text(str(os.getpid()))
    while not os.path.exists(path):
        time.sleep(0.01)

class Worker(Actor):
    def __init__(self, gate: str = "") -> None:
        if gate:
            hold(gate)

    def on_stop(self):
        if os.path.exists("slow-stop"):
            hold("stop-gate")
        pathlib.Path(self.ctx.name + ".stopped").touch()

    @handler
    def echo(self, value: Any) -> Any:
        return value

    @handler
    def double(self, number: int) -> int:
        return 2 * number

    @handler
    def exotic(self) -> Any:
        return {1: b"hi", "set": {2, 1}, "nan": float("nan"), "day": datetime.date(2024, 1, 2), "big": 2**70}

    @handler
    def fail(self, why: str) -> None:
        raise ValueError(why)

    @handler
    def reject(self, why: str) -> None:
        raise Reject(why)

    @handler
    def chain(self, left: int) -> None:
        if left:
            self.ctx.ref(self.ctx.name).send("chain", left - 1)

    @handler
    def result(self, result: Result) -> None:
        pathlib.Path(result.correlation_id).touch()

    @handler
    def shout(self, megabytes: int) -> None:
        for _ in range(megabytes):
            print("x" * 2**20, flush=True)

class Count(BaseModel):
    total: int = 0

class Keeper(Actor):
    state: Count

    @handler
    def add(self, amount: int) -> int:
        self.state.total += amount
        return self.state.total

class Broken(Actor):
    def __init__(self) -> None:
        print("last words", file=sys.stderr)
        raise RuntimeError("no database")
"""

TREE = """
name = "app"

[[children]]
name = "worker"
actor = "actors:Worker"
max_attempts = 2
retry_backoff_s = 0.001
subscribe = ["news.*"]

[[children]]
name = "keeper"
actor = "actors:Keeper"
"""


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.state_dir = folder / ".bulkheads"
        self._hosts = []
        self._commands = []

    def write(self, tree=TREE, actors=ACTORS):
        self.folder.mkdir(parents=True, exist_ok=True)
        (self.folder / "bulkheads.toml").write_text(tree)
        (self.folder / "actors.py").write_text(actors)
        return self

    def __call__(self, *args, code=0, env=None, **options):
        options = {"cwd": self.folder, "encoding": "utf-8", "timeout": 90} | options
        environment = os.environ | (env or {})
        done = subprocess.run([COMMAND, *map(str, args)], capture_output=True, env=environment, **options)
        if "--detach" in args and "--json" in args and not done.returncode:
            self._hosts.append(psutil.Process(json.loads(done.stdout)["pid"]))
        assert done.returncode == code, done.stderr
        return done

    def json(self, *args, **options):
        return json.loads(self(*args, "--json", **options).stdout)

    def refusal(self, *args, code=1, **options):
        """The one line that a failing command prints."""
        done = self(*args, code=code, **options)
        assert done.stdout == ""
        (line,) = done.stderr.splitlines()
        return line

    def detach(self, *args, **options):
        """Returns the host's pid."""
        return self.json("run", "--detach", *args, **options)["pid"]

    def spawn(self, *args, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        command = subprocess.Popen(
            [COMMAND, *args], cwd=self.folder, encoding="utf-8", start_new_session=True, **options
        )
        self._commands.append(command)
        self._hosts.append(psutil.Process(command.pid))
        return command

    def close(self):
        for host in self._hosts:
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError):
                if host.is_running():
                    pids = family(host.pid)
                    kill(host.pid)
                    until(lambda pids=pids: not any(map(is_alive, pids)))
        for command in self._commands:
            with command:
                pass


def family(pid):
    return [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]


def read_until(stream, text):
    for line in stream:
        if text in line:
            return line
    raise AssertionError(f"the output ended without {text!r}")
