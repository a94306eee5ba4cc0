"""Promise 7: stuck is dead, and busy is not."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import is_alive, kill, until
from support.actors.faults import Stage, puppet

from bulkheads import Child, ChildError, StartFailed

HEAVY_MODULE = """
from support.actors.faults import Puppet

BALLAST = b"x" * (120 * 2**20)

class Heavy(Puppet):
    def read_ballast(self):
        return BALLAST.count(b"y")
"""

SHIFTED_CLOCK = """
import os, time

def shifted(real=time.time):
    return real() + int(os.readlink(os.environ["CLOCK_SHIFT"]))

time.time = shifted
"""


def crash_of(stage, name):
    event = until(lambda: stage.events("crashed", name))[0]
    return f"{event.text}\n{event.details['traceback']}"


def test_stuck_is_dead_and_busy_is_not(stage):
    stage.add("stuck", handler_timeout_s=1, max_attempts=1)
    stage.add("busy", heartbeat_timeout_s=1)
    stuck, busy = stage.submit("stuck", ("hang",)), stage.submit("busy", ("sleep", 2), ("attempt",))
    assert (stuck.exception().reason, busy.result()) == ("timeout", 1)


@pytest.mark.parametrize("stuck", [("hang",), ("spin",), ("hold_gil", 100)], ids=lambda act: act[0])
def test_an_overdue_handler_is_killed_with_its_stack(stage, stuck):
    stage.add("a", handler_timeout_s=1, starting=[("ignore_sigterm",)])
    pid = stage.pid("a")
    assert stage.call("a", ("first", 1, *stuck), ("attempt",)) == 2
    assert not is_alive(pid)
    assert f"in {stuck[0]}" in crash_of(stage, "a")


def test_the_handler_deadline_is_for_each_message_and_not_for_its_wait(stage):
    stage.add("a", handler_timeout_s=1.5)
    for _ in range(100):
        stage.send("a")
    for _ in range(10):
        stage.send("a", ("sleep", 0.2))
    stage.drain()
    assert stage.events("crashed") == []


def test_a_start_past_its_deadline_fails_with_its_stack(stage):
    with pytest.raises(ChildError, match=r"(?s)start_timeout_s=1.*in hold"):
        stage.add("a", start_timeout_s=1, starting=[("hold", "gate")])
    assert not is_alive(stage.arrival("gate"))


def test_an_import_that_hangs_fails_the_start(run, tmp_path, monkeypatch):
    (tmp_path / "hanging.py").write_text("import time\ntime.sleep(1000)\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(StartFailed, match="start_timeout_s=1"):
        run(Child("a", "hanging:Never", start_timeout_s=1))


@pytest.mark.parametrize("where", ["on_stop", "handler"])
def test_a_stop_past_its_deadline_kills_code_that_ignores_sigterm(stage, where):
    stage.add("a", shutdown_s=0.5, starting=[("ignore_sigterm",)], stopping=[("hang",)])
    pid = stage.pid("a")
    if where == "handler":
        stage.send("a", ("hold", "gate"))
        stage.arrival("gate")
    stage.node.terminate_child("a")
    assert not is_alive(pid)
    (event,) = stage.events("stopped", "a")
    assert "shutdown_s=0.5" in event.text
    assert stage.dead() == []


def test_a_slow_stop_holds_up_neither_status_nor_another_supervisor(stage):
    slow = puppet("slow", stage.folder, shutdown_s=100, stopping=[("hold", "gate")])
    stage.add_group("left", children=[slow])
    stage.add_group("right", children=[puppet("other", stage.folder)])
    with ThreadPoolExecutor() as threads:
        stopping = threads.submit(stage.node.terminate_child, "slow")
        stage.arrival("gate")
        assert stage.call("other", ("first", 1, "die"), ("attempt",)) == 2
        assert stage.status("slow").state == "stopping"
        assert not stopping.done()
        stage.open("gate")


@pytest.mark.parametrize("when", ["idle", "in a handler"])
def test_a_process_stopped_by_a_signal_is_replaced(stage, when):
    stage.add("a", heartbeat_timeout_s=1)
    pid = stage.pid("a")
    if when == "in a handler":
        stage.send("a", ("first", 1, "hold", "gate"))
        stage.arrival("gate")
    kill(pid, signal.SIGSTOP)
    assert "heartbeat_timeout_s=1" in crash_of(stage, "a")
    stage.drain()
    assert not is_alive(pid)
    assert stage.dead() == []


@pytest.mark.parametrize("has_mail", [False, True])
def test_a_process_that_is_silent_outside_a_handler_is_replaced(stage, has_mail):
    stage.add("a", heartbeat_timeout_s=1)
    stage.call("a", ("hold_gil_in_thread", "gate", "seized"))
    stage.open("gate")
    until((stage.folder / "seized").exists)
    if has_mail:
        assert stage.call("a", ("attempt",)) == 1
    report = crash_of(stage, "a")
    assert "heartbeat_timeout_s=1" in report
    assert "in _seize_gil" in report


@pytest.mark.slow
def test_a_handler_that_holds_the_gil_is_not_killed(stage):
    stage.add("a", heartbeat_timeout_s=1)
    stage.add("idle", heartbeat_timeout_s=1)
    assert stage.call("a", ("hold_gil", 3), ("attempt",)) == 1
    assert stage.events("crashed") == []


@pytest.mark.slow
def test_pausing_the_whole_tree_kills_nobody(stage):
    stage.add("idle", heartbeat_timeout_s=1.5)
    stage.add("busy", heartbeat_timeout_s=1.5, handler_timeout_s=3)
    pids = stage.processes()
    reply = stage.submit("busy", ("hold", "gate"), ("attempt",))
    stage.arrival("gate")
    try:
        for pid in pids:
            kill(pid, signal.SIGSTOP)
        stage.open("gate")
        time.sleep(3.5)  # the pause itself, longer than every deadline
    finally:
        for pid in pids:
            kill(pid, signal.SIGCONT)
    assert reply.result() == 1
    stage.drain()
    assert stage.events("crashed") == []
    assert stage.processes() == pids


@pytest.mark.slow
def test_a_jump_of_the_wall_clock_kills_nobody(run, tmp_path, monkeypatch):
    def shift(seconds):
        (tmp_path / "next").symlink_to(str(seconds))
        (tmp_path / "next").replace(tmp_path / "shift")

    shift(0)
    (tmp_path / "sitecustomize.py").write_text(SHIFTED_CLOCK)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CLOCK_SHIFT", str(tmp_path / "shift"))
    stage = Stage(run(puppet("idle", tmp_path), puppet("busy", tmp_path)), tmp_path)
    pids = stage.processes()
    reply = stage.submit("busy", ("hold", "gate"), ("attempt",))
    stage.arrival("gate")
    for seconds in (86_400, -86_400):
        shift(seconds)
        stage.call("idle", ("sleep", 0.2))
        assert stage.submit("idle", ("reject",)).exception()
        assert stage.dead()[-1].dead_at - time.time() == pytest.approx(seconds, rel=0.1), "the node saw it"
    stage.open("gate")
    assert reply.result() == 1
    assert stage.processes() == pids


def test_the_memory_limit_counts_subprocesses(stage):
    stage.add("a", max_memory_mb=100)
    pid = stage.call("a", ("run_python", "import time; b = b'x' * 150 * 2**20; time.sleep(200)"))
    assert "max_memory_mb=100" in crash_of(stage, "a")
    assert not is_alive(pid)


def test_the_memory_limit_does_not_count_pages_shared_with_the_fork_server(run, tmp_path, monkeypatch):
    (tmp_path / "heavy.py").write_text(HEAVY_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    settings = {"max_memory_mb": 60, "start_method": "fork"}
    children = [puppet(name, tmp_path, "heavy:Heavy", **settings) for name in ("modest", "greedy")]
    stage = Stage(run(*children), tmp_path)
    pid = stage.call("modest", ("read_ballast",), ("allocate", 20), ("pid",))
    assert psutil.Process(pid).memory_info().rss > 120 * 2**20
    stage.send("greedy", ("first", 1, "do", [("sleep", 0.6), ("allocate", 80), ("hang",)]))
    assert "max_memory_mb=60" in crash_of(stage, "greedy")
    assert stage.call("modest", ("pid",)) == pid


def test_max_cpu_s_is_for_each_message_and_ignores_sleep(stage):
    stage.add("a", max_cpu_s=0.3)
    stage.call("a", ("sleep", 0.5))
    for _ in range(5):
        stage.call("a", ("burn", 0.1))
    assert stage.events("crashed") == []
    assert stage.call("a", ("first", 1, "spin"), ("attempt",)) == 2


def test_max_open_files_and_nice_apply_to_that_actor_alone(stage):
    stage.add("limited", max_open_files=64, nice=3, max_attempts=1)
    stage.add("free")
    niceness = {name: psutil.Process(stage.pid(name)).nice() for name in ("limited", "free")}
    assert niceness == {"limited": min(os.nice(0) + 3, 19), "free": os.nice(0)}
    hoard = ("evaluate", "len([os.dup(2) for _ in range(100)])")
    assert stage.call("free", hoard) == 100
    assert "Too many open files" in str(stage.submit("limited", hoard).exception())
