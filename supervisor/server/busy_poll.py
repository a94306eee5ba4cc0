"""The loop's brief busy wait."""

from __future__ import annotations

import os
from time import perf_counter

from ...runtime.system.sockets import Socket, readable


class BusyPoll:
    """Looks for a frame for a moment before its owner blocks, since waking a core is most of a round trip.

    It stops for a while when frames do not come in time, and for longer when other work wants the core.
    """

    _SPIN_S = 0.0004
    _CROWDED_S = 0.001

    def __init__(self) -> None:
        self._resume_at = 0.0
        self._misses = 0
        self._rest_s = 0.01

    def spin(self, socket: Socket) -> bool:
        """True if the socket became readable."""
        began = last = perf_counter()
        if began < self._resume_at:
            return False
        while not readable(socket):
            os.sched_yield()
            now = perf_counter()
            if now - last > self._CROWDED_S:
                self._rest_s = min(self._rest_s * 4, 5.0)
                self._resume_at = now + self._rest_s
                return False
            if now - began > self._SPIN_S:
                self._misses = min(self._misses + 1, 12)
                self._resume_at = now + 2**self._misses * 0.0001 if self._misses > 2 else 0.0
                return False
            last = now
        self._misses = 0
        self._rest_s = max(self._rest_s * 0.99, 0.01)
        return True
