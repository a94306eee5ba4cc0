"""Warm starts: our own processes are forked from a template that has done their imports.

Nine tenths of a node's start is two interpreters importing the same modules, and the suite starts a thousand
nodes. A warm process is still a real one, with the parent, descriptors, environment, limits and session that
`subprocess` would have given it. It differs in what it has imported, in its `environ` under /proc, and in
sharing a hash seed with the others. A test that depends on those is marked `cold`. `--cold` runs all so.

Only the `bulkheads` command, the examples and what `launch` starts are warm. Exec'd actors never are.
"""

import atexit
import contextlib
import ctypes
import fcntl
import gc
import importlib
import io
import os
import pickle
import pkgutil
import resource
import select
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import types
from pathlib import Path
from typing import NamedTuple

from bulkheads.runtime.system.processes import _prctl, close_all_but

COMMAND = str(Path(sys.executable).parent / "bulkheads")

_EXAMPLES = Path(__file__).parent.parent / "examples"
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_CMDLINE_BYTES = 1000
_MAX_ORDER_BYTES = 200_000
_LIMITS = range(16)  # all that Linux has, since we mark processes with two that `resource` does not name
_READ_AT_START = ("PYTHON", "LANG", "LC_", "TZ", "TMPDIR")
_LAUNCHERS = {"run", "demo", "chaos", "bench"}
_SOCKET = (socket.AF_UNIX, socket.SOCK_SEQPACKET)
_cold_fork_exec = subprocess._fork_exec


class Order(NamedTuple):
    argv: list[str]
    cwd: str
    environment: dict[str, str]
    fd_numbers: list[int]
    new_session: bool
    limits: list[tuple[int, int]]
    bridged: bool


class Source:
    """Takes over `subprocess`'s forking in this process, for the commands that can be warm."""

    def __init__(self):
        self.enabled = True
        self.bridged = False
        """Whether a supervisor process will need a spare for its bridge too."""
        self._owner, self._lock = os.getpid(), threading.Lock()
        self._start_variables = _start_variables(os.environ)
        subprocess._fork_exec = self._fork_exec

    def _fork_exec(self, *given):
        argv, _, _, kept, cwd, environment, stdin, _, _, stdout, _, stderr, _, errors, _, session = given[:16]
        argv = [os.fsdecode(word) for word in argv]
        pairs = (os.fsdecode(entry).split("=", 1) for entry in environment or ())
        environment = dict(os.environ if environment is None else pairs)
        is_plain = given[16:22] == (-1, None, None, None, -1, None)  # no group, user, umask or preexec_fn
        is_alike = _start_variables(environment) == self._start_variables
        if self.enabled and is_plain and is_alike and os.getpid() == self._owner and _program(argv):
            fds = {number: number for number in (0, 1, 2, *kept) if number != errors}
            fds |= {number: fd for number, fd in enumerate((stdin, stdout, stderr)) if fd != -1}
            limits = [resource.getrlimit(limit) for limit in _LIMITS]
            cwd = os.path.abspath(os.fsdecode(cwd or "."))
            with self._lock, self._maker() as address, socket.socket(*_SOCKET) as sock:
                if address:
                    sock.connect(address)
                    order = (argv, cwd, environment, list(fds), session, limits, self.bridged)
                    socket.send_fds(sock, [pickle.dumps(order)], list(fds.values()))
                    return int(sock.recv(16))
        return _cold_fork_exec(*given)


class Templates(Source):
    """The test process's source. The SDK takes seconds to import, and would slow every other fork."""

    def __init__(self):
        super().__init__()
        self.with_sdk = False
        self._made = {}
        self._environment, self._cwd = dict(os.environ), os.getcwd()
        self._start_template()  # now, or a test that counts its children would see one appear

    def _start_template(self):
        if self.with_sdk not in self._made:
            with _listener() as listener:
                arguments = [str(listener.fileno()), "sdk" * self.with_sdk, " " * _CMDLINE_BYTES]
                command = [sys.executable, "-P", __file__, *arguments]
                options = {"env": self._environment, "cwd": self._cwd, "pass_fds": [listener.fileno()]}
                process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **options)
                self._made[self.with_sdk] = process, listener.getsockname()

    @contextlib.contextmanager
    def _maker(self):
        self._start_template()
        _prctl(_PR_SET_CHILD_SUBREAPER, 1)  # the template's grandchild is orphaned now, and so becomes ours
        try:
            yield self._made[self.with_sdk][1]
        finally:
            _prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def close(self):
        subprocess._fork_exec = _cold_fork_exec
        for process, _ in self._made.values():
            process.communicate()


class Spares(Source):
    """A warm process's source: children that it forked before it began, which wait to be told what to be."""

    def __init__(self, count, bridged):
        super().__init__()
        self.bridged = bridged
        self._addresses = [_fork_spare() for _ in range(count)]

    def _maker(self):
        return contextlib.nullcontext(self._addresses.pop() if self._addresses else None)


def _start_variables(environment):
    return {name: value for name, value in environment.items() if name.startswith(_READ_AT_START)}


def _program(argv):
    """The code that this command runs, or "" for a script, and its `sys.argv`. None unless it is ours."""
    match [word for word in argv if word != "-B"]:
        case [sys.executable, "-P", "-c", code] if code.startswith("'bulkheads."):
            return code, ["-c"]
        case [sys.executable, "-m", "bulkheads.cli", *_]:
            return _program([COMMAND, *argv[argv.index("-m") + 2 :]])
        case [program, *_] if program == COMMAND:
            return Path(COMMAND).read_text(), argv
        case [sys.executable, script, *_] if Path(script).is_relative_to(_EXAMPLES):
            return "", argv[1:]
    return None


