"""Promise 1: a send that has returned outlives its sender, and is stored before it is delivered."""

import asyncio
import os
import signal
import subprocess
import sys

import pytest
from support import kill, until
from support.actors import faults
from support.actors.node import Keeper
from support.machine import can_confine
from warm import COMMAND

import bulkheads
from bulkheads import Child, NodeDown, Sandbox, connect
from bulkheads.runtime.client import spool

SENDER = """
import os, sys, bulkheads
node = bulkheads.connect(sys.argv[1], offline=True)
a = node.ref("a")
a.send("keep", 0)
print(flush=True)
sys.stdin.readline()
if sys.argv[3] == "fork" and os.fork() == 0:
    sys.stdin.read()
    os._exit(0)
for number in range(1, int(sys.argv[2])):
    a.send("keep", number)
os._exit(0)
"""


def sender(state_dir, count, how=""):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    process = subprocess.Popen([sys.executable, "-c", SENDER, state_dir, str(count), how], **pipes)
    process.stdout.readline()
    return process


def go_on(process):
    print(file=process.stdin, flush=True)
    assert process.wait(60) == 0


def spooled(state_dir):
    return sorted((state_dir / spool.FOLDER).glob("*"))


def test_stored_before_delivered_so_flushed_mail_needs_no_sender(stage):
    stage.add("a", faults.Keeper)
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
    stage.add("a", faults.Keeper, durable=False)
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


@pytest.mark.parametrize("how", ["plain", "fork", "supervisor frozen", "supervisor killed"])
def test_sends_outlive_their_sender_once_and_in_order(run, how):
    node = run(Child("a", Keeper))
    with sender(node.state_dir, 900, how) as process:
        until(lambda: node.status()["a"].handled == 1)
        if how.startswith("supervisor"):
            kill(node.pid, signal.SIGSTOP)
        go_on(process)
        if how.startswith("supervisor"):
            kill(node.pid, signal.SIGCONT if how.endswith("frozen") else signal.SIGKILL)
        node.drain(60)
        assert node.ref("a").call("kept") == list(range(900))
    until(lambda: not spooled(node.state_dir))


@pytest.mark.parametrize("sandbox", [None, pytest.param(Sandbox(), marks=can_confine)])
def test_so_do_those_of_an_actors_own_thread(run, sandbox):
    node = run(Child("a", Keeper), Child("b", Keeper, max_attempts=1, sandbox=sandbox))
    node.ref("b").send("send_and_die", 300)
    until(node.dead_letters)
    node.drain(60)
    assert node.ref("a").call("kept") == list(range(300))


def test_a_handle_sends_while_the_node_is_down_and_its_calls_raise(run):
    host = run(Child("a", Keeper))
    with connect(host.state_dir) as node:
        a = node.ref("a")
        a.call("keep", 0)
        host.stop()
        until(lambda: not node.alive)
        for number in range(1, 3000):
            a.send("keep", number)
        asyncio.run(a.asend("keep", 3000))
        node.flush()
        with pytest.raises(NodeDown):
            a.call("keep", -1)
        run(Child("a", Keeper))
        assert a.call("kept") == list(range(3001))


def test_commands_and_handles_that_have_gone_are_taken_in_the_order_they_came(run):
    (host := run(Child("a", Keeper))).stop()
    for number in (0, 1):
        command = [COMMAND, "send", "a", "keep", str(number), "--state-dir", host.state_dir]
        done = subprocess.run(command, capture_output=True, text=True, check=True)
        assert "kept there for the next" in done.stderr
    with connect(host.state_dir, offline=True) as node:
        node.ref("a").send("keep", 2)
    node = run(Child("a", Keeper))
    assert (node.ref("a").call("kept"), node.result(done.stdout.strip())) == ([0, 1, 2], 2)


def test_more_than_one_file_is_taken_whole(run, tmp_path):
    (tmp_path / "state").mkdir()
    with connect(tmp_path / "state", offline=True) as node:
        for number in range(30):
            node.ref("a").send("take", bytes(2**20))
            node.ref("a").send("keep", number)
    node = run(Child("a", Keeper))
    node.drain(60)
    assert node.ref("a").call("kept") == list(range(30))


def test_what_is_kept_for_a_node_that_is_down_has_a_bound(tmp_path, monkeypatch):
    monkeypatch.setattr(spool, "MAX_BYTES", 2**20)
    with connect(tmp_path, offline=True) as node, pytest.raises(NodeDown, match="no room for more"):
        for _ in range(100):
            node.ref("a").send("take", bytes(100_000))
    assert 2**20 <= sum(map(os.path.getsize, spooled(tmp_path))) < 2**20 + 400_000


def test_a_directory_that_does_not_exist_keeps_nothing(tmp_path):
    with pytest.raises(NodeDown, match="no state directory"):
        connect(tmp_path / "mistyped", offline=True)


def test_a_damaged_send_is_not_delivered_and_its_file_is_named(run, tmp_path):
    (state_dir := tmp_path / "state").mkdir()
    with connect(state_dir, offline=True) as node:
        for number in (1, 0x11223344, 3, 4):
            node.ref("a").send("keep", number)
    (file,) = spooled(state_dir)
    file.write_bytes(file.read_bytes().replace(b"\x11\x22\x33\x44", b"\x11\x22\x33\x45")[:-3])
    node = run(Child("a", Keeper))
    assert node.ref("a").call("kept") == [1, 3]
    (event,) = until(lambda: node.events(kind="damaged"))
    assert str(*spooled(state_dir)) in event.text


def test_a_confirmed_send_leaves_the_spool(run):
    node = run(Child("a", Keeper))
    for _ in range(20):
        node.ref("a").send("take", bytes(2**20))
    node.flush()
    until(lambda: not spooled(node.state_dir))
