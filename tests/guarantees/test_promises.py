"""The ten promises. `test_health.py` has more on the seventh, and `test_deaths.py` on the next two."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TESTS, is_alive, kill, until
from support.actors.faults import Keeper, Stage, empty_node, empty_stage, puppet

import bulkheads
from bulkheads import CallFailed, NodeDown, Supervisor

node = pytest.fixture(empty_node, scope="module", name="node")
stage = pytest.fixture(empty_stage, name="stage")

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


def test_stored_before_delivered_so_flushed_mail_needs_no_sender(stage):
    stage.add("a", Keeper)
    stage.node.pause("a")
    with bulkheads.connect(stage.node.state_dir) as sender:
        for number in range(100):
            sender.ref("a").send("do", [("keep", number)])
        sender.flush()
    stage.kill_supervisor()
    stage.node.resume("a")
    assert stage.call("a", ("kept",)) == list(range(100))


def test_stored_before_delivered_so_a_handler_finds_its_message_in_the_journal(stage):
    stage.add("a")
    stage.add("b")
    history = f"bulkheads.History({str(stage.node.state_dir)!r})"
    look = ("evaluate", f"self.note({history}.message(self.ctx.message.id).state)")
    stage.send("a", look, ("send", "b", look))
    stage.drain()
    assert stage.log() == ["pending", "pending"]


def test_stored_before_delivered_except_that_what_is_not_durable_outlives_only_the_actor(stage):
    stage.add("a", Keeper, durable=False)
    stage.send("a", ("keep", 1))
    stage.send("a", ("first", 1, "die"), ("keep", 2))
    assert stage.call("a", ("kept",)) == [1, 2]
    reply = stage.submit("a", ("hold", "gate"))
    stage.send("a", ("keep", 3))
    stage.node.flush()
    stage.arrival("gate")
    stage.kill_supervisor()
    assert reply.exception().reason == "interrupted"
    assert stage.call("a", ("kept",)) == []


def test_nothing_vanishes_and_every_call_ends(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, max_attempts=2)), tmp_path)
    scripts = [[("pid",)], [("reject",)], [("die",)], [("pid",)], [("retry",)]] * 6
    replies = [stage.submit("a", *script) for script in scripts]
    stage.node.cancel(stage.send("a", delay_s=1000))
    replies[10].exception()
    stage.kill_supervisor()
    failed = {reply.message_id for reply in replies if isinstance(reply.exception(), CallFailed)}
    assert all(reply.result() for reply in replies if reply.message_id not in failed)
    assert failed == {letter.id for letter in stage.dead()}
    stats = stage.node.stats()
    assert (stats.accepted, stats.handled, stats.dead, stats.cancelled, stats.queued) == (31, 12, 18, 1, 0)


@pytest.mark.parametrize("victim", ["actor", "supervisor", "fork_server"])
def test_output_happens_once_and_only_with_the_acknowledgement(stage, victim):
    stage.add("sink", subscribe=["news"])
    stage.add("a", Keeper)
    output = [("send", "sink", ("note", "sent")), ("publish", "news", ("note", "published"))]
    reply = stage.submit("a", ("keep", 1), *output, ("spawn", "child"), ("hold", "gate"), ("kept",))
    pid = stage.arrival("gate")
    kill(pid) if victim == "actor" else getattr(stage, f"kill_{victim}")()
    stage.arrival("gate", 2)
    stage.call("sink")
    assert (stage.log(), "child" in stage.node.status(), reply.done()) == ([], False, False)
    stage.open("gate")
    assert reply.result() == [1]
    stage.drain()
    stage.kill_supervisor()
    stage.drain()
    assert stage.log() == ["sent", "published"]
    assert stage.status("child").state == "running"
    assert stage.call("a", ("kept",)) == [1]


def test_output_happens_once_but_a_nested_call_can_repeat(stage):
    stage.add("a")
    stage.add("b")
    stage.call("a", ("call", "b", ("note", "called")), ("first", 1, "die"))
    assert stage.log() == ["called", "called"]


def test_output_of_a_finished_message_does_not_wait_for_a_slow_next_one(stage):
    stage.add("sink")
    stage.add("a")
    stage.node.pause("a")
    for number in range(200):
        stage.send("a", ("send", "sink", ("note", number)))
    stage.send("a", ("hold", "gate"))
    stage.node.resume("a")
    until(lambda: len(stage.log()) == 200)
    stage.open("gate")


def test_order_holds_across_crashes_and_retries_of_sender_and_recipient(stage):
    stage.add("sink", Keeper, retry_backoff_s=0.01)
    stage.add("a", retry_backoff_s=0.01)
    trouble = {3: [("first", 1, "die")], 17: [("first", 2, "retry")], 29: [("first", 1, "die", "raise")]}
    for number in range(200):
        onward = ("send", "sink", ("keep", number), *trouble.get(number % 70, []))
        stage.send("a", onward, *trouble.get(number % 50, []))
    stage.drain()
    assert stage.call("sink", ("kept",)) == list(range(200))


def test_order_holds_between_sends_and_calls_of_one_handle(stage):
    stage.add("a", Keeper)
    for number in range(0, 300, 3):
        stage.send("a", ("keep", number))
        stage.submit("a", ("keep", number + 1))
        assert stage.call("a", ("keep", number + 2)) == number + 3


def test_supervision_charges_bad_input_to_the_message_and_still_applies_the_strategy(stage):
    children = [puppet("a", stage.folder), puppet("b", stage.folder)]
    stage.add_group("group", children=children, strategy="one_for_all", max_restarts=0)
    message = stage.send("a", ("die",))
    stage.drain()
    assert stage.fates() == [(message, "crashed", 3)]
    assert len(stage.events("started", "b")) == 4
    assert stage.events("escalated") == []


def test_supervision_backs_off_failed_starts_and_counts_them_whatever_the_period(run, tmp_path):
    (tmp_path / "works").touch()
    child = puppet("a", tmp_path, starting=[("unless", "works", "die", "raise")])
    stage = Stage(run(Supervisor("root", [child], max_restarts=4, period_s=0.001, backoff_s=0.1)), tmp_path)
    (tmp_path / "works").unlink()
    kill(stage.pid("a"))
    with pytest.raises(NodeDown, match="the puppet broke"):
        stage.node.wait(60)
    _, *failed_starts = stage.events("crashed")
    assert len(failed_starts) == 4
    assert failed_starts[-1].at - failed_starts[0].at >= 0.3


def test_supervision_brings_added_children_back_with_the_node_but_not_with_their_supervisor(run, tmp_path):
    tree = Supervisor("root", [Supervisor("group")])
    with run(tree) as node:
        Stage(node, tmp_path).add("added", under="group")
    stage = Stage(run(tree), tmp_path)
    assert stage.call("added", ("note", "back")) == "back"
    stage.node.restart("group")
    assert "added" not in stage.node.status()
    stage.kill_supervisor()
    assert "added" not in stage.node.status()


@pytest.mark.parametrize("cause", ["sibling", "restart", "supervisor"])
def test_only_the_culprit_pays_and_not_an_interrupted_or_waiting_message(stage, cause):
    children = [puppet("a", stage.folder, shutdown_s=0.05, max_attempts=2), puppet("b", stage.folder)]
    stage.add_group("group", children=children, strategy="one_for_all")
    replies = [stage.submit("a", ("hold", "gate"), ("attempt",)), stage.submit("a", ("attempt",))]
    stage.arrival("gate")
    if cause == "sibling":
        assert stage.call("b", ("first", 1, "die"), ("attempt",)) == 2
    elif cause == "restart":
        stage.node.restart("a")
    else:
        stage.kill_supervisor()
    stage.arrival("gate", 2)
    stage.open("gate")
    assert [reply.result() for reply in replies] == [1, 1]


def test_stuck_is_dead_and_busy_is_not(stage):
    stage.add("stuck", handler_timeout_s=1, max_attempts=1)
    stage.add("busy", heartbeat_timeout_s=1)
    stuck, busy = stage.submit("stuck", ("hang",)), stage.submit("busy", ("sleep", 2), ("attempt",))
    assert (stuck.exception().reason, busy.result()) == ("timeout", 1)


def test_no_orphans_are_alive_when_a_message_is_delivered_again(stage):
    stage.add("a")
    old = [*stage.call("a", ("breed",)), stage.pid("a")]
    assert stage.call("a", ("first", 1, "die", "raise"), ("survivors", old)) == []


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
