"""A node in a container, and one whose `current` link is moved."""

import os
import shutil
import signal
import subprocess
import sys

import psutil
import pytest
from support import kill, until
from support.machine import can_unshare
from warm import COMMAND

from bulkheads import connect

CODE = """import os, pathlib
from bulkheads import Actor, handler

class Site(Actor):
    @handler
    def release(self) -> list:
        import lazy
        return [{0}, lazy.NUMBER, int(pathlib.Path("number").read_text())]
"""
TOML = 'name = "app"\n[[children]]\nname = "site"\nactor = "shop:Site"\n'
SCRIPT = """import sys, bulkheads, shop
if __name__ == "__main__":
    tree = bulkheads.Supervisor("app", [bulkheads.Child("site", shop.Site)])
    bulkheads.start(tree, state_dir=sys.argv[1]).wait()
"""
CONTAINER = ["unshare", "-rmpf", "--mount-proc", "--kill-child"]


def make_release(folder, number):
    folder.mkdir(parents=True)
    files = {"shop.py": CODE.format(number), "lazy.py": f"NUMBER = {number}", "number": str(number)}
    for name, text in (files | {"bulkheads.toml": TOML, "app.py": SCRIPT}).items():
        (folder / name).write_text(text)


@pytest.mark.parametrize("how", ["cd", "file", "script"])
def test_a_reload_loads_the_release_that_the_link_now_leads_to(tmp_path, how):
    for number in (1, 2):
        make_release(tmp_path / f"releases/{number}", number)
    (current := tmp_path / "current").symlink_to("releases/1")
    state_dir, environment = tmp_path / "state", os.environ | {"PWD": str(current) if how == "cd" else "/"}
    command = {
        "cd": [COMMAND, "run", "--state-dir", state_dir],
        "file": [COMMAND, "run", current / "bulkheads.toml", "--state-dir", state_dir],
        "script": [sys.executable, current / "app.py", state_dir],
    }[how]
    with (
        subprocess.Popen(command, cwd=current, env=environment) as host,
        connect(state_dir, wait_s=30) as node,
    ):
        try:
            until(lambda: node.status()["site"].state == "running")
            (tmp_path / "next").symlink_to("releases/2")
            (tmp_path / "next").replace(current)
            assert node.ref("site").call("release") == [1, 1, 1]
            said = subprocess.run(
                [COMMAND, "reload", "--state-dir", state_dir], capture_output=True, text=True
            )
            assert said.stdout == f"Reloaded from {tmp_path / 'releases/2'}.\n"
            shutil.rmtree(tmp_path / "releases/1")
            assert node.ref("site").call("release") == [2, 2, 2]
            node.inject_fault("kill_supervisor")
            until(lambda: node.events(kind="recovered"))
            node.reload()
            assert node.ref("site").call("release") == [2, 2, 2]
        finally:
            node.stop()
    assert host.returncode == 0


@can_unshare
def test_a_node_that_is_pid_1_serves_another_container_and_leaves_no_zombie(tmp_path, own_tmpdir):
    make_release(app := tmp_path / "app", 1)
    state_dir, elsewhere = (os.path.join(os.environ["TMPDIR"], name) for name in ("state", "mounted"))
    os.mkdir(elsewhere)

    def in_container(*words):
        """It has the volume under another path, and nothing under the node's."""
        setup = 'mount --bind "$0" "$1" && mount -t tmpfs none "$0" && shift && exec "$@"'
        command = [
            *CONTAINER,
            "sh",
            "-c",
            setup,
            state_dir,
            elsewhere,
            COMMAND,
            "--state-dir",
            elsewhere,
            *words,
        ]
        return subprocess.run(command, capture_output=True, text=True, timeout=60)

    with subprocess.Popen([*CONTAINER, COMMAND, "run", "--state-dir", state_dir], cwd=app) as container:
        try:
            with connect(state_dir, wait_s=30) as node:
                assert (node.stats().host_pid, node.ref("site").call("release")) == (1, [1, 1, 1])
                node.inject_fault("kill_supervisor")
                until(lambda: node.events(kind="recovered"))
            (host,) = psutil.Process(container.pid).children()
            until(lambda: all(child.status() != psutil.STATUS_ZOMBIE for child in host.children()))
            assert "".join(in_container("call", "site", "release").stdout.split()) == "[1,1,1]"
            assert "already running" in in_container("run", app / "bulkheads.toml").stderr
            assert in_container("stop").stdout == "Stopped.\n"
            assert container.wait(30) == 0
        finally:
            if container.poll() is None:
                kill(container.pid, signal.SIGKILL)
