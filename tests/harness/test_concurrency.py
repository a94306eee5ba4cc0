"""The harness runs a shared process as a node does, on its own clock."""

import asyncio
import threading

import pytest
from pydantic import BaseModel

from bulkheads import Actor, CallFailed, Child, Reject, Retry, handler
from bulkheads.testing import Harness

BOTH = threading.Barrier(2)


class Total(BaseModel):
    cents: int = 0


class Payer(Actor):
    @handler
    async def pay(self, cents: int) -> int:
        await self.ctx.astep("card", lambda: self.ctx.ref("bank").acall("debit", cents))
        await asyncio.sleep(cents)
        return self.ctx.message.attempt

    @handler
    async def meet(self) -> None:
        await asyncio.to_thread(BOTH.wait, 10)

    @handler
    def wait(self, seconds: int) -> float:
        self.ctx.sleep(seconds)
        return self.ctx.now()


class Account(Payer):
    state: Total

    @handler
    async def pay(self, cents: int) -> int:
        self.state.cents += cents
        return await super().pay(cents)


@pytest.mark.parametrize("kind", ["pay", "wait"])
def test_it_shows_each_running_message(kind):
    with Harness(Child("a", Payer, concurrency=3)) as h:
        h.stub("bank")
        began, ids = h.now(), [h.ref("a").send(kind, 10) for _ in range(4)]
        assert [each.message_id for each in h.status()["a"].handling] == ids[:3]
        h.advance(10.5)
        assert [each.message_id for each in h.status()["a"].handling] == ids[3:]
        h.drain()
        assert h.now() - began == pytest.approx(20, abs=0.5)


def test_a_crash_point_kills_the_process_and_charges_nobody():
    with Harness(Child("a", Account, keyed=True, concurrency=3)) as h:
        bank = h.stub("bank")
        neighbour = h.ref("a", "x").submit("pay", 10)
        h.advance(1)
        first = h.actor("a", "x")
        h.crash("a", "y", after_step="card")
        assert (h.ref("a", "y").call("pay", 2), neighbour.result()) == (1, 1)
        assert bank.payloads("debit") == [10, 2]
        assert (h.state("a", "x"), h.state("a", "y")) == (Total(cents=10), Total(cents=2))
        h.ref("a", "x").call("wait", 0)
        assert h.actor("a", "x") is not first


def test_mail_arrives_while_a_handler_waits_for_the_world():
    with Harness(Child("a", Payer, concurrency=2, max_attempts=1)) as h:
        first = h.ref("a").submit("meet")
        h.ref("a").call("meet", delay_s=0.1)
        assert first.result() is None


def test_a_deadline_ends_one_message():
    with Harness(Child("a", Payer, concurrency=2, handler_timeout_s=60, max_attempts=1)) as h:
        h.stub("bank")
        first, slow = h.actor("a"), h.ref("a").submit("pay", 100)
        h.advance(30)
        assert h.ref("a").call("pay", 50) == 1
        with pytest.raises(CallFailed, match="handler_timeout_s=60"):
            slow.result()
        assert h.actor("a") is first


class Careless(Actor):
    @handler
    async def grouped(self, kinds: list[str]) -> None:
        async def fail(kind):
            raise {"reject": Reject, "retry": Retry, "bug": KeyError}[kind]("no")

        async with asyncio.TaskGroup() as group:
            for kind in kinds:
                group.create_task(fail(kind))

    @handler
    async def stepped(self) -> int:
        return await self.ctx.astep("plain", lambda: 5)

    @handler
    async def blocking(self) -> None:
        self.ctx.sleep(0.01)


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    ("kinds", "reason", "attempts", "text"),
    [
        (["retry", "reject"], "rejected", 1, "no"),
        (["retry"], "retries_exhausted", 3, "no"),
        (["bug", "reject"], "crashed", 3, "KeyError"),
    ],
)
def test_a_verdict_gets_out_of_a_task_group(concurrency, kinds, reason, attempts, text):
    with Harness(Child("a", Careless, concurrency=concurrency)) as h:
        with pytest.raises(CallFailed):
            h.ref("a").call("grouped", kinds)
        (letter,) = h.dead_letters()
        assert (letter.reason, letter.attempts) == (reason, attempts) and text in letter.error


def test_astep_takes_a_plain_function_and_a_blocking_wait_names_its_twin(caplog):
    with Harness(Child("a", Careless, concurrency=2)) as h:
        assert h.ref("a").call("stepped") == 5
        h.ref("a").call("blocking")
    assert "Use `await ctx.asleep`" in caplog.text
