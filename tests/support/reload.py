"""A project whose code and tree the reload tests edit while its node runs."""

import json

import bulkheads
from support import notes, until

ACTORS = """
import os, pathlib, time
from typing import Any
from pydantic import BaseModel
from bulkheads import Actor, Child, Down, handler, upgrades
from support import note, wait_for_file
from edited import VERSION

HERE = pathlib.Path(__file__).parent

def hold(point):
    if (HERE / f"{point}.shut").exists():
        note(HERE / f"{point}.held", os.getpid())
        wait_for_file(HERE / f"{point}.open")

hold(f"import-{VERSION}")
# at import

class Plain(Actor):
    def __init__(self, label: str = "", needs: str = "") -> None:
        self.label = self.ctx.ref(needs).call("version") if needs else label
        hold(f"init-{VERSION}")
        # at init

    @handler
    def version(self) -> int:
        return VERSION

    @handler
    def labelled(self) -> Any:
        return self.label

    @handler
    def slow(self, stop: bool = False) -> int:
        hold("handler")
        if stop:
            self.ctx.stop()
        return VERSION

    @handler
    def relay(self, number: int) -> None:
        self.ctx.ref(self.label).send("add", self.ctx.ref("pool").call("echo", number))

    @handler
    def echo(self, number: int) -> int:
        return number

    @handler
    def with_helper(self) -> list[int]:
        helper = self.ctx.spawn(Child("helper", "reloaded:Plain"), now=True)
        before = helper.call("version")
        hold("handler")
        return [before, helper.call("version")]

class Log(BaseModel):
    items: list[Any] = []

class Keeper(Plain):
    state: Log

    @handler
    def add(self, item: Any) -> None:
        self.state.items.append(item)

    @handler
    def items(self) -> list[Any]:
        return self.state.items

    @handler
    def watch(self, name: str) -> None:
        self.ctx.watch(name)

    @handler
    def down(self, down: Down) -> None:
        self.state.items.append([down.name, down.reason])

class Tidy(Plain):
    def __init__(self) -> None:
        self.label = (HERE / "left").read_text() if (HERE / "left").exists() else "nothing"

    def on_stop(self):
        (HERE / "left").write_text(f"left by {VERSION}")
"""


def child(name, actor="Plain", **settings):
    return {"name": name, "actor": f"reloaded:{actor}", **settings}


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key} = {_toml(item)}" for key, item in value.items()) + "}"
    return "[" + ", ".join(map(_toml, value)) + "]" if isinstance(value, list) else json.dumps(value)


class Site:
    def __init__(self, folder):
        self.folder, self.file, self.version = folder, folder / "bulkheads.toml", 0
        self.node = None
        self.code()

    def code(self, old="", new=""):
        """Write the next version."""
        assert old in ACTORS
        self.version += 1
        (self.folder / "reloaded.py").write_text(ACTORS.replace(old, new))
        (self.folder / "edited.py").write_text(f"VERSION = {self.version}\n")

    def tree(self, *children, **settings):
        table = {"name": "root", **settings, "children": list(children)}
        self.file.write_text("".join(f"{key} = {_toml(value)}\n" for key, value in table.items()))

    def start(self, *children, **settings):
        self.tree(*children, **settings)
        self.node = bulkheads.start(self.file, state_dir=self.folder / "state")
        return self.node

    def shut(self, point):
        (self.folder / f"{point}.shut").touch()

    def held(self, point):
        """The pid that waits there."""
        return int(until(lambda: notes(self.folder / f"{point}.held"))[-1])

    def open(self, point):
        (self.folder / f"{point}.open").touch()

    def versions(self, *names):
        return [self.node.ref(name).call("version", timeout_s=60) for name in names]

    def pids(self):
        return {name: status.pids for name, status in self.node.status().items()}

    def close(self):
        if self.node:
            self.node.stop()
