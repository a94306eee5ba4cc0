"""Asking living actors for their stacks. `stack_thread` is the other end. Each question gets one answer."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from ...protocols.control_frames import Dumped
from ..system import processes
from . import stack_thread
from .descriptors import ends_dump, tidy_stack

ENDED = "Its process has ended."
IMPORTING = "Its process is yet to be made, since its modules are being imported."
STOPPED = "Its process is stopped, as by SIGSTOP, and cannot answer until it gets SIGCONT."

_SILENT = "Its process does not answer. It may be starting, starved, or in an uninterruptible call."
_GIL_WAIT_S = 0.5
_ANSWER_WAIT_S = 3.0
_QUIET_S = 0.1
_MAX_BYTES = 2**18


@dataclass
class _Question:
    pid: int
    due_at: float
    give_up_at: float
    askers: int = 1
    signalled: bool = False
    heard: bytearray = field(default_factory=bytearray)


class StackRequests:
    def __init__(self, send: Callable[[Dumped], None]) -> None:
        self._send = send
        self._open: dict[str, _Question] = {}

    @property
    def due_at(self) -> float:
        return min(question.due_at for question in self._open.values()) if self._open else math.inf

    def ask(self, process: str, pid: int, fd: int) -> None:
        if process in self._open:
            self._open[process].askers += 1
            return
        now = time.monotonic()
        self._open[process] = _Question(pid, now + _GIL_WAIT_S, now + _ANSWER_WAIT_S)
        with contextlib.suppress(OSError):
            os.write(fd, b"?")

    def hear(self, process: str, packet: bytes) -> None:
        if (question := self._open.get(process)) is None:
            return
        if packet.startswith(stack_thread.STACK):
            self._answer(process, packet[1:])
        elif question.signalled:
            question.heard += packet
            if len(question.heard) > _MAX_BYTES:
                self._answer(process, question.heard)
            else:  # What looks like the end may be followed by another thread.
                wait_s = _QUIET_S if ends_dump(question.heard[-100:]) else math.inf
                question.due_at = min(question.give_up_at, time.monotonic() + wait_s)

    def refuse(self, process: str, problem: str) -> None:
        if process in self._open:
            self._answer(process, b"", problem)

    def check(self, now: float) -> None:
        for process, question in list(self._open.items()):
            if now < question.due_at:
                continue
            if question.signalled:
                self._answer(process, question.heard, "" if question.heard else _SILENT)
            else:
                question.signalled, question.due_at = True, question.give_up_at
                _signal_witness(question.pid)

    def _answer(self, process: str, stack: bytes | bytearray, problem: str = "") -> None:
        for _ in range(self._open.pop(process).askers):
            self._send(Dumped(process, tidy_stack(stack), problem))


def _signal_witness(pid: int) -> None:
    """Linux gives a signal to the thread whose id it was sent to, so no other's system call is cut short."""
    with contextlib.suppress(OSError):
        for thread in sorted(map(int, os.listdir(f"/proc/{pid}/task"))):
            name = processes.read_proc(pid, f"task/{thread}/comm").strip()
            if thread != pid and name == stack_thread.THREAD_NAME.encode():
                os.kill(thread, stack_thread.SIGNAL)
                return
