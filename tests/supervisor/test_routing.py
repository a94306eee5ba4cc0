"""Topics, routers, forwarding, results, timers, cancelling and pausing."""

import os
from typing import Any

import pytest
from support import is_alive, kill, note, notes, until, wait_for_file

from bulkheads import (
    Actor,
    CallFailed,
    Child,
    InvalidMessage,
    InvalidSpec,
    Reject,
    Result,
    Router,
    UnknownMessage,
    handler,
)


class Desk(Actor):
    def __init__(self, picky: bool = False):
        self.picky = picky
        self.got = []

    @handler
    def take(self, item: Any) -> str:
        if self.picky:
            raise Reject("not for me")
        self.got.append([self.ctx.message.topic, item])
        return self.ctx.name

    @handler
    def seen(self) -> list[Any]:
        return self.got

    @handler
    def pass_on(self, names: list[str]):
        self.ctx.forward(names[0], "pass_on" if names[1:] else "take", names[1:])

    @handler
    def circle(self):
        self.ctx.forward("b" if self.ctx.name == "a" else "a")

    @handler
    def result(self, result: Result[str]):
        self.got.append([result.correlation_id, result.ok, result.value, result.reason])

    @handler
    def hold(self, gate: str):
        note(f"{gate}.held", os.getpid())
        self.ctx.ref("b").send("take", "output")
        wait_for_file(gate)

    @handler
    def delegate(self, gate: str):
        return self.ctx.ref("b").call("hold", gate)

    @handler
    def tick(self, path: str):
        note(path, self.ctx.message.id)


def desks(*names, **settings):
    return [Child(name, Desk, **settings) for name in names]


def seen(node, name):
    node.drain(30)
    return node.ref(name).call("seen")


def test_each_subscriber_has_its_own_copy_and_its_own_dead_letter(run):
    node = run(
        Child("one", Desk, subscribe=["findings.*", "findings.high"]),
        Child("rest", Desk, subscribe=["**"]),
        Child("picky", Desk, args={"picky": True}, subscribe=["findings.high"]),
    )
    for number, topic in enumerate(["findings.high", "findings.low.old", "other"]):
        node.publish(topic, "take", number)
    assert seen(node, "one") == [["findings.high", 0]]
    assert [item for _, item in seen(node, "rest")] == [0, 1, 2]
    assert [(letter.recipient, letter.payload) for letter in node.dead_letters()] == [("picky", 0)]
    for topic in ("findings.*", "system.crashed", ""):
        with pytest.raises(InvalidMessage):
            node.publish(topic, "take")


def test_a_router_takes_the_first_rule_that_matches(run):
    rules = [
        {"priority": "urgent", "to": "a"},
        {"when": {"size": {"gte": 10, "lt": 100}, "tags.0": "big"}, "to": "b"},
        {"when": {"owner.name": {"in": ["x", "y"]}}, "kind": "job", "as": "take", "to": "c"},
    ]
    node = run(Child("router", Router, args={"rules": rules}), *desks("a", "b", "c"))
    router = node.ref("router")
    assert router.call("take", {"size": 10, "tags": ["big"]}, priority="urgent") == "a"
    assert router.call("take", {"size": 10, "tags": ["big"]}) == "b"
    assert router.call("job", {"size": "ten", "owner": {"name": "y"}}) == "c"
    with pytest.raises(CallFailed, match="no_route"):
        router.call("take", 5)
    assert [letter.reason for letter in node.dead_letters()] == ["no_route"]


@pytest.mark.parametrize(
    ("rule", "hint"),
    [
        ({"wen": {}, "to": "a"}, "Did you mean 'when'"),
        ({"when": {"size": 1}}, "no `to`"),
        ({"when": {"size": {"gtee": 1}}, "to": "a"}, "Did you mean 'gte'"),
        ({"when": {"size": {"in": 1}}, "to": "a"}, "must be a list"),
        ({"priority": "urgnet", "to": "a"}, "Did you mean 'urgent'"),
    ],
)
def test_a_malformed_rule_is_refused(rule, hint):
    with pytest.raises(InvalidSpec, match=f"child 'router': rule 2: .*{hint}"):
        Child("router", "bulkheads:Router", args={"rules": [{"to": "a"}, rule]})


