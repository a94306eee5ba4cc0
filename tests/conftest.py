import contextlib
import os

import pytest
from cluster_rig import site  # noqa: F401

import bulkheads


@pytest.fixture(autouse=True, scope="session")
def _no_ambient_endpoints():
    for name in list(os.environ):
        if name.startswith("ANTHROPIC_") or name.lower().endswith("_proxy"):
            del os.environ[name]


@pytest.fixture
def run(tmp_path):
    """Start a node in this test's state directory, from a tree or from children. It stops with the test."""
    with contextlib.ExitStack() as nodes:

        def start(*children, state_dir=tmp_path / "state", **settings):
            is_tree = len(children) == 1 and isinstance(children[0], bulkheads.Supervisor)
            tree = children[0] if is_tree else bulkheads.Supervisor("root", children, max_restarts=None)
            return nodes.enter_context(bulkheads.start(tree, state_dir=state_dir, **settings))

        yield start
