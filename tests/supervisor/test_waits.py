"""Nobody waits for what can never come: behind a slow replica, a full mailbox or a stopped process."""

import signal

import pytest
from support import kill, note, notes, until, wait_for_file

from bulkheads import Actor, CallFailed, Child, Retry, handler


class Seconds(float):
    """As numpy's floats are, a subclass that no frame can carry."""


class Peer(Actor):
    def __init__(self, primes: bool = False):
        if primes:
            self.ctx.ref(self.ctx.name).send("echo", 0)

    @handler
    def echo(self, number: int) -> int:
        return number

    @handler
    def hold(self, gate: str):
        note(f"{gate}.held", "")
        wait_for_file(gate)

    @handler
    def fan_out(self, count: int) -> int:
        replies = [self.ctx.ref(self.ctx.name).submit("echo", number) for number in range(count)]
        return sum(reply.result() for reply in replies)

    @handler
    def flood(self, to: str):
        for number in range(10):
            self.ctx.ref(to).send("echo", number)

    @handler
    def ask(self, job: tuple[str, str]) -> int:
        to, gate = job
        if gate:
            self.hold(gate)
        return self.ctx.ref(to).call("echo", 1)

    @handler
    def join(self, to: str) -> int:
        return self.ctx.ref(to).call("echo", 1, idempotency_key="first")

    @handler
    def hesitate(self) -> int:
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=Seconds(0.01))
        return self.ctx.message.attempt


def test_no_mail_waits_behind_a_slow_replica_while_another_is_free(run, tmp_path):
    pool, gate = run(Child("pool", Peer, replicas=2)).ref("pool"), tmp_path / "gate"
    slow = pool.submit("hold", str(gate))
    until(lambda: notes(f"{gate}.held"))
    for _ in range(3):
        assert [reply.result(30) for reply in [pool.submit("echo", n) for n in range(500)]] == [*range(500)]
    gate.touch()
    slow.result(30)
    assert pool.call("fan_out", 200, timeout_s=30) == sum(range(200))


def test_a_call_that_closes_a_ring_through_a_full_mailbox_frees_the_producer(run, tmp_path):
    node, gate = run(Child("a", Peer), Child("b", Peer, mailbox_size=2), Child("d", Peer)), tmp_path / "gate"
    closing = node.ref("b").submit("ask", ("d", str(gate)))
    until(lambda: notes(f"{gate}.held"))
    node.ref("a").call("flood", "b")
    waiting = node.ref("d").submit("ask", ("a", ""))
    until(lambda: node.status()["a"].queued)
    gate.touch()
    assert (waiting.result(30), closing.result(30)) == (1, 1)


def test_a_ring_through_a_repeated_key_is_a_deadlock(run):
    node = run(Child("a", Peer, max_attempts=1), Child("b", Peer))
    node.pause("a")
    joining = node.ref("a").submit("join", "b")
    first = node.ref("b").submit("ask", ("a", ""), idempotency_key="first")
    until(lambda: node.status()["a"].queued == 2)
    node.resume("a")
    with pytest.raises(CallFailed, match="deadlock"):
        joining.result(30)
    assert first.result(30) == 1


def test_init_can_send_to_its_own_full_mailbox(run):
    node = run(Child("a", Peer, args={"primes": True}, mailbox_size=1))
    node.drain(30)
    node.pause("a")
    node.ref("a").send("echo", 1)
    node.restart("a")
    assert node.status()["a"].queued == 2


def test_a_subclass_of_float_is_a_time_like_any_other(run):
    node = run(Child("a", Peer, retry_backoff_s=Seconds(0.01)))
    assert (
        node.ref("a").call("hesitate", delay_s=Seconds(0.01), ttl_s=Seconds(99), timeout_s=Seconds(30)) == 2
    )
    node.drain(Seconds(30))


def test_a_supervisor_process_that_is_sent_sigterm_is_replaced(run):
    node = run(Child("a", Peer))
    old = node.pid
    kill(old, signal.SIGTERM)
    until(lambda: node.pid != old)
    assert node.ref("a").call("echo", 1, timeout_s=30) == 1
