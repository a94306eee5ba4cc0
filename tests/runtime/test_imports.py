"""What an actor's modules make at import is its own, and only libraries that cannot tell are shared."""

import os
import random
import signal
import sys
import textwrap

import psutil
import pytest
from support import is_alive, kill, note, notes, pid_of, until

from bulkheads import Child, ChildError, StartFailed
from bulkheads.runtime.forkserver import orphans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the default is exec")

ACTOR = """
import os, sys
from bulkheads import Actor, handler

class App(Actor):
    @handler
    def value(self, expression: str):
        return eval(expression)
"""
IMPORTER = "import os\nIMPORTER = os.getpid()\n"


class Project:
    def __init__(self, folder, run):
        self.folder, self.site, self._run = folder, folder / "site-packages", run

    def write(self, name, text, where=None):
        path = (where or self.folder) / f"{name}.py"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)

    def library(self, name, text=""):
        self.write(name, IMPORTER + textwrap.dedent(text), self.site)

    def child(self, name, text="", where=None, **settings):
        self.write(f"app_{name}", IMPORTER + textwrap.dedent(text) + ACTOR, where)
        return Child(name, f"app_{name}:App", **settings)

    def start(self, *children):
        self.node = self._run(*children)
        return self.node

    def value(self, name, expression):
        return self.node.ref(name).call("value", expression)

    def shares(self, name, module):
        return self.value(name, f"sys.modules[{module!r}].IMPORTER != os.getpid()")


@pytest.fixture
def project(tmp_path, monkeypatch, run):
    made = Project(tmp_path, run)
    made.site.mkdir()
    monkeypatch.syspath_prepend(made.site)
    monkeypatch.syspath_prepend(tmp_path)
    return made


def test_generators_files_and_pools_are_each_actors_own_and_new_at_a_restart(project):
    source = """
        import random
        from concurrent.futures import ThreadPoolExecutor
        RNG, FILE, POOL = random.Random(), open(__file__), ThreadPoolExecutor(1)
        POOL.submit(int).result()
    """
    node = project.start(project.child("a", source), Child("b", "app_a:App"))
    look = "RNG.random(), POOL.submit(FILE.read, 6).result()"
    seen = [project.value("a", look), project.value("b", look)]
    node.restart("a")
    seen.append(project.value("a", look))
    assert len({number for number, _ in seen}) == 3
    assert [text for _, text in seen] == ["import"] * 3


UNSHARED = {
    "thread": "import threading, time; threading.Thread(target=time.sleep, args=[600], daemon=True).start()",
    "native_thread": (
        "import ctypes; libc = ctypes.CDLL(None); "
        "libc.pthread_create(ctypes.byref(ctypes.c_ulong()), None, libc.pause, None)"
    ),
    "connection": "import socket; SOCKET = socket.socket()",
    "child": "import subprocess; CHILD = subprocess.Popen(['sleep', '600'])",
    "generator": "import random; NUMBER = random.Random().random()",
    "identity": "import uuid; ID = uuid.uuid4()",
    "folder": "import atexit; os.mkdir(OWN := f'{__file__}.{IMPORTER}'); atexit.register(os.rmdir, OWN)",
    "setter": "os.environ['SET_BY_A_LIBRARY'] = '1'",
    "configurer": "import logging; logging.basicConfig()",
    "dependent": "import lib_generator",
    "by_name": "import importlib; importlib.import_module('lib_generator')",
    "framework": "import settings",
}


def test_a_library_is_shared_unless_its_import_leaves_something(project):
    project.write("settings", IMPORTER)
    project.library("lib_plain", "import lib_inner")
    project.library("lib_inner")
    for name, source in UNSHARED.items():
        project.library(f"lib_{name}", source)
    imports = "".join(f"import lib_{name}\n" for name in (*UNSHARED, "plain"))
    project.start(project.child("a", imports), project.child("bystander"))
    assert [name for name in UNSHARED if project.shares("a", f"lib_{name}")] == []
    assert not project.shares("a", "settings")
    assert project.shares("a", "lib_plain") and project.shares("a", "lib_inner")
    assert project.value("bystander", "os.getenv('SET_BY_A_LIBRARY')") is None


