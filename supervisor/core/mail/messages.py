"""Where every message goes, and how it ends.

A message in `pending` is in exactly one place: a mailbox, the hands of one process, or a pool's claims. It
leaves `pending` only by `finish`, or by the same steps made in bulk for a run of plain successes.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from ....protocols.addresses import child_of, node_of
from ....protocols.envelope import (
    NO_REPLY,
    SYSTEM,
    UNLOADED,
    Envelope,
    Failure,
    Headers,
    Outcome,
    count_ids,
    for_kind,
    headers_of,
    id_of,
    is_derived_id,
    new_origin,
    recipient_of,
    reply_to_of,
)
from ....protocols.errors import suggest
from ....protocols.frames import BINDING_STEP
from ...journal.lookup import MessageLookup
from ...journal.schema import Completion, EndState, RetryState
from ...journal.spill import SpilledRun
from ...journal.writer import Journal
from ..events import EventLog
from ..tick import Tick
from . import deadlock, publishing, results
from .keyed_mailbox import KeyedMailbox
from .mailbox import Mailbox
from .parking import Parking
from .remote_mailbox import RemoteMailbox
from .streams import StreamTable
from .versions import Versions

if TYPE_CHECKING:
    from ...cluster import ClusterMember

_NO_HEADERS = Headers()
_PLAIN_BOXES = (Mailbox, RemoteMailbox)
_FAILED_STARTS_KEPT = 100
_MAX_CONCLUSIONS = 5
_WORTH_UNLOADING = 256

FINISHED_STEP = "\tfinished"
"""Holds the results of a pool's job until it is known whether they count."""

CANCELLED = Failure("cancelled", "it was cancelled")
PAYLOAD_LOST = Failure("payload_lost", "its payload's file in journal.large is missing, cut short or damaged")


