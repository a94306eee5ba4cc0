"""A node and a model server for agent tests. A real node is shared, as the SDK takes seconds to import."""

import contextlib
import itertools
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from bulkheads import CallFailed, Child, Node, Supervisor, start
from bulkheads.agents.testing import ModelServer
from bulkheads.testing import Harness
from support import until
from support.actors.agents import Analyst

_numbers = itertools.count()


@dataclass
class Rig:
    node: Node
    server: ModelServer
    state_dir: Path
    added: list[str] = field(default_factory=list)

    def add(self, actor, script=None, *, name=None, child=None, **args):
        """Start an actor that lasts for this test. `child` holds more of its `Child`'s settings."""
        if script is not None:
            self.server.script = script
        name = name or f"actor{next(_numbers)}"
        spec = Child(name, actor, args=args, **{"retry_backoff_s": 0.001} | (child or {}))
        self.node.start_child("root", spec)
        self.added.append(name)
        return self.node.ref(name)

    def remove(self, name):
        self.node.terminate_child(name)
        self.node.delete_child(name)
        self.added.remove(name)

    def failures(self, reply):
        """The reason of each attempt that this message has used."""
        spans = self.node.trace(reply.message_id)
        return [
            f.reason for span in spans if span.id == reply.message_id for f in span.failures if not f.free
        ]

    def helpers(self):
        return [name for name in self.node.status() if name not in ("root", "analyst", *self.added)]

    def wait_until_handled(self, ref, count=1):
        until(lambda: self.node.status()[ref.name].handled >= count)


def failure_of(reply):
    with pytest.raises(CallFailed) as caught:
        reply.result(60)
    return caught.value


def blocks(request, kind):
    return [block for message in request.messages for block in message["content"] if block["type"] == kind]


def tasks_in(request):
    return [block["text"][:6] for block in blocks(request, "text") if block["text"].startswith("Task")]


def is_append_only(requests):
    return all(b.messages[: len(a.messages)] == a.messages for a, b in itertools.pairwise(requests))


TREE = Supervisor("root", [Child("analyst", Analyst)], max_restarts=None)


@contextlib.contextmanager
def sealed_server():
    with ModelServer() as server, server.sealed(), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTHER_KEY", "sk-other-dummy-key")
        yield server


@pytest.fixture(scope="module")
def shared_rig(tmp_path_factory):
    state_dir = tmp_path_factory.mktemp("agents") / "state"
    with sealed_server() as server, start(TREE, state_dir=state_dir) as node:
        yield Rig(node, server, state_dir)


@pytest.fixture
def rig(shared_rig):
    """Every test also shows that no request broke a rule of the API."""
    server = shared_rig.server
    for records in (server.requests, server.finished, server.violations):
        records.clear()
    yield shared_rig
    for name in reversed(shared_rig.added.copy()):
        shared_rig.remove(name)
    assert server.violations == []


@pytest.fixture
def harness_rig():
    """For what needs no process of its own and no real clock."""
    with sealed_server() as server, Harness(TREE) as node:
        yield Rig(node, server, Path(node.state_dir))
    assert server.violations == []
