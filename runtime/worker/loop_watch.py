"""Tell the node whose code blocks a shared process's event loop, so that only that one pays."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import time
import traceback
from collections.abc import Callable

from ...protocols import frames
from ..client.waiting import call_on
from .connection import ActorConnection

log = logging.getLogger("bulkheads")

_LOOK_EVERY_S = 0.1
_BLOCKED_LOOKS = 3
_WARN_AFTER_LOOKS = 10


class LoopWatch:
    def __init__(
        self,
        connection: ActorConnection,
        loop: asyncio.AbstractEventLoop,
        holder: Callable[[], tuple[int, str]],
    ) -> None:
        self._connection, self._loop, self._holder = connection, loop, holder
        self._main = threading.get_ident()
        self._has_turned = True
        self._blocker = 0
        self._warned: set[str] = set()
        self._wanted = threading.Event()
        if connection.watches:
            threading.Thread(target=self._watch, name="bulkheads-loop-watch", daemon=True).start()

    def begin(self) -> None:
        if not self._wanted.is_set():
            self._wanted.set()

    def _on_turn(self) -> None:
        self._has_turned = True
        self._tell(0, 0)

    def _tell(self, blocker: int, for_s: float) -> None:
        with self._connection.lock:
            if blocker != self._blocker:
                self._blocker = blocker
                self._connection.send(frames.LoopBlocked(blocker, for_s))

    def _watch(self) -> None:
        last, looks = 0, 0
        while self._wanted.wait():
            if self._has_turned:
                if not self._connection.busy:
                    self._wanted.clear()
                self._has_turned, looks = False, 0
                call_on(self._loop, self._on_turn)
            time.sleep(_LOOK_EVERY_S)
            holder, doing = self._holder()
            last, looks = holder, looks + 1 if holder == last else 1
            if not self._has_turned:
                self._wanted.set()
                if holder and looks >= _BLOCKED_LOOKS:
                    self._tell(holder, looks * _LOOK_EVERY_S)
                if holder and looks == _WARN_AFTER_LOOKS and not self._connection.is_debugged:
                    self._warn(doing)

    def _warn(self, doing: str) -> None:
        if doing not in self._warned and (frame := sys._current_frames().get(self._main)):
            self._warned.add(doing)
            log.warning(
                "No other async handler in this process can run, since %s blocks the event loop. Await an "
                "async call there, use asyncio.to_thread, or make the handler a plain def. It is at:\n%s",
                doing,
                "".join(traceback.format_stack(frame, 6)).rstrip(),
            )
