"""Workflows on real processes, which are really killed."""

import pytest
from support import is_alive, kill, notes, pid_of, until
from support.actors.workflows import Checked, Held, Relay

from bulkheads import CallFailed, Child, Supervisor, start

WAVES = [["first"], ["review"], ["left", "right"], ["last"]]


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    children = [Child("flow", Relay), Child("last", Held, args={"label": "last"})]
    with start(
        Supervisor("root", children, max_restarts=None), state_dir=tmp_path_factory.mktemp("relay")
    ) as node:
        yield node


def begun(folder, labels):
    """The pid of each of these stages, once all of them are running at the same time."""
    return [int(until(lambda label=label: notes(folder / label))[-1]) for label in labels]


def let_go(folder, labels):
    for label in labels:
        (folder / f"{label}.go").touch()


def is_bare(node):
    return list(node.status()) == ["root", "flow", "last"]


@pytest.mark.parametrize("victim", ["workflow", "stage", "kill_fork_server", "kill_supervisor"])
@pytest.mark.slow
def test_a_kill_at_each_stage_repeats_no_finished_stage(run, tmp_path, victim):
    node = run(Child("flow", Relay), Child("last", Held, args={"label": "last"}), max_supervisor_restarts=10)
    reply = node.ref("flow").submit("run", {"folder": str(tmp_path)})
    expected = {}
    for wave in WAVES:
        pids = begun(tmp_path, wave)
        if victim == "workflow":
            kill(old := pid_of(node, "flow"))
            until(lambda: pid_of(node, "flow") != old)
        elif victim == "stage":
            for pid in pids:
                kill(pid)
        else:
            node.inject_fault(victim)
        expected |= dict.fromkeys(wave, 1 if victim == "workflow" else 2)
        until(lambda: all(len(notes(tmp_path / label)) >= expected[label] for label in expected))  # noqa: B023
        let_go(tmp_path, wave)
    assert reply.result(60)["done"] == ["first", "left", "right", "last"]
    assert {label: len(notes(tmp_path / label)) for label in expected} == expected
    until(lambda: is_bare(node))
    assert node.dead_letters() == []


@pytest.mark.parametrize("waves", [3, 4])
def test_cancelling_a_run_stops_its_stages(node, tmp_path, waves):
    for wave in WAVES[: waves - 1]:
        let_go(tmp_path, wave)
    reply = node.ref("flow").submit("run", {"folder": str(tmp_path)})
    pids = begun(tmp_path, WAVES[waves - 1])
    assert node.cancel(reply.message_id)
    with pytest.raises(CallFailed, match="cancelled"):
        reply.result(60)
    until(lambda: not any(map(is_alive, pids)) and is_bare(node))
    node.drain(60)
    assert [len(notes(tmp_path / label)) for label in WAVES[waves - 1]] == [1] * len(pids)
    assert node.dead_letters() == []


@pytest.mark.slow
def test_relative_folders_start_from_the_workflow_s_own(run, tmp_path):
    (tmp_path / "repo").mkdir()
    assert run(Child("flow", Checked, cwd=tmp_path)).ref("flow").call("run", "out", timeout_s=60)
    assert (tmp_path / "repo/out").read_text() == str(tmp_path / "repo")
