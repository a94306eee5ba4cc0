"""All that holds for a message holds for each of many in one process, and only the culprit pays."""

import logging
import signal

import pytest
from support import kill, notes, pid_of, until
from support.actors.concurrent import Contended, Job, Keys, Ledger, Many, Sink
from support.machine import can_confine

from bulkheads import CallFailed, Child, InvalidSpec, Sandbox, StartFailed, Supervisor
from bulkheads.protocols import frames

HOW = pytest.mark.parametrize("kind", ["task", "thread"])
SHAPES = pytest.mark.parametrize("keyed", [False, True], ids=["plain", "keyed"])


class Rig:
    def __init__(self, run, folder, keyed=False, concurrency=8, **settings):
        self.folder, self.keyed = folder, keyed
        settings = {"args": {"folder": str(folder)}, "keyed": keyed, "concurrency": concurrency} | settings
        self.node = run(Child("sink", Sink), Child("a", Keys if keyed else Many, **settings))

    def ref(self, key):
        return self.node.ref("a", key if self.keyed else None)

    def submit(self, name, kind="task", **job):
        return self.ref(name).submit(kind, Job(name=name, **job))

    def hold(self, count, kind="task", gate="gate"):
        replies = [self.submit(f"n{number}", kind, gate=gate) for number in range(count)]
        until(lambda: len(self.log("began n")) >= count)
        return replies

    def log(self, prefix=""):
        return [line for line in notes(self.folder / "log") if line.startswith(prefix)]

    def release(self, replies, gate="gate"):
        (self.folder / gate).touch()
        return [reply.result(30) for reply in replies]

    @property
    def status(self):
        return self.node.status()["a"]


@pytest.fixture
def rig(run, tmp_path):
    return lambda *args, **settings: Rig(run, tmp_path, *args, **settings)


def failure(reply):
    with pytest.raises(CallFailed) as caught:
        reply.result(30)
    return caught.value


def column(results, field):
    return {result[field] for result in results}


@HOW
@SHAPES
def test_one_process_runs_as_many_as_its_concurrency_and_no_more(rig, kind, keyed):
    rig = rig(keyed, 5, **({"max_live": 1} if keyed else {}))
    replies = [*rig.hold(5, kind), rig.submit("late", kind)]
    status = until(lambda: (found := rig.status).queued == 1 and (found.waiting_for or not keyed) and found)
    assert (status.running, len(status.pids), status.concurrency, rig.log("began late")) == (5, 1, 5, [])
    assert {each.message_id for each in status.handling} == {reply.message_id for reply in replies[:5]}
    (stack,) = rig.node.stack("a")
    assert all(reply.message_id in stack.text for reply in replies[:5])
    assert not keyed or "max_live = 1 and concurrency = 5" in status.waiting_for
    assert column(rig.release(replies), "pid") == set(status.pids)


def test_it_combines_with_replicas(rig):
    rig = rig(concurrency=3, replicas=2)
    assert len(column(rig.release(rig.hold(6)), "pid")) == 2


@HOW
@SHAPES
@pytest.mark.parametrize("then", ["raise", "exit"])
def test_an_exception_costs_that_message_alone(rig, kind, keyed, then):
    rig = rig(keyed)
    others = rig.hold(3)
    error = failure(rig.submit("bad", kind, then=then))
    assert (error.reason, len(rig.log("began bad"))) == ("crashed", 3)
    assert "in finish" in error.remote_traceback
    assert column(rig.release(others), "attempt") == {1}
    assert len(rig.log("began n")) == 3
    assert len(rig.node.events(kind="crashed")) == 3
    assert rig.status.last_error


