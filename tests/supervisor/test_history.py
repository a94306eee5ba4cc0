"""Dead letters, events, traces and replays."""

import logging

import pytest
from support import kill, note, notes, pid_of, until

from bulkheads import (
    Actor,
    CallFailed,
    Child,
    Event,
    History,
    NodeDown,
    Reject,
    Retry,
    Supervisor,
    UnknownActor,
    UnknownMessage,
    handler,
)


class Stage(Actor):
    def __init__(self, then: str = "", log: str = ""):
        self.then, self.log = then, log

    @handler
    def work(self, number: int) -> int:
        if self.log:
            note(self.log, f"{self.ctx.name} {number}")
        if self.then:
            self.ctx.ref(self.then).send("work", number)
        elif number < 0:
            raise Reject("negative")
        elif number == 2 and self.ctx.message.attempt == 1:
            raise Retry("not yet", after_s=0)
        return number

    @handler
    def ask(self, number: int) -> int:
        self.ctx.publish("news", "work", number)
        return self.ctx.ref(self.then).call("work", number)


class Listener(Actor):
    def __init__(self, log: str, crash: bool = False):
        self.log, self.crash = log, crash

    @handler
    def event(self, event: Event):
        note(self.log, f"{event.kind} {event.name}")
        assert not self.crash


class Pager(Actor):
    @handler
    def event(self, event: Event):
        self.ctx.ref("a").send("work", -1)


def test_dead_letters_are_filtered_paged_retried_and_purged(run):
    node = run(Child("a", Stage), Child("b", Stage))
    ids = [node.ref("a").send("work", number) for number in (-1, -2, "x")]
    node.ref("b").send("work", -3)
    node.drain(30)
    first = node.dead_letters(recipient="a", limit=2)
    assert [letter.id for letter in first + node.dead_letters(recipient="a", after=first[-1].id)] == ids
    assert [letter.payload for letter in node.dead_letters(reason="invalid_payload")] == ["x"]

    node.retry_dead_letter(ids[2], payload=5)
    assert node.result(ids[2]) == 5
    assert node.purge_dead_letters([ids[0], "unknown"]) == 1
    assert sorted(letter.payload for letter in node.dead_letters()) == [-3, -2]
    with pytest.raises(UnknownMessage):
        node.retry_dead_letter(ids[0])


def test_the_fifth_dead_letter_raises_an_alert(run, tmp_path, caplog):
    log = str(tmp_path / "log")
    node = run(
        Child("a", Stage), Child("pager", Listener, args={"log": log}, subscribe="system.dead_letter_alert")
    )
    for count in range(1, 8):
        node.ref("a").send("work", -1)
        node.drain(30)
        assert len(notes(log)) == (count >= 5)
    until(
        lambda: [r for r in caplog.records if r.levelno == logging.WARNING and "5 dead letters" in r.message]
    )


def test_events_reach_code_and_actors_and_outlive_the_node(run, tmp_path):
    log = str(tmp_path / "log")
    listener = Child("listener", Listener, args={"log": log}, subscribe=["system.*"])
    node = run(Supervisor("root", [listener, Child("a", Stage)], max_restarts=1))
    feed = node.follow_events()
    kill(pid_of(node, "a"))
    assert [next(feed).kind for _ in range(3)] == ["crashed", "restarted", "started"]
    node.drain(30)
    assert notes(log) == ["started a", "crashed a", "restarted a", "started a"]

    kill(pid_of(node, "a"))
    assert "escalated" in [event.kind for event in feed]
    with pytest.raises(NodeDown):
        node.wait()
    assert [event.name for event in History(node.state_dir).events(kind="escalated")] == ["root"]


def test_subscribers_that_crash_on_events_do_not_feed_each_other_for_ever(run, tmp_path):
    settings = {"args": {"log": str(tmp_path / "log"), "crash": True}, "subscribe": "system.**"}
    node = run(*(Child(name, Listener, max_attempts=1, **settings) for name in "xy"), Child("a", Stage))
    node.drain(60)
    assert 0 < len(node.dead_letters()) < 10


def test_a_dead_letter_that_an_event_caused_is_not_published(run):
    node = run(Child("a", Stage), Child("pager", Pager, subscribe="system.dead_letter"))
    node.ref("a").send("work", -1)
    node.drain(30)
    assert len(node.dead_letters()) == 2


def test_a_failure_is_remembered_without_the_log_or_without_the_letter(run):
    node = run(Child("a", Stage), Child("volatile", Stage, durable=False))
    purged, unlogged = node.ref("a").send("work", -1), node.ref("volatile").send("work", -1)
    node.drain(30)
    node.purge_dead_letters(purged)
    assert [found.state for found in node.history.traces()] == ["failed"]
    with pytest.raises(CallFailed, match="rejected"):
        node.result(unlogged)


def test_a_trace_is_the_causal_tree_and_can_be_read_while_the_node_is_down(run):
    node = run(Child("a", Stage, args={"then": "b"}), Child("b", Stage), Child("c", Stage, subscribe="news"))
    node.ref("b").send("work", 1)
    root_id = node.ref("a").send("ask", 2)
    node.drain(30)
    node.stop()

    history = History(node.state_dir)
    (root,) = history.trace(root_id)
    call, publication = root.children
    assert (root.state, root.reply, root.duration_s >= call.duration_s) == ("handled", 2, True)
    assert (call.sender, call.attempts, "not yet" in call.failures[0].error) == ("a", 2, True)
    assert (publication.state, [copy.recipient for copy in publication.children]) == ("published", ["c"])
    assert history.trace(publication.children[0].id) == [root]
    assert [(found.messages, found.state) for found in history.traces()] == [(4, "done"), (1, "done")]
    with pytest.raises(UnknownMessage):
        history.trace("nothing")


def test_a_replay_is_a_new_linked_trace_and_runs_nothing_upstream(run, tmp_path):
    log = str(tmp_path / "log")
    node = run(
        *(Child(name, Stage, args={"then": then, "log": log}) for name, then in ["ab", ("b", ""), ("c", "")])
    )
    node.ref("a").send("work", -1)
    node.drain(30)
    (failed,) = node.history.traces(failed=True)
    (step,) = node.trace(failed.id)[0].children
    assert (failed.failed_at, step.reason) == ("b", "rejected")

    dry = node.replay(step.id, dry_run=True)
    assert (dry.id, dry.recipient, dry.payload) == (None, "b", -1)
    replay = node.replay(step.id, to="c", payload=1)
    assert node.result(replay.id) == 1
    (span,) = node.trace(replay.id)
    assert (span.trace_id, span.replay_of) == (replay.id, step.id)
    assert notes(log) == ["a -1", "b -1", "c 1"]
    with pytest.raises(UnknownActor):
        node.replay(step.id, to="nobody")
