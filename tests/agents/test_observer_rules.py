"""What an observer decides, as pure functions."""

import pytest
from hypothesis import given, strategies as st

from bulkheads.agents.workflows.messages import RunReport, StageReport
from bulkheads.agents.workflows.observer_policy import KNOBS, Change, in_force, propose, refusal, trimmed


def runs(count, settings, **seen):
    stages = {name.partition(".")[0]: StageReport(**seen) for name in settings}
    return [RunReport(workflow="flow", message_id="m", stages=stages, settings=settings)] * count


def change(id, old, new, status="applied", setting="a.max_loops", workflow="flow", **more):
    return Change(
        id=id, workflow=workflow, setting=setting, old=old, new=new, reason="", status=status, **more
    )


def advice(seen, changes=(), bounds=None):
    found = propose(seen, changes, bounds or {}, 3)
    return found and (found.setting, found.new)


@pytest.mark.parametrize(
    ("key", "old", "failure", "new"),
    [
        ("max_loops", 3, "loop_limit", 4),
        ("timeout_s", 10, "timeout", 12.5),
        ("max_turns", 30, "turn_limit", 38),
        ("max_turns", 450, "turn_limit", 500),
        ("max_tokens", 16_000, "truncated", 20_000),
        ("max_repairs", 0, "invalid_output", 1),
        ("max_attempts", 3, "crashed", 4),
    ],
)
def test_a_failure_raises_its_setting_by_a_step(key, old, failure, new):
    settings = {f"a.{other}": 1 for other in KNOBS} | {f"a.{key}": old}
    found = propose(runs(2, settings, failure=failure) + runs(1, settings), [], {}, 3)
    assert (found.setting, found.old, found.new) == (f"a.{key}", old, new)
    assert found.reason == f"2 of 3 runs failed at a with {failure}"


def test_slack_lowers_a_setting_and_the_reason_has_the_figures():
    found = propose(runs(3, {"a.max_loops": 3}, loops=1), [], {}, 3)
    assert (found.new, found.reason) == (2, "in 3 runs a used at most 1 of its 3 loops")
    found = propose(runs(3, {"a.timeout_s": 100}, durations_s=[2, 25]), [], {}, 3)
    assert (found.new, found.reason) == (75, "in 3 runs a took at most 25.0 s of its 100 s")


def test_a_stage_that_nearly_times_out_gets_more_time():
    assert advice(runs(3, {"a.timeout_s": 100}, durations_s=[80])) == ("a.timeout_s", 125)


@pytest.mark.parametrize(
    "seen",
    [
        [],
        runs(2, {"a.max_loops": 3}, failure="loop_limit"),
        runs(3, {"a.max_loops": 3}, loops=2),
        runs(3, {"a.max_loops": 1}),
        runs(3, {"a.max_loops": 3}, failure="provider_error"),
        runs(1, {"a.max_loops": 3}, failure="loop_limit") + runs(10, {"a.max_loops": 3}),
        runs(3, {"a.timeout_s": 100}, durations_s=[26]),
        runs(3, {"a.timeout_s": 10}, durations_s=[0.1]),
        runs(3, {"a.timeout_s": 3600}, runs=1, durations_s=[600], failure="timeout"),
        runs(3, {"a.timeout_s": float("nan"), "a.colour": 1}, failure="timeout"),
        runs(3, {"a.max_turns": 500}, failure="turn_limit"),
    ],
)
def test_without_good_grounds_nothing_is_proposed(seen):
    assert advice(seen) is None


def test_only_runs_through_the_stage_with_the_present_value_count():
    late = runs(3, {"a.max_loops": 3}, failure="loop_limit")
    assert advice(late) == ("a.max_loops", 4)
    assert advice(late, [change(1, 3, 4)], {"a.max_loops": (1, 5)}) is None
    assert advice([run.model_copy(update={"stages": {}}) for run in late]) is None


def test_failures_come_first_and_then_what_may_be_applied():
    slack = runs(3, {"a.max_loops": 3, "b.max_loops": 3})
    assert advice(slack, bounds={"b.max_loops": (1, 5)}) == ("b.max_loops", 2)
    failing = runs(3, {"c.max_turns": 4}, failure="turn_limit")
    assert advice(slack + failing, bounds={"b.max_loops": (1, 5)}) == ("c.max_turns", 5)


def test_a_step_stops_at_a_bound_and_only_a_need_is_proposed_past_one():
    bounds = {"a.timeout_s": (90, 110)}
    assert advice(runs(3, {"a.timeout_s": 100}, failure="timeout"), [], bounds) == ("a.timeout_s", 110)
    assert advice(runs(3, {"a.timeout_s": 100}, durations_s=[1]), [], bounds) == ("a.timeout_s", 90)
    assert advice(runs(3, {"a.timeout_s": 90}, durations_s=[1]), [], bounds) is None
    beyond = propose(runs(3, {"a.timeout_s": 110}, failure="timeout"), [], bounds, 3)
    assert refusal(beyond, bounds) == "137.5 is outside the bounds [90, 110]"


def test_what_is_open_or_was_just_reverted_is_not_proposed_again():
    seen = runs(3, {"a.max_loops": 3}, failure="loop_limit")
    assert advice(seen, [change(1, 3, 4, "proposed")]) is None
    assert advice(seen, [change(1, 3, 4, "reverted", held_runs=1)]) is None
    assert advice(seen, [change(1, 3, 4, "reverted")]) == ("a.max_loops", 4)


def test_a_setting_is_not_lowered_to_where_it_failed():
    seen, bounds = runs(3, {"a.max_loops": 4}), {"a.max_loops": (1, 5)}
    assert advice(seen, [change(1, 5, 4)], bounds) == ("a.max_loops", 3)
    assert advice(seen, [change(1, 3, 4)], bounds) is None


@given(
    st.lists(st.tuples(st.integers(0, 9), st.sampled_from(["applied", "proposed", "reverted"]))), st.data()
)
def test_in_force_is_the_newest_applied_change_that_the_bounds_allow(made, data):
    low = data.draw(st.integers(0, 9))
    high = data.draw(st.integers(low, 9))
    changes = [change(id, 3, new, status) for id, (new, status) in enumerate(made)]
    changes += [change(98, 3, low, workflow="other"), change(99, 3, low, setting="b.max_loops")]
    bounds = {"a.max_loops": (low, high)}
    allowed = [new for new, status in made if status == "applied" and low <= new <= high]
    for kept in (changes, trimmed(changes, bounds, 3)):
        assert [found.new for found in in_force(kept, "flow", bounds).values()] == allowed[-1:]
    assert len(trimmed(changes, bounds, 3)) <= 3
