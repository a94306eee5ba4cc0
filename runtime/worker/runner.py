"""One message at a time: run the mail that an actor holds, and record what became of each message."""

from __future__ import annotations

import asyncio
import contextlib
from contextvars import copy_context
from os import lseek

from ...protocols import frames
from ...protocols.envelope import NO_REPLY
from .instance import Instance
from .invocation import Invocation
from .invoker import End, Handler, record_ends

_GATHER_S = 0.006
_QUICK_S = 0.002
_GATHER_BYTES = 256 * 1024


class Runner:
    """Any exception that leaves `work` is a crash."""

    def __init__(self, instance: Instance, cursor_fd: int) -> None:
        self._ctx, self._invoker = instance.ctx, instance.invoker
        self._connection, self._sender = instance.ctx._connection, instance.ctx._sender
        self._cursor_fd = cursor_fd

    def work(self) -> None:
        """Handle all the mail in the inbox, and send the results."""
        connection, ctx, inbox = self._connection, self._ctx, self._connection.inbox
        handlers, fallback, now = self._invoker.handlers, self._invoker.fallback, connection.clock.monotonic
        began_at = flushed_at = now()
        timeout_s = fallback.timeout_s
        with connection.lock:
            connection.begin_work()
            while inbox and not (connection.stopping or ctx._stops):
                handler = handlers.get(inbox[0].kind, fallback)
                if (
                    not handler.quick
                    or handler.timeout_s != timeout_s  # the node times the first that it has no result for
                    or began_at - flushed_at > _GATHER_S
                    or connection.results_size > _GATHER_BYTES
                ):
                    connection.flush()
                    flushed_at, timeout_s = began_at, handler.timeout_s
                # The fork server reads this offset after a death, and so names the culprit however it died.
                lseek(self._cursor_fd, connection.ordinal * 2 + 1, 0)
                work = ctx._running = Invocation(inbox.popleft(), began_at)
                connection.ordinal += 1
                if connection.past or handler.is_batch:
                    self._take_rest(work, handler)
                connection.lock.release()
                try:
                    # Each message starts from the context variables that the import and `__init__` left.
                    end = copy_context().run(handler.run, work, handler)
                    work.open = False
                    if work.items_ahead and not work.interrupted:
                        ctx._items.catch_up(work, is_last=True)
                    if self._sender.client:
                        self._sender.flush()
                finally:
                    work.open, work.notes = False, None
                    if work.interrupted:
                        self._die()
                    connection.lock.acquire()
                duration_s = now() - began_at
                if end is NO_REPLY and not work.has_effects:
                    connection.results.durations_s.append(duration_s)
                else:
                    connection.results_size += record_ends(connection.results, work, end, duration_s)
                    ctx._stops = ctx._stops or work.stops
                    if type(end) is not bytes and _must_give_back(end):
                        connection.flush(give_back=True)
                if connection.readers_left:
                    connection.readers_left.clear()
                handler.quick = duration_s < _QUICK_S
                began_at += duration_s
            lseek(self._cursor_fd, connection.ordinal * 2 - 2, 0)
            connection.busy = False
            connection.flush()

    def _take_rest(self, work: Invocation, handler: Handler) -> None:
        connection = self._connection
        work.past = connection.past.pop(work.envelope.id, None)
        if handler.is_batch:
            # The node delivers a batch whole, and with nothing behind it.
            work.batch = [work.envelope, *connection.inbox]
            connection.ordinal += len(connection.inbox)
            connection.inbox.clear()
            connection.past.clear()

    def interrupt(self) -> None:
        """From a signal, since the process is to be killed. The handler may clean up first."""
        work = self._ctx._running
        if work is None or not work.open:
            self._connection.transport.die()
        work.interrupted = work.has_heard = True
        running = work.task and asyncio.current_task(work.task.get_loop())
        if work.task and work.task is not running:
            work.task.get_loop().call_soon_threadsafe(work.task.cancel)
        if running or not work.task:
            raise asyncio.CancelledError

    def _die(self) -> None:
        with contextlib.suppress(Exception):
            self._connection.ask(frames.Sync())  # so that what its `finally` recorded is not lost
        self._connection.transport.die()


def _must_give_back(end: End | list[End]) -> bool:
    """What is behind a message that will be tried again must not overtake it."""
    ends = end if isinstance(end, list) else [end]
    return any(isinstance(each, frames.AttemptFailure) and each.verdict != "dead" for each in ends)