@dataclass(slots=True)
class MessageState:
    """What the node keeps beside a pending message. Most have none."""

    progress: RetryState | None = None
    steps: dict[str, bytes | None] = field(default_factory=dict)
    has_new_step: bool = False
    is_lent: bool = False
    """It is this node's own job for a pool, and has come back through the work queue."""
    waiters: list[tuple[str, str]] = field(default_factory=list)
    """Sockets that wait for it beside its caller's, each with the id that it asked about."""
    calls: dict[str, None] = field(default_factory=dict)
    """The calls that its handler has made in this attempt, and still waits for."""
    made: set[str] = field(default_factory=set)
    """The calls that it has made in any attempt, and that have not ended. They are cancelled with it."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)

    @property
    def cancelled(self) -> bool:
        return bool(self.progress and self.progress.cancelled)

    @property
    def unfinished_step(self) -> str | None:
        """One that may not be repeated, and that has begun and has no result."""
        return next((name for name, result in self.steps.items() if result is None), None)


class MessageTable:
    def __init__(self, turn: Tick, journal: Journal, alert_at: int) -> None:
        self.turn = turn
        self.journal = journal
        self.boxes: dict[str, Mailbox] = {}
        self.remote_boxes: dict[str, RemoteMailbox] = {}
        self.member: ClusterMember | None = None
        self.subscribers: dict[str, Mailbox] = {}
        self.pending: dict[str, Envelope] = {}
        """By id. A forwarded message's id leads to the one that carries it on. Spilled mail is not here."""
        self.cases: dict[str, MessageState] = {}
        self.changed: dict[Mailbox, None] = {}
        """The mailboxes that may have mail to deliver, or room to tell of."""
        self.set_timer: Callable[[Envelope], None]
        self.dead_letters = 0
        self.events = EventLog(self, alert_at)
        self.parking = Parking(self)
        self.streams = StreamTable(turn)
        self.versions = Versions(journal, turn.wall)
        self.held_back: dict[Mailbox, None] = {}
        """Producers that wait for room. A new wait anywhere may close a ring, and so free them."""
        self._to_unload: list[tuple[Mailbox, Envelope]] = []
        self._failed_starts: dict[str, str] = {}
        self._ids = count_ids(new_origin())

    def box_for(self, name: str) -> Mailbox | None:
        """A key's or a remote child's mailbox is made when asked for, and goes again if it stays empty."""
        box = self.boxes.get(name)
        if box is None and isinstance(keyed_box := self.boxes.get(child_of(name)), KeyedMailbox):
            box = self.boxes[name] = keyed_box.add(name)
            self.changed[box] = None
        elif box is None and self.member and node_of(name) is not None:
            return self.member.remote_boxes.get(child_of(name))
        return box

    def home_of(self, envelope: Envelope) -> Mailbox | None:
        """The mailbox that a pending message belongs to."""
        return self.boxes.get(envelope.recipient) or self.remote_boxes.get(child_of(envelope.recipient))

    def takes_mail(self, name: str) -> bool:
        return not isinstance(self.box_for(name), KeyedMailbox | None)

    def case(self, message_id: str) -> MessageState:
        if (case := self.cases.get(message_id)) is None:
            case = self.cases[message_id] = MessageState()
        return case

    def progress(self, envelope: Envelope) -> RetryState:
        case = self.case(envelope.id)
        case.progress = case.progress or RetryState(envelope.attempt)
        return case.progress

    def save_progress(self, envelope: Envelope) -> None:
        if envelope.serial:
            self.journal.save_progress(envelope.serial, self.progress(envelope))
        else:
            self.journal.save_marks()  # else its sender could send it again, and it would start afresh

    def save_state(self, box: Mailbox, state: bytes) -> None:
        box.state = state
        if box.durable:
            self.journal.save_state(box.name, state)

    def note_new_wait(self) -> None:
        self.changed.update(self.held_back)
        self.held_back.clear()

    # Coming in

    def screen(
        self, mail: list[Envelope], repeats: list[Envelope], *, resolved: bool = False
    ) -> tuple[list[Envelope], list[Envelope]]:
        """The mail to route, and the part of it to store first. Repeats of a key are set apart."""
        if self.member and not resolved:
            self.member.names.readdress(mail)
        if any(map(headers_of, mail)):
            mail = self._without_repeats(mail, repeats)
        stored: list[Envelope] = []
        name, kind, box, version = "", "", None, 0
        for envelope in mail:
            if envelope.recipient != name or envelope.kind != kind:  # mail comes in runs
                name, kind = envelope.recipient, envelope.kind
                box = self.box_for(name)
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
        key, journal, wall = envelope.id, self.journal, self.turn.wall
        if key in self.pending or journal.kept_outcome(key, wall):
            return True
        if not (
            is_derived_id(key)
            and journal.former_keys.has(former := for_kind(key, envelope.kind), envelope.kind)
        ):
            return False
        # The first message has the id of journal format 2, which this one is now a second name for.
        if first := self.pending.get(former):
            self.pending[key] = first
            self.case(first.id).afterwards.append(partial(self._end_second_name, key))
        elif outcome := journal.kept_outcome(former, wall):
            journal.keep_outcome(key, Outcome(key, outcome.reply, outcome.failure), wall)
        return bool(first or outcome)

    def _end_second_name(self, key: str) -> None:
        self.pending.pop(key, None)
        self.parking.wake(key)

    def post(self, mail: list[Envelope], *, resolved: bool = False) -> None:
        """Take in mail from a handler, this node or another. It is never refused.

        `resolved` says that a plain name means this node's child, even if that is part of a pool.
        """
        mail, stored = self.screen(mail, repeats := list[Envelope](), resolved=resolved)
        self.journal.append(stored)
        self.route(mail)
        for repeat in repeats:
            results.join(self, repeat)

    def compose(self, recipient: str, kind: str, payload: bytes, cause: Envelope | None = None) -> Envelope:
        new_id = next(self._ids)
        trace_id, parent_id = (cause.trace_id, cause.id) if cause else (new_id, "")
        return Envelope(new_id, SYSTEM, recipient, kind, payload, trace_id, parent_id, self.turn.wall)

    def route(self, mail: list[Envelope]) -> None:
        for name, group in itertools.groupby(mail, recipient_of):
            box, run = self.box_for(name), list(group)
            if (
                box
                and type(box) in _PLAIN_BOXES
                and not any(map(headers_of, run))
                and not _has_risky_call(box, run)
            ):
                self._hold(box.put_all(run))
                self.changed[box] = None
            else:
                for envelope in run:
                    self.route_one(envelope, self.box_for(name))

    def _hold(self, mail: list[Envelope]) -> list[Envelope]:
        self.pending.update(zip(map(id_of, mail), mail, strict=True))
        return mail

    def fetch(self, spilled: SpilledRun) -> list[Envelope]:
        return self._hold(self.journal.fetch(spilled.serials))

    def find(self, message_id: str, lookup: MessageLookup) -> Envelope | None:
        """The pending message that has this id or carries it on, even if it is spilled."""
        if message_id not in self.pending and (stored := lookup.message(message_id)):
            box = self.home_of(stored)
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
            return publishing.fan_out(self, envelope, headers)
        if box is None or isinstance(box, KeyedMailbox):
            return self.reject(envelope, Failure("unknown_actor", self.why_unknown(envelope.recipient)))
        if headers.every_s:
            self.set_timer(envelope)
            return self.finish(envelope, "handled", counted=False)
        if envelope.reply_to:
            if box.halted:
                return self.reject(envelope, stopped(box))
            if not headers.answers and envelope.parent_id in self.pending:
                caller = self.case(envelope.parent_id)
                caller.calls[envelope.id] = None
                if headers.stream != "detached":
                    caller.made.add(envelope.id)
        self.pending[envelope.id] = self.pending[envelope.asked_id] = envelope
        if envelope.reply_to and envelope.parent_id and (ring := deadlock.find_ring(self, box)):
            return self.reject(envelope, ring)
        if envelope.reply_to and headers.stream:
            self.streams.open(envelope)
        if envelope.reply_to and self.held_back:
            self.note_new_wait()
        self.changed[box] = None
        if headers.due_at > self.turn.wall:
            box.put_aside(envelope)
            self.keep_for_later(box, envelope)
            self.turn.wall_timers.set(
                ("due", envelope.id), headers.due_at, partial(self.release, box, envelope)
            )
        else:
            box.put(envelope)
        if headers.expires_at:
            self.turn.wall_timers.set(
                ("ttl", envelope.id), headers.expires_at, partial(self.expire, box, envelope)
            )
        return None

    def keep_for_later(self, box: Mailbox, envelope: Envelope) -> None:
        """A handler may park or delay any amount. Past `mailbox_mb`, only the journal has the payloads."""
        box.count_as_later(envelope)
        if len(envelope.payload) >= _WORTH_UNLOADING and not isinstance(box, RemoteMailbox):
            self._to_unload.append((box, envelope))

    def unload(self) -> None:
        """After a commit."""
        waiting, self._to_unload = self._to_unload, []
        for box, envelope in waiting:
            is_later = box.aside.get(envelope.id) is envelope and envelope.id in box.later
            if is_later and envelope.serial and box.room_for_later[1] < 0:
                box.unload(envelope)

    def reload(self, envelope: Envelope) -> bool:
        """Of a message that is in no mailbox. False if its payload is lost."""
        if envelope.payload == UNLOADED:
            envelope.payload = self.journal.fetch([envelope.serial])[0].payload
        return bool(envelope.payload)

    def note_failed_start(self, name: str, why: str) -> None:
        """Its spawner may be about to call it, and would otherwise hear only that it is unknown."""
        self._failed_starts = dict([*self._failed_starts.items()][-_FAILED_STARTS_KEPT:]) | {name: why}

    def why_unknown(self, name: str) -> str:
        if name in self._failed_starts:
            return self._failed_starts[name]
        if node_of(name) is not None:
            return f"{name!r} is on another node, and this one is in no cluster. Give it cluster settings."
        if name in self.boxes:
            return f"{name!r} is keyed, so it needs a key: ref({name!r}, key), or '{name}/KEY'."
        if child_of(name) in self.boxes:
            return f"{child_of(name)!r} takes no key. Leave the key out, or give the child keyed = True."
        children = (box.name for box in self.boxes.values() if box is box.child)
        return f"no actor is named {child_of(name)!r}. {suggest(child_of(name), children)}"

    def reject(self, envelope: Envelope, failure: Failure) -> None:
        if not envelope.reply_to or envelope.asked_id != envelope.id:
            return self.bury(envelope, failure)
        # Its caller hears of it at once and still has the payload, so this needs no dead letter.
        self.finish(envelope, "cancelled", failure)
        if envelope.headers and envelope.headers.keyed:
            self.journal.keep_outcome(envelope.id, None, self.turn.wall)
        return None

    def release(self, box: Mailbox, envelope: Envelope) -> None:
        """Move a message that was set aside to the tail of its lane."""
        box.withdraw(envelope)
        box.put(envelope)
        self.changed[box] = None

    def expire(self, box: Mailbox, envelope: Envelope) -> None:
        if not box.is_out(envelope):
            box.withdraw(envelope)
            self.bury(envelope, Failure("expired", "its ttl_s ran out before it was handled"))

    # Going out

    def finish(
        self, envelope: Envelope, state: EndState, failure: Failure | None = None, *, counted: bool = True
    ) -> None:
        """End a message that is in no mailbox and no process, and that no handler has succeeded on."""
        box = self.boxes.get(envelope.recipient) if counted else None
        if envelope.serial:
            name = box.child.name if box else ""
            self.journal.end(Completion(name, state, [envelope.serial], self.turn.wall, [], {}, failure))
        elif box and state == "dead":
            box.unstored[1] += 1
        if home := self.home_of(envelope):
            self.changed[home] = None
        self.close(envelope, Outcome(envelope.asked_id, NO_REPLY, failure), keep_steps=state == "dead")

    def must_conclude(self, box: Mailbox, envelope: Envelope) -> bool:
        """Whether a cancelled message goes to its actor once more, to commit what its binding steps did."""
        case = self.cases.get(envelope.id)
        if case is None or BINDING_STEP not in case.steps or case.unfinished_step or box.halted:
            return False
        return self.progress(envelope).conclusions < _MAX_CONCLUSIONS

    def finish_cancelled(self, envelope: Envelope) -> None:
        """Work that may be half done must leave a dead letter."""
        case = self.cases.get(envelope.id) or MessageState()
        if step := case.unfinished_step:
            why = f"the step {step!r} never finished, so its outcome is unknown"
        elif binding := case.steps.get(BINDING_STEP):
            why = (
                f"what the step {binding.decode(errors='replace')!r} sent and changed could not be committed"
            )
        else:
            return self.finish(envelope, "cancelled", CANCELLED)
        return self.bury(envelope, Failure("interrupted", f"it was cancelled, and {why}"), envelope.attempt)

    def close(
        self, envelope: Envelope, outcome: Outcome | None, *, keep_steps: bool = False
    ) -> MessageState | None:
        """Forget a message, and tell whoever waits for it. With no outcome, it was forwarded."""
        self.pending.pop(envelope.id, None)
        if case := self.cases.pop(envelope.id, None):
            if case.progress:
                self.turn.steady_timers.drop(("retry", envelope.id))
                self.parking.end(envelope, case.progress)
                if envelope.serial:
                    self.journal.save_progress(envelope.serial, None)
            if case.steps and not keep_steps:
                self.journal.drop_steps(envelope.id)
            for action in case.afterwards:
                action()
        if headers := envelope.headers:
            self.turn.wall_timers.drop(("due", envelope.id))
            self.turn.wall_timers.drop(("ttl", envelope.id))
        if outcome is None:
            return case
        if envelope.reply_to:
            self.turn.reply(envelope.reply_to, outcome)
        if caller := self.cases.get(envelope.parent_id):
            caller.made.discard(envelope.id)
        for identity, asked in case.waiters if case else ():
            self.turn.reply(identity, Outcome(asked, outcome.reply, outcome.failure))
        if headers:
            self.pending.pop(headers.answers, None)
            if headers.stream:
                self.streams.close(outcome.id)
            if headers.keyed or is_derived_id(headers.answers):
                self.journal.keep_outcome(outcome.id, outcome, self.turn.wall)
            for to in filter(
                None, (headers.notify, *(case.progress.also_notify if case and case.progress else ()))
            ):
                results.send_result(self, to, outcome, envelope)
        return case

    def bury(self, envelope: Envelope, failure: Failure, attempts: int | None = None) -> None:
        """Dead-letter a message that is in no mailbox and no process."""
        case = self.cases.get(envelope.id)
        self.reload(envelope)
        if attempts is None:
            attempts = envelope.attempt - 1
            if case and case.progress and case.progress.last_error and not failure.traceback:
                failure = msgspec.structs.replace(
                    failure, traceback=f"Before that: {case.progress.last_error}"
                )
        self.journal.bury(envelope, failure, attempts, self.turn.wall)
        self.finish(envelope, "dead", failure)
        self.dead_letters += 1
        self.events.emit_dead_letter(envelope, failure, self.dead_letters)

    def empty(self, box: Mailbox, failure: Failure, *, only_calls: bool = False) -> None:
        for spilled in () if only_calls else box.spilled():
            box.load_spilled(spilled)
        for envelope in [e for e in box if e.reply_to or not only_calls]:
            box.withdraw(envelope)
            self.bury(envelope, failure)


def _has_risky_call(box: Mailbox, run: list[Envelope]) -> bool:
    """Whether a call is to a stopped child, or comes from a handler and so could close a ring."""
    return any(box.halted or envelope.parent_id for envelope in filter(reply_to_of, run))


def stopped(box: Mailbox) -> Failure:
    if box.spec.restart == "temporary":
        return Failure(
            "actor_stopped", f"{box.name!r} has stopped, and is temporary, so it is not restarted."
        )
    return Failure("actor_stopped", f"{box.name!r} is stopped. Restart it, or use send, which waits for it.")
