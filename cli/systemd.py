"""Tell systemd how the node is, by the protocol of sd_notify(3). Without NOTIFY_SOCKET, nothing is sent."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator

from bulkheads import BulkheadsError, Node, ReloadFailed

log = logging.getLogger("bulkheads")

_STATUS_EVERY_S = 5.0
_SEND_S = 1.0


class Notifier:
    """Takes systemd's variables out of the environment, so make it before the node would inherit them."""

    def __init__(self) -> None:
        self._address, usec, pid = (
            os.environ.pop(name, "") for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID")
        )
        is_watched = usec.isdecimal() and pid in ("", str(os.getpid()))
        self._watchdog_s = min(float(usec) / 1e6, 1e8) if is_watched else 0.0
        self._has_warned = False
        self._is_serving = False
        self._lock = threading.Lock()
        """So that a late answer's status cannot follow the notice of a reload or a stop."""

    @contextlib.contextmanager
    def serving(self, node: Node) -> Iterator[None]:
        """Ready within the block, and stopping after it."""
        left = threading.Event()
        self._announce("READY=1", "STATUS=The tree is up.", is_serving=True)
        if self._address:  # in a thread, since a reload holds up the main one
            threading.Thread(
                target=self._watch, args=[node, left], name="bulkheads-systemd", daemon=True
            ).start()
        try:
            yield
        finally:
            left.set()
            self._announce("STOPPING=1", "STATUS=Stopping.", is_serving=False)

    @contextlib.contextmanager
    def reloading(self) -> Iterator[None]:
        """Ready again after the block, unless the node is ending."""
        stamp = f"MONOTONIC_USEC={time.clock_gettime_ns(time.CLOCK_MONOTONIC) // 1000}"
        self._announce("RELOADING=1", stamp, "STATUS=Reloading.", is_serving=False)
        try:
            yield
        except ReloadFailed:
            self._announce("READY=1", "STATUS=The reload failed. The old code serves.", is_serving=True)
            raise
        self._announce("READY=1", "STATUS=Reloaded.", is_serving=True)

    def _announce(self, *lines: str, is_serving: bool) -> None:
        with self._lock:
            self._is_serving = is_serving
            self._send(*lines)

    def _watch(self, node: Node, left: threading.Event) -> None:
        every_s = min(self._watchdog_s / 4 or _STATUS_EVERY_S, _STATUS_EVERY_S)
        with asyncio.Runner() as runner:
            while not left.wait(every_s):
                try:
                    stats = runner.run(asyncio.wait_for(node.astats(), self._watchdog_s or _STATUS_EVERY_S))
                except (TimeoutError, BulkheadsError):
                    lines, status = [], "The supervisor process does not answer."
                else:
                    lines = ["WATCHDOG=1"] if self._watchdog_s else []
                    status = f"{stats.handled:,} handled, {stats.queued:,} queued, {stats.dead:,} dead."
                    if stats.storage_error:
                        status = f"The journal cannot be written. {status}"
                with self._lock:
                    self._send(*lines, *([f"STATUS={status}"] if self._is_serving else []))

    def _send(self, *lines: str) -> None:
        if not (self._address and lines):
            return
        address = f"\0{self._address[1:]}" if self._address.startswith("@") else self._address
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.settimeout(_SEND_S)
                sender.connect(address)
                sender.send("\n".join(lines).encode())
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning("systemd cannot be told at NOTIFY_SOCKET=%s: %s", self._address, error)
