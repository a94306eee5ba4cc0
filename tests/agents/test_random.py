"""Kills, cancels, bad replies, approvals and second messages, thrown at one conversation in random order."""

import contextlib
import json
import random
import re
import time
from collections import Counter

import pytest
from support import note, notes, sized, until
from support.agents import sealed_server

from bulkheads import Actor, Child, Supervisor, UnknownMessage, handler, start
from bulkheads.agents import Agent, Conversation, tool
from bulkheads.agents.testing import empty, fail, refuse, say, truncated, use

pytestmark = pytest.mark.sdk

ROUNDS = 25


class Ledger(Actor):
    state: list[str] = []  # noqa: RUF012

    @handler
    def book(self, order: str | None = None) -> list[str]:
        self.state += [order] * bool(order)
        return self.state


class Chat(Agent):
    state: Conversation

    def __init__(self, log: str):
        self.log = log

    @tool(repeat=False, approval=lambda order: order.startswith("big"))
    def refund(self, order: str) -> str:
        note(self.log, order)
        time.sleep(0.02)  # so that some kills and cancels come inside it
        self.ctx.ref("ledger").send("book", order)
        return f"receipt {order}."

    @handler
    def say(self, text: str) -> str:
        return self.ask(text, stream=True)

    @handler
    def history(self) -> Conversation:
        return self.state


def careless_model(dice):
    """It asks again for whatever it has no receipt of in its last message, and for calls that wait."""

    def reply(request):
        time.sleep(dice.random() * 0.02)
        if dice.random() < 0.25:
            return dice.choice([empty(), truncated(), refuse(), fail(529, retry_after_s=0)])
        if request.tool_results:
            return say("It is in hand, and you will hear from us.")
        seen = json.dumps(request.messages)
        if "withdraw_waiting_call" in request.tools and dice.random() < 0.2:
            return use("withdraw_waiting_call", id=re.findall(r'id=\\"(\w+)', seen)[-1])
        *earlier, latest = re.findall(r"Refund (\w+)\.", seen)
        if f"Refund {latest}." not in request.last_text:
            return say("Done.")
        calls = use("refund", order=latest)
        waits = "withdraw_waiting_call" in request.tools
        for order in earlier[-2:] if waits else ():
            if order.startswith("big") and f"receipt {order}." not in seen and "is unknown" not in seen:
                calls += use("refund", order=order)
        return calls

    return reply


def answer(node, approval, dice):
    with contextlib.suppress(UnknownMessage):  # its message was cancelled meanwhile
        (node.approve if dice.random() < 0.8 else node.reject)(approval.id)


def disturb(node, dice, sent):
    match dice.choices(["kill", "supervisor", "cancel", "answer", "nothing"], [3, 0.3, 3, 4, 2])[0]:
        case "kill":
            node.inject_fault("kill", "chat")
        case "supervisor":
            node.inject_fault("kill_supervisor")
        case "cancel":
            node.cancel(dice.choice(sent[-2:]))
        case "answer":
            for approval in node.approvals()[:1]:
                answer(node, approval, dice)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, sized(3, 20)))]
)
def test_each_effect_happens_at_most_once_and_is_never_unrecorded(seed, tmp_path):
    dice, log, sent = random.Random(seed), str(tmp_path / "log"), []
    children = [Child("chat", Chat, args={"log": log}, retry_backoff_s=0.001), Child("ledger", Ledger)]
    tree = Supervisor("root", children, max_restarts=None, backoff_s=0)
    with sealed_server() as server, start(tree, state_dir=tmp_path / "state") as node:
        server.script, chat = careless_model(random.Random(seed)), node.ref("chat")
        for number in range(ROUNDS):
            asked = len(server.requests)
            sent.append(chat.send("say", f"Refund {dice.choice(['big', 'small'])}{number}."))
            node.flush()
            until(lambda: len(server.requests) > asked)  # noqa: B023
            for _ in range(dice.randrange(3)):
                time.sleep(dice.random() * 0.05)
                disturb(node, dice, sent)
            # Never two open approvals of one call.
            assert max(Counter(each.details["order"] for each in node.approvals()).values(), default=1) == 1
        node.drain(60)
        while approvals := node.approvals():
            answer(node, approvals[0], dice)
            node.drain(60)
        history, letters = json.dumps(chat.call("history")["messages"]), node.dead_letters()
        cut_short = [
            letter for letter in letters if letter.reason == "interrupted" and "refund" in letter.error
        ]
        server.script = say("Done.")
        for letter in letters:  # what a failed turn sent waits in its letter
            if letter not in cut_short:
                node.retry_dead_letter(letter.id)
        node.drain(60)
        booked, queued = node.ref("ledger").call("book"), node.stats().queued

    effects = notes(log)
    assert (server.violations, queued) == ([], 0)
    assert len(effects) >= 5
    assert sorted(set(effects)) == sorted(effects)
    assert sorted(set(booked) & set(effects)) == sorted(booked)
    assert len([order for order in effects if f"receipt {order}." not in history]) <= len(cut_short)
    assert len(set(effects) - set(booked)) <= 3 * len(cut_short)  # a turn makes up to three calls
    numbers = list(dict.fromkeys(map(int, re.findall(r"Refund [a-z]+(\d+)\.", history))))
    assert numbers == sorted(numbers)
