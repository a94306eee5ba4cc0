"""The corners that concern one message: how often it runs, and what it leaves behind."""

import datetime
import os
from typing import Any

import pytest
from pydantic import BaseModel
from support import is_alive, kill, until
from support.actors.faults import Keeper, Puppet, Stage, empty_node, empty_stage, puppet

import bulkheads
from bulkheads import Actor, CallFailed, Child, ChildError, InvalidMessage, StartFailed, handler

node = pytest.fixture(empty_node, scope="module", name="node")
stage = pytest.fixture(empty_stage, name="stage")


class Point(BaseModel):
    x: int = 0


class Mirror(Actor):
    @handler
    def echo(self, value: Any) -> Any:
        return value

    @handler
    def point(self) -> Point:
        return Point(x=1)


class Numbered(BaseModel):
    items: int = 0


class Incompatible(Puppet):
    state: Numbered


def test_max_attempts_1_never_repeats_a_crash(stage):
    stage.add("a", max_attempts=1)
    message = stage.send("a", ("note", "ran"), ("die", "raise"))
    stage.drain()
    assert stage.log() == ["ran"]
    assert stage.fates() == [(message, "crashed", 1)]


@pytest.mark.parametrize("cause", ["kill", "restart", "sibling", "supervisor", "fork_server"])
def test_max_attempts_1_is_dead_lettered_by_any_interruption(stage, cause):
    children = [puppet("a", stage.folder, max_attempts=1, shutdown_s=0), puppet("b", stage.folder)]
    stage.add_group("group", children=children, strategy="one_for_all")
    reply = stage.submit("a", ("note", "ran"), ("hold", "gate"))
    stage.send("a", ("note", "next"))
    pid = stage.arrival("gate")
    assert (stage.status("a").running, stage.status("a").queued) == (1, 1)
    {
        "kill": lambda: kill(pid),
        "restart": lambda: stage.node.restart("a"),
        "sibling": lambda: kill(stage.pid("b")),
        "supervisor": stage.kill_supervisor,
        "fork_server": stage.kill_fork_server,
    }[cause]()
    assert reply.exception().reason == "interrupted"
    stage.drain()
    assert stage.log() == ["ran", "next"]
    assert stage.fates() == [(reply.message_id, "interrupted", 1)]


def test_max_attempts_1_delivers_singly_however_quick_the_handler(stage):
    stage.add("a", max_attempts=1)
    for _ in range(30):
        stage.send("a")
    stage.send("a", ("hold", "gate"))
    for _ in range(30):
        stage.send("a")
    stage.arrival("gate")
    assert stage.status("a").running == 1
    stage.open("gate")


def test_idempotency_key_joins_then_replays_the_first_outcome(stage):
    stage.add("a")
    first = stage.submit("a", ("hold", "gate"), ("note", "first"), idempotency_key="join")
    stage.arrival("gate")
    joined = stage.submit("a", ("note", "second"), idempotency_key="join")
    stage.node.flush()
    stage.open("gate")
    assert first.result() == joined.result() == "first"
    stage.kill_supervisor()
    with bulkheads.connect(stage.node.state_dir) as other:
        assert other.ref("a").call("do", [("note", "third")], idempotency_key="join") == "first"
        assert other.ref("a").send("do", [], idempotency_key="join") == first.message_id == joined.message_id
    stage.drain()
    assert stage.log() == ["first"]


def test_idempotency_key_replays_a_failure(stage):
    stage.add("a")
    for script in ([("reject",)], [("note", "ran")]):
        with pytest.raises(CallFailed, match="not for me"):
            stage.call("a", *script, idempotency_key="failure")
    assert len(stage.dead()) == 1


def test_idempotency_key_is_scoped_to_the_recipient(stage):
    stage.add("a")
    stage.add("b")
    assert [stage.call(name, ("note", name), idempotency_key="scope") for name in "ab"] == ["a", "b"]


def test_idempotency_key_is_forgotten_after_idempotency_s(run, tmp_path):
    stage = Stage(run(puppet("a", tmp_path, Keeper), idempotency_s=0.2), tmp_path)
    assert stage.call("a", ("keep", 1), idempotency_key="k") == 1
    until(lambda: stage.call("a", ("keep", 1), idempotency_key="k") == 2)


