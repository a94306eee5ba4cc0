"""Promise 9: the supervisor process and the fork server are replaced when they die."""

import contextlib
import itertools
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import is_alive, kill, until
from support.actors.faults import Keeper, Stage, puppet
from support.deaths import PARTS, combinations, kill_together

import bulkheads
from bulkheads import CallFailed, NodeDown, Supervisor


@contextlib.contextmanager
def frozen(pid):
    kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGCONT)


def test_the_supervisor_is_supervised_and_handles_wait_meanwhile(stage):
    for name in ("a", "stopped"):
        stage.add(name)
    stage.add("finished", restart="transient")
    stage.call("finished", ("stop",))
    stage.node.terminate_child("stopped")
    stage.drain()
    with bulkheads.connect(stage.node.state_dir) as joined, ThreadPoolExecutor() as threads:
        pending = threads.submit(joined.ref("a").call, "do", [("first", 1, "hold", "gate"), ("attempt",)])
        stage.arrival("gate")
        with frozen(stage.node.pid):
            unheard = stage.submit("a", ("note", "unheard"))
            stage.kill_supervisor()
        assert (pending.result(60), unheard.result()) == (1, "unheard")
        stage.drain()
        assert joined.pid == stage.node.pid
    assert [stage.status(name).state for name in ("a", "stopped", "finished")] == [
        "running",
        *["stopped"] * 2,
    ]


def test_the_supervisor_is_supervised_but_a_root_that_gives_up_stays_down(run, tmp_path):
    stage = Stage(run(Supervisor("root", [puppet("a", tmp_path)], max_restarts=0)), tmp_path)
    pid = stage.node.pid
    stage.node.pause("a")
    pending = stage.submit("a")
    stage.node.flush()
    kill(stage.pid("a"))
    with pytest.raises(NodeDown, match="gave up"):
        stage.node.wait(60)
    assert isinstance(pending.exception(), NodeDown | CallFailed)
    for use in (stage.node.status, stage.node.flush, lambda: stage.send("a"), lambda: stage.call("a")):
        with pytest.raises(NodeDown):
            use()
    assert (stage.node.alive, stage.node.pid, is_alive(pid)) == (False, pid, False)


@combinations(PARTS[:2])
def test_a_death_during_recovery_is_recovered_from(run, tmp_path, victims):
    (tmp_path / "may_start").touch()
    stage = Stage(run(puppet("a", tmp_path, Keeper, starting=[("hold", "may_start")])), tmp_path)
    (tmp_path / "may_start").unlink()
    reply = stage.submit("a", ("first", 1, "hold", "gate"), ("keep", 1), ("attempt",))
    stage.arrival("gate")
    stage.kill_supervisor()
    actor = psutil.Process(stage.arrival("may_start", 2))
    pids = {"supervisor": stage.node.pid, "fork_server": actor.ppid()}
    kill_together([pids[victim] for victim in victims])
    stage.arrival("may_start", 3)
    stage.open("may_start")
    assert reply.result() == 1
    assert stage.call("a", ("kept",)) == [1]
    assert not is_alive(actor.pid)


@pytest.mark.slow
def test_deaths_before_a_replacement_has_spoken_are_recovered_from(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, Keeper)), tmp_path)
    for number in range(4):
        stage.send("a", ("keep", number))
        stage.kill_supervisor()
    for _ in range(3):
        servers = until(psutil.Process(stage.node.pid).children)
        kill_together([server.pid for server in servers])
        until(lambda servers=servers: not any(server.is_running() for server in servers))
    assert stage.call("a", ("kept",)) == [0, 1, 2, 3]


def test_deaths_under_load_lose_repeat_and_reorder_nothing(run, tmp_path):
    stage = Stage(run(puppet("sink", tmp_path, Keeper), puppet("a", tmp_path, max_attempts=10)), tmp_path)
    faults = [stage.kill_supervisor, stage.kill_fork_server, lambda: stage.node.inject_fault("kill", "a")] * 2
    random.Random(0).shuffle(faults)
    numbers = itertools.count()
    for fault in faults:
        stage.call("a")
        for number in itertools.islice(numbers, 200):
            stage.send("a", ("send", "sink", ("keep", number)))
        fault()
    stage.drain()
    assert stage.call("sink", ("kept",)) == list(range(1200))
    stats = stage.node.stats()
    assert (stats.accepted, stats.dead, stats.queued) == (stats.handled, 0, 0)


@pytest.mark.slow
def test_a_frozen_fork_server_is_replaced_once_it_is_needed(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path)), tmp_path)
    server = stage.node.stats().fork_server_pid
    kill(server, signal.SIGSTOP)
    assert stage.call("a", ("first", 1, "die", "raise"), ("note", "done")) == "done"
    assert not is_alive(server)


def test_the_supervisor_process_has_a_restart_limit(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path), max_supervisor_restarts=1), tmp_path)
    stage.kill_supervisor()
    reply = stage.submit("a", ("hold", "gate"))
    stage.arrival("gate")
    everyone = stage.processes()
    kill(stage.node.pid)
    assert isinstance(reply.exception(), NodeDown)
    assert "max_supervisor_restarts=1" in str(reply.exception())
    assert not stage.node.alive
    assert not any(map(is_alive, everyone))


def test_a_death_while_stopping_ends_the_node(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, shutdown_s=100, stopping=[("hold", "gate")])), tmp_path)
    everyone = stage.processes()
    stopping = threading.Thread(target=stage.node.stop)
    stopping.start()
    stage.arrival("gate")
    kill(stage.node.pid)
    stopping.join()
    assert stage.node.pid == everyone[0]
    assert not any(map(is_alive, everyone))
