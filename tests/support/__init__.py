"""What tests of real processes share."""

import contextlib
import os
import resource
import signal
import time
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def sized(usual, full):
    """A size that keeps `make test` short, or the one that `make test-full` runs."""
    return full if os.environ.get("BULKHEADS_FULL") else usual


def until(condition, timeout_s=30):
    """Return the condition's first true value. The bound only turns a hang into a failure."""
    began = time.monotonic()
    while not (value := condition()):
        waited_s = time.monotonic() - began
        assert waited_s < timeout_s, "the condition never came true"
        time.sleep(min(max(0.005, waited_s / 10), 0.1))  # a long wait should leave the cores to other tests
    return value


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def kill(pid, number=signal.SIGKILL):
    assert pid > 1
    os.kill(pid, number)


def pid_of(node, name):
    return until(lambda: node.status()[name].pids)[0]


def note(path, text):
    """Leave a line that outlives the process that wrote it."""
    with open(path, "a") as file:
        file.write(f"{text}\n")


def notes(path):
    return Path(path).read_text().splitlines() if Path(path).exists() else []


def wait_for_file(path):
    """Hold a handler until the test lets it go."""
    until(Path(path).exists, 100)


@contextlib.contextmanager
def full_disk(node):
    """No write by the supervisor process succeeds."""
    before = resource.prlimit(node.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.pid, resource.RLIMIT_FSIZE, (0, before[1]))
    try:
        yield
    finally:
        resource.prlimit(node.pid, resource.RLIMIT_FSIZE, before)
