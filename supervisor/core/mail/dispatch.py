"""Hand mail to processes, and take in what became of it."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from functools import partial

from ....protocols import frames
from ....protocols.envelope import NO_REPLY, UNLOADED, Envelope, Outcome, payload_of
from ...cluster.claims import FinishedRun
from ...journal.schema import Completion, EndState
from ..processes.process import Process
from . import deadlock, publishing
from .mailbox import DELIVERY_BYTES, Mailbox
from .messages import PAYLOAD_LOST, MessageTable
from .retries import Retries

WINDOW_S = 0.006
_GROWTH = 4
_STALL_S = 0.02


class Dispatch:
    def __init__(self, messages: MessageTable, attempts: Retries) -> None:
        self._messages = messages
        self._turn = messages.turn
        self._retries = attempts
        self.apply_effect: Callable[[Mailbox, frames.Effect], None]
        self.cancel: Callable[[str], object]

    # Out

    def deliver(self, box: Mailbox) -> None:
        self._messages.held_back.pop(box, None)
        is_open = box.in_lanes and not (box.paused or box.is_held_up)
        if is_open and box.waits_for and deadlock.held_back(self._messages, box):
            self._messages.held_back[box] = None
        elif is_open:
            # Idle processes first: the second pass queues a window behind each one's work.
            for process in box.processes:
                if process.serving and not process.held:
                    self._give(box, process)
            if box.window > 1:
                for process in box.processes:
                    is_moving = not process.exclusive and self._turn.now - process.busy_since < _STALL_S
                    if (
                        process.serving
                        and len(process.held) <= box.window
                        and (is_moving or not process.held)
                    ):
                        self._give(box, process)
        if box.producers and not box.full:
            self._messages.changed.update(box.producers)
            for producer in box.producers:
                producer.waits_for.pop(box, None)
            box.producers.clear()

    def _give(self, box: Mailbox, process: Process) -> None:
        lane = self._retries.next_lane(box) if box.size else None
        if lane is None:
            return
        cases, once = self._messages.cases, box.spec.max_attempts == 1
        case = cases.get(lane[0].id) if cases else None
        alone = once or bool(case and case.progress and case.progress.alone)
        kind = lane[0].kind if box.batches and lane[0].kind in box.batches else None
        if (alone or kind) and process.held:
            return
        if alone:
            count = 1
        elif kind and case and case.progress:  # it has waited for its batch once, and then for its retry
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
            self._messages.progress(mail[0]).started = True
            self._messages.save_progress(mail[0])
        if self._messages.streams.open_streams:
            self._messages.streams.begin(mail)
        past = self._past(mail) if cases else {}
        self._turn.held.append(
            (process.id, frames.Deliver(process.epoch, process.first + len(process.held), mail, past))
        )
        if not process.held:
            process.busy_since = self._turn.now
        process.exclusive = alone or bool(kind)
        process.held += mail

    def _loaded(self, box: Mailbox, mail: list[Envelope]) -> list[Envelope]:
        """With the payloads that only the journal had, for as many as fit in a delivery."""
        if not any(payload in (UNLOADED, b"") for payload in map(payload_of, mail)):
            return mail
        loaded, size = [], 0
        for place, envelope in enumerate(mail):
            if size >= DELIVERY_BYTES:
                box.put_back(mail[place:])
                break
            if self._messages.reload(envelope):
                loaded.append(envelope)
                size += len(envelope.payload)
            else:
                self._messages.bury(envelope, PAYLOAD_LOST)
        return loaded

    def _batch_size(self, box: Mailbox, lane: deque[Envelope], batching: frames.Batching) -> int:
        """The size of the batch to deliver now, or 0 to wait for more."""
        now = self._turn.now
        if box.gathered_since is None:
            box.gathered_since = now - max(0.0, self._turn.wall - lane[0].sent_at)
            wake = partial(self._messages.changed.__setitem__, box, None)
            self._turn.steady_timers.set(("batch", box.name), box.gathered_since + batching.wait_s, wake)
        if now < box.gathered_since + batching.wait_s and box.could_grow(lane, batching.size):
            return 0
        box.gathered_since = None
        return batching.size

    def _past(self, mail: list[Envelope]) -> dict[str, frames.PriorAttempts]:
        cases = self._messages.cases
        return {
            envelope.id: frames.PriorAttempts(
                case.progress.last_error if case.progress else None, dict(case.steps), case.cancelled
            )
            for envelope in mail
            if (case := cases.get(envelope.id)) and (case.progress or case.steps)
        }

    # In

    def take_results(self, process: Process, results: frames.Results) -> bool:
        """False if the frame does not fit what the process holds. Nothing is changed then."""
        box, held, count = process.box, process.held, len(results.durations_s)
        kept = len(held) if results.returned_from is None else results.returned_from - process.first
        if not count <= kept <= len(held) or max((-1, *results.replies, *results.failures)) >= count:
            return False
        done = [held.popleft() for _ in range(count)]
        returned = [held.pop() for _ in range(len(held) - (kept - count))][::-1]
        process.first += count
        if count:
            process.busy_since = self._turn.now
            process.recovered = process.order is not None and process.order != "shutdown"
            self._adapt_window(box, sum(results.durations_s) / count)
        if results.returned_from is not None:
            process.epoch += 1
            box.window, process.exclusive = 1, True  # its handler is slow, and it gives back only once
        if results.state is not None:
            self._messages.save_state(box, results.state)
        for effect in results.effects:
            self.apply_effect(box, effect)
        if count > len(results.failures):
            box.mutes_events = False
            if box.failed_streak or box.dead_streak:
                self._retries.note_success(box)
        self._messages.changed[box] = None

        sent = results.output
        claimed = self._await_claims(box, done, results) if sent and self._messages.member else set[str]()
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
            if forward.id in self._messages.cases and self._messages.cases[forward.id].progress:
                self._messages.save_progress(forward)  # now that it has a serial
        if again or returned:
            self._retries.give_back(box, again + returned)
        if process.missed:
            self._messages.parking.catch_up(process, again)
        for message_id in cancelled:
            self.cancel(message_id)
        return True

    def _await_claims(self, box: Mailbox, done: list[Envelope], results: frames.Results) -> set[str]:
        """Take out of `results` the output of each job from a pool, and return the ids of those jobs.

        A batch's output belongs to no one of its jobs, and so stays.
        """
        assert self._messages.member
        claims, claimed, began_at = self._messages.member.claims, set(), results.started_at
        output: dict[str, list[Envelope]] = {}
        for sent in results.output:
            output.setdefault(sent.parent_id, []).append(sent)
        for place, (envelope, duration_s) in enumerate(zip(done, results.durations_s, strict=True)):
            is_own = (
                envelope.id in output and place not in results.failures and envelope.kind not in box.batches
            )
            if is_own and claims.is_needed(envelope):
                reply = results.replies.get(place, NO_REPLY)
                claims.hold(envelope, FinishedRun(box.name, began_at, duration_s, reply, output[envelope.id]))
                claimed.add(envelope.id)
            began_at += duration_s
        results.output = [sent for sent in results.output if sent.parent_id not in claimed]
        return claimed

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
        pending, cases, reply = messages.pending, messages.cases, self._turn.reply
        for place, envelope in enumerate(done):
            if envelope.headers or (cases and envelope.id in cases):
                messages.close(envelope, Outcome(envelope.asked_id, replies.get(place, NO_REPLY)))
                continue
            pending.pop(envelope.id, None)
            if envelope.reply_to:
                reply(envelope.reply_to, Outcome(envelope.id, replies.get(place, NO_REPLY)))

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
            if setback := results.failures.get(place):
                run = None
                case = messages.cases.get(envelope.id)
                if case and setback.verdict == "concluded":
                    case.steps.pop(frames.BINDING_STEP, None)
                if (case and case.cancelled) or self._retries.after_failure(box, envelope, setback):
                    again.append(envelope)
                continue
            forward, reply = forwards.get(envelope.id), results.replies.get(place)
            state: EndState = "forwarded" if forward else "handled"
            if envelope.serial:
                if run is None or run.state != state:
                    messages.journal.end(
                        run := Completion(box.child.name, state, [], began_at - duration_s, [], {})
                    )
                if reply:
                    run.replies[len(run.serials)] = reply
                run.serials.append(envelope.serial)
                run.durations_s.append(duration_s)
            else:
                box.unstored[0] += 1
            case = messages.close(
                envelope, None if forward else Outcome(envelope.asked_id, reply or NO_REPLY)
            )
            if forward and case:
                messages.case(forward.id).waiters = case.waiters
                cancelled += [forward.id] * case.cancelled
                if case.progress and case.progress.also_notify:
                    messages.progress(forward).also_notify = case.progress.also_notify
        return again, cancelled

    def _wait_for_room(self, producer: Mailbox, output: list[Envelope]) -> None:
        messages = self._messages
        # A topic may have an actor's name, so its key is a tuple.
        one_to_each = {
            (e.recipient,) if e.headers and e.headers.published else e.recipient: e for e in output
        }
        for envelope in one_to_each.values():
            if envelope.headers and envelope.headers.published:
                filled = publishing.audience(messages, envelope.recipient)
            else:
                filled = [home.child] if (home := messages.home_of(envelope)) else []
            for box in filled:
                # What is in a producer's hands overflows a full mailbox, so keep that small beside it.
                producer.max_window = min(producer.max_window, max(1, box.spec.mailbox_size // 4))
                producer.window = min(producer.window, producer.max_window)
                if box is not producer.child and box.full:
                    if box not in producer.waits_for:
                        messages.note_new_wait()
                    producer.waits_for[box] = box.producers[producer] = None
