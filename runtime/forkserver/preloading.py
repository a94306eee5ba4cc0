"""Importing the user's code ahead of time, so that actors start at once and share its memory."""

from __future__ import annotations

import gc
import sys
import threading
import traceback

from ...protocols.pipes import Preload
from .actor import flush_streams, prepare, worker

_SLOW_IMPORT_S = 10
_FILL_BYTES = 32_768
_BYTES_HEADER = sys.getsizeof(b"")
_filler: list[object] = []


def preload(note: Preload) -> None:
    prepare(note.imports)
    broken: set[str] = set()
    for path in note.modules:
        module = path.partition(":")[0]
        if module not in broken and not _try_preload(path):
            broken.add(module)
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


def _try_preload(path: str) -> bool:
    warning = threading.Timer(_SLOW_IMPORT_S, _warn_of_slow_import, [path])
    warning.start()
    try:
        worker.preload_class(path)
    except BaseException:
        return False  # The actor imports it again, and reports the cause as its own failure to start.
    finally:
        warning.cancel()
        warning.join()
    return True


def _warn_of_slow_import(path: str) -> None:
    stack = traceback.extract_stack(sys._current_frames()[threading.main_thread().ident or 0])
    if any(frame.name == "__preload__" for frame in stack):
        return  # the module is imported, and its class is only warming up
    start = next((index for index, frame in enumerate(stack) if index and frame.name == "<module>"), 0)
    frames = [frame for frame in stack[start:] if not frame.filename.startswith("<frozen")]
    sys.stderr.write(
        f"bulkheads: {path} is still being imported after {_SLOW_IMPORT_S} s, and its actors wait for it. "
        'If this is the work of the program itself, move it under `if __name__ == "__main__":`.\n'
        + "".join(traceback.format_list(frames))
    )
