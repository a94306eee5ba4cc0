"""Everyday use: handlers, calls, validation, priorities and pools."""

import asyncio
import enum
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import pytest
from pydantic import BaseModel, HttpUrl
from support import note, notes, until, wait_for_file

from bulkheads import (
    Actor,
    CallFailed,
    CallTimeout,
    Child,
    InvalidMessage,
    Supervisor,
    UnknownActor,
    astart,
    connect,
    handler,
    start,
)


class Colour(enum.Enum):
    RED = "red"


class Line(BaseModel):
    sku: str
    colour: Colour


class Order(BaseModel):
    lines: list[Line]
    placed: datetime
    link: HttpUrl


@dataclass
class Point:
    x: int
    y: int


class Shop(Actor):
    def __init__(self, origin: Point | None = None):
        self.origin = origin
        self.seen = []

    @handler
    def echo(self, value: Any) -> Any:
        return value

    @handler
    def order(self, order: Order) -> Order:
        assert isinstance(order.lines[0], Line)
        return order

    @handler
    async def double(self, number: int) -> int:
        await asyncio.sleep(0)
        return number * 2

    @handler
    def greet(self, name: str = "world") -> str:
        return f"hello {name}"

    @handler
    def pid(self) -> int:
        return os.getpid()

    @handler
    def lie(self) -> int:
        return "not a number"

    @handler
    def fail(self):
        raise KeyError(f"attempt {self.ctx.message.attempt} after {self.ctx.message.last_error}")

    @handler
    def where(self) -> Point:
        return Point(self.origin.x, self.origin.y)

    @handler
    def about(self) -> Any:
        return self.ctx.message

    @handler
    def hold(self, gate: str):
        note(f"{gate}.held", os.getpid())
        wait_for_file(gate)

    @handler
    def record(self, item: Any) -> list[Any]:
        self.seen.append(item)
        return self.seen[-10:]

    @handler
    def count(self) -> int:
        return len(self.seen)

    @handler
    async def background(self, path: str):
        async def later():
            await asyncio.sleep(0.01)
            note(path, await self.ctx.ref("other").acall("double", 4))

        self.task = asyncio.create_task(later())


@pytest.fixture(scope="module")
def node():
    children = [
        Child("shop", Shop, args={"origin": Point(1, 2)}, retry_backoff_s=0),
        Child("other", Shop),
        Child("exec", Shop, start_method="exec"),
        Child("pool", Shop, replicas=3),
    ]
    with start(Supervisor("root", children)) as started:
        yield started


@pytest.mark.slow
def test_each_actor_has_a_process_of_its_own(node):
    pids = {node.ref(name).call("pid") for name in ("shop", "other", "exec")}
    assert len(pids | {os.getpid(), node.pid}) == 5


def test_a_call_by_method_rebuilds_the_reply_and_one_by_name_gives_plain_data(node):
    placed = datetime(2026, 1, 2, tzinfo=UTC)
    order = Order(lines=[Line(sku="a", colour=Colour.RED)], placed=placed, link="https://example.org/a")
    assert node.ref("shop").call(Shop.order, order) == order
    plain = {"lines": [{"sku": "a", "colour": "red"}], "placed": placed, "link": "https://example.org/a"}
    assert node.ref("shop").call("order", order) == plain


def test_arguments_keep_their_classes(node):
    assert node.ref("shop").call(Shop.where) == Point(1, 2)


def test_async_handlers_and_default_payloads(node):
    assert node.ref("shop").call(Shop.double, 21) == 42
    assert node.ref("shop").call("greet") == "hello world"


def test_background_tasks_run_while_the_actor_idles(node, tmp_path):
    node.ref("shop").call("background", str(tmp_path / "out"))
    assert until(lambda: notes(tmp_path / "out")) == ["8"]


@pytest.mark.parametrize(
    ("kind", "payload", "reason", "hint"),
    [
        ("double", "many", "invalid_payload", "valid integer"),
        ("pid", 1, "invalid_payload", "takes no payload"),
        ("order", {"lines": [{"sku": 1}]}, "invalid_payload", "payload.lines[0].sku"),
        ("duoble", 1, "no_handler", "Did you mean 'double'?"),
        ("lie", None, "invalid_reply", "reply"),
    ],
)
def test_a_bad_message_is_a_dead_letter_and_no_crash(node, kind, payload, reason, hint):
    shop = node.ref("shop")
    pid = shop.call("pid")
    with pytest.raises(CallFailed) as failed:
        shop.call(kind, payload)
    assert (failed.value.reason, hint in str(failed.value)) == (reason, True)
    assert node.history.dead_letter(failed.value.message_id).payload == payload
    assert shop.call("pid") == pid