@pytest.mark.parametrize("ending", [("die", "raise"), ("die", "segfault"), ("retry",)])
def test_ctx_step_is_not_run_again_by_a_later_attempt(stage, ending):
    stage.add("a")
    step = ("step", "s", ("note", "ran"))
    assert stage.call("a", step, ("first", 1, *ending), step) == "ran"
    assert stage.log() == ["ran"]
    stage.call("a", step)
    assert stage.log() == ["ran", "ran"], "steps belong to one message"


def test_ctx_step_is_stored_before_it_returns(stage):
    stage.add("a")
    reply = stage.submit("a", ("step", "s", ("note", "ran")), ("first", 1, "hold", "gate"))
    stage.arrival("gate")
    stage.kill_supervisor()
    reply.result()
    assert stage.log() == ["ran"]


def test_ctx_step_runs_again_after_a_kill_inside_it(stage):
    stage.add("a")
    stage.call("a", ("step", "s", ("note", "ran"), ("first", 1, "die")))
    assert stage.log() == ["ran", "ran"]


def test_ctx_step_without_repeat_is_dead_lettered_after_a_kill_inside_it(stage):
    stage.add("a")
    reply = stage.submit("a", ("single_step", "s", ("note", "ran"), ("first", 1, "die")))
    assert reply.exception().reason == "interrupted"
    assert stage.log() == ["ran"]
    assert [letter.reason for letter in stage.dead()] == ["interrupted"]


def test_ctx_step_survives_retry_dead_letter_which_keeps_the_id_and_resets_attempts(stage):
    stage.add("a", max_attempts=2)
    message = stage.send("a", ("step", "s", ("note", "ran")), ("unless", "mended", "retry"), ("attempt",))
    stage.drain()
    assert stage.fates() == [(message, "retries_exhausted", 2)]
    stage.kill_supervisor()
    stage.open("mended")
    stage.node.retry_dead_letter(message)
    assert stage.node.result(message, 60) == 1
    assert stage.log() == ["ran"]
    assert stage.dead() == []


def test_state_is_loaded_before_init_and_counts_changes_in_place(stage):
    stage.add("a", Keeper, starting=[("evaluate", "note('log', self.state.items)")])
    stage.call("a", ("keep", 1))
    kill(stage.pid("a"))
    assert stage.call("a", ("kept",)) == [1]
    assert stage.log() == ["[]", "[1]"]


@pytest.mark.parametrize("ending", [("reject",), ("retry",), ("die", "raise"), ("die", "segfault")])
def test_state_is_restored_and_output_discarded_on_any_outcome_but_success(stage, ending):
    stage.add("a", Keeper, max_attempts=2)
    stage.add("sink")
    stage.send("a", ("keep", "before"))
    stage.send("a", ("keep", "lost"), ("send", "sink", ("note", "leak")), ending)
    stage.send("a", ("keep", "after"))
    stage.drain()
    assert stage.call("a", ("kept",)) == ["before", "after"]
    assert stage.log() == []


def test_state_that_no_longer_validates_fails_the_start_until_it_is_reset(run, tmp_path):
    old, new = puppet("a", tmp_path, Keeper), puppet("a", tmp_path, Incompatible)
    with run(old) as node:
        node.ref("a").call("do", [("keep", "precious")])
    with pytest.raises(StartFailed, match=r"(?s)state.*reset"):
        run(new)
    with run(old) as node:
        assert node.ref("a").call("do", [("kept",)]) == ["precious"]
        with pytest.raises(ChildError):
            bulkheads.reset_state(node.state_dir, "a")
    bulkheads.reset_state(node.state_dir, "a")
    assert run(new).ref("a").call("do", [("evaluate", "self.state.items")]) == 0


def test_state_is_kept_by_restart_and_dropped_by_reset_state(stage):
    stage.add("a", Keeper)
    stage.call("a", ("keep", 1))
    stage.node.restart("a")
    assert stage.call("a", ("kept",)) == [1]
    stage.node.restart("a", reset_state=True)
    stage.kill_supervisor()
    assert stage.call("a", ("kept",)) == []


def test_state_is_refused_with_replicas(stage, run, tmp_path):
    with pytest.raises(StartFailed, match="replicas"):
        run(puppet("a", tmp_path, Keeper, replicas=2))
    with pytest.raises(bulkheads.BulkheadsError, match="replicas"):
        stage.add("a", Keeper, replicas=2)


def test_progress_then_death_uses_no_attempt(stage):
    stage.add("a", max_attempts=2)
    script = [act for name in "wxyz" for act in (("step", name), ("once", name, "die"))]
    assert stage.call("a", *script, ("attempt",)) == 1
    assert stage.status("a").restarts == 4


