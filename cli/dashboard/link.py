"""The dashboard's handle on a node, which may be down, restarting or frozen at any moment."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeVar

from bulkheads import BulkheadsError, Node

from ...protocols import frames
from ..common import attach

T = TypeVar("T")

_MAX_PENDING = 16
_RUNNING_S = 1.0


class NodeLink:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._node: Node | None = None
        self._joining = threading.Lock()
        self._places = threading.Semaphore(_MAX_PENDING)

    def ask(self, question: Callable[[Node], T]) -> Future[T]:
        """In a thread of its own, since a handle waits for as long as its node is frozen."""
        if not self._places.acquire(blocking=False):
            raise BulkheadsError(f"The node has yet to answer {_MAX_PENDING} earlier requests. Wait for it.")
        answer: Future[T] = Future()
        threading.Thread(target=self._answer, args=(question, answer), daemon=True).start()
        return answer

    def ask_briefly(self, request: frames.Request) -> Any:
        with contextlib.suppress(BulkheadsError, TimeoutError):
            return self.ask(lambda node: node._ask_briefly(request)).result(_RUNNING_S)
        return None

    def close(self) -> None:
        if self._node:
            self._node.close()

    def _answer(self, question: Callable[[Node], T], answer: Future[T]) -> None:
        try:
            answer.set_result(question(self._join()))
        except Exception as error:
            answer.set_exception(error)
        finally:
            self._places.release()

    def _join(self) -> Node:
        with self._joining:
            self._node = self._node or attach(self._state_dir)  # from then on it follows each later node
            return self._node
