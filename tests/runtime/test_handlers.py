"""Handlers work as a reader of their class expects, by name and by method."""

import abc
import asyncio
import decimal
import functools
import sys
import textwrap
from collections.abc import AsyncIterator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Annotated, Any, Generic, TypeVar

import pytest
from pydantic import BaseModel, Field

from bulkheads import Actor, CallFailed, Child, Reject, Retry, StartFailed, handler

T = TypeVar("T")
U = TypeVar("U")


class Invoice(BaseModel):
    cents: int


class Page(BaseModel, Generic[T]):
    items: list[T]


def logged(function):
    @functools.wraps(function)
    def wrapper(*args: Any, **options: Any) -> Any:
        return function(*args, **options)

    return wrapper


def careless(function):
    def wrapper(*args, **options):
        return function(*args, **options)

    return wrapper


class Counted:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __get__(self, actor, owner):
        return self if actor is None else functools.partial(self, actor)

    def __call__(self, *args):
        return self.__wrapped__(*args)


def with_session(function):
    @functools.wraps(function)
    def wrapper(self, payload):
        return function(self, payload, "session")

    return wrapper


class Store(Actor, abc.ABC, Generic[T]):
    state: list[T]

    @handler
    def put(self, page: Page[T] | None) -> T:
        self.state += page.items
        return self.state[-1]

    @handler
    @abc.abstractmethod
    def total(self, factor: int) -> int: ...

    @handler
    def describe(self, item: Any) -> str: ...


class Listed(Store[list[U]], Generic[U]):
    def total(self, factor):
        return factor * sum(invoice.cents for row in self.state for invoice in row)


class Invoices(Listed[Invoice]):
    async def describe(self, item: Invoice):
        return repr(item)


def test_generic_bases_and_overrides(harness):
    node = harness(Invoices)
    invoices = node.ref("invoices")
    assert invoices.call(Invoices.put, {"items": [[{"cents": "5"}]]}) == [Invoice(cents=5)]
    node.restart("invoices")
    for kind in ("total", Invoices.total, Store.total):
        assert invoices.call(kind, "2") == 10
    assert invoices.call(Invoices.describe, {"cents": 1}) == "Invoice(cents=1)"
    with pytest.raises(CallFailed, match=r"invalid_payload: payload\.items\[0\]\[0\]"):
        invoices.call("put", {"items": [["junk"]]})


class Decorated(Actor):
    @handler
    @careless
    def inside(self, n: int) -> Invoice:
        return Invoice(cents=n)

    @careless
    @handler
    def outside(self, n: int) -> Invoice:
        return Invoice(cents=n)

    @logged
    @careless
    @handler
    @careless
    @logged
    async def stacked(self, n: int) -> Invoice:
        return Invoice(cents=n)

    @handler
    @functools.cache  # noqa: B019
    def cached(self, n: int) -> Invoice:
        return Invoice(cents=n)

    @Counted
    @handler
    def by_class(self, n: int) -> Invoice:
        return Invoice(cents=n)

    @handler
    @with_session
    def injected(self, n: int, session: str) -> Invoice:
        return Invoice(cents=n)


@pytest.mark.parametrize("kind", ["inside", "outside", "stacked", "cached", "by_class", "injected"])
def test_decorators(harness, kind):
    actor = harness(Decorated).ref("decorated")
    assert (actor.call(kind, "5"), actor.call(getattr(Decorated, kind), "5")) == (
        {"cents": 5},
        Invoice(cents=5),
    )
    with pytest.raises(CallFailed, match="invalid_payload"):
        actor.call(kind, "junk")


class Counter(Actor):
    @handler
    @logged
    def decorated(self, n: int) -> Iterator[int]:
        yield from map(str, range(n))

    @handler
    @careless
    async def awaited(self, n: int) -> AsyncIterator[int]:
        for number in range(n):
            yield number

    @handler
    def returned(self, n: int) -> Iterator[int]:
        return (number for number in range(n))

    @handler
    async def listed(self, n: int) -> Iterable[int]:
        return list(range(n))

    @handler
    def bare(self, n):
        return iter(range(n))


@pytest.mark.parametrize("kind", ["decorated", "awaited", "returned", "listed", "bare"])
def test_generators(harness, kind):
    counter = harness(Counter).ref("counter")
    for each in (kind, getattr(Counter, kind)):
        assert list(counter.stream(each, 3)) == counter.call(each, 3) == [0, 1, 2]


