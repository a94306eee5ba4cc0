"""The corners that concern a mailbox: what waits, what overtakes, and what is turned away."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import is_alive, kill, notes, until
from support.actors.faults import Keeper, Stage, empty_node, empty_stage, puppet

import bulkheads
from bulkheads import CallTimeout, MailboxFull, Supervisor, UnknownActor
from bulkheads.runtime.client import room as room_wait

node = pytest.fixture(empty_node, scope="module", name="node")
stage = pytest.fixture(empty_stage, name="stage")


def test_waiting_on_a_person_drain_ignores_paused_mail(stage):
    stage.add("a")
    stage.node.pause("a")
    stage.send("a", ("note", "ran"))
    stage.drain()
    assert (stage.status("a").state, stage.status("a").queued, stage.log()) == ("paused", 1, [])
    stage.node.resume("a")
    stage.drain()
    assert stage.log() == ["ran"]


def test_send_then_call_to_one_actor_raises(stage):
    for name in "abc":
        stage.add(name)
    assert stage.call("a", ("send", "b"), ("catch", "call", "b")) == ["InvalidMessage", None]
    assert stage.call("a", ("send", "b"), ("call", "c", ("note", "another"))) == "another"
    assert stage.call("a", ("call", "b"), ("send", "b"), ("note", "reversed")) == "reversed"


def test_send_then_call_outside_a_handler_goes_out_at_once(stage):
    stage.add("b")
    stage.add("a", starting=[("send", "b", ("note", "sent")), ("call", "b", ("note", "called"))])
    assert stage.log() == ["sent", "called"]


def test_a_retry_holds_up_its_own_lane_and_no_other(stage):
    stage.add("a")
    held = stage.send("a", ("note", "held"), ("retry", 1000))
    stage.send("a", ("note", "behind"))
    until(stage.log)
    stage.call("a", ("note", "low"), priority="low")
    assert stage.log() == ["held", "low"]
    stage.node.cancel(held)
    stage.drain()
    assert stage.log() == ["held", "low", "behind"]


def test_a_retry_holds_up_nothing_with_replicas(stage):
    stage.add("pool", replicas=2)
    for _ in range(3):
        stage.send("pool", ("note", "held"), ("retry", 1000))
    until(lambda: len(stage.log()) == 3)
    assert stage.call("pool", ("note", "behind")) == "behind"


def test_a_retry_of_a_dead_letter_joins_the_tail(stage):
    stage.add("a")
    letter = stage.send("a", ("first", 1, "reject"), ("note", "retried"))
    stage.drain()
    stage.node.pause("a")
    stage.send("a", ("note", "earlier"))
    stage.node.retry_dead_letter(letter)
    stage.send("a", ("note", "later"))
    stage.node.resume("a")
    stage.drain()
    assert stage.log() == ["earlier", "retried", "later"]


def test_a_delayed_message_joins_the_tail(stage):
    stage.add("a")
    stage.add("clock")
    stage.node.pause("a")
    stage.send("a", ("note", "delayed"), delay_s=1)
    stage.send("a", ("note", "earlier"))
    stage.call("clock", delay_s=1)
    stage.send("a", ("note", "later"))
    stage.node.resume("a")
    stage.drain()
    assert stage.log() == ["earlier", "delayed", "later"]


@pytest.mark.parametrize(
    ("bound", "filler"),
    [({"mailbox_size": 5}, ""), ({"mailbox_mb": 1}, "x" * 250_000)],
    ids=["count", "bytes"],
)
def test_full_mailbox_makes_an_outside_sender_wait_and_then_raises(stage, monkeypatch, bound, filler):
    monkeypatch.setattr(room_wait, "MAILBOX_WAIT_S", 0.2)
    stage.add("a", **bound)
    stage.node.pause("a")
    sent = 0
    with pytest.raises(MailboxFull):
        while sent < 20:
            stage.send("a", ("evaluate", f"0 # {filler}"))
            sent += 1
    assert sent == stage.status("a").queued == 5
    monkeypatch.undo()
    stage.node.resume("a")
    for _ in range(20):
        stage.send("a")
    stage.drain()
    assert stage.status("a").handled == 25


def test_full_mailbox_accepts_a_handlers_output_and_holds_back_its_producer(stage):
    stage.add("sink", mailbox_size=2)
    stage.add("producer")
    stage.node.pause("sink")
    stage.call("producer", *[("send", "sink")] * 10)
    stage.send("producer", ("note", "next"))
    stage.drain()
    assert (stage.status("sink").queued, stage.status("producer").queued, stage.log()) == (10, 1, [])
    stage.node.resume("sink")
    stage.drain()
    assert (stage.status("sink").handled, stage.log()) == (10, ["next"])


def test_full_mailbox_closes_no_cycle_of_waits(stage):
    stage.add("a", mailbox_size=1)
    stage.add("b", mailbox_size=1)
    back = [("send", "a", ("send", "b"), ("send", "b"))] * 4
    stage.send("a", *[("send", "b", *back)] * 4)
    stage.drain()
    assert (stage.status("a").handled, stage.status("b").handled) == (17, 36)


def test_call_timeout_does_not_cancel_the_message(stage):
    stage.add("a")
    with pytest.raises(CallTimeout):
        stage.call("a", ("hold", "gate"), ("note", "ran"), timeout_s=0.1)
    stage.open("gate")
    stage.drain()
    assert stage.log() == ["ran"]


@pytest.mark.slow
def test_call_timeout_of_a_nested_call_comes_before_its_handlers_deadline(stage):
    stage.add("slow")
    stage.add("a", handler_timeout_s=3, max_attempts=1)
    assert stage.call("a", ("catch", "call", "slow", ("hold", "gate"))) == ["CallTimeout", None]
    stage.open("gate")


@pytest.mark.parametrize("ring", ["a", "ab", "abc"])
def test_call_timeout_is_not_waited_for_in_a_deadlock(stage, ring):
    for name in ring:
        stage.add(name)
    act = ("catch", "call", "a")
    for name in reversed(ring[1:]):
        act = ("call", name, act)
    assert stage.call("a", act) == ["CallFailed", "deadlock"]


def test_unknown_name_fails_a_call_and_dead_letters_a_send(stage):
    stage.add("a")
    nobody = stage.node.ref("nobody")
    with pytest.raises(UnknownActor):
        nobody.call("do")
    message = nobody.send("do")
    assert stage.fates() == [(message, "unknown_actor", 0)]
    assert stage.call("a", ("catch", "call", "nobody")) == ["UnknownActor", "unknown_actor"]


def test_a_stopped_child_keeps_mail_and_state_and_fails_calls(stage):
    stage.add("a", Keeper)
    stage.call("a", ("keep", 1))
    stage.node.terminate_child("a")
    stage.send("a", ("keep", 2))
    assert stage.submit("a", ("keep", "called")).exception().reason == "actor_stopped"
    stage.drain()
    assert (stage.status("a").state, stage.status("a").queued) == ("stopped", 1)
    stage.node.restart_child("a")
    assert stage.call("a", ("kept",)) == [1, 2]


def test_a_stopped_child_fails_the_calls_that_were_waiting(stage):
    stage.add("a")
    stage.node.pause("a")
    reply = stage.submit("a")
    stage.node.terminate_child("a")
    assert reply.exception().reason == "actor_stopped"


def test_a_stopped_child_takes_calls_while_a_restart_is_pending(stage):
    stage.open("works")
    stage.add("a", starting=[("unless", "works", "die", "raise")])
    (stage.folder / "works").unlink()
    kill(stage.pid("a"))
    until(lambda: len(stage.events("crashed")) >= 2)
    reply = stage.submit("a", ("note", "ran"))
    stage.node.flush()
    stage.open("works")
    assert reply.result() == "ran"


@pytest.mark.parametrize("restart", ["permanent", "temporary"])
def test_a_stopped_child_that_leaves_the_list_has_its_mail_dead_lettered(stage, restart):
    stage.add("a", restart=restart)
    stage.node.pause("a")
    messages = [stage.send("a"), stage.send("a", delay_s=1000)]
    stage.node.terminate_child("a")
    if restart == "permanent":
        stage.node.delete_child("a")
    assert stage.fates() == [(message, "actor_gone", 0) for message in messages]


def test_drain_ignores_delayed_mail_that_is_not_due(stage):
    stage.add("a")
    stage.send("a", delay_s=1000)
    stage.drain()
    assert stage.status("a").queued == 1


def test_replicas_share_one_mailbox(stage):
    stage.add("pool", replicas=2)
    stage.send("pool", ("hold", "gate"))
    busy = stage.arrival("gate")
    others = {stage.call("pool", ("pid",)) for _ in range(5)}
    assert others == set(stage.status("pool").pids) - {busy}
    stage.open("gate")


@pytest.mark.parametrize(
    ("strategy", "survivors"), [("one_for_one", 3), ("one_for_all", 0), ("rest_for_one", 1)]
)
def test_replicas_restart_alone_only_under_one_for_one(stage, strategy, survivors):
    children = [puppet("first", stage.folder), puppet("pool", stage.folder, replicas=3)]
    stage.add_group("group", children=children, strategy=strategy)
    pids = [*stage.status("first").pids, *stage.status("pool").pids]
    kill(pids[-1])
    until(lambda: stage.events("restarted"))
    stage.drain()
    assert sum(map(is_alive, pids)) == survivors
    assert len(stage.status("pool").pids) == 3


@pytest.mark.slow
def test_every_message_crashes_the_actor_so_it_is_failing_and_slowed(stage):
    stage.add("a", max_attempts=1)
    act = ("unless", "mended", "die", "raise")
    for _ in range(9):
        stage.send("a", act)
    stage.drain()
    assert stage.status("a").state == "running"
    for _ in range(91):
        stage.send("a", act)
    until(lambda: stage.status("a").dead >= 14)
    assert stage.status("a").state == "failing"
    stage.open("mended")
    stage.drain()
    letters = stage.dead()
    assert letters[13].dead_at - letters[9].dead_at >= 1, "the pauses grow from 0.1 s"
    assert stage.status("a").state == "running"
    assert stage.status("a").handled == 100 - len(letters) > 50


def test_endless_free_retries_end_after_10_group_restarts(stage):
    children = [puppet("a", stage.folder, shutdown_s=0), puppet("b", stage.folder)]
    stage.add_group("group", children=children, strategy="one_for_all", max_restarts=None)
    message = stage.send("a", ("hold", "gate"))
    stage.send("a", ("note", "next"))
    for count in range(1, 11):
        stage.arrival("gate", count)
        assert stage.dead() == []
        kill(stage.call("b", ("pid",)))
    stage.drain()
    assert stage.fates() == [(message, "interrupted", 1)]
    assert stage.log() == ["next"]


def test_stop_lets_a_running_handler_finish_and_leaves_queued_mail(run, tmp_path):
    child = puppet("a", tmp_path, shutdown_s=60)
    stage = Stage(run(child), tmp_path)
    stage.send("a", ("note", "began"), ("hold", "gate"), ("note", "finished"))
    stage.arrival("gate")
    with bulkheads.connect(stage.node.state_dir, wait_s=1) as onlooker, ThreadPoolExecutor() as threads:
        stage.send("a", ("note", "queued"))
        stopping = threads.submit(stage.node.stop)
        until(lambda: onlooker.status()["a"].state == "stopping")
        stage.open("gate")
        stopping.result()
    assert stage.log() == ["began", "finished"]
    run(child).drain(60)
    assert stage.log() == ["began", "finished", "queued"]


def test_stop_with_a_temporary_directory_drains_first(tmp_path):
    with bulkheads.start(Supervisor("root", [puppet("a", tmp_path)])) as node:
        for number in range(5):
            node.ref("a").send("do", [("sleep", 0.05), ("note", number)])
    assert notes(tmp_path / "log") == list("01234")
    assert not node.state_dir.exists()


def test_stop_with_a_temporary_directory_warns_of_what_remains(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("bulkheads.supervisor.host.node.TEMPORARY_DRAIN_S", 0.2)
    with bulkheads.start(Supervisor("root", [puppet("a", tmp_path, shutdown_s=0)])) as node:
        for _ in range(3):
            node.ref("a").send("do", [("hang",)])
    assert [r for r in caplog.records if r.levelno == logging.WARNING and "3 unhandled" in r.getMessage()]


@pytest.mark.slow
def test_the_fork_server_dies_and_nobody_is_charged(stage):
    children = [puppet("busy", stage.folder, max_attempts=2), puppet("idle", stage.folder)]
    stage.add_group("strict", children=children, max_restarts=0)
    reply = stage.submit("busy", ("hold", "gate"), ("attempt",))
    for count in range(1, 4):
        pids = [stage.arrival("gate", count), stage.call("idle", ("pid",))]
        stage.kill_fork_server()
        assert not any(map(is_alive, pids))
    stage.open("gate")
    assert reply.result() == 1
    assert stage.events("escalated") == stage.dead() == []


@pytest.mark.parametrize("restart", ["temporary", "transient"])
def test_the_fork_server_dies_and_even_a_temporary_child_is_replaced(stage, restart):
    stage.add("a", restart=restart)
    pid = stage.pid("a")
    stage.kill_fork_server()
    assert stage.call("a", ("pid",)) != pid
