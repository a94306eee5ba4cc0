"""Parked mail: out of its lane, and in no process, until its signal or its time comes."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable
from functools import partial

from ....protocols.envelope import Envelope, Failure
from ...journal.schema import RetryState
from ..processes.process import Consumer
from ..tick import Tick
from .mailbox import Mailbox
from .mailboxes import Mailboxes
from .pending import PendingMessages

MAX_PARKED = 1_000_000
_SIGNALS_KEPT = 4096


class Parking:
    def __init__(
        self,
        tick: Tick,
        pending: PendingMessages,
        mailboxes: Mailboxes,
        dead_letter: Callable[[Envelope, Failure], None],
    ) -> None:
        self._tick = tick
        self._pending = pending
        self._mailboxes = mailboxes
        self._dead_letter = dead_letter
        self._count = 0
        self.wakes = 0
        self._woken: OrderedDict[str, int] = OrderedDict()
        """The latest signals, each with what `wakes` then was. Older ones came by `_forgotten`."""
        self._forgotten = 0
        self._by_signal: dict[str, dict[str, tuple[Mailbox, Envelope]]] = {}

    def park(self, box: Mailbox, envelope: Envelope, progress: RetryState) -> None:
        """Take a message out of its lane, until `progress.parked` is signalled or `retry_at` comes."""
        assert progress.parked is not None
        if self._count >= MAX_PARKED:
            box.withdraw(envelope)
            text = f"{MAX_PARKED:,} messages are parked already. Wake or cancel some, and then retry it."
            self._dead_letter(envelope, Failure("too_many_parked", text))
            return
        box.move_aside(envelope)
        self._mailboxes.keep_for_later(box, envelope)
        box.parked += 1
        self._count += 1
        self._by_signal.setdefault(progress.parked, {})[envelope.id] = box, envelope
        if progress.retry_at:
            self._tick.wall_timers.set(
                ("park", envelope.id), progress.retry_at, partial(self.release, box, envelope)
            )

    def wake(self, signal: str) -> int:
        """Returns how many messages rejoined their lanes."""
        woken = list(self._by_signal.get(signal, {}).values())
        for box, envelope in woken:
            self.release(box, envelope)
        # A handler that is running may have decided to park already.
        self._woken[signal] = self.wakes = self.wakes + 1
        self._woken.move_to_end(signal)
        if len(self._woken) > _SIGNALS_KEPT:
            self._forgotten = self._woken.popitem(last=False)[1]
        return len(woken)

    def catch_up(self, consumer: Consumer, mail: list[Envelope]) -> None:
        """Wake what this consumer has just parked, if the signal came while it ran."""
        for envelope in mail:
            state = self._pending.find_state(envelope.id)
            signal = state.progress.parked if state and state.progress else None
            if signal is not None and self._woken.get(signal, self._forgotten) > consumer.wakes_seen:
                self.release(consumer.box, envelope)

    def is_parked(self, message_id: str) -> bool:
        envelope = self._pending.get(message_id)
        state = self._pending.find_state(envelope.id) if envelope else None
        return bool(state and state.progress and state.progress.parked is not None)

    def end(self, envelope: Envelope, progress: RetryState) -> None:
        if progress.was_parked:
            self._forget(envelope, progress.parked or "")
            self.wake(envelope.asked_id)

    def _forget(self, envelope: Envelope, signal: str) -> None:
        waiting = self._by_signal.get(signal, {})
        if found := waiting.pop(envelope.id, None):
            found[0].parked -= 1
            self._count -= 1
            self._tick.wall_timers.drop(("park", envelope.id))
            if not waiting:
                del self._by_signal[signal]

    def release(self, box: Mailbox, envelope: Envelope) -> None:
        progress = self._pending.progress(envelope)
        self._forget(envelope, progress.parked or "")
        progress.parked, progress.retry_at = None, 0.0
        self._pending.save_progress(envelope)
        self._mailboxes.release(box, envelope)
