"""Starting: specs, TOML, scripts, failures and state directories."""

import os
import stat
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

import psutil
import pytest
from pydantic import BaseModel
from support import ROOT

from bulkheads import Actor, Child, InvalidSpec, NodeDown, StartFailed, Supervisor, connect, handler, start


class Plain(Actor):
    def __init__(self, size: int = 0):
        self.size = size

    @handler
    def get(self) -> int:
        return self.size


class Broken(Actor):
    def __init__(self):
        raise RuntimeError("no database")


class Tally(BaseModel):
    total: int = 0


class Stateful(Actor):
    state: Tally


class TwoArguments(Actor):
    @handler
    def add(self, a: int, b: int): ...


def own_children():
    return {child.pid for child in psutil.Process().children(recursive=True)}


def run_script(tmp_path, text):
    (tmp_path / "script.py").write_text(textwrap.dedent(text))
    return subprocess.run(
        [sys.executable, "script.py"], cwd=tmp_path, capture_output=True, text=True, timeout=60
    )


@pytest.mark.parametrize(
    ("make", "hint"),
    [
        (lambda: Supervisor("s", strategy="one_for_al"), "strategy = 'one_for_al'.*'one_for_all'"),
        (lambda: Child("c", Plain, max_atempts=2), "'max_atempts' is not a setting.*'max_attempts'"),
        (lambda: Child("c", Plain, replicas=0), "replicas = 0.*nearest valid value is 1"),
        (lambda: Child("c", "counter.Counter"), "'counter:Counter'"),
        (lambda: Child("c", Plain()), "the class itself"),
        (lambda: Child("c", Plain, significant=True), "transient"),
        (lambda: Child("c", Plain, subscribe=["a..b"]), "not a topic"),
        (lambda: Supervisor("s", [Child("c", Plain), Child("c", Plain)]), "used twice"),
        (lambda: start(Supervisor("s"), fsinc=True), "'fsinc' is not a setting.*'fsync'"),
        (lambda: start(Supervisor("s", [Child("c", Plain, args={"sise": 1})])), "'sise'.*'size'"),
        (lambda: start(Supervisor("s", [Child("c", Stateful, replicas=2)])), "replicas = 2"),
        (lambda: start(Supervisor("s", [Child("c", TwoArguments)])), "one payload argument"),
        (lambda: start(Supervisor("s", [Child("c", Tally)])), "subclass of bulkheads.Actor"),
        (lambda: start("no-such-file.toml"), "cannot be read"),
    ],
)
def test_a_wrong_spec_is_refused_before_anything_starts(make, hint):
    before = own_children()
    with pytest.raises(InvalidSpec, match=hint):
        make()
    assert own_children() <= before


def test_a_class_inside_a_function_is_refused():
    class Local(Actor): ...

    with pytest.raises(InvalidSpec, match="top level"):
        Child("c", Local)


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ('name = "a"\nstratgy = "one_for_one"', "'stratgy' is not a setting.*'strategy'"),
        ('name = "a"\n[[children]]\nname = "c"\nactor = "m:C"\nrestart = "permanant"', "'permanent'"),
        ('name = "a"\n[[children]]\nname = "c"', "has no actor"),
        ('name = "a"\n[[children]]\nname = "c"\nactor = "m:C"\nfsync = true', "top of the file"),
        ('name = "a"\nmax_restarts = "never"', "'unlimited'"),
        ("name = ", "not valid TOML"),
    ],
)
def test_a_wrong_toml_file_names_the_key_and_the_mend(tmp_path, text, hint):
    (tmp_path / "tree.toml").write_text(text)
    with pytest.raises(InvalidSpec, match=f"tree.toml: .*{hint}"):
        start(tmp_path / "tree.toml")


