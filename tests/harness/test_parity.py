"""Each scenario runs on the harness and on a real node, and must give the same results."""

import asyncio
import datetime

import pytest
from support import notes, until
from support.actors.harness import Caller, Counter, Log, Order, Shipper, Shop, Sink, Source, Timed

from bulkheads import CallFailed, CallTimeout, Child, InvalidMessage, Retried, Router, Supervisor, start
from bulkheads.testing import Harness


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    # The child is there so that the fork server imports the actors' libraries at the start.
    with start(
        Supervisor("root", [Child("preloaded", Log)]), state_dir=tmp_path_factory.mktemp("state")
    ) as node:
        yield node


@pytest.fixture(params=["harness", "node"])
def build(request):
    """Add these children to an empty root. The real node is shared, so their state is reset afterwards."""
    is_real = request.param == "node"
    node = request.getfixturevalue("real") if is_real else Harness()
    specs = []

    def add(*children, strategy="one_for_one"):
        specs.extend(children)
        node.start_child("root", Supervisor("app", children, strategy=strategy))
        return node

    yield add
    if not is_real:
        return node.close()
    for spec in specs:
        if not spec.keyed:
            node.restart(spec.name, reset_state=True)
    node.terminate_child("app")
    node.delete_child("app")
    return node.purge_dead_letters([letter.id for letter in node.dead_letters()])


def child(name, actor, **settings):
    return Child(name, actor, retry_backoff_s=0.002, **settings)


def outcome(reply):
    try:
        return reply.result(30)
    except CallFailed as error:
        return error.reason


def test_only_success_commits_state_and_output(build):
    node = build(child("counter", Counter), child("log", Log))
    counter = node.ref("counter")
    assert counter.call(Counter.add, "2") == 2
    for how in ("reject", "retry", "crash", "reply", "state"):
        counter.send("spoil", how)
    counter.send("add", "two")
    counter.send("subtract", 1)
    node.drain()
    assert [(letter.reason, letter.attempts) for letter in node.dead_letters()] == [
        ("declined", 1),
        ("retries_exhausted", 3),
        ("crashed", 3),
        ("invalid_reply", 1),
        ("invalid_state", 1),
        ("invalid_payload", 1),
        ("no_handler", 1),
    ]
    _, where, *_, error = node.dead_letters()[2].traceback.splitlines()
    assert (where.endswith("in spoil"), error) == (True, "KeyError: 'k'")
    assert counter.call("add", 1) == 3
    assert counter.call("recall") == [1]
    assert node.ref("log").call("read") == []


def test_retries_see_their_attempt_and_the_last_error(build):
    node = build(child("counter", Counter))
    assert node.ref("counter").call(Counter.flaky) == (3, "ValueError: attempt 2")
    assert node.status()["counter"].restarts == 2


def test_payloads_are_copies_and_what_cannot_travel_is_refused(build):
    log = build(child("log", Log)).ref("log")
    line = {"on": datetime.date(2020, 1, 2), "model": Order(trail="t"), "set": {1}}
    log.send("write", line)
    line["set"].add(2)
    with pytest.raises(InvalidMessage):
        log.send("write", object())
    model = {"trail": "t", "repeat": True, "die_at": ""}
    assert log.call("read") == [{"on": datetime.date(2020, 1, 2), "model": model, "set": {1}}]


def test_priorities_keys_cancels_and_results(build):
    node = build(child("counter", Counter), child("log", Log))
    counter = node.ref("counter")
    node.pause("counter")
    counter.send("add", 1, priority="low", reply_to="log")
    assert counter.send("add", 2, idempotency_key=str(id(node))) == counter.send(
        "add", 2, idempotency_key=str(id(node))
    )
    assert node.cancel(counter.send("add", 3))
    counter.send("add", 4, priority="urgent")
    node.resume("counter")
    node.drain()
    assert counter.call("recall") == [4, 2, 1]
    assert node.ref("log").call("read") == [7]


@pytest.mark.parametrize(
    ("point", "repeat", "result", "trail"),
    [
        ("before_step", False, (1, 2), ["charged", "finally"]),
        ("in_step", True, (2, 2), ["charged", "charged", "finally"]),
        ("in_step", False, "interrupted", ["charged", "caught DeadLetterNow", "finally"]),
        ("after_step", False, (1, 1), ["charged", "finally"]),
        ("before_commit", True, (1, 1), ["charged", "finally", "finally"]),
    ],
)
def test_a_crash_is_a_sigkill(build, tmp_path, point, repeat, result, trail):
    node = build(child("shop", Shop), child("log", Log))
    order = Order(trail=str(tmp_path / "trail"), repeat=repeat)
    if isinstance(node, Harness):
        node.crash("shop", **{point: True if point == "before_commit" else "card"})
    else:
        order.die_at = point
    assert outcome(node.ref("shop").submit(Shop.buy, order)) == result
    node.drain()
    bought = result != "interrupted"
    assert notes(order.trail) == trail
    assert node.ref("shop").call("total") == bought
    assert node.ref("log").call("read") == ["bought"] * bought
    assert "SIGKILL" in node.events(kind="crashed", limit=1)[0].text


