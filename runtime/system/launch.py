"""Starting our own processes in a fresh interpreter, which owes nothing to the state of its parent."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import importlib
import importlib.util
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from .processes import LINUX

if TYPE_CHECKING:
    from ...protocols.specs import Child

_DEPENDENCIES = (
    "annotated_types",
    "cronsim",
    "msgpack",
    "msgspec",
    "nats",
    "psutil",
    "pydantic",
    "pydantic_core",
    "typing_extensions",
    "typing_inspection",
    "zmq",
)

# The title comes first, for `ps`. The package is loaded from where this copy of it is, since another
# version may be installed. Directories are appended, so that nothing in them shadows the standard library.
_BOOT = (
    "{title!a}; import sys; from importlib import import_module, machinery, util; "
    "sys.path += [entry for entry in {entries!a} if entry not in sys.path]; "
    "spec = machinery.PathFinder.find_spec('bulkheads', [{home!a}]); "
    "sys.modules['bulkheads'] = package = util.module_from_spec(spec); spec.loader.exec_module(package); "
    "import_module({module!a}).{function}(*{args!a})"
)
_HOME = os.path.abspath(os.path.join(__file__, *[os.pardir] * (__name__.count(".") + 1)))

_kept_fds: list[int] = []


def launch(
    module: str,
    *,
    keep_fds: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
    cwd: str | bytes | os.PathLike[str] | None = None,
    output_fd: int | None = None,
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Run `module.main(sock)` in a new process and session, and return the other end of that socket.

    `env` replaces the environment. `keep_fds` stay open in the process, where `kept_fds` lists them.
    `output_fd` replaces its stdout and stderr.
    """
    with contextlib.ExitStack() as copies, contextlib.ExitStack() as on_failure:

        def copy(fd: int) -> int:
            # A daemon that closed its standard streams is given 0, 1 and 2 for other things.
            fd = fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)
            copies.callback(os.close, fd)
            return fd

        ours, theirs = socket.socketpair()
        on_failure.enter_context(ours)
        with theirs:
            passed = [copy(theirs.fileno()), *(fd if fd > 2 else copy(fd) for fd in keep_fds)]
        process = subprocess.Popen(
            python_command(module, _enter, module, *passed),
            stdin=subprocess.DEVNULL,
            stdout=output_fd,
            stderr=output_fd,
            pass_fds=passed,
            env=env,
            cwd=cwd,
            start_new_session=True,
        )
        on_failure.pop_all()
    return process, ours


def kept_fds() -> list[int]:
    """In a launched process, the descriptors that were given as `keep_fds`."""
    return list(_kept_fds)


def needs_exec(child: Child) -> bool:
    """Whether this actor needs an interpreter of its own, rather than a copy of the fork server.

    Variables and the working directory must be in place before the actor's module is imported.
    """
    method = child.start_method or (None if LINUX else "exec")
    return method == "exec" or bool(child.env) or child.cwd is not None or child.sandbox is not None


def shares_user_code(child: Child) -> bool:
    """Whether this actor is a copy of a process that has imported its module, and not only the libraries."""
    return child.start_method == "fork" and not needs_exec(child)


def python_command(title: str, function: Callable[..., object], *args: str | int) -> list[str]:
    """The command that calls one of our top-level functions in an interpreter like this one."""
    code = _BOOT.format(
        title=title,
        entries=dependency_directories(),
        home=_HOME,
        module=function.__module__,
        function=function.__name__,
        args=args,
    )
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]  # as multiprocessing does
    return [sys.executable, *(flag for flag in flags if flag != "-P"), "-P", "-c", code]


@functools.cache
def dependency_directories() -> tuple[str, ...]:
    """Where this process finds the libraries that we need, which may be through edits to `sys.path`."""
    found = []
    for name in _DEPENDENCIES:
        with contextlib.suppress(ImportError, ValueError):
            if (spec := importlib.util.find_spec(name)) and spec.origin:
                directory = os.path.dirname(os.path.abspath(spec.origin))
                found.append(os.path.dirname(directory) if spec.submodule_search_locations else directory)
    return tuple(dict.fromkeys(found))


def _enter(module: str, sock_fd: int, *kept: int) -> None:
    _reset_signals()
    _fill_standard_streams()
    for fd in (sock_fd, *kept):
        os.set_inheritable(fd, False)
    _kept_fds[:] = kept
    importlib.import_module(module).main(socket.socket(fileno=sock_fd))


def _reset_signals() -> None:
    """Ignored and blocked signals survive exec. An ignored SIGCHLD would discard every exit status."""
    for number in signal.valid_signals() - {signal.SIGPIPE, signal.SIGXFSZ}:  # Python ignores these itself.
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _fill_standard_streams() -> None:
    """If the host had closed one, the next file to be opened would receive whatever is printed."""
    while (fd := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(fd, True)
        stream = open(fd, "w", errors="backslashreplace", closefd=False)  # noqa: SIM115
        setattr(sys, "stdout" if fd == 1 else "stderr", stream)
    os.close(fd)
