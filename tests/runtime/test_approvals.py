"""Work that waits for a person: in plain actors, in workflows and in agents' tools."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import until
from support.actors.workflows import Asker, Echo, Release, failure, flow

from bulkheads import Actor, CallFailed, Child, History, InvalidMessage, Reject, UnknownMessage, handler
from bulkheads.agents import Agent, Parallel, SignOff, Stage, subagent, tool
from bulkheads.agents.testing import ModelServer, say, use
from bulkheads.testing import Stub

pytestmark = pytest.mark.sdk

YES = {"approved": True, "note": "", "by": "", "timed_out": False}
LATE = YES | {"approved": False, "timed_out": True}


def asked(node, count=1):
    found = until(lambda: len(waiting := node.approvals()) >= count and waiting)
    assert len(found) == count
    return found[0] if count == 1 else found


# A plain actor


def test_a_question_holds_no_process_no_deadline_and_no_other_mail(harness):
    h = harness(Child("asker", Asker, keyed=True, idle_s=1, handler_timeout_s=5))
    ref = h.ref("asker", "k")
    reply = ref.submit("ask", {"question": "Pay?", "details": {"cents": 5}})
    one = asked(h)
    assert (one.actor, one.question, one.details, one.message_id) == (
        "asker/k",
        "Pay?",
        {"cents": 5},
        reply.message_id,
    )
    assert ref.call("echo", 1) == 1
    h.drain()
    h.advance(86_400)
    status = h.status()["asker"]
    assert (status.pids, status.parked, status.restarts) == ([], 1, 0)
    h.approve(one.id, "fine", by="ops")
    assert reply.result() == YES | {"note": "fine", "by": "ops"}
    assert h.approvals() == []
    (event,) = h.events(kind="approval")
    assert (event.details, event.message_id) == ({"approval_id": one.id}, reply.message_id)
    (record,) = h.trace(reply.message_id)[0].activities
    assert (record.kind, record.details["by"], round(record.duration_s)) == ("approval", "ops", 86_400)


def test_a_question_times_out_and_a_late_answer_is_refused(harness):
    h = harness(Asker)
    reply = h.ref("asker").submit("ask", {"question": "Pay?", "timeout_s": 600})
    one = asked(h)
    h.advance(599)
    assert not reply.done()
    assert reply.result() == LATE
    with pytest.raises(UnknownMessage, match="timed out"):
        h.approve(one.id)


def test_an_answer_in_time_stands_though_the_handler_runs_after_the_timeout(harness):
    h = harness(Asker)
    reply = h.ref("asker").submit("ask", {"question": "Pay?", "timeout_s": 600})
    one = asked(h)
    h.pause("asker")
    h.approve(one.id)
    h.advance(700)
    h.resume("asker")
    assert reply.result() == YES


class Racer(Actor):
    @handler
    def ask(self) -> bool:
        if self.ctx.has_step("asked"):  # the time is up, and this run was given no answer
            self.ctx.ref("person").call("act")
        self.ctx.step("asked", bool)
        return self.ctx.approval("Pay?", timeout_s=600).approved


def test_an_answer_that_races_the_timeout_is_not_lost(harness):
    h = harness(Racer, Child("person", Echo))
    h.stub("person")
    h.pause("person")
    reply = h.ref("racer").submit("ask")
    one = asked(h)
    h.advance(601)
    h.approve(one.id)
    h.resume("person")
    assert reply.result() is True


def test_cancelling_withdraws_the_question(harness):
    h = harness(Asker)
    reply = h.ref("asker").submit("ask", {"question": "Pay?"})
    one = asked(h)
    assert h.cancel(reply.message_id)
    assert h.approvals() == []
    with pytest.raises(UnknownMessage):
        h.approve(one.id)


class Twice(Actor):
    @handler
    async def ask(self) -> list[bool]:
        return [self.ctx.approval("Pay?", 5).approved for _ in range(2)]


def test_the_same_question_twice_is_asked_twice(harness):
    h = harness(Twice)
    reply = h.ref("twice").submit("ask")
    asyncio.run(h.aapprove(asked(h).id))
    asyncio.run(h.areject(asked(h).id))
    assert reply.result() == [True, False]


def test_bad_questions_and_answers_are_refused(harness):
    h = harness(Child("asker", Asker, max_attempts=1))
    bad = [
        ({"question": " "}, "needs a question"),
        ({"timeout_s": -1}, "seconds"),
        ({"details": "x" * 2**20}, "1 MiB"),
    ]
    for given, why in bad:
        with pytest.raises(CallFailed, match=why):
            h.ref("asker").call("ask", {"question": "Pay?"} | given)
    reply = h.ref("asker").submit("ask", {"question": "Pay?"})
    one = asked(h)
    for wrong in ("*", one.id[:-1] + "?", "", None, "\ud800"):
        with pytest.raises(UnknownMessage, match="bulkheads approvals"):
            h.approve(wrong)
    with pytest.raises(InvalidMessage, match="10,000 characters"):
        h.approve(one.id, "x" * 10_001)
    h.approve(one.id, "😀" * 10_000, by="😀" * 10_000)
    assert reply.result()["approved"]


# Workflows


def test_a_rejection_sends_the_work_back_with_its_note(harness):
    h = harness(Release)
    reply = h.ref("release").submit("run", "go")
    h.reject(asked(h).id, " on")
    again = asked(h)
    assert (again.question, again.details["text"]) == ("Ship it?", "go on")
    h.approve(again.id)
    assert reply.result() == "GO ON"


def test_a_rejection_or_a_timeout_ends_the_run_and_a_retry_asks_again(harness):
    h = harness(flow(SignOff("ship", timeout_s=600)))
    reply = h.ref("flow").submit("run", 1)
    h.reject(asked(h).id, "no")
    assert failure(reply) == "stage 'ship' failed (rejected): no"
    h.retry_dead_letter(reply.message_id)
    with pytest.raises(CallFailed, match=r"stage 'ship' failed \(approval_timeout\)"):
        h.result(reply.message_id)
    h.retry_dead_letter(reply.message_id)
    h.approve(asked(h).id)
    assert h.result(reply.message_id) == 1


def test_either_of_two_questions_may_be_answered_first(harness):
    tracks = {name: [SignOff(f"ask_{name}", name), Stage(name, name)] for name in "ab"}
    a, b = Stub("a", run="A"), Stub("b", run="B")
    h = harness(flow(Parallel("both", tracks)), stubs=[a, b])
    reply = h.ref("flow").submit("run", 1)
    first, second = asked(h, 2)
    h.approve(second.id)
    h.drain()
    assert (a.payloads(), b.payloads()) == ([], [1])
    h.approve(first.id)
    assert reply.result() == {"a": "A", "b": "B"}


def test_a_track_goes_on_from_its_approval_while_the_other_track_works(harness):
    tracks = {"asks": [SignOff("ship"), Stage("after", "after")], "works": [Stage("slow", "slow")]}
    after = Stub("after", run="A")
    h = harness(flow(Parallel("both", tracks)), stubs=[after, Stub("slow", run="S")])
    h.pause("slow")
    reply = h.ref("flow").submit("run", 1)
    h.approve(asked(h).id)
    until(lambda: h.advance(0.1) or after.payloads(), 10)
    h.resume("slow")
    assert reply.result() == {"asks": "A", "works": "S"}


@pytest.mark.parametrize("dead_s", [0, 700])
def test_a_question_that_was_open_when_the_run_failed_is_asked_once_after_a_retry(harness, dead_s):
    tracks = {"asks": [SignOff("ship", timeout_s=600)], "bad": [Stage("bad", "bad")]}
    h = harness(flow(Parallel("both", tracks)), stubs=[Stub("bad", run=iter([Reject("no"), 2]))])
    reply = h.ref("flow").submit("run", 1)
    assert "stage 'bad'" in failure(reply)
    assert h.approvals() == []
    h.advance(dead_s)
    h.retry_dead_letter(reply.message_id)
    h.drain()
    h.reject(asked(h).id, "never")
    with pytest.raises(CallFailed, match=r"\(rejected\): never"):
        h.result(reply.message_id, 60)


def test_a_stage_that_waits_for_a_person_uses_none_of_its_time(harness):
    h = harness(flow(Stage("inner", Release, timeout_s=5)))
    reply = h.ref("flow").submit("run", "go")
    until(lambda: h.advance(0.1) or h.status()["flow"].parked)
    h.advance(600)
    h.approve(asked(h).id)
    assert reply.result() == "GO"


def test_cancelling_a_parked_run_withdraws_the_questions_of_its_stages(harness):
    h = harness(flow(Parallel("both", {"a": [SignOff("own")], "b": [Stage("listed", "release")]})), Release)
    reply = h.ref("flow").submit("run", "go")
    until(lambda: h.advance(0.1) or h.status()["flow"].parked)
    asked(h, 2)
    h.cancel(reply.message_id)
    h.advance(1)
    assert (h.approvals(), h.status()["release"].queued) == ([], 0)


# Tools


class Clerk(Agent):
    """Pays bills."""

    @tool(approval=True, approval_timeout_s=600)
    def pay(self, cents: int) -> str:
        """Pay."""
        return self.ctx.ref("bank").call("debit", cents)

    @tool(approval=lambda cents: cents > 100, repeat=False)
    def tip(self, cents: int) -> str:
        """Tip."""
        return self.ctx.ref("bank").call("debit", cents)

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


class Boss(Agent):
    clerk = subagent(Clerk)

    @handler
    def run(self, task: str) -> str:
        return self.ask(task)


@pytest.fixture
def office(harness):
    """The model makes these calls, and then repeats the last result."""
    with ModelServer([]) as server, server.sealed():

        def start(agent, *script):
            server.script = list(script)
            h = harness(Child("agent", agent), stubs=[bank := Stub("bank", debit="paid")])
            return h, h.ref("agent").submit("run", "go"), bank, server

        yield start
    assert not server.violations


def told(server):
    return str(server.requests[-1].messages[-1]["content"])


@pytest.mark.parametrize(
    ("answer", "text"), [("approve", "paid"), ("reject", "refused this call. why"), (None, "nobody answered")]
)
def test_a_tool_runs_only_once_it_is_approved(office, answer, text):
    h, reply, bank, server = office(Clerk, use("pay", cents=5), say("done"))
    h.drain()
    one = asked(h)
    assert one.question == "May agent call pay?\nTool: Pay.\nTask: go"
    assert (one.details, bank.payloads()) == ({"cents": 5}, [])
    if answer:
        getattr(h, answer)(one.id, "why")
    assert reply.result() == "done"
    assert (len(server.requests), bank.payloads()) == (2, [5] * (answer == "approve"))
    assert text in told(server)


def test_a_function_decides_which_calls_wait_and_waiting_is_no_interruption(office):
    script = use("tip", cents=5), use("tip", cents="many"), use("tip", cents=500), say("done")
    h, reply, bank, _ = office(Clerk, *script)
    h.drain()
    assert (asked(h).details, bank.payloads()) == ({"cents": 500}, [5])
    h.restart("agent")
    h.approve(asked(h).id)
    assert (reply.result(), bank.payloads()) == ("done", [5, 500])


def test_a_sub_agent_s_question_parks_its_parent(office):
    h, reply, bank, server = office(
        Boss, use("clerk", task="pay"), use("pay", cents=5), say("ok"), say("done")
    )
    until(lambda: h.advance(0.1) or h.status()["agent"].parked)
    assert asked(h).question.startswith("May agent/Clerk call pay?\n")
    h.approve(asked(h).id)
    assert (reply.result(), bank.payloads(), len(server.requests)) == ("done", [5], 4)


# Real processes


def test_questions_survive_restarts_and_the_first_of_two_answers_stands(run):
    children = Child("asker", Asker), Child("release", Release), Child("brief", Asker, durable=False)
    node = run(*children)
    ids = [node.ref("asker").send("ask", {"question": "Pay?"}), node.ref("release").send("run", "go")]
    before = {one.actor: one for one in asked(node, 2)}
    node.ref("brief").send("ask", {"question": "Lost with the node?"})
    asked(node, 3)
    node.stop()
    assert set(before) <= {one.actor for one in History(node.state_dir).approvals()}
    node = run(*children)
    old = node.pid
    node.inject_fault("kill_supervisor")
    node.approve(before["release"].id)
    assert node.result(ids[1], 60) == "GO"
    assert (node.approvals(), node.pid != old) == ([before["asker"]], True)

    together = threading.Barrier(2)

    def stands(answer):
        together.wait(60)
        try:
            answer(before["asker"].id)
        except UnknownMessage:
            return False
        return True

    with ThreadPoolExecutor(2) as pool:
        approved, rejected = pool.map(stands, [node.approve, node.reject])
    assert approved != rejected
    assert node.result(ids[0], 60)["approved"] is approved


class Payer(Actor):
    @handler
    def pay(self, name: str | None) -> list[bool]:
        def ask():
            return self.ctx.approval("Pay?", 5, name=name).approved

        return [self.ctx.step("first", ask), self.ctx.step("second", ask), ask()]


@pytest.mark.parametrize("name", [None, "pay"])
def test_the_same_question_in_another_step_is_another_question(harness, name):
    h = harness(Payer)
    reply = h.ref("payer").submit("pay", name)
    for answer in (h.approve, h.reject, h.approve):
        answer(asked(h).id)
    assert reply.result() == [True, False, True]
