"""Promise 3: a handler's output is committed with its acknowledgement, or not at all."""

import pytest
from support import kill, until
from support.actors.faults import Keeper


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