@pytest.mark.parametrize(
    ("actor", "hint"),
    [
        (Broken, "RuntimeError: no database"),
        ("nowhere:Thing", "No module named 'nowhere'"),
        ("json:Nothing", "no 'Nothing'"),
    ],
)
def test_a_failed_start_gives_the_cause_and_leaves_no_process(actor, hint):
    before = own_children()
    with pytest.raises(StartFailed, match=hint):
        start(Supervisor("root", [Child("fine", Plain), Child("bad", actor)]))
    assert own_children() <= before


@pytest.mark.parametrize(
    ("code", "hint"), [("os.abort()", "SIGABRT"), ("time.sleep(100)", "start_timeout_s")]
)
def test_a_module_that_kills_or_blocks_its_importer_fails_the_start(tmp_path, code, hint):
    (tmp_path / "hostile.py").write_text(f"import os, time\n{code}")
    toml = 'name = "a"\n[[children]]\nname = "c"\nactor = "hostile:C"\n'
    (tmp_path / "tree.toml").write_text(toml + "start_timeout_s = 2" * ("sleep" in code))
    with pytest.raises(StartFailed, match=hint):
        start(tmp_path / "tree.toml")


@pytest.mark.slow
def test_a_missing_main_guard_is_named(tmp_path):
    done = run_script(
        tmp_path,
        """
        from bulkheads import Actor, Child, Supervisor, start
        class A(Actor): ...
        start(Supervisor("root", [Child("a", A)]))
        """,
    )
    assert done.returncode == 1
    assert "StartFailed" in done.stderr
    assert 'if __name__ == "__main__":' in done.stderr


@pytest.mark.slow
def test_a_script_that_never_stops_its_node_still_has_its_sends_handled(tmp_path):
    done = run_script(
        tmp_path,
        """
        from bulkheads import Actor, Child, Supervisor, handler, start
        class A(Actor):
            @handler
            def say(self, text: str): print(text)
        if __name__ == "__main__":
            start(Supervisor("root", [Child("a", A)])).ref("a").send("say", "goodbye")
        """,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "goodbye\n", "")


@pytest.mark.cold
@pytest.mark.slow
def test_the_supervisor_process_never_loads_pydantic_or_the_users_code(run):
    node = run(Child("a", Plain))
    assert not [found for found in psutil.Process(node.pid).memory_maps() if "pydantic" in found.path]


def test_a_second_node_is_told_to_connect(run):
    first = run(Child("a", Plain, args={"size": 3}))
    with pytest.raises(StartFailed, match="connect"):
        run(Child("a", Plain))
    with connect(first.state_dir) as guest:
        assert guest.ref("a").call("get") == 3


@pytest.mark.parametrize("folder", ["state", "état ☃ ?#%", "long" * 60, os.fsdecode(b"\xff")], ids=range(4))
def test_any_state_directory_works_and_is_private(run, tmp_path, folder):
    from bulkheads.runtime.system.statedir import read_address

    node = run(Child("a", Plain), state_dir=tmp_path / folder)
    assert (node.ref("a").call("get"), node.dead_letters()) == (0, [])
    socket = Path(os.fsdecode(read_address(node.state_dir).endpoint[len("ipc://") :]))
    for path in (node.state_dir, *node.state_dir.rglob("*"), socket, socket.parent):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path
    node.stop()
    assert not socket.parent.exists()


def test_a_stopped_node_raises_at_once_and_its_temporary_directory_is_gone():
    with start(Supervisor("root", [Child("a", Plain)])) as node:
        ref = node.ref("a")
        ref.call("get")
    assert not node.state_dir.exists()
    for use in (lambda: ref.send("get"), lambda: ref.call("get"), node.status, node.flush):
        with pytest.raises(NodeDown):
            use()


def test_connect_says_when_no_node_runs(tmp_path):
    with pytest.raises(NodeDown, match="No node is running"):
        connect(tmp_path, wait_s=0)


def test_the_links_for_editable_installs_match_what_is_built():
    root = ROOT
    built = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["only-include"]
    assert sorted(built) == sorted(
        path.name for path in (root / "src/bulkheads").iterdir() if path.is_symlink()
    )