@pytest.mark.slow
def test_a_library_is_shared_though_it_is_slow_enough_for_a_warning(project, tmp_path):
    surveyed = str(tmp_path / "surveyed")
    project.library("heavy", f"import time; os.path.exists({surveyed!r}) or time.sleep(10.5)")
    project.start(project.child("a", f"import heavy; open({surveyed!r}, 'w').close()", start_timeout_s=100))
    assert project.shares("a", "heavy")


def test_what_a_failed_import_left_of_an_unshared_package_costs_other_libraries_nothing(project):
    source = "import uuid; ID = uuid.uuid4()\ntry: import drawn.extra\nexcept ImportError: pass"
    project.library("drawn/__init__", source)
    project.library("drawn/extra/__init__", "from . import part; import not_installed")
    project.library("drawn/extra/part")
    project.library("plain")
    project.start(project.child("a", "import drawn, plain"))
    assert project.shares("a", "plain") and not project.shares("a", "drawn")


def test_a_member_that_a_package_imports_lazily_counts_for_all_who_use_it(project):
    project.library("drawn", "import uuid; ID = uuid.uuid4()\nclass Thing: pass")
    lazy = "def __getattr__(name):\n    if name != 'Thing': raise AttributeError(name)\n"
    project.library("lazy", lazy + "    globals()[name] = __import__('drawn').Thing\n    return Thing")
    for name in ("first", "second"):
        project.library(name, "from lazy import Thing")
    project.library("plain")
    project.start(project.child("a", "import first, second, plain"))
    assert project.shares("a", "plain") and not project.shares("a", "second")


def test_a_shared_librarys_generator_is_each_actors_own(project):
    """aiohttp makes one, and the model's SDK imports aiohttp wherever that is installed."""
    project.library("dice", "import random; ANY, FIXED = random.Random(), random.Random(7)")
    project.library("lucky", "import dice; VALUE = dice.ANY.random()")
    project.start(project.child("a", "import dice"), project.child("b", "import dice, lucky"))
    assert project.shares("a", "dice") and project.shares("b", "dice") and not project.shares("b", "lucky")
    project.node.start_child("root", project.child("c", "import dice"))
    assert len({project.value(name, "dice.ANY.random()") for name in "ac"}) == 2
    assert {project.value(name, "dice.FIXED.random()") for name in "ac"} == {random.Random(7).random()}


@pytest.mark.parametrize("order", ["setter first", "setter last", "setter added"])
def test_a_library_sees_the_variables_that_its_own_actor_set(project, order):
    project.library("reader", "COLOUR = os.getenv('COLOUR')")
    project.library("blind", "SIZE = os.getenv('SIZE')")
    setter = project.child("setter", "os.environ['COLOUR'] = 'red'\nimport reader, blind")
    plain = project.child("plain", "import reader, blind")
    if order == "setter added":
        project.start(plain).start_child("root", setter)
    else:
        project.start(*([setter, plain] if order == "setter first" else [plain, setter]))
    assert [project.value(name, "reader.COLOUR") for name in ("setter", "plain")] == ["red", None]
    assert project.shares("plain", "blind")
    assert project.shares("setter", "blind") == (order == "setter first")
    (project.folder / "app_setter.py").unlink()
    project.node.restart("setter")
    assert project.value("setter", "reader.COLOUR") == "red"


