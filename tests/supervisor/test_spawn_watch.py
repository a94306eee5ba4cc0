"""`ctx.spawn` and `ctx.watch`."""

import pytest
from support import is_alive, kill, until
from support.actors.faults import Stage, empty_node, empty_stage, puppet

node = pytest.fixture(empty_node, scope="module", name="node")
stage = pytest.fixture(empty_stage, name="stage")


def downs(stage, watcher="watcher"):
    stage.drain()
    return [(name, reason) for name, reason, _ in stage.call(watcher, ("downs",))]


def test_a_spawned_child_is_supervised_and_outlives_its_spawner(stage):
    stage.add("a")
    stage.call("a", ("spawn", "child"))
    stage.node.terminate_child("a")
    assert stage.call("child", ("first", 1, "die"), ("attempt",)) == 2


def test_a_spawn_happens_once_though_its_handler_runs_twice(stage):
    stage.add("a")
    stage.call("a", ("spawn", "child"), ("send", "child", ("note", "hello")), ("first", 1, "die"))
    stage.drain()
    assert len(stage.events("started", "child")) == 1
    assert stage.log() == ["hello"]


def test_a_spawn_in_init_takes_effect_at_once_and_is_safe_to_repeat(stage):
    stage.add("a", starting=[("spawn", "child")])
    pid = stage.call("child", ("pid",))
    stage.node.restart("a")
    assert stage.call("child", ("pid",)) == pid


def test_a_spawned_child_that_cannot_start_is_reported_and_its_mail_dead_lettered(stage):
    stage.add("a")
    spawn = ("evaluate", "self.ctx.spawn(Child('child', 'no_such_module:Nothing')).name")
    stage.call("a", spawn, ("send", "child"))
    assert [letter.reason for letter in until(stage.dead)] == ["actor_gone"]
    assert "no_such_module" in stage.events("crashed", "child")[0].text
    assert stage.status("a").restarts == 0


def test_a_spawned_temporary_child_leaves_the_list_when_it_stops_itself(stage):
    stage.add("a")
    stage.call("a", ("spawn", "child", {"restart": "temporary"}))
    assert stage.call("child", ("stop",), ("note", "last reply")) == "last reply"
    until(lambda: "child" not in stage.node.status())


@pytest.mark.parametrize("ending", ["finish", "cancel"])
def test_a_helper_lasts_through_a_supervisor_death_and_still_ends_with_its_message(stage, ending):
    stage.add("a")
    reply = stage.submit("a", ("spawn", "helper", {}, True), ("call", "helper", ("hold", "gate")))
    stage.arrival("gate")
    stage.kill_supervisor()
    pid = stage.arrival("gate", 2)
    if ending == "cancel":
        stage.node.cancel(reply.message_id)
        assert reply.exception().reason == "cancelled"
    else:
        stage.open("gate")
        reply.result()
    until(lambda: "helper" not in stage.node.status())
    assert not is_alive(pid)


def test_consecutive_messages_can_each_have_a_helper_of_one_name(stage):
    stage.add("a")
    script = [("spawn", "helper", {}, True), ("call", "helper", ("pid",))]
    replies = [stage.submit("a", *script) for _ in range(5)]
    assert len({reply.result() for reply in replies}) == 5
    assert stage.events("crashed") == []


def test_a_watcher_hears_each_time_and_why(stage):
    stage.add("watcher")
    stage.add("a")
    stage.call("watcher", ("watch", "a"), ("watch", "a"))
    stage.call("a", ("first", 1, "die"))
    stage.call("a", ("stop",))
    stage.drain()
    stage.node.terminate_child("a")
    assert downs(stage) == [("a", "crashed"), ("a", "normal"), ("a", "stopped")]
    assert "SIGSEGV" in stage.call("watcher", ("downs",))[0][2]


def test_watching_a_stopped_or_unknown_actor_is_answered_at_once(stage):
    stage.add("watcher")
    stage.add("a")
    stage.node.terminate_child("a")
    stage.call("watcher", ("watch", "a"), ("watch", "nobody"))
    assert downs(stage) == [("a", "stopped"), ("nobody", "unknown_actor")]


def test_a_watch_commits_with_its_handler_and_unwatch_ends_it(stage):
    for name in ("watcher", "a", "b", "c"):
        stage.add(name)
    stage.send("watcher", ("watch", "a"), ("reject",))
    stage.call("watcher", ("watch", "b"), ("watch", "c"))
    stage.call("watcher", ("unwatch", "b"))
    for name in "abc":
        stage.node.terminate_child(name)
    assert downs(stage) == [("c", "stopped")]


def test_a_child_that_is_spawned_and_watched_by_one_handler_is_not_reported_down(stage):
    stage.add("watcher")
    stage.call("watcher", ("spawn", "child"), ("watch", "child"))
    assert downs(stage) == []
    stage.call("child", ("first", 1, "die"))
    assert downs(stage) == [("child", "crashed")]


def test_a_watch_outlives_the_watchers_process_and_the_node(run, tmp_path):
    children = [puppet("watcher", tmp_path), puppet("a", tmp_path)]
    stage = Stage(run(*children), tmp_path)
    stage.call("watcher", ("watch", "a"))
    kill(stage.pid("watcher"))
    stage.kill_supervisor()
    stage.drain()
    stage.node.stop()
    stage = Stage(run(*children), tmp_path)
    stage.call("a", ("first", 1, "die"))
    assert downs(stage) == [("a", "crashed")]
