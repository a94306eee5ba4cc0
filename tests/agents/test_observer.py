"""The observer as an actor, and behind a real workflow."""

import logging

import pytest
from support import until
from support.cli import Project

from bulkheads import Actor, CallFailed, Child, InvalidSpec, Supervisor, handler, start
from bulkheads.agents import Observer, Review, Stage, Verdict, Work, Workflow
from bulkheads.agents.workflows.observer import MAX_CHANGES

LOOPS = "review.max_loops"


class Writer(Actor):
    @handler
    def write(self, work: Work[str]) -> int:
        return (work.previous or 0) + 1


class Critic(Actor):
    @handler
    def review(self, draft: int) -> Verdict:
        return Verdict(approved=draft == 3, findings=["Once more."])


class Flow(Workflow):
    stages = (Stage("write", "writer"), Review("review", "critic", back_to="write", max_loops=1))
    observer = "observer"


def observer(bounds, name="observer", **args):
    return Child(name, Observer, args={"bounds": bounds, "min_runs": 2} | args)


@pytest.fixture(scope="module")
def node():
    children = [observer({LOOPS: [1, 3]}, name) for name in ("eager", "undone", "busy")]
    children.append(observer({LOOPS: [1, 2]}, "timid", apply=False))
    with start(Supervisor("root", children)) as node:
        yield node


def failed_run(workflow, stage, changes):
    settings, stages = {f"{stage}.max_loops": 1} | changes, {stage: {"failure": "loop_limit"}}
    return {"workflow": workflow, "message_id": "m", "stages": stages, "settings": settings}


def fail_runs(ref, count):
    """As a workflow would, whose reviewer is never satisfied."""
    for _ in range(count):
        ref.call("observe", failed_run("flow", "review", ref.call("settings", "flow")))


def listed(ref):
    return [(change["new"], change["status"]) for change in ref.call("changes")]


def refusal(ref, kind, id):
    with pytest.raises(CallFailed) as caught:
        ref.call(kind, id)
    return caught.value.reason


def test_it_takes_one_step_for_each_min_runs_and_stops_at_the_bound(node):
    ref, counts = node.ref("eager"), []
    for _ in range(10):
        fail_runs(ref, 1)
        counts.append(len(listed(ref)))
    assert counts == [0, 1, 1, 2, 2, 3, 3, 3, 3, 3]
    assert listed(ref) == [(2, "applied"), (3, "applied"), (4, "proposed")]
    assert ref.call("changes")[-1]["note"] == "4 is outside the bounds [1, 3]"
    assert refusal(ref, "accept", 3) == "out_of_bounds"
    assert (ref.call("settings", "flow"), ref.call("settings", "other")) == ({LOOPS: 3}, {})


def test_without_apply_a_change_waits_to_be_accepted(node):
    fail_runs(ref := node.ref("timid"), 6)
    assert (listed(ref), ref.call("settings", "flow")) == ([(2, "proposed")], {})
    assert ref.call("accept", 1)["status"] == ref.call("accept", 1)["status"] == "applied"
    assert ref.call("settings", "flow") == {LOOPS: 2}
    assert [refusal(ref, "accept", id) for id in (7, True)] == ["not_found", "invalid_payload"]


def test_changes_are_reverted_last_first_and_are_not_made_again_at_once(node):
    fail_runs(ref := node.ref("undone"), 6)
    assert refusal(ref, "revert", 1) == "not_last"
    ref.call("revert", 2)
    assert ref.call("settings", "flow") == {LOOPS: 2}
    ref.call("revert", 1)
    assert [refusal(ref, "accept", id) for id in (1, 3)] == ["not_open"] * 2
    fail_runs(ref, 8)
    assert ref.call("settings", "flow") == {}
    assert listed(ref) == [(2, "reverted"), (3, "reverted"), (4, "superseded")]
    fail_runs(ref, 1)
    assert ref.call("settings", "flow") == {LOOPS: 2}


@pytest.mark.slow
def test_it_forgets_old_proposals_but_not_what_is_in_force(node):
    fail_runs(ref := node.ref("busy"), 2)
    for number in range(MAX_CHANGES + 5):
        for _ in range(2):
            ref.send("observe", failed_run(f"flow{number}", "unbounded", {}))
    changes = ref.call("changes")
    assert (len(changes), changes[-1]["id"]) == (MAX_CHANGES, MAX_CHANGES + 6)
    assert (changes[-1]["status"], changes[-1]["note"]) == ("proposed", "unbounded.max_loops has no bounds")
    assert ref.call("settings", "flow") == {LOOPS: 2}


def test_narrowed_bounds_hold_for_changes_already_made(run):
    with run(observer({LOOPS: [1, 3]})) as node:
        fail_runs(node.ref("observer"), 4)
    for bounds, settings in [({LOOPS: [1, 2]}, {LOOPS: 2}), ({}, {})]:
        with run(observer(bounds)) as node:
            assert node.ref("observer").call("settings", "flow") == settings
            assert node.ref("observer").call("changes")[1]["note"]


@pytest.mark.parametrize(
    ("args", "text"),
    [
        ({"bounds": {"review.max_loop": [1, 2]}}, "Did you mean 'max_loops'"),
        ({"bounds": {"max_loops": [1, 2]}}, "stage.setting"),
        ({"bounds": {LOOPS: [2, 1]}}, "the lesser first"),
        ({"bounds": {LOOPS: [1, 2.5]}}, "whole"),
        ({"bounds": {LOOPS: 5}}, "Bounds look like"),
        ({"bounds": {"a.max_turns": [1, 501]}}, "1 to 500"),
        ({"bounds": {"a.timeout_s": [1, float("nan")]}}, "two numbers"),
        ({"min_runs": 0}, "min_runs"),
        ({"apply": "no"}, "apply"),
    ],
)
def test_wrong_args_are_refused(args, text):
    with pytest.raises(InvalidSpec, match=text):
        Observer(**args)


def test_a_workflow_that_ran_out_of_loops_gets_one_more_until_that_is_reverted(run, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    bounds = {LOOPS: [1, 5], "reveiw.max_loops": [1, 5]}
    node = run(observer(bounds), Child("writer", Writer), Child("critic", Critic), Child("flow", Flow))

    def outcome():
        reply = node.ref("flow").submit("run", "a task")
        return "loop_limit" if "loop_limit" in str(reply.exception(60)) else reply.result()

    def command(*args):
        return Project(tmp_path).json("--state-dir", tmp_path / "state", "call", "observer", *args)

    assert [outcome() for _ in range(3)] == ["loop_limit", "loop_limit", 3]
    (change,) = command("changes")
    assert (change["setting"], change["reason"]) == (LOOPS, "2 of 2 runs failed at review with loop_limit")
    assert command("revert", change["id"])["status"] == "reverted"
    assert outcome() == "loop_limit"

    ((name, text),) = node.ref("observer").call("unknown_bounds").items()
    assert (name, f"Did you mean {LOOPS!r}?" in text) == ("reveiw.max_loops", True)
    until(lambda: "Change 1 applied: review.max_loops of flow from 1 to 2, since 2 of 2" in caplog.text)
    assert caplog.text.count("The bound 'reveiw.max_loops' has no effect") == 1
