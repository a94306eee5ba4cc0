"""A step that a later attempt skips must not lose what it sent, nor how it changed the state."""

import asyncio
import os

import pytest
from pydantic import BaseModel
from support import until

from bulkheads import Actor, Child, Park, Reject, Supervisor, handler, start


class Books(BaseModel):
    refunds: list[str] = []
    tags: set[str] = set()
    visits: int = 0


class Sink(Actor):
    def __init__(self):
        self.got = []

    @handler
    def take(self, what):
        self.got.append([what, self.ctx.message.id])

    @handler
    def empty(self):
        got, self.got = self.got, []
        return got

    @handler
    def moody(self, path: str):
        if not os.path.exists(path):
            raise Reject("not yet")
        return "done"


class Clerk(Actor):
    state: Books

    def refund(self, order):
        self.state.refunds.append(order)
        self.state.tags |= {"a", "b", "c"}
        return self.ctx.ref("sink").send("take", order)

    def die_once(self):
        if not self.ctx.has_step("died"):
            self.ctx.step("died", lambda: True)
            os._exit(1)

    @handler
    def plain(self, order: str) -> str:
        books = self.state
        sent = self.ctx.step("refund", lambda: self.refund(order))
        self.die_once()
        assert self.ctx.step("refund", lambda: self.refund(order)) == sent
        assert books is self.state and order in books.refunds
        return sent

    @handler
    def nested(self, order: str) -> str:
        def inner():
            return self.ctx.step("inner", lambda: self.refund(order))

        self.ctx.step("outer", inner)
        self.die_once()
        return inner()

    @handler
    def half_nested(self, order: str) -> str:
        def outer():
            sent = self.ctx.step("inner", lambda: self.refund(order))
            self.die_once()
            return sent

        sent = self.ctx.step("outer", outer)
        if self.ctx.message.attempt == 1:
            raise RuntimeError
        return sent

    @handler
    async def awaited(self, order: str) -> str:
        async def refund():
            await asyncio.sleep(0)
            return self.refund(order)

        sent = await self.ctx.astep("refund", refund)
        self.die_once()
        return sent

    @handler
    async def beside_others(self, order: str) -> str:
        async def send():
            await asyncio.sleep(0)
            return self.ctx.ref("sink").send("take", order)

        async def other():
            self.state.refunds.append(order)

        sent, _ = await asyncio.gather(self.ctx.astep("send", send), other())
        self.die_once()
        return sent

    @handler
    def park(self, order: str):
        self.ctx.step("refund", lambda: self.refund(order))
        if not self.ctx.has_step("parked"):
            self.ctx.step("parked", lambda: True)
            raise Park(until="go")

    @handler
    def ticket(self, extra: int) -> int:
        self.state.visits += extra
        self.ctx.step("ticket", self.visit)
        self.ctx.approval("Go on?")
        return self.state.visits

    @handler
    def inside_out(self, order: str) -> str:
        def inner():
            return self.ctx.step("inner", lambda: self.refund(order))

        if self.ctx.has_step("died"):
            inner()
        sent = self.ctx.step("outer", inner)
        self.die_once()
        return sent

    @handler
    def visit(self):
        self.state.visits += 1

    @handler
    def books(self) -> Books:
        return self.state

    @handler
    def ask_and_park(self):
        self.ctx.ref("paused").submit("take", "late")
        raise Park(until="never")

    @handler
    def withdraw(self, foreign: str):
        reply = self.ctx.ref("paused").submit("take", "late")
        return self.ctx.cancel(foreign), self.ctx.cancel(reply.message_id), reply.exception().reason

    @handler
    def insist(self, job: list[str]):
        path, foreign = job
        reply = self.ctx.ref("sink").submit("moody", path, idempotency_key=path)
        assert reply.exception()
        open(path, "w").close()
        retried = [self.ctx.retry_dead_letter(letter) for letter in (foreign, reply.message_id)]
        return retried, self.ctx.ref("sink").call("moody", path, idempotency_key=path)


@pytest.fixture(scope="module")
def node():
    children = [Child("sink", Sink), Child("paused", Sink), Child("clerk", Clerk, keyed=True)]
    with start(Supervisor("root", children)) as node:
        node.pause("paused")
        yield node


@pytest.mark.parametrize("kind", ["plain", "nested", "half_nested", "inside_out", "awaited", "beside_others"])
def test_its_send_and_its_change_happen_once(node, kind):
    clerk = node.ref("clerk", kind)
    sent = clerk.call(kind, "A1")
    assert clerk.call("books")["refunds"] == ["A1"]
    assert node.ref("sink").call("empty") == [["A1", sent]]


def test_another_field_may_change_while_it_is_parked(node):
    clerk = node.ref("clerk", "parked")
    reply = clerk.submit("park", "A1")
    clerk.call("visit")
    until(lambda: node.wake("go"))
    reply.result(30)
    assert clerk.call(Clerk.books) == Books(refunds=["A1"], tags={"a", "b", "c"}, visits=1)
    assert [what for what, _ in node.ref("sink").call("empty")] == ["A1"]


def test_the_same_field_may_change_while_it_is_parked(node):
    clerk = node.ref("clerk", "shared")
    reply = clerk.submit("park", "A1")
    clerk.call("plain", "B2")
    until(lambda: node.wake("go"))
    reply.result(30)
    assert clerk.call("books")["refunds"] == ["B2", "A1"]
    assert [what for what, _ in node.ref("sink").call("empty")] == ["B2", "A1"]


@pytest.mark.parametrize("extra", [0, 1])
def test_another_message_s_equal_change_does_not_stand_in_for_the_step_s(harness, extra):
    node = harness(Child("clerk", Clerk))
    reply = node.ref("clerk").submit("ticket", extra)
    node.ref("clerk").call("visit")
    node.approve(node.approvals()[0].id)
    assert reply.result() == node.state("clerk").visits == 2 + extra


def test_two_parked_steps_never_take_the_same_ticket(harness):
    node = harness(Child("clerk", Clerk))
    first, second = (node.ref("clerk").submit("ticket", 0) for _ in range(2))
    for approval in node.approvals():
        node.approve(approval.id)
    assert (first.result(), second.result()) == (1, 2)


def test_a_handler_can_retry_only_its_own_dead_calls(node, tmp_path):
    foreign = node.ref("sink").submit("moody", str(tmp_path / "other"))
    assert foreign.exception(30)
    job = [str(tmp_path / "gate"), foreign.message_id]
    assert node.ref("clerk", "insist").call("insist", job) == ([False, True], "done")


@pytest.mark.parametrize("after_recovery", [False, True])
def test_cancelling_a_parked_message_cancels_the_calls_of_its_earlier_runs(node, after_recovery):
    parked = node.ref("clerk", "caller").send("ask_and_park")
    until(lambda: node.status()["clerk"].parked and node.status()["paused"].queued)
    if after_recovery:
        node.inject_fault("kill_supervisor")
    assert node.cancel(parked)
    until(lambda: [span.state for span in node.trace(parked)[0].children] == ["cancelled"])


def test_a_handler_can_cancel_only_its_own_calls(node):
    foreign = node.ref("paused").send("take", "another's")
    assert node.ref("clerk", "fickle").call("withdraw", foreign) == (False, True, "cancelled")
    assert node.cancel(foreign)