@pytest.mark.parametrize("patcher_is_first", [True, False])
def test_a_library_sees_the_patches_and_the_path_that_its_own_actor_made(project, patcher_is_first):
    project.library("copier", "from time import sleep")
    project.library("backend", "import sqlite3")
    project.library("versioned", "VERSION = 'installed'")
    project.write("vendor/versioned", "VERSION = 'vendored'")
    imports = "import copier, backend, versioned\n"
    sources = {
        "patcher": "import time; time.sleep = print\n",
        "replacer": "import sys, json; sys.modules['sqlite3'] = json\n",
        "vendorer": f"import sys; sys.path.insert(0, {str(project.folder / 'vendor')!r})\n",
        "plain": "",
    }
    children = [project.child(name, source + imports) for name, source in sources.items()]
    project.start(*(children if patcher_is_first else reversed(children)))
    look = "copier.sleep.__name__, backend.sqlite3.__name__, versioned.VERSION"
    assert {name: list(project.value(name, look)) for name in sources} == {
        "patcher": ["print", "sqlite3", "installed"],
        "replacer": ["sleep", "json", "installed"],
        "vendorer": ["sleep", "sqlite3", "vendored"],
        "plain": ["sleep", "sqlite3", "installed"],
    }


@pytest.mark.parametrize("configurer_is_first", [True, False])
@pytest.mark.parametrize("setting", ["kit.MODE = 1", "kit.OPTIONS['mode'] = 1", "kit.settings.mode = 1"])
def test_a_librarys_module_sees_what_its_own_actor_configured(project, setting, configurer_is_first):
    project.library("kit", "class Settings: mode = 0\nMODE, OPTIONS, settings = 0, {'mode': 0}, Settings()")
    project.library("plugin", "import kit\nMODE = kit.MODE + kit.OPTIONS['mode'] + kit.settings.mode")
    children = [
        project.child("a", f"import kit\n{setting}\nimport plugin"),
        project.child("b", "import plugin"),
    ]
    project.start(*(children if configurer_is_first else reversed(children)))
    assert [project.value(name, "plugin.MODE") for name in "ab"] == [1, 0]
    assert project.shares("b", "kit")


@pytest.mark.parametrize(
    ("setup", "look"),
    [
        ("logging.config.dictConfig({'version': 1})", "not talker.LOG.disabled"),
        ("logging.setLoggerClass(Own := type('Own', (logging.Logger,), {}))", "type(talker.LOG) is Own"),
        ("sys.stderr = open(os.devnull, 'w')", "talker.STREAM is sys.stderr"),
    ],
)
def test_a_library_meets_the_logging_that_was_set_up_before_its_import(project, setup, look):
    project.library("talker", "import logging, sys\nLOG, STREAM = logging.getLogger('talker'), sys.stderr")
    project.start(project.child("a", f"import logging.config, sys\n{setup}\nimport talker"))
    assert project.value("a", look) is True


@pytest.mark.slow
def test_gevent_patches_what_a_neighbour_imports_unpatched(project):
    project.library("copier", "from ssl import SSLContext")
    green = project.child("green", "from gevent import monkey\nmonkey.patch_all()\nimport copier")
    node = project.start(project.child("plain", "import copier"), green)
    (project.folder / "app_green.py").unlink()
    node.restart("green")
    origins = [project.value(name, "copier.SSLContext.__module__") for name in ("plain", "green")]
    assert origins == ["ssl", "gevent.ssl"]


def test_an_actor_whose_survey_failed_shares_nothing(project):
    project.library("plain")
    shy = "import plain\nassert 'survey' not in os.environ[{!r}]"
    project.start(project.child("a", "import plain"), project.child("shy", shy.format(orphans.MARKER)))
    assert [project.shares(name, "plain") for name in ("a", "shy")] == [True, False]


@pytest.mark.cold
def test_importing_multiprocessing_costs_no_sharing(project):
    project.library("plain")
    project.start(project.child("a", "import multiprocessing, plain"))
    assert project.shares("a", "plain")


def test_a_thread_that_only_the_fork_server_got_taints_no_actor(project, capfd):
    source = """
        import threading, time
        if open("/proc/self/comm").read() == "bulkheads-forks\\n":
            threading.Thread(target=time.sleep, args=[600], daemon=True).start()
    """
    project.library("devious", source)
    project.start(project.child("a", "import devious"))
    assert not project.shares("a", "devious")
    assert "a library of app_a:App left a thread" in capfd.readouterr().err


