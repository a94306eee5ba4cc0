"""One actor for each key: waking, sleeping, the cap, and failures."""

import dataclasses
import sys

import psutil
import pytest
from support import is_alive, kill, notes, pid_of, sized, until
from support.actors.keyed import Chat, Strict

from bulkheads import CallFailed, Child, ChildError, InvalidSpec, MailboxFull, Supervisor, UnknownActor
from bulkheads.runtime.client import room as room_wait


def chat(**settings):
    return Child("chat", Chat, keyed=True, **{"retry_backoff_s": 0.001} | settings)


def asleep(node):
    until(lambda: not node.status()["chat"].pids)


@pytest.mark.skipif(sys.platform != "linux", reason="the actors count processes in /proc")
@pytest.mark.slow
def test_many_keys_keep_their_state_in_twenty_processes(run):
    node, count = run(chat(max_live=20)), sized(120, 2000)
    stats = node.stats()
    owners = [psutil.Process(stats.supervisor_pid), psutil.Process(stats.fork_server_pid)]

    def descriptors():
        node.restart("chat")
        return [owner.num_fds() for owner in owners]

    def visit(keys, turn):
        replies = [node.ref("chat", f"user {key}").submit("count", key + turn) for key in keys]
        states, alive = zip(*(reply.result(120) for reply in replies), strict=True)
        assert max(alive) <= 20
        return list(states)

    first = visit(range(50), 0)
    level = descriptors()
    assert first + visit(range(50, count), 0) == [[key] for key in range(count)]
    assert visit(range(count), 1) == [[key, key + 1] for key in range(count)]
    assert len(node.status()["chat"].pids) == 20
    assert node.events(kind="crashed") == []
    until(lambda: all(now <= before for now, before in zip(descriptors(), level, strict=True)))
    assert not owners[1].children()


@pytest.mark.slow
def test_any_string_is_a_key_of_its_own(run):
    keys = [
        "",
        " ",
        ".",
        "..",
        "../../x",
        "/",
        "a/b",
        "a%2Fb",
        "%",
        "%25",
        "%ff",
        "\0",
        "a\0b",
        "a",
        "A",
        "a ",
    ]
    keys += ["\u00e9", "e\u0301", "\ud800", "\ud83d\ude00", "\U0001f600", "\n", "'; --", "\x1b[2J", "*", "#"]
    keys += ["x" * 1_000_000, "x" * 999_999 + "y", "/" * 50_000]
    node = run(chat(max_live=4))
    for place, key in enumerate(keys):
        node.ref("chat", key).send("add", place)
    seen, folders = zip(*(node.ref("chat", key).call("key") for key in keys), strict=True)
    assert [key.decode(errors="surrogatepass") for key in seen] == keys
    workspaces = list((node.state_dir / "workspaces" / "chat").iterdir())
    assert sorted(folders) == sorted(map(str, workspaces))
    node.stop()
    node = run(chat(max_live=4))
    assert [node.ref("chat", key).call("items") for key in keys] == [[place] for place in range(len(keys))]


def test_a_key_is_needed_where_one_is_declared_and_only_there(run):
    node = run(chat(), Child("plain", Chat))
    with pytest.raises(UnknownActor, match="needs a key"):
        node.ref("chat").call("items")
    with pytest.raises(UnknownActor, match="takes no key"):
        node.ref("plain", "a").call("items")
    with pytest.raises(ChildError, match="Name 'chat' itself"):
        node.pause("chat/a")
    with pytest.raises(ChildError, match="chat/KEY"):
        node.restart("chat", reset_state=True)
    with pytest.raises(InvalidSpec, match="replicas"):
        chat(replicas=2)
    with pytest.raises(InvalidSpec, match="keyed = True"):
        Child("plain", Chat, max_live=2)
    assert [status.keyed for status in node.status().values()] == [False, True, False]


@pytest.mark.parametrize("durable", [True, False])
def test_an_idle_key_sleeps_and_wakes_with_its_state(run, tmp_path, durable):
    node = run(chat(idle_s=0.05, durable=durable, args={"folder": str(tmp_path)}))
    assert node.status()["chat"].pids == []
    node.ref("chat", "a").send("add", 1)
    pid = node.ref("chat", "a").call("pid")
    asleep(node)
    assert not is_alive(pid)
    assert set(notes(tmp_path / "stops")) == {"a"}
    assert node.ref("chat", "a").call("add", 2) == [1, 2]
    status = node.status()["chat"]
    assert (status.state, status.restarts, status.handled) == ("running", 0, 3)
    node.restart("chat/a", reset_state=True)
    assert node.ref("chat", "a").call("items") == []


