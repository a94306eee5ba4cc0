"""A kept conversation holds the turns that wait, were stopped or failed, in order."""

import json

import pytest
import support.agents
from support import note, notes, until, wait_for_file
from support.agents import blocks, failure_of

from bulkheads import Actor, Child, Park, handler
from bulkheads.agents import Agent, AgentFailed, Conversation, Task, delegate, subagent, tool
from bulkheads.agents.testing import broken, fail, refuse, say, think, truncated, use

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig
shared_rig = support.agents.shared_rig
real_rig = support.agents.rig


class Basket(Conversation):
    items: list[str] = []  # noqa: RUF012
    last: str = ""


class Payer(Actor):
    @handler
    def pay(self, log: str) -> str:
        if self.ctx.approval("Pay?"):
            note(log, "paid")
        return "paid"


class Chat(Agent):
    state: Basket
    payer = subagent(Payer)

    def __init__(self, log: str):
        self.log = log

    @tool(repeat=False)
    def refund(self, order: str) -> str:
        note(self.log, order)
        return f"receipt {order}"

    @tool(approval=True, repeat=False)
    def wire(self, order: str, fee: float = 0) -> str:
        return self.refund(order)

    @tool
    def add(self, item: str) -> str:
        self.state.items.append(item)
        self.state.last = item
        return f"added {item}"

    @tool
    def report(self) -> str:
        return "word " * 3_000

    @tool(repeat=False)
    def hang(self) -> None:
        note(self.log, "begun")
        wait_for_file(f"{self.log}.gate")

    @handler
    def say(self, text: str) -> str:
        return self.ask(text, stream=True)

    @handler
    def politely(self, text: str) -> str:
        try:
            return self.ask(text)
        except AgentFailed:
            return "Sorry."

    @handler
    def buggy(self, text: str) -> str:
        return self.ask(text) + 1

    @handler
    def in_steps(self, text: str) -> str:
        first = self.ctx.step("first", lambda: self.ask(text))
        return first + self.ask("And then?")

    @handler
    def history(self) -> Basket:
        return self.state

    @handler
    def forget(self) -> None:
        self.state.clear()


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


def appear_in_order(request, *texts):
    seen = json.dumps(request.messages)
    assert [seen.count(text) for text in texts] == [1] * len(texts)
    assert sorted(texts, key=seen.index) == list(texts)


def withdraw(request):
    return use("withdraw_waiting_call", id=str(request.messages).split('(id="')[1][:8])


@pytest.mark.parametrize("how", ["close", "cancel"])
def test_a_stopped_turn_keeps_its_message_its_tools_and_what_they_changed(real_rig, log, how):
    stalled = broken("stalled", say("It is on its way, and will take five days."), stall_s=20)
    script = [use("refund", order="A1") + use("add", item="pen"), stalled, "It did."]
    chat = real_rig.add(Chat, script, log=log)
    with chat.stream("say", "Refund A1.") as stream:
        next(iter(stream))
        if how == "cancel":
            real_rig.node.cancel(stream.message_id)
    state = chat.call("history")
    assert (state["items"], state["messages"][0]["content"][0]["text"]) == (["pen"], "Refund A1.")
    assert chat.call("say", "Did that work?") == "It did."
    appear_in_order(real_rig.server.requests[-1], "Refund A1.", "receipt A1", "added pen", "Did that work?")
    assert real_rig.node.dead_letters(recipient=chat.name) == []


def test_a_turn_that_is_stopped_before_any_reply_keeps_its_message(real_rig, log):
    chat = real_rig.add(Chat, [broken("stalled", say("Well now, let me see."), stall_s=20), "Yes."], log=log)
    reply = chat.submit("say", "My name is Ann.")
    until(lambda: real_rig.server.requests)
    real_rig.node.cancel(reply.message_id)
    chat.call("say", "Do you know me?")
    appear_in_order(real_rig.server.requests[-1], "My name is Ann.", "Do you know me?")