def test_parked_mail_waits_for_its_signal(build):
    node = build(child("shipper", Shipper), child("caller", Caller))
    shipper = node.ref("shipper")
    reply = shipper.submit("ship", "a")
    node.drain()
    assert (node.status()["shipper"].parked, reply.done()) == (1, False)
    shipper.send("pay", "a")
    assert reply.result(30) == "shipped a"
    assert node.ref("caller").call("impatient", 0.05) == "timed out"
    with pytest.raises(CallTimeout):
        shipper.call("ship", "b", timeout_s=0.05)


def test_nested_calls(build):
    node = build(child("a", Caller), child("b", Caller), child("counter", Counter), child("source", Source))
    a = node.ref("a")
    assert a.call("relay", ["b"]) == "b"
    assert a.call("relay", ["b", "a"]) == "deadlock"
    assert a.call("relay", ["nobody"]) == "unknown_actor"
    assert a.call("gather", [1, 2, 3]) == [1, 3, 6]
    assert a.call("in_thread", 4) == 10
    assert a.call("futures") == [11, 3]
    assert a.call("sum_stream", 40) == 780


def test_a_cancel_stops_a_sleeping_handler(build):
    node = build(child("timed", Timed))
    for kind, payload in [("nap", [500]), ("doze", 500)]:
        reply = node.ref("timed").submit(kind, payload)
        until(lambda: node.status()["timed"].running)
        assert node.cancel(reply.message_id)
        assert outcome(reply) == "cancelled"
    assert node.ref("timed").call("tick") is None


def test_topics_routers_and_traces(build):
    rules = [{"when": {"to": "me"}, "to": "log", "as": "write"}]
    node = build(
        child("log", Log, subscribe=["news.*"]),
        child("copy", Log, subscribe=["news.local"]),
        child("router", Router, args={"rules": rules}),
    )
    node.publish("news.local", "write", "near")
    node.publish("news.world", "write", "far")
    node.drain()
    routed = node.ref("router").submit("any", {"to": "me"})
    assert outcome(routed) is None
    assert outcome(node.ref("router").submit("any", {"to": "you"})) == "no_route"
    assert node.ref("log").call("read") == ["near", "far", {"to": "me"}]
    assert node.ref("copy").call("read") == ["near"]
    (root,) = node.trace(routed.message_id)
    assert [(span.recipient, span.kind) for span in (root, *root.children)] == [
        ("router", "any"),
        ("log", "write"),
    ]


def test_keys_sleep_and_keep_their_state(build):
    node = build(child("tally", Counter, keyed=True, max_live=2))
    keys = ["a", "b/c", "d"]
    assert [node.ref("tally", key).call("add", n) for n in (1, 2) for key in keys] == [1, 1, 1, 3, 3, 3]
    assert node.ref("tally", "a").call("recall") == []


def test_streams(build):
    source = build(child("source", Source)).ref("source")
    assert list(source.stream(Source.count, 50)) == list(range(50))
    assert list(source.stream(Source.stumble)) == ["a", Retried(2), "a", "b"]
    with source.stream("count", 10**9) as endless:
        assert next(endless) == 0
    assert source.call("count", 2) == [0, 1]


def test_batches(build):
    node = build(child("sink", Sink))

    def insert(*rows):
        node.pause("sink")
        replies = [node.ref("sink").submit("insert", row) for row in rows]
        node.resume("sink")
        return [outcome(reply) for reply in replies]

    assert insert(1, -2, 3, 4) == [[1, -2, 3], "rejected", [1, -2, 3], [4]]
    assert insert(12, 13, "x") == [[12], "crashed", "invalid_payload"]


@pytest.mark.parametrize(
    ("strategy", "kept"),
    [("one_for_one", [[1], [1]]), ("rest_for_one", [[1], []]), ("one_for_all", [[], []])],
)
def test_strategies(build, strategy, kept):
    node = build(*(child(name, Counter) for name in ("first", "middle", "last")), strategy=strategy)
    ends = [node.ref("first"), node.ref("last")]
    assert [end.call("add", 1) for end in ends] == [1, 1]
    node.ref("middle").call("flaky")
    node.drain()
    assert [end.call("recall") for end in ends] == kept
    assert [end.call("add", 1) for end in ends] == [2, 2]


def test_watches_helpers_and_a_normal_end(build):
    node = build(child("log", Log), child("counter", Counter, restart="transient"), child("caller", Caller))
    assert node.ref("caller").call("with_helper") == 7
    node.ref("log").call("follow", "counter")
    node.ref("counter").call("leave")
    node.drain()
    assert node.ref("log").call("read") == [["counter", "normal"]]
    assert outcome(node.ref("counter").submit("add", 1)) == "actor_stopped"
    assert "helper" not in node.status()


def test_from_async_code(build):
    node = build(child("shipper", Shipper), child("source", Source), child("counter", Counter))

    async def main():
        shipper = node.ref("shipper")
        assert await asyncio.gather(shipper.acall("ship", "x"), shipper.acall("pay", "x")) == [
            "shipped x",
            None,
        ]
        assert [item async for item in node.ref("source").astream("count", 20)] == list(range(20))
        assert (await node.ref("counter").acall("flaky"))[0] == 3
        sent = await node.ref("counter").asend("add", 5)
        await node.adrain()
        assert await node.aresult(sent) == 5

    asyncio.run(main())
