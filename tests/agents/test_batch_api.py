"""Turns through the providers' batch APIs."""

import pytest
import support.agents
from support import kill, until
from support.actors.providers import Worker
from support.agents import failure_of

from bulkheads import Child
from bulkheads.agents import Budget, usage
from bulkheads.agents.testing import fail, use

pytestmark = pytest.mark.sdk

rig = support.agents.harness_rig
MODELS = {"anthropic": "claude-sonnet-5-5", "openai": "gpt-4.1", "openai-responses": "gpt-4.1"}
ALL = pytest.mark.parametrize("provider", MODELS)


def script(request):
    return f"{request.prompt}={request.last_text}" if request.turn else use("add", a=int(request.prompt))


def batched(rig, provider, script=script, **args):
    return rig.add(
        Worker, script, provider=provider, model=MODELS[provider], batch_api=True, cache=False, **args
    )


def batcher(node):
    return next(name for name in node.status() if name.startswith("batches-"))


@ALL
def test_turns_are_gathered_parked_and_cost_half(rig, provider):
    rig.add(Budget, name="budget", max_spend_usd=10, requests_per_minute=1)
    agent, node = batched(rig, provider), rig.node
    with rig.server.holding_batches():
        replies = [agent.submit("run", str(number)) for number in range(5)]
        node.advance(2000)
        assert (node.status()[agent.name].parked, len(rig.server.batches)) == (5, 1)
        assert node.ref("budget").call("report")["held_usd"] > 0
    assert [reply.result() for reply in replies] == [f"{number}={number + 1}" for number in range(5)]
    assert [len(batch.bodies) for batch in rig.server.batches] == [5, 5]
    report, direct = (
        node.ref("budget").call("report"),
        rig.add(Worker, provider=provider, model=MODELS[provider], cache=False, budget=False),
    )
    assert [direct.call("run", str(number)) for number in range(5)] == [reply.result() for reply in replies]
    used = usage(node.history)
    assert used[agent.name].cost_usd == pytest.approx(used[direct.name].cost_usd / 2)
    assert (report["spent_usd"], report["held_usd"]) == (pytest.approx(used[agent.name].cost_usd), 0)


@pytest.mark.parametrize("provider", ["anthropic", "openai"])
@pytest.mark.parametrize("point", ["before_step", "in_step", "after_step"])
def test_no_crash_submits_a_batch_twice(rig, provider, point):
    agent, node = batched(rig, provider, lambda request: request.prompt), rig.node
    assert agent.call("run", "first") == "first"
    node.crash(batcher(node), **{point: "1/id"})
    with rig.server.holding_batches():
        reply = agent.submit("run", "second")
        node.advance(500)
    assert (reply.result(), len(rig.server.batches)) == ("second", 2)


def test_a_strangers_batch_of_the_same_size_is_not_taken_for_its_own(rig):
    import anthropic

    agent, node = batched(rig, "anthropic", lambda request: request.prompt), rig.node
    agent.call("run", "first")
    node.crash(batcher(node), before_step="1/id")
    reply = agent.submit("run", "second")
    node.advance(20)
    params = {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": "other"}]}
    anthropic.Anthropic().messages.batches.create(requests=[{"custom_id": "x", "params": params}])
    assert (reply.result(), len(rig.server.batches)) == ("second", 3)


@ALL
def test_each_turn_fails_or_is_tried_again_alone(rig, provider):
    troubles = {"busy": [fail(500)], "bad": [fail(400, message="Bad input.")]}
    agent = batched(rig, provider, lambda r: troubles[r.prompt].pop() if troubles.get(r.prompt) else r.prompt)
    good, busy, bad = (agent.submit("run", task) for task in ("good", "busy", "bad"))
    assert (good.result(), busy.result(), failure_of(bad).reason) == ("good", "busy", "provider_error")
    rig.node.retry_dead_letter(bad.message_id)
    assert rig.node.result(bad.message_id) == "bad"
    assert [len(batch.bodies) for batch in rig.server.batches] == [3, 1, 1]


@pytest.mark.slow
def test_a_batch_outlives_the_node(run):
    with support.agents.sealed_server() as server:
        server.script = lambda request: request.prompt
        child = Child("a", Worker, args={"batch_api": True})
        with server.holding_batches():
            node = run(child)
            ids = [node.ref("a").send("run", task) for task in "xy"]
            until(lambda: server.batches)
            kill(node.pid)
            until(lambda: node.status()["a"].parked == 2)
            node.stop()
        node = run(child)
        assert ([node.result(each, timeout_s=100) for each in ids], len(server.batches)) == (["x", "y"], 1)
