"""Items on their way from a handler to its caller. They are not stored.

One batch is in flight for each stream, and the items that come meanwhile make the next. Now and then, and
before it ends, the handler waits until the caller's client has taken all. That is the backpressure.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import msgspec

from ....protocols import frames
from ....protocols.envelope import Envelope, Failure, new_origin
from ..tick import Tick

RETURN_S = 5.0
"""How long callers have to find a new supervisor process, before they count as gone."""

PATIENCE_S = 10.0
"""How long detached work waits for a reader that has stalled."""
GRACE_S = 1.0
"""How long a cancelled handler has to reach its next item, and so be unwound rather than killed."""

Answer = Callable[[Failure | None, bool], None]

_CANCELLED = Failure("cancelled", "its caller went away")


@dataclass(slots=True)
class OpenStream:
    origin: str
    detached: bool
    writer: str = ""
    """The process that runs its handler."""
    message_id: str = ""
    last: frames.Item | None = None
    is_taken: bool = True
    waiting: list[bytes] = field(default_factory=list)
    answers: list[Answer] = field(default_factory=list)
    """They are given once all is taken."""
    left: bool = False


class StreamTable:
    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self.open_streams: dict[str, OpenStream] = {}
        """By the id that the caller knows."""
        self._runs = map(f"{new_origin()}%x".__mod__, itertools.count())

    def open(self, envelope: Envelope) -> None:
        assert envelope.headers
        self.open_streams.setdefault(
            envelope.asked_id, OpenStream(envelope.reply_to, envelope.headers.stream == "detached")
        )

    def close(self, message_id: str) -> None:
        if stream := self.open_streams.pop(message_id, None):
            self._send_waiting(stream)  # its handler has died
            self._release(stream, None, False)

    def begin(self, mail: list[Envelope], writer: str) -> None:
        """Each delivery is a new run, which tells the caller that what it has had will come again."""
        for envelope in mail:
            if stream := self.open_streams.get(envelope.asked_id):
                self._send_waiting(stream)
                stream.writer, stream.message_id, stream.answers = writer, envelope.id, []
                self._send(
                    stream, frames.Item(envelope.asked_id, next(self._runs), 0, None, envelope.attempt)
                )

    def emit(self, envelope: Envelope | None, items: list[bytes]) -> bool:
        """False if its handler has gone further ahead than any does."""
        stream = self.open_streams.get(envelope.asked_id) if envelope else None
        if stream and stream.last and not stream.left:
            stream.waiting += items
            if stream.is_taken:
                self._send_waiting(stream)
        elif stream:
            self._tell_writer(stream)
        return stream is None or len(stream.waiting) <= 100 * frames.ITEMS_AHEAD

    def catch_up(self, envelope: Envelope | None, answer: Answer, deadline_s: float | None) -> None:
        """The answer says whether anybody listens."""
        stream = self.open_streams.get(envelope.asked_id) if envelope else None
        if stream is None or stream.last is None:
            answer(None, False)
        elif stream.left:
            answer(None if stream.detached else _CANCELLED, False)
        elif stream.is_taken:
            answer(None, True)
        else:
            stream.answers.append(answer)
            if stream.detached:
                at = self._tick.now + min(PATIENCE_S, (deadline_s or math.inf) / 4)
                self._tick.steady_timers.set(("reader", stream.last.id), at, partial(self._cut_off, stream))

    def relay(self, envelope: Envelope, item: frames.Item, on_taken: Callable[[], None]) -> None:
        """Pass on items from a handler on another node, which sends no more until `on_taken` tells it."""
        stream = self.open_streams.get(envelope.asked_id)
        if stream is None or stream.left:
            return on_taken()
        stream.answers = [lambda error, heard: on_taken()]
        return self._send(stream, msgspec.structs.replace(item, id=envelope.asked_id))

    def _cut_off(self, stream: OpenStream) -> None:
        """Detached work must finish whatever its reader does. That one makes up for it at the end."""
        if stream.answers and (item := stream.last):
            self._send(stream, frames.Item(item.id, item.run, frames.CUT_OFF, None, item.attempt))
            self.leave(stream.origin, item.id)

    def is_waiting(self, envelope: Envelope) -> bool:
        stream = self.open_streams.get(envelope.asked_id)
        return bool(stream and stream.answers)

    def took(self, took: frames.ItemAck) -> None:
        stream = self.open_streams.get(took.id)
        if stream and stream.last and (stream.last.run, stream.last.number) == (took.run, took.number):
            stream.is_taken = True
            if stream.waiting:
                self._send_waiting(stream)
            else:
                self._release(stream, None, True)

    def greet(self, origin: str) -> None:
        """A client has connected, and may have missed the last batch."""
        for stream in self.open_streams.values():
            if stream.origin == origin and stream.last:
                self._send(stream, stream.last)

    def leave(self, origin: str, message_id: str) -> bool:
        """True if the message is now to be cancelled."""
        stream = self.open_streams.get(message_id)
        if not stream or stream.origin != origin or stream.left:
            return False
        stream.left, stream.waiting = True, []
        self._release(stream, None if stream.detached else _CANCELLED, False)
        self._tell_writer(stream)
        return not stream.detached

    def _tell_writer(self, stream: OpenStream) -> None:
        if stream.writer:
            left = frames.ReaderLeft(stream.message_id, None if stream.detached else _CANCELLED)
            self._tick.held_frames.append((stream.writer, left))

    def _send_waiting(self, stream: OpenStream) -> None:
        if stream.waiting and (last := stream.last):
            items, stream.waiting = stream.waiting, []
            self._send(stream, frames.Item(last.id, last.run, last.number + 1, items, last.attempt))

    def _send(self, stream: OpenStream, item: frames.Item) -> None:
        stream.last, stream.is_taken = item, item.data is None
        if not stream.left:
            self._tick.items.setdefault(stream.origin, []).append(item)

    def _release(self, stream: OpenStream, error: Failure | None, heard: bool) -> None:
        answers, stream.answers = stream.answers, []
        for answer in answers:
            answer(error, heard)
