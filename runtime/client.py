"""The sending end of a handle: batches, credits, waiting calls, and sending again after a restart."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from time import monotonic
from typing import Any

from ..protocols import frames
from ..protocols.envelope import Envelope, Outcome, count_ids, new_origin
from ..protocols.errors import BulkheadsError, CallTimeout, MailboxFull, NodeDown, StorageFull
from . import sockets
from .link import Link, Locate
from .outbox import POST_BYTES, POST_MESSAGES, Account, Outbox
from .taps import Tap
from .waiters import Heard, Listener, Waiters, timed_out, wait_for

MAILBOX_WAIT_S = 10.0
_RESEND_S = 0.25
_DIRECT_SLICE_S = 0.05


class Client:
    """Thread-safe. While the supervisor process is being replaced, its methods wait rather than raise."""

    def __init__(self, locate: Locate, sender: str = "") -> None:
        self._origin = new_origin()
        self._sender = sender or self._origin
        self._ids = count_ids(self._origin)
        self._lock = threading.RLock()
        self._changed = threading.Condition(self._lock)
        self._outbox = Outbox()
        self._waiters = Waiters()
        self._taps: dict[str, Tap] = {}
        self._has_dropped_tap = False
        self._asks: dict[int, tuple[frames.Ask, Future[frames.Answer]]] = {}
        self._numbers = itertools.count(1)
        self._connected = False
        self._refusal: str | None = None
        self._refusals = 0
        self._resend_at: float | None = None
        self._generation = sockets.generation
        self.node_pid = 0
        self.overfills = False
        self.down: str | None = None
        self._link = Link(self._origin, locate, self, self._lock)
        self._link.thread.start()

    # Sending

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        if self._generation != sockets.generation:
            self._check_process()
        with self._lock:
            if not self._take(envelope, wait):
                return ""
            self._post_if_due()
        return envelope.id

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        self._check_process()
        envelope.reply_to = self._origin
        with self._lock:
            if not self._take(envelope, wait, timeout_s):
                return ""
            self._waiters.add(envelope.id, done)
            if timeout_s is not None and self._waiters.expire_after(timeout_s, envelope, done):
                self._link.wake()
            self._post_if_due()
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
                number = self._post_call(envelope, is_direct)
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

    def client_for(self, envelope: Envelope) -> Client:
        return self

    def tap(self, envelope: Envelope, tap: Tap, wait: bool, timeout_s: float | None) -> bool:
        """Submit a message whose items go to `tap`. False if that needs a wait."""
        tap.tell = self._send_if_connected
        with self._lock:
            if is_sent := bool(self.submit(envelope, tap.end, wait, timeout_s)):
                self._taps.setdefault(envelope.id, tap)
            return is_sent

    def untap(self, message_id: str, tap: Tap) -> None:
        if self._generation == sockets.generation:
            with self._lock:
                if self._taps.get(message_id) is tap:
                    del self._taps[message_id]
                self.forget(message_id, tap.end)

    def drop_tap(self, tap: Tap) -> None:
        """For a finalizer, which may run in the middle of any other method."""
        tap.dropped = self._has_dropped_tap = True
        if self._generation == sockets.generation:
            with self._lock:
                self._link.wake()

    def _send_if_connected(self, frame: frames.Frame) -> None:
        with self._lock:
            if self._connected:
                self._link.send(frame)

    def _take(self, envelope: Envelope, wait: bool, timeout_s: float | None = None) -> bool:
        """Put the envelope in the buffer, once there is room for it. False if that needs a wait."""
        outbox = self._outbox
        name = frames.room_name(envelope) if envelope.terms else envelope.recipient
        account = outbox.accounts.get(name)
        if account is None or account.messages >= account.message_limit or account.size >= account.size_limit:
            if (envelope.parent_id or self.overfills) and not self.down:
                account = outbox.account(name)  # a handler's call is its output, and always accepted
            elif not wait:
                return False
            else:
                account = self._wait_for_room(envelope, name, timeout_s)
        if self._refusal:
            raise self._storage_full()
        envelope.id = envelope.id or next(self._ids)
        envelope.sender = self._sender
        envelope.trace_id = envelope.trace_id or envelope.id
        size = len(envelope.payload)
        account.messages += 1
        account.size += size
        outbox.buffer.append(envelope)
        outbox.buffer_size += size
        return True

    def _wait_for_room(self, envelope: Envelope, name: str, timeout_s: float | None) -> Account:
        began = full_since = monotonic()
        while True:
            account = self._outbox.account(name)
            if self.down:
                raise NodeDown(self.down)
            if self._refusal:
                raise self._storage_full()
            if account.messages < account.message_limit and account.size < account.size_limit:
                return account
            if threading.current_thread() is self._link.thread:
                return account  # a callback: only this thread could hear of room
            if not (account.wanted or account.starved):
                account.wanted = True
                self._outbox.wants.append(name)
                self._post()
            now = monotonic()
            if not (self._connected and account.starved):
                full_since = now
            late = timeout_s is not None and now - began >= max(timeout_s, 0.05)
            if late and not account.starved:
                raise CallTimeout(f"The node did not answer within {timeout_s:.3g} s. Nothing was sent.")
            if late or now - full_since >= MAILBOX_WAIT_S:
                raise MailboxFull(
                    f"{envelope.recipient!r} had no room for {now - began:.3g} s, so nothing was sent. "
                    "Send more slowly, add replicas, or raise mailbox_size or mailbox_mb."
                )
            self._changed.wait(0.05)

    def _post_if_due(self) -> None:
        outbox = self._outbox
        if (
            outbox.awaited <= outbox.settled
            or len(outbox.buffer) >= POST_MESSAGES
            or outbox.buffer_size >= POST_BYTES
        ):
            self._post()

    def _post(self, *, direct: bool = False) -> None:
        try:
            post = self._outbox.make_post(confirm=not direct)
            if self._connected:
                (self._link.send_direct if direct else self._link.send)(post)
        except BaseException:
            # Ctrl-C can land between numbering a post and sending it, and the node waits for every number.
            self._resend_at = 0.0
            self._link.wake()
            raise

    def _post_call(self, envelope: Envelope, is_direct: bool) -> int:
        """Post on the caller's own socket if it can, and return the number that its reply will confirm."""
        outbox = self._outbox
        if not (is_direct and self._connected) or outbox.unconfirmed or len(outbox.buffer) > 1:
            envelope.reply_to = self._origin
            self._post_if_due()
            return 0
        envelope.reply_to = self._origin + frames.DIRECT
        self._post(direct=True)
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

    def flush(self, timeout_s: float | None = None, *, patient: bool = False) -> None:
        """Return once all that was sent before is stored. If `patient`, wait out a full disk too."""
        self.check_may_wait()
        with self._lock:
            outbox, refusals = self._outbox, self._refusals
            if outbox.buffer or (outbox.unconfirmed and outbox.awaited < outbox.number):
                self._post()
            target = outbox.taken

            def is_over() -> bool:
                refused = self._refusals != refusals and not patient
                return outbox.confirmed >= target or bool(self.down) or refused

            if not self._changed.wait_for(is_over, timeout_s):
                raise CallTimeout(f"The node did not store what was sent within {timeout_s:.3g} s.")
            if outbox.confirmed < target:
                raise NodeDown(self.down) if self.down else self._storage_full()

    @property
    def unconfirmed(self) -> int:
        with self._lock:
            return self._outbox.taken - self._outbox.confirmed + len(self._outbox.buffer)

    # Waiting for outcomes and answers

    def outcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        self.check_may_wait()
        heard: Heard = SimpleQueue()
        with self._lock:
            self._tell(frames.Await([message_id]))
            self._waiters.add(message_id, heard.put)
        outcome = wait_for(heard, None if timeout_s is None else monotonic() + max(timeout_s, 0.05))
        if outcome is None:
            self.forget(message_id, heard.put)
            raise CallTimeout(f"The message {message_id} did not end within {timeout_s:.3g} s.")
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget(self, message_id: str, done: Listener) -> bool:
        with self._lock:
            was_waiting = self._waiters.remove(message_id, done)
            if was_waiting and self._connected and message_id not in self._waiters.by_id:
                self._tell(frames.Forget(message_id))
            return was_waiting

    def ask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        self.check_may_wait()
        answer: Future[frames.Answer] = Future()
        with self._lock:
            ask = frames.Ask(next(self._numbers), request)
            self._tell(ask)
            ask.repeat = self._connected
            self._asks[ask.number] = ask, answer
        try:
            return answer.result(timeout_s)
        finally:
            with self._lock:
                self._asks.pop(ask.number, None)

    def _tell(self, frame: frames.Frame) -> None:
        """Send a frame after all the mail that came before it."""
        if self.down:
            raise NodeDown(self.down)
        if self._outbox.buffer:
            self._post()
        if self._connected:
            self._link.send(frame)

    def wait_until_connected(self, timeout_s: float) -> bool:
        with self._lock:
            self._changed.wait_for(lambda: self._connected or self.down, timeout_s)
            if self.down:
                raise NodeDown(self.down)
            return self._connected

    def wait_until_down(self, timeout_s: float | None) -> bool:
        with self._lock:
            return bool(self._changed.wait_for(lambda: self.down, timeout_s))

    def close(self, why: str = "This handle is closed.") -> None:
        if self._generation != sockets.generation:
            return
        with self._lock:
            if self._connected and not self.down:
                self._link.send(frames.Bye())
        self.on_down(why)
        self._link.close()

    def _check_process(self) -> None:
        if self._generation != sockets.generation:
            raise NodeDown("This handle was made before a fork. In the new process, call connect(state_dir).")

    def check_may_wait(self) -> None:
        self._check_process()
        if threading.get_ident() == self._link.thread.ident and not self.down:
            raise BulkheadsError("A future's callback cannot wait for the node. Use send or submit there.")

    def _storage_full(self) -> StorageFull:
        return StorageFull(
            f"The node cannot write its journal ({self._refusal}), so it accepts nothing for now. "
            "Make room on its disk. Sends that did not raise are kept, and stored once there is."
        )

    # On the link's thread

    def on_frame(self, frame: frames.ToHandle) -> None:
        match frame:
            case frames.Replies():
                self._hear(frame.outcomes)
            case frames.Item():
                with self._lock:
                    tap = self._taps.get(frame.id)
                if tap:
                    tap.hear(frame)
                else:  # it was closed while no supervisor process could be told
                    self._send_if_connected(frames.Forget(frame.id))
            case frames.Stored():
                with self._lock:
                    self._outbox.confirm(frame.number)
                    self._outbox.grant(frame.room)
                    if self._outbox.idle:
                        self._refusal = None
                        if self._outbox.buffer:
                            self._post()
                    self._changed.notify_all()
            case frames.Answer():
                with self._lock:
                    asked = self._asks.pop(frame.number, None)
                if asked:
                    asked[1].set_result(frame)
            case frames.Welcome():
                self._resume(frame)
            case frames.Refused():
                self._refuse(frame)
            case frames.Goodbye():
                raise NodeDown(frame.why)

    def _hear(self, outcomes: list[Outcome]) -> None:
        with self._lock:
            found = [(self._waiters.by_id.pop(outcome.id, ()), outcome) for outcome in outcomes]
        for listeners, outcome in found:
            for done in listeners:
                done(outcome)

    def _resume(self, welcome: frames.Welcome) -> None:
        if welcome.protocol != frames.PROTOCOL:
            raise NodeDown("The node runs another version of bulkheads. Restart it with this one.")
        with self._lock:
            self._connected, self.node_pid = True, welcome.pid
            for name, account in self._outbox.accounts.items():
                if account.wanted or account.starved:
                    self._outbox.wants.append(name)
            if self._outbox.buffer or self._outbox.wants or self._outbox.unconfirmed:
                self._outbox.make_post()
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
        for post, _ in self._outbox.unconfirmed:
            self._link.send(post)

    def _refuse(self, refused: frames.Refused) -> None:
        with self._lock:
            self._outbox.confirm(refused.stored)
            if self._outbox.buffer:
                self._outbox.make_post()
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
                for message_id, tap in [entry for entry in self._taps.items() if entry[1].dropped]:
                    self.untap(message_id, tap)
            late = [entry for entry in self._waiters.overdue(now) if self.forget(entry[0].id, entry[2])]
            times = [self._resend_at, self._waiters.next_deadline]
        for envelope, timeout_s, done in late:
            done(timed_out(envelope, timeout_s))
        return min((at - now for at in times if at is not None), default=None)

    def on_lost(self) -> None:
        with self._lock:
            self._connected, self._resend_at = False, None

    def on_down(self, why: str) -> None:
        with self._lock:
            self.down, self._connected = self.down or why, False
            waiting: list[Callable[[Any], None]] = [*self._waiters.take_all()]
            waiting += [answer.set_exception for _, answer in self._asks.values()]
            self._asks = {}
            self._outbox.abandon()  # with no credit, the next send takes the slow path and raises
            self._changed.notify_all()
        for done in waiting:
            done(NodeDown(self.down))
