"""The sending end of a handle: batches, credits, waiting calls, and sending again after a restart."""

from __future__ import annotations

import asyncio
import contextlib
import os
import threading
from collections.abc import Callable
from pathlib import Path
from queue import SimpleQueue
from time import monotonic
from typing import TypeVar
from weakref import WeakValueDictionary

from ...protocols import frames
from ...protocols.envelope import Envelope, Outcome, count_ids, for_kind, new_origin
from ...protocols.errors import CallTimeout, MailboxFull, NodeDown
from ..system import sockets
from . import spool
from .connection import NodeLocator
from .outbox import BATCH_BYTES, BATCH_MESSAGES, Allowance
from .requests import PendingRequests
from .spool import Spool
from .stream_buffer import StreamBuffer
from .transport import ClientTransport, Locate, NodeClosed
from .waiters import SHORTEST_WAIT_S, Heard, Listener, timed_out, wait_for

T = TypeVar("T")

MAILBOX_WAIT_S = 10.0
_RESEND_S = 0.25
_DIRECT_SLICE_S = 0.05
_ROOM_SLICE_S = 0.05


class Client(PendingRequests):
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
    ) -> None:
        """`spool_in` is the state directory. One that this process owns goes with it, so only forks use that.

        A sandboxed actor's has an `origin` and no spool, so each of its sends waits to be confirmed.
        """
        self._name, self._given_origin = sender, origin
        self._spool_in, self._owner = spool_in, os.getpid() if owns_directory else 0
        self.overfills = False
        self._former_keys: dict[str, tuple[str, float]] = {}
        super().__init__(locate, locator, rejoins=rejoins)

    def _open(self) -> ClientTransport:
        self._reset_requests()
        self._origin = self._given_origin or new_origin()
        has_spool = self._spool_in and self._owner != os.getpid()
        self._spool = Spool(self._spool_in, self._origin) if self._spool_in and has_spool else None
        self._sender = self._name or self._origin
        self._ids = count_ids(self._origin)
        self._taps: dict[str, StreamBuffer] = {}
        self._lines: WeakValueDictionary[tuple[object, str], asyncio.Lock] = WeakValueDictionary()
        self._has_dropped_tap = False
        self._resend_at: float | None = None
        return ClientTransport(self._origin, self.locate, self, self._lock)

    # Sending

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        if self._generation != sockets.generation:
            self.check_process()
        with self._lock:
            if not self._take(envelope, wait, is_send=True):
                return ""
            self._send_batch_if_due()
        if wait and self.unspooled() and threading.current_thread() is not self._link.thread:
            self.flush(patient=True)
        return envelope.id

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        self.check_process()
        envelope.reply_to = self._origin
        with self._lock:
            if not self._take(envelope, wait, timeout_s):
                return ""
            self._waiters.add(envelope.id, done)
            if timeout_s is not None and self._waiters.expire_after(timeout_s, envelope, done):
                self._link.wake()
            self._send_batch_if_due()
        return envelope.id

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome:
        self.check_may_wait()
        deadline = None if timeout_s is None else monotonic() + timeout_s
        heard: Heard = SimpleQueue()
        is_direct = self._link.direct_lock.acquire(blocking=False)
        outcome: Outcome | Exception | None = None
        try:
            with self._lock:
                self._take(envelope, True, timeout_s)
                self._waiters.add(envelope.id, heard.put)
                number = self._send_call(envelope, is_direct)
            outcome = self._wait_direct(number, heard, deadline) if number else wait_for(heard, deadline)
        finally:
            if is_direct:
                self._link.direct_lock.release()
            if outcome is None:
                self.forget(envelope.id, heard.put)
        if outcome is None:
            raise timed_out(envelope, timeout_s)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def limit(self, timeout_s: float | None) -> float | None:
        return None if timeout_s is None or timeout_s > 1e8 else timeout_s

    def unspooled(self) -> Client | None:
        return self if self._given_origin else None

    def client_for(self, envelope: Envelope) -> Client:
        return self

    async def offer(
        self,
        envelope: Envelope,
        attempt: Callable[[], T],
        timeout_s: float | None = None,
        *,
        is_send: bool = False,
    ) -> T:
        """Wait for room on the event loop. `attempt` sends without waiting, and is false if it could not."""
        look = self._look_for_room(envelope, timeout_s, is_send)
        # Tasks stand in line, since thousands may wait, and each grant of room would wake them all.
        with self._lock:
            place = asyncio.get_running_loop(), frames.room_name(envelope)
            line = self._lines.setdefault(place, asyncio.Lock())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(None if timeout_s is None else max(timeout_s, SHORTEST_WAIT_S)), line:
                return await self._offer_first(look, attempt)
        return await self._offer_first(look, attempt)  # `look` now says why it is late

    async def _offer_first(self, look: Callable[[], object], attempt: Callable[[], T]) -> T:
        while True:
            if await self._changed.until(look, _ROOM_SLICE_S) and (sent := attempt()):
                return sent

    def tap(self, envelope: Envelope, tap: StreamBuffer, wait: bool, timeout_s: float | None) -> bool:
        """Submit a message whose items go to `tap`. False if that needs a wait."""
        self.check_process()
        tap.tell = self._send_if_connected
        with self._lock:
            if not self.submit(envelope, tap.end, wait, timeout_s):
                return False
            # A message has one reader. One that repeats its key waits only for the outcome.
            self._age_forgotten()
            first = self._taps.get(envelope.id)
            if (first is None or first.has_ended) and envelope.id not in self._forgotten:
                self._taps[envelope.id] = tap
            return True

    def untap(self, message_id: str, tap: StreamBuffer) -> None:
        if self.is_inherited:
            return
        with self._lock:
            is_reader = self._taps.get(message_id) is tap
            if is_reader:
                del self._taps[message_id]
            self.forget(message_id, tap.end)
            if is_reader and message_id in self._waiters.by_id:
                self._leave_stream(message_id)

    def drop_tap(self, tap: StreamBuffer) -> None:
        """For a finalizer, which may run in the middle of any other method."""
        tap.dropped = self._has_dropped_tap = True
        with self._lock:
            self._link.wake()

    def _leave_stream(self, message_id: str) -> None:
        """Say that nobody reads it, though others here may still wait for its outcome."""
        if self._connected:
            self._say_forget(message_id)
            if message_id in self._waiters.by_id:
                self._tell(frames.Await([message_id], resumed=True))

    def _send_if_connected(self, frame: frames.Frame) -> None:
        with self._lock:
            if self._connected:
                self._link.send(frame)

    def _take(
        self, envelope: Envelope, wait: bool, timeout_s: float | None = None, *, is_send: bool = False
    ) -> bool:
        """Put the envelope in the buffer, once there is room for it. False if that needs a wait."""
        outbox = self._outbox
        if envelope.headers:
            name, size = frames.room_name(envelope), frames.room_bytes(envelope)
        else:
            name, size = envelope.recipient, len(envelope.payload)
        account = outbox.accounts.get(name)
        if (
            account is None
            or account.messages >= account.message_limit
            or account.size + size > account.size_limit
            or (account.line and wait and not account.fits_behind_line(size))
            or (self.down and not is_send)
        ):
            account = self._room_in_spool(name, size) if is_send and not self._connected else None
            if (
                account is None
                and (account := self._wait_for_room(envelope, wait, timeout_s, is_send)) is None
            ):
                return False
        if self._refusal:
            raise self._storage_full()
        if not envelope.id:
            envelope.id = next(self._ids)
        elif self._former_keys and envelope.headers and envelope.headers.keyed:
            kind, until = self._former_keys.get(former := for_kind(envelope.id, envelope.kind), ("", 0))
            if kind in ("", envelope.kind) and envelope.sent_at < until:
                envelope.id = former
        envelope.sender = self._sender
        envelope.trace_id = envelope.trace_id or envelope.id
        if is_send and self._spool:
            outbox.spooled = self._spool.append(envelope)
        account.messages += 1
        account.size += size
        outbox.buffer.append(envelope)
        outbox.buffer_size += size
        return True

    def _wait_for_room(
        self, envelope: Envelope, wait: bool, timeout_s: float | None, is_send: bool
    ) -> Allowance | None:
        if self.down:
            self.check_up()
        if envelope.parent_id or self.overfills:  # a handler's call is its output, and always accepted
            return self._outbox.account(frames.room_name(envelope))
        if not wait:
            return None
        look = self._look_for_room(envelope, timeout_s, is_send)
        waited, size = self._outbox.account(frames.room_name(envelope)), frames.room_bytes(envelope)
        waited.line.append(look)
        waited.line_size += size
        try:
            while (account := look(waited.line[0] is look)) is None:
                self._changed.wait(_ROOM_SLICE_S)
            return account
        finally:
            waited.line.remove(look)
            waited.line_size -= size
            if waited.line:
                self._changed.notify_all()

    def _room_in_spool(self, name: str, size: int) -> Allowance | None:
        """While no node runs, the handle gives itself credit, a little at a time."""
        if not (self._spool and self.is_offline):
            return None
        if not self._spool.has_room():
            raise NodeDown(
                f"{self.down or self.ended or 'The node is down.'} Sends are kept for it up to "
                f"{spool.MAX_BYTES >> 20} MB or {spool.MAX_FILES:,} files, and there is no room for more."
            )
        account = self._outbox.account(name)
        account.message_limit, account.size_limit = (
            account.messages + BATCH_MESSAGES,
            account.size + size + BATCH_BYTES,
        )
        return account

    def _look_for_room(
        self, envelope: Envelope, timeout_s: float | None, is_send: bool
    ) -> Callable[..., Allowance | None]:
        """What a wait for room tries, under the lock, until it gets an account or an error."""
        name, size = frames.room_name(envelope), frames.room_bytes(envelope)
        began = monotonic()

        def look(is_first: bool = True) -> Allowance | None:
            if is_send and not self._connected and (own := self._room_in_spool(name, size)):
                return own
            account = self._outbox.account(name)
            if self.down:
                raise NodeDown(self.down)
            if self._refusal:
                raise self._storage_full()
            if is_first and account.fits(size):
                return account
            if threading.current_thread() is self._link.thread:
                return account  # a callback: only this thread could hear of room
            if is_first and self._connected and self._outbox.want(name, size):
                self._send_batch()
            now = monotonic()
            if not (self._connected and account.starved):
                account.hopeful_at = now
            late = timeout_s is not None and now - began >= max(timeout_s, SHORTEST_WAIT_S)
            if late and not account.starved:
                raise CallTimeout(f"The node did not answer within {timeout_s:.3g} s. Nothing was sent.")
            if late or now - max(began, account.hopeful_at) >= MAILBOX_WAIT_S:
                raise _no_room(envelope, now - began)
            return None

        return look

    def _send_batch_if_due(self) -> None:
        outbox = self._outbox
        if (
            outbox.awaited <= outbox.settled
            or len(outbox.buffer) >= BATCH_MESSAGES
            or outbox.buffer_size >= BATCH_BYTES
        ):
            self._send_batch()

    def _send_batch(self, *, direct: bool = False) -> None:
        try:
            batch = self._outbox.make_batch(confirm=not direct)
            if self._connected:
                (self._link.send_direct if direct else self._link.send)(batch)
        except BaseException:
            # Ctrl-C can land between numbering a batch and sending it, and the node waits for every number.
            self._resend_at = 0.0
            self._link.wake()
            raise

    def _send_call(self, envelope: Envelope, is_direct: bool) -> int:
        """Send on the caller's own socket if it can, and return the number that its reply will confirm."""
        outbox = self._outbox
        if not (is_direct and self._connected) or outbox.unconfirmed or len(outbox.buffer) > 1:
            envelope.reply_to = self._origin
            self._send_batch_if_due()
            return 0
        envelope.reply_to = self._origin + frames.DIRECT
        self._send_batch(direct=True)
        return outbox.number

    def _wait_direct(self, number: int, heard: Heard, deadline: float | None) -> Outcome | Exception | None:
        # Refusals, and replies after a restart, come through the other thread, so look for those as well.
        while heard.empty():
            left_s = _DIRECT_SLICE_S if deadline is None else deadline - monotonic()
            frame = self._link.receive_direct(max(0, min(left_s, _DIRECT_SLICE_S)))
            if isinstance(frame, frames.Replies):
                self._hear(frame.outcomes)
                if not heard.empty():
                    with self._lock:
                        self._outbox.confirm(number)
            elif left_s <= 0:
                return None
        return heard.get()

    # On the link's thread

    def on_frame(self, frame: frames.ToHandle) -> None:
        match frame:
            case frames.Replies():
                self._hear(frame.outcomes)
            case frames.Item():
                self._hear_item(frame)
            case frames.Stored():
                with self._lock:
                    self._outbox.confirm(frame.number)
                    self._outbox.grant(frame.room)
                    if self._outbox.returned:
                        self._send_batch()
                    if self._spool:
                        self._spool.confirm(self._outbox.spooled_confirmed)
                    if self._outbox.idle:
                        self._refusal = None
                        if self._outbox.buffer:
                            self._send_batch()
                    self._changed.notify_all()
            case frames.Answer():
                with self._lock:
                    asked = self._asks.pop(frame.number, None)
                if asked:
                    asked[1].set_result(frame)
            case frames.Welcome():
                self._resume(frame)
            case frames.Ping():
                self._send_if_connected(frames.Heartbeat(pong=True))
            case frames.Refused():
                self._refuse(frame)
            case frames.Goodbye():
                raise NodeClosed(frame.why)

    def _hear_item(self, item: frames.Item) -> None:
        with self._lock:
            if not self._connected:
                return  # it comes again after the greeting, when it can be acknowledged
            if (tap := self._taps.get(item.id)) is None or tap.has_ended:
                self._leave_stream(item.id)  # it ended while no supervisor process could be told
                return
        tap.hear(item)

    def _hear(self, outcomes: list[Outcome]) -> None:
        with self._lock:
            found = [(self._waiters.by_id.pop(outcome.id, ()), outcome) for outcome in outcomes]
        for listeners, outcome in found:
            for done in listeners:
                done(outcome)

    def _resume(self, welcome: frames.Welcome) -> None:
        if welcome.protocol != frames.PROTOCOL:
            raise NodeClosed("The node runs another version of bulkheads. Restart it with this one.")
        with self._lock:
            if self.down:
                return  # it was closed a moment ago
            self._connected, self.node_pid, self.ended = True, welcome.pid, None
            self._former_keys = welcome.former_keys
            self._outbox.drop_credit()
            if self._outbox.buffer or self._outbox.wants or self._outbox.unconfirmed:
                self._outbox.make_batch()
            self._send_again()
            if self._waiters.by_id:
                self._link.send(frames.Await(list(self._waiters.by_id), resumed=True))
            for ask, _ in self._asks.values():
                self._link.send(ask)
                ask.repeat = True
            self._changed.notify_all()

    def _send_again(self) -> None:
        self._resend_at = None
        self._link.send(frames.Hello(frames.PROTOCOL, self._outbox.settled))
        for batch, _ in self._outbox.unconfirmed:
            self._link.send(batch)

    def _refuse(self, refused: frames.Refused) -> None:
        with self._lock:
            self._outbox.confirm(refused.stored)
            if self._outbox.buffer:
                self._outbox.make_batch()
            calls = self._outbox.withdraw_calls()
            listeners = [done for call in calls for done in self._waiters.by_id.pop(call.id, ())]
            self._refusal, self._resend_at = refused.why, monotonic() + _RESEND_S
            self._refusals += 1
            self._changed.notify_all()
        for done in listeners:
            done(self._storage_full())

    def on_time(self) -> float | None:
        now = monotonic()
        with self._lock:
            if self._resend_at is not None and now >= self._resend_at:
                self._send_again()
            if self._has_dropped_tap:
                self._has_dropped_tap = False
                # A copy, since a finalizer that runs meanwhile may close a stream.
                for message_id, tap in self._taps.copy().items():
                    if tap.dropped:
                        self.untap(message_id, tap)
            late = [entry for entry in self._waiters.overdue(now) if self.forget(entry[0].id, entry[2])]
            times = [self._resend_at, self._waiters.next_deadline]
        for envelope, timeout_s, done in late:
            done(timed_out(envelope, timeout_s))
        return min((at - now for at in times if at is not None), default=None)

    def on_lost(self) -> None:
        with self._lock:
            self._connected, self._resend_at = False, None
            for tap in self._taps.copy().values():
                tap.cut_off()
            self._changed.notify_all()


def _no_room(envelope: Envelope, waited_s: float) -> MailboxFull:
    if frames.room_name(envelope).startswith(frames.LATER_ROOM):
        room, mend = " among its delayed and parked messages", "Cancel some of those"
    else:
        room, mend = "", "Send more slowly, add replicas"
    return MailboxFull(
        f"{envelope.recipient!r} had no room{room} for {waited_s:.3g} s, so nothing was sent. "
        f"{mend}, or raise mailbox_size or mailbox_mb."
    )
