"""Hand mail to processes, and take in what became of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from ....protocols import frames
from ....protocols.envelope import NO_REPLY, UNLOADED, Envelope, Outcome, payload_of
from ...journal.schema import Completion, EndState
from ..processes.process import Process
from .mailbox import DELIVERY_BYTES, Mailbox
from .messages import PAYLOAD_LOST, MessageTable
from .retries import Retries

WINDOW_S = 0.006
_GROWTH = 4
_STALL_S = 0.02


class Dispatch:
    def __init__(
        self,
        messages: MessageTable,
        retries: Retries,
        apply_effect: Callable[[Mailbox, frames.Effect], None],
        cancel: Callable[[str], object],
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._retries = retries
        self._apply_effect = apply_effect
        self._cancel = cancel

    # Out

    def deliver(self, box: Mailbox) -> None:
        is_open = box.in_lanes and not (box.paused or box.is_held_up)
        if is_open and box.waits_for and self._messages.deadlocks.held_back(box):
            self._mailboxes.hold_back(box)
        elif is_open:
            # Idle processes first: the second pass queues a window behind each one's work.
            for process in self._messages.processes.of(box):
                if process.serving and not process.in_flight:
                    self._give(box, process)
            if box.window > 1:
                for process in self._messages.processes.of(box):
                    is_moving = not process.exclusive and self._tick.now - process.busy_since < _STALL_S
                    if (
                        process.serving
                        and len(process.in_flight) <= box.window
                        and (is_moving or not process.in_flight)
                    ):
                        self._give(box, process)
        if box.producers and not box.full:
            for producer in box.producers:
                self._mailboxes.mark_changed(producer)
                producer.waits_for.pop(box, None)
            box.producers.clear()

    def _give(self, box: Mailbox, process: Process) -> None:
        lane = self._retries.next_lane(box) if box.size else None
        if lane is None:
            return
        state, once = self._pending.find_state(lane[0].id), box.spec.max_attempts == 1
        alone = once or bool(state and state.progress and state.progress.alone)
        kind = lane[0].kind if box.batches and lane[0].kind in box.batches else None
        if (alone or kind) and process.in_flight:
            return
        if alone:
            count = 1
        elif kind and state and state.progress:  # it has waited for its batch once, and then for its retry
            count, box.gathered_since = box.batches[kind].size, None
        elif kind:
            count = self._batch_size(box, lane, box.batches[kind])
        else:
            count = min(box.window, -(-len(lane) // box.spec.replicas))
        if not count:
            return
        mail = box.take(lane, count, kind)
        if min(map(len, map(payload_of, mail))) <= len(UNLOADED) and not (mail := self._loaded(box, mail)):
            return
        if box.failing:
            self._retries.note_delivery(box, mail[0])
        if once:
            self._pending.progress(mail[0]).started = True
            self._pending.save_progress(mail[0])
        if self._messages.streams.open_streams:
            self._messages.streams.begin(mail)
        past = self._past(mail) if self._pending.has_states else {}
        self._tick.held_frames.append(
            (process.id, frames.Deliver(process.epoch, process.first + len(process.in_flight), mail, past))
        )
        if not process.in_flight:
            process.busy_since = self._tick.now
        process.exclusive = alone or bool(kind)
        process.in_flight += mail

    def _loaded(self, box: Mailbox, mail: list[Envelope]) -> list[Envelope]:
        """With the payloads that only the journal had, for as many as fit in a delivery."""
        if not any(payload in (UNLOADED, b"") for payload in map(payload_of, mail)):
            return mail
        loaded, size = [], 0
        for place, envelope in enumerate(mail):
            if size >= DELIVERY_BYTES:
                box.put_back(mail[place:])
                break
            if self._messages.load_payload(envelope):
                loaded.append(envelope)
                size += len(envelope.payload)
            else:
                self._messages.dead_letter(envelope, PAYLOAD_LOST)
        return loaded

    def _batch_size(self, box: Mailbox, lane: deque[Envelope], batching: frames.Batching) -> int:
        """The size of the batch to deliver now, or 0 to wait for more."""
        now = self._tick.now
        if box.gathered_since is None:
            box.gathered_since = now - max(0.0, self._tick.wall - lane[0].sent_at)
            wake = partial(self._mailboxes.mark_changed, box)
            self._tick.steady_timers.set(("batch", box.name), box.gathered_since + batching.wait_s, wake)
        if now < box.gathered_since + batching.wait_s and box.could_grow(lane, batching.size):
            return 0
        box.gathered_since = None
        return batching.size

    def _past(self, mail: list[Envelope]) -> dict[str, frames.PriorAttempts]:
        return {
            envelope.id: frames.PriorAttempts(
                state.progress.last_error if state.progress else None, dict(state.steps), state.cancelled
            )
            for envelope in mail
            if (state := self._pending.find_state(envelope.id)) and (state.progress or state.steps)
        }

    # In

    def take_results(self, process: Process, results: frames.Results) -> bool:
        """False if the frame does not fit what the process holds. Nothing is changed then."""
        box, held, count = process.box, process.in_flight, len(results.durations_s)
        kept = len(held) if results.returned_from is None else results.returned_from - process.first
        if not count <= kept <= len(held) or max((-1, *results.replies, *results.failures)) >= count:
            return False
        done = [held.popleft() for _ in range(count)]
        returned = [held.pop() for _ in range(len(held) - (kept - count))][::-1]
        process.first += count
        if count:
            process.busy_since = self._tick.now
            process.recovered = process.kill_reason is not None and process.kill_reason != "shutdown"
            self._adapt_window(box, sum(results.durations_s) / count)
        if results.returned_from is not None:
            process.epoch += 1
            box.window, process.exclusive = 1, True  # its handler is slow, and it gives back only once
        if results.state is not None:
            self._messages.save_state(box, results.state)
        for effect in results.effects:
            self._apply_effect(box, effect)
        if count > len(results.failures):
            box.mutes_events = False
            if box.failed_streak or box.dead_streak:
                self._retries.note_success(box)
        self._mailboxes.mark_changed(box)

        sent = results.output
        claimed = self._mailboxes.cluster.hold_for_claims(box, done, results)
        forwards = {e.parent_id: e for e in results.output if e.headers and e.headers.answers}
        if results.failures or forwards or claimed:
            again, cancelled = self._end_each(box, done, results, forwards, claimed)
        else:
            again, cancelled = [], []
            self._end_all(box, done, results)
        if sent:
            self._messages.post(results.output)
            self._wait_for_room(box, sent)
        for forward in forwards.values():
            if (state := self._pending.find_state(forward.id)) and state.progress:
                self._pending.save_progress(forward)  # now that it has a serial
        if again or returned:
            self._retries.give_back(box, again + returned)
        if process.missed:
            self._messages.parking.catch_up(process, again)
        for message_id in cancelled:
            self._cancel(message_id)
        return True

    def _adapt_window(self, box: Mailbox, each_s: float) -> None:
        fits = int(WINDOW_S / each_s) if each_s > WINDOW_S / box.max_window else box.max_window
        box.window = max(1, min(fits, box.window * _GROWTH))

    def _end_all(self, box: Mailbox, done: list[Envelope], results: frames.Results) -> None:
        messages, replies = self._messages, results.replies
        serials = [envelope.serial for envelope in done]
        if serials and all(serials):
            messages.journal.end(
                Completion(
                    box.child.name, "handled", serials, results.started_at, results.durations_s, replies
                )
            )
        elif any(serials):
            self._end_each(box, done, results, {}, set())
            return
        else:
            box.unstored[0] += len(done)
        messages.end_handled(done, replies)

    def _end_each(
        self,
        box: Mailbox,
        done: list[Envelope],
        results: frames.Results,
        forwards: dict[str, Envelope],
        claimed: set[str],
    ) -> tuple[list[Envelope], list[str]]:
        """Returns the mail to try again, and the forwards that a cancellation must follow."""
        messages, again, cancelled, began_at = self._messages, [], [], results.started_at
        run: Completion | None = None
        for place, (envelope, duration_s) in enumerate(zip(done, results.durations_s, strict=True)):
            began_at += duration_s
            if envelope.id in claimed:
                run = None
                continue
            if failed := results.failures.get(place):
                run = None
                state = self._pending.find_state(envelope.id)
                if state and failed.verdict == "concluded":
                    state.steps.pop(frames.BINDING_STEP, None)
                if (state and state.cancelled) or self._retries.after_failure(box, envelope, failed):
                    again.append(envelope)
                continue
            forward, reply = forwards.get(envelope.id), results.replies.get(place)
            end_state: EndState = "forwarded" if forward else "handled"
            if envelope.serial:
                if run is None or run.state != end_state:
                    messages.journal.end(
                        run := Completion(box.child.name, end_state, [], began_at - duration_s, [], {})
                    )
                if reply:
                    run.replies[len(run.serials)] = reply
                run.serials.append(envelope.serial)
                run.durations_s.append(duration_s)
            else:
                box.unstored[0] += 1
            state = messages.close(
                envelope, None if forward else Outcome(envelope.asked_id, reply or NO_REPLY)
            )
            if forward and state:
                self._pending.state(forward.id).waiters = state.waiters
                cancelled += [forward.id] * state.cancelled
                if state.progress and state.progress.also_notify:
                    self._pending.progress(forward).also_notify = state.progress.also_notify
        return again, cancelled

    def _wait_for_room(self, producer: Mailbox, output: list[Envelope]) -> None:
        # A topic may have an actor's name, so its key is a tuple.
        one_to_each = {
            (e.recipient,) if e.headers and e.headers.published else e.recipient: e for e in output
        }
        for envelope in one_to_each.values():
            if envelope.headers and envelope.headers.published:
                filled = self._mailboxes.audience(envelope.recipient)
            else:
                filled = [home.child] if (home := self._mailboxes.home_of(envelope)) else []
            for box in filled:
                # What is in a producer's hands overflows a full mailbox, so keep that small beside it.
                producer.max_window = min(producer.max_window, max(1, box.spec.mailbox_size // 4))
                producer.window = min(producer.window, producer.max_window)
                if box is not producer.child and box.full:
                    if box not in producer.waits_for:
                        self._mailboxes.note_new_wait()
                    producer.waits_for[box] = box.producers[producer] = None