def test_an_exception_costs_a_key_its_instance_and_its_changes(rig):
    rig = rig(True, max_attempts=1)
    first = rig.ref("k").call("task", Job(name="one"))
    failure(rig.ref("k").submit("task", Job(name="two", then="raise")))
    third = rig.ref("k").call("task", Job(name="three"))
    assert (third["seen"], third["workspace"]) == (["one", "three"], first["workspace"])
    assert (rig.log("init"), rig.log("ticker")) == (["init k", "init k"], ["ticker of k ended"])
    assert rig.ref("other").call("task", Job())["workspace"] != first["workspace"]


def test_each_key_takes_its_mail_in_order_through_retries_and_turns(rig):
    rig = rig(True, 2, max_live=2)
    for number in range(20):
        for key in "abcdef":
            rig.ref(key).send("task", Job(name=str(number), then="retry" if number % 7 == 0 else ""))
    for key in "abcdef":
        assert rig.ref(key).call("task", Job(name="20"))["seen"] == [str(number) for number in range(21)]


@SHAPES
def test_output_is_committed_with_its_own_message(rig, keyed):
    rig = rig(keyed)
    ends = {"kept": "", "crashed": "raise", "rejected": "reject", "retried": "retry"}
    replies = [rig.submit(name, "relay", gate="gate", then=then) for name, then in ends.items()]
    until(lambda: len(rig.log("began")) == 4)
    assert rig.node.ref("sink").call("kept") == []
    (rig.folder / "gate").touch()
    assert [bool(reply.exception(30)) for reply in replies] == [False, True, True, False]
    assert sorted(rig.node.ref("sink").call("kept")) == ["kept", "retried"]


@SHAPES
def test_a_segfault_is_paid_for_by_its_culprit_alone(rig, keyed):
    rig = rig(keyed, 16, **({"max_live": 2} if keyed else {}))
    others = [rig.submit(f"n{number}", "stepped", gate="gate") for number in range(11)]
    culprit = rig.submit("bad", gate="now", then="segfault")
    until(lambda: len(rig.log("began")) == 12)
    (rig.folder / "now").touch()
    until(lambda: rig.node.events(kind="crashed"))
    assert column(rig.release(others), "attempt") == {1}
    assert "SIGSEGV" in str(failure(culprit))
    assert len(rig.log("step")) == 11
    assert [(letter.id, letter.attempts) for letter in rig.node.dead_letters()] == [(culprit.message_id, 3)]
    (rig.folder / "log").unlink()
    assert len(rig.release(rig.hold(16, gate="again"), "again")) == 16


@SHAPES
def test_a_kill_charges_nobody_and_all_soon_run_together_again(rig, keyed):
    rig = rig(keyed, **({"max_live": 1} if keyed else {}))
    replies, once = rig.hold(6), rig.submit("once", "once", gate="gate")
    until(lambda: rig.log("began once"))
    kill(pid_of(rig.node, "a"))
    until(lambda: len(rig.log("began n")) == 12)
    assert failure(once).reason == "interrupted"
    assert column(rig.release(replies), "attempt") == {1}


@pytest.mark.parametrize("key", ["unborn", "fatal"])
def test_a_key_that_cannot_start_costs_only_its_own_mail(rig, key):
    rig = rig(True)
    others, doomed = rig.hold(3), rig.submit(key)
    assert failure(doomed).reason == "start_failed"
    assert column(rig.release(others), "attempt") == {1}


@pytest.mark.parametrize(
    ("concurrency", "kind", "why", "job"),
    [
        *((n, "task", why, {"gate": "never"}) for n in (1, 8) for why in ("timeout", "cancelled")),
        *((1, "thread", why, {"gate": "never"}) for why in ("timeout", "cancelled")),
        (8, "thread", "cancelled", {"then": "sleep"}),
    ],
)
def test_a_deadline_or_a_cancel_lets_the_handler_clean_up(rig, concurrency, kind, why, job):
    rig = rig(concurrency=concurrency, handler_timeout_s=0.3 if why == "timeout" else None, max_attempts=1)
    pid, reply = pid_of(rig.node, "a"), rig.submit("slow", kind, **job)
    until(lambda: rig.log("began"))
    if why == "cancelled":
        rig.node.cancel(reply.message_id)
    assert failure(reply).reason == why
    assert rig.log("finally") == ["finally slow"]
    assert (rig.submit("next").result(30)["pid"] == pid) == (concurrency > 1)


