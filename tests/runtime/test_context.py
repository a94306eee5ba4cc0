"""What a handler can name, wait for, look up and record, and the hooks for base classes."""

import os
import time
from pathlib import Path
from typing import Any

import psutil
import pytest
from support import note, notes, until

from bulkheads import (
    Actor,
    BulkheadsError,
    CallFailed,
    Child,
    History,
    InvalidMessage,
    InvalidSpec,
    Reject,
    Retry,
    StartFailed,
    Supervisor,
    handler,
    handlers,
    start,
)


class Clerk(Actor):
    @handler
    def reject(self, reason: str | None):
        raise Reject("no", reason=reason)

    @handler
    def retry(self, reason: str | None):
        if self.ctx.message.last_error is None:
            raise Retry("not yet", after_s=0, charge=False)
        raise Retry("no", after_s=0, reason=reason)

    @handler
    def sleep_until(self, at: float) -> int:
        self.ctx.sleep(max(0, at - time.time()), "it is early")
        assert time.time() >= at
        return self.ctx.message.attempt

    @handler
    def nap(self, duration_s: float) -> None:
        self.ctx.sleep(duration_s)

    @handler
    def hibernate(self, path: str):
        note(path, "asleep")
        self.ctx.sleep(500)

    @handler
    def time_left(self) -> list[float | None]:
        first = self.ctx.time_left_s
        self.ctx.sleep(0.02)
        return [first, self.ctx.time_left_s]

    @handler
    def steps(self) -> list[bool]:
        seen = [self.ctx.has_step("a")]
        self.ctx.step("a", lambda: None)
        seen += [self.ctx.has_step("a"), self.ctx.has_step("b")]
        if self.ctx.message.attempt == 1:
            assert seen == [False, True, False]
            raise Retry(after_s=0)
        return seen

    @handler
    def status(self, name: str) -> Any:
        return self.ctx.status(name)

    @handler
    def workspace(self) -> Path:
        return self.ctx.workspace

    @handler
    def record(self, count: int):
        for number in range(count):
            self.ctx.record("odd" if number % 2 else "even", f"n{number}", duration_s=0.5, number=number)

    @handler
    def record_and_die(self):
        self.ctx.record("note", "last words", attempt=self.ctx.message.attempt)
        if self.ctx.message.attempt == 1:
            raise RuntimeError
        self.ctx.step("anything", lambda: None)  # once it is stored, so are the records before it
        os._exit(1)

    @handler
    def record_wrongly(self) -> list[str]:
        complaints = []
        for terms in (
            {"kind": ""},
            {"name": "a\n"},
            {"duration_s": -1},
            {"a": "x" * 20_000},
            {"a": object()},
        ):
            with pytest.raises(InvalidMessage) as raised:
                self.ctx.record(**{"kind": "kind", "name": "name"} | terms)
            complaints.append(str(raised.value))
        return complaints


class Framework(Actor):
    __settings__ = ("colour", "size")
    colour, size, preloaded_in = "grey", 1, None

    @classmethod
    def __preload__(cls):
        cls.preloaded_in = os.getpid()

    def __ready__(self):
        if self.size < 0:
            raise InvalidSpec("size must not be negative")
        self.order = [*getattr(self, "order", []), "ready"]

    @handler
    def describe(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("colour", "size", "order", "preloaded_in")}


class Widget(Framework):
    def __init__(self, label: str, size: int = 1):  # it never calls its base's
        self.order = [label, self.colour, size]
        with pytest.raises(BulkheadsError, match="only while a handler runs"):
            self.ctx.record("too", "early")


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    children = [
        Child("clerk", Clerk, max_attempts=2, retry_backoff_s=0.001),
        Child("hasty", Clerk, handler_timeout_s=1, max_attempts=1),
        Child("pool", Clerk, replicas=2, handler_timeout_s=None),
        Child("plain", Framework),
        Child("widget", Widget, args={"label": "init", "colour": "red", "size": 2}),
        Child("forked", Framework, start_method="fork"),
    ]
    with start(Supervisor("root", children), state_dir=tmp_path_factory.mktemp("context")) as node:
        yield node


@pytest.mark.parametrize(
    ("kind", "given", "reason"),
    [
        ("reject", None, "rejected"),
        ("reject", "out_of_stock", "out_of_stock"),
        ("retry", None, "retries_exhausted"),
        ("retry", "busy", "busy"),
    ],
)
def test_a_reason_reaches_the_caller_the_dead_letter_and_the_trace(node, kind, given, reason):
    reply = node.ref("clerk").submit(kind, given)
    assert reply.exception(30).reason == node.history.dead_letter(reply.message_id).reason == reason
    (span,) = node.trace(reply.message_id)
    assert span.reason == reason
    if kind == "retry":
        runs = [(run.number, run.reason, run.free) for run in span.failures]
        assert (span.attempts, runs) == (2, [(1, "retry", True), (1, reason, False), (2, reason, False)])


@pytest.mark.parametrize("error", [Reject, Retry])
@pytest.mark.parametrize("reason", ["", "Out of stock", "a" * 65, "a\n", 5])
def test_a_reason_is_a_short_name(error, reason):
    with pytest.raises(ValueError, match="short name"):
        error("why", reason=reason)