class Search(Actor):
    @handler
    def limit(self, limit: int = Field(default=5, gt=0)) -> int:
        return limit

    @handler
    def annotated(self, limit: Annotated[int, Field(default=5, gt=0)]) -> int:
        return limit

    @handler
    def required(self, limit: int = Field(gt=0)) -> int:
        return limit

    @handler
    def fresh(self, seen: list[int] = Field(default_factory=list)) -> int:  # noqa: B008
        seen.append(1)
        return len(seen)


def test_a_field_gives_a_default_and_rules(harness):
    search = harness(Search).ref("search")
    assert [search.call(kind) for kind in ("limit", "annotated", "fresh", "fresh")] == [5, 5, 1, 1]
    for kind, payload in [("limit", -1), ("annotated", -1), ("required", -1), ("required", None)]:
        with pytest.raises(CallFailed, match="invalid_payload"):
            search.call(kind, payload)


DEFERRED = """
    from typing import TYPE_CHECKING
    from pydantic import BaseModel
    from bulkheads import Actor, handler
    from bulkheads.agents import tool

    if TYPE_CHECKING:
        from nowhere import Client

    class Base[T](Actor):
        client: Client
        state: Shelf

        def __init__(self, client: Client | None = None):
            self.client = client

        @handler
        def put(self: Client, item: T) -> Shelf:
            self.state.items.append(item)
            return self.state

    class Item(BaseModel):
        n: int

    class Shelf(BaseModel):
        items: list[Item] = []

    class Shop(Base[Item]): ...
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are deferred from Python 3.14")
def test_deferred_annotations(run, tmp_path, monkeypatch):
    (tmp_path / "deferred.py").write_text(textwrap.dedent(DEFERRED))
    monkeypatch.syspath_prepend(tmp_path)
    deferred = __import__("deferred")
    shop = run(Child("shop", deferred.Shop, args={"client": None})).ref("shop")
    assert shop.call(deferred.Shop.put, {"n": "1"}) == deferred.Shelf(items=[deferred.Item(n=1)])


class Count(BaseModel):
    total: int
    seeds: list[str] = []


class OnTheClass(Actor):
    state: Count = Count(total=10, seeds=["seed"])

    @handler
    def add(self) -> Count:
        self.state.total += 1
        return self.state


class InInit(OnTheClass):
    def __init__(self):
        self.state = Count(total=10)
        self.state.seeds.append("seed")
        self.began_with = self.state.total


class WithNoDefault(Actor):
    state: Count
    __init__, add = InInit.__init__, OnTheClass.add


@pytest.mark.parametrize("cls", [OnTheClass, InInit, WithNoDefault])
def test_a_first_state_never_replaces_a_stored_one(harness, cls):
    node = harness(Child("a", cls), Child("b", cls))
    assert node.state("a") == node.state("b") == Count(total=10, seeds=["seed"])
    node.ref("a").call("add")
    node.restart("a")
    assert getattr(node.actor("a"), "began_with", 11) == 11
    assert node.ref("a").call(OnTheClass.add) == Count(total=12, seeds=["seed"])
    assert (node.ref("b").call(OnTheClass.add).total, OnTheClass.state.total) == (11, 10)
    node.restart("a", reset_state=True)
    assert node.state("a").total == 10


class Stateless(Actor):
    state: Count


def test_a_state_that_nothing_makes_fails_the_start(harness):
    with pytest.raises(StartFailed, match=r"give `state` a value in the class or in __init__"):
        harness(Stateless)


class Undeclared(Actor):
    def __init__(self):
        self.state = Count(total=1)


def test_a_state_with_no_annotation_fails_the_start(harness):
    with pytest.raises(StartFailed, match=r"Undeclared\.state has no annotation"):
        harness(Undeclared)


class Holding(OnTheClass):
    def __init__(self):
        self.state = first = Count(total=0)
        self.seeds = first.seeds

    @handler
    def sow(self):
        self.seeds.append("seed")


def test_init_may_hold_on_to_the_first_state(harness):
    node = harness(Holding)
    for _ in range(2):
        node.ref("holding").call("sow")
        node.restart("holding")
    assert node.state("holding").seeds == ["seed", "seed"]


class Rounding(Actor):
    def __init__(self):
        decimal.setcontext(decimal.Context(prec=20))

    @handler
    def digits(self) -> int:
        before, decimal.getcontext().prec = decimal.getcontext().prec, 3
        return before


def test_the_decimal_context_is_fresh_too(harness):
    rounding = harness(Rounding).ref("rounding")
    assert [rounding.call("digits") for _ in range(2)] == [20, 20]


TENANT = ContextVar("tenant", default=None)


class Tenants(Actor):
    def __init__(self):
        TENANT.set("nobody")
        self.pool = ThreadPoolExecutor(1)

    @handler
    def plain(self, tenant: str = "") -> str:
        return (tenant and TENANT.set(tenant) and tenant) or TENANT.get()

    @handler(batch_size=2, batch_wait_s=0)
    def batch(self, tenants: list[str]) -> list[str]:
        return [self.plain(tenant) for tenant in tenants]

    @handler
    def pooled(self, tenant: str) -> str:
        return self.pool.submit(self.plain, tenant).result()

    def send(self, way):
        self.ctx.ref("sink").send("take", way)

    def again(self):
        if self.ctx.message.attempt == 1:
            raise Retry(after_s=0)

    @handler
    async def executor(self):
        await asyncio.get_running_loop().run_in_executor(None, self.send, "default")
        await asyncio.get_running_loop().run_in_executor(self.pool, self.send, "own")
        self.again()

    @handler
    def mapped(self):
        list(self.pool.map(self.send, ["default", "own"]))
        self.again()

    @handler
    def own_loop(self):
        asyncio.run(self.executor())

    def on_stop(self):
        self.pool.shutdown()


@pytest.mark.parametrize("kind", ["plain", "batch", "pooled"])
def test_each_message_starts_with_the_context_variables_of_the_start(harness, kind):
    tenants = harness(Tenants).ref("tenants")
    assert [tenants.call(kind, tenant) for tenant in ("ann", "")] == ["ann", "nobody"]


@pytest.mark.parametrize("kind", ["executor", "mapped", "own_loop"])
def test_what_a_thread_pool_sends_for_a_handler_is_sent_once(harness, kind):
    node = harness(Tenants)
    sink = node.stub("sink")
    node.ref("tenants").call(kind)
    node.drain()
    assert sink.payloads() == ["default", "own"]


class Billing(Actor):
    state: list[str]

    @handler(any_kind=True)
    def run(self, order: str) -> str:
        self.state.append(self.ctx.message.kind)
        return self.ctx.message.kind

    @handler
    def relay(self):
        for kind in ("charge", "mail") * 2:
            self.ctx.publish("orders", kind, "42", idempotency_key="order-42")


def test_one_idempotency_key_runs_each_handler_once(harness):
    node, kinds = harness(Child("billing", Billing, subscribe=["orders"])), ["charge", "mail"]
    billing = node.ref("billing")
    assert [billing.call(kind, "42", idempotency_key="order-42") for kind in kinds * 2] == kinds * 2
    assert [node.result(billing.send(kind, "42", idempotency_key="order-42")) for kind in kinds] == kinds
    billing.call("relay")
    node.drain()
    assert node.state("billing") == kinds * 2


class Table(Actor):
    def __init__(self):
        self.batches = []

    @handler(batch_size=4, batch_wait_s=1000)
    def insert(self, rows: list[int]) -> list[int | Retry | Reject]:
        self.batches.append((round(self.ctx.now() - self.ctx.message.sent_at), rows))
        if self.ctx.message.attempt > 1:
            return rows
        if not any(rows):
            raise Retry(after_s=1)
        return [Retry(after_s=row) if row else row for row in rows]


@pytest.mark.parametrize(
    ("rows", "again"),
    [([1, 0, 1, 1], [(1, [1, 1, 1])]), ([0] * 4, [(1, [0] * 4)]), ([1, 1, 9, 1], [(1, [1, 1]), (9, [9, 1])])],
)
def test_retried_items_come_back_in_batches_when_they_are_due(harness, rows, again):
    node = harness(Table)
    replies = [node.ref("table").submit("insert", row) for row in rows]
    assert [reply.result() for reply in replies] == rows
    assert node.actor("table").batches == [(0, rows), *again]


class Prepared(Actor):
    @handler
    def divide(self) -> str:
        decimal.getcontext().prec = 9
        with ThreadPoolExecutor(1, initializer=decimal.setcontext, initargs=[decimal.Context(4)]) as pool:
            return pool.submit(lambda: str(decimal.Decimal(1) / 3)).result()


def test_a_pools_job_has_what_its_initializer_set(harness):
    assert harness(Prepared).ref("prepared").call("divide") == "0.3333"
