"""Landlock: which files a process may use, and that it may not signal or inspect any but its own."""

from __future__ import annotations

import os
import stat
import struct
from collections.abc import Iterable

from .kernel import CannotConfine, syscall

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_SCOPE_SIGNAL = 2

_EXECUTE, _WRITE_FILE, _READ_FILE, LIST = 1, 2, 4, 8
_MAKE_DEVICE = 1 << 6 | 1 << 11
_TRUNCATE = 1 << 14
_ALL = (1 << 15) - 1
_OF_A_FILE = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

READ = _EXECUTE | _READ_FILE | LIST
WRITE = _ALL & ~_MAKE_DEVICE


def version() -> int:
    try:
        return syscall(_CREATE_RULESET, None, 0, _ASK_VERSION)
    except OSError:
        return 0


def restrict(grants: Iterable[tuple[str, int]], *, signals: bool) -> None:
    """Allow only these paths, each with its rights. It holds for this thread and all that it starts."""
    if (found := version()) < 3:
        raise CannotConfine(
            f"this kernel {'has too old a' if found else 'has no'} Landlock. A sandbox needs Linux 6.12, "
            "with landlock among its security modules, and a container that allows its system calls."
        )
    if found < 6 and not signals:
        raise CannotConfine("only Linux 6.12 or later can block signals. Upgrade, or set signals = true.")
    try:
        handled = struct.pack("Q", _ALL) if signals else struct.pack("QQQ", _ALL, 0, _SCOPE_SIGNAL)
        ruleset = syscall(_CREATE_RULESET, handled, len(handled), 0)
        for path, rights in grants:
            _allow(ruleset, path, rights)
        syscall(_RESTRICT_SELF, ruleset, 0)
        os.close(ruleset)
    except OSError as error:
        raise CannotConfine(f"Landlock refused its rules: {error}.") from None


def _allow(ruleset: int, path: str, rights: int) -> None:
    """The path has been resolved and checked, so a link that has taken its place since is not followed."""
    try:
        fd = os.open(path, os.O_PATH | os.O_NOFOLLOW | os.O_CLOEXEC)
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return  # it grants less, never more
    try:
        mode = os.fstat(fd).st_mode
        rights &= _ALL if stat.S_ISDIR(mode) else _OF_A_FILE
        if rights and not stat.S_ISLNK(mode) and os.readlink(f"/proc/self/fd/{fd}") == path:
            syscall(_ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, fd), 0)
    finally:
        os.close(fd)
