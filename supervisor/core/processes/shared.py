"""What goes on inside shared processes: consumers come and go, and one that overstays is interrupted.

An interrupted handler that does not end costs its process. Its neighbours get time to finish first, and those
that are still running then go back to their mailboxes for nothing.
"""

from __future__ import annotations

import logging
import math
from functools import partial

from ....protocols import frames
from ..mail.keyed_mailbox import KeyMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable
from .exits import ExitCause, classify_end
from .process import CLEAN_UP_S, Consumer, Interruption, Phase, Process
from .process_table import SWEEP_S, ProcessTable


class SharedProcesses:
    def __init__(self, messages: MessageTable, process_table: ProcessTable) -> None:
        self._messages = messages
        self._processes = messages.processes
        self._tick = messages.tick
        self._process_table = process_table

    # Coming and going

    def add(self, process: Process, box: Mailbox) -> Consumer:
        """For one message, or for as long as a key is awake."""
        process.consumers_made += 1
        consumer = Consumer(process, box, process.consumers_made, busy_since=self._tick.now)
        self._processes.add_consumer(consumer)
        if consumer.is_key:
            consumer.phase = Phase.REQUESTED
            if process.ready:
                self._open(consumer)
        return consumer

    def on_ready(self, process: Process) -> None:
        for consumer in process.consumers.values():
            self._open(consumer)

    def _open(self, consumer: Consumer) -> None:
        consumer.phase, consumer.busy_since = Phase.STARTING, self._tick.now
        assert consumer.process.report
        consumer.box.batches = consumer.process.report.batches
        state = self._process_table.state_of(consumer.box)
        self.give(consumer, frames.OpenKey(consumer.number, consumer.box.name, state))

    def give(self, consumer: Consumer, frame: frames.OpenKey | frames.Deliver) -> None:
        """The process counts these as it begins on them, which tells after its death how far it had got."""
        process = consumer.process
        process.given = consumer.ordinal = process.given + 1
        self._tick.held_frames.append((process.id, frame))
        self._look_by(process, consumer.limit_at)

    def on_opened(self, consumer: Consumer) -> None:
        if consumer.phase is Phase.STARTING:
            consumer.phase, consumer.serving_since = Phase.SERVING, self._tick.now
            self._messages.mailboxes.mark_changed(consumer.box)
        if isinstance(consumer.box, KeyMailbox):
            consumer.is_up, consumer.box.keyed_box.last_started = True, consumer.box.name

    def close(self, consumer: Consumer) -> None:
        """End a key between messages. The others in its process go on."""
        if consumer.phase is not Phase.ENDING:
            consumer.phase = Phase.ENDING
            if not consumer.in_flight:
                consumer.busy_since = self._tick.now
            self._tick.held_frames.append((consumer.process.id, frames.CloseKey(consumer.number)))
            self._look_by(consumer.process, consumer.limit_at)

    def after_results(self, consumer: Consumer) -> None:
        consumer.interruption, consumer.is_given_time = None, False  # it finished first
        if not consumer.is_key:
            self._processes.remove_consumer(consumer)
        elif consumer.phase is Phase.ENDING:
            self._look_by(consumer.process, consumer.limit_at)

    def on_ended(self, consumer: Consumer, ended: frames.ConsumerEnded) -> ExitCause:
        cause = classify_end(consumer, ended)
        self._process_table.settle(consumer, cause)
        return cause

    # Limits

    def interrupt(self, consumer: Consumer, why: Interruption) -> None:
        if consumer.interruption is None:
            process = consumer.process
            consumer.interruption = why
            consumer.interrupted_at = consumer.pinged_at = self._tick.now
            consumer.awaited_reader = any(map(self._messages.streams.is_waiting, consumer.in_flight))
            # Held, so as to follow its delivery.
            self._tick.held_frames += [
                (process.id, frames.Interrupt(consumer.number)),
                (process.id, frames.Ping()),
            ]
            self._look_by(process, self._tick.now + CLEAN_UP_S)

    def on_blocked(self, process: Process, blocked: frames.LoopBlocked) -> None:
        """While one handler holds the event loop, the time of the others stands still."""
        if process.blocked_by:
            for consumer in process.consumers.values():
                if consumer is not process.blocked_by:
                    consumer.put_off(self._tick.now - process.blocked_at)
        process.blocked_by = process.consumers.get(blocked.consumer)
        process.blocked_at = self._tick.now - blocked.for_s
        self._look_by(process, self._tick.now)

    def _look_by(self, process: Process, at: float) -> None:
        if at < process.look_at:
            process.look_at = at
            self._tick.steady_timers.set(("limits", process.id), at, partial(self._look, process))

    def _look(self, process: Process) -> None:
        now, process.look_at = self._tick.now, math.inf
        if process.kill_reason or self._processes.get(process.id) is None:
            return None
        if process.debuggers:
            return self._look_by(process, now + SWEEP_S)
        next_at = math.inf
        for consumer in [process.blocked_by] if process.blocked_by else process.consumers.values():
            consumer.allow_for_reply(now)
            if consumer.interruption is None and now >= consumer.limit_at:
                self.interrupt(consumer, "overdue")
            if consumer.interruption is None:
                next_at = min(next_at, consumer.limit_at)
            elif now < consumer.interrupted_at + CLEAN_UP_S:
                next_at = min(next_at, consumer.interrupted_at + CLEAN_UP_S)
            elif process.blocked_by:
                return self._process_table.kill(process, "stuck")
            elif process.ponged_at < consumer.pinged_at:
                return self._process_table.kill(process, "overdue")  # nobody knows who holds the GIL
            elif now < (give_up_at := consumer.give_up_at):
                next_at = min(next_at, give_up_at)
            elif process.replace_by is None:
                self._begin_to_replace(consumer)
        if process.replace_by is not None:
            if not any(self._is_waited_for(each, now) for each in process.consumers.values()):
                return self._process_table.kill(process, "stuck")
            next_at = now
        return self._look_by(process, max(next_at, now + SWEEP_S / 5))

    def _begin_to_replace(self, stuck: Consumer) -> None:
        process, name = stuck.process, stuck.box.name
        process.phase, process.replace_by = Phase.ENDING, self._tick.now + process.spec.shutdown_s
        for consumer in process.consumers.values():
            if consumer.is_key:
                self.close(consumer)
        doing = (
            f"its handler of {stuck.in_flight[0].kind!r}" if stuck.in_flight else "its __init__ or on_stop"
        )
        text = f"The process of {name!r} takes no more mail and will be replaced, since {doing} does not end."
        self._messages.events.emit("stuck", name, text, level=logging.WARNING)

    def _is_waited_for(self, consumer: Consumer, now: float) -> bool:
        """Work that could not be run again is waited for until its own deadline."""
        if consumer.interruption:
            return now < consumer.interrupted_at + CLEAN_UP_S
        if now < (consumer.process.replace_by or 0) or consumer.replies_awaited:
            return True
        states = (self._messages.pending.find_state(envelope.id) for envelope in consumer.in_flight)
        is_once = any(map(consumer.box.runs_once, consumer.in_flight))
        return is_once or any(state and state.unfinished_step for state in states)