def test_a_tool_that_a_kill_cut_short_is_held_as_unknown(real_rig, log):
    chat = real_rig.add(Chat, [use("hang"), "I do not know."], log=log)
    reply = chat.submit("say", "Go.")
    until(lambda: notes(log))
    real_rig.node.inject_fault("kill", chat.name)
    assert failure_of(reply).reason == "interrupted"
    chat.call("say", "Well?")
    (result,) = blocks(real_rig.server.requests[-1], "tool_result")
    assert "outcome is unknown" in result["content"]


@pytest.mark.parametrize("ending", [truncated(), fail(400)], ids=["bad reply", "provider"])
def test_a_failed_turn_keeps_its_message_and_its_tools(rig, log, ending):
    script = [use("refund", order="A1") + use("add", item="pen"), ending, "It did."]
    chat = rig.add(Chat, script, log=log, child={"max_attempts": 1})
    failure_of(chat.submit("say", "Refund A1."))
    chat.call("say", "Did that work?")
    appear_in_order(rig.server.requests[-1], "Refund A1.", "receipt A1", "was not applied", "Did that work?")
    assert rig.node.state(chat.name).items == []


def test_the_model_is_told_what_did_not_count_when_the_handler_crashed(rig, log):
    chat = rig.add(Chat, [use("add", item="pen"), "Added.", "No."], log=log, child={"max_attempts": 1})
    failure_of(chat.submit("buggy", "Add a pen."))
    chat.call("say", "Did you?")
    appear_in_order(rig.server.requests[-1], "added pen", "was not applied", "Did you?")


@pytest.mark.parametrize("is_approved", [True, False])
def test_what_a_later_turn_assigns_stands_and_the_waiting_turn_still_counts(rig, log, is_approved):
    first = use("add", item="pen") + use("write_todo", text="old") + use("wire", order="A1")
    second = use("add", item="ink") + use("write_todo", text="new")
    chat = rig.add(Chat, [first, second, "Added.", "Wired."], log=log, todo=True)
    message_id = chat.send("say", "First.")
    rig.node.drain()
    chat.call("say", "Second.")
    assert "todo.md:\nold" in rig.server.requests[1].last_text
    rig.node.approve(rig.node.approvals()[0].id) if is_approved else rig.node.cancel(message_id)
    rig.node.drain()
    state = rig.node.state(chat.name)
    assert (sorted(state.items), state.last, state.todo) == (["ink", "pen"], "ink", "new")
    assert (rig.node.dead_letters(), notes(log)) == ([], ["A1"] * is_approved)


def test_a_failure_that_the_handler_catches_is_kept_too(rig, log):
    chat = rig.add(Chat, [use("add", item="pen"), truncated(), "Yes."], log=log)
    assert chat.call("politely", "Add a pen.") == "Sorry."
    chat.call("say", "Did you?")
    appear_in_order(rig.server.requests[-1], "Add a pen.", "added pen", "Did you?")
    assert rig.node.state(chat.name).items == ["pen"]
    assert "not applied" not in str(rig.server.requests[-1].messages)


def test_an_attempt_that_succeeds_leaves_nothing_of_those_that_failed(rig, log):
    chat = rig.add(Chat, [truncated(), "Hello.", "Fine."], log=log)
    chat.call("say", "Hi.")
    chat.call("say", "How are you?")
    appear_in_order(rig.server.requests[-1], "Hi.", "Hello.", "How are you?")
    assert len(rig.server.requests[-1].messages) == 3


def test_a_turn_that_overflowed_does_not_push_the_history_out(rig, log):
    script = ["Hello.", use("report"), "Ann."]
    settings = {"max_context_tokens": 3_000, "max_tool_result_tokens": None}
    chat = rig.add(Chat, script, log=log, child={"max_attempts": 1}, **settings)
    chat.call("say", "I am Ann.")
    assert failure_of(chat.submit("say", "Read it.")).reason == "context_limit"
    chat.call("say", "Who am I?")
    appear_in_order(rig.server.requests[-1], "I am Ann.", "Read it.", "Who am I?")


