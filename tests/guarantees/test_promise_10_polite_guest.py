"""Promise 10: a node changes nothing in its host."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import TESTS, kill, until
from support.actors.faults import Keeper, Stage, puppet

import bulkheads
from bulkheads import Supervisor

GUEST = """
import gc, logging, multiprocessing, os, resource, signal, sys, threading
import bulkheads

def look():
    return {
        "handlers": [signal.getsignal(number) for number in signal.valid_signals()],
        "mask": signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "paths": [os.getcwd(), *sys.path],
        "hooks": [sys.excepthook, threading.excepthook, sys.stdout, sys.stderr],
        "logging": [logging.root.level, *logging.root.handlers],
        "gc": [gc.get_threshold(), gc.get_freeze_count(), sys.getswitchinterval(), sys.getrecursionlimit()],
        "files": resource.getrlimit(resource.RLIMIT_NOFILE),
        "start method": multiprocessing.get_start_method(allow_none=True),
    }

forks = []
os.register_at_fork(before=lambda: forks.append("forked"))
before = look()
child = bulkheads.Child("a", "support.actors.faults:Puppet")
with bulkheads.start(bulkheads.Supervisor("root", [child])) as node:
    node.ref("a").call("do", [])
    during = look()
print([key for key in before if not before[key] == during[key] == look()[key]] + forks)
"""


@contextlib.contextmanager
def frozen(pid):
    kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGCONT)


@pytest.mark.slow
def test_a_polite_guest_changes_no_global_and_never_forks_the_host():
    environment = os.environ | {"PYTHONPATH": str(TESTS)}
    assert subprocess.check_output([sys.executable, "-c", GUEST], env=environment, text=True) == "[]\n"


def test_a_polite_guest_has_thread_safe_handles(stage):
    stage.add("a", Keeper)

    def work(first):
        for number in range(first, first + 100, 2):
            stage.send("a", ("keep", number))
            assert stage.call("a", ("keep", number + 1), ("evaluate", str(number))) == number

    with ThreadPoolExecutor(6) as threads:
        list(threads.map(work, range(0, 600, 100)))
    assert sorted(stage.call("a", ("kept",)), key=lambda number: number // 100) == list(range(600))


def test_a_polite_guest_never_blocks_the_event_loop(stage):
    stage.add("unused")
    node, ref = stage.node, stage.node.ref("unused")

    async def main():
        with frozen(node.pid):
            waits = [ref.asend("do", []), ref.acall("do", []), node.astatus(), node.adrain(), node.aflush()]
            tasks = [asyncio.create_task(wait) for wait in waits]
            for _ in range(10):
                await asyncio.sleep(0)  # only this loop's next turn can thaw the node
            assert not tasks[1].done()
        await asyncio.gather(*tasks)

    asyncio.run(main())


def test_the_thread_that_called_start_may_exit(tmp_path):
    nodes, tree = [], Supervisor("root", [puppet("a", tmp_path)])
    thread = threading.Thread(target=lambda: nodes.append(bulkheads.start(tree)))
    thread.start()
    thread.join()
    with nodes[0] as node:
        stage, pid = Stage(node, tmp_path), node.pid
        until(lambda: not Path(f"/proc/self/task/{thread.native_id}").exists())
        stage.call("a", ("sleep", 0.2))
        assert node.pid == pid
        stage.kill_supervisor()
        assert stage.call("a", ("note", "recovered")) == "recovered"