@SHAPES
@pytest.mark.parametrize(
    ("kind", "then"), [("task", "ignore"), ("task", "block"), ("thread", "block"), ("task", "hold_gil")]
)
@pytest.mark.slow
def test_a_handler_that_will_not_end_costs_its_process_and_nobody_else(rig, keyed, kind, then):
    rig = rig(keyed, handler_timeout_s=1.5, shutdown_s=0.2, max_attempts=2)
    others = rig.hold(3)
    stuck = rig.submit("stuck", kind, then=then)
    until(lambda: rig.log("began stuck"))
    assert column(rig.release(others), "attempt") == {1}
    assert failure(stuck).reason == "timeout"
    assert [letter.id for letter in rig.node.dead_letters()] == [stuck.message_id]


def test_a_replacement_waits_for_a_neighbours_step_that_may_not_repeat(rig):
    rig = rig(shutdown_s=0)
    once, stuck = rig.submit("once", "once", gate="gate"), rig.submit("stuck", then="ignore")
    until(lambda: len(rig.log("began")) == 2)
    rig.node.cancel(stuck.message_id)
    until(lambda: rig.node.events(kind="stuck"))
    assert rig.release([once])[0]["attempt"] == 1
    assert failure(stuck).reason == "cancelled"


def test_a_blocked_loop_is_named_in_the_log(rig, caplog):
    rig = rig(shutdown_s=0)
    rig.submit("stuck", then="block")
    until(lambda: "the handler 'task' blocks the event loop" in caplog.text)
    assert "time.sleep(100)" in caplog.text
    kill(pid_of(rig.node, "a"), signal.SIGKILL)
    rig.node.terminate_child("a")


@SHAPES
def test_parking_approvals_streams_and_batches_work_side_by_side(rig, keyed):
    rig = rig(keyed)
    parked, asking = rig.submit("parked", then="park"), rig.ref("asking").submit("approved", "May I?")
    streams = [rig.ref(f"s{number}").stream("count", 500) for number in range(3)]
    assert [list(stream) for stream in streams] == [list(range(500))] * 3
    assert [reply.result() for reply in [rig.ref("b").submit("doubled", n) for n in range(7)]] == [
        *range(0, 14, 2)
    ]
    until(lambda: rig.status.parked == 2)
    rig.node.approve(rig.node.approvals()[0].id)
    rig.node.wake("go")
    assert (asking.result(30), parked.result(30)["attempt"]) == (True, 1)


def test_a_child_can_call_itself_until_it_has_no_place_left(rig):
    rig = rig(concurrency=4, max_attempts=1)
    assert rig.ref("").call("recurse", 3) == 3
    assert "deadlock" in str(failure(rig.ref("").submit("recurse", 4)))


@SHAPES
def test_a_stop_lets_all_finish_and_sleepers_leave_for_nothing(rig, keyed):
    rig = rig(keyed)
    running, sleeper = rig.hold(3), rig.ref("z").submit("nap", 100)
    until(lambda: rig.log("napping"))
    stopping = rig.node._client.requests.asking(frames.ChangeChild("recycle", "a"), 30)
    with stopping as answer:
        until(lambda: rig.status.running == 3)
        assert column(rig.release(running), "attempt") == {1}
        assert answer.get().error is None
    assert len(rig.log("began")) == 3
    assert len(rig.log("stopped")) == (4 if keyed else 1)
    assert (sleeper.done(), rig.status.queued, rig.node.dead_letters()) == (False, 1, [])
    rig.node.cancel(sleeper.message_id)


