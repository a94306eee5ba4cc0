"""The paths that a sandboxed actor gets: those that it was given, and those that Python needs.

Landlock can only allow. So a folder that holds the state directory is allowed piece by piece, around it.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...protocols.specs import Sandbox
from .kernel import CannotConfine
from .landlock import LIST, READ, WRITE

StrPath = str | os.PathLike[str]

MAX_CODE_ENTRIES = 50_000

_CODE = (".py", ".pyc", ".so")
_INSTALLED = ("site-packages", "dist-packages")
_PREFIX_PARTS = ("bin", "sbin", "lib", "lib64", "libexec", "share", "ssl", "pyvenv.cfg")
_SYSTEM = (
    *("/proc/self", "/proc/cpuinfo", "/proc/meminfo", "/proc/stat", "/sys/devices/system/cpu"),
    *(
        "/dev/zero",
        "/dev/random",
        "/dev/urandom",
        "/etc/ssl/certs",
        "/etc/ssl/cert.pem",
        "/etc/ssl/openssl.cnf",
    ),
    *("/etc/pki/tls/certs", "/etc/pki/ca-trust", "/etc/ld.so.cache", "/etc/localtime", "/etc/passwd"),
    *(
        "/etc/group",
        "/etc/nsswitch.conf",
        "/etc/resolv.conf",
        "/etc/hosts",
        "/etc/host.conf",
        "/etc/gai.conf",
    ),
    *("/etc/services", "/etc/protocols", "/etc/mime.types", "/etc/os-release"),
)


def grants(
    sandbox: Sandbox, state_dir: Path, workspace: Path, code_files: list[str]
) -> list[tuple[str, int]]:
    state_dir, workspace = state_dir.resolve(), workspace.resolve()
    writable = [_given("write", path, state_dir) for path in _outside(sandbox.write, sandbox.write)]
    readable = [_given("read", path, state_dir) for path in _outside(sandbox.read, sandbox.write)]
    for path in writable:
        if state_dir.is_relative_to(path):
            raise CannotConfine(
                f"write = {str(path)!r} holds the state directory. Name a folder that does not, "
                "or move the state directory."
            )
    search = [Path(entry).resolve() for entry in sys.path if entry]
    readable += [Path(path).resolve() for path in (*_SYSTEM, *_installation(), *code_files) if path]
    # It is told of these, and could verify no server without them.
    trusted = (os.environ.get("SSL_CERT_FILE"), *os.environ.get("SSL_CERT_DIR", "").split(os.pathsep))
    readable += [Path(path).resolve() for path in _outside(filter(None, trusted), sandbox.write)]
    readable += [entry for entry in search if entry.name in _INSTALLED or entry.is_file()]
    found = [(path, WRITE) for path in (*writable, Path(os.devnull))]
    found += [(piece, rights) for path in readable for piece, rights in _around(path, state_dir)]
    found += _code_in(search, {state_dir, *writable, *readable})
    allowed = [(str(path), rights) for path, rights in found if not path.is_relative_to(state_dir)]
    return [*allowed, (str(workspace), WRITE)]


def _outside(given: Iterable[StrPath], writable: Iterable[StrPath]) -> list[str]:
    """Under a writable path the actor can plant a link, which would then be followed at its next start."""
    tops = {Path(os.path.abspath(path)) for path in writable}
    return [path for path in map(os.path.abspath, given) if tops.isdisjoint(Path(path).parents)]


def _given(key: str, text: str, state_dir: Path) -> Path:
    path = Path(text).resolve()
    if not path.exists():
        raise CannotConfine(f"{key} = {text!r} does not exist. Create it, or take it out of the sandbox.")
    if path.is_relative_to(state_dir):
        raise CannotConfine(
            f"{key} = {text!r} is in the state directory, of which it gets only its workspace."
        )
    return path


def _installation() -> Iterator[str]:
    """Not whole prefixes, since /usr/src or a virtual environment's folder may hold a project."""
    for prefix in {"/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, sys.exec_prefix}:
        yield from (os.path.join(prefix, part) for part in _PREFIX_PARTS)
    yield sys.executable


def _around(path: Path, state_dir: Path) -> Iterator[tuple[Path, int]]:
    if not state_dir.is_relative_to(path):
        yield path, READ
    elif path != state_dir:
        yield path, LIST
        for entry in _entries(path):
            if not entry.is_symlink():
                yield from _around(Path(entry.path), state_dir)


def _code_in(folders: list[Path], passed: set[Path]) -> Iterator[tuple[Path, int]]:
    """Of a project's folders, only the code: a key or another actor's data may lie beside it."""
    queue = deque(folder for folder in folders if passed.isdisjoint((folder, *folder.parents)))
    left = MAX_CODE_ENTRIES
    while queue and left > 0:
        if (folder := queue.popleft()) in passed:
            continue
        passed.add(folder)
        yield folder, LIST
        for entry in _entries(folder):
            left -= 1
            with contextlib.suppress(OSError):  # another user's folder, or a link that loops
                if not (entry.name.endswith(_CODE) or (entry.name.isidentifier() and entry.is_dir())):
                    continue
                path = Path(os.path.realpath(entry) if entry.is_symlink() else entry.path)
                if path.name.endswith(_CODE) and entry.is_file():
                    yield path, READ
                elif entry.is_dir() and entry.name != "node_modules" and not (path / "pyvenv.cfg").exists():
                    queue.append(path)


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return list(entries)
    except OSError:
        return []
