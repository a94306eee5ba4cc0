"""A parked message is out of its lane and in no process, until its signal or its time comes."""

from pathlib import Path

import pytest
from support import kill, note, notes, until, wait_for_file

from bulkheads import Actor, CallFailed, Child, Park, Reject, Supervisor, handler, start


class Porter(Actor):
    @handler
    def enter(self, door: str) -> int:
        """The door is a file, and its path is the signal."""
        note(f"{door}.tries", self.ctx.message.id)
        if not Path(door).exists():
            raise Park("the door is shut", until=door)
        return self.ctx.message.attempt

    @handler
    def doze(self, door: str) -> int:
        note(f"{door}.tries", "")
        if len(notes(f"{door}.tries")) < 5:
            raise Park(until=door, after_s=0.01)
        return self.ctx.message.attempt

    @handler
    def dither(self, door: str) -> int:
        if Path(door).exists():
            return 1
        note(f"{door}.decided", "")
        wait_for_file(f"{door}.go")
        raise Park(until=door)

    @handler
    def sign(self, door: str):
        note(f"{door}.tries", "visitor")

    @handler
    def unlock(self, job: tuple[str, bool]):
        self.ctx.wake(job[0])
        if not job[1]:
            raise Reject("the wrong key")

    @handler
    def follow(self, message_id: str) -> str:
        if self.ctx.is_parked(message_id):
            raise Park(until=message_id)
        return "followed"

    @handler(batch_size=10, batch_wait_s=0.01)
    def sift(self, doors: list[str]) -> list[str | Park]:
        return [door if Path(door).exists() else Park(until=door) for door in doors]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    children = [
        Child("porter", Porter),
        Child("other", Porter),
        Child("pool", Porter, replicas=3),
        Child("once", Porter, max_attempts=1),
        Child("fleeting", Porter, durable=False),
    ]
    with start(Supervisor("root", children), state_dir=tmp_path_factory.mktemp("parking")) as node:
        yield node


@pytest.fixture
def door(tmp_path):
    return str(tmp_path / "door")


def parked(node, name, count=1):
    return until(lambda: (status := node.status()[name]).parked == count and status)


def open_up(node, door):
    Path(door).touch()
    return node.wake(door)


@pytest.mark.parametrize("name", ["porter", "pool", "once", "fleeting"])
def test_it_leaves_its_lane_uses_no_attempt_and_is_ignored_by_drain(node, door, name):
    reply = node.ref(name).submit("enter", door)
    node.drain(30)
    status = node.status()[name]
    assert (status.parked, status.queued, status.running) == (1, 1, 0)
    node.ref(name).call("sign", door, timeout_s=30)
    assert node.wake("another signal") == 0
    for _ in range(4):  # more often than max_attempts
        assert node.wake(door) == 1
        node.drain(30)
    assert open_up(node, door) == 1
    assert reply.result(30) == 1
    assert notes(f"{door}.tries").count(reply.message_id) == 6
    assert (node.status()[name].parked, node.status()[name].restarts, node.wake(door)) == (0, 0, 0)


def test_it_rejoins_the_tail_and_its_trace_counts_one_attempt(node, door):
    reply = node.ref("porter").submit("enter", door)
    parked(node, "porter")
    node.pause("porter")
    node.ref("porter").send("sign", door)
    node.flush()
    open_up(node, door)
    node.resume("porter")
    reply.result(30)
    assert notes(f"{door}.tries") == [reply.message_id, "visitor", reply.message_id]
    (span,) = node.trace(reply.message_id)
    assert (span.attempts, [(run.reason, run.free) for run in span.failures]) == (1, [("parked", True)])


def test_after_s_brings_it_back_without_a_signal(node, door):
    assert node.ref("porter").call("doze", door, timeout_s=30) == 1
    assert len(notes(f"{door}.tries")) == 5


