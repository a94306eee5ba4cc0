"""Anything may happen while the tree is reacting to something else. Replay a failure by its seed."""

import itertools
import random
from collections.abc import Iterator

import pytest
from support import sized
from support.tree import Rig, worker

from bulkheads.protocols.specs import Child, Spec, Supervisor
from bulkheads.supervisor.tree import Exit, StartProcess, Tree

OPERATIONS = ["terminate_child", "restart_child", "delete_child", "remove_child", "recycle_child"]


def random_spec(rng: random.Random, names: Iterator[str], depth: int, may_signify: bool = False) -> Spec:
    name = next(names)
    restart = rng.choice(["permanent", "permanent", "transient", "temporary"])
    significant = may_signify and restart != "permanent" and rng.random() < 0.5
    if depth >= 3 or (depth and rng.random() < 0.65):
        return worker(name, restart=restart, significant=significant, replicas=rng.choice([1, 1, 3]))
    auto_shutdown = rng.choice(["never", "never", "any_significant", "all_significant"])
    return Supervisor(
        name,
        [random_spec(rng, names, depth + 1, auto_shutdown != "never") for _ in range(rng.randint(0, 4))],
        strategy=rng.choice(["one_for_one", "one_for_all", "rest_for_one"]),
        max_restarts=rng.choice([0, 1, 3, None, "auto"] if depth else [5, None, "auto"]),
        backoff_s=rng.choice([0, 0.1]),
        restart=restart,
        significant=significant,
        auto_shutdown=auto_shutdown,
    )


def disturb(rig: Rig, rng: random.Random, names: list[str]) -> None:
    roll = rng.random()
    pending = [*rig.starting, *rig.stopping]
    if roll < 0.6 and pending:
        rig.complete(rng.choice(pending))
    elif roll < 0.72 and rig.live:
        rig.exit(rng.choice(list(rig.live)), rng.choice(list(Exit)))
    elif roll < 0.73:
        for process in rng.sample(list(rig.live), len(rig.live)):
            rig.exit(process, Exit.LOST, pump=False)
        rig.pump()
    elif roll < 0.76:
        rig.failing[rng.choice(names)] = rng.randint(1, 3)
    elif roll < 0.82 and rig.tree.deadline is not None:
        rig.tick()
    elif roll < 0.9:
        parents = [view.spec.name for view in rig.tree.views() if isinstance(view.spec, Supervisor)]
        rig.ask("start_child", rng.choice(parents), random_spec(rng, iter(rng.sample(names, 30)), 2))
    else:
        rig.ask(rng.choice(OPERATIONS), rng.choice(list(rig.views)))


def check_always(rig: Rig) -> None:
    assert rig.views == {view.spec.name: view for view in rig.tree.views()}, "a change was not announced"
    if rig.starting or rig.stopping:
        assert rig.tree.busy


def check_quiet(rig: Rig) -> None:
    rig.settle(timers=True)
    check_always(rig)
    assert not rig.tree.busy
    assert len(rig.answers) == rig.tokens
    assert rig.tree.ending == bool(rig.ended)
    if rig.ended:
        return
    for view in rig.tree.views():
        assert view.state == ("stopped" if view.is_stopped else "running"), view
        if isinstance(view.spec, Child):
            count = len(rig.processes(view.spec.name))
            assert bool(count) != view.is_stopped
            if count and view.spec.restart == "permanent":
                assert count == view.spec.replicas


def check_journal(rig: Rig, root: Supervisor) -> None:
    """A tree built from the journal lists and halts the same children."""
    twin = Tree(root, list(rig.added.values()), rig.standing)
    if not twin.dropped:
        assert [v.spec for v in twin.views()] == [v.spec for v in rig.tree.views()]
        assert [v.is_stopped for v in twin.views()] == [v.is_stopped for v in rig.tree.views()]


def simulate(seed: int) -> None:
    rng = random.Random(seed)
    root = random_spec(rng, (f"n{i}" for i in itertools.count()), 0)
    names = [f"n{i}" for i in range(40)]
    rig = Rig(root)
    rig.tree.boot(0)
    rig.pump()
    if rng.random() < 0.8:
        rig.settle()
    for _ in range(rng.randint(1, 300)):
        rig.now += rng.random() / 20
        disturb(rig, rng, names)
        check_always(rig)
        if rng.random() < 0.02:
            check_quiet(rig)
            if not rig.ended:
                check_journal(rig, root)

    is_stopped = {view.spec.name for view in rig.tree.views() if view.is_stopped}
    starts = len(rig.seen(StartProcess))
    rig.tree.shutdown(rig.now)
    rig.pump()
    for _ in range(20):
        disturb(rig, rng, names)
        check_always(rig)
    check_quiet(rig)
    assert rig.ended and not rig.live
    assert len(rig.seen(StartProcess)) == starts
    assert {view.spec.name for view in rig.tree.views() if view.is_stopped} == is_stopped


@pytest.mark.parametrize("seed", range(sized(100, 300)))
def test_overlapping_events(seed: int) -> None:
    simulate(seed)
