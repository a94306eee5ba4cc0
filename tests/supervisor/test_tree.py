"""Where the tree differs from OTP, and what the recorded traces do not cover."""

import gc
from typing import Any

import pytest
from support.tree import Rig, worker

from bulkheads.protocols.specs import Spec, Supervisor
from bulkheads.supervisor.tree import (
    Booted,
    Ended,
    Exit,
    Listed,
    SaveStanding,
    StartProcess,
    TreeEvent,
    Unlisted,
)


def root(*children: Spec | str, **settings: Any) -> Supervisor:
    return group("root", *children, **settings)


def group(name: str, *children: Spec | str, **settings: Any) -> Supervisor:
    return Supervisor(name, [worker(c) if isinstance(c, str) else c for c in children], **settings)


def booted(*children: Spec | str, **settings: Any) -> Rig:
    return Rig(root(*children, **settings)).boot()


def test_a_boot_failure_names_the_child_and_its_error() -> None:
    rig = Rig(root("a", group("s", "b")))
    rig.failing["b"] = 1
    assert rig.boot().ended == Ended("b failed to start: bad init", clean=False)


def test_a_crash_in_a_handler_applies_the_strategy_and_is_not_counted() -> None:
    rig = booted("a", "b", strategy="one_for_all", max_restarts=0)
    assert rig.end("a", Exit.MESSAGE) == ["stop b", "start a", "start b"]
    view = rig.tree.view("a")
    assert (view.restarts, view.last_error) == (1, "boom")


def test_a_failed_start_after_a_crash_in_a_handler_is_counted() -> None:
    rig = booted("a", max_restarts=0)
    rig.failing["a"] = 1
    rig.end("a", Exit.MESSAGE)
    assert not rig.ended.clean
    assert all(part in rig.ended.why for part in ("max_restarts = 0", "period_s = 5", "bad init"))
    assert [event.kind for event in rig.seen(TreeEvent)] == ["restarted", "escalated"]


def test_old_restarts_expire() -> None:
    rig = booted("a", max_restarts=1)
    for rig.now in (0, 6, 12):
        assert rig.end("a") == ["start a"]
    assert rig.end("a") == []
    assert rig.ended


@pytest.mark.parametrize("child", ["a", group("s", "a", max_restarts=0)])
def test_failed_starts_back_off(child: Spec | str) -> None:
    rig = booted(child, max_restarts=None, backoff_s=1, max_backoff_s=5)
    rig.failing["a"] = 2000
    rig.end("a")
    waits = []
    while rig.tree.deadline is not None:
        assert rig.tree.busy and rig.state("a") == "restarting"
        waits.append(round(rig.tree.deadline - rig.now, 6))
        rig.tick()
        rig.settle()
    assert waits[:5] == [1, 2, 4, 5, 5] and waits[-1] == 5
    assert rig.state("a") == "running" and not rig.ever_halted


def test_a_chain_of_failed_starts_counts_whatever_the_period() -> None:
    rig = booted("a", max_restarts=3, period_s=0.001, backoff_s=1)
    rig.failing["a"] = 99
    rig.end("a")
    rig.settle(timers=True)
    assert rig.events.count("start_failed a") == 3 and rig.ended


def test_backoff_blocks_nothing_and_terminate_cancels_it() -> None:
    rig = booted("a", "b", max_restarts=None)
    rig.failing["a"] = 1
    rig.end("a")
    assert rig.end("b") == ["start b"]
    assert rig.do("restart_child", "a") == rig.do("delete_child", "a") == "restarting"
    assert rig.do("terminate_child", "a") == "ok"
    assert rig.tree.deadline is None and not rig.tree.busy and rig.tree.view("a").is_stopped