def test_a_forwarded_call_gets_the_last_reply_even_across_a_supervisor_kill(run):
    node = run(*desks("a", "b", "c"))
    node.pause("c")
    reply = node.ref("a").submit("pass_on", ["b", "c"])
    until(lambda: node.status()["c"].queued)
    kill(node.pid)
    node.resume("c")
    assert reply.result(30) == node.result(reply.message_id) == "c"
    with pytest.raises(CallFailed, match="unknown_actor"):
        node.ref("a").call("pass_on", ["nobody"])


def test_a_ring_of_forwards_ends_and_reports_its_chain(run):
    node = run(*desks("a", "b"))
    with pytest.raises(CallFailed, match=r"hop_limit.*a -> b -> a"):
        node.ref("a").call("circle")
    assert len(node.dead_letters()) == 1


def test_reply_to_gets_exactly_one_result_or_failure(run):
    node = run(*desks("a", "b", "collector"), Child("picky", Desk, args={"picky": True}))
    good = node.ref("a").send("pass_on", ["b"], reply_to="collector")
    bad = node.ref("picky").send("take", 1, reply_to=(node.ref("collector"), Desk.result))
    lost = node.ref("nobody").send("take", 1, reply_to="collector")
    withdrawn = node.ref("a").send("take", 1, delay_s=1000, reply_to="collector")
    assert node.cancel(withdrawn)
    node.drain(30)
    node.retry_dead_letter(bad)
    assert sorted(seen(node, "collector")) == [
        [good, True, "b", None],
        [bad, False, None, "rejected"],
        [lost, False, None, "unknown_actor"],
        [withdrawn, False, None, "cancelled"],
    ]


def test_a_result_can_be_had_later_and_after_a_restart(run):
    node = run(*desks("a"))
    good, bad = node.ref("a").send("take", 1), node.ref("a").send("nothing")
    assert node.result(good) == "a"
    node.drain(30)
    node.stop()
    node = run(*desks("a"))
    assert node.result(good) == "a"
    with pytest.raises(CallFailed, match="no_handler"):
        node.result(bad)
    with pytest.raises(UnknownMessage):
        node.result("0" * 20)


def test_delay_and_ttl_are_durable(run):
    node = run(*desks("a", "b"))
    node.pause("a")
    node.pause("b")
    soon, far = node.ref("a").send("take", 1, delay_s=0.5), node.ref("a").send("take", 2, delay_s=1000)
    stale = node.ref("b").send("take", 3, ttl_s=0.5)
    node.stop()
    node = run(*desks("a", "b"))
    assert node.status()["a"].state == "paused"
    node.resume("a")
    assert node.result(soon) == "a"
    assert node.history.message(soon).wait_s >= 0.49
    with pytest.raises(CallFailed, match="expired"):
        node.result(stale)
    assert (seen(node, "a"), node.history.message(far).state) == ([[None, 1]], "pending")


def test_a_timer_repeats_across_a_restart_until_cancelled(run, tmp_path):
    node, ticks = run(*desks("a")), str(tmp_path / "ticks")
    timer = node.ref("a").every(0.02, "tick", ticks)
    assert node.ref("a").every(0.02, "tick", ticks) == timer
    until(lambda: len(notes(ticks)) >= 2)
    node.stop()
    before, node = len(notes(ticks)), run(*desks("a"))
    until(lambda: len(notes(ticks)) >= before + 2)
    assert [found.id for found in node.history.timers()] == [timer]
    assert node.cancel(timer)
    assert (node.history.timers(), node.cancel(timer)) == ([], False)


