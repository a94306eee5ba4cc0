"""What only the harness has: looking inside, stubs, the clock and chosen crashes."""

import asyncio
import os
import subprocess
import threading
import time

import pytest
import zmq
from support import notes
from support.actors.harness import (
    Broken,
    Caller,
    Counter,
    Log,
    Order,
    Shipper,
    Shop,
    Sink,
    Source,
    Timed,
    Total,
)

from bulkheads import (
    BulkheadsError,
    CallFailed,
    CallTimeout,
    Child,
    InvalidSpec,
    MailboxFull,
    NodeDown,
    Reject,
    Retry,
    StartFailed,
    Supervisor,
)
from bulkheads.testing import CrashNotReached, Harness, Sent, Stub, Stuck


def reason_of(call, *args):
    with pytest.raises(CallFailed) as caught:
        call(*args)
    return caught.value.reason


def offsets(h, since):
    return [round(at - since, 3) for at in h.actor("timed").times]


# The harness


def test_state_is_what_was_committed_and_the_actor_is_the_instance(harness):
    h = harness(Counter)
    assert h.state("counter") == Total(value=0)
    h.ref("counter").send(Counter.add, 2)
    assert h.state("counter") == Total(value=2)
    first = h.actor("counter")
    first.state.value = 50
    assert (first.seen, h.state("counter").value) == ([2], 2)
    h.inject_fault("kill", "counter")
    assert h.actor("counter") is not first
    assert h.actor("counter").state.value == 2


def test_sends_queue_until_the_test_looks(harness):
    h = harness(Counter)
    for amount, priority in enumerate(["low", "normal", "urgent"]):
        h.ref("counter").send("add", amount, priority=priority)
    assert h.actor("counter").seen == [2, 1, 0]
    h.ref("counter").send("add", "x")
    h.ref("nobody").send("add", 1)
    assert {letter.reason for letter in h.dead_letters()} == {"invalid_payload", "unknown_actor"}


def test_sent_has_only_committed_output(harness, tmp_path):
    h = harness(Counter, Shop, Log)
    h.ref("counter").send("spoil", "reject")
    h.crash("shop", before_commit=True)
    h.ref("shop").call("buy", Order(trail=str(tmp_path / "trail")))
    assert (
        h.sent()
        == h.sent("shop", recipient="log", kind=Log.write)
        == [Sent("shop", "log", "write", "bought")]
    )
    assert h.sent("counter") == h.sent(recipient="shop") == h.sent(kind="read") == []


def test_keys_replicas_and_memory_only_state(harness):
    h = harness([Child("tally", Counter, keyed=True, idle_s=60), Child("pool", Timed, replicas=2)])
    h.start_child("root", Child("brief", Counter, durable=False))
    h.ref("tally", "a b").send("add", 3)
    h.ref("brief").send("add", 4)
    assert (h.actor("tally", "a b").seen, h.state("brief").value) == ([3], 4)
    h.advance(61)
    assert (h.state("tally", "a b").value, h.state("tally", "other").value) == (3, 0)
    assert h.actor("pool") is not h.actor("pool", replica=1)
    for look, words in [
        (lambda: h.actor("tally", "a b"), "asleep"),
        (lambda: h.actor("pool", replica=2), "has 2 replicas"),
        (lambda: h.state("tally"), "Give the key"),
        (lambda: h.state("pool"), "declares no state"),
        (lambda: h.state("taly"), "Did you mean 'tally'"),
        (lambda: h.inject_fault("freeze", "pool"), "needs real processes"),
    ]:
        with pytest.raises(BulkheadsError, match=words):
            look()


def test_a_toml_tree_and_a_reload(harness, tmp_path):
    file = tmp_path / "bulkheads.toml"
    file.write_text('name = "app"\n[[children]]\nname = "c"\nactor = "support.actors.harness:Counter"\n')
    h = harness(file)
    h.ref("c").call("add", 1)
    h.reload()
    assert (h.ref("c").call("add", 2), h.actor("c").seen) == (3, [2])


def test_a_failed_start_and_a_root_that_gives_up():
    with pytest.raises(StartFailed, match="no database"):
        Harness(Broken)
    with Harness(Supervisor("app", [Child("counter", Counter)], max_restarts=0)) as h:
        h.inject_fault("kill", "counter")
        with pytest.raises(NodeDown, match="app"):
            h.ref("counter").call("add", 1)
        assert not h.alive


