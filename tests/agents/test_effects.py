"""What a tool did stays known, is not done again, and is not cut in half."""

import asyncio
import contextlib
import math
import uuid
from typing import Annotated

import pytest
import support.agents
from pydantic import BaseModel, Field
from support import note, notes, until, wait_for_file
from support.actors.agents import Plain
from support.agents import failure_of

from bulkheads import Actor, Child, Park, handler
from bulkheads.agents import Review, Stage, Verdict, Work, Workflow, tool
from bulkheads.agents.testing import empty, refuse, say, truncated, use

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig


class Cart(BaseModel):
    items: list[str] = []


class Order(BaseModel):
    cents: int
    to: str = Field("me", exclude=True)


class Payment(BaseModel):
    to: str
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


class Shop(Plain):
    state: Cart

    def __init__(self, log: str):
        self.log = log

    @tool(repeat=False)
    def refund(self, order: str, cents: int = 5) -> str:
        note(self.log, order)
        return f"receipt R-{len(notes(self.log))}"

    @tool
    def add(self, item: str) -> int:
        self.state.items.append(item)
        return len(self.state.items)

    @tool
    def look(self) -> int:
        note(self.log, "look")
        return len(notes(self.log))

    @tool(approval=True)
    def pay(
        self, to: str, key: Annotated[uuid.UUID, Field(default_factory=uuid.uuid4)], cents: int = 9
    ) -> None:
        """Pay a bill."""
        note(self.log, f"{to} {key} {cents}")

    @tool(repeat=False)
    async def transfer(self) -> None:
        note(self.log, "debit")
        self.asking.cancel()
        for _ in range(20):
            await asyncio.sleep(0.001)
        note(self.log, "credit")

    @tool(repeat=False)
    def wire(self, payment: Payment) -> None:
        note(self.log, payment.to)

    @tool
    def cautious(self) -> str:
        try:
            return "done" if self.ctx.approval("May I?") else "refused"
        except Exception:
            return "it went wrong"

    @tool(approval=lambda order: order.cents > 1)
    def place(self, order: Order, limit: float = math.inf) -> None: ...

    @handler
    def number(self, task: str) -> int:
        return self.ask(task, output=int)

    @handler
    def careless(self, wraps: bool) -> str:
        try:
            return self.ask("Pay.")
        except Exception as error:
            if wraps:
                raise RuntimeError("the framework failed") from error
            return "Sorry."

    @handler
    async def impatient(self) -> bool:
        self.asking = asyncio.create_task(self.aask("Go."))
        await asyncio.wait([self.asking])
        return self.asking.cancelled()


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


BAD = {"empty": empty(), "cut": truncated(), "refused": refuse(), "invalid": say("no number")}


@pytest.mark.parametrize("repairs", [0, 2])
@pytest.mark.parametrize("bad", BAD)
def test_a_finished_call_is_known_after_a_bad_reply_and_not_made_again(rig, log, bad, repairs):
    again = use("refund", cents="5", order="A1") + use("refund", order="A2")
    script = [use("refund", order="A1"), BAD[bad], again, "7"]
    assert rig.add(Shop, script, log=log, max_repairs=repairs).call("number", "Refund.") == 7
    assert notes(log) == ["A1", "A2"]
    assert "receipt R-1" in str(rig.server.requests[2].messages)
    assert [result.text[-3:] for result in rig.server.requests[3].tool_results] == ["R-1", "R-2"]


def test_a_default_that_is_new_each_time_makes_no_two_calls_differ_nor_alike(rig, log):
    ann, bob = (use("wire", payment={"to": name}) for name in ("Ann", "Bob"))
    rig.add(Shop, [ann, refuse(), ann + bob, "done"], log=log).call("run", "Pay.")
    assert notes(log) == ["Ann", "Bob"]


def test_it_stays_known_through_every_attempt_and_a_retried_dead_letter(rig, log):
    agent = rig.add(Shop, [use("refund", order="A1"), refuse()] * 3, log=log)
    failure = failure_of(agent.submit("run", "Refund."))
    rig.server.script = [use("refund", order="A1"), "done"]
    rig.node.retry_dead_letter(failure.message_id)
    rig.wait_until_handled(agent)
    assert notes(log) == ["A1"]
    assert rig.server.requests[-1].prompt.count("receipt R-1") == 1


def test_what_the_model_is_told_was_done_is_in_the_state_once_and_a_look_is_fresh(rig, log):
    first = use("add", item="a") + use("add", item="b") + use("look")
    second = use("add", item="a") + use("add", item="a") + use("look")
    agent = rig.add(Shop, [first, refuse(), second, "done"], log=log)
    agent.call("run", "Shop.")
    assert (rig.node.state(agent.name).items, notes(log)) == (["a", "b", "a"], ["look", "look"])


