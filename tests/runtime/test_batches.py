import os

import pytest
from support import note, notes

from bulkheads import Actor, Child, InvalidSpec, Reject, Retry, Supervisor, handler, start


class Loader(Actor):
    def __init__(self, log: str):
        self.log = log

    @handler(batch_size=4, batch_wait_s=1000)
    def by_size(self, items: list[int]) -> list[int | Reject | Retry]:
        note(self.log, items)
        if 13 in items:
            os.abort()
        if 14 in items:
            raise ValueError("unlucky")
        if 15 in items:
            raise Reject("unlucky")
        attempts = [message.attempt for message in self.ctx.messages]
        return [
            Reject("negative") if item < 0 else Retry(after_s=0) if (item, attempt) == (7, 1) else item * 10
            for item, attempt in zip(items, attempts, strict=True)
        ]

    @handler(batch_size=1000, batch_wait_s=0.05)
    async def by_time(self, items: list[str]):
        note(self.log, items)

    @handler
    def other(self):
        note(self.log, "other")


class NotAList(Actor):
    @handler(batch_size=2)
    def load(self, item: int): ...


@pytest.fixture
def log(tmp_path):
    return str(tmp_path / "log")


@pytest.fixture
def node(run, log):
    return run(Child("loader", Loader, args={"log": log}, retry_backoff_s=0))


def outcomes(node, items):
    replies = [node.ref("loader").submit("by_size", item) for item in items]
    return [reply.exception(30).reason if reply.exception(30) else reply.result() for reply in replies]


def test_a_batch_goes_when_it_is_full(node, log):
    assert outcomes(node, range(6, -2, -1))[:7] == [60, 50, 40, 30, 20, 10, 0]
    assert notes(log) == ["[6, 5, 4, 3]", "[2, 1, 0, -1]"]


def test_a_batch_goes_when_its_time_is_up(node, log):
    node.pause("loader")
    replies = [node.ref("loader").submit("by_time", text) for text in "ab"]
    node.resume("loader")
    assert ([reply.result(30) for reply in replies], notes(log)) == ([None, None], ["['a', 'b']"])


def test_another_kind_sends_the_batch_before_it(node, log):
    node.ref("loader").send("by_size", 1)
    node.ref("loader").call("other")
    assert notes(log) == ["[1]", "other"]


def test_each_item_has_its_own_result_or_failure(node):
    assert outcomes(node, [1, -1, "x", 7]) == [10, "rejected", "invalid_payload", 70]
    assert [letter.payload for letter in node.dead_letters()] == [-1, "x"]


@pytest.mark.parametrize(("poison", "reason"), [(13, "crashed"), (14, "crashed"), (15, "rejected")])
def test_an_item_that_fells_its_batch_is_dead_lettered_alone(node, poison, reason):
    assert outcomes(node, [1, 2, poison, 3]) == [10, 20, reason, 30]
    assert [letter.payload for letter in node.dead_letters()] == [poison]


def test_a_batch_handler_must_take_a_list():
    with pytest.raises(InvalidSpec, match="takes a list"):
        start(Supervisor("root", [Child("a", NotAList)]))
