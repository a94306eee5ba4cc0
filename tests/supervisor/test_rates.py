"""Rate limits: so many in a period, in turn among rate keys, across replicas and restarts."""

import bisect
import random
import time

import pytest
from support import kill, until

from bulkheads import Actor, Child, InvalidMessage, InvalidSpec, MailboxFull, Retry, Supervisor, handler


class Fetcher(Actor):
    @handler
    def fetch(self, name: str) -> float:
        self.ctx.publish("began", "at", [name, self.ctx.now()])
        return self.ctx.now()

    @handler
    async def slow(self, name: str) -> None:
        self.fetch(name)
        await self.ctx.asleep(1)

    @handler
    def flaky(self, name: str) -> float:
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)
        return self.fetch(name)

    @handler(batch_size=4)
    def bulk(self, names: list[str]) -> None:
        for name in names:
            self.fetch(name)


def began(h):
    """Each name, with the seconds since the first."""
    rows = [sent.payload for sent in h.sent(recipient="began")]
    return [(name, round(at - rows[0][1], 3)) for name, at in rows]


def most_within(times, period_s):
    times = sorted(times)
    return max(bisect.bisect_left(times, at + period_s) - place for place, at in enumerate(times))


@pytest.mark.parametrize("shape", [{}, {"replicas": 3}, {"concurrency": 4}, {"keyed": True, "max_live": 2}])
@pytest.mark.parametrize("kind", ["fetch", "bulk"])
def test_a_child_begins_so_many_in_each_period(harness, shape, kind):
    h = harness(Child("a", Fetcher, rate_limit=3, rate_period_s=60, **shape))
    for number in range(8):
        h.ref("a", str(number) if "keyed" in shape else None).send(kind, str(number))
    h.advance(1)
    status = h.status()["a"]
    assert (status.queued, status.running) == (5, 0)
    assert status.waiting_for == "5 of its messages wait for rate_limit = 3 in 60 s."
    h.drain()
    assert [at // 60 for _, at in began(h)] == [0, 0, 0, 1, 1, 1, 2, 2]


def test_each_rate_key_has_its_own_limit_and_keeps_its_order(harness):
    h = harness(Child("a", Fetcher, key_rate_limit=2))
    for name in "a1 a2 a3 a4 a5 b1 b2 b3".split():
        h.ref("a").send("flaky" if name == "a2" else "fetch", name, rate_key=name[0])
    h.ref("a").send("fetch", "none")
    h.drain()
    assert dict(began(h)) == {
        "a1": 0,
        "a2": 1,
        "a3": 1,
        "a4": 2,
        "a5": 2,
        "b1": 0,
        "b2": 0,
        "b3": 1,
        "none": 0,
    }
    assert [name for name, _ in began(h) if name[0] == "a"] == "a1 a2 a3 a4 a5".split()


def test_a_key_of_a_keyed_child_is_its_own_rate_key(harness):
    h = harness(Child("a", Fetcher, keyed=True, max_live=1, key_rate_limit=1, rate_period_s=10))
    for name in "x1 x2 y1 y2".split():
        h.ref("a", name[0]).send("fetch", name)
    h.drain()
    assert dict(began(h)) == {"x1": 0, "y1": 0, "x2": 10, "y2": 10}


@pytest.mark.parametrize("settings", [{"rate_limit": 1}, {"key_rate_limit": 1000}])
@pytest.mark.parametrize("keyed", [False, True])
def test_a_busy_tenant_does_not_starve_another(harness, settings, keyed):
    if keyed and "rate_limit" not in settings:
        settings = {"rate_limit": 2, "key_rate_limit": 1}
    h = harness(Child("a", Fetcher, keyed=keyed, **settings))
    for number in range(30):
        h.ref("a", str(number) if keyed else None).send("slow", "busy", rate_key="busy")
    h.advance(2.5)
    h.ref("a", "quiet" if keyed else None).send("slow", "quiet", rate_key="quiet")
    h.drain()
    assert dict(began(h))["quiet"] <= 4


def test_a_busy_tenant_leaves_room_in_the_mailbox(harness):
    h = harness(Child("a", Fetcher, key_rate_limit=1, rate_period_s=3600, mailbox_size=100))
    with pytest.raises(MailboxFull, match="The rate_key 'busy' has had its share"):
        for _ in range(101):
            h.ref("a").send("fetch", "busy", rate_key="busy")
    assert h.ref("a").call("fetch", "quiet", rate_key="quiet", timeout_s=1)
    h.advance(3600 * 40)
    assert h.ref("a").send("fetch", "busy", rate_key="busy")


def test_priority_goes_first_and_what_is_cancelled_or_expired_uses_nothing(harness):
    h = harness(Child("a", Fetcher, rate_limit=1, rate_period_s=10))
    ref = h.ref("a")
    ref.call("fetch", "first")
    cancelled, _ = ref.send("fetch", "cancelled"), ref.send("fetch", "expired", ttl_s=5)
    ref.send("fetch", "plain")
    ref.send("fetch", "urgent", priority="urgent")
    assert h.cancel(cancelled)
    h.drain()
    assert began(h) == [("first", 0), ("urgent", 10), ("plain", 20)]


def test_a_reload_that_lifts_the_limit_lets_the_mail_go(harness):
    h = harness(Child("a", Fetcher, key_rate_limit=1, rate_period_s=3600))
    for number in range(5):
        h.ref("a").send("fetch", str(number))
    h.reload(Supervisor("root", [Child("a", Fetcher)]))
    h.drain()
    assert began(h) == [(str(number), 0) for number in range(5)]


@pytest.mark.parametrize("seed", range(6))
def test_no_period_has_more_than_either_limit(harness, seed):
    rng = random.Random(seed)
    keyed, limit, each = seed % 2 == 1, rng.randint(2, 6), rng.randint(1, 3)
    h = harness(Child("a", Fetcher, keyed=keyed, rate_limit=limit, key_rate_limit=each))
    for _ in range(40):
        tenant, priority = rng.choice("xyz"), rng.choice(["low", "normal", "high"])
        ref = h.ref("a", rng.choice("klm") if keyed else None)
        ref.send(rng.choice(["fetch", "flaky", "bulk"]), tenant, rate_key=tenant, priority=priority)
        h.advance(rng.choice([0, 0, 0.3]))
    h.drain()
    rows = began(h)
    assert len(rows) == 40
    assert most_within([at for _, at in rows], 0.99) <= limit
    assert all(most_within([at for name, at in rows if name == tenant], 0.99) <= each for tenant in "xyz")


@pytest.mark.parametrize("how", ["stop", "kill"])
def test_the_limit_holds_across_a_restart(run, how):
    child = Child("a", Fetcher, replicas=2, key_rate_limit=2, rate_period_s=600)
    node = run(child)
    assert all(node.ref("a").call("fetch", "x", rate_key="x") <= time.time() for _ in range(2))
    if how == "kill":
        kill(node.pid)
    else:
        node.stop()
        node = run(child)
    node.ref("a").send("fetch", "x", rate_key="x")
    assert node.ref("a").call("fetch", "y", rate_key="y")
    until(lambda: node.status()["a"].waiting_for)
    assert (node.status()["a"].handled, node.status()["a"].queued) == (3, 1)


class Stalling(Actor):
    @handler
    async def begin(self, stall_s: float) -> float:
        began_at = time.monotonic()
        time.sleep(stall_s)
        return began_at


def test_a_stalled_process_makes_no_burst(run):
    ref = run(Child("a", Stalling, concurrency=20, rate_limit=3, rate_period_s=0.2)).ref("a")
    began = sorted(reply.result(30) for reply in [ref.submit("begin", s) for s in [0.7] + [0] * 9])
    assert min(later - first for first, later in zip(began, began[3:], strict=False)) > 0.19


def test_bad_limits_are_refused(harness):
    with pytest.raises(InvalidSpec, match="rate_limit"):
        Child("a", Fetcher, rate_limit=0)
    with pytest.raises(InvalidSpec, match="rate_period_s is the period of"):
        Child("a", Fetcher, rate_period_s=60)
    with pytest.raises(InvalidMessage, match="rate_key must be"):
        harness(Fetcher).ref("fetcher").send("fetch", "x", rate_key=7)