def test_it_uses_no_process_or_socket_and_leaves_nothing(monkeypatch, tmp_path):
    for owner, name in [(os, "fork"), (subprocess, "Popen"), (zmq, "Context"), (time, "sleep")]:
        monkeypatch.setattr(owner, name, None)
    with Harness(Child("timed", Timed, args={"trail": str(tmp_path / "stop")}), Shop) as h:
        h.crash("shop", in_step="card")
        h.ref("shop").call("abuy", str(tmp_path / "trail"))
        h.ref("timed").call("beat", 1)
        ours = [thread for thread in threading.enumerate() if thread.name.endswith(("-shop", "-timed"))]
        with pytest.raises(ProcessLookupError):
            os.getpgid(h.status()["shop"].pids[0])
    assert [thread.is_alive() for thread in ours] == [False] * 3
    assert (notes(tmp_path / "stop"), h.state_dir.exists()) == (["stopped"], False)
    for use in (h.dead_letters, h.drain, lambda: h.advance(1), lambda: h.ref("shop").call("total")):
        with pytest.raises(NodeDown):
            use()


def test_every_run_has_the_same_order():
    def run():
        with Harness(*(Child(name, Caller) for name in "abc"), Counter) as h:
            for place, name in enumerate("abcabc"):
                h.ref(name).send("gather", [place, place + 10])
                h.ref(name).send("in_thread", place + 20)
            return tuple(h.actor("counter").seen)

    (order,) = {run() for _ in range(10)}
    assert len(order) == 18


