"""A scripted model. Its first `slugs` fails its tests, and its first `words` fails its review."""

import contextlib
from collections.abc import Iterator

from team import Code, Feature, Orchestrator, Plan, Review, TestRunner, Writer

from bulkheads.agents.testing import ModelServer, Request

PLAN = Plan(
    features=[
        Feature(module="slugs", spec="slugify(title) joins its words with hyphens, in lower case."),
        Feature(module="words", spec="count_words(text) counts the words between any white space."),
    ]
)

TESTS = """import unittest

import {module}


class Test(unittest.TestCase):
    def test_it(self):
        self.assertEqual({module}.{call}, {expected!r})
"""


def slugs(mended: bool) -> Code:
    return Code(
        source=f'def slugify(title):\n    return "-".join(title{".lower()" if mended else ""}.split())\n',
        tests=TESTS.format(module="slugs", call="slugify('Hello World')", expected="hello-world"),
    )


def words(mended: bool) -> Code:
    return Code(
        source=f"def count_words(text):\n    return len(text.split({'' if mended else repr(' ')}))\n",
        tests=TESTS.format(module="words", call="count_words('one two')", expected=2),
    )


def script(request: Request) -> object:
    if request.system == Orchestrator.system:
        return PLAN
    if request.system == Writer.system:
        write = slugs if '"module":"slugs"' in request.prompt else words
        return write(mended='"last_failure":null' not in request.prompt)
    if request.system == TestRunner.system:
        return next((line for line in request.prompt.splitlines() if "Error: " in line), "The tests failed.")
    if "split(' ')" in request.prompt:
        return Review(approved=False, comment="It splits on single spaces, and not on any white space.")
    return Review(approved=True, comment="It meets its spec.")


@contextlib.contextmanager
def model() -> Iterator[None]:
    with ModelServer(script) as server, server.sealed():
        yield
