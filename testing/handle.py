"""A handle on the harness's node: what `Client` is to a real one, with frames passed by hand."""

from __future__ import annotations

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ..protocols import frames
from ..protocols.envelope import Envelope, Outcome, count_ids, new_origin
from ..protocols.errors import BulkheadsError, CallTimeout, MailboxFull, NodeDown
from ..runtime.client.client import MAILBOX_WAIT_S
from ..runtime.client.outbox import Outbox
from ..runtime.client.stream_buffer import Arrival, StreamBuffer
from ..runtime.client.waiters import Listener, Waiters, timed_out
from .scheduler import Life, Ready

if TYPE_CHECKING:
    from .engine import FakeNode

NO_PID = 2**30
"""No process has this pid or a higher one, so a test that signals one that we give cannot kill itself."""


def restamp(envelope: Envelope, wall: float) -> None:
    """Move a draft's times from the real clock to the fake one."""
    headers = envelope.headers
    if headers and not headers.answers:  # a forward's are those of the message that it passes on
        headers.due_at = headers.due_at and wall + round(headers.due_at - envelope.sent_at, 6)
        headers.expires_at = headers.expires_at and wall + round(headers.expires_at - envelope.sent_at, 6)
    envelope.sent_at = wall


class Handle:
    """The test's, or with a `life`, an actor's. The test's runs the actors whenever it waits."""

    is_offline = is_spooled = False

    def __init__(self, engine: FakeNode, life: Life | None = None) -> None:
        self.origin = new_origin()
        self.life = life
        self.scheduler = engine.scheduler
        self.waiters = Waiters()
        self.deadlines: dict[Listener, tuple[float, Envelope, float]] = {}
        self.node_pid = NO_PID
        self.overfills = False
        self.down: str | None = None
        self._engine = engine
        self._ids = count_ids(self.origin)
        self._outbox = Outbox()
        self._numbers = itertools.count(1)
        self._answers: dict[int, frames.Answer] = {}
        self._taps: dict[str, StreamBuffer] = {}
        engine.handles[self.origin] = self

    def unspooled(self) -> None:
        return None

    # Waiting

    def wait(self, ready: Ready, timeout_s: float | None, what: str) -> None:
        scheduler, until = self.scheduler, self.scheduler.after(timeout_s)
        if self.life:
            scheduler.park(self.life, lambda: ready() or self.down, until)
        else:
            scheduler.wait(lambda: ready() or self.down, until, what)
            scheduler.settle()
        if self.down and not ready():
            raise NodeDown(self.down)

    async def await_(self, ready: Ready, timeout_s: float | None, what: str) -> None:
        """For the test's handle."""
        await self.scheduler.await_(lambda: ready() or self.down, self.scheduler.after(timeout_s), what)
        if self.down and not ready():
            raise NodeDown(self.down)

    def give_way(self) -> None:
        """Let the others do all that they can at this time, since the caller may next wait out of sight."""
        if self.scheduler.in_callback:
            return
        if self.life:
            self.scheduler.park(self.life, None)
        else:
            self.scheduler.settle()

    def limit(self, timeout_s: float | None) -> float | None:
        return None if timeout_s is None or timeout_s > 1e8 else timeout_s

    def check_may_wait(self) -> None:
        """The scheduler checks, when it is asked to wait."""

    # Sending

    def client_for(self, envelope: Envelope) -> Handle:
        return self

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        return self._post(envelope, None, None)

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        self._post(envelope, done, timeout_s)
        self.give_way()
        return envelope.id

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome:
        heard: list[Outcome | Exception] = []
        self._post(envelope, heard.append, timeout_s)
        try:
            self.wait(heard.__len__, None, f"a reply to {envelope.kind!r} from {envelope.recipient!r}")
        finally:
            self.forget(envelope.id, heard.append)
        return _outcome_of(heard, envelope.id, timeout_s)

    def _post(self, envelope: Envelope, done: Listener | None, timeout_s: float | None) -> str:
        self.check_up()
        outbox, name = self._outbox, frames.room_name(envelope)
        if not (envelope.parent_id or self.overfills or self.scheduler.in_callback):
            self._wait_for_room(envelope, name, timeout_s)
        with self.scheduler.lock:
            restamp(envelope, self.scheduler.wall)
            envelope.id = envelope.id or next(self._ids)
            envelope.sender = self.life.name if self.life else self.origin
            envelope.trace_id = envelope.trace_id or envelope.id
            if done:
                if self.life:
                    self.life.seen_at = time.monotonic()
                envelope.reply_to = self.origin
                self.waiters.add(envelope.id, done)
                if timeout_s is not None:
                    self.deadlines[done] = self.scheduler.after(timeout_s), envelope, timeout_s
            account = outbox.account(name)
            account.messages += 1
            account.size += frames.room_bytes(envelope)
            outbox.buffer.append(envelope)
            self._tell(outbox.make_batch())
        return envelope.id

    def _wait_for_room(self, envelope: Envelope, name: str, timeout_s: float | None) -> None:
        account, size = self._outbox.account(name), frames.room_bytes(envelope)

        def has_room() -> bool:
            with self.scheduler.lock:
                if not (fits := account.fits(size)) and self._outbox.want(name, size):
                    self._tell(self._outbox.make_batch())
            return fits

        if has_room():
            return
        wait_s = MAILBOX_WAIT_S if timeout_s is None else min(timeout_s, MAILBOX_WAIT_S)
        if self.life:
            self.wait(has_room, wait_s, "room")
        else:  # without settling, so that sends stay queued together
            self.scheduler.wait(lambda: has_room() or self.down, self.scheduler.after(wait_s), "room")
        self.check_up()
        if not has_room():
            raise MailboxFull(
                f"{envelope.recipient!r} had no room for {wait_s:.3g} s, so nothing was sent. "
                "Send more slowly, add replicas, or raise mailbox_size or mailbox_mb."
            )

    def check_up(self) -> None:
        if self.life and self.life.dead:
            self.scheduler.park(self.life, lambda: False)
        if self.down:
            raise NodeDown(self.down)

    def _tell(self, frame: frames.Frame) -> None:
        if not (self.down or (self.life and self.life.dead)):
            self._engine.tell(self.origin, frame)

    @property
    def alive(self) -> bool:
        return not self.down

    @property
    def unconfirmed(self) -> int:
        return self._outbox.taken - self._outbox.confirmed

    def flush(self, timeout_s: float | None = None, *, patient: bool = False) -> None:
        self.wait(lambda: not self.unconfirmed, None, "its sends to be stored")

    async def aflush(self, timeout_s: float | None = None) -> None:
        self.flush()

    # Outcomes and answers

    def outcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        with self._listening(message_id) as heard:
            self.wait(heard.__len__, timeout_s, f"the message {message_id} to end")
        return _outcome_of(heard, message_id, timeout_s)

    async def aoutcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        with self._listening(message_id) as heard:
            await self.await_(heard.__len__, timeout_s, f"the message {message_id} to end")
        return _outcome_of(heard, message_id, timeout_s)

    @contextlib.contextmanager
    def _listening(self, message_id: str) -> Iterator[list[Outcome | Exception]]:
        heard: list[Outcome | Exception] = []
        self.check_up()
        with self.scheduler.lock:
            self.waiters.add(message_id, heard.append)
            self._tell(frames.Await([message_id]))
        try:
            yield heard
        finally:
            self.forget(message_id, heard.append)

    def forget(self, message_id: str, done: Listener) -> bool:
        with self.scheduler.lock:
            self.deadlines.pop(done, None)
            was_waiting = self.waiters.remove(message_id, done)
            if was_waiting and message_id not in self.waiters.by_id:
                self._tell(frames.Forget(message_id))
            return was_waiting

    def ask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        if isinstance(request, frames.InjectFault) and request.fault not in ("kill", "segfault"):
            raise BulkheadsError(f"The fault {request.fault!r} needs real processes. Use bulkheads.start.")
        self.give_way()  # so that the answer takes in what has been sent
        self.check_up()
        number = next(self._numbers)
        self._tell(frames.Ask(number, request))
        self.wait(
            lambda: number in self._answers, timeout_s, f"the node's answer to {type(request).__name__}"
        )
        if number not in self._answers:
            raise TimeoutError
        return self._answers.pop(number)

    async def aask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        return self.ask(request, timeout_s)

    def wait_until_ended(self, timeout_s: float | None) -> bool:
        self.wait(lambda: self.down, timeout_s, "the node to end")
        return bool(self.down)

    # Streams

    def tap(self, envelope: Envelope, tap: StreamBuffer, wait: bool, timeout_s: float | None) -> bool:
        take, arrived = tap.take, tap._arrived.__len__
        what = f"an item of {envelope.kind!r} from {envelope.recipient!r}"

        def take_in_turn() -> Arrival:
            if not arrived():
                self.wait(arrived, None, what)
            return take()

        async def atake_in_turn() -> Arrival:
            if not arrived():
                await self.await_(arrived, None, what)
            return take()

        tap.tell, tap.take = self._tell, take_in_turn  # type: ignore[method-assign]
        if not self.life:  # an actor's event loop waits in sight already
            tap.atake = atake_in_turn  # type: ignore[method-assign]
        self._taps.setdefault(self._post(envelope, tap.end, timeout_s), tap)
        return True

    def untap(self, message_id: str, tap: StreamBuffer) -> None:
        if self._taps.get(message_id) is tap:
            del self._taps[message_id]
        self.forget(message_id, tap.end)

    def drop_tap(self, tap: StreamBuffer) -> None:
        """For a finalizer, which may run in the middle of a turn."""
        tap.dropped = True

    # In the node's turn

    def hear(self, frame: frames.ToHandle) -> None:
        match frame:
            case frames.Replies():
                for outcome in frame.outcomes:
                    for done in self.waiters.by_id.pop(outcome.id, ()):
                        self.deadlines.pop(done, None)
                        done(outcome)
            case frames.Item() if tap := self._taps.get(frame.id):
                tap.hear(frame)
            case frames.Stored():
                self._outbox.confirm(frame.number)
                self._outbox.grant(frame.room)
                if self._outbox.returned:
                    self._tell(self._outbox.make_batch())
            case frames.Answer():
                self._answers[frame.number] = frame

    @property
    def next_at(self) -> float:
        return min((at for at, _, _ in self.deadlines.values()), default=math.inf)

    def expire(self) -> bool:
        """End the waits that are overdue, and the streams that were dropped. False if there are none."""
        dropped = [entry for entry in self._taps.items() if entry[1].dropped]
        late = [entry for entry in self.deadlines.items() if entry[1][0] <= self.scheduler.now]
        for message_id, tap in dropped:
            self.untap(message_id, tap)
        for done, (_, envelope, timeout_s) in late:
            self.forget(envelope.id, done)
            done(timed_out(envelope, timeout_s))
        return bool(dropped or late)

    def close(self, why: str) -> None:
        self.down = self.down or why
        self.deadlines.clear()
        for done in self.waiters.take_all():
            done(NodeDown(self.down))


def _outcome_of(heard: list[Outcome | Exception], message_id: str, timeout_s: float | None) -> Outcome:
    if not heard:
        raise CallTimeout(f"The message {message_id} did not end within {timeout_s:.3g} s.")
    if isinstance(heard[0], Exception):
        raise heard[0]
    return heard[0]
