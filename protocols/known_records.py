"""Lets a value that is checked again and again, as a state is, cost only the records that have changed."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

Records = dict[bytes, Any]


class KnownRecords:
    """The models and dataclasses that passed in the last reading, by their encoding.

    They are shared between readings, so what is read with these is only to be checked, and never used.
    """

    LARGEST_BYTES = 4096
    """A larger one is known by its parts, which need not all change when it does."""

    def __init__(self) -> None:
        self._last: dict[object, Records] = {}
        self._next: defaultdict[object, Records] = defaultdict(dict)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        self._last, self._next = self._next, defaultdict(dict)
        try:
            yield
        except BaseException:
            self._next = defaultdict(dict, self._last)  # the value is about to be put back
            raise
        finally:
            self._last = {}

    def of(self, decoder: object) -> tuple[Records, Records]:
        """Those of the last reading and of this one. Each decoder allows other classes."""
        return self._last.get(decoder, {}), self._next[decoder]
