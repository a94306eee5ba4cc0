"""Random generators made in the fork server. Left alone, every actor would draw the same numbers."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator
from typing import Any

_unseeded: dict[random.Random, object] = {}
"""Each with the state in which it was last seen."""


@contextlib.contextmanager
def noting_generators() -> Iterator[None]:
    """Those that a library makes with no seed, as aiohttp does."""
    original = random.Random.seed

    def seed(self: random.Random, a: Any = None, version: int = 2) -> None:
        original(self, a, version)
        _unseeded.pop(self, None)
        if a is None and is_renewable(self):
            _unseeded[self] = self.getstate()

    random.Random.seed = seed  # type: ignore[method-assign]
    try:
        yield
    finally:
        random.Random.seed = original  # type: ignore[method-assign]


def is_renewable(generator: object) -> bool:
    """A subclass may keep its state anywhere."""
    return type(generator) is random.Random


def were_drawn_from() -> bool:
    """Since this was last asked."""
    drawn = {each: now for each, before in _unseeded.items() if (now := each.getstate()) != before}
    _unseeded.update(drawn)
    return bool(drawn)


def renew() -> None:
    """In a new actor. The `random` module sees to its own generator."""
    while _unseeded:
        _unseeded.popitem()[0].seed()
    if numpy_random := sys.modules.get("numpy.random"):  # loaded only under the start method "fork"
        numpy_random.seed()
