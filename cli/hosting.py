"""Be a node's host until a signal, `stop` or the root ends it."""

from __future__ import annotations

import contextlib
import logging
import re
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import bulkheads
from bulkheads import Node

from .text import safe

log = logging.getLogger("bulkheads")


class _Signalled(BaseException):
    """Raised in the main thread, since nothing else can cut `start` short."""


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        # Further lines are indented, so that an error's text cannot pass for an entry of its own.
        return safe(super().format(record), multiline=True).replace("\n", "\n    ")


def without_entries(output: str) -> str:
    """What was printed, without what was logged."""
    return re.sub(r"(?m)^\d{4}-\d\d-\d\d [\d:,]+ [A-Z]+ .*\n(?:    .*\n)*", "", output)


def stop_signals() -> list[signal.Signals]:
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    return [signal.SIGTERM, signal.SIGINT, *([] if under_nohup else [signal.SIGHUP])]


@contextlib.contextmanager
def _until_signalled() -> Iterator[Callable[[], bool]]:
    """The first signal leaves the block. Later ones do nothing, so that the stop stays in order.

    Python drops an exception that is raised inside a finalizer, so the block can also ask whether one came.
    """
    numbers, is_armed = stop_signals(), True

    def on_signal(number: int, _: object) -> None:
        nonlocal is_armed
        if is_armed:
            is_armed = False
            raise _Signalled(signal.Signals(number).name)

    try:
        for number in numbers:
            signal.signal(number, on_signal)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
        yield lambda: not is_armed
    except _Signalled as signalled:
        log.info("Stopped by %s.", signalled)
    finally:
        is_armed = False
        for number in numbers:  # Python puts the default back as it exits, unless the signal is ignored
            signal.signal(number, signal.SIG_IGN)


def host(file: Path, state_dir: Path, fsync: bool, on_up: Callable[[Node], None] | None = None) -> None:
    """Return once the node has stopped. Raises `StartFailed`, or `NodeDown` if the root gives up."""
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    with _until_signalled() as was_signalled:
        # Without the flag, the file's own setting stands.
        node = (
            bulkheads.start(file, state_dir=state_dir, fsync=True)
            if fsync
            else bulkheads.start(file, state_dir=state_dir)
        )
        with node:
            log.info("The tree is up, with its state in %s.", node.state_dir)
            if on_up:
                on_up(node)
            while not (was_signalled() or node.wait(1)):
                pass
        log.info("Stopped.")
