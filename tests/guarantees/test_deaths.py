"""The runtime's own parts die: the supervisor process, the fork server and the host."""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import TESTS, is_alive, kill, notes, until
from support.actors.faults import Keeper, Stage, puppet

import bulkheads
from bulkheads import NodeDown, Supervisor

HOST = """
import os, sys, time
import bulkheads
from support.actors.faults import Keeper, puppet

tree = bulkheads.Supervisor("root", [
    puppet("a", os.getcwd(), Keeper, shutdown_s=1000, stopping=[("hang",)],
           starting=[("evaluate", "note('pids', self.breed())"), ("hold", "may_start")]),
])
node = bulkheads.start(tree, state_dir="state")
if "fork" in sys.argv and (pid := os.fork()):
    open("fork", "w").write(str(pid))
time.sleep(200)
"""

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


@pytest.fixture
def host(tmp_path, own_tmpdir):
    """Starts a host, and gives its processes once its actor has begun to start."""
    started = []

    def start(*args):
        environment = os.environ | {"PYTHONPATH": str(TESTS)}
        process = subprocess.Popen([sys.executable, "-c", HOST, *args], cwd=tmp_path, env=environment)
        started.append(psutil.Process(process.pid))
        actor = psutil.Process(int(until(lambda: notes(tmp_path / "may_start.arrivals"), 60)[0]))
        started.extend(started[0].children(recursive=True))
        pids = {"host": process.pid, "supervisor": actor.parent().ppid(), "fork_server": actor.ppid()}
        return pids, [found.pid for found in started]

    yield start
    for process in started:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    if started:
        started[0].wait()


@combinations(PARTS[:2])
def test_a_node_recovers_with_no_descendant_left(run, tmp_path, victims):
    stage = Stage(run(puppet("a", tmp_path, Keeper)), tmp_path)
    old = [*stage.call("a", ("keep", "before"), ("breed",)), stage.pid("a")]
    check = ("evaluate", f"self.note(self.survivors({old}) if os.getpid() != {old[-1]} else 'old')")
    reply = stage.submit("a", check, ("first", 1, "hold", "gate"), ("keep", "during"), ("attempt",))
    stage.arrival("gate")
    stats = stage.node.stats()
    kill_together([getattr(stats, f"{victim}_pid") for victim in victims])
    stage.send("a", ("keep", "after"))
    assert reply.result() == 1
    assert stage.log() == ["old", "[]"]
    assert stage.call("a", ("kept",)) == ["before", "during", "after"]
    assert not is_alive(stats.fork_server_pid)


@pytest.mark.parametrize("victims", [["host"], ["host", "supervisor"], ["host", "fork_server"]], ids="+".join)
@pytest.mark.parametrize("moment", ["starting", "running"])
@pytest.mark.slow
def test_a_node_dies_with_its_host(host, tmp_path, victims, moment):
    pids, everyone = host()
    if moment == "running":
        (tmp_path / "may_start").touch()
        with bulkheads.connect(tmp_path / "state") as node:
            node.ref("a").call("do", [], timeout_s=60)
    assert set(bred(tmp_path)) < set(everyone)
    kill_together([pids[victim] for victim in victims])
    until(lambda: not any(map(is_alive, everyone + bred(tmp_path))))


@pytest.mark.slow
def test_a_node_dies_with_its_host_during_recovery(host, tmp_path):
    pids, everyone = host()
    gate = tmp_path / "may_start"
    gate.touch()
    with bulkheads.connect(tmp_path / "state") as node:
        node.ref("a").call("do", [], timeout_s=60)
    gate.unlink()
    kill(pids["supervisor"])
    until(lambda: len(notes(tmp_path / "may_start.arrivals")) == 2)
    everyone += [process.pid for process in psutil.Process(pids["host"]).children(recursive=True)]
    kill(pids["host"])
    until(lambda: not any(map(is_alive, everyone)))


@pytest.mark.slow
def test_a_node_dies_with_its_host_though_a_fork_of_the_host_lives(host, tmp_path):
    pids, everyone = host("fork")
    (tmp_path / "may_start").touch()
    fork = int(until(lambda: notes(tmp_path / "fork"))[0])
    try:
        kill(pids["host"])
        until(lambda: not any(map(is_alive, everyone)))
    finally:
        kill(fork)


@pytest.mark.slow
def test_the_next_start_clears_what_the_death_of_all_three_left(host, run, tmp_path):
    pids, everyone = host()
    (tmp_path / "may_start").touch()
    with bulkheads.connect(tmp_path / "state", wait_s=1) as node:
        node.ref("a").call("do", [("keep", "handled")], timeout_s=60)
        node.ref("a").send("do", [("first", 1, "hold", "gate"), ("keep", "running")])
        node.ref("a").send("do", [("keep", "queued")])
        node.flush()
        Stage(node, tmp_path).arrival("gate")
        kill_together(pids.values())
        with pytest.raises(NodeDown):
            node.status()
    stage = Stage(run(puppet("a", tmp_path, Keeper)), tmp_path)
    assert stage.call("a", ("kept",)) == ["handled", "running", "queued"]
    assert [pid for pid in everyone if is_alive(pid)] == []


@pytest.mark.parametrize("death", ["crash", "kill", "stop"])
def test_an_actors_subprocesses_die_with_it_and_a_neighbours_do_not(run, tmp_path, death):
    stage = Stage(run(puppet("a", tmp_path), puppet("b", tmp_path)), tmp_path)
    doomed, spared = stage.call("a", ("breed",)), stage.call("b", ("breed",))
    if death == "crash":
        stage.call("a", ("first", 1, "die", "raise"))
    elif death == "kill":
        kill(stage.pid("a"))
        until(lambda: stage.events("crashed"))
    else:
        stage.node.terminate_child("a")
    assert [pid for pid in doomed + spared if is_alive(pid)] == spared
    everyone = stage.processes()
    stage.node.stop()
    assert not any(map(is_alive, everyone))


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