def test_an_approval_holds_what_will_run_and_why(rig, log):
    reply = rig.add(Shop, [say("It is due.") + use("pay", to="Ann"), "paid"], log=log).submit(
        "run", "Pay Ann."
    )
    rig.node.drain()
    (approval,) = rig.node.approvals()
    assert approval.question.splitlines()[1:] == ["Tool: Pay a bill.", "Task: Pay Ann.", "Model: It is due."]
    rig.node.approve(approval.id)
    assert reply.result() == "paid"
    assert notes(log) == ["Ann {key} {cents}".format(**approval.details)]


@pytest.mark.parametrize("wraps", [False, True])
def test_a_swallowed_park_parks_all_the_same(rig, log, wraps):
    reply = rig.add(Shop, [use("pay", to="Ann"), "paid"], log=log).submit("careless", wraps)
    rig.node.drain()
    (approval,) = rig.node.approvals()
    rig.node.approve(approval.id)
    assert (reply.result(), rig.failures(reply)) == ("paid", [])


def test_a_tool_that_swallows_its_park_runs_again_after_the_answer(rig, log):
    reply = rig.add(Shop, [use("cautious"), lambda request: request.last_text], log=log).submit("run", "Go.")
    rig.node.drain()
    rig.node.approve(rig.node.approvals()[0].id)
    assert reply.result() == "done"


def test_an_approval_shows_what_a_serializer_would_hide(rig, log):
    rig.add(Shop, [use("place", order={"cents": 5, "to": "Ann"})], log=log).send("run", "Go.")
    rig.node.drain()
    assert rig.node.approvals()[0].details == {"order": {"cents": 5, "to": "Ann"}, "limit": math.inf}


def test_a_cancelled_ask_lets_a_tool_that_must_not_repeat_finish(rig, log):
    assert rig.add(Shop, [use("transfer")], log=log).call("impatient") is True
    assert notes(log) == ["debit", "credit"]


class Bank(Actor):
    @handler
    def transfer(self, log: str) -> None:
        def move():
            note(log, "debit")
            wait_for_file(f"{log}.gate")
            self.ctx.emit("half way")
            self.ctx.ref("other").call("credit", log)

        self.ctx.step("move", move, repeat=False)
        with contextlib.suppress(Exception):
            self.ctx.step("more", lambda: note(log, "more"), repeat=False)
        raise Park(until="never")

    @handler
    def credit(self, log: str) -> None:
        note(log, "credit")

    @handler
    def hold(self, gate: str) -> None:
        note(f"{gate}.held", "")
        wait_for_file(gate)


@pytest.mark.parametrize("how", ["cancel", "close"])
def test_a_cancel_lets_a_step_that_must_not_repeat_finish_and_no_other_begin(run, log, how):
    node = run(Child("bank", Bank), Child("other", Bank), Child("clock", Bank))
    stream = node.ref("bank").stream("transfer", log)
    until(lambda: notes(log))
    node.cancel(stream.message_id) if how == "cancel" else stream.close()
    # One that is cancelled later in the same way shows when the usual grace is over.
    later = node.ref("clock").stream("hold", f"{log}.never")
    until(lambda: notes(f"{log}.never.held"))
    later.close()
    until(lambda: node.stats().cancelled == 1)
    note(f"{log}.gate", "")
    until(lambda: node.stats().cancelled == 2)
    assert (notes(log), node.dead_letters()) == (["debit", "credit"], [])


def test_a_cancelled_step_that_cannot_finish_is_a_dead_letter_that_names_it(run, log):
    node = run(Child("bank", Bank, handler_timeout_s=1))
    reply = node.ref("bank").submit("transfer", log)
    until(lambda: notes(log))
    node.cancel(reply.message_id)
    failure = failure_of(reply)
    assert (failure.reason, "'move'" in failure.remote_text, len(node.dead_letters())) == (
        "interrupted",
        True,
        1,
    )


class Builder(Actor):
    @handler
    def build(self, work: Work[str]) -> int:
        note(draft := self.ctx.workspace / "draft", "line")
        return len(notes(draft))


class Reviewer(Actor):
    @handler
    def review(self, lines: int) -> Verdict:
        return Verdict(approved=lines == 2, findings=["Write more."])


class Team(Workflow):
    stages = (Stage("build", Builder), Review("review", Reviewer, back_to="build"))


def test_a_stage_that_is_sent_back_finds_its_workspace(harness):
    team = harness(Team).ref("team")
    assert [team.call("run", "Go."), team.call("run", "Again.")] == [2, 2]