def test_ticks_do_not_pile_up_behind_a_paused_actor(run, tmp_path):
    node = run(*desks("a", "b"))
    node.pause("a")
    for name in "ab":
        node.ref(name).every(0.005, "tick", str(tmp_path / name))
    until(lambda: len(notes(tmp_path / "b")) >= 10)
    assert node.status()["a"].queued == 1


def test_cancel_withdraws_stops_and_follows_nested_calls_at_no_charge(run, tmp_path):
    node, gate = run(*desks("a", "b")), str(tmp_path / "gate")
    running, queued, kept = (node.ref("a").submit(*m) for m in [("delegate", gate), ("take", 1), ("take", 2)])
    (nested_pid,) = until(lambda: notes(f"{gate}.held"))
    assert node.cancel(queued.message_id)
    assert node.cancel(running.message_id)
    assert [reply.exception(30).reason for reply in (running, queued)] == ["cancelled", "cancelled"]
    assert kept.result(30) == "a"
    assert (seen(node, "a"), seen(node, "b")) == ([[None, 2]], [])
    assert not is_alive(int(nested_pid))
    assert (node.stats().cancelled, node.dead_letters(), node.status()["a"].restarts) == (3, [], 0)
    assert not node.cancel(kept.message_id)


def test_a_paused_child_keeps_its_calls_waiting(run):
    node = run(*desks("a"))
    node.pause("a")
    reply = node.ref("a").submit("take", 1)
    node.drain(30)
    assert (node.status()["a"].state, node.status()["a"].queued, reply.done()) == ("paused", 1, False)
    node.resume("a")
    assert reply.result(30) == "a"


def test_a_forwarded_dead_letter_is_retried_by_the_first_id_and_changes_its_result(run):
    node = run(*desks("a"))
    sent = node.ref("a").send("pass_on", ["b"], idempotency_key="k")
    node.drain(30)
    node.start_child("root", Child("b", Desk))
    node.retry_dead_letter(sent)
    assert node.result(sent) == node.ref("a").call("pass_on", ["b"], idempotency_key="k") == "b"
    assert node.status()["b"].handled == 1


def test_each_reply_to_of_a_repeated_key_gets_one_result(run):
    node = run(*desks("a", "b", "early", "late"))
    node.pause("a")
    sent = node.ref("a").send("pass_on", ["b"], idempotency_key="k")
    for name in ("early", "early", "resume", "late", "late", "early"):
        if name == "resume":
            node.resume("a")
        else:
            node.ref("a").send("pass_on", ["b"], idempotency_key="k", reply_to=name)
        node.drain(30)
    assert seen(node, "early") == seen(node, "late") == [[sent, True, "b", None]]


def test_a_cancellation_survives_the_supervisor_process(run, tmp_path):
    node, gate = run(*desks("a", "b")), str(tmp_path / "gate")
    sent = node.ref("a").send("hold", gate)
    until(lambda: notes(f"{gate}.held"))
    assert node.cancel(sent)
    kill(node.pid)
    with pytest.raises(CallFailed, match="cancelled"):
        node.result(sent, 30)


def test_cancel_reaches_a_publications_copies_and_a_timers_waiting_tick(run, tmp_path):
    node = run(*desks("a", "b", subscribe="news"))
    node.pause("a")
    timer = node.ref("a").every(0.01, "tick", str(tmp_path / "ticks"))
    until(lambda: node.status()["a"].queued)
    assert node.cancel(node.publish("news", "take", 1, delay_s=1000))
    assert node.cancel(timer)
    assert (node.stats().queued, node.stats().cancelled) == (0, 3)


@pytest.mark.slow
def test_forwarded_mail_is_pruned_like_any_other(run):
    node = run(*desks("a", "b"), retention_s=0.1)
    reply = node.ref("a").submit("pass_on", ["b"])
    assert reply.result(30) == "b"
    until(lambda: not node.history.traces())
    with pytest.raises(UnknownMessage):
        node.result(reply.message_id)
