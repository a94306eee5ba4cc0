"""`ref.map`: fan out, and join."""

import asyncio
import os
import random
import uuid

import pytest
from pydantic import BaseModel
from support import note, notes, until, wait_for_file

from bulkheads import (
    Actor,
    CallFailed,
    CallTimeout,
    Child,
    InvalidMessage,
    Progress,
    Reject,
    Result,
    Retry,
    Sandbox,
    UnknownActor,
    handler,
)
from bulkheads.supervisor.core.mail import joins
from bulkheads.testing import Harness

CHANCE = random.Random(1)
RUNS = []


class Square(BaseModel):
    value: int


class Pool(Actor):
    @handler
    def square(self, n: int) -> Square:
        if n < 0:
            raise Reject("negative", reason="negative")
        return Square(value=n * n)

    @handler
    def nap(self, duration_s: float) -> float:
        self.ctx.sleep(duration_s)
        return duration_s

    @handler
    def pass_on(self, n: int) -> None:
        self.ctx.forward("boss", "double")

    @handler(batch_size=10)
    def negate(self, numbers: list[int]) -> list[int]:
        return [-n for n in numbers]

    @handler
    def mended(self, n: int) -> int:
        RUNS.append(n)
        if RUNS.count(n) <= n:
            raise Reject("not yet")
        return n

    @handler
    def blob(self, size: int) -> bytes:
        return bytes(size)

    @handler
    def tally(self, job: tuple[int, str]) -> int:
        wait_for_file(f"{job[1]}/gate{job[0] // 100}")
        self.ctx.ref("boss").send("keep", job[0])
        return job[0]


class Boss(Actor):
    state: list[object]

    @handler
    def double(self, n: int) -> int:
        return 2 * n

    @handler
    def keep(self, value: object) -> None:
        self.state.append(value)

    @handler
    def total(self, results: list[Result[Square]]) -> None:
        self.state.append(
            (self.ctx.message.parent_id, [r.value.value if r.ok else r.reason for r in results])
        )

    @handler
    def twice(self, numbers: list[int]) -> list[int]:
        first = self.ctx.ref("pool").map(Pool.square, numbers)
        return [r.value.value for r in self.ctx.ref("pool").map(Pool.square, [r.value.value for r in first])]

    @handler
    async def both(self, n: int) -> list[object]:
        pool = self.ctx.ref("pool")
        naps, own = await asyncio.gather(pool.amap("nap", [n, 1]), self.ctx.ref("boss").amap("double", [n]))
        return [r.value for r in naps + own]

    @handler
    def naps(self, durations: list[float]) -> list[float]:
        return [r.value for r in self.ctx.ref("pool").map("nap", durations)]

    @handler
    def unsteady(self) -> None:
        self.ctx.ref("pool").map("square", [uuid.uuid4().int % 10**9])

    @handler
    async def shuffled(self, is_steady: bool) -> list[int]:
        async def one(n):
            await asyncio.sleep(CHANCE.random())
            (result,) = await self.ctx.ref("pool").amap(
                Pool.square, [n if is_steady else CHANCE.randrange(10**9)]
            )
            return result.value.value

        return await asyncio.gather(*map(one, range(6)))

    @handler(max_attempts=3)
    def strict(self, numbers: list[int]) -> list[int]:
        results = self.ctx.ref("pool").map("mended", numbers)
        if not all(result.ok for result in results):
            raise Retry("an item failed")
        return [result.value for result in results]

    @handler(reject_on=CallTimeout)
    def hurried(self) -> None:
        self.ctx.ref("pool").map("nap", [500] * 4, timeout_s=10)

    @handler(max_attempts=1)
    def once(self) -> None:
        self.ctx.ref("pool").map("square", [1])

    @handler
    def hand_over(self, fails: bool) -> None:
        self.ctx.ref("pool").map("square", [2], then=("boss", "total"))
        if fails:
            raise Reject("no")

    @handler
    def tallies(self, folder: str) -> list[int]:
        note(f"{folder}/runs", str(os.getpid()))
        return [r.value for r in self.ctx.ref("pool").map("tally", [(n, folder) for n in range(300)])]

    @handler
    def confined(self, name: str) -> list[object]:
        return [r.value for r in self.ctx.ref(name).map("negate", [1, 2])]


def tree():
    return Child("pool", Pool, replicas=2), Child("boss", Boss)


@pytest.fixture
def h():
    with Harness(*tree()) as harness:
        yield harness
        assert_settled(harness)


def assert_settled(node):
    node.drain()
    stats = node.stats()
    assert (stats.queued, stats.accepted) == (0, stats.handled + stats.dead + stats.cancelled)
    with node.history._reading() as db:
        assert db.execute("SELECT name FROM steps WHERE id NOT IN (SELECT id FROM dead)").fetchall() == []


