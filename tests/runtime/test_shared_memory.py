"""What `multiprocessing` keeps in /dev/shm goes with its actor, since it would hold memory until a reboot."""

import os
import signal
import subprocess
import sys
from multiprocessing import resource_tracker
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import pytest
from support import is_alive, kill, pid_of, until

from bulkheads import Actor, Child, handler

SCRIPT = """
import time
from multiprocessing.shared_memory import SharedMemory
print((memory := SharedMemory(create=True, size=1)).name, flush=True)
time.sleep(600)
"""


class Sharer(Actor):
    @handler
    def share(self) -> list[str]:
        """One segment of its own, and one of a subprocess that has its own tracker."""
        self.memory = SharedMemory(create=True, size=1)
        self.script = subprocess.Popen([sys.executable, "-Sc", SCRIPT], stdout=subprocess.PIPE, text=True)
        return [self.memory.name, self.script.stdout.readline().strip()]

    @handler
    def track(self) -> int:
        resource_tracker.ensure_running()
        return resource_tracker._resource_tracker._pid

    @handler
    def sees(self, pid: int) -> bool:
        return is_alive(pid)


@pytest.mark.parametrize("victim", ["nobody", "actor", "fork_server", "supervisor"])
def test_segments_go_with_their_actor(run, victim):
    node = run(Child("a", Sharer))
    segments = [Path("/dev/shm", name) for name in node.ref("a").call("share")]
    try:
        assert all(map(os.path.exists, segments))
        if victim == "nobody":
            node.stop()
        else:
            kill(pid_of(node, "a") if victim == "actor" else getattr(node.stats(), f"{victim}_pid"))
        until(lambda: not any(map(os.path.exists, segments)))
    finally:
        for segment in segments:
            segment.unlink(missing_ok=True)


@pytest.mark.parametrize("victim", ["actor", "fork_server"])
def test_a_tracker_that_does_not_end_is_killed_before_the_restart(run, victim):
    node = run(Child("a", Sharer))
    tracker, actor = node.ref("a").call("track"), pid_of(node, "a")
    kill(tracker, signal.SIGSTOP)
    kill(actor if victim == "actor" else node.stats().fork_server_pid)
    until(lambda: not is_alive(actor))
    assert not node.ref("a").call("sees", tracker)
