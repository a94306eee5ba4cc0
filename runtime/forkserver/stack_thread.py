"""The thread in each actor that tells where the others are.

It is asked through the actor's socket, and answers under the GIL, so it interrupts and races with nothing.
If the GIL is never released, the fork server signals this thread alone, and faulthandler answers from it.
Only then is that safe: faulthandler takes no lock, and could crash on a frame that is changing.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import asyncio
import contextlib
import faulthandler
import itertools
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FrameType
from typing import Any

from ...protocols.control_frames import wire_text
from ..system import processes

THREAD_NAME = "bulkheads-stack"
SIGNAL = signal.SIGURG
"""Ignored by default, so it is harmless even if the actor's code has reset it."""
STACK = b"\x02"
"""Begins the packet of an answer. faulthandler's many packets are printable."""

_OTHER_SIGNALS = tuple(int(number) for number in signal.valid_signals() if number != SIGNAL)
_MAX_FRAMES = 100
_MAX_TASKS = 100
_MAX_BYTES = 60_000
_START_WAIT_S = 5
# Taken before the user's imports, since gevent replaces them.
_start_thread, _new_lock = _thread.start_new_thread, _thread.allocate_lock


def start(fd: int) -> None:
    faulthandler.register(SIGNAL, fd)
    ready = _new_lock()
    ready.acquire()
    with contextlib.suppress(RuntimeError):  # no thread is to be had
        _start_thread(_answer, (fd, ready))
        ready.acquire(timeout=_START_WAIT_S)  # or the actor could take the GIL for good first


def _answer(fd: int, ready: _thread.LockType) -> None:
    _signal.pthread_sigmask(signal.SIG_SETMASK, _OTHER_SIGNALS)  # the wrapper's enums would copy pages
    processes.set_name(THREAD_NAME)
    ready.release()
    with contextlib.suppress(OSError):
        while os.read(fd, 1):
            with contextlib.suppress(Exception):
                os.write(fd, STACK + wire_text("\n".join(_sections()), 50_000).encode()[:_MAX_BYTES])


def _sections() -> Iterator[str]:
    """It reads no source file, since each system call would give up the GIL."""
    tops = sys._current_frames()
    del tops[_thread.get_ident()]
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    main = threading.main_thread().ident
    stacks = {ident: list(_callers(tops[ident])) for ident in sorted(tops, key=lambda ident: ident != main)}
    for ident, frames in stacks.items():
        yield _section(f"Thread {names.get(ident, hex(ident))}", frames)
        # A thread with an event loop shows only that loop, whatever its handler is waiting for.
        for frame in frames:
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
                yield from _task_sections(frame.f_locals["self"])


def _task_sections(loop: asyncio.AbstractEventLoop) -> Iterator[str]:
    """Tasks that wait in the same place share a section, and the rarest place comes first."""
    groups: dict[tuple[Any, ...], tuple[list[FrameType], list[str]]] = {}
    for task in asyncio.all_tasks(loop):
        frames = list(_awaited(task.get_coro()))[::-1]
        place = tuple((frame.f_code, frame.f_lineno) for frame in frames)
        groups.setdefault(place, (frames, []))[1].append(task.get_name())
    for frames, names in sorted(groups.values(), key=lambda group: len(group[1]))[:_MAX_TASKS]:
        more = f" and {len(names) - _MAX_TASKS:,} more" if len(names) > _MAX_TASKS else ""
        yield _section(f"Task {', '.join(sorted(names)[:_MAX_TASKS])}{more}", frames)


def _callers(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def _awaited(coroutine: Any) -> Iterator[FrameType]:
    while frame := getattr(coroutine, "cr_frame", None):
        yield frame
        coroutine = coroutine.cr_await


def _section(title: str, frames: Iterable[FrameType]) -> str:
    lines = [
        f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n'
        for frame in itertools.islice(frames, _MAX_FRAMES + 1)
    ]
    if len(lines) > _MAX_FRAMES:
        lines[-1] = "  ...\n"
    return f"{title} (most recent call first):\n{''.join(lines)}"