def test_a_handlers_wake_reaches_every_mailbox_but_only_if_it_succeeds(node, door):
    replies = [node.ref(name).submit("enter", door) for name in ("porter", "pool")]
    node.drain(30)
    Path(door).touch()
    with pytest.raises(CallFailed):
        node.ref("other").call("unlock", (door, False))
    node.drain(30)
    assert len(notes(f"{door}.tries")) == 2
    node.ref("other").call("unlock", (door, True))
    assert [reply.result(30) for reply in replies] == [1, 1]


@pytest.mark.parametrize("name", ["porter", "pool"])
def test_many_park_again_after_a_false_alarm_and_come_to_rest(node, door, name):
    replies = [node.ref(name).submit("enter", door) for _ in range(60)]
    for _ in range(3):
        node.wake(door)  # the first time, while most have yet to park
        node.drain(30)
        assert node.status()[name].parked == 60
    assert open_up(node, door) == 60
    assert [reply.result(30) for reply in replies] == [1] * 60


@pytest.mark.parametrize("others", [0, 300], ids=["alone", "after-a-flood-of-signals"])
def test_a_wake_that_races_the_parking_is_not_lost(node, door, others):
    reply = node.ref("porter").submit("dither", door)
    until(lambda: notes(f"{door}.decided"))
    for number in range(others):
        node.wake(f"noise-{number}")
    assert open_up(node, door) == 0
    Path(f"{door}.go").touch()
    assert reply.result(30) == 1


def test_it_can_be_cancelled_or_expire(node, door):
    doomed, kept = node.ref("porter").submit("enter", door), node.ref("porter").submit("enter", door)
    parked(node, "porter", 2)
    assert node.cancel(doomed.message_id)
    assert doomed.exception(30).reason == "cancelled"
    brief = node.ref("porter").submit("enter", door, ttl_s=1)
    assert brief.exception(30).reason == "expired"
    assert [run.reason for run in node.trace(brief.message_id)[0].failures] == ["parked"]
    assert node.status()["porter"].parked == open_up(node, door) == kept.result(30) == 1


@pytest.mark.parametrize("ending", ["handled", "cancelled"])
def test_the_end_of_a_parked_message_wakes_those_that_wait_for_its_id(node, door, ending):
    first = node.ref("porter").submit("enter", door)
    parked(node, "porter")
    second = node.ref("other").submit("follow", first.message_id)
    parked(node, "other")
    node.wake(door)
    node.drain(30)
    assert not second.done()
    assert open_up(node, door) if ending == "handled" else node.cancel(first.message_id)
    assert second.result(30) == "followed"


def test_one_item_of_a_batch_parks_alone(node, door, tmp_path):
    shut, ajar = (node.ref("porter").submit("sift", path) for path in (door, str(tmp_path)))
    assert ajar.result(30) == str(tmp_path)
    parked(node, "porter")
    open_up(node, door)
    assert shut.result(30) == door


def test_it_stays_parked_through_kills_and_a_restart(run, door):
    children = Child("porter", Porter), Child("other", Porter)
    node = run(*children)
    first = node.ref("porter").send("enter", door)
    parked(node, "porter")
    second = node.ref("other").send("follow", first)
    timed = node.ref("other").send("enter", f"{door}-2", ttl_s=3600)
    parked(node, "other", 2)
    node.restart("porter")
    kill(old := node.pid)
    until(lambda: node.pid != old)
    node.drain(30)
    assert [node.status()[name].parked for name in ("porter", "other")] == [1, 2]
    node.stop()

    node = run(*children)
    node.drain(30)
    assert [node.status()[name].parked for name in ("porter", "other")] == [1, 2]
    assert notes(f"{door}.tries") == [first]
    assert node.cancel(timed)
    node.pause("porter")
    assert open_up(node, door) == 1
    node.stop()

    node = run(*children)  # the wake was stored too
    node.resume("porter")
    assert (node.result(first, 30), node.result(second, 30)) == (1, "followed")


@pytest.mark.parametrize(
    "terms", [{"until": ""}, {"until": "a\nb"}, {"until": 1}, {"until": "a", "after_s": -1}]
)
def test_wrong_terms_are_refused(terms):
    with pytest.raises(ValueError, match=list(terms)[-1]):
        Park(**terms)
