"""The `bulkheads` command. It imports next to nothing until `main` holds the stop signals back."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Sequence

STOP_SIGNALS = (signal.SIGTERM, signal.SIGINT)


def main(args: Sequence[str] | None = None) -> None:
    """Run one command and exit: 0 if it worked, 1 if it failed, 2 for bad usage, 130 after Ctrl-C."""
    # What a signal means depends on the command, so one that comes during the imports must wait.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOP_SIGNALS, signal.SIGHUP))
    with contextlib.ExitStack() as held:
        held.callback(signal.pthread_sigmask, signal.SIG_SETMASK, before)
        from .commands import dispatch

        sys.exit(dispatch(args, held))
