"""Where every message goes, and how it ends.

A pending message is in exactly one place: a mailbox, a process, a pool's claims or, for a map, the joins.
It ends only here.
"""

from __future__ import annotations

import itertools
from array import array
from functools import partial

import msgspec

from ....protocols import maps, tracecontext
from ....protocols.addresses import AT
from ....protocols.checks import InvalidValue
from ....protocols.envelope import (
    JOIN,
    NO_REPLY,
    SYSTEM,
    UNLOADED,
    Envelope,
    Failure,
    Headers,
    Outcome,
    count_ids,
    derived_id,
    for_kind,
    headers_of,
    is_derived_id,
    new_origin,
    recipient_of,
    reply_to_of,
)
from ....protocols.frames import BINDING_STEP, pack
from ....protocols.runs import Run
from ...journal.lookup import MessageLookup
from ...journal.schema import Completion, EndState
from ...journal.spill import SpilledRun
from ...journal.writer import Journal
from ..events import EventLog
from ..processes.registry import Processes
from ..tick import Tick
from .deadlock import Deadlocks
from .joins import Joins
from .keyed_mailbox import KeyedMailbox
from .mailbox import Mailbox
from .mailboxes import Mailboxes
from .parking import Parking
from .pending import MessageState, PendingMessages
from .rates import RateLimits
from .remote_mailbox import RemoteMailbox
from .streams import StreamTable
from .timers import Timers
from .versions import Versions

_NO_HEADERS = Headers()
_PLAIN_BOXES = (Mailbox, RemoteMailbox)
_MAX_CONCLUSIONS = 5

CANCELLED = Failure("cancelled", "it was cancelled")
PAYLOAD_LOST = Failure("payload_lost", "its payload's file in journal.large is missing, cut short or damaged")


