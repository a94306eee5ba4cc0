"""A map that a handler waits for. Its message parks, and a later run finds the results by their items.

A new attempt at that message sends again the items that failed, as another round.
"""

from __future__ import annotations

import asyncio
import hashlib
import itertools
from collections.abc import Callable

import msgspec

from ...protocols import frames, maps
from ...protocols.envelope import Envelope, Failure, Outcome
from ...protocols.errors import BulkheadsError, Park
from ..client.requests import timed_out
from . import joining
from .invocation import DeadLetterNow, Invocation, is_pool_job, numbered

MAX_UNREAD = 100
_SENT, _READ = "\tsent", "\tread"
_CHANGED = Failure(
    "items_changed",
    "its handler ran again and gave a map other items, so it would never have the results. "
    "Make the items in a ctx.step.",
)
_unpack_sent = msgspec.msgpack.Decoder(tuple[str, float | None]).decode


class MapWait:
    """`ask` makes a request that needs no answer, and `send` makes the map's call for a step."""

    def __init__(
        self,
        work: Invocation,
        envelope: Envelope,
        ask: Callable[[frames.Request], None],
        send: Callable[[str, Envelope], None],
    ) -> None:
        if work.batch is not None:
            raise BulkheadsError("A batch handler cannot wait for a map. Give it then= or wait=False.")
        self._work, self._envelope, self._ask, self._send = work, envelope, ask, send
        self._attempt = f"{work.envelope.attempt}/{work.envelope.sent_at}"
        self._target = f"map:{envelope.recipient:.80}:{envelope.kind:.80}"
        self._digest = hashlib.blake2b(envelope.payload, digest_size=12).hexdigest()

    def outcome(self, timeout_s: float | None) -> Outcome:
        """Raises `Park` until there is one."""
        work, name = self._work, numbered(self._work, f"{self._target}:{self._digest}")
        self._check_items()
        outcome: Outcome | None = None
        for number in itertools.count():
            if (ended := joining.stored(work, step := f"{name}/{number}")) is None:
                break
            self._keep(step + _READ, b"")
            outcome, is_last = _merged(outcome, ended[0]), f"{name}/{number + 1}{_SENT}" not in work.steps
            if is_last and (self._sent(step, None)[0] == self._attempt or _failed_places(outcome) == []):
                return outcome
        now, (attempt, due_at) = self._envelope.sent_at, self._sent(step, timeout_s)
        if attempt != self._attempt:
            del work.steps[step + _SENT]
            due_at = self._sent(step, timeout_s)[1]
        if due_at is not None and now >= due_at:
            raise timed_out(self._envelope, timeout_s)
        self._send(step, self._rest(outcome))
        work.awaits_map, signal = True, frames.join_signal(work.envelope.id, step)
        why = f"it waits for a map of {self._envelope.kind!r}"
        raise Park(why, until=signal, after_s=None if due_at is None else due_at - now)

    def _keep(self, step: str, value: bytes) -> bytes:
        """What the first run to get here gave."""
        if (kept := self._work.steps.get(step)) is None:
            self._work.steps[step] = kept = value
            self._ask(frames.SaveStep(self._work.envelope.id, step, value))
        return kept

    def _sent(self, step: str, timeout_s: float | None) -> tuple[str, float | None]:
        """The attempt that sent this round, and when its wait runs out."""
        due_at = None if timeout_s is None else self._envelope.sent_at + timeout_s
        return _unpack_sent(self._keep(step + _SENT, frames.pack((self._attempt, due_at))))

    def _check_items(self) -> None:
        """The handler's own maps come in a fixed order. Its tasks' and threads' can only be counted."""
        work, task = self._work, asyncio._get_running_loop() and asyncio.current_task()
        if not is_pool_job.get() and task in (None, work.task):
            place = numbered(work, f"{self._target}:{self._attempt}")
            if self._keep(place, self._digest.encode()) != self._digest.encode():
                raise DeadLetterNow(_CHANGED)
            return
        rounds = [name.removesuffix(_SENT) for name in list(work.steps) if name.endswith(_SENT)]
        unread = [step for step in rounds if step in work.steps and step + _READ not in work.steps]
        if len(unread) > MAX_UNREAD and not any(self._digest in step for step in rounds):
            raise DeadLetterNow(_CHANGED)

    def _rest(self, outcome: Outcome | None) -> Envelope:
        envelope = self._envelope
        if outcome and envelope.headers and (places := _failed_places(outcome)) is not None:
            items = maps.unpack_items(envelope.payload, envelope.headers.items) or []
            envelope.payload, envelope.headers.items = maps.pack_items(items[n] for n in places), len(places)
        return envelope


def _failed_places(outcome: Outcome) -> list[int] | None:
    """None if the map itself failed."""
    if outcome.failure:
        return None
    results = enumerate(maps.unpack_results(outcome.reply))
    return [place for place, result in results if not result.ok and result.reason != "too_large"]


def _merged(earlier: Outcome | None, later: Outcome) -> Outcome:
    if earlier is None or (places := _failed_places(earlier)) is None:
        return later
    if later.failure:
        return earlier
    results = maps.unpack_results(earlier.reply)
    for place, result in zip(places, maps.unpack_results(later.reply), strict=True):
        results[place] = result
    return Outcome(later.id, frames.pack(results), None, True)
