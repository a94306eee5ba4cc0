"""Hot reload: new code and a new tree, between messages."""

import contextlib
import os
import py_compile
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import is_alive, kill, sized, until
from support.reload import Site, child

from bulkheads import CallFailed, CallTimeout, Child, ReloadFailed, UnknownActor


@pytest.fixture
def site(tmp_path):
    with ThreadPoolExecutor() as threads, contextlib.closing(Site(tmp_path)) as site:
        site.aside = threads.submit
        yield site


def test_reloads_under_load_lose_duplicate_and_reorder_nothing(site):
    node = site.start(
        child("keeper", "Keeper", max_attempts=1),
        child("pool", replicas=3, max_attempts=1),
        child("stage", args={"label": "end"}, max_attempts=1),
        child("end", "Keeper"),
        child("chat", "Keeper", keyed=True, max_live=2, max_attempts=1),
        strategy="one_for_all",
        max_restarts=0,
    )
    supervisor, done, keys = psutil.Process(node.pid), threading.Event(), ["chat/a", "chat/b", "chat/c"]

    def counts():
        node.ref("stage").call("relay", -1)  # so that it has its sockets for calls
        node.restart("chat")
        return len(supervisor.children(recursive=True)), supervisor.num_fds()

    def load():
        number = 0
        while not done.wait(0.01):
            for name in ("keeper", keys[number // 5 % 3]):
                node.ref(name).send("add", number)
            node.ref("stage").send("relay", number)
            assert node.ref("pool").call("echo", number) == number
            number += 1
        return list(range(number))

    level, loading = counts(), site.aside(load)
    try:
        for _ in range(sized(4, 20)):
            site.code()
            node.reload()
            assert site.versions("keeper", "pool", "stage", "end", "chat/a") == [site.version] * 5
    finally:
        done.set()
    sent = loading.result()
    node.drain(60)
    assert len(sent) > 20
    assert node.ref("keeper").call("items") == sent
    assert node.ref("end").call("items") == [-1, *sent]
    for place, key in enumerate(keys):
        assert node.ref(key).call("items") == [number for number in sent if number // 5 % 3 == place]
    assert node.dead_letters() == node.events(kind="crashed") == []
    assert [status.restarts for status in node.status().values()] == [0, 0, 0, 0, 0, 1]
    until(lambda: all(now <= before for now, before in zip(counts(), level, strict=True)))


SCRIPT = """
import pathlib
from bulkheads import Actor, Child, Supervisor, handler, start

class Main(Actor):
    @handler
    def word(self) -> str:
        return "o" + "ld"

if __name__ == "__main__":
    with start(Supervisor("root", [Child("a", Main)])) as node:
        print(node.ref("a").call("word"))
        file = pathlib.Path(__file__)
        file.write_text(file.read_text().replace('"o" + "ld"', '"new"', 1))
        node.reload()
        print(node.ref("a").call("word"))
        node.reload(Supervisor("root", [Child("b", Main)]))
        print(node.ref("b").call("word"), *node.status())
"""


@pytest.mark.slow
def test_a_tree_given_in_python_with_its_classes_in_the_main_script(tmp_path):
    (tmp_path / "main.py").write_text(SCRIPT)
    printed = subprocess.check_output([sys.executable, tmp_path / "main.py"], text=True, timeout=90)
    assert printed.split() == ["old", "new", "new", "root", "b"]


@pytest.mark.slow
def test_an_edit_that_the_bytecode_cache_would_miss_reaches_forked_and_exec_children(site):
    node, source = (
        site.start(child("forked"), child("execed", start_method="exec")),
        site.folder / "edited.py",
    )
    second = int(source.stat().st_mtime)
    cache = py_compile.compile(source, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    site.code()
    os.utime(cache, (second + 0.1, second + 0.1))
    os.utime(source, (second + 0.2, second + 0.2))
    node.reload()
    assert site.versions("forked", "execed") == [2, 2]


def test_a_long_handler_ends_on_the_old_code_while_the_others_move_on(site):
    node = site.start(child("a", shutdown_s=0.01), child("b"), child("once", restart="transient"))
    site.shut("handler")
    running, behind = node.ref("a").submit("slow"), node.ref("a").submit("version")
    stopping = node.ref("once").submit("slow", True)
    until(lambda: node.status()["a"].running and node.status()["once"].running)
    site.code()
    reload = site.aside(node.reload)
    until(lambda: site.versions("b") == [2])
    with pytest.raises(CallTimeout):
        node.drain(0.2)
    assert not reload.done()
    drain = site.aside(node.drain, 60)
    site.open("handler")
    assert [found.result(60) for found in (running, behind, stopping, reload, drain)] == [1, 2, 1, None, None]
    assert node.status()["once"].state == "stopped"


@pytest.mark.slow
def test_a_long_handler_holds_up_no_later_reload(site):
    node = site.start(child("a"), child("b"))
    site.shut("handler")
    running, behind = node.ref("a").submit("slow"), node.ref("a").submit("version")
    site.held("handler")
    site.code()
    reloads = [site.aside(node.reload)]
    until(lambda: site.versions("b") == [2])
    site.code("# at init", "1 / 0")
    with pytest.raises(ReloadFailed, match="ZeroDivisionError"):
        node.reload()
    site.code()
    with pytest.raises(TimeoutError):
        node.reload(timeout_s=0.01)
    until(lambda: site.versions("b") == [4])
    reloads.append(site.aside(node.reload))
    assert not any(reload.done() for reload in reloads)
    site.open("handler")
    assert [found.result(60) for found in (running, behind, *reloads)] == [1, 4, None, None]
    assert node.status()["a"].restarts == 0
    until(lambda: len(psutil.Process(node.pid).children(recursive=True)) == 3)


@pytest.mark.slow
def test_a_key_with_stored_state_is_tried_though_it_has_not_woken_since_the_start(site):
    tree = child("chat", "Keeper", keyed=True)
    site.start(tree).ref("chat", "old").call("add", "text")
    site.close()
    node = site.start(tree)
    for change, cause in [
        (("# at init", "1 / 0"), "ZeroDivision"),
        (("list[Any] = []", "int = 0"), "no longer fits"),
    ]:
        site.code(*change)
        with pytest.raises(ReloadFailed, match=cause):
            node.reload()
    assert node.ref("chat", "old").call("items") == ["text"]


def test_on_stop_comes_before_the_successors_init_and_watchers_hear_nothing(site):
    node = site.start(child("tidy", "Tidy"), child("watcher", "Keeper"))
    node.ref("watcher").call("watch", "tidy")
    site.code()
    node.reload()
    assert node.ref("tidy").call("labelled") == "left by 1"
    assert node.ref("watcher").call("items") == []


def test_children_are_added_removed_moved_and_changed(site):
    kept = [child("moved", "Keeper"), child("watcher", "Keeper")]
    node = site.start(
        *kept,
        child("gone"),
        child("grows"),
        child("shrinks", replicas=3, args={"label": "old"}),
        child("listens", "Keeper", subscribe=["old"]),
    )
    node.ref("moved").call("add", 1)
    node.ref("watcher").call("watch", "gone")
    node.pause("gone")
    node.ref("gone").send("version")
    before = site.pids()
    site.tree(
        kept[1],
        child("keys", keyed=True),
        child("new", args={"needs": "keys/a"}),
        {"name": "group", "strategy": "one_for_all", "children": [kept[0], child("grows", replicas=3)]},
        child("shrinks", args={"label": "new"}),
        child("listens", "Keeper", subscribe=["new"]),
    )
    site.code()
    node.reload()
    counts = {name: len(pids) for name, pids in site.pids().items() if pids}
    assert counts == {"watcher": 1, "keys": 1, "new": 1, "moved": 1, "grows": 3, "shrinks": 1, "listens": 1}
    assert not any(is_alive(pid) for pids in before.values() for pid in pids)
    assert [node.ref(name).call("labelled") for name in ("new", "shrinks")] == [2, "new"]
    assert [(letter.recipient, letter.reason) for letter in node.dead_letters()] == [("gone", "actor_gone")]
    assert node.ref("watcher").call("items") == [["gone", "stopped"]]
    for topic in ("old", "new"):
        node.publish(topic, "add", topic)
    assert node.ref("listens").call("items") == ["new"]

    (moved,) = site.pids()["moved"]
    kill(site.pids()["grows"][0])
    until(lambda: not is_alive(moved))
    site.file.write_text("not read again")
    node.inject_fault("kill_supervisor")
    assert node.ref("moved").call("items") == [1]
    assert node.status()["moved"].parent == "group"
    with pytest.raises(UnknownActor):
        node.ref("gone").call("version")


@pytest.mark.slow
def test_state_is_kept_when_durable_changes_either_way(site):
    def tree(durable):
        return child("a", "Keeper", durable=durable), child("chat", "Keeper", keyed=True, durable=durable)

    node, names = site.start(*tree(True)), ["a", "chat/asleep", "chat/awake"]
    for step, durable in enumerate([False, True]):
        for name in names:
            node.ref(name).call("add", step)
        node.restart("chat/asleep")
        site.tree(*tree(durable))
        node.reload()
    node.inject_fault("kill_supervisor")
    assert [node.ref(name).call("items") for name in names] == [[0, 1]] * 3


def test_stopped_paused_deleted_and_added_children_stay_so(site):
    node = site.start(child("stopped"), child("paused"), child("deleted"), child("boss"))
    node.start_child("root", Child("added", "reloaded:Plain"))
    node.pause("paused")
    for name in ("stopped", "deleted"):
        node.terminate_child(name)
    node.delete_child("deleted")
    waiting = [node.ref(name).send("version") for name in ("stopped", "paused")]
    site.shut("handler")
    helped = node.ref("boss").submit("with_helper")
    site.held("handler")
    site.code()
    reload = site.aside(node.reload)
    until(lambda: site.versions("added") == [2])
    site.open("handler")
    assert (helped.result(60), reload.result(60)) == ([1, 2], None)
    until(lambda: "helper" not in node.status())
    states = {name: status.state for name, status in node.status().items() if status.state != "running"}
    assert states == {"stopped": "stopped", "paused": "paused"}
    assert "deleted" not in node.status()
    node.restart_child("stopped")
    node.resume("paused")
    assert [node.result(sent) for sent in waiting] == [2, 2]


def test_a_pool_that_is_shrinking_can_be_stopped_and_deleted(site):
    node = site.start(child("pool", replicas=2, shutdown_s=0.05), child("other"))
    site.shut("handler")
    replies = []
    for count in (1, 2):
        replies.append(node.ref("pool").submit("slow"))
        until(lambda count=count: node.status()["pool"].running == count)
    old = site.pids()["pool"]
    site.tree(child("pool", shutdown_s=0.05), child("other"))
    site.code()
    reload = site.aside(node.reload)
    until(lambda: site.versions("other") == [2])
    node.terminate_child("pool")
    assert not any(map(is_alive, old))
    node.delete_child("pool")
    reload.result(60)
    for reply in replies:
        with pytest.raises(CallFailed, match="actor_stopped"):
            reply.result(60)


@pytest.mark.parametrize("backoff_s", [0, 20])
def test_a_child_that_keeps_failing_to_start_is_mended(site, backoff_s):
    site.code("# at init", "assert not (HERE / 'outage').exists()")
    node = site.start(child("a"), max_restarts="unlimited", backoff_s=backoff_s)
    (site.folder / "outage").touch()
    kill(site.pids()["a"][0])
    until(lambda: "AssertionError" in (node.status()["a"].last_error or ""))
    waiting = node.ref("a").submit("version")
    site.code()
    node.reload()
    assert waiting.result(60) == 3


UPGRADED = """
@upgrades(lambda v1: {"items": [["old", item] for item in v1["items"]]})
class Log(BaseModel):
    items: list[Any] = []

@upgrades(lambda v1: {"words": v1["name"].split()})
class Job(BaseModel):
    words: list[str]

class Keeper(Plain):
    @handler
    def job(self, job: Job) -> list[Any]:
        return [*self.state.items, job.words]
"""


def test_waiting_mail_and_state_are_upgraded(site):
    old = "class Keeper(Plain):\n"
    first = (
        "class Job(BaseModel):\n    name: str\n" + old + "    @handler\n    def job(self, job: Job): ...\n"
    )
    site.code(old, first)
    node = site.start(child("a", "Keeper"), child("chat", "Keeper", keyed=True), child("stopped", "Keeper"))
    names = ["a", "chat/x", "stopped"]
    for name in names:
        node.ref(name).call("add", 1)
        node.pause(name.partition("/")[0])
    node.terminate_child("stopped")
    waiting = [node.ref(name).send("job", {"name": "sent before"}) for name in names]
    site.code(old, UPGRADED)
    node.reload()
    waiting += [node.ref(name).send("job", {"words": ["after"]}) for name in names]
    node.restart_child("stopped")
    for name in names:
        node.resume(name.partition("/")[0])
    expected = [[["old", 1], ["sent", "before"]]] * 3 + [[["old", 1], ["after"]]] * 3
    assert [node.result(sent, 60) for sent in waiting] == expected


@pytest.mark.slow
def test_reloads_that_are_asked_for_at_once_take_turns(site):
    node = site.start(child("a"))
    site.code()
    for reload in [site.aside(node.reload) for _ in range(3)]:
        reload.result(60)
    assert len(node.events(kind="reloaded")) == 3
    assert site.versions("a") == [2]