def test_other_threads_may_use_it(harness):
    h = harness(Counter)
    threads = [threading.Thread(target=h.ref("counter").call, args=("add", 1)) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert h.state("counter").value == 8


def test_in_an_async_test():
    async def main():
        async with Harness(Counter, Shipper) as h:
            reply = await h.ref("shipper").asubmit("ship", "a")
            with pytest.raises(CallTimeout):
                await h.aresult(reply.message_id, 3600)
            await h.ref("shipper").asend("pay", "a")
            assert await reply == "shipped a"
            with pytest.raises(Stuck):
                await h.ref("shipper").acall("ship", "b")
            assert not await h.await_(5)
        assert not h.alive

    asyncio.run(main())


def test_a_wait_that_cannot_end_says_why(harness):
    with pytest.raises(Stuck, match=r"reply to 'ship' from 'shipper'(.|\n)*1 parked"):
        harness(Shipper).ref("shipper").call("ship", "a")


def test_an_actor_that_blocks_is_shown(tmp_path):
    with pytest.raises(Stuck, match=r"patience_s=1 (.|\n)*in block"), Harness(Timed, patience_s=1) as h:
        try:
            h.ref("timed").call("block", str(tmp_path / "go"))
        finally:
            (tmp_path / "go").touch()


def test_a_full_mailbox(harness):
    h = harness(Child("counter", Counter, mailbox_size=2))
    h.pause("counter")
    assert len({h.ref("counter").send("add", 1) for _ in range(2)}) == 2
    with pytest.raises(MailboxFull):
        h.ref("counter").send("add", 1)
    h.resume("counter")
    for _ in range(5):
        h.ref("counter").send("add", 1)
    assert h.state("counter").value == 7


def test_a_dropped_stream_is_cancelled(harness):
    h = harness(Source)
    assert next(h.ref("source").stream("count", 10**9)) == 0
    h.drain()
    assert h.stats().cancelled == 1


# Stubs


def test_a_stub_answers_and_records(harness):
    h = harness(Caller)

    async def later(payload):
        return payload

    counter = h.stub("counter", add=lambda amount: amount * 2, lookup={"id": 1}, echo=later)
    assert h.ref("caller").call("gather", [1, 2]) == [2, 4]
    assert (h.ref("counter").call("lookup"), h.ref("counter").call("echo", 5)) == ({"id": 1}, 5)
    assert counter.received[0] == Sent("caller", "counter", "add", 1)
    assert counter.payloads("add") == [1, 2]
    assert reason_of(h.ref("counter").call, "ad") == "no_handler"
    anything = h.stub(Child("audit", Log, subscribe=["news.*"]))
    h.publish("news.local", "write", "x")
    h.drain()
    assert anything.payloads() == ["x"]


def test_a_stub_can_fail(harness):
    h = harness()
    stub = h.stub(
        "api", no=Reject("no", reason="declined"), down=OSError, flaky=iter([Retry(), OSError(), 7])
    )
    api = h.ref("api")
    assert (reason_of(api.call, "no"), reason_of(api.call, "down")) == ("declined", "crashed")
    assert (api.call("flaky", "p"), stub.payloads("flaky")) == (7, ["p"] * 3)


def test_a_stub_is_checked_against_its_class(harness):
    stub = Stub("broken", Broken, send=lambda mail: mail.value or "none", words=["a", "b"])
    broken = harness(Broken, stubs=[stub]).ref("broken")
    assert (broken.call("send", {"value": "3"}), broken.call("ping")) == (3, None)
    assert stub.payloads("send") == [Total(value=3)]
    assert list(broken.stream(Broken.words)) == ["a", "b"]
    assert reason_of(broken.call, "send", {"value": "x"}) == "invalid_payload"
    assert reason_of(broken.call, "ping", 1) == "invalid_payload"
    assert reason_of(broken.call, "send", {"value": 0}) == "invalid_reply"
    assert reason_of(broken.call, "sned") == "no_handler"
    with pytest.raises(InvalidSpec, match="Did you mean 'send'"):
        Stub("broken", Broken, sned=1)
    with pytest.raises(InvalidSpec, match="integer"):
        Stub("broken", Broken, send="many")


def test_a_stub_replaces_a_running_child(harness):
    h = harness(Counter)
    h.stub("counter", add=-1)
    assert h.ref("counter").call("add", 1) == -1


def test_an_assertion_in_a_stub_fails_the_test():
    with (
        pytest.raises(AssertionError, match="run out of answers"),
        Harness(stubs=[Stub("a", b=iter([]))]) as h,
    ):
        h.ref("a").send("b")


# The clock


def test_delays_and_timers(harness):
    h = harness(Timed)
    began = h.now()
    h.ref("timed").send("tick", delay_s=86_400)
    h.ref("timed").send("later", 3600.5)
    h.advance(3600)
    assert offsets(h, began) == []
    h.advance(82_800)
    assert offsets(h, began) == [3600.5, 86_400]
    timer = h.ref("timed").every(0.1, "tick")
    h.advance(1)
    h.cancel(timer)
    h.advance(1)
    assert offsets(h, began + 86_400)[2:] == [n / 10 for n in range(1, 11)]
    assert h.status()["timed"].restarts == 0


def test_backoff_ttl_parking_and_batch_waits(harness):
    h = harness(Child("timed", Timed, retry_backoff_s=10), Sink)
    began = h.now()
    h.ref("timed").send("fail")
    h.ref("timed").send("tick", ttl_s=20)
    h.advance(29)
    assert (offsets(h, began), [letter.reason for letter in h.dead_letters()]) == ([0, 10], ["expired"])
    h.drain()
    assert offsets(h, began) == [0, 10, 30]
    h.restart("timed")
    began = h.now()
    h.ref("timed").call("park", 86_400)
    assert offsets(h, began) == [0, 86_400]
    reply = h.ref("sink").submit("insert", 1)
    assert not reply.done()
    h.advance(0.05)
    assert reply.done()


@pytest.mark.parametrize(
    ("kind", "payload", "ends_at"), [("nap", [90], 90), ("nap", [5000], 5000), ("doze", 90, 90)]
)
def test_sleeps(harness, kind, payload, ends_at):
    h = harness(Timed)
    began = h.now()
    h.ref("timed").send(kind, payload)
    h.advance(ends_at - 1)
    assert offsets(h, began) == []
    h.advance(1)
    assert (offsets(h, began), h.status()["timed"].restarts) == ([ends_at], 0)


def test_background_tasks_follow_the_clock(harness):
    h = harness(Timed)
    began = h.now()
    h.ref("timed").call("beat", 60)
    h.advance(180)
    assert offsets(h, began) == [60, 120, 180]


def test_a_deadline_in_fake_time(harness):
    h = harness(Child("timed", Timed, handler_timeout_s=5, max_attempts=1))
    began = h.now()
    with pytest.raises(CallFailed, match="handler_timeout_s=5"):
        h.ref("timed").call("doze", 3600)
    assert h.now() - began == pytest.approx(5, abs=0.3)


def test_time_left_is_fake_and_no_cpu_timer_is_set(harness):
    assert harness(Child("timed", Timed, max_cpu_s=50)).ref("timed").call(Timed.limits) == (499, 0)


def test_the_real_clock_is_left_alone(harness):
    h = harness(Timed)
    h.advance(10**6)
    before = time.time()
    real, fake, sent_at = h.ref("timed").call("clocks")
    assert before <= real <= time.time() < fake == sent_at == h.now()


# Crashes


def test_an_async_step_can_crash_more_than_once(harness, tmp_path):
    h = harness(Child("shop", Shop, keyed=True))
    crash = h.crash("shop", in_step="card", kind=Shop.abuy, times=2)
    assert h.ref("shop", "k").call("abuy", str(tmp_path / "trail")) == 3
    assert (crash.count, notes(tmp_path / "trail")) == (2, ["charged"] * 3 + ["finally"])


def test_a_crash_that_is_never_reached_fails_the_test(tmp_path):
    with pytest.raises(CrashNotReached, match=r"'crad', and never.*'card' in 'buy'"), Harness(Shop, Log) as h:
        h.crash("shop", after_step="crad")
        h.ref("shop").call("buy", Order(trail=str(tmp_path / "trail")))
    with pytest.raises(KeyError), Harness(Shop) as h:
        h.crash("shop", before_commit=True)
        raise KeyError("the test's own failure is not hidden")


@pytest.mark.parametrize(
    "points", [{}, {"in_step": "a", "before_commit": True}, {"in_step": "a", "times": 0}]
)
def test_a_crash_needs_one_point(harness, points):
    with pytest.raises((TypeError, ValueError), match=r"takes one of|1 or more"):
        harness(Shop).crash("shop", **points)
