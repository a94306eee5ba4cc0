"""Importing in the fork server, so that actors start at once and share its memory."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import importlib
import os
import sys
import time
from collections.abc import Callable, Iterator

from ...protocols.class_paths import MAIN_ALIAS
from ...protocols.control_frames import Preload
from ..worker import exiting, worker
from . import seeds
from .child import flush_streams, prepare
from .rehearsal import rehearse
from .slow_imports import warning_if_slow

_PAUSE_EVERY_S = 0.01
_FILL_BYTES = 32_768
_BYTES_HEADER = sys.getsizeof(b"")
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