def test_results_come_in_order_with_their_types_and_each_failure_apart(h):
    results = h.ref("pool").map(Pool.square, iter([3, -1, "x", 4]))
    assert [(r.ok, r.value, r.reason) for r in results] == [
        (True, Square(value=9), None),
        (False, None, "negative"),
        (False, None, "invalid_payload"),
        (True, Square(value=16), None),
    ]
    assert {letter.id for letter in h.dead_letters()} == {r.correlation_id for r in results[1:3]}
    assert [r.value for r in h.ref("pool").map("nap", [5, 1, 0])] == [5, 1, 0]
    assert [r.value for r in asyncio.run(h.ref("pool").amap("square", [2]))] == [{"value": 4}]
    assert h.ref("pool").map("square", []) == []


def test_items_may_be_forwarded_or_batched(h):
    assert [r.value for r in h.ref("pool").map("pass_on", range(3))] == [0, 2, 4]
    assert [r.value for r in h.ref("pool").map("negate", range(25))] == [-n for n in range(25)]


def test_it_has_progress_and_its_results_can_be_read_later(h):
    map_id = h.ref("pool").map("nap", [10, 10, 10, 50], wait=False)
    h.advance(25)
    assert (h.info(map_id).state, h.info(map_id).progress) == ("running", Progress(3, 4))
    for _ in range(2):
        assert [r.value for r in h.result(map_id)] == [10, 10, 10, 50]
    assert (h.info(map_id).state, h.info(map_id).progress) == ("handled", Progress(4, 4))
    assert [len(root.children) for root in h.trace(map_id)] == [4]
    assert [r.value for r in h.result(h.replay(map_id).id)] == [10, 10, 10, 50]


def test_a_repeat_of_its_key_runs_nothing_again(h):
    first = h.ref("pool").map("square", [1, 2], idempotency_key="k")
    assert h.ref("pool").map("square", [1, 2], idempotency_key="k") == first
    assert h.ref("pool").call("square", 3, idempotency_key="k") == {"value": 9}
    assert h.status()["pool"].handled == 3


def test_then_sends_the_list_on_and_from_a_handler_commits_with_it(h):
    map_id = h.ref("pool").map("square", [2, -1], then=("boss", Boss.total))
    h.drain()
    h.ref("boss").send("hand_over", True)
    h.ref("boss").send("hand_over", False)
    (parent, first), (_, second) = h.state("boss")
    assert (parent, first, second) == (map_id, [4, "negative"], [4])


def test_a_handler_waits_in_no_process_and_each_map_runs_once(h):
    reply = h.ref("boss").submit("naps", [10, 100])
    h.advance(20)
    info = h.info(reply.message_id)
    assert (info.state, info.progress, h.ref("boss").call("double", 4)) == ("parked", Progress(1, 2), 8)
    assert reply.result() == [10, 100]
    assert h.ref("boss").call("twice", [2, 3]) == [16, 81]
    assert h.ref("boss").call("both", 5) == [5, 1, 10]
    assert h.status()["pool"].handled == 8


def test_items_that_change_between_runs_are_never_matched_with_the_old_results(h):
    with pytest.raises(CallFailed, match=r"items_changed.*ctx\.step"):
        h.ref("boss").call("unsteady")


def test_the_maps_of_tasks_may_come_in_any_order_and_each_runs_once(h):
    assert h.ref("boss").call("shuffled", True) == [0, 1, 4, 9, 16, 25]
    h.advance(10)
    assert h.status()["pool"].handled == 6
    with pytest.raises(CallFailed, match="items_changed"):
        h.ref("boss").call("shuffled", False)


def test_a_new_attempt_sends_again_only_the_items_that_failed(h):
    RUNS.clear()
    message_id = h.ref("boss").send("strict", [0, 1, 4])
    h.drain()
    assert (h.info(message_id).reason, sorted(RUNS)) == ("retries_exhausted", [0, 1, 1, 4, 4, 4])
    h.retry_dead_letter(message_id)
    assert (h.result(message_id), len(RUNS)) == ([0, 1, 4], 8)


def test_a_handlers_wait_can_time_out_and_its_map_ends_with_its_message(h):
    began = h.now()
    with pytest.raises(CallFailed, match="CallTimeout"):
        h.ref("boss").call("hurried")
    h.advance(5)
    assert (round(h.now() - began), h.count(actor="pool", state="cancelled")) == (15, 5)


def test_a_handler_that_may_run_only_once_cannot_wait_for_one(h):
    with pytest.raises(CallFailed, match="then="):
        h.ref("boss").call("once")
    assert h.count(actor="pool") == 0


@pytest.mark.parametrize("is_from_handler", [False, True])
def test_a_cancel_reaches_every_item(h, is_from_handler):
    durations = [1, 500, 500, 500]
    if is_from_handler:
        message_id = h.ref("boss").send("naps", durations)
    else:
        message_id = h.ref("pool").map("nap", durations, then=("boss", "keep"))
    h.advance(5)
    assert h.cancel(message_id)
    h.advance(5)
    with pytest.raises(CallFailed, match="cancelled"):
        h.result(message_id)
    assert (h.count(actor="pool", state="handled"), h.status()["pool"].running, h.state("boss")) == (1, 0, [])


