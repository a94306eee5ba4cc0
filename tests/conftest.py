import contextlib
import dataclasses
import gc
import os
import signal
import sys
import tempfile
import types

import pytest
import warm
from support import leftovers
from support.cluster import site  # noqa: F401

import bulkheads


def pytest_addoption(parser):
    parser.addoption("--cold", action="store_true", help="start every process in a fresh interpreter")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the tests import is large and lasts, so the garbage collector would walk it for nothing."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


@pytest.fixture(autouse=True, scope="session")
def _surroundings(request, tmp_path_factory):
    for name in list(os.environ):
        if name.startswith(
            ("ANTHROPIC_", "OPENAI_", "LANGSMITH_", "LANGCHAIN_", "SENTRY_")
        ) or name.lower().endswith("_proxy"):
            del os.environ[name]
    os.environ.update(
        PYDANTIC_AI_NO_BANNER="1", PYDANTIC_AI_NO_VERSION_CHECK="1", OPENAI_AGENTS_DISABLE_TRACING="1"
    )
    # `nohup` and `&` leave these ignored, and so they would be in each process that a test means to signal.
    for number in (signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)
    tmp_path_factory.getbasetemp()  # made now, since it is pytest's to remove
    with leftovers.none_allowed():
        if request.config.getoption("--cold") or sys.platform != "linux":
            yield types.SimpleNamespace()
        else:
            with contextlib.closing(warm.Templates()) as templates:
                yield templates


@pytest.fixture(autouse=True, scope="module")
def _module_starts(request, _surroundings):
    _choose_starts(request, _surroundings)
    yield
    leftovers.check_files()


@pytest.fixture(autouse=True)
def _test_starts(request, _surroundings):
    _choose_starts(request, _surroundings)


def _choose_starts(request, templates):
    templates.enabled = not request.node.get_closest_marker("cold")
    templates.with_sdk = bool(request.node.get_closest_marker("sdk"))
    templates.bridged = "site" in request.fixturenames


def quick_to_retry(spec):
    """By default a last attempt waits for seconds, which only the tests of that should."""
    if isinstance(spec, bulkheads.Supervisor):
        return dataclasses.replace(spec, children=list(map(quick_to_retry, spec.children)))
    return spec if spec.retry_backoff_s is not None else dataclasses.replace(spec, retry_backoff_s=0.1)


@pytest.fixture
def run(tmp_path):
    """Start a node in this test's state directory, from a tree or from children. It stops with the test."""
    with contextlib.ExitStack() as nodes:

        def start(*children, state_dir=tmp_path / "state", **settings):
            children = [quick_to_retry(child) for child in children]
            is_tree = len(children) == 1 and isinstance(children[0], bulkheads.Supervisor)
            tree = children[0] if is_tree else bulkheads.Supervisor("root", children, max_restarts=None)
            return nodes.enter_context(bulkheads.start(tree, state_dir=state_dir, **settings))

        yield start


@pytest.fixture
def own_tmpdir(monkeypatch):
    """For tests that kill the processes which would have removed their temporary files."""
    with tempfile.TemporaryDirectory() as folder:
        monkeypatch.setenv("TMPDIR", folder)
        yield
