"""`@middleware`."""

import asyncio
from collections.abc import Iterator
from contextvars import ContextVar

import pytest

from bulkheads import Actor, CallFailed, Child, InvalidSpec, Park, Reject, handler, middleware
from bulkheads.testing import Harness

SEEN = []
tenant = ContextVar("tenant", default=None)


class Outer:
    @middleware
    def outer(self, payload):
        SEEN.append("in")
        try:
            yield
        except BaseException as error:
            SEEN.append(error)
            raise
        SEEN.append("commit")


class Tenant:
    @middleware
    def choose(self, payload):
        if payload == "skipped":
            return
        if payload == "barred":
            raise Reject("barred")
        tenant.set(payload)
        try:
            yield
        except KeyError:
            pass
        except ValueError as error:
            raise Reject("translated") from error
        if payload == "late":
            raise Reject("its commit failed")


class Jobs(Outer, Tenant, Actor):
    state: int

    @handler
    def plain(self, text: str) -> str:
        self.state += 1
        self.ctx.ref("sink").send("take")
        return self.act(text)

    @handler
    async def awaited(self, text: str) -> str:
        await asyncio.sleep(0)
        return self.plain(text)

    @handler
    def items(self, text: str) -> Iterator[str]:
        yield self.plain(text)

    @handler(batch_size=3, max_attempts=2)
    def batch(self, texts: list[str]) -> list[list[str]]:
        return [tenant.get()] * len(texts)

    def act(self, text):
        SEEN.append("run")
        if text in ("swallowed", "translated"):
            raise (KeyError if text == "swallowed" else ValueError)(text)
        if text == "park":
            raise Park(until="never")
        return 1 if text == "wrong" else tenant.get()


@pytest.fixture(params=[{}, {"concurrency": 2}], ids=["alone", "shared"])
def h(request):
    SEEN.clear()
    with Harness(Child("jobs", Jobs, keyed=True, max_attempts=1, **request.param)) as harness:
        harness.sink = harness.stub("sink")
        yield harness


KINDS = pytest.mark.parametrize("kind", ["plain", "awaited", "items"])


@KINDS
def test_it_runs_around_the_whole_handler_in_its_context(h, kind):
    assert h.ref("jobs", "k").call(kind, "acme") in ("acme", ["acme"])
    assert (SEEN, h.state("jobs", "k")) == (["in", "run", "commit"], 1)


@KINDS
@pytest.mark.parametrize(
    ("text", "reason", "raised"),
    [
        ("barred", "rejected", "Reject"),
        ("late", "rejected", "Reject"),
        ("translated", "rejected", "Reject"),
        ("swallowed", "crashed", "KeyError"),
        ("wrong", "invalid_reply", "SchemaError"),
    ],
)
def test_every_failure_reaches_the_outer_layer_and_commits_nothing(h, kind, text, reason, raised):
    with pytest.raises(CallFailed) as caught:
        h.ref("jobs", "k").call(kind, text)
    assert (caught.value.reason, type(SEEN[-1]).__name__) == (reason, raised)
    assert (h.state("jobs", "k"), h.sink.received) == (0, [])


def test_one_that_does_not_yield_is_named(h):
    with pytest.raises(CallFailed, match=r"Tenant\.choose must yield once"):
        h.ref("jobs", "k").call("plain", "skipped")


def test_it_sees_a_park_and_a_batch(h):
    message_id = h.ref("jobs", "k").send("plain", "park")
    assert (h.info(message_id).state, type(SEEN[-1])) == ("parked", Park)
    assert [r.value for r in h.ref("jobs", "k").map("batch", "a b c".split())] == [["a", "b", "c"]] * 3


class Awaiting(Outer, Actor):
    outer = None

    @middleware
    async def session(self, payload):
        await asyncio.sleep(1)
        tenant.set("async")
        try:
            yield
        finally:
            await asyncio.sleep(0)
            SEEN.append("closed")

    @handler(timeout_s=5, max_attempts=1)
    async def work(self, duration_s: float) -> str:
        await asyncio.sleep(duration_s)
        return tenant.get()


@pytest.mark.parametrize("concurrency", [1, 2])
def test_an_async_one_cleans_up_at_a_deadline_and_a_subclass_can_drop_one(concurrency):
    SEEN.clear()
    with Harness(Child("a", Awaiting, concurrency=concurrency)) as h:
        assert h.ref("a").call("work", 0) == "async"
        with pytest.raises(CallFailed, match="timeout"):
            h.ref("a").call("work", 10)
    assert SEEN == ["closed"] * 2


class Mixed(Awaiting):
    @handler
    def plain(self) -> None:
        pass


def test_mistakes_are_refused_with_their_mends():
    with pytest.raises(InvalidSpec, match="'plain' is not"):
        Harness(Mixed)
    with pytest.raises(InvalidSpec, match="one `yield`"):
        middleware(lambda self, payload: None)
    with pytest.raises(InvalidSpec, match=r"\(self, payload\)"):
        middleware(lambda self: (yield))
