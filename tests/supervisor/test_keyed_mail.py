"""Every kind of mail reaches a key, which here is asleep again after each message."""

import pytest
from support import is_alive, notes, until
from support.actors.keyed import Chat

import bulkheads
from bulkheads import CallFailed, Child, Supervisor


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    children = [Child("chat", Chat, keyed=True, idle_s=0, max_live=2, max_attempts=1)]
    with bulkheads.start(Supervisor("root", children), state_dir=tmp_path_factory.mktemp("state")) as node:
        yield node


def test_timers_and_delayed_mail_wake_a_key(node):
    ref = node.ref("chat", "timed")
    ref.send("add", "late", delay_s=0.1)
    timer = ref.every(0.05, "add", "tick")
    until(lambda: "late" in (items := ref.call("items")) and items.count("tick") > 1)
    assert node.cancel(timer)


def test_parked_mail_holds_no_process(node, tmp_path):
    reply = node.ref("chat", "parker").submit("park", str(tmp_path / "gate"))
    until(lambda: (status := node.status()["chat"]).parked == 1 and not status.pids)
    (tmp_path / "gate").touch()
    assert node.wake("go") == 1
    assert reply.result(30) == "parker"


def test_an_idempotency_key_belongs_to_one_key(node):
    replies = [node.ref("chat", key).call("add", key, idempotency_key="same") for key in "xyx"]
    assert replies == [["x"], ["y"], ["x"]]


def test_results_and_forwards_reach_keys(node):
    node.ref("chat", "answerer").send("ask", [], reply_to=node.ref("chat", "asker / 1"))
    assert until(lambda: node.ref("chat", "asker / 1").call("items")) == ["answerer"]
    assert node.ref("chat", "first").call("pass_on", "chat/second one") == ["forwarded"]
    assert node.ref("chat", "second one").call("items") == ["forwarded"]


def test_watchers_hear_of_a_crash_and_not_of_sleep(node):
    node.ref("chat", "of one").call("watch", "chat/victim")
    node.ref("chat", "of all").call("watch", "chat")
    node.ref("chat", "victim").call("add", 1)
    until(lambda: not node.status()["chat"].pids)
    with pytest.raises(CallFailed):
        node.ref("chat", "victim").call("crash")
    for key in ("of one", "of all"):
        assert node.ref("chat", key).call("items") == [["chat/victim", "crashed"]]


def test_a_dead_letter_is_retried_and_a_message_replayed_to_any_key(node, tmp_path):
    sent = node.ref("chat", "dead one").send("once_there", str(tmp_path / "gate"))
    assert [letter.id for letter in until(lambda: node.dead_letters(recipient="chat/dead one"))] == [sent]
    (tmp_path / "gate").touch()
    node.retry_dead_letter(sent)
    node.replay(sent)
    node.replay(sent, to="chat/another one")
    assert node.ref("chat", "dead one").call("items") == ["there", "there"]
    assert node.ref("chat", "another one").call("items") == ["there"]


def test_waiting_and_running_mail_can_be_cancelled(node, tmp_path):
    ref = node.ref("chat", "cancelled")
    running, waiting = ref.send("hold", str(tmp_path / "gate")), ref.send("add", 1)
    (pid,) = until(lambda: notes(tmp_path / "gate.held"))
    assert node.cancel(waiting)
    assert node.cancel(running)
    assert ref.call("items") == []
    assert not is_alive(int(pid))
