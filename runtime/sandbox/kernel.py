"""System calls that the standard library lacks."""

from __future__ import annotations

import ctypes
import functools
import os
import platform
import struct

_PR_SET_NO_NEW_PRIVS = 38
_CAPABILITY_VERSION = 0x20080522

NUMBERS = {
    "x86_64": {
        "socket": 41,
        "socketpair": 53,
        "prctl": 157,
        "capset": 126,
        "seccomp": 317,
        "prlimit": 302,
        "setpriority": 141,
        "add_key": 248,
        "request_key": 249,
        "keyctl": 250,
        "bpf": 321,
        "shmget": 29,
        "shmat": 30,
        "shmctl": 31,
        "semget": 64,
        "semop": 65,
        "semctl": 66,
        "msgget": 68,
        "msgsnd": 69,
        "msgrcv": 70,
        "msgctl": 71,
        "semtimedop": 220,
        "mq_open": 240,
        "mq_unlink": 241,
        "perf_event_open": 298,
        "io_uring_setup": 425,
    },
    "aarch64": {
        "socket": 198,
        "socketpair": 199,
        "prctl": 167,
        "capset": 91,
        "seccomp": 277,
        "prlimit": 261,
        "setpriority": 140,
        "add_key": 217,
        "request_key": 218,
        "keyctl": 219,
        "bpf": 280,
        "shmget": 194,
        "shmat": 196,
        "shmctl": 195,
        "semget": 190,
        "semop": 193,
        "semctl": 191,
        "msgget": 186,
        "msgsnd": 189,
        "msgrcv": 188,
        "msgctl": 187,
        "semtimedop": 192,
        "mq_open": 180,
        "mq_unlink": 181,
        "perf_event_open": 241,
        "io_uring_setup": 425,
    },
}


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
    if platform.machine() not in NUMBERS or struct.calcsize("P") != 8:
        raise CannotConfine(f"a sandbox needs a 64-bit Python on {' or '.join(NUMBERS)}.")
    return NUMBERS[platform.machine()]


def drop_privileges() -> None:
    """For good: even under root, no program that this runs can have any."""
    try:
        syscall(numbers()["prctl"], _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
        syscall(numbers()["capset"], struct.pack("Ii", _CAPABILITY_VERSION, 0), bytes(24))
    except OSError as error:
        raise CannotConfine(f"its privileges cannot be dropped: {error.strerror}.") from None
