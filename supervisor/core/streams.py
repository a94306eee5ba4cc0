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

from ...protocols import frames
from ...protocols.envelope import Envelope, Failure, new_origin
from .turn import Turn

RETURN_S = 5.0
"""How long callers have to find a new supervisor process, before they count as gone."""

PATIENCE_S = 10.0
"""How long detached work waits for a reader that has stalled."""
GRACE_S = 1.0
"""How long a cancelled handler has to reach its next item, and so be unwound rather than killed."""

Answer = Callable[[Failure | None, bool], None]

_CANCELLED = Failure("cancelled", "its caller went away")


@dataclass(slots=True)
class Outlet:
    origin: str
    detached: bool
    last: frames.Item | None = None
    answer: Answer | None = None
    """Set while `last` has not been taken."""
    left: bool = False


class Streams:
    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self.outlets: dict[str, Outlet] = {}
        """By the id that the caller knows."""
        self.cancel: Callable[[str], object]
        self._runs = map(f"{new_origin()}%x".__mod__, itertools.count())

    def open(self, envelope: Envelope) -> None:
        assert envelope.terms
        self.outlets.setdefault(
            envelope.asked_id, Outlet(envelope.reply_to, envelope.terms.stream == "detached")
        )

    def close(self, message_id: str) -> None:
        if outlet := self.outlets.pop(message_id, None):
            self._release(outlet, None, False)

    def begin(self, mail: list[Envelope]) -> None:
        """Each delivery is a new run, which tells the caller that what it has had will come again."""
        for envelope in mail:
            if outlet := self.outlets.get(envelope.asked_id):
                outlet.answer = None
                self._send(
                    outlet, frames.Item(envelope.asked_id, next(self._runs), 0, None, envelope.attempt)
                )

    def emit(self, envelope: Envelope | None, data: bytes, answer: Answer, deadline_s: float | None) -> None:
        """The answer says whether anybody listens."""
        outlet = self.outlets.get(envelope.asked_id) if envelope else None
        if outlet is None or outlet.last is None:
            answer(None, False)
        elif outlet.left:
            answer(None if outlet.detached else _CANCELLED, False)
        else:
            last, outlet.answer = outlet.last, answer
            self._send(outlet, item := frames.Item(last.id, last.run, last.number + 1, data, last.attempt))
            if outlet.detached:
                at = self._turn.now + min(PATIENCE_S, (deadline_s or math.inf) / 4)
                self._turn.agenda.set(("reader", item.id), at, partial(self._cut_off, outlet, item))

    def relay(self, envelope: Envelope, item: frames.Item, on_taken: Callable[[], None]) -> None:
        """Pass on an item from a handler on another node, which waits until `on_taken` tells it."""
        outlet = self.outlets.get(envelope.asked_id)
        if outlet is None or outlet.left:
            return on_taken()
        outlet.answer = lambda error, heard: on_taken()
        return self._send(outlet, msgspec.structs.replace(item, id=envelope.asked_id))

    def _cut_off(self, outlet: Outlet, item: frames.Item) -> None:
        """Detached work must finish whatever its reader does. That one makes up for it at the end."""
        if outlet.answer and outlet.last is item:
            self._send(outlet, frames.Item(item.id, item.run, frames.CUT_OFF, None, item.attempt))
            self.leave(outlet.origin, item.id)

    def is_waiting(self, envelope: Envelope) -> bool:
        outlet = self.outlets.get(envelope.asked_id)
        return bool(outlet and outlet.answer)

    def took(self, took: frames.Took) -> None:
        outlet = self.outlets.get(took.id)
        if outlet and outlet.last and (outlet.last.run, outlet.last.number) == (took.run, took.number):
            self._release(outlet, None, True)

    def greet(self, origin: str) -> None:
        """A handle has connected, and may have missed the last item."""
        for outlet in self.outlets.values():
            if outlet.origin == origin and outlet.last:
                self._send(outlet, outlet.last)

    def leave(self, origin: str, message_id: str) -> None:
        outlet = self.outlets.get(message_id)
        if outlet and outlet.origin == origin and not outlet.left:
            outlet.left = True
            self._release(outlet, None if outlet.detached else _CANCELLED, False)
            if not outlet.detached:
                self.cancel(message_id)

    def leave_all(self, is_gone: Callable[[str], bool]) -> None:
        for message_id, outlet in list(self.outlets.items()):
            if is_gone(outlet.origin):
                self.leave(outlet.origin, message_id)

    def _send(self, outlet: Outlet, item: frames.Item) -> None:
        outlet.last = item
        if not outlet.left:
            self._turn.held.append((outlet.origin, item))

    def _release(self, outlet: Outlet, error: Failure | None, heard: bool) -> None:
        if answer := outlet.answer:
            outlet.answer = None
            answer(error, heard)
