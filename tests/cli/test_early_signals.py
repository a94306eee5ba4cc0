"""A stop signal that comes while the command is still importing."""

import signal
import subprocess
import sys

import pytest

SIGNAL_AT_IMPORT = """
import os, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
from bulkheads.cli import main
assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])

class Signaller:
    def find_spec(self, name, *_):
        if name == "click":
            os.kill(os.getpid(), int(sys.argv[1]))

sys.meta_path.insert(0, Signaller())
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("command", "number", "code"),
    [
        ("run", signal.SIGTERM, 0),
        ("run", signal.SIGINT, 0),
        ("run", signal.SIGHUP, 1),  # a reload, so it goes on to find that there is no file
        ("status", signal.SIGTERM, -signal.SIGTERM),
        ("status", signal.SIGINT, 130),
    ],
)
def test_it_ends_the_command_as_a_later_one_would(command, number, code, tmp_path):
    line = [sys.executable, "-c", SIGNAL_AT_IMPORT, str(int(number)), command]
    done = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == code, done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.iterdir()) == []