def test_a_refused_message_does_not_have_every_later_one_refused(rig, log):
    chat = rig.add(Chat, lambda request: refuse() if "wicked" in str(request.messages) else "Hi.", log=log)
    assert failure_of(chat.submit("say", "Something wicked.")).reason == "refusal"
    assert chat.call("say", "Hello.") == "Hi."


def test_a_second_message_sees_the_waiting_call_and_gets_no_second_approval(rig, log):
    first = think("Hm.") + use("refund", order="A0") + use("wire", order="A1")
    script = [first, use("wire", order="A1", fee=0), "It waits.", "Wired.", "Bye."]
    chat = rig.add(Chat, script, log=log)
    reply = chat.submit("say", "Wire A1.")
    rig.node.drain()
    assert chat.call("say", "Hello?") == "It waits."
    (approval,) = rig.node.approvals()
    rig.node.approve(approval.id)
    assert (reply.result(), notes(log)) == ("Wired.", ["A0", "A1"])
    assert [result.text for result in rig.server.requests[-1].tool_results] == ["receipt A1"]
    chat.call("say", "Thanks.")
    last = rig.server.requests[-1]
    appear_in_order(last, "Wire A1.", "receipt A0", "Hello?", "It waits.", "receipt A1", "Wired.", "Thanks.")
    assert "withdraw_waiting_call" not in last.tools


def test_two_turns_that_wait_can_be_answered_in_either_order(rig, log):
    script = [
        use("wire", order="A1"),
        use("wire", order="B2") + use("wire", order="A1"),
        "B done.",
        "A done.",
    ]
    chat = rig.add(Chat, script, log=log)
    replies = [chat.submit("say", "First."), chat.submit("say", "Second.")]
    rig.node.drain()
    for approval in reversed(rig.node.approvals()):
        rig.node.approve(approval.id)
        rig.node.drain()
    assert ([reply.result() for reply in replies], notes(log)) == (["A done.", "B done."], ["B2", "A1"])
    appear_in_order(rig.server.requests[-1], "First.", "Second.", "receipt B2", "B done.", "receipt A1")


def test_with_nothing_in_between_an_approved_turn_reads_as_if_it_never_waited(rig, log):
    chat = rig.add(Chat, [think("Hm.") + use("wire", order="A1"), "Wired."], log=log)
    reply = chat.submit("say", "Wire A1.")
    rig.node.drain()
    rig.node.approve(rig.node.approvals()[0].id)
    reply.result()
    assert len(rig.node.state(chat.name).messages) == 4
    assert blocks(rig.server.requests[-1], "thinking")


@pytest.mark.parametrize("is_delegated", [False, True])
def test_the_user_can_withdraw_a_waiting_call(real_rig, log, is_delegated):
    call = use("payer", log=log) if is_delegated else use("wire", order="A1")
    chat = real_rig.add(Chat, [use("add", item="pen") + call, withdraw, "Withdrawn."], log=log)
    reply, node = chat.submit("say", "Pay."), real_rig.node
    until(node.approvals)
    assert chat.call("say", "No, do not.") == "Withdrawn."
    assert failure_of(reply).reason == "cancelled"
    until(lambda: not node.approvals())
    assert (notes(log), chat.call("history")["items"]) == ([], ["pen"])


def test_a_waiting_call_that_an_operator_cancels_is_said_to_be_gone_and_can_be_asked_anew(rig, log):
    chat = rig.add(Chat, [use("wire", order="A1"), use("wire", order="A1")], log=log)
    first = chat.submit("say", "Wire A1.")
    rig.node.drain()
    rig.node.cancel(first.message_id)
    second = chat.send("say", "Try again.")
    rig.node.drain()
    assert "no longer waits" in rig.server.requests[-1].last_text
    assert [approval.message_id for approval in rig.node.approvals()] == [second]


