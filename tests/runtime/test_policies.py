"""What a handler may say of its own attempts, waits, deadline and exceptions, and mail with no order."""

import asyncio
import ctypes
import errno
import itertools
import pickle
import time

import pytest

from bulkheads import Actor, CallFailed, Child, InvalidSpec, Park, Reject, Sandbox, StartFailed, handler
from bulkheads.testing import Harness

RUNS = []


class HttpError(Exception):
    def __init__(self):
        super().__init__("teapot")
        self.status_code, self.details, self.reason = 418, {"retry": [1, 2]}, "mine"
        self.response, self._secret, self.body, self.huge = object(), "s", "x" * 9000, 2**80

    @property
    def lazy(self):
        raise AssertionError


ERRORS = {
    "down": ConnectionResetError(errno.ECONNRESET, "reset"),
    "missing": FileNotFoundError(errno.ENOENT, "no such file", "a.txt"),
    "value": ValueError("bad"),
    "other": KeyError("k"),
    "http": HttpError(),
}


class Jobs(Actor):
    def fail(self, name):
        RUNS.append((self.ctx.message.id, self.ctx.now()))
        raise ERRORS[name].with_traceback(None)

    @handler
    def plain(self, name: str) -> None:
        self.fail(name)

    @handler(
        max_attempts=6,
        retry_backoff_s=10,
        max_retry_backoff_s=50,
        retry_on=OSError,
        reject_on=[ValueError, FileNotFoundError],
    )
    def sorted(self, name: str) -> None:
        self.fail(name)

    @handler(max_attempts=2, retry_backoff_s=100, retry_jitter=0.5, retry_on=Exception)
    def jittered(self) -> None:
        self.fail("down")

    @handler(reject_on=ValueError, retry_on=OSError)
    async def grouped(self, names: list[str]) -> None:
        raise ExceptionGroup("several", [ERRORS[name] for name in names])

    @handler(batch_size=5, reject_on=ValueError)
    def batch(self, numbers: list[int]) -> list[int]:
        return [int("x") if n < 0 else n for n in numbers]

    @handler(reject_on=RuntimeError)
    def wrapped(self) -> str:
        try:
            self.ctx.step("once", lambda: None) if self.ctx.has_step("once") else self.park()
        except Park as park:
            raise RuntimeError("as a framework would") from park
        return "woken"

    def park(self):
        self.ctx.step("once", lambda: None)
        raise Park(until="never", after_s=1)

    @handler(timeout_s=5, max_attempts=1)
    async def brief(self, duration_s: float) -> float:
        left_s = self.ctx.time_left_s
        await asyncio.sleep(duration_s)
        return left_s

    @handler(timeout_s=None)
    async def endless(self, duration_s: float) -> None:
        await asyncio.sleep(duration_s)

    @handler
    def echo(self, value: object) -> object:
        return value

    @handler
    def nested(self) -> None:
        self.ctx.ref("inner").call("plain", "http")

    @handler
    async def forgetful(self) -> str:
        return asyncio.ensure_future(asyncio.sleep(0, "text"))

    @handler
    async def forgetful_untyped(self):
        return {"answer": asyncio.ensure_future(asyncio.sleep(0, "text"))}


def failure(ref, *args):
    with pytest.raises(CallFailed) as caught:
        ref.call(*args)
    return caught.value


@pytest.fixture(params=[{}, {"concurrency": 4}], ids=["alone", "shared"])
def h(request):
    RUNS.clear()
    with Harness(Child("jobs", Jobs, handler_timeout_s=60, **request.param), Child("inner", Jobs)) as harness:
        yield harness


def test_attempts_and_backoff_are_the_handlers_own_and_a_listed_error_is_no_crash(h):
    error = failure(h.ref("jobs"), "sorted", "down")
    assert (error.reason, error.remote_type) == ("retries_exhausted", "ConnectionResetError")
    assert [round(b[1] - a[1]) for a, b in itertools.pairwise(RUNS)] == [10, 20, 40, 50, 50]
    assert "self.fail(name)" in error.remote_traceback and h.events(kind="crashed") == []
    RUNS.clear()
    assert (failure(h.ref("jobs"), "plain", "down").reason, len(RUNS)) == ("crashed", 3)


@pytest.mark.parametrize(
    ("name", "reason", "runs"),
    [("value", "rejected", 1), ("missing", "rejected", 1), ("other", "crashed", 6)],
)
def test_the_nearest_listed_class_decides(h, name, reason, runs):
    assert (failure(h.ref("jobs"), "sorted", name).reason, len(RUNS)) == (reason, runs)


