"""System calls that the standard library lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import struct

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522

_MACHINES = ("x86_64", "aarch64")
_CALLS = {
    "add_key": (248, 217),
    "bpf": (321, 280),
    "capset": (126, 91),
    "io_uring_setup": (425, 425),
    "ioprio_set": (251, 30),
    "keyctl": (250, 219),
    "mq_open": (240, 180),
    "mq_unlink": (241, 181),
    "msgctl": (71, 187),
    "msgget": (68, 186),
    "msgrcv": (70, 188),
    "msgsnd": (69, 189),
    "perf_event_open": (298, 241),
    "prctl": (157, 167),
    "prlimit": (302, 261),
    "request_key": (249, 218),
    "sched_setaffinity": (203, 122),
    "sched_setattr": (314, 274),
    "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119),
    "seccomp": (317, 277),
    "semctl": (66, 191),
    "semget": (64, 190),
    "semop": (65, 193),
    "semtimedop": (220, 192),
    "setpriority": (141, 140),
    "shmat": (30, 196),
    "shmctl": (31, 195),
    "shmget": (29, 194),
    "socket": (41, 198),
    "socketpair": (53, 199),
}
"""Each system call's number on each of those machines."""


class CannotConfine(Exception):
    """The kernel cannot enforce what was asked, or what was asked would not confine."""


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.syscall.restype = ctypes.c_long
    return libc


def syscall(number: int, *arguments: int | bytes | None) -> int:
    converted = (ctypes.c_long(value) if isinstance(value, int) else value for value in arguments)
    result = int(_libc().syscall(ctypes.c_long(number), *converted))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def numbers() -> dict[str, int]:
    if platform.machine() not in _MACHINES or struct.calcsize("P") != 8:
        raise CannotConfine(f"a sandbox needs a 64-bit Python on {' or '.join(_MACHINES)}.")
    return {name: each[_MACHINES.index(platform.machine())] for name, each in _CALLS.items()}


def drop_privileges() -> None:
    """For good: even under root, no program that this runs can have any."""
    try:
        syscall(numbers()["prctl"], _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        syscall(numbers()["capset"], struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    except OSError as error:
        raise CannotConfine(f"its privileges cannot be dropped: {error.strerror}.") from None