def test_an_installed_application_is_the_users_code(project):
    project.library("helpers")
    project.library("other")
    (project.site / "app-1.dist-info").mkdir()
    (project.site / "app-1.dist-info/RECORD").write_text("app_a.py,,\nhelpers.py,,\n")
    project.start(project.child("a", "import helpers, other", project.site))
    assert [project.shares("a", name) for name in ("app_a", "helpers", "other")] == [False, False, True]


def test_every_start_runs_the_code_of_the_last_start_or_reload(project):
    def write(version):
        project.write("package/__init__", "")
        project.write("package/part", f"VERSION = {version}")
        source = f"from package import part\nVERSION = {version}"
        return (
            project.child("a", source),
            project.child("stopped", source),
            project.child("k", source, keyed=True),
        )

    node = project.start(*write(1))
    node.terminate_child("stopped")
    write(2)
    node.reload()
    write(3)
    (project.folder / "package/part.py").unlink()
    node.restart("a")
    node.restart_child("stopped")
    for name in ("a", "stopped", "k/key"):
        assert project.value(name, "[VERSION, part.VERSION]") == [2, 2]


def test_what_preload_imports_is_shared_and_a_librarys_hook_runs_in_the_fork_server(project):
    project.library("heavy")
    base = """
        from bulkheads import Actor
        class Base(Actor):
            @classmethod
            def __preload__(cls):
                Base.warmed_in = os.getpid()
    """
    project.library("toolkit", base)
    own = """
        import toolkit
        from bulkheads import handler
        class Own(toolkit.Base):
            @classmethod
            def __preload__(cls):
                import heavy
            @handler
            def value(self, expression: str):
                return eval(expression)
    """
    project.child("a", own)
    node = project.start(Child("a", "app_a:Own"))
    assert project.shares("a", "heavy") and not project.shares("a", "app_a")
    assert project.value("a", "toolkit.Base.warmed_in") == node.stats().fork_server_pid


@pytest.mark.parametrize("added", [False, True])
def test_fork_shares_the_module_and_leaves_other_children_alone(project, added):
    plain = project.child("plain", "import random\nMODEL = random.random()")
    forked = [Child(name, "app_plain:App", start_method="fork") for name in "ab"]
    node = project.start(plain, *([] if added else forked))
    for child in forked if added else ():
        node.start_child("root", child)
    models = [project.value(name, "MODEL") for name in ("a", "b", "plain")]
    node.restart("a")
    assert project.value("a", "MODEL") == models[0] == models[1] != models[2]
    assert not project.shares("plain", "app_plain")


@pytest.mark.slow
def test_fork_shares_the_module_after_a_reload_and_after_its_servers_death(project):
    node = project.start(project.child("a", "VERSION = 1", start_method="fork"))
    server = psutil.Process(pid_of(node, "a")).ppid()
    project.child("a", "VERSION = 2")
    node.reload()
    assert project.value("a", "VERSION") == 2 and project.shares("a", "app_a")
    until(lambda: not is_alive(server))
    kill(psutil.Process(actor := pid_of(node, "a")).ppid())
    until(lambda: not is_alive(actor))
    assert project.shares("a", "app_a")


@pytest.mark.slow
def test_a_module_that_kills_the_server_of_fork_is_named(project):
    fine = project.child("fine", start_method="fork")
    with pytest.raises(StartFailed, match=r"(?s)bad.*exit code 4"):
        project.start(fine, project.child("bad", "os._exit(4)", start_method="fork"))


def test_a_child_that_is_added_shares_libraries_and_keeps_its_code(project):
    project.library("late")
    node = project.start()
    node.start_child("root", project.child("a", "import late\nVERSION = 1"))
    project.child("a", "VERSION = 2")
    node.restart("a")
    assert project.shares("a", "late")
    assert project.value("a", "VERSION") == 1


