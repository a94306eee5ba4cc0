"""Before the first turn: put what the journal held back in its place, and boot the tree."""

from __future__ import annotations

from ...protocols.envelope import DAMAGED, Envelope, Failure
from ...protocols.errors import StartFailed
from ...protocols.parcels import BRIDGE
from ..journal.saved import Saved
from ..tree import Tree
from . import streams
from .attempts import Attempts
from .cancellations import Cancellations
from .intake import Intake
from .office import FINISHED_STEP, PAYLOAD_LOST, Office
from .outpost import Outpost
from .roster import Roster
from .timers import Timers


class Restorer:
    def __init__(
        self,
        office: Office,
        tree: Tree,
        roster: Roster,
        intake: Intake,
        timers: Timers,
        attempts: Attempts,
        cancellations: Cancellations,
    ) -> None:
        self._office = office
        self._turn = office.turn
        self._journal = office.journal
        self._tree = tree
        self._roster = roster
        self._intake = intake
        self._timers = timers
        self._attempts = attempts
        self._cancellations = cancellations

    def restore(self, saved: Saved, recovering: bool) -> None:
        office, roster = self._office, self._roster
        office.dead_letters, office.feed.last_event = saved.dead_letters, saved.last_event
        office.versions.history = saved.versions
        for name in () if recovering else saved.standings:
            self._journal.save_standing(name, None)
        for name, _, _, owner in saved.children:
            if name in self._tree.dropped:
                self._journal.drop_added(name)
            elif owner:
                roster.lend(name, owner)
        roster.obey()
        if lack := roster.lack_of_files(0):
            raise StartFailed(lack.text)
        for name in saved.paused & office.boxes.keys():
            office.boxes[name].paused = True
        for name, watcher, kind in saved.watches:
            roster.watches.watch(watcher, name, kind if office.box_for(watcher) else "", restoring=True)
        for at, request in saved.timers:
            self._timers.schedule(request, at)
            if not office.takes_mail(request.recipient):
                self._timers.cancel(request.id)
        self._restore_mail(saved, recovering)
        self._turn.agenda.set(
            "streams",
            self._turn.now + streams.RETURN_S,
            lambda: office.streams.leave_all(
                lambda origin: origin not in self._intake.senders and not origin.startswith(BRIDGE)
            ),
        )
        self._tree.boot(self._turn.now, recovering=recovering)
        for name, _, _, owner in saved.children:
            if owner and owner not in office.pending:
                office.cases.pop(owner, None)
                roster.release(name, owner)
        if recovering:
            text = "The supervisor process died, and was replaced from the journal."
            office.feed.announce(
                "recovered", "", text, None, {"pending": len(self._journal.ledger.unfinished)}
            )

    def _restore_mail(self, saved: Saved, recovering: bool) -> None:
        cancelled = set()
        for item in saved.mail:
            if isinstance(item, Envelope):
                if (progress := saved.progress.get(item.serial)) and progress.cancelled:
                    cancelled.add(item.id)
                self._restore_message(item, saved, recovering)
            elif self._office.takes_mail(item.recipient) and (box := self._office.box_for(item.recipient)):
                box.put_shelved(item)
            else:
                for envelope in self._journal.fetch(item.serials):
                    self._restore_message(envelope, saved, recovering)
        for message_id in saved.steps:
            self._journal.drop_steps(message_id)  # its message was not durable
        for case in self._office.cases.values():
            case.calls.clear()  # the handlers that made them are dead
        self._cancellations.restore_calls(cancelled)

    def _restore_message(self, envelope: Envelope, saved: Saved, recovering: bool) -> None:
        office, box = self._office, self._office.box_for(envelope.recipient)
        if steps := saved.steps.pop(envelope.id, {}):
            office.case(envelope.id).steps = steps
        if progress := saved.progress.get(envelope.serial):
            office.case(envelope.id).progress, envelope.attempt = progress, progress.attempt
        envelope.version = envelope.version or office.versions.when(
            envelope.recipient, envelope.kind, envelope.born_at
        )
        is_cancelled = bool(progress and progress.cancelled)
        if office.exchange and (finished := steps.get(FINISHED_STEP)) and finished != DAMAGED:
            office.exchange.claims.restore(envelope, finished)
        elif is_cancelled and not (box and office.must_conclude(box, envelope)):
            office.finish_cancelled(envelope)
        elif progress and progress.started and not is_cancelled:
            text = "it may run only once, and the node ended while it did. Its outcome is unknown."
            office.bury(envelope, Failure("interrupted", text), envelope.attempt)
        elif not envelope.payload:
            office.bury(envelope, PAYLOAD_LOST)
        elif damaged := [name for name, value in steps.items() if value == DAMAGED]:
            text = f"its step {damaged[0]!r} in journal.db is damaged. A retry runs that step again."
            office.bury(envelope, Failure("damaged", text))
        elif office.exchange and envelope.terms and envelope.terms.pooled:
            office.exchange.pools.end_loan(envelope)
        elif box is None and not recovering and not (envelope.terms and envelope.terms.published):
            office.bury(envelope, Failure("actor_gone", f"{envelope.recipient!r} is no longer in the tree"))
        else:
            self._timers.adopt_tick(envelope)
            office.route_with_care(envelope, box)
            if box and progress and envelope.id in office.pending and envelope.id not in box.aside:
                if office.exchange and isinstance(box, Outpost):
                    office.exchange.pools.restore(box, envelope, progress)
                else:
                    self._attempts.wait_to_retry(box, envelope, progress)
