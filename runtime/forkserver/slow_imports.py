"""The warning that an actor's module is taking long to import."""

from __future__ import annotations

import _thread
import contextlib
import os
import sys
import traceback
from collections.abc import Iterator

_SLOW_IMPORT_S = 10
_OUR_FOLDER = os.path.dirname(__file__)

no_warning = _thread.allocate_lock()
"""Hold it to list the open files without those that a warning reads its source lines from."""


@contextlib.contextmanager
def warning_if_slow(path: str, fd: int) -> Iterator[None]:
    """Its thread is unknown to `threading`, since gevent patches a process only if that lists just one."""
    importer, done, ended = _thread.get_ident(), _thread.allocate_lock(), _thread.allocate_lock()

    def watch() -> None:
        try:
            if not done.acquire(timeout=_SLOW_IMPORT_S):
                with no_warning:
                    _warn_of_slow_import(path, fd, importer)
                done.acquire()  # a survey would blame the end of this thread on the library that is loading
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