@pytest.mark.parametrize("strategy", ["one_for_all", "rest_for_one"])
def test_cancelling_a_backoff_starts_those_waiting_behind_it(strategy: str) -> None:
    rig = booted("a", "b", strategy=strategy)
    rig.failing["a"] = 1
    rig.end("a")
    assert rig.state("b") == "restarting"
    rig.do("terminate_child", "a")
    assert rig.state("b") == "running" and rig.ever_halted == {"a"}


def test_a_replica_restarts_alone_under_one_for_one() -> None:
    rig = Rig(root(worker("a", replicas=3)))
    rig.tree.boot(0)
    rig.pump()
    assert len(rig.starting) == 3
    rig.settle()
    rig.exit(rig.processes("a")[0], Exit.CRASHED)
    assert rig.state("a") == "running"
    assert rig.settle() == ["start a"]


def test_a_pool_is_one_member_of_a_group() -> None:
    rig = booted(worker("a", replicas=2), "b", strategy="rest_for_one")
    assert rig.end("a") == ["stop b", "stop a", "start a", "start a", "start b"]


def test_a_pool_ends_with_its_last_replica() -> None:
    rig = booted(
        worker("a", replicas=2, restart="transient", significant=True), auto_shutdown="any_significant"
    )
    rig.end("a", Exit.NORMAL)
    assert rig.state("a") == "running"
    rig.end("a", Exit.NORMAL)
    assert rig.ended.clean and rig.seen(TreeEvent)[-1].kind == "shut_down"


@pytest.mark.parametrize("how", [Exit.REPLACED, Exit.LOST])
def test_a_free_restart_ignores_restart_type_strategy_and_limit(how: Exit) -> None:
    rig = booted(worker("a", restart="temporary"), "b", strategy="one_for_all", max_restarts=0)
    assert rig.end("a", how) == ["start a"]
    assert not rig.ever_halted


def test_lost_processes_come_back_one_by_one_in_tree_order() -> None:
    rig = Rig(root("a", group("s", "b", "c"), "d", max_restarts=0))
    rig.slow.add("d")
    rig.boot()
    for process in reversed(list(rig.live)):
        rig.exit(process, Exit.LOST, pump=False)
    assert rig.tree.busy
    rig.pump()
    assert list(rig.live.values()) == ["a"]
    assert rig.release() == ["start a", "start b", "start c", "start d"]
    assert rig.seen(Booted)


def test_children_of_a_stopped_supervisor_stay_listed_until_it_starts_afresh() -> None:
    rig = booted(group("s", worker("a", restart="temporary"), "b"))
    rig.do("start_child", "s", worker("c"))
    rig.do("remove_child", "b")
    rig.do("terminate_child", "s")
    assert {name for name, view in rig.views.items() if view.is_stopped} == {"s", "a", "c"}
    assert rig.standing == {"s": "stopped", "b": "removed"}
    assert rig.do("restart_child", "a") == rig.do("start_child", "s", worker("d")) == "supervisor_stopped"
    rig.do("restart_child", "s")
    assert [view.spec.name for view in rig.tree.views()] == ["root", "s", "a", "b"]
    assert not rig.standing


def test_nothing_is_halted_while_its_supervisor_is_restarted() -> None:
    rig = booted(
        group("s", "a", worker("b", restart="transient"), max_restarts=0), "c", strategy="one_for_all"
    )
    rig.end("a")
    rig.end("c")
    rig.shutdown()
    assert not rig.ever_halted and not rig.seen(SaveStanding) and not rig.seen(Unlisted)


def test_start_child_lists_at_once_even_during_boot() -> None:
    rig = Rig(root("a", group("s", "b")))
    rig.slow.add("a")
    rig.boot()
    rig.ask("start_child", "root", worker("x"))
    rig.ask("start_child", "s", worker("y"))
    assert rig.state("x") == rig.state("y") == "starting"
    assert sorted(rig.release()) == ["start a", "start b", "start x", "start y"]
    assert [done.reason for done in rig.answers.values()] == [None, None]


