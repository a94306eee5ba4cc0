"""Hand mail to processes, and take in what became of it."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import chain, repeat

from ....protocols import frames
from ....protocols.envelope import NO_REPLY, UNLOADED, Envelope, Outcome, headers_of, payload_of
from ...journal.schema import Completion, EndState
from ..processes.process import Consumer, Process
from ..processes.shared import SharedProcesses
from .keyed_mailbox import KeyMailbox
from .mailbox import DELIVERY_BYTES, Mailbox, Suspicion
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
        shared: SharedProcesses,
        apply_effect: Callable[[Mailbox, frames.Effect], None],
        cancel: Callable[[str], object],
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._processes = messages.processes
        self._retries, self._shared = retries, shared
        self._apply_effect = apply_effect
        self._cancel = cancel

    # Out

    def deliver(self, box: Mailbox) -> None:
        is_open = box.in_lanes and not (box.paused or box.is_held_up)
        if is_open and box.waits_for and self._messages.deadlocks.held_back(box):
            self._mailboxes.hold_back(box)
        elif is_open:
            self._deliver(box)
        if box.producers and not box.full:
            for producer in box.producers:
                self._mailboxes.mark_changed(producer)
                producer.waits_for.pop(box, None)
            box.producers.clear()

    def _deliver(self, box: Mailbox) -> None:
        processes, now = self._processes.under(box), self._tick.now
        key = self._processes.consumer_of(box)
        standing = [key] if key else [process.lone for process in processes if process.lone]
        # Idle ones first: the second pass queues a window behind each one's work.
        for consumer in standing:
            if consumer.serving and not consumer.holding:
                if box.suspects:  # a reload has ended its concurrency
                    self._return_suspect(box, next(iter(box.suspects.values())))
                self._give_window(consumer, 1 if consumer.number else box.window)
        if box.size and box.window > 1 and not box.is_limited:
            for consumer in standing:
                is_moving = not consumer.exclusive and now - consumer.busy_since < _STALL_S
                has_room = (held := consumer.holding) <= box.window and (is_moving or not held)
                if consumer.serving and has_room and not consumer.number:
                    self._give_window(consumer, box.window)
        if len(standing) < len(processes):
            self._fill_shared(box, [p for p in processes if p.is_shared and p.serving])

    def _give_window(self, consumer: Consumer, window: int) -> None:
        box, held = consumer.box, consumer.holding
        if not (runs := box.take_runs(window)):
            self._give(consumer, self._take(box, window, bool(held)))
            return
        frame = frames.Deliver(consumer.epoch, consumer.first + held, [each.run for each in runs], {})
        if not held:
            consumer.busy_since, consumer.wakes_seen = self._tick.now, self._messages.parking.wakes
        consumer.exclusive = False
        consumer.runs += runs
        self._tick.held_frames.append((consumer.process.id, frame))

    def _fill_shared(self, box: Mailbox, processes: list[Process]) -> None:
        now = self._tick.now
        while True:
            suspect = next(iter(box.suspects.values()), None)
            suspicion = self._pending.state(suspect.id).suspicion if suspect else None
            if suspect and suspicion and now >= suspicion.until:
                self._return_suspect(box, suspect)
                continue
            if suspect and (apart := next((p for p in processes if p.admits(suspicion, now)), None)):
                self._return_suspect(box, suspect)
                lane = box.lanes[suspect.priority]
                mail = box.take(lane, 1, suspect.kind if suspect.kind in box.batches else None)
                self._give_shared(apart, box, mail, suspicion)
                continue
            reserved = self._processes.reserved_under(box, now) if suspect else None
            free = [p for p in processes if p is not reserved and p.admits(None, now)]
            if not free or not (mail := self._take(box, 1, False)):
                break
            state = self._pending.find_state(mail[0].id)
            if state and state.suspicion and now < state.suspicion.until:
                for envelope in mail:
                    box.put_aside(envelope)
                    box.suspects[envelope.id] = envelope
            else:
                self._give_shared(
                    min(free, key=lambda p: len(p.consumers)), box, mail, state.suspicion if state else None
                )
        if lapses := [
            p.suspicion.until for p in processes if p.suspicion and now < p.suspicion.until < math.inf
        ]:
            self._tick.steady_timers.set(
                ("apart", box), min(lapses), partial(self._mailboxes.mark_changed, box)
            )

    def _return_suspect(self, box: Mailbox, suspect: Envelope) -> None:
        box.withdraw(suspect)
        box.put_back([suspect])

    def _give_shared(
        self, process: Process, box: Mailbox, mail: list[Envelope], suspicion: Suspicion | None
    ) -> None:
        consumer = self._shared.add(process, box)
        consumer.suspect(suspicion, self._tick.now)
        self._give(consumer, mail)

    def _take(self, box: Mailbox, window: int, is_behind: bool) -> list[Envelope]:
        """The next mail to deliver, which counts against rate limits. It `is_behind` other mail, or not."""
        rates = self._messages.rates
        if not (box.is_limited or box.throttled):
            return self._take_from_lanes(box, window, is_behind)
        if isinstance(box, KeyMailbox):
            lane = box.next_lane()
            mail = self._take_from_lanes(box, 1, False, singly=True) if rates.permits(box, lane) else []
        else:
            chosen = rates.fill_lanes(box, max([window, *(batch.size for batch in box.batches.values())]))
            mail = self._take_from_lanes(box, window, False) if chosen else []
            taken = set(map(id, mail))
            rates.release(box, [envelope for envelope in chosen if id(envelope) not in taken])
        if mail:
            rates.spend(box, mail)
        return mail

    def _take_from_lanes(
        self, box: Mailbox, window: int, is_behind: bool, *, singly: bool = False
    ) -> list[Envelope]:
        lane = self._retries.next_lane(box) if box.size else None
        if lane is None:
            return []
        state = self._pending.find_state(lane[0].id)
        alone = self._runs_alone(box, lane[0])
        kind = lane[0].kind if box.batches and lane[0].kind in box.batches else None
        if (alone or kind) and is_behind:
            return []
        if alone or singly:
            count = 1
        elif kind and state and state.progress:  # it has waited for its batch once, and then for its retry
            count, box.gathered_since = box.batches[kind].size, None
        elif kind:
            count = self._batch_size(box, lane, box.batches[kind])
        else:
            count = min(window, -(-len(lane) // box.spec.replicas))
        return self._loaded(box, box.take(lane, count, kind)) if count else []

    def _runs_alone(self, box: Mailbox, envelope: Envelope) -> bool:
        state = self._pending.find_state(envelope.id)
        return box.runs_once(envelope) or bool(state and state.progress and state.progress.alone)

    def _give(self, consumer: Consumer, mail: list[Envelope]) -> None:
        if not mail:
            return
        box, process = consumer.box, consumer.process
        self._mailboxes.note_delivery(mail)
        if box.failing:
            self._retries.note_delivery(box, mail[0])
        if box.runs_once(mail[0]):
            self._pending.progress(mail[0]).started = True
            self._pending.save_progress(mail[0])
        if self._messages.streams.open_streams:
            self._messages.streams.begin(mail, process.id)
        past = self._past(mail) if self._pending.has_states else {}
        first = consumer.first + len(consumer.in_flight)
        frame = frames.Deliver(consumer.epoch, first, list(mail), past, consumer.number)
        if not consumer.in_flight:
            consumer.busy_since, consumer.wakes_seen = self._tick.now, self._messages.parking.wakes
        consumer.exclusive = self._runs_alone(box, mail[0]) or mail[0].kind in box.batches
        consumer.in_flight.extend(mail)
        if consumer.number:
            process.holders.update((envelope.id, consumer) for envelope in mail)
            self._shared.give(consumer, frame)
        else:
            self._messages.rates.begin(box, mail, once_synced=True)
            self._tick.held_frames.append((process.id, frame))

    def _loaded(self, box: Mailbox, mail: list[Envelope]) -> list[Envelope]:
        """With the payloads that only the journal had, for as many as fit in a delivery."""
        if all(map(payload_of, mail)) and UNLOADED not in map(payload_of, mail):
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

    def take_results(self, consumer: Consumer, results: frames.Results) -> bool:
        """False if the frame does not fit what the consumer holds. Nothing is changed then."""
        box, process = consumer.box, consumer.process
        holding, count = consumer.holding, len(results.durations_s)
        kept = holding if results.returned_from is None else results.returned_from - consumer.first
        if not count <= kept <= holding or max((-1, *results.replies, *results.failures)) >= count:
            return False
        if consumer.number and not 0 < count == holding:
            return False
        # Forwards have headers, and so do a pool's jobs, which have to be claimed.
        ends_runs = bool(consumer.runs) and kept == holding and not results.failures
        ends_runs = ends_runs and not any(map(headers_of, chain(consumer.mail, results.output)))
        held = deque[Envelope]() if ends_runs else consumer.in_flight
        done = [held.popleft() for _ in range(0 if ends_runs else count)]
        returned = [held.pop() for _ in range(holding - kept)][::-1]
        consumer.first += count
        if count:
            consumer.busy_since = self._tick.now
        if consumer.number:
            self._messages.rates.begin(box, done)
            for envelope in done:
                del process.holders[envelope.id]
            if isinstance(box, KeyMailbox):
                box.suspicion = None
            self._shared.after_results(consumer)
        elif count:
            process.recovered = process.kill_reason is not None and process.kill_reason != "shutdown"
            self._adapt_window(box, sum(results.durations_s) / count)
        if results.returned_from is not None:
            consumer.epoch += 1
            box.window, consumer.exclusive = 1, True  # its handler is slow, and it gives back only once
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
        again, cancelled = list[Envelope](), list[str]()
        if ends_runs:
            self._end_runs(consumer, results)
        elif results.failures or forwards or claimed:
            again, cancelled = self._end_each(box, done, results, forwards, claimed)
        else:
            self._record_handled(box, [envelope.serial for envelope in done], results)
            self._messages.end_handled(done, results.replies)
        if sent:
            if len(done) > 1 and done[0].kind in box.batches:
                self._messages.journal.record_batch(sorted(done, key=lambda e: e.id != sent[0].parent_id))
            self._messages.post(results.output)
            self._wait_for_room(box, sent)
        for forward in forwards.values():
            if (state := self._pending.find_state(forward.id)) and state.progress:
                self._pending.save_progress(forward)  # now that it has a serial
        if again or returned:
            self._messages.rates.refund(box, returned)
            self._retries.give_back(box, again + returned)
        if again:
            self._messages.parking.catch_up(consumer, again)
        for message_id in cancelled:
            self._cancel(message_id)
        return True

    def _adapt_window(self, box: Mailbox, each_s: float) -> None:
        fits = int(WINDOW_S / each_s) if each_s > WINDOW_S / box.max_window else box.max_window
        box.window = max(1, min(fits, box.window * _GROWTH))

    def _end_runs(self, consumer: Consumer, results: frames.Results) -> None:
        """All have succeeded. Those that are in closed runs end without being looked at."""
        box, replies, place, serials = consumer.box, results.replies, 0, list[int]()
        while left := len(results.durations_s) - place:
            if not consumer.mail and consumer.runs[0].mail is not None:
                consumer.mail += consumer.runs.popleft().open()
            if consumer.mail:
                done = [consumer.mail.popleft() for _ in range(min(left, len(consumer.mail)))]
                serials += [envelope.serial for envelope in done]
                self._messages.end_handled(
                    done, {n: replies[place + n] for n in range(len(done)) if place + n in replies}
                )
                place += len(done)
                continue
            pending = consumer.runs[0]
            run, start, count = pending.run, pending.done, min(left, pending.left)
            serials += range(run.serial + start, run.serial + start + count) if run.serial else [0] * count
            if run.reply_to:
                values = map(replies.get, range(place, place + count), repeat(NO_REPLY))
                self._tick.outcomes.setdefault(run.reply_to, []).extend(
                    map(Outcome, run.ids(start, start + count), values)
                )
            pending.end(count)
            place += count
            if not pending.left:
                consumer.runs.popleft()
        self._record_handled(box, serials, results)

    def _record_handled(self, box: Mailbox, serials: list[int], results: frames.Results) -> None:
        durations_s, replies = results.durations_s, results.replies
        if not all(serials):
            stored = [place for place, serial in enumerate(serials) if serial]
            box.unstored[0] += len(serials) - len(stored)
            serials, durations_s = [serials[n] for n in stored], [durations_s[n] for n in stored]
            replies = {place: replies[n] for place, n in enumerate(stored) if n in replies}
        if serials:
            ending = Completion(box.child.name, "handled", serials, results.started_at, durations_s, replies)
            self._messages.journal.end(ending)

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
                if state:
                    state.suspicion = None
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
