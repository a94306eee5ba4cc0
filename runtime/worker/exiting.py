"""Ending an actor's process as an interpreter ends, but without freeing its objects.

Freeing them would copy every page that is shared with the fork server, and would finalize what is the fork
server's. It would also close the layers of a file that is in a cycle in no order, and so lose its buffer.
"""

from __future__ import annotations

import asyncio
import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import logging
import os
import shutil
import sys
import threading
import traceback
import weakref
from collections.abc import Iterable, Iterator
from types import AsyncGeneratorType, CoroutineType, FrameType, FunctionType, ModuleType
from typing import Any

_SHARED_KINDS = (type, ModuleType, FunctionType, FrameType)
"""Each leads to a module's globals, and so to everything."""
_LOOP_KINDS = (asyncio.Task, CoroutineType, AsyncGeneratorType)
"""They cannot end without their event loop, and would only complain."""
_flush_c_streams = ctypes.CDLL(None).fflush
_inherited_files: list[Any] = []


def finish(*, joins_threads: bool, in_use: Iterable[object]) -> None:
    """What `in_use` refers to is not finalized. Any step may hang, so the caller must be under a deadline."""
    flush_files()  # first, so that it is done whatever hangs
    if joins_threads:
        with _reporting():
            threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    threading.excepthook = lambda _: None  # an interpreter would have stopped daemon threads by now
    _finalize(in_use)


def flush_files() -> None:
    for file in _owners_first([*_writable(_finalizable()), *_inherited_files]):
        with contextlib.suppress(Exception):  # closing it will say so
            file.flush()
    _flush_c_streams(None)


def disown() -> None:
    """In a fork server that has run the user's modules: no actor is to clean up what all of them share."""
    flush_files()
    _inherited_files[:] = _writable(_finalizable())
    for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
        finalizer.atexit = False
    atexit._clear()
    # These serve what an actor makes later, too.
    weakref.finalize._registered_with_atexit = False  # type: ignore[attr-defined]
    atexit.register(logging.shutdown)
    if util := sys.modules.get("multiprocessing.util"):
        atexit.register(util._exit_function)


@contextlib.contextmanager
def removing_temporary_files() -> Iterator[None]:
    """For a process that only tries the user's code, and ends without running its hooks."""
    made: list[Any] = []

    def note(event: str, args: tuple[Any, ...]) -> None:
        if event in ("tempfile.mkstemp", "tempfile.mkdtemp") and not os.path.lexists(args[0]):
            made.append(args[0])

    sys.addaudithook(note)
    try:
        yield
    finally:
        for path in made:
            shutil.rmtree(path, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.unlink(path)


def _finalize(in_use: Iterable[object]) -> None:
    streams = (sys.stdin, sys.stdout, sys.stderr, sys.__stdin__, sys.__stdout__, sys.__stderr__)
    kept = set(map(id, _reach([*in_use, *streams])))
    found = [each for each in _finalizable() if not (id(each) in kept or issubclass(type(each), _LOOP_KINDS))]
    # A file that is only read is left open, since closing it would wait for a thread that is reading it.
    if others := [each for each in found if not _is_file(each)]:
        busy = set(map(id, _reach(_locals_of_other_threads())))
        others = [each for each in others if id(each) not in busy]
    for each in _owners_first([*_writable(found), *others]):
        with _reporting():
            _end(each)
    flush_files()  # those that the finalizers opened, and those that are the fork server's


def _end(each: Any) -> None:
    if not _is_file(each):
        type(each).__del__(each)
    elif _writable([each]):
        each.close()
        if isinstance(type(each).__del__, FunctionType):
            type(each).__del__(each)


def _finalizable() -> list[Any]:
    """Files among them. The fork server's objects are frozen, and so not listed."""
    everything = gc.get_objects()
    kinds = list(map(type, everything))  # There may be millions, so no loop over them is in Python.
    keys = list(map(id, kinds))
    distinct = dict(zip(keys, kinds, strict=True))
    wanted = {key for key, kind in distinct.items() if any("__del__" in vars(base) for base in kind.__mro__)}
    return list(itertools.compress(everything, map(wanted.__contains__, keys)))


def _is_file(each: object) -> bool:
    return io.IOBase.__base__ in type(each).__mro__


def _writable(found: Iterable[Any]) -> list[Any]:
    """Those with a `close` in Python come first, since `GzipFile`, for one, is in a cycle with its buffer."""
    files = []
    for each in filter(_is_file, found):
        with contextlib.suppress(Exception):  # it is detached, or was never set up
            if not each.closed and each.writable():
                files.append(each)
    return sorted(files, key=lambda file: not isinstance(type(file).close, FunctionType))


def _locals_of_other_threads() -> Iterator[object]:
    for ident, top in sys._current_frames().items():
        if ident != threading.get_ident():
            for frame, _ in traceback.walk_stack(top):
                if frame.f_locals is not frame.f_globals:
                    yield from list(frame.f_locals.values())


def _owners_first(objects: list[Any]) -> list[Any]:
    """Each comes before all that it refers to, and otherwise the last comes first."""
    wanted = set(map(id, objects))
    return [each for each in _reach(objects) if id(each) in wanted][::-1]


def _reach(roots: Iterable[object]) -> list[Any]:
    """All that they refer to, each after what it refers to itself."""
    order, seen = [], set()
    stack: list[tuple[object, Iterator[object]]] = [(None, iter(roots))]
    while stack:
        for each in stack[-1][1]:
            if id(each) not in seen and not issubclass(type(each), _SHARED_KINDS):
                seen.add(id(each))
                stack.append((each, filter(gc.is_tracked, gc.get_referents(each))))
                break
        else:
            order.append(stack.pop()[0])
    return order


@contextlib.contextmanager
def _reporting() -> Iterator[None]:
    try:
        yield
    except BaseException:
        with contextlib.suppress(Exception):
            traceback.print_exc()
