"""One reading for all the tabs that ask the same question."""

from __future__ import annotations

import json
import threading
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field

_FRESH_S = 0.9  # just under the page's interval, so that a single tab always gets news
_REST_FACTOR = 10  # a reading that is dear is repeated less often, and so takes a tenth of a core at most
_MAX_ANSWERS = 32


@dataclass
class _Answer:
    lock: threading.Lock = field(default_factory=threading.Lock)
    body: bytes = b""
    good_until: float = 0.0


class Shared:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._answers: dict[Hashable, _Answer] = {}

    def get(self, question: Hashable, read: Callable[[], object]) -> bytes:
        """The JSON of what `read` returns, or of what it returned a moment ago."""
        with self._lock:
            answer = self._answers.pop(question, _Answer())
            self._answers[question] = answer  # now the last to be dropped
            if len(self._answers) > _MAX_ANSWERS:
                del self._answers[next(iter(self._answers))]
        with answer.lock:
            if (began := time.monotonic()) >= answer.good_until:
                used_s = time.thread_time()
                answer.body = encode(read())
                answer.good_until = began + max(_FRESH_S, (time.thread_time() - used_s) * _REST_FACTOR)
            return answer.body

    def forget(self) -> None:
        with self._lock:
            self._answers.clear()


def encode(value: object) -> bytes:
    """In ASCII, so that lone surrogates survive."""
    return json.dumps(value, allow_nan=False, separators=(",", ":")).encode()
