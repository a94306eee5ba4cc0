"""Be a node's host until a signal, `stop` or the root ends it, and reload it when asked."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import bulkheads
from bulkheads import Node, NodeDown, ReloadFailed

from . import STOP_SIGNALS
from .nodelog import keep_own_records
from .reporting import Reporting
from .systemd import Notifier
from .watch import Watcher

log = logging.getLogger("bulkheads")

_SIGNALS = (*STOP_SIGNALS, signal.SIGHUP)
_LOOK_S = 0.1


class _Signalled(BaseException):
    """Raised in the main thread, since nothing else can cut `start` short."""


def is_under_nohup() -> bool:
    return signal.getsignal(signal.SIGHUP) == signal.SIG_IGN


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


@contextlib.contextmanager
def _until_signalled(on_hangup: Callable[[], None]) -> Iterator[Callable[[], bool]]:
    """The first stop signal leaves the block. Later ones do nothing, so that the stop stays in order.

    Python drops an exception that is raised inside a finalizer, so the block can also ask whether one came.
    The block must unblock `_SIGNALS`: one that is pending would otherwise raise before the block is entered.
    """
    is_armed = True
    had_terminal, under_nohup = _has_terminal(), is_under_nohup()

    def on_signal(number: int, _: object) -> None:
        nonlocal is_armed, had_terminal
        if number == signal.SIGHUP:
            # A terminal that closes sends it too, and that is no request for a reload.
            if not had_terminal or _has_terminal():
                on_hangup()
                return
            had_terminal = False
            if under_nohup:
                return
        if is_armed:
            is_armed = False
            raise _Signalled(signal.Signals(number).name)

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        for number in _SIGNALS:
            signal.signal(number, on_signal)
        yield lambda: not is_armed
    except _Signalled as signalled:
        log.info("Stopped by %s.", signalled)
    finally:
        is_armed = False
        for number in _SIGNALS:  # Python puts the default back as it exits, unless the signal is ignored
            signal.signal(number, signal.SIG_IGN)


def host(
    file: Path,
    state_dir: Path,
    fsync: bool | None,
    watch: bool,
    reporting: Reporting,
    on_up: Callable[[Node], None] | None = None,
) -> None:
    """Return once the node has stopped. Raises `StartFailed`, or `NodeDown` if the root gives up."""
    hangups: set[str] = set()
    systemd = Notifier()
    with _until_signalled(lambda: hangups.add("SIGHUP")) as was_signalled, contextlib.ExitStack() as stack:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
        url = stack.enter_context(reporting.serving_metrics(state_dir))
        watcher = Watcher(file, state_dir) if watch else None  # first, so an edit during the start counts
        # Without the flag, the file's own setting stands.
        settings: dict[str, Any] = {} if fsync is None else {"fsync": fsync}
        node = bulkheads.start(file, state_dir=state_dir, **settings)
        with reporting.hosting(node), systemd.serving(node):
            keep_own_records(node.state_dir)
            if url:
                log.info("Serving %s/metrics and %s/healthz", url, url)
            log.info("The tree is up, with its state in %s.", node.state_dir)
            if on_up:
                on_up(node)
            while not (was_signalled() or node.wait(_LOOK_S)):
                if hangups:
                    _reload(node, systemd, hangups.pop())
                elif watcher and (changed := watcher.changed()):
                    _reload(node, systemd, f"a change to {changed}")
        log.info("Stopped.")


def _reload(node: Node, systemd: Notifier, cause: str) -> None:
    log.info("Reloading after %s.", cause)
    with contextlib.suppress(ReloadFailed, NodeDown), systemd.reloading():  # the node logs why
        node.reload()