def test_progress_then_death_needs_a_new_step_each_time(stage):
    stage.add("a", max_attempts=2)
    message = stage.send("a", ("note", "ran"), ("step", "s"), ("die",))
    stage.drain()
    assert stage.log() == ["ran"] * 3
    assert stage.fates() == [(message, "crashed", 2)]


def test_values_are_plain_data_when_called_by_name(stage):
    stage.node.start_child("stage", Child("mirror", Mirror))
    assert stage.node.ref("mirror").call("point") == {"x": 1}
    assert stage.node.ref("mirror").call(Mirror.point) == Point(x=1)


def test_values_that_msgpack_lacks_arrive_whole_or_are_refused(stage):
    stage.node.start_child("stage", Child("mirror", Mirror))
    mirror, noon = stage.node.ref("mirror"), datetime.datetime(2030, 1, 2, 12)
    for value in ({1, 2}, noon, noon.replace(tzinfo=datetime.UTC), 2**200, -(2**64)):
        assert mirror.call("echo", {"nested": [value]}) == {"nested": [value]}
    with pytest.raises(InvalidMessage):
        mirror.send("echo", object())


@pytest.mark.slow
def test_environment_is_the_hosts_as_of_start_plus_env(run, tmp_path, monkeypatch):
    secret = os.urandom(12).hex()
    monkeypatch.setenv("INHERITED", secret)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    node = run(Child("a", Puppet, env={"ADDED": "yes"}))
    monkeypatch.undo()
    stage = Stage(node, tmp_path)
    node.start_child("root", Child("b", Puppet))
    stage.kill_supervisor()
    look = ("evaluate", "[os.environ['INHERITED'], os.getenv('ADDED'), os.getcwd(), sys.path[0]]")
    assert stage.call("a", look) == [secret, "yes", str(tmp_path), str(tmp_path / "lib")]
    assert stage.call("b", look) == [secret, None, str(tmp_path), str(tmp_path / "lib")]


def test_environment_that_is_inherited_stays_off_the_disk(run, tmp_path, monkeypatch):
    secret = os.urandom(12).hex()
    monkeypatch.setenv("INHERITED", secret)
    with run(puppet("a", tmp_path)) as node:
        stage = Stage(node, tmp_path)
        stage.add("b")
        assert stage.call("b", ("first", 1, "die"), ("evaluate", "len(os.environ['INHERITED'])")) == 24
        files = [path for path in node.state_dir.rglob("*") if path.is_file()]
        assert files
        assert not [path for path in files if secret.encode() in path.read_bytes()]


def test_ctx_spawn_commits_with_the_handler(stage):
    stage.add("a")
    stage.send("a", ("spawn", "never"), ("reject",))
    reply = stage.submit("a", ("spawn", "child"), ("send", "child", ("note", "hello")), ("hold", "gate"))
    stage.arrival("gate")
    assert not {"never", "child"} & stage.node.status().keys()
    stage.open("gate")
    reply.result()
    stage.drain()
    assert stage.status("child").parent == "stage"
    assert stage.log() == ["hello"]


def test_ctx_spawn_does_nothing_if_an_identical_child_is_listed(stage):
    stage.add("a")
    stage.call("a", ("spawn", "child"))
    pid = stage.call("child", ("pid",))
    stage.call("a", ("spawn", "child"))
    assert stage.call("child", ("pid",)) == pid
    assert stage.call("a", ("catch", "spawn", "child", {"nice": 1})) == ["ChildError", "already_started"]


@pytest.mark.parametrize("ending", [("pid",), ("reject",), ("die",)])
def test_ctx_spawn_at_once_gives_a_helper_that_ends_with_the_message(stage, ending):
    stage.add("a", max_attempts=2)
    stage.send("a", ("spawn", "helper", {}, True), ("call", "helper", ("hold", "gate")), ending)
    pid = stage.arrival("gate")
    stage.open("gate")
    stage.drain()
    assert "helper" not in stage.node.status()
    assert not is_alive(pid)


def test_state_outlives_its_child_leaving_the_list(stage):
    stage.add("a", Keeper)
    stage.call("a", ("keep", 1))
    stage.node.terminate_child("a")
    stage.node.delete_child("a")
    stage.add("a", Keeper)
    assert stage.call("a", ("kept",)) == [1]
