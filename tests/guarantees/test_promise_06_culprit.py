"""Promise 6: when a process dies, one message pays, and the report says why."""

import signal

import pytest
from support import kill, until
from support.actors.faults import Keeper, Puppet, Stage, puppet

from bulkheads import Actor, CallFailed, Child, handler

DEATHS = ["raise", "segfault", "os_exit", "os_exit_0", "sys_exit", "sigkill", "memory"]


class Quick(Puppet):
    """Fast enough to be given hundreds of messages at a time."""

    @handler
    def take(self, item: int | str) -> None:
        if isinstance(item, str):
            self.note(self.attempt())
            self.die(item)
        self.send("sink", ("keep", item if self.attempt() == 1 else "charged"))


class Batcher(Actor):
    @handler(batch_size=10, batch_wait_s=60)
    def take(self, items: list[int]) -> list[int]:
        if 4 in items:
            signal.raise_signal(signal.SIGKILL)
        return [message.attempt for message in self.ctx.messages]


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


@pytest.mark.parametrize(("death", "method"), [*((death, "fork") for death in DEATHS), ("segfault", "exec")])
def test_a_death_in_mid_batch_costs_the_culprit_alone(stage, death, method):
    stage.add("sink", Keeper)
    stage.add_group("strict", max_restarts=0)
    stage.add("a", Quick, under="strict", max_attempts=2, max_memory_mb=100, start_method=method)
    stage.node.pause("a")
    ids = [stage.node.ref("a").send("take", item) for item in [*range(300), death, *range(300, 400)]]
    stage.node.resume("a")
    stage.drain()
    assert [(letter.id, letter.attempts) for letter in stage.dead()] == [(ids[300], 2)]
    assert stage.log() == ["1", "2"]
    assert stage.call("sink", ("kept",)) == list(range(400))
    assert stage.events("escalated") == []


def test_a_death_in_a_batch_handler_costs_the_culprit_alone(stage):
    stage.node.start_child("stage", Child("a", Batcher, max_attempts=2, retry_backoff_s=0))
    replies = [stage.node.ref("a").submit("take", item, timeout_s=60) for item in range(10)]
    assert replies.pop(4).exception().reason == "crashed"
    assert [reply.result() for reply in replies] == [1] * 9
    assert [(letter.payload, letter.attempts) for letter in stage.dead()] == [(4, 2)]


def test_a_death_while_idle_costs_no_message_but_costs_a_restart(stage):
    stage.add_group("strict", children=[puppet("a", stage.folder)], max_restarts=0)
    kill(stage.call("a", ("pid",)))
    until(lambda: stage.events("escalated", "strict"))
    assert [event.message_id for event in stage.events("crashed")] == [None]


@pytest.mark.parametrize("ending", ["stop", "kill"])
def test_attempts_survive_a_node_restart(run, tmp_path, ending):
    child = puppet("a", tmp_path, shutdown_s=0)
    stage = Stage(run(child), tmp_path)
    script = [("evaluate", "self.note(self.attempt())"), ("first", 2, "die"), ("hold", "gate"), ("die",)]
    message = stage.send("a", *script)
    stage.arrival("gate")
    if ending == "stop":
        stage.node.stop()
        stage = Stage(run(child), tmp_path)
    else:
        stage.kill_supervisor()
    stage.arrival("gate", 2)
    stage.open("gate")
    stage.drain()
    assert stage.log() == ["1", "2", "3", "3"]
    assert stage.fates() == [(message, "crashed", 3)]


def test_a_later_attempt_is_told_the_last_error(stage):
    stage.add("a")
    assert "SIGSEGV" in stage.call("a", ("first", 1, "die"), ("evaluate", "self.ctx.message.last_error"))


@pytest.mark.parametrize(
    ("act", "limit", "reason", "clues"),
    [
        (("die", "raise"), {}, "crashed", ["RuntimeError", "the puppet broke", "in die"]),
        (("die", "segfault"), {}, "crashed", ["SIGSEGV", "in die"]),
        (("die", "os_exit"), {}, "crashed", ["code 7"]),
        (("die", "sys_exit"), {}, "crashed", ["SystemExit", "3", "in die"]),
        (("die", "sigkill"), {}, "crashed", ["SIGKILL", "out-of-memory"]),
        (("die", "memory"), {"max_memory_mb": 100}, "crashed", ["max_memory_mb=100"]),
        (("hang",), {"handler_timeout_s": 1}, "timeout", ["handler_timeout_s=1", "in hang"]),
        (("spin",), {"max_cpu_s": 0.2}, "timeout", ["max_cpu_s=0.2", "in spin"]),
    ],
    ids=["exception", "segfault", "os_exit", "sys_exit", "sigkill", "memory", "deadline", "cpu"],
)
def test_each_report_of_a_crash_says_why(stage, act, limit, reason, clues):
    stage.add("a", max_attempts=2, **limit)
    with pytest.raises(CallFailed) as raised:
        stage.call("a", ("first", 1, "retry"), ("complain", "my last words"), act)
    (letter,), (event,) = stage.dead(), stage.events("crashed", "a")
    for report in (str(raised.value), letter.error, f"{event.text}\n{event.details['traceback']}"):
        assert [clue for clue in [*clues, "my last words"] if clue not in report] == [], report
    assert raised.value.reason == letter.reason == reason
    assert raised.value.message_id == letter.id == event.message_id
    assert "'do'" in event.text
    assert letter.payload[-1] == act


def test_a_crash_is_logged_in_the_host(stage, caplog):
    stage.add("a")
    reply = stage.submit("a", ("first", 1, "die"))
    reply.result()
    until(lambda: reply.message_id in caplog.text)
    assert "SIGSEGV" in caplog.text