def test_a_sleep_past_the_deadline_becomes_a_free_retry(node):
    reply = node.ref("hasty").submit("sleep_until", time.time() + 1.5)
    assert reply.result(30) == 1
    (span,) = node.trace(reply.message_id)
    assert [(run.reason, run.free) for run in span.failures] == [("waiting", True)]
    assert "it is early" in span.failures[0].error
    assert node.status()["hasty"].restarts == 0


def test_a_fixed_sleep_that_is_longer_than_the_deadline_ends(node):
    reply = node.ref("hasty").submit("nap", 1.2)
    reply.result(30)
    assert [run.reason for run in node.trace(reply.message_id)[0].failures] == ["waiting"]


def test_a_stop_cuts_a_sleep_short(run, tmp_path):
    node = run(Child("clerk", Clerk, shutdown_s=400))
    sleeper = node.ref("clerk").send("hibernate", str(tmp_path / "bed"))
    until(lambda: notes(tmp_path / "bed"))
    node.stop()
    span = node.history.message(sleeper)
    assert (span.state, span.attempts, [run.reason for run in span.failures]) == ("pending", 0, ["waiting"])


def test_time_left_runs_down_to_the_deadline_if_there_is_one(node):
    before, after = node.ref("clerk").call("time_left")
    assert 0 < after <= before - 0.02 < 600
    assert node.ref("pool").call("time_left") == [None, None]


def test_has_step_sees_this_attempt_and_earlier_ones(node):
    assert node.ref("clerk").call("steps") == [True, True, False]


def test_status_is_what_the_node_shows(node):
    clerk = node.ref("clerk")
    assert clerk.call("status", "plain") == vars(node.status()["plain"])
    assert clerk.call("status", "root")["kind"] == "supervisor"
    assert clerk.call("status", "clerk")["running"] == 1
    assert clerk.call("status", "nobody") is None


def test_a_workspace_is_private_made_on_first_use_and_outlives_the_process(node):
    folder = node.state_dir / "workspaces" / "pool"
    assert not folder.exists()
    assert node.ref("pool").call("workspace") == folder != node.ref("clerk").call("workspace")
    assert folder.stat().st_mode & 0o777 == 0o700
    (folder / "kept").touch()
    node.restart("pool")
    assert (node.ref("pool").call("workspace") / "kept").exists()


def test_records_are_read_in_order_across_pages_and_by_filter(node):
    node.ref("clerk").call("record", 1)
    trace_id = node.ref("clerk").send("record", 2500)
    node.drain(60)
    found = list(node.history.activities(trace_id=trace_id))
    assert [record.details for record in found] == [{"number": number} for number in range(2500)]
    first = found[0]
    assert (first.actor, first.message_id, first.name, first.duration_s) == ("clerk", trace_id, "n0", 0.5)
    assert node.trace(trace_id)[0].activities == found
    assert list(node.history.activities(kind="odd", after=found[9].id)) == found[11::2]


def test_a_record_outlives_the_attempt_that_made_it(node):
    with pytest.raises(CallFailed) as raised:
        node.ref("clerk").call("record_and_die")
    (span,) = node.trace(raised.value.message_id)
    assert {record.details["attempt"] for record in span.activities} == {1, 2}


def test_a_wrong_record_is_refused_and_not_stored(node):
    complaints = node.ref("clerk").call("record_wrongly")
    for word, complaint in zip(["kind", "name", "duration_s", "16,384", "object"], complaints, strict=True):
        assert word in complaint
    assert list(node.history.activities(kind="kind")) == []


def test_old_records_are_pruned_and_their_ids_are_not_used_again(run, tmp_path):
    node, history = run(Child("clerk", Clerk)), History(tmp_path / "state")
    node.ref("clerk").call("record", 150)
    node.stop()
    ids = [record.id for record in history.activities()]
    assert len(ids) == 150
    node = run(Child("clerk", Clerk), retention_s=0.01)
    until(lambda: [record.id for record in history.activities()] == ids[-1:])
    node.ref("clerk").call("record", 1)
    assert len(list(history.activities(after=ids[-1]))) == 1


def test_records_keep_to_their_share_of_the_journal(run):
    node = run(Child("clerk", Clerk), retention_mb=0.04)
    node.ref("clerk").call("record", 500)
    until(lambda: 20 < len(list(node.history.activities())) < 100)


def test_handlers_lists_inherited_ones_and_keeps_the_marked_method():
    class Loud(Framework):
        def describe(self): ...

        def helper(self): ...

        @handler
        def shout(self): ...

    assert handlers(Loud) == {"describe": Framework.describe, "shout": Loud.shout}
    assert handlers(Actor) == {}


def test_settings_are_set_before_init_and_ready_runs_after_it(node):
    plain, widget = node.ref("plain").call("describe"), node.ref("widget").call("describe")
    assert (plain["colour"], plain["size"], plain["order"]) == ("grey", 1, ["ready"])
    assert (widget["colour"], widget["size"], widget["order"]) == ("red", 2, ["init", "red", 2, "ready"])


def test_preload_runs_in_the_fork_server_of_a_forked_child(node):
    (pid,) = node.status()["forked"].pids
    assert node.ref("forked").call("describe")["preloaded_in"] == psutil.Process(pid).ppid()


def test_a_misspelt_setting_or_a_failing_ready_fails_the_start(run):
    with pytest.raises((InvalidSpec, StartFailed), match="'colour'"):
        run(Child("a", Framework, args={"color": "red"}))
    with pytest.raises(StartFailed, match="size must not be negative"):
        run(Child("a", Framework, args={"size": -1}))