def test_forgetting_forgets_an_unfinished_turn_too(rig, log):
    chat = rig.add(Chat, [fail(400), "Hi."], log=log)
    failure_of(chat.submit("say", "A secret."))
    chat.call("forget")
    chat.call("say", "Hello.")
    assert "secret" not in str(rig.server.requests[-1].messages)


def test_an_ask_inside_a_step_is_replayed_once(rig, log):
    chat = rig.add(Chat, ["One.", use("wire", order="A1"), "Two."], log=log)
    reply = chat.submit("in_steps", "Begin.")
    rig.node.drain()
    rig.node.approve(rig.node.approvals()[0].id)
    assert reply.result() == "One.Two."
    appear_in_order(rig.server.requests[-1], "Begin.", "One.", "And then?", "receipt A1")


class Bank(Actor):
    state: list[str] = []  # noqa: RUF012

    @handler
    def transfer(self, how: tuple[str, str]) -> None:
        def move():
            self.state.append("debit")
            self.ctx.ref("other").send("book", "credit")

        self.ctx.step("quote", lambda: self.ctx.ref("other").send("book", "may be repeated"))
        self.ctx.step("move", move, repeat=False)
        self.ctx.ref("other").send("book", "outside any step")
        note(how[1], "moved")
        if how[0] == "parked":
            raise Park(until="never")
        wait_for_file(f"{how[1]}.never")

    @handler
    def book(self, entry: str) -> list[str]:
        self.state += [entry] * bool(entry)
        return self.state


@pytest.mark.parametrize("how", ["running", "parked", "supervisor killed"])
def test_what_a_finished_step_that_must_not_repeat_sent_and_changed_outlives_a_cancel(run, log, how):
    node = run(Child("bank", Bank), Child("other", Bank))
    reply = node.ref("bank").submit("transfer", (how, log))
    until(lambda: node.status()["bank"].parked if how == "parked" else notes(log))
    if how == "supervisor killed":
        node.pause("bank")
    node.cancel(reply.message_id)
    if how == "supervisor killed":
        node.inject_fault("kill_supervisor")
        until(lambda: node.events(kind="recovered"))
        node.resume("bank")
    assert failure_of(reply).reason == "cancelled"
    assert [node.ref(name).call("book", "") for name in ("bank", "other")] == [["debit"], ["credit"]]
    assert (notes(log), node.dead_letters()) == (["moved"], [])


class Teller(Actor):
    @handler
    def run(self, how: tuple[str, str]) -> None:
        self.ctx.step("move", lambda: self.ctx.ref("other").send("book", "credit"), repeat=False)
        note(how[1], "moved")
        if how[0] == "parked":
            raise Park(until="never")
        wait_for_file(f"{how[1]}.never")


class Manager(Actor):
    @handler
    def run(self, how: tuple[str, str]) -> None:
        delegate(self.ctx, [Task(Teller, how)])


@pytest.mark.parametrize("how", ["running", "parked"])
def test_so_does_what_a_helper_of_the_cancelled_message_sent(run, log, how):
    node = run(Child("manager", Manager), Child("other", Bank))
    message_id = node.ref("manager").send("run", (how, log))
    until(lambda: node.status()["manager"].parked if how == "parked" else notes(log))
    node.cancel(message_id)
    until(lambda: set(node.status()) == {"root", "manager", "other"})
    assert (node.ref("other").call("book", ""), node.dead_letters()) == (["credit"], [])


def test_if_its_actor_is_stopped_a_dead_letter_names_the_step(run, log):
    node = run(Child("bank", Bank), Child("other", Bank))
    message_id = node.ref("bank").send("transfer", ("parked", log))
    until(lambda: node.status()["bank"].parked)
    node.terminate_child("bank")
    node.cancel(message_id)
    (letter,) = node.dead_letters()
    assert (letter.reason, "'move'" in letter.error) == ("interrupted", True)