def _listener():
    listener = socket.socket(*_SOCKET)
    listener.bind("")  # the kernel names it, and no file is made
    listener.listen()
    return listener


def _accept(listener):
    """The next order from a process of this user's. Anyone can connect to a socket that has no file."""
    while True:
        sock, _ = listener.accept()
        _, user, _ = struct.unpack("iII", sock.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
        if user == os.geteuid():
            data, fds, *_ = socket.recv_fds(sock, _MAX_ORDER_BYTES, 32)
            return sock, Order(*pickle.loads(data)), fds
        sock.close()


def _serve(listener):
    """As a template, until the test process closes our stdin or dies."""
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        sock, order, fds = _accept(listener)
        reading, writing = os.pipe()
        if (parent := os.fork()) == 0:
            if os.fork() == 0:
                _become(order, fds, writing)
            os._exit(0)
        for fd in (*fds, writing):
            os.close(fd)
        os.waitpid(parent, 0)
        with sock, open(reading, "rb") as pid:
            sock.send(pid.read())


def _fork_spare():
    with _listener() as listener:
        parent = os.getpid()
        if os.fork() == 0:
            _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                os._exit(0)
            os.setsid()  # so that signals for its parent's group pass it by, as they will when it has begun
            _keep_only({listener.fileno(): listener.fileno()})  # or it would hold its parent's pipes open
            sock, order, fds = _accept(listener)
            _prctl(_PR_SET_PDEATHSIG, 0)
            _become(order._replace(new_session=False), fds, sock.fileno())
        return listener.getsockname()


def _keep_only(fds):
    """Give each descriptor its number, and close all others."""
    top = max(*fds, *fds.values()) + 1
    copies = {number: fcntl.fcntl(fd, fcntl.F_DUPFD, top) for number, fd in fds.items()}
    for number, copy in copies.items():
        os.dup2(copy, number)
    close_all_but(fds)


def _become(order, fds, pid_fd):
    if order.new_session:
        os.setsid()
    os.write(pid_fd, b"%d" % os.getpid())
    _keep_only(dict(zip(order.fd_numbers, fds, strict=True)))
    os.chdir(order.cwd)
    os.environ.clear()
    os.environ.update(order.environment)
    for limit, values in zip(_LIMITS, order.limits, strict=True):
        resource.setrlimit(limit, values)
    _reopen_streams()
    _show_cmdline(order.argv)
    code, sys.argv[:] = _program(order.argv)
    if "--detach" in sys.argv:
        once = [lambda: Spares(1, order.bridged)]  # in the daemon, which the command forks
        os.register_at_fork(after_in_child=lambda: once and once.pop()())
    elif code.startswith("'bulkheads.supervisor.server.loop'"):
        Spares(1 + order.bridged, order.bridged)
    elif not code or _LAUNCHERS.intersection(sys.argv[1:4]):
        Spares(1, order.bridged)
    _exit_after(code)


def _reopen_streams():
    """The old objects remember what kind of file they were opened on. They do not close it."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        old = getattr(sys, name)
        is_raw = fd > 0 and old.write_through
        binary = open(fd, "wb" if fd else "rb", 0 if is_raw else -1, closefd=False)  # noqa: SIM115
        by_line = not is_raw and (fd == 2 or os.isatty(fd))
        new = io.TextIOWrapper(binary, old.encoding, old.errors, "\n", by_line, old.write_through)
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)


def _show_cmdline(argv):
    """Write over the template's arguments, since `bulkheads stop` knows a host by them."""
    start, end = map(int, Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:47])
    words = b"\0".join(map(os.fsencode, argv))[:_CMDLINE_BYTES]
    ctypes.memmove(start, words.ljust(end - start, b"\0"), end - start)


def _exit_after(code):
    """End as an interpreter would, but without the time that it spends freeing its modules."""
    status = 0
    try:
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        if not code:
            main.__file__ = sys.argv[0]
            sys.path.insert(0, os.path.dirname(main.__file__))
            code = compile(Path(main.__file__).read_bytes(), main.__file__, "exec")
        exec(code, vars(main))
    except SystemExit as error:
        if not isinstance(status := error.code or 0, int):
            print(status, file=sys.stderr)
            status = 1
    except BaseException:
        traceback.print_exc()
        status = 1
    try:
        threading._shutdown()
        atexit._run_exitfuncs()
        sys.stdout.flush()
    finally:
        os._exit(status)


def _import_ahead(with_sdk):
    gc.disable()
    import bulkheads.cli
    from bulkheads.runtime.worker import worker

    commands = (f"bulkheads.cli.{module.name}" for module in pkgutil.iter_modules(bulkheads.cli.__path__))
    ours = (
        "bulkheads.supervisor.server.loop",
        "bulkheads.supervisor.host.start",
        "bulkheads.runtime.forkserver",
    )
    for name in (*ours, *commands, "bulkheads.supervisor.bridge.main", "pytest", "psutil", "pydantic.main"):
        importlib.import_module(name)
    worker.preload()
    if with_sdk:
        importlib.import_module("bulkheads.agents.providers.warmup").warm_up()
        importlib.import_module("bulkheads.agents.mcp.connection")
    gc.freeze()
    gc.enable()


if __name__ == "__main__":
    _import_ahead(sys.argv[2])
    sys.modules["warm"] = sys.modules["__main__"]  # so that it outlives being replaced as the main module
    assert threading.active_count() == 1
    _serve(socket.socket(fileno=int(sys.argv[1])))
