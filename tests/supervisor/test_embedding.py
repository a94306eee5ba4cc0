"""A node is a polite guest in its host, and an actor may have processes of its own."""

import contextlib
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest
from support import TESTS, is_alive, kill, pid_of, until
from support.actors.streams import Keeper, Pools
from support.web import descendants, uvicorn

from bulkheads import Child


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(f"import sys; sys.path.append({str(TESTS)!r})\n{text}")
    done = subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=90
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


POLITE = """
import asyncio, faulthandler, gc, logging, multiprocessing, os, random, resource, signal, socket, threading
import warnings

def globals_now():
    os.umask(umask := os.umask(0))
    signal.set_wakeup_fd(wakeup := signal.set_wakeup_fd(-1))
    with open("/proc/self/status") as status:
        kernel = [line for line in status if line.startswith(("Name", "SigBlk", "SigIgn"))]
    return dict(
        handlers=[signal.getsignal(number) for number in signal.valid_signals()],
        process=(umask, wakeup, kernel, os.getcwd(), os.getpgid(0), os.nice(0), dict(os.environ)),
        files=resource.getrlimit(resource.RLIMIT_NOFILE),
        imports=(list(sys.path), list(sys.argv)),
        hooks=(sys.excepthook, threading.excepthook, sys.unraisablehook, faulthandler.is_enabled()),
        streams=(sys.stdin, sys.stdout, sys.stderr),
        collector=(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        interpreter=(sys.getswitchinterval(), sys.getrecursionlimit()),
        logging=(logging.root.level, list(logging.root.handlers), logging.getLogRecordFactory()),
        others=(random.getstate(), socket.getdefaulttimeout(), multiprocessing.get_start_method(True)),
        policy=asyncio.get_event_loop_policy(),
    )

if __name__ == "__main__":
    forks = []
    os.register_at_fork(before=lambda: forks.append(1))
    before = globals_now()
    from bulkheads import Child, Supervisor, connect, start
    from support.actors.streams import Keeper
    finders, filters = list(sys.meta_path), list(warnings.filters)
    with start(Supervisor("root", [Child("a", Keeper)])) as node, connect(node.state_dir) as guest:
        assert len(list(guest.ref("a").stream("points", 3))) == 3
        node.reload()
        during = globals_now()
    print([key for now in (during, globals_now()) for key in now if now[key] != before[key]], forks)
    print(finders == sys.meta_path, filters == warnings.filters)
"""


def test_embedding_sets_no_handler_changes_no_global_and_never_forks(tmp_path):
    assert run_script(tmp_path, POLITE) == "[] []\nTrue True\n"


def test_a_node_outlives_the_thread_that_started_it_and_serves_many(run):
    nodes = []
    starter = threading.Thread(target=lambda: nodes.append(run(Child("a", Keeper))))
    starter.start()
    starter.join()
    (node,) = nodes
    until(lambda: starter.native_id not in [thread.id for thread in psutil.Process().threads()])
    pid, a = node.pid, node.ref("a")

    def use(thread):
        for number in range(thread * 100, thread * 100 + 20):
            (a.send, a.call, a.submit, lambda *given: list(a.stream(*given)))[number % 4]("keep", number)

    with ThreadPoolExecutor(8) as threads:
        list(threads.map(use, range(8)))
    by_thread = sorted(a.call("kept"), key=lambda number: number // 100)
    assert by_thread == [thread * 100 + number for thread in range(8) for number in range(20)]
    assert (node.pid, node.status()["a"].restarts) == (pid, 0)


DAEMONIC = """
import multiprocessing
from bulkheads import Actor, Child, Supervisor, handler, start
from support.actors.streams import Pools

class Here(Actor):
    @handler
    def hello(self) -> str:
        return "hello"

def host():
    with start(Supervisor("root", [Child("here", Here), Child("pools", Pools)])) as node:
        print(node.ref("here").call(Here.hello), node.ref("pools").call("work", "fork"), flush=True)

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        process = multiprocessing.get_context(method).Process(target=host, daemon=True)
        process.start()
        process.join()
        assert process.exitcode == 0
"""


@pytest.mark.slow
def test_a_daemonic_process_hosts_a_node_whose_actors_have_children(tmp_path, own_tmpdir):
    assert run_script(tmp_path, DAEMONIC) == "hello [4, 9, 16]\n" * 2


@pytest.mark.slow
def test_an_actor_s_subprocesses_and_pools_work_and_end_with_it(own_tmpdir, run):
    methods = ("fork", "spawn", "forkserver")
    node = run(*(Child(method, Pools) for method in methods))
    for end in (lambda name: kill(pid_of(node, name)), lambda _: node.stop()):
        replies = [node.ref(method).submit("work", method) for method in methods]
        assert [reply.result(60) for reply in replies] == [[4, 9, 16]] * 3
        families = [descendants(pid_of(node, method)) for method in methods]
        assert min(map(len, families)) >= 3
        for method, family in zip(methods, families, strict=True):
            end(method)
            until(lambda: not any(is_alive(process.pid) for process in family))  # noqa: B023


@pytest.mark.slow
def test_the_manual_s_service_keeps_its_state_through_uvicorn_s_reload(tmp_path):
    manual = (TESTS.parent / "docs" / "embedding.md").read_text()
    service = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1]
    actors = re.search(r"```python\n(# counter.py\n.*?)```", manual, re.DOTALL)[1]
    (tmp_path / "app.py").write_text(service)
    (tmp_path / "counter.py").write_text(actors)

    def total():
        with contextlib.suppress(httpx.TransportError):
            return client.post("/add/visits", params={"amount": 0}, headers={"connection": "close"}).json()

    with uvicorn(tmp_path, "--reload", "--reload-delay", "0.05") as (server, client, log):
        assert client.post("/add/visits", params={"amount": 2}).json() == 2
        old = [
            process.pid
            for process in descendants(server.pid)
            if "resource_tracker" not in str(process.cmdline())
        ]
        (tmp_path / "counter.py").write_text(actors.replace("return self", "return 100 + self"))
        until(lambda: log.read_text().count("startup complete") == 2, 60)
        assert until(total) == 102
        assert not any(map(is_alive, old))
    assert "ERROR" not in log.read_text()
