"""Confine an actor's process, before any of its code is imported.

1. It is exec'd with only the variables that it may have, so no other is in its memory.
2. Before it has a thread, it gives up its privileges, and Landlock limits its files and signals.
3. Once its sockets to the node are connected, seccomp lets it make no other local one. The node knows
   those sockets, so whatever the process says, it says as itself.
"""

from __future__ import annotations

import contextlib
import fnmatch
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ...protocols.specs import Sandbox
from ..system.processes import LINUX
from . import landlock, paths, seccomp
from .kernel import CannotConfine, drop_privileges

__all__ = ["CannotConfine", "confine", "environment", "keep_no_files", "seal_sockets"]

_HARMLESS = (
    *("PATH", "LANG", "LANGUAGE", "LC_*", "TZ", "TERM", "NO_COLOR", "LD_LIBRARY_PATH", "BULKHEADS_RUN"),
    *("PYTHONHOME", "PYTHONPATH", "PYTHONUTF8", "PYTHONDONTWRITEBYTECODE", "SSL_CERT_FILE", "SSL_CERT_DIR"),
)
_WITH_NETWORK = ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL")
"""Without these, an agent would take a gateway's key and its prompts to the hosted API."""


def environment(sandbox: Sandbox, inherited: Mapping[str, str]) -> dict[str, str]:
    allowed = (*_HARMLESS, *sandbox.pass_env, *(_WITH_NETWORK if sandbox.network else ()))
    return {
        key: value for key, value in inherited.items() if any(fnmatch.fnmatchcase(key, p) for p in allowed)
    }


def keep_no_files() -> None:
    """Before the exec. What the fork server's imports opened would otherwise stay open, and usable."""
    for fd in map(int, os.listdir("/dev/fd")):
        if fd > 2:
            with contextlib.suppress(OSError):
                os.set_inheritable(fd, False)


def confine(sandbox: Sandbox, state_dir: Path, workspace: Path, code_files: list[str]) -> None:
    """Raises `CannotConfine` unless all of it is in force."""
    if not LINUX:
        raise CannotConfine("a sandbox needs Linux. Run it there, or remove the child's sandbox.")
    if len(os.listdir("/proc/self/task")) > 1:
        raise CannotConfine("a thread was started with the interpreter, by a .pth file or sitecustomize.")
    seccomp.check()
    workspace.mkdir(mode=0o700, parents=True, exist_ok=True)
    grants = paths.grants(sandbox, state_dir, workspace, code_files)
    drop_privileges()
    landlock.restrict(grants, signals=sandbox.signals)
    # Only now, since the actor may have left a link with this name.
    with contextlib.suppress(OSError):
        (workspace / "tmp").mkdir(exist_ok=True)
    os.environ.setdefault("GIT_CONFIG_NOSYSTEM", "1")  # git gives up if it may not read that file
    os.environ.setdefault("HOME", str(workspace))
    os.environ["TMPDIR"], tempfile.tempdir = str(workspace / "tmp"), None


def seal_sockets(sandbox: Sandbox) -> None:
    seccomp.restrict(network=sandbox.network)
