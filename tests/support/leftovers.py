"""The check that the tests leave no process and no temporary file behind."""

import contextlib
import os
import shutil
import tempfile
import time

import psutil
import pytest

_MARKER = "BULKHEADS_TEST_RUN"
_DYING_S = 10
_reported = set()


@contextlib.contextmanager
def none_allowed():
    """All that starts meanwhile inherits a marker, and a temporary directory for `check_files`."""
    folder = tempfile.mkdtemp(prefix="bht-")  # short, since sockets' paths go in it
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv(_MARKER, folder)
            patch.setenv("TMPDIR", folder)
            patch.setattr(tempfile, "tempdir", folder)
            yield
        deadline = time.monotonic() + _DYING_S
        while (alive := _marked(folder)) and time.monotonic() < deadline:
            time.sleep(0.05)
        assert not alive, f"The tests left these processes behind: {alive}"
    finally:
        shutil.rmtree(folder)


def check_files():
    """Each is reported once, so that the module which made it is the one that fails."""
    left = set(os.listdir(tempfile.gettempdir())) - _reported
    _reported.update(left)
    assert not left, f"This module's tests left these temporary files behind: {left}"


def _marked(folder):
    processes = psutil.process_iter(["name", "cmdline", "environ", "status"])
    ours = psutil.Process().children(recursive=True)  # some of which have scrubbed their environment
    return [
        f"{process.pid} {process.info['name']} {process.info['cmdline']}"
        for process in processes
        if (process.info["environ"] or {}).get(_MARKER) == folder
        or (process in ours and process.info["status"] != psutil.STATUS_ZOMBIE)
    ]
