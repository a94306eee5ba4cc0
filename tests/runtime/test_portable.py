"""A node on the paths that systems other than Linux take. It is all the evidence that there is for macOS."""

import os
import subprocess
import sys

import pytest
from support import TESTS

PROGRAM = """
from support import is_alive, kill, pid_of, until
from support.actors.node import Keeper

from bulkheads import Child, Supervisor, start
from bulkheads.runtime.system.processes import LINUX

with start(Supervisor("root", [Child("a", Keeper)])) as node:
    node.ref("a").call("keep", 1)
    kill(first := pid_of(node, "a"))
    until(lambda: not is_alive(first))
    node.ref("a").call("keep", 2)
    pids = [first, pid_of(node, "a"), node.pid, node.stats().fork_server_pid]
    kill(node.pid)
    kept = node.ref("a").call("kept")
    pids += [pid_of(node, "a"), node.pid, node.stats().fork_server_pid]
until(lambda: not any(map(is_alive, pids)))
print(LINUX, kept)
"""


@pytest.mark.cold
@pytest.mark.slow
def test_it_restarts_an_actor_and_its_supervisor_process_and_leaves_nothing():
    env = os.environ | {"_BULKHEADS_PORTABLE": "1"}
    said = subprocess.check_output([sys.executable, "-c", PROGRAM], cwd=TESTS, env=env, text=True, timeout=90)
    assert said == "False [1, 2]\n"