def test_a_child_added_while_its_supervisor_is_restarted_joins_the_new_run() -> None:
    rig = booted(group("s", "a"))
    rig.slow.add("a")
    rig.ask("recycle_child", "s")
    rig.ask("start_child", "s", worker("x"))
    assert rig.release() == ["stop a", "start a", "start x"]


def test_an_added_supervisor_that_fails_to_start_is_unlisted_whole() -> None:
    rig = booted()
    rig.failing["b"] = 1
    assert rig.do("start_child", "root", group("s", "a", "b")) == "start_failed"
    assert "bad init" in rig.answers[1].text
    assert [listed.added for listed in rig.seen(Listed)[1:]] == [True, False, False]
    assert list(rig.views) == ["root"]
    assert rig.do("start_child", "root", worker("a")) == "ok"


def test_names_are_taken_across_the_tree() -> None:
    rig = booted("a", group("s", "b"))
    assert rig.do("start_child", "s", group("t", "a")) == "already_started"
    rig.do("remove_child", "b")
    assert rig.do("start_child", "root", worker("b")) == "already_present"
    assert rig.do("start_child", "s", worker("b")) == "ok"
    assert rig.do("start_child", "a", worker("c")) == rig.do("terminate_child", "root") == "not_found"


def test_recycle_keeps_a_temporary_child() -> None:
    rig = booted(worker("a", restart="temporary"))
    rig.ask("recycle_child", "a")
    assert rig.state("a") == "restarting"
    assert rig.settle() == ["stop a", "start a"]
    assert not rig.ever_halted and not rig.seen(Unlisted)


def test_a_slow_stop_holds_up_no_other_supervisor() -> None:
    rig = booted("a", group("s", "b", "c", strategy="one_for_all"), group("t", "d"))
    rig.slow.add("c")
    rig.end("b")
    assert rig.end("a") + rig.end("d") == ["start a", "start d"]


def test_shutdown_aborts_a_start_and_answers_what_was_pending() -> None:
    rig = Rig(root("a", "b", "c"))
    rig.slow.add("b")
    token = rig.boot().ask("terminate_child", "a")
    rig.shutdown()
    assert rig.tree.ending and rig.answers[token].reason == "supervisor_stopped"
    assert rig.release() == ["stop b", "stop a"]
    assert rig.ended.clean and not rig.seen(Booted)


def test_shutdown_before_boot() -> None:
    rig = Rig(root("a"))
    rig.shutdown()
    assert rig.boot().ended.clean and not rig.seen(StartProcess)


def test_the_journal_is_restored() -> None:
    added = [("root", worker("x")), ("root", worker("y")), ("gone", worker("z")), ("root", worker("c"))]
    rig = Rig(root("a", "b", "c"), added, {"a": "stopped", "b": "removed", "z": "stopped"})
    rig.failing["x"] = 1
    assert rig.boot().events == ["start c", "start_failed x", "start y"]
    assert rig.tree.dropped == ["z", "c"] and rig.seen(Unlisted) == [Unlisted("z")]
    assert rig.ever_halted == {"a", "x"} and "b" not in rig.views
    assert rig.standing == {"a": "stopped", "b": "removed"}
    assert rig.seen(Booted) and rig.seen(TreeEvent)[0].kind == "start_failed"


def test_removed_children_leave_nothing_behind() -> None:
    rig = booted(max_restarts=None)

    def reachable() -> int:
        seen, stack = set(), [rig.tree]
        while stack:
            item = stack.pop()
            if id(item) not in seen and not isinstance(item, type):
                seen.add(id(item))
                stack.extend(gc.get_referents(item))
        return len(seen)

    before = reachable()
    for i in range(500):
        rig.do("start_child", "root", group(f"s{i}", f"a{i}"))
        rig.end(f"a{i}", Exit.LOST)
        rig.do("terminate_child", f"a{i}")
        rig.do("remove_child", f"s{i}")
    assert reachable() < before + 20 and not rig.standing