def test_groups_batches_and_hidden_parks(h):
    groups = (["down"], ["down", "value"], ["down", "other"])
    reasons = [failure(h.ref("jobs"), "grouped", names).reason for names in groups]
    assert reasons == ["retries_exhausted", "rejected", "crashed"]
    assert [r.reason for r in h.ref("jobs").map("batch", [1, -1, 2])] == [None, "rejected", None]
    assert h.ref("jobs").call("wrapped") == "woken"


def test_a_deadline_may_be_shorter_or_longer_than_the_childs(h):
    assert 4 < h.ref("jobs").call("brief", 4) < 5
    error = failure(h.ref("jobs"), "brief", 6)
    assert (error.reason, "its own timeout_s=5" in str(error)) == ("timeout", True)
    assert h.ref("jobs").call("endless", 1000) is None


@pytest.mark.parametrize("options", [{}, {"keyed": True}, {"keyed": True, "concurrency": 3}], ids=str)
def test_with_no_order_a_retry_holds_nothing_up_and_jitter_spreads_the_waits(options):
    RUNS.clear()
    with Harness(Child("jobs", Jobs, ordered=False, **options), Child("ordered", Jobs)) as h:
        jobs, began = h.ref("jobs", "k" if options else None), h.now()
        ids = [jobs.send("jittered") for _ in range(8)]
        assert jobs.call("echo", 1) == 1 and h.now() - began < 1
        h.drain()
        waits = [b - a for a, b in ([at for run, at in RUNS if run == each] for each in ids)]
        assert len(set(waits)) == 8 and all(50 <= wait_s < 101 for wait_s in waits)
        h.ref("ordered").send("jittered")
        began = h.now()
        assert h.ref("ordered").call("echo", 1) == 1 and h.now() - began >= 50


def test_an_exceptions_plain_attributes_reach_the_caller(h):
    expected = {"status_code": 418, "details": {"retry": [1, 2]}, "reason": "mine"}
    assert failure(h.ref("jobs"), "plain", "http").remote_attributes == expected
    assert pickle.loads(pickle.dumps(failure(h.ref("jobs"), "nested"))).remote_attributes == expected
    found = failure(h.ref("jobs"), "sorted", "missing").remote_attributes
    assert (found["errno"], found["filename"]) == (errno.ENOENT, "a.txt")


@pytest.mark.parametrize("kind", ["forgetful", "forgetful_untyped"])
def test_a_forgotten_await_is_named(h, kind):
    assert "Add the `await`" in str(failure(h.ref("jobs"), kind))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"max_retries": 3}, "Did you mean 'max_"),
        ({"timeout": 3}, "Did you mean 'timeout_s'"),
        ({"max_attempts": 0}, "out of range"),
        ({"retry_jitter": True}, "from 0 to 1"),
        ({"retry_on": ValueError("x")}, "exception classes"),
        ({"retry_on": [KeyError], "reject_on": KeyError}, "in both"),
    ],
)
def test_a_wrong_option_names_its_mend(options, complaint):
    with pytest.raises(InvalidSpec, match=complaint):
        handler(**options)


class Native(Actor):
    @handler(timeout_s=1)
    def quick(self) -> None:
        pass

    @handler
    def hold(self, duration_s: float) -> None:
        ctypes.PyDLL(None).usleep(int(duration_s * 1e6))  # with the GIL

    @handler(max_attempts=1)
    def once(self, dies: bool) -> None:
        if dies:
            ctypes.string_at(0)

    @handler(timeout_s=0.2, max_attempts=2)
    def stuck(self) -> None:
        time.sleep(60)

    @handler(any_kind=True, max_attempts=2)
    def other(self) -> None:
        raise Reject("no") if self.ctx.message.kind == "refuse" else KeyError


@pytest.mark.slow
def test_in_real_processes_each_kind_keeps_its_own_policy_in_one_window(run):
    node = run(Child("native", Native))
    native = node.ref("native")
    for kind, *payload in [("quick",), ("hold", 0)] * 200:
        native.send(kind, *payload)
    node.drain()
    node.pause("native")
    calls = [("quick",), ("hold", 1.5), ("quick",), ("once", True), ("quick",), ("stuck",), ("any",)]
    replies = [native.submit(*call) for call in calls]
    node.resume("native")
    ends = [(r.exception() and r.exception().reason, node.info(r.message_id).attempts) for r in replies]
    assert ends == [*[(None, 1)] * 3, ("crashed", 1), (None, 1), ("timeout", 2), ("crashed", 2)]


def test_sandboxed_code_cannot_give_itself_more_time(run):
    with pytest.raises(StartFailed, match="cannot give itself more time"):
        run(Child("jobs", Jobs, sandbox=Sandbox()))
