"""For tests that kill the node's own processes."""

import contextlib
import itertools
import json
import signal

import pytest

from support import kill, notes

PARTS = ["supervisor", "fork_server", "host"]


def combinations(parts):
    found = [chosen for count in (1, 2, 3) for chosen in itertools.combinations(parts, count)]
    return pytest.mark.parametrize("victims", found, ids="+".join)


def kill_together(pids):
    """Stop them first, so that none can react to the death of another."""
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                kill(pid, number)


def bred(folder):
    return [pid for line in notes(folder / "pids") for pid in json.loads(line)]
