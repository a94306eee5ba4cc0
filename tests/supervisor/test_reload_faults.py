"""A reload that meets bad code, or a death."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from support import is_alive, kill, sized, until
from support.reload import Site, child

from bulkheads import NodeDown, ReloadFailed

TREE = [child("first"), child("keeper", "Keeper"), child("chat", "Keeper", keyed=True)]
IMPORT, INIT = "# at import", "# at init"


@pytest.fixture(scope="module")
def serving(tmp_path_factory):
    with contextlib.closing(Site(tmp_path_factory.mktemp("site"))) as site:
        node = site.start(*TREE, max_restarts=0)
        node.ref("keeper").call("add", 1)
        node.ref("chat", "a").call("add", "text")
        yield site


@contextlib.contextmanager
def refused(site, cause):
    """The block spoils the project. Then a reload fails, and leaves every process as it was."""
    site.code()
    site.tree(*TREE)
    site.versions("chat/a")
    supervisor = psutil.Process(site.node.pid)
    pids, processes = site.pids(), set(supervisor.children(recursive=True))
    yield
    with pytest.raises(ReloadFailed, match=f"(?s)the old code still serves.*{cause}"):
        site.node.reload()
    assert site.versions("first", "keeper", "chat/a") == [1, 1, 1]
    assert site.pids() == pids
    assert site.node.dead_letters() == []
    until(lambda: set(supervisor.children(recursive=True)) <= processes)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        (IMPORT, "def (", "SyntaxError"),
        (IMPORT, "raise KeyError('no setting')", "no setting"),
        (IMPORT, "raise SystemExit(3)", r"sys.exit\(3\)"),
        (IMPORT, "os._exit(4)", "exit code 4"),
        (IMPORT, "os.kill(os.getpid(), 11)", "SIGSEGV"),
        (INIT, "assert self.ctx.name != 'keeper', 'no database'", "keeper failed.*no database"),
        (INIT, "assert self.ctx.key is None, 'no database'", "chat/a failed.*no database"),
        ("items: list[Any] = []", "items: list[str] = []", "keeper failed.*no longer fits"),
        ("items: list[Any] = []", "items: list[int] = []", "chat/a failed.*no longer fits"),
        ("class Keeper", "class Kept", "has no 'Keeper'"),
    ],
)
def test_bad_code_leaves_the_old_serving(serving, old, new, cause):
    with refused(serving, cause):
        serving.code(old, new)


def test_an_import_that_hangs_leaves_the_old_serving(serving):
    with refused(serving, "still being imported after start_timeout_s=0.5"):
        serving.code(IMPORT, "time.sleep(1000)")
        serving.tree(*(entry | {"start_timeout_s": 0.5} for entry in TREE))


@pytest.mark.parametrize(
    ("children", "cause"),
    [
        ([child("first", replicsa=2)], "Did you mean 'replicas'"),
        ([child("first", keyed=True)], "keyed cannot change"),
        ([child("new", subscribe=["system.*"]), child("first", args={"colour": 1})], "colour"),
        ([child("keys", keyed=True), child("new", args={"needs": "keys/a"}), child("x", "None")], "'None'"),
    ],
)
def test_a_bad_tree_leaves_the_old_serving(serving, children, cause):
    with refused(serving, cause):
        serving.tree(*children)


def test_a_file_that_is_not_toml_or_not_there_leaves_the_old_serving(serving):
    with refused(serving, "not valid TOML"):
        serving.file.write_text("name = ")
    with refused(serving, "cannot be read"):
        serving.file.unlink()


DEATHS = [
    (point, victim)
    for victim in ("supervisor", "fork server", "actor", "holder", "node")
    for point in ("import-2", "init-2", "handler")
]


@pytest.mark.parametrize(("point", "victim"), sized(DEATHS[::2], DEATHS))
@pytest.mark.slow
def test_a_death_in_any_phase_loses_nothing(tmp_path, point, victim):
    """The points are in the loading, the rehearsal and the change-over. The holder is what waits there."""
    with ThreadPoolExecutor() as threads, contextlib.closing(Site(tmp_path)) as site:
        tree = [child("keeper", "Keeper", shutdown_s=0.1), child("other")]
        node = site.start(*tree)
        old, stats = site.pids(), node.stats()
        site.shut(point)
        sent = [node.ref("keeper").send(*message) for message in [("add", 1), ("slow",), ("add", 2)]]
        until(lambda: node.status()["keeper"].handled)
        site.code()
        reload = threads.submit(node.reload)
        holder = site.held(point)
        if point == "handler":
            until(lambda: site.versions("other") == [2])
        processes = psutil.Process(node.pid).children(recursive=True)

        if victim == "node":
            node.stop()
            assert isinstance(reload.exception(60), ReloadFailed | NodeDown)
            assert not any(is_alive(process.pid) for process in processes)
            site.open(point)
            node = site.start(*tree)
        else:
            pids = {"supervisor": node.pid, "fork server": stats.fork_server_pid, "actor": old["keeper"][0]}
            kill(pids.get(victim, holder))
            site.open(point)
            if victim == "holder" and point == "init-2":  # a survey that is killed is made again
                assert "SIGKILL" in str(reload.exception(60))
                assert site.pids() == old
                node.reload()
            else:
                reload.result(60)
        node.result(sent[-1], 60)
        assert node.ref("keeper").call("items") == [1, 2]
        assert site.versions("keeper", "other") == [2, 2]
        assert node.dead_letters() == []
        until(lambda: len(psutil.Process(node.pid).children(recursive=True)) == 3)


def test_a_start_that_fails_only_after_the_change_over_is_reported(tmp_path):
    with contextlib.closing(Site(tmp_path)) as site:
        node = site.start(child("tidy", "Tidy"), max_restarts="unlimited")
        site.code('(HERE / "left").read_text()', '(HERE / "mended").read_text()')
        with pytest.raises(ReloadFailed, match=r"(?s)new code is in place.*tidy.*mended"):
            node.reload()
        (tmp_path / "mended").touch()
        assert site.versions("tidy") == [2]
