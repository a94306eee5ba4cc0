"""A handle outlives its node: through a restart of the daemon, and through a fork."""

import asyncio
import contextlib
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import TESTS, is_alive, kill, notes, until
from support.actors.streams import Job, Keeper, Source
from support.cli import Project

import bulkheads
from bulkheads import Child, NodeDown, Retried
from bulkheads.runtime.client.envelopes import build_envelope
from bulkheads.runtime.client.outbox import Outbox

TREE = """
name = "app"
[[children]]
name = "a"
actor = "support.actors.streams:Keeper"
shutdown_s = 0.1
"""


@pytest.fixture
def cli(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    with contextlib.closing(Project(tmp_path)) as cli:
        cli.write(TREE)
        cli.detach()
        yield cli


def end(cli, node, how):
    stats = node.stats()
    cli("stop") if how == "stop" else kill(stats.host_pid)
    until(lambda: not is_alive(stats.supervisor_pid))
    assert node.wait(30)


@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.slow
def test_a_handle_raises_between_nodes_and_works_with_the_next(cli, how):
    # With this wait_s, a call that waited rather than raised would time the test out.
    with bulkheads.connect(cli.state_dir, wait_s=1000) as node:
        a = node.ref("a")
        assert a.call("keep", 1) == [1]
        node.pause("a")
        pending = a.submit("keep", 2)
        end(cli, node, how)
        assert isinstance(pending.exception(30), NodeDown)
        uses = [node.status, node.drain, lambda: asyncio.run(a.acall("keep", -1))]
        for use in uses + [lambda way=way: way("keep", -1) for way in (a.call, a.submit, a.stream)]:
            with pytest.raises(NodeDown):
                use()
        assert not node.alive
        a.send("keep", 3)
        cli.detach()
        node.resume("a")
        assert (a.call("kept"), node.alive, node.pid) == ([1, 2, 3], True, node.stats().supervisor_pid)
    with pytest.raises(NodeDown, match="closed"):
        a.call("kept")


@pytest.mark.parametrize("how", ["stop", "kill"])
@pytest.mark.slow
def test_a_patient_handle_loses_and_repeats_nothing(cli, tmp_path, how):
    with bulkheads.connect(cli.state_dir, wait_s=60, patient=True) as node, ThreadPoolExecutor() as threads:
        a = node.ref("a")
        stream = a.stream(Source.job, Job(log=str(tmp_path / "log"), trouble="hold"))
        assert [next(stream) for _ in range(3)] == [0, 1, 2]
        replies = [a.submit("keep", number) for number in range(3)]
        end(cli, node, how)
        assert not node.alive
        a.send("keep", 3)
        waits = [threads.submit(use) for use in (node.flush, node.status, lambda: a.call("keep", 4))]
        cli.detach()
        assert list(stream) == [Retried(1), *range(6)]
        assert [reply.result(30) for reply in replies] == [[0], [0, 1], [0, 1, 2]]
        assert [wait.result(30) for wait in waits][-1] == a.call("kept") == [0, 1, 2, 3, 4]
        assert node.alive


@pytest.mark.slow
def test_patient_calls_made_all_through_restarts_are_each_handled_once(run):
    host = run(Child("a", Keeper))
    with bulkheads.connect(host.state_dir, wait_s=60, patient=True) as node, ThreadPoolExecutor() as threads:
        counts, is_done = [], False

        def call_on():
            while not is_done:
                counts.append(len(node.ref("a").call("keep", len(counts))))

        caller = threads.submit(call_on)
        try:
            for _ in range(3):
                goal = len(counts) + 20
                until(lambda: len(counts) > goal or caller.done())  # noqa: B023
                host.stop()
                host = run(Child("a", Keeper))
        finally:
            is_done = True
        caller.result(60)
        assert counts == list(range(1, len(counts) + 1))
        assert node.ref("a").call("kept") == list(range(len(counts)))


def test_patience_ends_but_sends_are_kept_for_the_next_node_and_failed_calls_are_not(run):
    host = run(Child("a", Keeper))
    with bulkheads.connect(host.state_dir, wait_s=0.2, patient=True) as node:
        a = node.ref("a")
        a.call("keep", 1)
        host.stop()
        a.send("keep", 2)
        with pytest.raises(NodeDown, match="No node is running"):
            a.call("keep", -1)
        node.flush()
        host = run(Child("a", Keeper))
        until(lambda: host.ref("a").call("kept") == [1, 2])  # with no use of the handle
        node.flush()
        assert a.call("kept") == [1, 2]
        host.stop()
        a.send("keep", 3)
    assert run(Child("a", Keeper)).ref("a").call("kept") == [1, 2, 3]


@pytest.mark.parametrize("drop_calls", [Outbox.suspend, Outbox.withdraw_calls])
def test_a_dropped_call_does_not_pass_for_an_earlier_send_that_a_flush_waits_for(drop_calls):
    outbox = Outbox()
    outbox.allowance("a")
    for reply_to in ("", "caller"):
        outbox.buffer.append(build_envelope("a", "keep", 1, {}, 0))
        outbox.buffer[-1].reply_to = reply_to
        outbox.make_batch()
    drop_calls(outbox)
    assert outbox.confirmed == 0
    outbox.confirm(outbox.number)
    assert outbox.confirmed == outbox.taken == 2


def test_a_patient_handle_stops_its_node_and_waits_for_no_other(run):
    host = run(Child("a", Keeper))
    first, second = (bulkheads.connect(host.state_dir, wait_s=1000, patient=True) for _ in range(2))
    first.stop()
    assert host.wait(30) and second.wait(30)
    second.stop()
    run(Child("a", Keeper))
    assert (first.alive, second.alive) == (False, False)


READER = """
import sys, bulkheads
from support.actors.streams import Job, Source
ref = bulkheads.connect(sys.argv[1]).ref("a")
stream = ref.stream(Source.job, Job(log=sys.argv[2], count=4, trouble="hold"), detach=True)
print(next(stream), next(stream), flush=True)
print(*stream)
"""


@pytest.mark.slow
def test_a_detached_stream_that_ended_while_its_reader_was_away_is_made_whole(run, tmp_path):
    node, log = run(Child("a", Source)), tmp_path / "log"
    command = [sys.executable, "-c", READER, node.state_dir, log]
    with subprocess.Popen(command, cwd=str(TESTS), stdout=subprocess.PIPE, text=True) as reader:
        try:
            assert reader.stdout.readline() == "0 1\n"
            reader.send_signal(signal.SIGSTOP)
            node.inject_fault("kill_supervisor")
            node.ref("a").call("echo", 1, timeout_s=60)  # behind the stream's second run
        finally:
            reader.send_signal(signal.SIGCONT)
        assert reader.stdout.read() == "Retried(attempt=1) 0 1 2 3\n"
    assert len(notes(log)) == 2


FORKER = """
import os, sys, threading, bulkheads
from support.actors.streams import Keeper
host = bulkheads.start(bulkheads.Supervisor("root", [bulkheads.Child(name, Keeper) for name in "ab"]))
node = host if sys.argv[1] == "start" else bulkheads.connect(host.state_dir)
a, stream, is_done = node.ref("a"), node.ref("b").stream("points", 100), False

def keep_busy():  # so that some forks find the handle's locks held
    while not is_done:
        a.call("echo", 0)

(busy := threading.Thread(target=keep_busy, daemon=True)).start()
with node:
    for number in range(8):
        if os.fork() == 0:
            if number % 2:
                assert a.call("echo", number) == number and node.alive and "a" in node.status()
                a.send("keep", number)
                try:
                    next(stream)
                except bulkheads.NodeDown as error:
                    assert "before a fork" in str(error)
                else:
                    sys.exit(1)
            sys.exit(0)  # through the with block, and through atexit
        assert os.wait()[1] == 0
    is_done = True
    busy.join()
    print(a.call("kept"), len(list(stream)), node.alive)
"""


@pytest.mark.parametrize("made_by", ["start", "connect"])
@pytest.mark.slow
def test_a_fork_reconnects_and_its_exit_harms_nothing(made_by):
    command = [sys.executable, "-c", FORKER, made_by]
    done = subprocess.run(command, cwd=str(TESTS), capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "[1, 3, 5, 7] 100 True\n"), done.stderr


@pytest.mark.parametrize("wait_s", [-1, None, "10", float("nan")])
def test_a_bad_wait_is_refused(tmp_path, wait_s):
    with pytest.raises(ValueError, match="wait_s"):
        bulkheads.connect(tmp_path, wait_s=wait_s)