def test_a_child_that_failed_to_be_added_can_be_mended(project):
    node = project.start()
    with pytest.raises(ChildError, match="no setting"):
        node.start_child("root", project.child("a", "raise KeyError('no setting')"))
    node.start_child("root", project.child("a"))
    assert project.value("a", "1") == 1


@pytest.mark.slow
@pytest.mark.parametrize("method", [None, "fork"])
def test_an_added_import_that_hangs_holds_up_nobody_and_is_ended(project, method):
    node = project.start(project.child("a"))
    server, held = node.stats().fork_server_pid, project.folder / "held"
    source = f"import time, support\nsupport.note({str(held)!r}, os.getpid())\ntime.sleep(600)"
    stuck = project.child("stuck", source, start_timeout_s=1.5, start_method=method)
    with pytest.raises(ChildError, match="start_timeout_s"):
        node.start_child("root", stuck)
    until(lambda: not any(is_alive(int(pid)) for pid in notes(held)))
    node.restart("a")
    assert project.value("a", "os.getppid()") == server


def test_actors_are_heard_while_the_fork_server_imports_a_library(project, caplog):
    gate = project.folder / "gate"
    slow = f"""
        import importlib.util, pathlib, time
        if pathlib.Path("/proc/self/comm").read_text() == "bulkheads-forks\\n":
            print("importing", file=open({str(gate)!r} + ".reached", "w"))
            while not os.path.exists({str(gate)!r}):
                time.sleep(importlib.util.find_spec("absent") or 0.005)
    """
    project.library("slow", slow)
    spawn = "self.ctx.spawn(sys.modules['bulkheads'].Child('b', 'app_b:App')) and None"
    project.child("b", "import slow")
    node = project.start(project.child("a", "import logging"), project.child("victim"))
    project.value("a", spawn)
    until(lambda: notes(f"{gate}.reached"))
    project.value("a", "logging.getLogger('app').warning('heard')")
    kill(pid_of(node, "victim"), signal.SIGKILL)
    until(lambda: "heard" in caplog.text and "'victim' crashed" in caplog.text)
    note(gate, "")
    assert project.shares("b", "slow") and project.value("victim", "1") == 1


def test_the_survey_leaves_nothing_and_says_nothing(project, capfd):
    log = project.folder / "log"
    source = f"""
        import atexit, subprocess, support, tempfile
        print("imported")
        FOLDER, CHILD = tempfile.TemporaryDirectory(), subprocess.Popen(["sleep", "600"])
        support.note({str(log)!r}, f"{{CHILD.pid}} {{FOLDER.name}}")
        atexit.register(support.note, {str(log)!r}, "hook")
    """
    node = project.start(project.child("a", source))
    (surveyed, folder), (own, _) = map(str.split, notes(log))
    assert not is_alive(int(surveyed)) and not os.path.exists(folder) and is_alive(int(own))
    node.stop()
    assert notes(log).count("hook") == 1
    assert capfd.readouterr() == ("imported\n", "")


@pytest.mark.cold
@pytest.mark.slow
def test_an_agent_that_sets_variables_first_still_shares_the_sdk(project):
    source = """
        os.environ.update(ANTHROPIC_API_KEY="none", DEBUG="1", PORT="80")
        SDK_WAS_LOADED = "anthropic" in __import__("sys").modules
        from bulkheads import handler
        from bulkheads.agents import Agent
        class Helper(Agent):
            base_url, api_key_env = "http://127.0.0.1:9", "ANTHROPIC_API_KEY"
            @handler
            def value(self, expression: str):
                return eval(expression)
    """
    project.child("a", source)
    project.start().start_child("root", Child("a", "app_a:Helper"))
    assert project.value("a", "SDK_WAS_LOADED") and not project.shares("a", "app_a")
    assert project.value(
        "a", "sys.modules['bulkheads.agents.providers.warmup']._try_to_rehearse.cache_info().currsize"
    )
