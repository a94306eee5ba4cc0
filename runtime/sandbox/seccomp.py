"""seccomp: which sockets a process may make, and the ways to a neighbour that Landlock does not see."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import socket
import struct

from .kernel import CannotConfine, numbers, syscall

_ARCHITECTURES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_SET_FILTER, _IS_AVAILABLE, _ALL_THREADS = 1, 2, 1
_LOAD, _AND, _IF_EQUAL, _IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_ALLOW, _ERRNO = 0x7FFF0000, 0x00050000
_X32 = 0x40000000
_SOCKET_TYPE = 0xF
_IO_OF_PROCESS = 1
_DENIED = (
    *("add_key", "request_key", "keyctl", "bpf", "perf_event_open", "mq_open", "mq_unlink"),
    *("shmget", "shmat", "shmctl", "semget", "semop", "semctl", "semtimedop"),
    *("msgget", "msgsnd", "msgrcv", "msgctl"),
    "io_uring_setup",  # it can make sockets without this filter's knowledge
)

Program = list[tuple[int, int, int, int]]
"""Each instruction is a code, how many to skip if true and if false, and a value."""

_YES: Program = [(_RETURN, 0, 0, _ALLOW)]
_NO: Program = [(_RETURN, 0, 0, _ERRNO | errno.EPERM)]
_IGNORE: Program = [(_RETURN, 0, 0, _ERRNO)]


def check() -> None:
    try:
        syscall(numbers()["seccomp"], _IS_AVAILABLE, 0, struct.pack("I", _ERRNO))
    except OSError:
        raise CannotConfine("this kernel, or this container, does not allow seccomp filters.") from None


def restrict(*, network: bool) -> None:
    """It holds for every thread, and all that they start."""
    program = _program(network)
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
    try:
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        if syscall(numbers()["seccomp"], _SET_FILTER, _ALL_THREADS, header):
            raise CannotConfine("one of its threads cannot take the seccomp filter.")
    except OSError as error:
        raise CannotConfine(f"seccomp refused its filter: {error.strerror}.") from None


def _program(network: bool) -> Program:
    number = numbers()
    rules: dict[str, Program] = dict.fromkeys(_DENIED, _NO) | {
        "socket": _only(0, [socket.AF_INET, socket.AF_INET6] if network else []),
        # One of a pair of datagram sockets can be pointed at any other.
        "socketpair": _only(1, [socket.SOCK_STREAM, socket.SOCK_SEQPACKET], _SOCKET_TYPE),
        # A CPU limit of 0 is as good as a SIGKILL.
        "prlimit": _only(0, [0]),
        "sched_setaffinity": _only(0, [0]),
        "sched_setattr": _only(0, [0]),
        # Libraries set these for each of their threads, by its id, and some abort at an error.
        "sched_setscheduler": _only(0, [0], otherwise=_IGNORE),
        "sched_setparam": _only(0, [0], otherwise=_IGNORE),
        "setpriority": [_argument(0), (_IF_EQUAL, 1, 0, os.PRIO_PROCESS), *_NO, *_only(1, [0])],
        "ioprio_set": [_argument(0), (_IF_EQUAL, 1, 0, _IO_OF_PROCESS), *_NO, *_only(1, [0])],
    }
    program = [
        *((_LOAD, 0, 0, _ARCHITECTURE), (_IF_EQUAL, 1, 0, _ARCHITECTURES[platform.machine()]), *_NO),
        *((_LOAD, 0, 0, _NUMBER), (_IF_AT_LEAST, 0, 1, _X32), *_NO),
    ]
    for name, rule in rules.items():
        program += [(_IF_EQUAL, 0, len(rule), number[name]), *rule]
    return program + _YES


def _argument(place: int) -> tuple[int, int, int, int]:
    """Its low half, which is all that the kernel reads of an int."""
    return _LOAD, 0, 0, _FIRST_ARGUMENT + 8 * place


def _only(place: int, values: list[int], mask: int = 0xFFFFFFFF, otherwise: Program = _NO) -> Program:
    tests = [(_IF_EQUAL, len(values) - done, 0, int(value)) for done, value in enumerate(values)]
    return [_argument(place), (_AND, 0, 0, mask), *tests, *otherwise, *_YES]
