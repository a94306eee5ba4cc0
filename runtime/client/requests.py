"""Who in this process waits for what from the node: outcomes, the items of streams, and answers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ...protocols import frames
from ...protocols.envelope import Envelope, Outcome, is_derived_id
from ...protocols.errors import CallTimeout
from ...protocols.timers import TimerQueue
from .connection import Connection
from .outgoing import Outgoing
from .stream_buffer import StreamBuffer
from .waiting import SHORTEST_WAIT_S, Awaited

Listener = Callable[[Outcome | Exception], None]


def timed_out(envelope: Envelope, timeout_s: float | None) -> CallTimeout:
    is_attached = envelope.headers and envelope.headers.stream == "attached"
    fate = "is cancelled with its stream" if is_attached else "was not cancelled, and may yet be handled"
    return CallTimeout(
        f"{envelope.recipient!r} gave no reply to {envelope.kind!r} within {timeout_s:.3g} s. "
        f"The message{f' ({envelope.id})' if envelope.id else ''} {fate}."
    )


class PendingRequests:
    """Listeners are called without the connection's lock, since they may be the user's."""

    def __init__(self, connection: Connection, outgoing: Outgoing) -> None:
        self.deadlines: TimerQueue[tuple[Envelope, float, Listener]] = TimerQueue()
        self._connection = connection
        self._outgoing = outgoing
        self._lock = connection.lock
        self._listeners: dict[str, list[Listener]] = {}
        """An idempotency key can give one message several."""
        self._streams: dict[str, StreamBuffer] = {}
        self._has_dropped_stream = False
        self._asks: dict[int, tuple[frames.Ask, Awaited[frames.Answer]]] = {}
        self._numbers = itertools.count(1)
        self._forgotten: dict[str, int] = {}
        """Ids that can be sent again, while an item for their last reader may be on its way."""

    def __bool__(self) -> bool:
        return bool(self._listeners)

    # Outcomes

    def listen(self, envelope: Envelope, done: Listener, timeout_s: float | None = None) -> None:
        """For the holder of the lock."""
        self._listeners.setdefault(envelope.id, []).append(done)
        if timeout_s is not None:
            if (at := self._connection.clock.monotonic() + timeout_s) < self.deadlines.next_at:
                self._connection.transport.wake()
            self.deadlines.set(done, at, (envelope, timeout_s, done))

    def outcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        self._connection.check_may_wait()
        with self._awaiting_outcome(message_id, timeout_s) as outcome:
            return outcome.get()

    async def aoutcome(self, message_id: str, timeout_s: float | None) -> Outcome:
        with self._awaiting_outcome(message_id, timeout_s) as outcome:
            return await outcome.aget()

    @contextlib.contextmanager
    def _awaiting_outcome(self, message_id: str, timeout_s: float | None) -> Iterator[Awaited[Outcome]]:
        outcome = Awaited[Outcome](
            self._connection.clock.condition(f"the message {message_id} to end"),
            None if timeout_s is None else max(timeout_s, SHORTEST_WAIT_S),
            lambda: CallTimeout(f"The message {message_id} did not end within {timeout_s:.3g} s."),
        )
        with self._lock:
            self._outgoing.tell(frames.Await([message_id]))
            self._listeners.setdefault(message_id, []).append(outcome.set)
        try:
            yield outcome
        finally:
            self.forget(message_id, outcome.set)

    def forget(self, message_id: str, done: Listener) -> bool:
        """False if it was not waiting."""
        with self._lock:
            if done not in (listeners := self._listeners.get(message_id, [])):
                return False
            listeners.remove(done)
            self.deadlines.drop(done)
            if not listeners:
                del self._listeners[message_id]
                if self._connection.connected:
                    self._say_forget(message_id)
            return True

    def _say_forget(self, message_id: str) -> None:
        self._outgoing.tell(frames.Forget(message_id))
        if is_derived_id(message_id):
            self._age_forgotten()
            self._forgotten.pop(message_id, None)
            self._forgotten[message_id] = self._outgoing.outbox.number

    def _age_forgotten(self) -> None:
        """Once a later batch is confirmed, all that the node sent before it forgot has arrived."""
        forgotten = self._forgotten
        while forgotten and forgotten[oldest := next(iter(forgotten))] < self._outgoing.outbox.settled:
            del forgotten[oldest]

    def take_listeners(self, message_id: str) -> list[Listener]:
        """For the holder of the lock."""
        listeners = self._listeners.pop(message_id, [])
        for done in listeners:
            self.deadlines.drop(done)
        return listeners

    def on_outcomes(self, outcomes: list[Outcome]) -> None:
        with self._lock:
            take = self.take_listeners if self.deadlines else self._listeners.pop
            found = [(take(outcome.id), outcome) for outcome in outcomes if outcome.id in self._listeners]
        for listeners, outcome in found:
            for done in listeners:
                done(outcome)

    def on_time(self, now: float) -> None:
        with self._lock:
            if self._has_dropped_stream:
                self._has_dropped_stream = False
                # A copy, since a finalizer that runs meanwhile may close a stream.
                for message_id, buffer in self._streams.copy().items():
                    if buffer.dropped:
                        self.close_stream(message_id, buffer)
            late = [entry for entry in self.deadlines.pop_due(now) if self.forget(entry[0].id, entry[2])]
        for envelope, timeout_s, done in late:
            done(timed_out(envelope, timeout_s))

    # Streams

    def open_stream(self, message_id: str, buffer: StreamBuffer) -> None:
        """For the holder of the lock. A message has one reader: one that repeats its key gets no items."""
        self._age_forgotten()
        first = self._streams.get(message_id)
        if (first is None or first.has_ended) and message_id not in self._forgotten:
            self._streams[message_id] = buffer

    def close_stream(self, message_id: str, buffer: StreamBuffer) -> None:
        with self._lock:
            if is_reader := self._streams.get(message_id) is buffer:
                del self._streams[message_id]
            self.forget(message_id, buffer.end)
            if is_reader and message_id in self._listeners:
                self._leave_stream(message_id)

    def drop_stream(self, buffer: StreamBuffer) -> None:
        """For a finalizer, which may run in the middle of any other method."""
        buffer.dropped = self._has_dropped_stream = True
        with self._lock:
            self._connection.transport.wake()

    def _leave_stream(self, message_id: str) -> None:
        """Say that nobody reads it, though others here may still wait for its outcome."""
        if self._connection.connected:
            self._say_forget(message_id)
            if message_id in self._listeners:
                self._outgoing.tell(frames.Await([message_id], resumed=True))

    def on_items(self, items: list[frames.Item]) -> None:
        with self._lock:
            if not self._connection.connected:
                return  # they come again after the greeting, when they can be acknowledged
            acks = []
            for item in items:
                if (buffer := self._streams.get(item.id)) is None or buffer.has_ended:
                    self._leave_stream(item.id)  # it ended while no supervisor process could be told
                elif ack := buffer.hear(item):
                    acks.append(ack)
            if acks:
                self._connection.send(frames.ItemAcks(acks))

    # Answers

    def ask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        self._connection.check_may_wait()
        with self.asking(request, timeout_s) as answer:
            return answer.get()

    async def aask(self, request: frames.Request, timeout_s: float | None = None) -> frames.Answer:
        with self.asking(request, timeout_s) as answer:
            return await answer.aget()

    @contextlib.contextmanager
    def asking(self, request: frames.Request, timeout_s: float | None) -> Iterator[Awaited[frames.Answer]]:
        what = f"the node's answer to {type(request).__name__}"
        answer = Awaited[frames.Answer](self._connection.clock.condition(what), timeout_s, TimeoutError)
        with self._lock:
            self._outgoing.tell(ask := frames.Ask(next(self._numbers), request))
            ask.repeat = self._connection.connected
            self._asks[ask.number] = ask, answer
        try:
            yield answer
        finally:
            with self._lock:
                self._asks.pop(ask.number, None)

    def on_answer(self, answer: frames.Answer) -> None:
        with self._lock:
            asked = self._asks.pop(answer.number, None)
        if asked:
            asked[1].set(answer)

    # For the holder of the lock, as the connection comes and goes

    def on_welcome(self) -> None:
        if self._listeners:
            self._connection.send(frames.Await(list(self._listeners), resumed=True))
        for ask, _ in self._asks.values():
            self._connection.send(ask)
            ask.repeat = True

    def on_lost(self) -> None:
        for buffer in self._streams.copy().values():
            buffer.cut_off()

    def take_all(self) -> list[Callable[[Any], None]]:
        asks, self._asks = self._asks, {}
        listeners = [done for message_id in list(self._listeners) for done in self.take_listeners(message_id)]
        return [*listeners, *(answer.set for _, answer in asks.values())]