def test_its_options_are_its_items(h):
    began = h.now()
    map_id = h.ref("pool").map("nap", [50] * 3, wait=False, delay_s=100, ttl_s=120)
    assert h.info(map_id).state == "delayed"
    assert [r.reason for r in h.result(map_id)] == [None, None, "expired"]
    assert round(h.now() - began) == 150


def test_it_waits_for_a_stopped_child_unless_its_caller_is_waiting(h):
    h.terminate_child("pool")
    map_id = h.ref("pool").map("square", [2], wait=False)
    with pytest.raises(CallFailed, match="actor_stopped"):
        h.ref("pool").map("square", [2])
    h.restart_child("pool")
    assert h.result(map_id)[0].ok


def test_one_for_an_unknown_actor_is_one_dead_letter_that_can_be_retried(h):
    with pytest.raises(UnknownActor):
        h.ref("late").map("square", [1])
    map_id = h.ref("late").map("square", [1, 2], then=("boss", "total"))
    assert [(letter.id, letter.payload) for letter in h.dead_letters()] == [(map_id, [1, 2])]
    h.start_child(h._root, Child("late", Pool))
    h.retry_dead_letter(map_id)
    assert h.state("boss") == [(map_id, [1, 4])]


def test_results_past_the_limit_are_left_to_be_read_singly(h, monkeypatch):
    monkeypatch.setattr(joins, "MAX_PAYLOAD_BYTES", 2500)
    results = h.ref("pool").map("blob", [1000] * 3)
    (left,) = [r for r in results if not r.ok]
    assert (left.reason, h.result(left.correlation_id)) == ("too_large", bytes(1000))


@pytest.mark.parametrize(
    ("items", "options", "complaint"),
    [
        ("abc", {}, "not a str"),
        ({"a": 1}, {}, "not a dict"),
        ([1, object()], {}, r"items\[1\]"),
        (iter(int, 1), {}, "100,000 items"),
        ([1], {"reply_to": "boss"}, "give then="),
        ([1], {"wait": False, "timeout_s": 1}, "give ttl_s"),
    ],
)
def test_a_wrong_one_sends_nothing(h, items, options, complaint):
    with pytest.raises((InvalidMessage, TypeError), match=complaint):
        h.ref("pool").map("square", items, **options)
    assert h.stats().accepted == 0


@pytest.mark.slow
@pytest.mark.parametrize("is_from_handler", [False, True])
def test_each_item_counts_once_through_kills_and_a_stop(run, tmp_path, is_from_handler):
    children = Child("pool", Pool, replicas=2, max_attempts=20, shutdown_s=0.1), Child("boss", Boss)
    node, chance = run(*children), random.Random(1)
    if is_from_handler:
        message_id = node.ref("boss").send("tallies", str(tmp_path))
    else:
        message_id = node.ref("pool").map("tally", [(n, str(tmp_path)) for n in range(300)], wait=False)
    for third in range(3):
        until(lambda node=node: node.status()["pool"].running)
        (tmp_path / f"gate{third}").touch()
        node.inject_fault("kill", "pool", chance.randrange(2))
        node.inject_fault("kill_supervisor")
        if third == 0:
            until(lambda node=node: (progress := node.info(message_id).progress) and progress.done >= 90)
            node.stop()
            node = run(*children)
            assert 90 <= node.info(message_id).progress.done <= 100
    results = node.result(message_id, 60)
    assert (results if is_from_handler else [r.value for r in results]) == list(range(300))
    assert_settled(node)
    assert sorted(node.history.state("boss")) == list(range(300))
    assert not is_from_handler or len(notes(tmp_path / "runs")) >= 2


def test_items_that_are_not_durable_cost_their_waiting_handler_an_attempt_when_they_are_lost(run):
    node = run(Child("pool", Pool, durable=False), Child("boss", Boss, max_attempts=2))
    node.pause("pool")
    reply = node.ref("boss").submit("naps", [0])
    until(lambda: node.info(reply.message_id).state == "parked")
    node.inject_fault("kill_supervisor")
    until(lambda: any("not durable" in each.error for each in node.trace(reply.message_id)[0].failures))
    node.resume("pool")
    assert reply.result(30) == [0]


@pytest.mark.slow
def test_a_sandbox_may_map_only_over_those_that_it_lists(run):
    boss = Child("boss", Boss, sandbox=Sandbox(recipients=["pool"]))
    node = run(Child("pool", Pool), Child("secret", Pool), boss)
    assert node.ref("boss").call("confined", "pool") == [-1, -2]
    with pytest.raises(CallFailed, match="forbidden"):
        node.ref("boss").call("confined", "secret")
    assert node.status()["secret"].handled == 0
