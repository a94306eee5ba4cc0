"""An actor that does what a test's script says, and a stage to put it on.

A script is a list of acts such as `("note", "hello")`. Each names a method of `Puppet` and its arguments.
Puppets run in the test's folder, so their notes and gates are files there, and outlive any process.
"""

import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import psutil
from pydantic import BaseModel

import bulkheads
from bulkheads import Actor, BulkheadsError, Child, Down, Reject, Retry, Supervisor, handler
from support import is_alive, kill, note, notes, pid_of, until, wait_for_file


class Puppet(Actor):
    def __init__(self, folder: str = ".", starting: list | None = None, stopping: list | None = None) -> None:
        os.chdir(folder)  # and not the spec's `cwd`, which would start it by exec
        self._stopping = stopping or []
        self._downs = []
        self.do(starting or [])

    def on_stop(self):
        self.do(self._stopping)

    @handler
    def do(self, script: list):
        """Replies with the value of the last act."""
        value = None
        for name, *args in script:
            value = getattr(self, name)(*args)
        return value

    @handler
    def down(self, down: Down) -> None:
        self._downs.append([down.name, down.reason, down.error])

    def downs(self):
        return self._downs

    def first(self, times, *act):
        """Do the act on the first few runs of this message, whether or not they used attempts."""
        runs = f"runs-{self.ctx.message.id.encode().hex()[:200]}"
        note(runs, "")
        return self.do([act]) if len(notes(runs)) <= times else None

    def unless(self, file, *act):
        return None if Path(file).exists() else self.do([act])

    def once(self, mark, *act):
        note(mark, "")
        return self.do([act]) if len(notes(mark)) == 1 else None

    def catch(self, *act):
        try:
            return self.do([act])
        except BulkheadsError as error:
            return [type(error).__name__, getattr(error, "reason", None)]

    def note(self, text):
        note("log", text)
        return text

    def hold(self, gate):
        note(f"{gate}.arrivals", os.getpid())
        wait_for_file(gate)

    def attempt(self):
        return self.ctx.message.attempt

    def pid(self):
        return os.getpid()

    def send(self, name, *script):
        self.ctx.ref(name).send("do", script)

    def call(self, name, *script):
        return self.ctx.ref(name).call("do", script)

    def publish(self, topic, *script):
        self.ctx.publish(topic, "do", script)

    def step(self, name, *script):
        return self.ctx.step(name, lambda: self.do(script))

    def single_step(self, name, *script):
        return self.ctx.step(name, lambda: self.do(script), repeat=False)

    def spawn(self, name, settings=None, now=False):
        self.ctx.spawn(Child(name, Puppet, args={"folder": os.getcwd()}, **settings or {}), now=now)

    def watch(self, name):
        self.ctx.watch(name)

    def unwatch(self, name):
        self.ctx.unwatch(name)

    def stop(self):
        self.ctx.stop()

    def reject(self):
        raise Reject("not for me")

    def retry(self, after_s=0, charge=True):
        raise Retry(after_s=after_s, charge=charge)

    def die(self, how="segfault"):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        match how:
            case "segfault":
                ctypes.string_at(0)
            case "os_exit":
                os._exit(7)
            case "os_exit_0":
                os._exit(0)
            case "sys_exit":
                sys.exit(3)
            case "sigkill":  # all that the system's out-of-memory killer does
                os.kill(os.getpid(), signal.SIGKILL)
            case "memory":
                self.allocate(200)
                self.hang()
        raise RuntimeError("the puppet broke")

    def complain(self, text):
        print(text, file=sys.stderr, flush=True)

    def allocate(self, mb):
        self._ballast = b"x" * (mb * 2**20)

    def sleep(self, seconds):
        time.sleep(seconds)

    def hang(self):
        while True:
            time.sleep(1)

    def spin(self):
        while True:
            pass

    def hold_gil(self, seconds):
        ctypes.PyDLL(None).sleep(seconds)

    def hold_gil_in_thread(self, gate, mark):
        threading.Thread(target=self._seize_gil, args=(gate, mark), daemon=True).start()

    def _seize_gil(self, gate, mark):
        wait_for_file(gate)
        libc = ctypes.PyDLL(None)  # its calls keep the GIL
        libc.system(f"touch {mark}; exec sleep 100".encode())

    def burn(self, cpu_s):
        end = time.process_time() + cpu_s
        while time.process_time() < end:
            pass

    def ignore_sigterm(self):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def run_python(self, code):
        return subprocess.Popen([sys.executable, "-S", "-c", code]).pid

    def breed(self):
        """The pids of a subprocess, and of a daemon: its own session, no parent and an empty environment."""
        child = subprocess.Popen(["sleep", "200"])
        detach = ["/bin/sh", "-c", "setsid sleep 200 >/dev/null 2>&1 & echo $!"]
        return [child.pid, int(subprocess.check_output(detach, env={}))]

    def survivors(self, pids):
        return [pid for pid in pids if is_alive(pid)]

    def evaluate(self, expression):
        return eval(expression)


