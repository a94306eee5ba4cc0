"""Erasing a key: end all that could write it again, and then have the journal remove it."""

import logging
import math
import sqlite3
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field

from ...protocols.addresses import child_of
from ...protocols.envelope import Envelope, Failure
from ..journal import erasure
from ..journal.erasure import Erased, Owner
from .mail.cancellations import Cancellations
from .mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from .mail.messages import MessageTable
from .mail.remote_mailbox import RemoteMailbox
from .processes.children import ChildTable
from .processes.key_scheduler import KeyScheduler
from .processes.stacks import Stacks
from .processes.watches import Watches

Respond = Callable[[Failure | None, bool], None]

OTHERS_S = 10.0
"""How long other actors get to finish their part in the key's traces, which may have no end."""
_LOOK_S = 0.02
_LOOK_S_EACH = 5e-6
"""For each pending message, so that looking takes a small share of the time."""
_AGAIN_S = 60.0
_READER_S = 5.0


@dataclass
class _Erasure:
    address: str
    askers: list[Respond] = field(default_factory=list)
    traces: set[str] = field(default_factory=set)
    notices: frozenset[str] = frozenset()
    others_until: float = math.inf
    is_output_read: bool | None = False
    """None while that is being asked."""
    is_found: bool = False


class Erasures:
    def __init__(
        self,
        messages: MessageTable,
        cancellations: Cancellations,
        keys: KeyScheduler,
        children: ChildTable,
        watches: Watches,
        stacks: Stacks,
    ) -> None:
        self._messages, self._mailboxes, self._tick = messages, messages.mailboxes, messages.tick
        self._journal = messages.journal
        self._cancellations, self._keys, self._children = cancellations, keys, children
        self._watches, self._stacks = watches, stacks
        self._open: dict[str, _Erasure] = {}
        self._deleted: list[_Erasure] = []
        """Their rows are gone, and the bytes may not be."""
        self._job: Future[tuple[Erased, bool]] | None = None
        self._is_rewritten = False
        self._look_at = 0.0
        self.held: set[str] = set()
        """The keys that the journal is removing now. Their new mail waits, and is for after that."""

    @property
    def is_active(self) -> bool:
        return bool(self._open or self._deleted)

    @property
    def is_removing(self) -> bool:
        return self._job is not None

    def restore(self, addresses: list[str]) -> None:
        self._deleted = [_Erasure(address) for address in addresses if address == erasure.REWRITE_OWED]
        self._open = {address: _Erasure(address) for address in addresses if address != erasure.REWRITE_OWED}

    def request(self, address: str, respond: Respond) -> None:
        self._open.setdefault(address, _Erasure(address)).askers.append(respond)
        self._journal.save_erasure(address)
        self._look_at = 0.0

    def review(self, *, may_remove: bool) -> None:
        """In each tick, before mail is delivered."""
        if self._job and (self._journal.is_busy or not self._job.done()):
            return
        if self._job:
            self._finish(*self._job.result())
        for each in self._open.values():
            self._empty(each)
        if (
            may_remove
            and self._tick.now >= self._look_at
            and self._journal.commit(self._tick.wall, waits=False)
        ):
            self._look_at = self._tick.now + _LOOK_S + _LOOK_S_EACH * len(self._journal.index.unfinished)
            self._remove([owner for each in self._open.values() if (owner := self._if_quiet(each))])
        if self.is_active:
            self._tick.steady_timers.set(
                "erasures", max(self._look_at, self._tick.now + _LOOK_S), lambda: None
            )

    # Ending its work

    def _empty(self, each: _Erasure) -> None:
        if box := self._mailboxes.get(each.address):
            for envelope in [*box, *self._messages.processes.held(box)]:
                self._cancel(each, envelope)

    def _cancel(self, each: _Erasure, envelope: Envelope) -> None:
        messages = self._messages
        each.traces.add(envelope.trace_id)
        state, box = messages.pending.find_state(envelope.id), self._mailboxes.home_of(envelope)
        if not (state and state.cancelled):
            self._cancellations.cancel(envelope.id)
        if (
            box
            and box.paused
            and envelope.id in messages.pending
            and not messages.processes.holder_of(box, envelope)
        ):
            box.withdraw(envelope)  # it would wait to commit what its steps did
            messages.finish_cancelled(envelope)

    def _if_quiet(self, each: _Erasure) -> Owner | None:
        messages, now = self._messages, self._tick.now
        listed, helpers = self._children.helpers, self._journal.helpers_of(each.address)
        helpers = {name for name in helpers if name in listed or name not in self._mailboxes}
        owner = Owner(each.address, frozenset(helpers), each.others_until == math.inf, each.notices)
        messages.timers.cancel_where(owner.has)
        self._watches.forget(owner.is_named)
        pending = [envelope for _, envelope in messages.pending.items()]
        own = [envelope for envelope in pending if owner.has(envelope)]
        for envelope in own:
            each.traces.add(envelope.trace_id)
            # What it has sent was committed, and so is still handled, if that can be soon.
            is_for_others = not (envelope.reply_to or owner.is_named(envelope.recipient))
            if envelope.id in messages.pending and not (is_for_others and self._is_ready(envelope)):
                self._cancel(each, envelope)
        box = self._mailboxes.get(each.address)
        consumer = box and messages.processes.consumer_of(box)
        if consumer and isinstance(box, KeyMailbox) and not (box.size or box in box.keyed_box.leaving):
            self._keys.drain(consumer)
        if own or consumer or helpers & listed:
            each.is_output_read = False
            return None
        if any(e.trace_id in each.traces and self._is_ready(e) for e in pending):
            each.others_until = min(each.others_until, now + OTHERS_S)
            if now < each.others_until:
                return None
        return owner if self._has_read_output(each) else None

    def _is_ready(self, envelope: Envelope) -> bool:
        box = self._mailboxes.home_of(envelope)
        if box is None or isinstance(box, RemoteMailbox):
            return False
        return not (box.paused or box.is_stopped or envelope.id in box.later)

    def _has_read_output(self, each: _Erasure) -> bool:
        """A stack comes by way of the fork server, behind what the process has printed and logged."""
        if each.is_output_read is False:
            child, each.is_output_read = self._mailboxes.get(child_of(each.address)), None
            shared = (
                [p for p in self._messages.processes.under(child) if p.is_shared and p.pid] if child else []
            )
            self._stacks.request(shared, lambda _: setattr(each, "is_output_read", True))
        return bool(each.is_output_read)

    # Removing it

    def _remove(self, owners: list[Owner]) -> None:
        if not (owners or self._deleted):
            return
        path, needs_rewrite = self._journal.path, bool(owners) or not self._is_rewritten

        def work(db: sqlite3.Connection) -> tuple[Erased, bool]:
            erased = erasure.erase(db, path, owners) if needs_rewrite else Erased(is_rewritten=True)
            return erased, erased.is_rewritten and erasure.empty_log(db)

        if (job := self._journal.run_alone(work, self._tick.wall)) is None:
            return
        self._job, self.held = job, {owner.address for owner in owners}
        for owner in owners:
            if isinstance(box := self._mailboxes.get(owner.address), KeyMailbox):
                self._open[owner.address].is_found |= box.state is not None
                box.state = None
                box.keyed_box.queue.pop(box, None)
                box.keyed_box.suspect_keys.pop(box, None)
            if isinstance(child := self._mailboxes.get(child_of(owner.address)), KeyedMailbox):
                child.last_error = child.last_started = None

    def _finish(self, erased: Erased, is_gone: bool) -> None:
        messages, held = self._messages, self.held
        self._job, self.held, self._is_rewritten = None, set(), erased.is_rewritten
        self._journal.reread()
        messages.dead_letters -= erased.dead_letters
        for name in map(child_of, erased.actors):
            self._children.forget_error(name)
        for box in filter(None, map(self._mailboxes.get, held)):
            self._mailboxes.mark_changed(box)
        for address, unfinished in erased.unfinished.items():
            each, lookup = self._open[address], self._journal.lookup()
            each.is_found |= address in erased.found
            each.notices = erased.notices.get(address, each.notices)
            each.traces.update(unfinished.values())
            each.others_until = min(each.others_until, self._tick.now + OTHERS_S)
            for message_id in unfinished:
                messages.find(message_id, lookup)  # it may wait in the journal alone
            if not unfinished:
                self._deleted.append(self._open.pop(address))
                # At once, so that no id of an event that was deleted is used again.
                messages.events.emit(
                    "erased", child_of(address), f"A key of {child_of(address)!r} is erased."
                )
        if erased.error:
            text = (
                f"An erasure failed, and will be tried again: {erased.error}. Check the disk and its rights."
            )
            self._tick.log(logging.ERROR, text)
            self._look_at = self._tick.now + _AGAIN_S
            for each in [*self._deleted, *(self._open[address] for address in held & self._open.keys())]:
                while each.askers:
                    each.askers.pop()(Failure("storage_full", text), False)
        elif is_gone:
            for each in self._deleted:
                for respond in each.askers:
                    respond(None, each.is_found)
            self._deleted, self._is_rewritten = [], False
        elif self._deleted:
            self._tick.log(logging.WARNING, "An erasure waits for a program that is reading the journal.")
            self._look_at = self._tick.now + _READER_S
