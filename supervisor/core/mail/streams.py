"""Items on their way from a handler to its caller. They are not stored.

One item is in flight for each stream, and its handler waits until the caller's handle has taken it. That
is the backpressure, and it means that a message never ends with an item still on its way.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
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
    last: frames.Item | None = None
    answer: Answer | None = None
    """Set while `last` has not been taken."""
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
            self._release(stream, None, False)

    def begin(self, mail: list[Envelope]) -> None:
        """Each delivery is a new run, which tells the caller that what it has had will come again."""
        for envelope in mail:
            if stream := self.open_streams.get(envelope.asked_id):
                stream.answer = None
                self._send(
                    stream, frames.Item(envelope.asked_id, next(self._runs), 0, None, envelope.attempt)
                )

    def emit(self, envelope: Envelope | None, data: bytes, answer: Answer, deadline_s: float | None) -> None:
        """The answer says whether anybody listens."""
        stream = self.open_streams.get(envelope.asked_id) if envelope else None
        if stream is None or stream.last is None:
            answer(None, False)
        elif stream.left:
            answer(None if stream.detached else _CANCELLED, False)
        else:
            last, stream.answer = stream.last, answer
            self._send(stream, item := frames.Item(last.id, last.run, last.number + 1, data, last.attempt))
            if stream.detached:
                at = self._tick.now + min(PATIENCE_S, (deadline_s or math.inf) / 4)
                self._tick.steady_timers.set(("reader", item.id), at, partial(self._cut_off, stream, item))

    def relay(self, envelope: Envelope, item: frames.Item, on_taken: Callable[[], None]) -> None:
        """Pass on an item from a handler on another node, which waits until `on_taken` tells it."""
        stream = self.open_streams.get(envelope.asked_id)
        if stream is None or stream.left:
            return on_taken()
        stream.answer = lambda error, heard: on_taken()
        return self._send(stream, msgspec.structs.replace(item, id=envelope.asked_id))

    def _cut_off(self, stream: OpenStream, item: frames.Item) -> None:
        """Detached work must finish whatever its reader does. That one makes up for it at the end."""
        if stream.answer and stream.last is item:
            self._send(stream, frames.Item(item.id, item.run, frames.CUT_OFF, None, item.attempt))
            self.leave(stream.origin, item.id)

    def is_waiting(self, envelope: Envelope) -> bool:
        stream = self.open_streams.get(envelope.asked_id)
        return bool(stream and stream.answer)

    def took(self, took: frames.ItemAck) -> None:
        stream = self.open_streams.get(took.id)
        if stream and stream.last and (stream.last.run, stream.last.number) == (took.run, took.number):
            self._release(stream, None, True)

    def greet(self, origin: str) -> None:
        """A handle has connected, and may have missed the last item."""
        for stream in self.open_streams.values():
            if stream.origin == origin and stream.last:
                self._send(stream, stream.last)

    def leave(self, origin: str, message_id: str) -> bool:
        """True if the message is now to be cancelled."""
        stream = self.open_streams.get(message_id)
        if not stream or stream.origin != origin or stream.left:
            return False
        stream.left = True
        self._release(stream, None if stream.detached else _CANCELLED, False)
        return not stream.detached

    def _send(self, stream: OpenStream, item: frames.Item) -> None:
        stream.last = item
        if not stream.left:
            self._tick.held_frames.append((stream.origin, item))

    def _release(self, stream: OpenStream, error: Failure | None, heard: bool) -> None:
        if answer := stream.answer:
            stream.answer = None
            answer(error, heard)
