"""What happens to mail that comes back from a process unfinished: a retry, a free return, or the end."""

from __future__ import annotations

import itertools
import logging
import math
from collections import deque
from functools import partial

from ....protocols.envelope import Envelope, Failure
from ....protocols.frames import AttemptFailure
from ....protocols.policies import doubled
from ...journal.schema import RetryState
from ..processes.exits import ExitCause
from ..processes.process import Consumer
from .keyed_mailbox import KeyMailbox
from .mailbox import FAILING_AFTER, Mailbox, Suspicion
from .messages import MessageTable, stopped

MAX_INTERRUPTIONS = 10
FIRST_APART_S = 5.0
"""One death may be nobody's fault, so after the first, suspects are kept apart only for this long."""
MAX_REST_S = 5.0


class Retries:
    def __init__(self, messages: MessageTable) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick

    def give_back(self, box: Mailbox, mail: list[Envelope]) -> None:
        """Return mail to the head of its mailbox, unless it was cancelled or expired while it was out."""
        messages = self._messages
        box.put_back(mail)
        self._mailboxes.mark_changed(box)
        for envelope in mail:
            if state := self._pending.find_state(envelope.id):
                state.calls, state.has_new_step, state.is_answering = {}, False, False
                if not (state.progress and state.progress.parked is not None):
                    state.reported = None
                if state.progress and state.progress.started:
                    state.progress.started = False
                    self._pending.save_progress(envelope)
            if state and state.cancelled:
                self._pending.progress(envelope).conclusions += 1
                self.end_cancelled(box, envelope)
            elif envelope.keeps_waiting and box.is_stopped:
                box.withdraw(envelope)
                messages.dead_letter(envelope, stopped(box))
            elif envelope.headers and 0 < envelope.headers.expires_at <= self._tick.wall:
                messages.expire(box, envelope)
            elif state and state.progress:
                self.wait_to_retry(box, envelope, state.progress)

    def end_cancelled(self, box: Mailbox, envelope: Envelope) -> None:
        """For a message that is in its mailbox."""
        messages = self._messages
        if not messages.must_conclude(box, envelope):
            box.withdraw(envelope)
            return messages.finish_cancelled(envelope)
        progress = self._pending.progress(envelope)
        if progress.parked is not None and envelope.id in box.aside:
            messages.parking.release(box, envelope)
        progress.cancelled = progress.alone = True
        progress.parked, progress.retry_at = None, 0.0
        self._pending.save_progress(envelope)
        self._tick.steady_timers.drop(("retry", envelope.id))
        return self._retry(box, envelope)

    def wait_to_retry(self, box: Mailbox, envelope: Envelope, progress: RetryState) -> None:
        """Hold a message that is in its lane until `retry_at`. If it has order, the lane waits too."""
        if progress.parked is not None:
            self._messages.parking.park(box, envelope, progress)
            return
        wait_s, progress.retry_at = progress.retry_at - self._tick.wall, 0.0
        if wait_s <= 0:
            return
        self._pending.state(envelope.id).next_try_at = self._tick.wall + wait_s
        if not box.has_order:
            box.move_aside(envelope)
            box.retrying.add(envelope.id)
        else:
            box.blocked.add(envelope.id)
        self._tick.steady_timers.set(
            ("retry", envelope.id), self._tick.now + wait_s, partial(self._retry, box, envelope)
        )

    def _retry(self, box: Mailbox, envelope: Envelope) -> None:
        if envelope.id in box.retrying:
            box.withdraw(envelope)
            if box.failed_streak >= FAILING_AFTER:  # new mail is likelier to succeed
                box.put(envelope)
            else:
                box.put_back([envelope])
        box.blocked.discard(envelope.id)
        self._mailboxes.mark_changed(box)

    def after_failure(self, box: Mailbox, envelope: Envelope, failed: AttemptFailure) -> bool:
        """True if the message is to be tried again. Otherwise it has ended."""
        if failed.verdict == "dead" or (failed.verdict == "alone" and box.runs_once(envelope)):
            self._messages.dead_letter(envelope, failed.failure, envelope.attempt)
            return False
        if failed.verdict == "alone":
            self._pending.progress(envelope).alone = True
            return True
        charge = failed.verdict == "retry"
        goes_on = self._record_failure(box, envelope, failed.failure, charge, failed.after_s, failed.parked)
        if goes_on and envelope.kind in box.batches:  # it crashed nothing, so it may share a batch again
            self._pending.progress(envelope).alone = False
            self._pending.save_progress(envelope)
        return goes_on

    def charge_next(self, box: Mailbox, failure: Failure) -> None:
        """Take an attempt from the message that is next in line."""
        if lane := box.next_lane():
            (envelope,) = box.take(lane, 1, lane[0].kind if lane[0].kind in box.batches else None)
            if self._record_failure(box, envelope, failure, True):
                self.give_back(box, [envelope])

    def after_death(self, consumer: Consumer, cause: ExitCause, *, node_is_stopping: bool) -> None:
        """Settle all that a dead consumer held. Only the culprit loses an attempt."""
        process, box, held, again = consumer.process, consumer.box, list(consumer.in_flight), []
        consumer.in_flight.clear()
        is_batch = consumer.exclusive and len(held) > 1
        self._messages.rates.begin(box, held)
        if not (is_batch and cause.begun):
            self._messages.rates.refund(box, held[cause.begun :])
        if cause.company:
            until = math.inf if consumer.suspicion else self._tick.now + FIRST_APART_S
            self._suspect(box, held, Suspicion(cause.company, until))
        elif consumer.suspicion and cause.culprit is not None:
            self._suspect(
                box, held, consumer.suspicion._replace(until=math.inf) if process.has_died else None
            )
        for place, envelope in enumerate(held):
            state = self._pending.find_state(envelope.id)
            was_begun = place < cause.begun or (is_batch and cause.begun > 0)
            is_culprit = place == cause.culprit and not is_batch
            if not was_begun or (state and state.cancelled):
                goes_on = True
            elif box.runs_once(envelope) and (cause.outside or not is_culprit):
                goes_on = self._interrupt(
                    envelope, f"it may run only once, and {cause.failure.summary}", cause
                )
            elif is_culprit:
                has_progressed = bool(
                    state and state.has_new_step and not (process.exit_reason or cause.has_raised)
                )
                goes_on = self._record_failure(
                    box, envelope, cause.failure, not has_progressed or box.runs_once(envelope)
                )
            elif is_batch and cause.culprit is not None:
                goes_on = self._pending.progress(envelope).alone = True
            elif place == cause.begun - 1 and not (
                node_is_stopping or cause.is_free or process.kill_reason == "cancel"
            ):
                goes_on = self._count_interruption(envelope, cause)
            else:
                goes_on = True
            if goes_on:
                again.append(envelope)
        self.give_back(box, again)

    def _suspect(self, box: Mailbox, mail: list[Envelope], suspicion: Suspicion | None) -> None:
        if isinstance(box, KeyMailbox):
            box.suspicion = suspicion
        else:
            for envelope in mail:
                self._pending.state(envelope.id).suspicion = suspicion

    def _record_failure(
        self,
        box: Mailbox,
        envelope: Envelope,
        failure: Failure,
        charge: bool,
        wait_s: float | None = None,
        parked: str | None = None,
    ) -> bool:
        """Schedule a retry and return True, or dead-letter the message and return False."""
        messages, tick = self._messages, self._tick
        box.failed_streak += charge
        if envelope.serial:
            messages.journal.record_attempt(envelope, failure, tick.wall, free=not charge)
        if charge and box.is_last_attempt(envelope):
            messages.dead_letter(envelope, failure, envelope.attempt)
            self._note_dead(box)
            return False
        progress = self._pending.progress(envelope)
        if wait_s is None and parked is None:
            wait_s = box.policy(envelope).wait_s(envelope.id, envelope.attempt, is_charged=charge)
        envelope.attempt = progress.attempt = envelope.attempt + charge
        progress.last_error, progress.alone, progress.started = failure.summary, True, False
        progress.retry_at, progress.parked = 0.0 if wait_s is None else tick.wall + wait_s, parked
        progress.was_parked |= parked is not None
        self._pending.save_progress(envelope)
        return True

    def _count_interruption(self, envelope: Envelope, cause: ExitCause) -> bool:
        progress = self._pending.progress(envelope)
        progress.interruptions += 1
        if progress.interruptions >= MAX_INTERRUPTIONS:
            text = f"it was interrupted {MAX_INTERRUPTIONS} times. The last time, {cause.failure.summary}"
            return self._interrupt(envelope, text, cause)
        self._pending.save_progress(envelope)
        return True

    def _interrupt(self, envelope: Envelope, text: str, cause: ExitCause) -> bool:
        failure = Failure("interrupted", f"{text}. Its outcome is unknown.", "", cause.failure.traceback)
        self._messages.dead_letter(envelope, failure, envelope.attempt)
        return False

    # A child is slowed when every message fails, so that an outage does not empty its mailbox.

    def _note_dead(self, box: Mailbox) -> None:
        box.dead_streak += 1
        if box.dead_streak == FAILING_AFTER:
            text = f"{box.name!r} failed {FAILING_AFTER} messages in a row. It is slowed until one succeeds."
            self._messages.events.emit("failing", box.name, text, level=logging.WARNING)
        if box.failing:
            self._rest(box)

    def note_delivery(self, box: Mailbox, envelope: Envelope) -> None:
        """A failing pool backs off after each last attempt that it is given."""
        if not box.has_order and box.is_last_attempt(envelope):
            self._rest(box)

    def note_success(self, box: Mailbox) -> None:
        box.dead_streak, box.failed_streak, box.backing_off = 0, 0, False
        self._return_last_chances(box, len(box.last_chances))

    def next_lane(self, box: Mailbox) -> deque[Envelope] | None:
        """While a pool rests, its last attempts wait aside and its other mail goes on."""
        while (lane := box.next_lane()) and box.backing_off:
            if box.is_held_up:
                return None
            if not box.is_last_attempt(envelope := lane[0]):
                break
            lane.popleft()
            box.aside[envelope.id] = box.last_chances[envelope.id] = envelope
            box.retrying.add(envelope.id)
        return lane

    def _rest(self, box: Mailbox) -> None:
        box.backing_off, box.window = True, 1
        rest_s = doubled(0.1, box.dead_streak - FAILING_AFTER + 1, MAX_REST_S)
        self._tick.steady_timers.set(("rest", box.name), self._tick.now + rest_s, partial(self._wake, box))

    def _wake(self, box: Mailbox) -> None:
        box.backing_off = False
        self._return_last_chances(box, 1)
        if box.last_chances:  # in case that one is withdrawn before it is delivered
            self._tick.steady_timers.set(
                ("rest", box.name), self._tick.now + MAX_REST_S, partial(self._wake, box)
            )

    def _return_last_chances(self, box: Mailbox, count: int) -> None:
        mail = list(itertools.islice(box.last_chances.values(), count))
        for envelope in mail:
            box.withdraw(envelope)
        box.put_back(mail)
        self._mailboxes.mark_changed(box)
