"""The fixtures `harness` and `start_node`. Every run of pytest loads this, so it imports the rest on use."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..supervisor.host.node import Node
    from .harness import Harness

_NODES = pytest.StashKey["list[Node]"]()
_PASSED = pytest.StashKey[bool]()


@pytest.fixture
def harness(request: pytest.FixtureRequest) -> Iterator[Callable[..., Harness]]:
    """Make a `Harness`, with its arguments. It is closed with the test."""
    from .harness import Harness

    with contextlib.ExitStack() as stack:

        def make(*tree: Any, **options: Any) -> Harness:
            made = Harness(*tree, **options)
            stack.callback(lambda: made._leave(hurried=not request.node.stash.get(_PASSED, False)))
            request.node.stash.setdefault(_NODES, []).append(made)
            return made

        yield make


@pytest.fixture
def start_node(
    request: pytest.FixtureRequest, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Callable[..., Node]]:
    """Start a real node from a tree, a TOML file, children or classes. It is stopped with the test."""
    from ..supervisor.host.start import start
    from .trees import tree_of

    with contextlib.ExitStack() as stack:

        def make(*tree: Any, state_dir: Any = None, **settings: Any) -> Node:
            state_dir = state_dir or tmp_path_factory.mktemp("bulkheads")
            node = stack.enter_context(start(tree_of(tree), state_dir=state_dir, **settings))
            request.node.stash.setdefault(_NODES, []).append(node)
            return node

        yield make


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, Any, None]:
    report = (yield).get_result()
    if report.when == "teardown":
        item.stash[_NODES] = []  # pytest keeps every item to the end of the run
    elif nodes := item.stash.get(_NODES, None):
        item.stash[_PASSED] = report.passed and report.when == "call"
        if report.failed:
            from .report import report_on

            report.sections += [("bulkheads", text) for node in nodes if (text := report_on(node))]