def test_a_crash_is_retried_then_dead_lettered_with_its_traceback(node):
    with pytest.raises(CallFailed, match="attempt 3 after KeyError") as failed:
        node.ref("shop").call("fail")
    letter = node.history.dead_letter(failed.value.message_id)
    assert (letter.reason, letter.attempts, failed.value.remote_type) == ("crashed", 3, "KeyError")
    assert "in fail" in letter.traceback
    assert "runner.py" not in letter.traceback


def test_an_unknown_actor_names_the_nearest(node):
    with pytest.raises(UnknownActor, match="Did you mean 'shop'"):
        node.ref("shoo").call("pid")


@pytest.mark.parametrize(
    ("options", "hint"),
    [
        ({"priority": "hihg"}, "Did you mean 'high'"),
        ({"delay_s": -1}, "delay_s=-1"),
        ({"ttl_s": float("nan")}, "ttl_s=nan"),
        ({"idempotency_key": ""}, "idempotency_key"),
        ({"payload": {"rows": [1, {"lock": threading.Lock()}]}}, r"payload\['rows'\]\[1\]\['lock'\]"),
    ],
)
def test_a_bad_send_is_refused_in_the_sender(node, options, hint):
    with pytest.raises(InvalidMessage, match=hint):
        node.ref("shop").send("echo", **options)


@pytest.mark.slow
def test_a_payload_of_64_mib_travels(node):
    data = os.urandom(2**20) * 64
    assert node.ref("other").call("echo", data) == data


def test_the_envelope(node):
    reply = node.ref("shop").submit("about", priority="high")
    message = reply.result(30)
    assert message["id"] == message["trace_id"] == reply.message_id
    wanted = {"recipient": "shop", "kind": "about", "priority": "high", "attempt": 1, "version": 1}
    assert wanted.items() <= message.items()


def test_urgent_mail_overtakes(node, tmp_path):
    other, gate = node.ref("other"), tmp_path / "gate"
    other.send("hold", str(gate))
    until(lambda: notes(f"{gate}.held") and node.status()["other"].running == 1)
    node.pause("other")
    for priority in ("low", "normal", "urgent", "high"):
        other.send("record", priority, priority=priority)
    node.resume("other")
    gate.touch()
    assert other.call("record", "end", priority="low")[-5:] == ["urgent", "high", "normal", "low", "end"]


def test_replicas_work_side_by_side(node, tmp_path):
    gate = tmp_path / "gate"
    replies = [node.ref("pool").submit("hold", str(gate)) for _ in range(3)]
    until(lambda: len(notes(f"{gate}.held")) == 3)
    gate.touch()
    assert [reply.result(30) for reply in replies] == [None] * 3
    assert sorted(map(int, notes(f"{gate}.held"))) == sorted(node.status()["pool"].pids)


def test_every_way_to_wait_can_time_out(node, tmp_path):
    pool, gate = node.ref("pool"), tmp_path / "gate"
    with pytest.raises(CallTimeout):
        pool.call("hold", str(gate), timeout_s=0.05)
    with pytest.raises(CallTimeout):
        pool.submit("hold", str(gate), timeout_s=0.05).result(30)
    with pytest.raises(CallTimeout):
        asyncio.run(pool.acall("hold", str(gate), timeout_s=0.05))
    with pytest.raises(CallTimeout):
        node.drain(0.05)
    gate.touch()
    node.drain(30)


def test_a_flood_arrives_whole(node):
    ref = node.ref("exec")
    for number in range(30_000):
        ref.send("record", number)
    assert ref.call("record", "end")[-3:] == [29_998, 29_999, "end"]
    assert ref.call("count") == 30_001


def test_threads_share_a_handle(node):
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(lambda n: node.ref("shop").call("double", n), range(400))) == [
            *range(0, 800, 2)
        ]


def test_leaving_a_joined_node_does_not_stop_it(node):
    with connect(node.state_dir) as guest:
        assert (guest.ref("shop").call("double", 1), guest.pid) == (2, node.pid)
    assert node.ref("shop").call("double", 2) == 4


def test_async_twins():
    async def use():
        async with await astart(Supervisor("root", [Child("shop", Shop)])) as node:
            await node.ref("shop").asend("record", 1)
            await node.adrain()
            doubled = await asyncio.gather(*(node.ref("shop").acall(Shop.double, n) for n in range(50)))
            return node, doubled, (await node.astatus())["shop"].handled

    node, doubled, handled = asyncio.run(use())
    assert (doubled, handled, node.alive) == ([*range(0, 100, 2)], 51, False)