def test_a_key_with_no_time_to_stop_sleeps_unnoticed(run):
    node = run(chat(idle_s=0, shutdown_s=0), Child("watcher", Chat))
    node.ref("watcher").call("watch", "chat/a")
    node.ref("chat", "a").call("add", 1)
    asleep(node)
    assert node.ref("watcher").call("items") == []
    assert node.events(kind="stopped") == []


def test_each_key_keeps_its_order_through_kills_and_a_stop(run):
    node, sent = run(chat(max_live=3)), 0

    def send():
        nonlocal sent
        for number in range(sent, sent := sent + 30):
            for key in "abcdefg":
                node.ref("chat", key).send("add", number)
        node.flush()

    for fault in ("kill", "kill_fork_server", "kill_supervisor"):
        send()
        if fault == "kill":
            until(lambda: node.inject_fault("kill", "chat"))
        else:
            node.inject_fault(fault)
    send()
    node.stop()
    node = run(chat(max_live=3))
    assert [node.ref("chat", key).call("items") for key in "abcdefg"] == [list(range(120))] * 7
    assert node.dead_letters() == []


def test_a_waiting_key_gets_a_turn_though_one_is_held_and_one_never_rests(run, tmp_path):
    node, gate = run(chat(max_live=2)), tmp_path / "gate"
    held = node.ref("chat", "held").submit("hold", str(gate))
    until((tmp_path / "gate.held").exists)
    node.ref("chat", "busy").call("spin", str(gate))
    assert node.ref("chat", "late").call("add", 1, timeout_s=30) == [1]
    gate.touch()
    held.result(30)
    assert len(notes(tmp_path / "gate.held")) == 1


@pytest.mark.slow
def test_keys_that_take_longer_to_start_than_a_turn_lasts_still_get_their_mail(run):
    node = run(chat(max_live=1, args={"start_s": 1.05}))
    replies = [node.ref("chat", key).submit("add", key) for key in "ab"]
    assert [reply.result(30) for reply in replies] == [["a"], ["b"]]


@pytest.mark.parametrize(("key", "cause"), [("bad", "this key cannot start"), ("quitter", "ctx.stop")])
def test_a_key_that_cannot_start_harms_only_its_own_mail(run, key, cause):
    node = run(Supervisor("root", [chat(), Child("plain", Chat)], strategy="one_for_all", max_restarts=0))
    pids = pid_of(node, "plain"), node.ref("chat", "good").call("pid")
    with pytest.raises(CallFailed, match=cause) as failed:
        node.ref("chat", key).call("add", 1, timeout_s=30)
    assert failed.value.reason == "start_failed"
    with pytest.raises(CallFailed, match="exit code 1"):
        node.ref("chat", "crasher").call("crash")
    assert node.ref("chat", "crasher").call("items") == []
    assert (pid_of(node, "plain"), node.ref("chat", "good").call("pid")) == pids
    assert [letter.recipient for letter in node.dead_letters(recipient="chat")] == [
        f"chat/{key}",
        "chat/crasher",
    ]


def test_stored_state_that_no_longer_fits_fails_one_key_until_it_is_reset(run):
    node = run(chat())
    node.ref("chat", "a").call("add", 1)
    node.ref("chat", "b").call("add", "text")
    node.stop()
    node = run(dataclasses.replace(chat(), actor=Strict))
    with pytest.raises(CallFailed, match="bulkheads restart chat/b --reset-state"):
        node.ref("chat", "b").call("items")
    assert node.ref("chat", "a").call("items") == [1]
    node.restart("chat/b", reset_state=True)
    assert node.ref("chat", "b").call("items") == []