@SHAPES
@pytest.mark.parametrize("to", [1, 4])
def test_a_reload_changes_the_concurrency_and_loses_nothing(rig, keyed, to):
    rig = rig(keyed, 5 - to)
    replies = [rig.ref(str(n % 6)).submit("task", Job(name=str(n))) for n in range(60)]
    child = Child("a", Keys if keyed else Many, args={"folder": str(rig.folder)}, keyed=keyed, concurrency=to)
    rig.node.reload(Supervisor("root", [Child("sink", Sink), child]))
    assert column([reply.result(30) for reply in replies], "attempt") == {1}
    assert len(rig.log("began")) == 60
    assert rig.status.concurrency == to
    assert len(column(rig.release(rig.hold(to)), "pid")) == 1


def test_a_key_that_stops_itself_leaves_the_others_running(rig):
    rig = rig(True)
    others = rig.hold(2)
    rig.ref("k").call("task", Job(name="last", then="stop"))
    assert rig.ref("k").call("task", Job(name="again"))["seen"] == ["last", "again"]
    assert (rig.log("init k"), rig.log("stopped")) == (["init k", "init k"], [])
    rig.node.restart("a/k", reset_state=True)
    assert (rig.ref("k").call("task", Job())["seen"], rig.log("stopped")) == (["job"], ["stopped a/k"])
    assert len(column(rig.release(others), "pid")) == 1


def test_idle_keys_sleep_and_their_process_ends(rig):
    rig = rig(True, idle_s=0)
    rig.submit("k").result(30)
    until(lambda: not rig.status.pids)
    assert rig.log("stopped") == ["stopped a/k"]


def test_a_key_with_plain_handlers_keeps_one_thread(run):
    node = run(Child("a", Ledger, keyed=True, concurrency=4))
    threads = [{node.ref("a", key).call("thread_id") for _ in range(3)} for key in "xy"]
    assert [len(each) for each in threads] == [1, 1]
    assert threads[0] != threads[1]
    node.restart("a")
    assert node.events(kind="crashed") == []


def test_a_record_names_its_key_and_its_message(rig, caplog):
    rig = rig(True)
    replies = {f"a/{key}": rig.submit(key, "relay") for key in "xy"}
    records = until(lambda: len(found := [r for r in caplog.records if r.name == "many"]) == 2 and found)
    assert {r.actor: r.message_id for r in records} == {
        name: each.message_id for name, each in replies.items()
    }
    assert {record.levelno for record in records} == {logging.WARNING}


@pytest.mark.parametrize(
    ("settings", "mend"),
    [
        ({"concurrency": 0}, "concurrency"),
        ({"concurrency": 2, "max_cpu_s": 1}, "use handler_timeout_s"),
        ({"concurrency": 2, "keyed": True, "sandbox": Sandbox()}, "cannot keep apart"),
    ],
)
def test_what_cannot_be_shared_is_refused(settings, mend):
    with pytest.raises(InvalidSpec, match=mend):
        Child("a", Many, **settings)


@can_confine
def test_a_sandboxed_process_runs_many(run, tmp_path):
    (folder := tmp_path / "open").mkdir()
    rig = Rig(run, folder, sandbox=Sandbox(write=[folder], recipients=["sink"]))
    replies = [rig.submit(name, "relay", gate="gate") for name in "xyz"]
    until(lambda: len(rig.log("began")) == 3)
    assert failure(rig.submit("bad", "stepped", then="raise")).reason == "crashed"
    assert column(rig.release(replies), "attempt") == {1}
    assert sorted(rig.node.ref("sink").call("kept")) == ["x", "y", "z"]


def test_an_async_handler_hears_its_answer_though_a_thread_had_the_connection(run):
    assert run(Child("a", Contended)).ref("a").call("ask", timeout_s=30)


def test_state_needs_keys(run):
    with pytest.raises((InvalidSpec, StartFailed), match="Add keyed = True"):
        run(Child("a", Sink, concurrency=2))