class Kept(BaseModel):
    items: list[int | str] = []


class Keeper(Puppet):
    state: Kept

    def keep(self, item):
        self.state.items.append(item)
        return len(self.state.items)

    def kept(self):
        return self.state.items


def puppet(name, folder, actor=Puppet, *, starting=(), stopping=(), **settings):
    args = {"folder": str(folder), "starting": list(starting), "stopping": list(stopping)}
    return Child(name, actor, args=args, **{"retry_backoff_s": 0, "shutdown_s": 1} | settings)


class Stage:
    """A node as one test sees it."""

    def __init__(self, node, folder, supervisor="root"):
        self.node = node
        self.folder = folder
        self.supervisor = supervisor
        self._last_event = next(iter(node.events(limit=1)), 0)
        self._last_letter = next(reversed(node.dead_letters()), None)

    def add(self, name, actor=Puppet, *, under=None, **settings):
        self.node.start_child(under or self.supervisor, puppet(name, self.folder, actor, **settings))

    def add_group(self, name, **settings):
        self.node.start_child(self.supervisor, Supervisor(name, **settings))

    def send(self, name, *script, **options):
        return self.node.ref(name).send("do", script, **options)

    def submit(self, name, *script, **options):
        return self.node.ref(name).submit("do", script, **{"timeout_s": 60} | options)

    def call(self, name, *script, **options):
        return self.node.ref(name).call("do", script, **{"timeout_s": 60} | options)

    def call_if_room(self, name, *script):
        try:
            return self.call(name, *script)
        except bulkheads.StorageFull:
            return None

    def drain(self):
        self.node.drain(60)

    def log(self):
        return notes(self.folder / "log")

    def arrival(self, gate, count=1):
        """The pid of the process that is the `count`th to reach this gate, once one has."""
        return int(until(lambda: notes(self.folder / f"{gate}.arrivals")[count - 1 :])[0])

    def open(self, gate):
        (self.folder / gate).touch()

    def status(self, name):
        return self.node.status()[name]

    def pid(self, name):
        return pid_of(self.node, name)

    def dead(self):
        return self.node.dead_letters(after=self._last_letter)

    def fates(self):
        return [(letter.id, letter.reason, letter.attempts) for letter in self.dead()]

    def events(self, kind, name=None):
        return self.node.events(after=self._last_event, kind=kind, name=name)

    def kill_supervisor(self):
        pid = self.node.pid
        kill(pid)
        until(lambda: self.node.pid != pid)

    def kill_fork_server(self):
        pid = self.node.stats().fork_server_pid
        kill(pid)
        until(lambda: self.node.stats().fork_server_pid != pid)

    def processes(self):
        return [self.node.pid, *(p.pid for p in psutil.Process(self.node.pid).children(recursive=True))]


def empty_node(tmp_path_factory):
    """A fixture for a module whose tests share one node."""
    tree = Supervisor("root", max_restarts=None)
    with bulkheads.start(tree, state_dir=tmp_path_factory.mktemp("node")) as node:
        yield node


def empty_stage(node, tmp_path):
    """A fixture. What the test adds is under a supervisor of its own, and goes with it."""
    node.start_child("root", Supervisor("stage", max_restarts=None))
    yield Stage(node, tmp_path, "stage")
    for name, status in node.status().items():
        if status.actor == f"{__name__}:Keeper":
            node.restart(name, reset_state=True)  # or the next child of that name would inherit it
    node.terminate_child("stage")
    node.delete_child("stage")
