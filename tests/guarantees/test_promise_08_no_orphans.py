"""Promise 8: subprocesses die with their actor, actors with the node, and the node with its host."""

import contextlib
import os
import subprocess
import sys

import psutil
import pytest
from support import TESTS, is_alive, kill, notes, until
from support.actors.faults import Keeper, Stage, puppet
from support.deaths import PARTS, bred, combinations, kill_together

import bulkheads
from bulkheads import NodeDown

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


def test_no_orphans_are_alive_when_a_message_is_delivered_again(stage):
    stage.add("a")
    old = [*stage.call("a", ("breed",)), stage.pid("a")]
    assert stage.call("a", ("first", 1, "die", "raise"), ("survivors", old)) == []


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
