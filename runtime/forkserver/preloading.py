"""Importing in the fork server, so that actors start at once and share its memory."""

from __future__ import annotations

import _thread
import contextlib
import ctypes
import gc
import importlib
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator

from ...protocols.class_paths import MAIN_ALIAS
from ...protocols.control_frames import Preload
from ..worker import exiting, worker
from . import seeds
from .child import flush_streams, prepare
from .rehearsal import rehearse

_SLOW_IMPORT_S = 10
_PAUSE_EVERY_S = 0.01
_FILL_BYTES = 32_768
_BYTES_HEADER = sys.getsizeof(b"")
_OUR_FOLDER = os.path.dirname(__file__)
_NATIVE_SIZES = (*range(8192, 1024, -512), *range(1032, 8, -16))
_malloc = ctypes.CDLL(None).malloc
_filler: list[object] = []


def preload(note: Preload) -> None:
    rehearse()
    prepare(note.imports)
    if note.runs_user_code:
        broken: set[str] = set()
        for path in note.modules:
            module = path.partition(":")[0]
            if module not in broken and not _try_preload(path):
                broken.add(module)
        exiting.disown()
    _settle()


def import_libraries(names: list[str], refused: set[str], meanwhile: Callable[[], None]) -> bool:
    """False if that left a thread or brought in a refused module, by a way that the survey could not see."""
    if not names:
        return True
    # Importing multiprocessing gives the main module its alias.
    threads, absent = len(os.listdir("/proc/self/task")), refused - {*sys.modules, MAIN_ALIAS}
    sys.meta_path.insert(0, pauses := _Pauses(meanwhile))
    for name in names:
        # If it fails, an actor that needs it tries again.
        with collecting_seldom(), seeds.noting_generators(), contextlib.suppress(BaseException):
            if ":" in name:
                worker.preload_class(name)
            else:
                importlib.import_module(name)
    sys.meta_path.remove(pauses)
    _settle()
    return len(os.listdir("/proc/self/task")) <= threads and absent.isdisjoint(sys.modules)


@contextlib.contextmanager
def collecting_seldom() -> Iterator[None]:
    """An import makes many objects and little garbage."""
    thresholds = gc.get_threshold()
    gc.set_threshold(200_000)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


class _Pauses:
    """A finder that finds nothing. It lets the fork server's loop turn between the modules of a library."""

    def __init__(self, meanwhile: Callable[[], None]) -> None:
        self._meanwhile = meanwhile
        self._due_at = 0.0

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        if time.monotonic() >= self._due_at:
            self._due_at = float("inf")  # the turn may import something itself
            self._meanwhile()
            self._due_at = time.monotonic() + _PAUSE_EVERY_S


def _settle() -> None:
    gc.collect()
    # Else an actor's look-ups push our entries out, and releasing each one's name copies its page.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    _fill_holes()
    gc.freeze()  # Else each actor's first collection writes to, and so copies, every shared page.
    flush_streams()  # Else each actor prints its own copy of what is buffered.


def _fill_holes() -> None:
    """Use up the free slots among shared objects. An actor that took one would copy the whole page."""
    _filler.append(
        [bytes(size - _BYTES_HEADER) for size in range(48, 513, 16) for _ in range(_FILL_BYTES // size)]
    )
    _filler.append([(object(), float(number)) for number in range(_FILL_BYTES // 32)])
    for size in _NATIVE_SIZES:  # Native code and large objects take theirs from `malloc`.
        for _ in range(_FILL_BYTES // size + 16):
            _malloc(size)


def _try_preload(path: str) -> bool:
    try:
        with warning_if_slow(path, 2):
            worker.preload_class(path)
    except BaseException:
        return False  # The actor imports it again, and reports the cause as its own failure to start.
    return True


@contextlib.contextmanager
def warning_if_slow(path: str, fd: int) -> Iterator[None]:
    """Its thread is unknown to `threading`, since gevent patches a process only if that lists just one."""
    importer, done, ended = _thread.get_ident(), _thread.allocate_lock(), _thread.allocate_lock()

    def watch() -> None:
        try:
            if not done.acquire(timeout=_SLOW_IMPORT_S):
                _warn_of_slow_import(path, fd, importer)
        finally:
            ended.release()

    done.acquire()
    ended.acquire()
    _thread.start_new_thread(watch, ())
    try:
        yield
    finally:
        done.release()
        ended.acquire()


def _warn_of_slow_import(path: str, fd: int, thread: int) -> None:
    stack = traceback.extract_stack(sys._current_frames()[thread])
    if any(frame.name == "__preload__" for frame in stack):
        return  # the module is imported, and its class is only warming up
    start = next((index for index, frame in enumerate(stack) if index and frame.name == "<module>"), 0)
    frames = [frame for frame in stack[start:] if not frame.filename.startswith(("<frozen", _OUR_FOLDER))]
    text = (
        f"bulkheads: {path} is still being imported after {_SLOW_IMPORT_S} s, and its actors wait for it. "
        'If this is the work of the program itself, move it under `if __name__ == "__main__":`.\n'
    )
    os.write(fd, "".join([text, *traceback.format_list(frames)]).encode(errors="backslashreplace"))
