"""With default settings, a node outlasts the outage of what its actors need, and its own freezing."""

import signal
import subprocess
import time

import psutil
import pytest
from support import is_alive, kill, until
from support.actors.node import Dependent, Keeper
from warm import COMMAND

from bulkheads import Child, ChildError, Supervisor, start
from bulkheads.monitoring import check_health
from bulkheads.supervisor.host import host
from bulkheads.testing import Harness


@pytest.fixture
def down(tmp_path):
    return tmp_path / "down"


def dependent(down, name="a", **settings):
    args = {key: settings.pop(key) for key in ("needed_at_start", "dies_soon") if key in settings}
    return Child(name, Dependent, args=args | {"down": str(down)}, **settings)


@pytest.mark.parametrize("replicas", [1, 4])
@pytest.mark.parametrize("how", ["retry", "crash"])
def test_an_outage_of_three_seconds_makes_no_dead_letter(down, how, replicas):
    with Harness(Supervisor("root", [dependent(down, replicas=replicas)])) as node:
        down.touch()
        for _ in range(20):
            node.ref("a").send("use", how)
        node.advance(3.5)
        down.unlink()
        node.drain()
        assert (node.status()["a"].handled, node.dead_letters()) == (20, [])


def test_a_long_outage_costs_a_pool_few_of_its_jobs(down):
    with Harness(Supervisor("root", [dependent(down, replicas=4)])) as node:
        down.touch()
        for _ in range(200):
            node.ref("a").send("use")
        node.advance(60)
        down.unlink()
        node.drain()
        status = node.status()["a"]
        assert (status.dead <= 35, status.handled + status.dead, status.state) == (True, 200, "running")


@pytest.mark.parametrize("after_s", [0, 1, 5, 20])
def test_a_good_job_behind_bad_ones_in_a_pool_does_not_wait_for_them(down, after_s):
    with Harness(Supervisor("root", [dependent(down, replicas=4)])) as node:
        for _ in range(30):
            node.ref("a").send("use", "bad")
        node.advance(after_s)
        assert node.ref("a").call("use", timeout_s=0.5) == "done"
        node.drain()
        assert len(node.dead_letters()) == 30


def test_a_child_that_cannot_restart_backs_off_for_as_long_as_it_takes(down):
    with Harness(Supervisor("root", [dependent(down, needed_at_start=True), Child("b", Keeper)])) as node:
        down.touch()
        node.inject_fault("kill", "a")
        node.advance(600)
        status = node.status()
        assert (status["a"].state, 0 < status["a"].next_try_s <= 30) == ("restarting", True)
        assert (status["a"].restarts < 40, status["b"].restarts, node.ref("b").call("keep", 1)) == (
            True,
            0,
            1,
        )
        down.unlink()
        assert node.ref("a").call("use") == "done"


@pytest.mark.parametrize("was", ["running", "backing off"])
def test_a_restart_on_request_that_fails_in_an_outage_is_tried_again(down, was):
    with Harness(Supervisor("root", [dependent(down, needed_at_start=True)])) as node:
        down.touch()
        if was == "backing off":
            node.inject_fault("kill", "a")
            node.advance(5)
        waiting = node.ref("a").send("use", delay_s=1)
        with pytest.raises(ChildError, match="goes on trying"):
            node.restart("a")
        assert node.status()["a"].state == "restarting"
        down.unlink()
        assert node.result(waiting, 60) == "done"


def test_a_child_that_starts_and_soon_dies_backs_off(run, down):
    node = run(Supervisor("root", [dependent(down, dies_soon=True)], backoff_s=60))
    down.touch()
    node.inject_fault("kill", "a")
    until(lambda: node.status()["a"].next_try_s)
    assert node.status()["a"].restarts == 3
    assert "Its next try is in" in check_health(node, max_down_s=0.1).reasons[0]
    shown = subprocess.run([COMMAND, "status", "--state-dir", node.state_dir], capture_output=True, text=True)
    assert "restarting in" in shown.stdout


@pytest.mark.parametrize("strategy", ["one_for_one", "rest_for_one", "one_for_all"])
def test_and_one_that_cannot_start_under_a_new_supervisor_process(run, down, strategy):
    children = [
        Child("first", Keeper),
        dependent(down, needed_at_start=True, replicas=2),
        Child("last", Keeper),
    ]
    node = run(
        Supervisor(
            "root",
            [Supervisor("group", children, strategy=strategy, max_backoff_s=0.1), Child("other", Keeper)],
        )
    )
    down.touch()
    kill(node.pid)
    until(lambda: len(node.events(kind="crashed")) > 8)
    assert node.ref("other").call("keep", 1) == 1
    assert (node.status()["last"].state == "running") == (strategy == "one_for_one")
    down.unlink()
    assert [node.ref("a").call("use"), node.ref("last").call("keep", 1)] == ["done", 1]
    assert len(node.events(kind="recovered")) == 1


def test_a_frozen_supervisor_process_is_replaced(run, monkeypatch):
    monkeypatch.setattr(host, "FROZEN_S", 1.5)
    node = run(Child("a", Keeper))
    kill(frozen := node.pid, signal.SIGSTOP)
    assert node.ref("a").call("keep", 1, timeout_s=30) == 1
    assert not is_alive(frozen)


@pytest.mark.parametrize("by", ["host", "command"])
def test_a_node_with_a_frozen_supervisor_process_can_be_stopped(run, monkeypatch, by):
    monkeypatch.setattr(host, "FROZEN_S", 1.5)
    node = run(Child("a", Keeper))
    kill(node.pid, signal.SIGSTOP)
    node.stop() if by == "host" else subprocess.run(
        [COMMAND, "stop", "--state-dir", node.state_dir], check=True
    )
    assert node.wait(30)


def test_a_pause_of_all_its_processes_kills_nobody(monkeypatch):
    monkeypatch.setattr(host, "FROZEN_S", 1.0)
    with start(Supervisor("root", [Child("a", Keeper)])) as node:
        pids = [node.pid, *(child.pid for child in psutil.Process(node.pid).children(recursive=True))]
        for pid in pids:
            kill(pid, signal.SIGSTOP)
        time.sleep(2.5)  # nothing is to happen, so there is no event to wait for
        for pid in reversed(pids):
            kill(pid, signal.SIGCONT)
        assert (node.ref("a").call("keep", 1), all(map(is_alive, pids))) == (1, True)
