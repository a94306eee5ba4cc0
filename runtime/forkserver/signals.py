"""The signals that the fork server takes for itself, and gives back in each actor."""

from __future__ import annotations

import contextlib
import os
import signal
from collections.abc import Iterator
from typing import Any

DUMP_STACK = signal.SIGUSR2
INTERRUPT = signal.SIGVTALRM
"""It dumps the stack too, and then raises in the running handler."""

_TAKEN = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD)
_HELD = (*_TAKEN, DUMP_STACK)


def _do_nothing(number: int, frame: object) -> None:
    """Unlike SIG_IGN, this is not inherited by the programs that an import runs."""


class Signals:
    """From its creation, a signal sent to the whole service cannot end the process that must clean up."""

    def __init__(self) -> None:
        self._for_actors: dict[int, Any] = {}
        self._pipe: tuple[int, ...] = ()
        self._take()

    def listen(self) -> int:
        """A descriptor that turns readable when a child changes state. Call it after the user's imports."""
        self._take()
        self._pipe = os.pipe()
        for fd in self._pipe:
            os.set_blocking(fd, False)
        signal.set_wakeup_fd(self._pipe[1], warn_on_full_buffer=False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)
        return self._pipe[0]

    def give_back(self) -> None:
        """In a new actor, restore the defaults, or the handlers that the user's modules installed."""
        signal.set_wakeup_fd(-1)
        for fd in self._pipe:
            os.close(fd)
        for number, handler in self._for_actors.items():
            signal.signal(number, handler)

    def _take(self) -> None:
        for number in _TAKEN:
            previous = signal.signal(number, _do_nothing)
            is_users = previous not in (None, _do_nothing, signal.default_int_handler)
            self._for_actors[number] = previous if is_users else signal.SIG_DFL


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Fork under this, so that a signal sent to the new actor waits until its own handling is in place."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _HELD)
    try:
        yield
    finally:
        release()


def release() -> None:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _HELD)


def release_for_exec() -> None:
    """A request for the stack stays held, since it would kill an interpreter that is still starting."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _TAKEN)
