"""The rehearsal that the fork server runs. It has an interpreter of its own, since it runs only once."""

import subprocess
import sys

import pytest

SCRIPT = """
import os, sys, threading
import pytest
from bulkheads.agents.providers import warmup

events, read = [], []
sys.addaudithook(lambda event, _: events.append(event))
get = type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda environ, name: (read.append(name), get(environ, name))[1]
warmup.warm_up()
assert events and not [event for event in events if event.startswith(("socket.", "_thread.start"))]
assert threading.active_count() == 1
assert read and not [name for name in read if "KEY" in name or "TOKEN" in name]

print("next with a broken SDK", file=sys.stderr)
warmup._try_to_rehearse.cache_clear()
del warmup.anthropic.Anthropic
warmup.warm_up()
"""


@pytest.mark.slow
def test_it_opens_no_socket_starts_no_thread_reads_no_key_and_only_warns_if_it_fails():
    done = subprocess.run([sys.executable, "-c", SCRIPT], env={}, capture_output=True, text=True, timeout=100)
    assert done.returncode == 0, done.stderr
    sound, broken = done.stderr.split("next with a broken SDK\n")
    assert sound == ""
    assert broken.startswith("The warm-up failed (AttributeError")