class MessageTable:
    def __init__(self, tick: Tick, journal: Journal, alert_at: int) -> None:
        self.tick = tick
        self.journal = journal
        self.mailboxes = mailboxes = Mailboxes()
        self.pending = pending = PendingMessages(journal)
        self.processes = Processes()
        self.deadlocks = Deadlocks(pending, mailboxes, self.processes)
        self.rates = RateLimits(tick, journal, pending, mailboxes)
        self.events = EventLog(tick, journal, mailboxes, partial(self.post, resolved=True), alert_at)
        self.parking = Parking(tick, pending, mailboxes, self.dead_letter)
        self.timers = Timers(tick, journal, pending, self._send_timed, self._cancel_timed)
        self.joins = Joins(tick, journal, pending, self.parking.wake, self._end_map)
        self.streams = StreamTable(tick)
        self.versions = Versions(journal, tick.wall)
        self.interrupting: dict[Mailbox, Envelope] = {}
        """For each mailbox, the latest message that was sent with `interrupt`, until it has run."""
        self.dead_letters = 0
        self._ids = count_ids(new_origin())

    def save_state(self, box: Mailbox, state: bytes) -> None:
        if box.durable:
            self.journal.save_state(box.name, state, box.state)
        box.state = state

    # Coming in

    def prepare(
        self, mail: list[Envelope], repeats: list[Envelope], *, resolved: bool = False
    ) -> tuple[list[Envelope], list[Envelope]]:
        """The mail to route, and the part of it to store first. Repeats of a key are set apart."""
        if not resolved:
            self.mailboxes.cluster.readdress(mail)
        if any(map(headers_of, mail)):
            mail = self._without_repeats(mail, repeats)
        stored: list[Envelope] = []
        name, kind, box, version = "", "", None, 0
        for envelope in mail:
            if envelope.recipient != name or envelope.kind != kind:  # mail comes in runs
                name, kind = envelope.recipient, envelope.kind
                box = self.mailboxes.box_for(name)
                version = box.versions.get(kind, 0) if box else 0
            if box is None or (envelope.headers and envelope.headers.published):
                stored.append(envelope)
                continue
            if not envelope.version:
                earlier = envelope.headers and self.versions.when(name, kind, envelope.born_at)
                envelope.version = earlier or version
            if box.durable:
                stored.append(envelope)
            else:
                envelope.serial = 0
        return mail, stored

    def _without_repeats(self, mail: list[Envelope], repeats: list[Envelope]) -> list[Envelope]:
        fresh, seen = [], set()
        for envelope in mail:
            if envelope.headers and envelope.headers.keyed:
                key = envelope.id
                if key in seen or self.knows_key(envelope):
                    repeats.append(envelope)
                    continue
                seen.add(key)
            fresh.append(envelope)
        return fresh

    def knows_key(self, envelope: Envelope) -> bool:
        """Whether a message with this idempotency key and kind is pending, or its outcome is kept."""
        key, journal, wall = envelope.id, self.journal, self.tick.wall
        if key in self.pending or journal.kept_outcome(key, wall):
            return True
        if not (
            is_derived_id(key)
            and journal.former_keys.has(former := for_kind(key, envelope.kind), envelope.kind)
        ):
            return False
        # The first message has the id of journal format 2, which this one is now a second name for.
        if first := self.pending.get(former):
            self.pending.add_alias(key, first)
            self.pending.state(first.id).afterwards.append(partial(self._end_second_name, key))
        elif outcome := journal.kept_outcome(former, wall):
            journal.keep_outcome(key, outcome.under(key), envelope, wall)
        return bool(first or outcome)

    def _end_second_name(self, key: str) -> None:
        self.pending.remove_alias(key)
        self.parking.wake(key)

    def post(self, mail: list[Envelope], *, resolved: bool = False) -> list[Envelope]:
        """Take in mail from a handler, this node or another. It is never refused. Returns repeats of keys.

        `resolved` says that a plain name means this node's child, even if that is part of a pool.
        """
        mail, stored = self.prepare(mail, repeats := list[Envelope](), resolved=resolved)
        self.journal.append(stored)
        self.route(mail)
        for repeat in repeats:
            self.join_result(repeat)
        return repeats

    def compose(self, recipient: str, kind: str, payload: bytes, cause: Envelope | None = None) -> Envelope:
        new_id = next(self._ids)
        trace_id, parent_id = (cause.trace_id, cause.id) if cause else (new_id, "")
        return Envelope(new_id, SYSTEM, recipient, kind, payload, trace_id, parent_id, self.tick.wall)

    def route(self, mail: list[Envelope]) -> None:
        for name, group in itertools.groupby(mail, recipient_of):
            box, run = self.mailboxes.box_for(name), list(group)
            if (
                box
                and type(box) in _PLAIN_BOXES
                and not any(map(headers_of, run))
                and not _has_risky_call(box, run)
            ):
                self.mailboxes.note_arrival(box, self.pending.add_plain(box.put_all(run)))
                self.mailboxes.mark_changed(box)
            else:
                for envelope in run:
                    self.route_one(envelope, self.mailboxes.box_for(name))

    def admit_run(self, run: Run) -> Mailbox | None:
        """Its mailbox, unless its messages must be looked at singly."""
        box = self.mailboxes.get(run.recipient)
        if type(box) is not Mailbox or box.is_stopped or self.mailboxes.cluster.resolve(box.name) != box.name:
            return None
        run.version, run.serial = run.version or box.versions.get(run.kind, 0), 0
        return box

    def route_run(self, run: Run) -> None:
        box = self.mailboxes[run.recipient]
        if run.serial and not run.reply_to and box.must_spill(run.priority, run.payload_bytes):
            serials = array("q", range(run.serial, run.serial + run.count))
            box.put_spilled(SpilledRun(box.name, run.priority, run.sent_at, serials, run.payload_bytes))
        else:
            box.put_run(self.pending.runs.add(run))
        self.mailboxes.mark_changed(box)

    def fetch(self, spilled: SpilledRun) -> list[Envelope]:
        return self.pending.add_plain(self.journal.fetch(spilled.serials))

    def find(self, message_id: str, lookup: MessageLookup) -> Envelope | None:
        """The pending message that has this id or carries it on, even if it is spilled."""
        if message_id not in self.pending and (stored := lookup.message(message_id)):
            box = self.mailboxes.home_of(stored)
            for spilled in box.spilled() if box else ():
                if box and spilled.serials[0] <= stored.serial <= spilled.serials[-1]:
                    box.load_spilled(spilled)
            message_id = stored.asked_id
        return self.pending.get(message_id)

    def route_one(self, envelope: Envelope, box: Mailbox | None) -> None:
        headers = envelope.headers or _NO_HEADERS
        if headers.forbidden:
            text = f"the sandbox of {envelope.sender!r} does not list {headers.forbidden!r}. Add it there."
            return self.reject(envelope, Failure("forbidden", text))
        if headers.published:
            return self._publish(envelope, headers)
        if box is None or isinstance(box, KeyedMailbox):
            return self.reject(
                envelope, Failure("unknown_actor", self.mailboxes.why_unknown(envelope.recipient))
            )
        if headers.sets_timer:
            return self._set_timer(envelope)
        if (is_call := envelope.keeps_waiting) and box.is_stopped:
            return self.reject(envelope, stopped(box))
        if envelope.reply_to and not headers.answers and envelope.parent_id in self.pending:
            caller = self.pending.state(envelope.parent_id)
            if is_call:
                caller.calls[envelope.id] = None
            if headers.stream != "detached":
                caller.made.add(envelope.id)
        self.pending.add(envelope)
        if headers.items is not None:
            return self._split(envelope, headers)
        if is_call and envelope.parent_id and (ring := self.deadlocks.find_ring(box)):
            return self.reject(envelope, ring)
        if is_call and headers.stream:
            self.streams.open(envelope)
        if is_call:
            self.mailboxes.note_new_wait()
        self.mailboxes.mark_changed(box)
        if headers.due_at > self.tick.wall:
            box.put_aside(envelope)
            self.mailboxes.keep_for_later(box, envelope)
            self.tick.wall_timers.set(
                ("due", envelope.id), headers.due_at, partial(self.mailboxes.release, box, envelope)
            )
        else:
            box.put(envelope)
        self.mailboxes.note_arrival(box, [envelope])
        if headers.interrupts and box.has_order and not isinstance(box, RemoteMailbox):
            self.interrupting[box] = envelope
        if headers.rate_key and box.is_limited:
            self.rates.count(box.child, envelope, 1)
            self.pending.state(envelope.id).afterwards.append(
                partial(self.rates.count, box.child, envelope, -1)
            )
        if headers.expires_at:
            self.tick.wall_timers.set(
                ("ttl", envelope.id), headers.expires_at, partial(self.expire, box, envelope)
            )
        return None

    def _publish(self, publication: Envelope, headers: Headers) -> None:
        topic = publication.recipient
        if (cluster := self.mailboxes.cluster).name and AT in topic:
            topic, _, node = topic.partition(AT)
            if why := cluster.why_no_node(node):
                return self.dead_letter(publication, Failure("unknown_actor", why))
        copies = []
        for box in self.mailboxes.audience(publication.recipient):
            copy = self.compose(box.name, publication.kind, publication.payload, publication)
            copy.sender, copy.priority = publication.sender, publication.priority
            copy.version = publication.version
            copy.headers = Headers(due_at=headers.due_at, expires_at=headers.expires_at, topic=topic)
            copy.headers.rate_key = headers.rate_key
            copy.headers.place, copy.headers.born_at = publication.serial, publication.born_at
            tracecontext.inherit(copy, publication)
            copies.append(copy)
        self.end_unhandled(publication, "handled", counted=False)
        self.post(copies, resolved=True)
        return None

    def _set_timer(self, request: Envelope) -> None:
        try:
            self.timers.set(request)
        except InvalidValue as wrong:  # its sender knows other zones, or is not to be trusted
            return self.dead_letter(request, Failure("invalid_payload", f"its schedule {wrong}"))
        return self.end_unhandled(request, "handled", counted=False)

    def _split(self, whole: Envelope, headers: Headers) -> None:
        """Make a message of each of a map's items, unless the last supervisor process did."""
        if self.joins.get(whole.id):
            return None
        self.load_payload(whole)
        if (payloads := maps.unpack_items(whole.payload, headers.items)) is None:
            return self.dead_letter(whole, Failure("invalid_payload", "it is a map, and not a list of items"))
        model = self.compose(whole.recipient, whole.kind, b"", whole)
        model.sender, model.priority, model.version = whole.sender, whole.priority, whole.version
        model.reply_to = JOIN
        model.headers = Headers(due_at=headers.due_at, expires_at=headers.expires_at, place=whole.serial)
        model.headers.rate_key, model.headers.born_at = headers.rate_key, whole.born_at
        tracecontext.inherit(model, whole)
        items = [msgspec.structs.replace(model, id=next(self._ids), payload=each) for each in payloads]
        self.joins.begin(whole, "", [item.id for item in items])
        self.post(items, resolved=True)
        return None

    def _end_map(self, whole: Envelope, results: bytes) -> None:
        if whole.serial:
            self.journal.end(Completion("", "handled", [whole.serial], self.tick.wall, [], {0: results}))
        self.close(whole, Outcome(whole.id, results, None, True))

    def _send_timed(self, request: Envelope) -> str:
        message = self.compose(request.recipient, request.kind, request.payload)
        message.sender, message.priority, message.version = request.sender, request.priority, request.version
        # The tree's payload is checked against the code at each start, so it is never of an older version.
        message.headers = Headers(timer=request.id, born_at=request.born_at * (request.sender != SYSTEM))
        self.post([message])
        return message.id

    def _cancel_timed(self, envelope: Envelope) -> None:
        if (box := self.mailboxes.home_of(envelope)) and not self._is_out(box, envelope):
            box.withdraw(envelope)
            self.end_unhandled(envelope, "cancelled", CANCELLED)

    def _is_out(self, box: Mailbox, envelope: Envelope) -> bool:
        """Whether it is in other hands, and so is not its mailbox's to end."""
        if isinstance(box, RemoteMailbox):
            return box.is_out(envelope)
        return self.processes.holder_of(box, envelope) is not None

    def load_payload(self, envelope: Envelope) -> bool:
        """Of a message that is in no mailbox. False if its payload is lost."""
        if envelope.payload == UNLOADED:
            envelope.payload = self.journal.fetch([envelope.serial])[0].payload
        return bool(envelope.payload)

    def reject(self, envelope: Envelope, failure: Failure) -> None:
        if not envelope.reply_to or envelope.asked_id != envelope.id:
            return self.dead_letter(envelope, failure)
        # Its caller hears of it at once and still has the payload, so this needs no dead letter.
        self.end_unhandled(envelope, "cancelled", failure)
        if envelope.headers and envelope.headers.keyed:
            self.journal.keep_outcome(envelope.id, None, envelope, self.tick.wall)
        return None

    def expire(self, box: Mailbox, envelope: Envelope) -> None:
        if not self._is_out(box, envelope):
            box.withdraw(envelope)
            self.dead_letter(envelope, Failure("expired", "its ttl_s ran out before it was handled"))

    # Going out

    def end_unhandled(
        self, envelope: Envelope, end_state: EndState, failure: Failure | None = None, *, counted: bool = True
    ) -> None:
        """End a message that is in no mailbox and no process, and that no handler has succeeded on."""
        box = self.mailboxes.get(envelope.recipient) if counted else None
        if envelope.serial:
            name = box.child.name if box else ""
            self.journal.end(Completion(name, end_state, [envelope.serial], self.tick.wall, [], {}, failure))
        elif box and end_state == "dead":
            box.unstored[1] += 1
        if home := self.mailboxes.home_of(envelope):
            self.mailboxes.mark_changed(home)
        self.close(envelope, Outcome(envelope.asked_id, NO_REPLY, failure), keep_steps=end_state == "dead")

    def end_handled(self, done: list[Envelope], replies: dict[int, bytes]) -> None:
        """Close a batch that a handler has succeeded on. `replies` is by place in `done`."""
        is_plain = not any(map(headers_of, done)) and self.pending.remove_plain(done)
        for place, envelope in enumerate(done):
            if not is_plain:
                self.close(envelope, Outcome(envelope.asked_id, replies.get(place, NO_REPLY)))
            elif envelope.reply_to:
                self.tick.reply(envelope.reply_to, Outcome(envelope.id, replies.get(place, NO_REPLY)))

    def must_conclude(self, box: Mailbox, envelope: Envelope) -> bool:
        """Whether a cancelled message goes to its actor once more, to commit what its binding steps did."""
        state = self.pending.find_state(envelope.id)
        if state is None or BINDING_STEP not in state.steps or state.unfinished_step or box.is_stopped:
            return False
        return self.pending.progress(envelope).conclusions < _MAX_CONCLUSIONS

    def finish_cancelled(self, envelope: Envelope) -> None:
        """Work that may be half done must leave a dead letter."""
        state = self.pending.find_state(envelope.id) or MessageState()
        if step := state.unfinished_step:
            why = f"the step {step!r} never finished, so its outcome is unknown"
        elif binding := state.steps.get(BINDING_STEP):
            why = (
                f"what the step {binding.decode(errors='replace')!r} sent and changed could not be committed"
            )
        else:
            return self.end_unhandled(envelope, "cancelled", CANCELLED)
        return self.dead_letter(
            envelope, Failure("interrupted", f"it was cancelled, and {why}"), envelope.attempt
        )

    def close(
        self, envelope: Envelope, outcome: Outcome | None, *, keep_steps: bool = False
    ) -> MessageState | None:
        """Forget a message, and tell whoever waits for it. With no outcome, it was forwarded."""
        if state := self.pending.remove(envelope.id):
            if state.progress:
                self.tick.steady_timers.drop(("retry", envelope.id))
                self.parking.end(envelope, state.progress)
                if envelope.serial:
                    self.journal.save_progress(envelope.serial, None)
            if state.steps and not keep_steps:
                self.journal.drop_steps(envelope.id)
            for action in state.afterwards:
                action()
        if headers := envelope.headers:
            self.tick.wall_timers.drop(("due", envelope.id))
            self.tick.wall_timers.drop(("ttl", envelope.id))
        if outcome is None:
            return state
        if envelope.reply_to:
            self.tick.reply(envelope.reply_to, outcome)
        if caller := self.pending.find_state(envelope.parent_id):
            caller.made.discard(envelope.id)
        for identity, asked in state.waiters if state else ():
            self.tick.reply(identity, outcome.under(asked))
        if headers:
            self.pending.remove_alias(headers.answers)
            if headers.stream:
                self.streams.close(outcome.id)
            if headers.keyed or is_derived_id(headers.answers):
                self.journal.keep_outcome(outcome.id, outcome, envelope, self.tick.wall)
            for to in filter(
                None, (headers.notify, *(state.progress.also_notify if state and state.progress else ()))
            ):
                self._send_result(to, outcome, envelope)
        return state

    def dead_letter(self, envelope: Envelope, failure: Failure, attempts: int | None = None) -> None:
        """Dead-letter a message that is in no mailbox and no process."""
        state = self.pending.find_state(envelope.id)
        self.load_payload(envelope)
        if attempts is None:
            attempts = envelope.attempt - 1
            if state and state.progress and state.progress.last_error and not failure.traceback:
                failure = msgspec.structs.replace(
                    failure, traceback=f"Before that: {state.progress.last_error}"
                )
        self.journal.add_dead_letter(envelope, failure, attempts, self.tick.wall)
        self.end_unhandled(envelope, "dead", failure)
        self.dead_letters += 1
        self.events.emit_dead_letter(envelope, failure, self.dead_letters)

    def empty(self, box: Mailbox, failure: Failure, *, only_calls: bool = False) -> None:
        for spilled in () if only_calls else box.spilled():
            box.load_spilled(spilled)
        for envelope in [e for e in box if e.keeps_waiting or not only_calls]:
            box.withdraw(envelope)
            self.dead_letter(envelope, failure)

    # The `Result` messages that `headers.notify` asks for

    def _send_result(self, to: tuple[str, str], outcome: Outcome, cause: Envelope) -> None:
        """A map sends on its list of results, and nothing if it has none."""
        is_map = cause.headers and cause.headers.items is not None
        if is_map and outcome.failure:
            return
        message = self.compose(*to, outcome.reply if is_map else pack(maps.result_of(outcome)), cause)
        if is_derived_id(outcome.id):  # however often the send is repeated, each asker gets one
            message.id, message.headers = derived_id("result", outcome.id, *to), Headers(keyed=True)
        tracecontext.inherit(message, cause)
        self.post([message])

    def join_result(self, repeat: Envelope) -> None:
        """See that a send that repeats an idempotency key gets the first one's result."""
        if not (repeat.headers and (to := repeat.headers.notify)):
            return
        if first := self.pending.get(repeat.id):
            progress = self.pending.progress(first)
            if to not in progress.also_notify:
                progress.also_notify += (to,)
                self.pending.save_progress(first)
        elif outcome := self.journal.kept_outcome(repeat.id, self.tick.wall):
            self._send_result(to, outcome, repeat)


def _has_risky_call(box: Mailbox, run: list[Envelope]) -> bool:
    """Whether a call is to a stopped child, or comes from a handler and so could close a ring."""
    return any(box.is_stopped or envelope.parent_id for envelope in filter(reply_to_of, run))


def stopped(box: Mailbox) -> Failure:
    if box.spec.restart == "temporary":
        return Failure(
            "actor_stopped", f"{box.name!r} has stopped, and is temporary, so it is not restarted."
        )
    return Failure("actor_stopped", f"{box.name!r} is stopped. Restart it, or use send, which waits for it.")
