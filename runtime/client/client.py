"""`Client`: how a process sends to a node. It makes its parts, and tells them what it hears."""

from __future__ import annotations

import asyncio
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

from ...protocols import frames
from ...protocols.envelope import Envelope, Outcome, new_origin
from ...protocols.errors import NodeDown
from ..system import sockets
from .connection import Connection, Locate, NodeLocator
from .outgoing import Outgoing
from .requests import Listener, PendingRequests, timed_out
from .room import RoomWait
from .spool import Spool
from .stream_buffer import StreamBuffer
from .transport import CLOSED, NewTransport, NodeClosed, SocketTransport
from .waiting import REAL_CLOCK, Awaited, Clock

T = TypeVar("T")

_DIRECT_SLICE_S = 0.05


class Client:
    """Thread-safe. While the supervisor process is being replaced, its methods wait rather than raise."""

    def __init__(
        self,
        locate: Locate,
        sender: str = "",
        locator: NodeLocator | None = None,
        origin: str = "",
        *,
        spool_in: Path | None = None,
        owns_directory: bool = False,
        rejoins: bool = False,
        new_transport: NewTransport = SocketTransport,
        clock: Clock = REAL_CLOCK,
    ) -> None:
        """`spool_in` is the state directory. One that this process owns goes with it, so only forks use that.

        With a `locator`, a fork of this process makes a connection of its own when it needs one.
        A sandboxed actor's has an `origin` and no spool, so each of its sends waits to be confirmed.
        """
        self.clock = clock
        self.overfilling: set[str] = set()
        """The senders that wait for no room."""
        self._name, self._given_origin = sender, origin
        self._spool_in, self._owner = spool_in, os.getpid() if owns_directory else 0
        self._new_transport = new_transport
        self._fork_locks: dict[int, threading.Lock] = {}
        self._open(locate, locator, rejoins)

    def _open(self, locate: Locate, locator: NodeLocator | None, rejoins: bool) -> None:
        origin = self._given_origin or new_origin()
        spool = Spool(self._spool_in, origin) if self._spool_in and self._owner != os.getpid() else None
        self._lock = threading.RLock()
        self._transport = self._new_transport(origin, self, self._lock)
        self._connection = Connection(self._transport, self.clock, self._lock, locate, locator, rejoins)
        self._outgoing = Outgoing(self._connection, origin, self._name or origin, spool)
        self._requests = PendingRequests(self._connection, self._outgoing)
        self._lines: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()
        self._generation = sockets.generation  # last, since it tells other threads that all is ready
        self._transport.start()

    # Its parts, which belong to one process

    @property
    def is_inherited(self) -> bool:
        """It was made before a fork, and has not been used since."""
        return self._generation != sockets.generation

    def _check_process(self) -> None:
        if self._generation == sockets.generation:
            return
        # Any lock from before the fork may be held by a thread that did not come along.
        with self._fork_locks.setdefault(sockets.generation, threading.Lock()):
            if not self.is_inherited:
                return
            if not (locator := self._connection.locator):
                raise NodeDown(
                    self._connection.down
                    or "This handle was made before a fork. In the new process, call connect(state_dir)."
                )
            self._parents = self._transport  # never collected, since its sockets are the parent's
            locator.missing_since = None
            self._open(locator.locate, locator, rejoins=True)

    @property
    def connection(self) -> Connection:
        self._check_process()
        return self._connection

    @property
    def outgoing(self) -> Outgoing:
        self._check_process()
        return self._outgoing

    @property
    def requests(self) -> PendingRequests:
        self._check_process()
        return self._requests

    @property
    def alive(self) -> bool:
        return bool(self._connection.locator or not self.is_inherited) and self.connection.alive

    def stay_with_this_node(self) -> None:
        """From now on, the end of this node is the end of the client."""
        with (connection := self.connection).lock:
            why = None if connection.alive else connection.ended
            connection.rejoins = False
        if why:
            self.on_down(why)

    def close(self, why: str = CLOSED) -> None:
        connection = self._connection
        if self.is_inherited:
            connection.locator, connection.down = None, why
            return
        with self._lock:
            if not connection.down:
                connection.send(frames.Bye())
            if connection.rejoins:
                connection.down = why
        self.on_down(why)
        self._transport.close()

    # Sending

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        if self._generation != sockets.generation:
            self._check_process()
        outgoing = self._outgoing
        with self._lock:
            if not (outgoing.take(envelope, True, wait) or self._take_with_room(envelope, True, wait, None)):
                return ""
            outgoing.send_if_due()
        if self._given_origin and wait and not self._transport.in_callback:
            outgoing.flush(patient=True)
        return envelope.id

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        outgoing = self.outgoing
        envelope.reply_to = outgoing.origin
        with self._lock:
            if not (
                outgoing.take(envelope, False, wait) or self._take_with_room(envelope, False, wait, timeout_s)
            ):
                return ""
            self._requests.listen(envelope, done, timeout_s)
            outgoing.send_if_due()
        return envelope.id

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome:
        self.connection.check_may_wait()
        condition = self.clock.condition(f"a reply to {envelope.kind!r} from {envelope.recipient!r}")
        outcome: Awaited[Outcome] = Awaited(condition, timeout_s, lambda: timed_out(envelope, timeout_s))
        is_direct = self._transport.direct_lock.acquire(blocking=False)
        try:
            with self._lock:
                if not self._outgoing.take(envelope, False, True):
                    self._take_with_room(envelope, False, True, timeout_s)
                self._requests.listen(envelope, outcome.set)
                number = self._outgoing.send_call(envelope, is_direct)
            if number:
                self._receive_direct(number, outcome)
            return outcome.get()
        finally:
            if is_direct:
                self._transport.direct_lock.release()
            if outcome.value is None:
                self._requests.forget(envelope.id, outcome.set)

    def _receive_direct(self, number: int, outcome: Awaited[Outcome]) -> None:
        # Refusals, and replies after a restart, come through the other thread, so look for those as well.
        while outcome.value is None:
            left_s = _DIRECT_SLICE_S if outcome.left_s is None else min(outcome.left_s, _DIRECT_SLICE_S)
            if isinstance(frame := self._transport.receive_direct(left_s), frames.Replies):
                self._requests.on_outcomes(frame.outcomes)
                if outcome.value is not None:
                    with self._lock:
                        self._outgoing.outbox.confirm(number)
            elif not left_s:
                return

    def stream(self, envelope: Envelope, buffer: StreamBuffer, wait: bool, timeout_s: float | None) -> bool:
        """Submit a message whose items go to `buffer`. False if that needs a wait."""
        buffer.tell = self.connection.send
        with self._lock:
            if is_sent := bool(self.submit(envelope, buffer.end, wait, timeout_s)):
                self._requests.open_stream(envelope.id, buffer)
            return is_sent

    async def offer(
        self, envelope: Envelope, attempt: Callable[[], T], timeout_s: float | None, *, is_send: bool = False
    ) -> T:
        """Wait for room on the event loop. `attempt` sends without waiting, and is false if it could not."""
        room = RoomWait(self.connection, self._outgoing, envelope, timeout_s, is_send)
        with self._lock:
            line = self._lines.setdefault(
                (asyncio.get_running_loop(), room.name + room.rate_room), asyncio.Lock()
            )
        return await room.offer(attempt, line)

    def _take_with_room(self, envelope: Envelope, is_send: bool, wait: bool, timeout_s: float | None) -> bool:
        room = RoomWait(self._connection, self._outgoing, envelope, timeout_s, is_send)
        # A handler's call is its output, and always accepted.
        granted = room.find(wait, bool(envelope.parent_id or envelope.sender in self.overfilling))
        return granted is not None and self._outgoing.take(envelope, is_send, wait, granted)

    def limit(self, timeout_s: float | None) -> float | None:
        return timeout_s

    def gather(self, envelope: Envelope, timeout_s: float | None) -> None:
        return None

    def unspooled(self) -> Client | None:
        return self if self._given_origin else None

    def client_for(self, envelope: Envelope) -> Client:
        return self

    def forget(self, message_id: str, done: Listener) -> bool:
        return self._requests.forget(message_id, done)

    # On the transport's thread

    def locate(self) -> bytes | None:
        return self._connection.locate()

    @property
    def is_down(self) -> bool:
        return bool(self._connection.down)

    def on_frame(self, frame: frames.ToHandle) -> None:
        connection, outgoing, requests = self._connection, self._outgoing, self._requests
        match frame:
            case frames.Replies():
                requests.on_outcomes(frame.outcomes)
            case frames.Items():
                requests.on_items(frame.items)
            case frames.Stored():
                with self._lock:
                    outgoing.on_stored(frame)
                    connection.changed.notify_all()
            case frames.Answer():
                requests.on_answer(frame)
            case frames.Welcome():
                with self._lock:
                    if connection.on_welcome(frame):
                        outgoing.on_welcome(frame)
                        requests.on_welcome()
            case frames.Ping():
                connection.send(frames.Heartbeat(pong=True))
            case frames.Refused():
                with self._lock:
                    calls = outgoing.on_refused(frame)
                    listeners = [done for call in calls for done in requests.take_listeners(call.id)]
                    connection.changed.notify_all()
                for done in listeners:
                    done(outgoing.storage_full())
            case frames.Goodbye():
                raise NodeClosed(frame.why)

    def on_time(self) -> float:
        now, outgoing = self.clock.monotonic(), self._outgoing
        self._requests.on_time(now)
        with self._lock:
            if outgoing.resend_at is not None and now >= outgoing.resend_at:
                outgoing.send_again()
            return min(self._requests.deadlines.next_at, outgoing.resend_at or math.inf)

    def on_lost(self) -> None:
        with self._lock:
            self._connection.connected, self._outgoing.resend_at = False, None
            self._requests.on_lost()
            self._connection.changed.notify_all()

    def on_absent(self, error: NodeDown) -> bool:
        with self._lock:
            if not self._connection.on_absent(error):
                return False
            is_patient = self._connection.is_patient and isinstance(error, NodeClosed)
        if not is_patient:
            self._fail_waits(str(error), for_good=False)
        return True

    def on_down(self, why: str) -> None:
        self._fail_waits(self._connection.end(why), for_good=True)

    def _fail_waits(self, why: str, *, for_good: bool) -> None:
        with self._lock:
            self._connection.down, self._connection.connected = why, False
            waiting = self._requests.take_all()
            self._outgoing.on_down(for_good=for_good)
            self._connection.changed.notify_all()
        for done in waiting:
            done(NodeDown(why))