def test_keys_share_one_bound_on_their_mail(run, monkeypatch):
    node = run(chat(mailbox_size=5, max_live=2))
    node.pause("chat")
    for key in range(5):
        node.ref("chat", str(key)).send("add", key)
        node.flush()
    with monkeypatch.context() as patch:
        patch.setattr(room_wait, "MAILBOX_WAIT_S", 0.1)
        for key in ("0", "new"):
            with pytest.raises(MailboxFull):
                node.ref("chat", key).send("add", 1)
    node.resume("chat")
    assert node.ref("chat", "new").call("add", 1) == [1]
    assert node.ref("chat", "0").call("add", 1) == [0, 1]


def test_a_key_that_feeds_a_full_mailbox_sleeps_until_there_is_room(run):
    node = run(chat(idle_s=0.02), Child("sink", Chat, mailbox_size=2))
    node.pause("sink")
    for _ in range(10):
        node.ref("chat", "a").send("tell", "sink")
    node.drain(30)
    asleep(node)
    assert node.status()["chat"].queued
    node.resume("sink")
    node.drain(30)
    assert node.ref("sink").call("items") == ["a"] * 10


def test_calls_between_keys_fail_as_a_deadlock_only_when_no_process_can_come_free(run):
    node = run(chat(max_live=2))
    assert node.ref("chat", "a").call("ask", ["b"], timeout_s=30) == "b"
    assert node.ref("chat", "a").call("ask", ["c"], timeout_s=30) == "c"
    assert node.ref("chat", "a").call("ask", ["b", "c"], timeout_s=30) == "deadlock"
    assert node.ref("chat", "a").call("ask", ["a"], timeout_s=30) == "deadlock"
    replies = [node.ref("chat", str(key)).submit("ask", [f"to {key}"]) for key in range(20)]
    assert all(reply.result(60) in (f"to {key}", "deadlock") for key, reply in enumerate(replies))


def test_a_keyed_child_is_paused_stopped_and_deleted_as_one(run, tmp_path):
    node = run(chat(args={"folder": str(tmp_path)}), Child("watcher", Chat))
    node.ref("watcher").call("watch", "chat")
    node.ref("chat", "a").call("add", 1)
    node.pause("chat")
    for key in "ab":
        node.ref("chat", key).send("add", 2)
    node.inject_fault("kill_supervisor")
    until(lambda: node.events(kind="recovered"))
    node.drain(30)
    status = node.status()["chat"]
    assert (status.state, status.queued, status.pids) == ("paused", 2, [])
    node.resume("chat")
    node.drain(30)

    node.terminate_child("chat")
    assert sorted(notes(tmp_path / "stops")) == ["a", "b"]
    assert node.ref("watcher").call("items") == [["chat", "stopped"]]
    with pytest.raises(CallFailed, match="actor_stopped"):
        node.ref("chat", "c").call("items")
    node.ref("chat", "a").send("add", 3)
    node.restart_child("chat")
    assert node.ref("chat", "a").call("items") == [1, 2, 3]

    node.terminate_child("chat")
    node.ref("chat", "b").send("add", 4)
    node.delete_child("chat")
    assert [(letter.recipient, letter.reason) for letter in node.dead_letters()] == [("chat/b", "actor_gone")]


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
def test_a_group_restart_puts_every_key_to_sleep(run, strategy):
    node = run(Supervisor("root", [Child("plain", Chat), chat()], strategy=strategy))
    node.ref("chat", "a").send("add", 1)
    pid = node.ref("chat", "a").call("pid")
    kill(pid_of(node, "plain"))
    until(lambda: not is_alive(pid))
    assert node.ref("chat", "a").call("add", 2) == [1, 2]


def test_a_keyed_child_that_was_added_comes_back_with_the_node(run):
    node = run()
    with pytest.raises(ChildError, match="colour"):
        node.start_child("root", chat(args={"colour": 1}))
    node.start_child("root", chat())
    node.ref("chat", "a").call("add", 1)
    node.stop()
    assert run().ref("chat", "a").call("add", 2) == [1, 2]


def test_what_waited_for_a_child_that_is_now_keyed_is_dead_lettered(run):
    node = run(Child("chat", Chat))
    node.terminate_child("chat")
    node.ref("chat").send("add", 1)
    node.ref("chat").every(3600, "add", 2)
    node.stop()
    node = run(chat())
    node.drain(30)
    assert [letter.payload for letter in node.dead_letters()] == [1]
    assert node.history.timers() == []
