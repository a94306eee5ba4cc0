"""What a handler has sent holds its producer back, and what it has called is cancelled with it."""

import os

import pytest
from support import kill, until

from bulkheads import Actor, CallTimeout, Child, Retry, Supervisor, handler, start


class Sink(Actor):
    @handler
    def take(self) -> None: ...


class Relay(Actor):
    @handler
    def take(self) -> None:
        self.ctx.forward("sink")


class Producer(Actor):
    @handler
    def emit(self, order: list[str]) -> None:
        for how in order:
            if how == "send":
                self.ctx.ref("news").send("take")
            else:
                self.ctx.publish("news", "take")

    @handler
    def ask(self, name: str) -> None:
        if self.ctx.message.attempt > 1:
            self.ctx.sleep(60)
        try:
            self.ctx.ref(name).call("take", timeout_s=1)
        except CallTimeout:
            raise Retry(after_s=10) from None

    @handler
    def regret(self, name: str) -> bool:
        reply = self.ctx.ref(name).submit("take")
        self.ctx.sleep(1)
        return self.ctx.cancel(reply.message_id)

    @handler
    def wait_for(self, name: str) -> None:
        if self.ctx.step("first", os.getpid) == os.getpid():
            self.ctx.ref(name).call("take")
        self.ctx.sleep(60)


@pytest.mark.parametrize("full", ["news", "reader"])
@pytest.mark.parametrize("order", [["send", "publish"], ["publish", "send"]])
def test_a_topic_and_an_actor_of_one_name_each_hold_the_producer_back(harness, order, full):
    sizes = {"news": 100, "reader": 100, full: 1}
    children = [
        Child("producer", Producer),
        Child("news", Sink, mailbox_size=sizes["news"]),
        Child("reader", Sink, mailbox_size=sizes["reader"], subscribe=["news"]),
    ]
    h = harness(Supervisor("app", children))
    h.pause(full)
    h.ref("producer").call("emit", order)
    h.ref("producer").send("emit", order)
    assert h.status()["producer"].queued == 1
    h.resume(full)
    assert h.status()["producer"].handled == 2


@pytest.mark.parametrize("called", ["sink", "relay"])
@pytest.mark.parametrize("elapsed_s", [5, 15], ids=["waiting", "running"])
def test_cancel_reaches_the_calls_of_an_earlier_attempt(harness, elapsed_s, called):
    h = harness(Producer, Relay, Sink)
    h.pause("sink")
    asked = h.ref("producer").send("ask", called)
    h.advance(elapsed_s)
    assert h.status()["sink"].queued == 1
    assert h.cancel(asked)
    h.advance(1)
    assert h.status()["sink"].queued == 0


@pytest.mark.parametrize("called", ["sink", "relay"])
def test_a_handler_can_cancel_its_call_even_after_a_forward(harness, called):
    h = harness(Producer, Relay, Sink)
    h.pause("sink")
    assert h.ref("producer").call("regret", called) is True
    assert h.status()["sink"].queued == 0


def test_cancel_reaches_them_across_a_new_supervisor_process():
    children = [Child("producer", Producer, shutdown_s=0), Child("relay", Relay), Child("sink", Sink)]
    with start(Supervisor("app", children)) as node:
        node.pause("sink")
        for called in ("relay", "sink"):
            asked = node.ref("producer").send("wait_for", called)
            until(lambda: node.status()["sink"].queued)
            if called == "relay":
                node.inject_fault("kill_supervisor")
            assert node.cancel(asked)
            if called == "sink":
                kill(node.pid)  # most likely within the handler's grace, so before its calls are cancelled
            until(lambda: not node.status()["sink"].queued)
