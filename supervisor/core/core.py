"""One turn of a node: what has been heard comes in, and what is to be said goes out.

A turn commits twice at most. The first commit holds the mail from outside, which can be refused. The
second holds all that followed from it. Nothing that assumes a change is stored is said before it is synced.
No turn waits for the disk: later ones say what has been synced meanwhile.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from ...protocols import frames, pipes
from ...protocols.envelope import SANDBOXED, Failure
from ...protocols.parcels import Card
from ...protocols.sealed import unseal
from ...protocols.specs import Settings, Supervisor
from ..journal.saved import Saved
from ..journal.writer import Journal
from ..tree import Tree
from . import callers
from .attempts import Attempts
from .cancellations import Cancellations
from .cluster import Exchange
from .control import QUESTIONS, Control
from .crew import Crew
from .dispatch import Dispatch
from .family import Family, KeyBox
from .intake import Intake, Spools
from .keys import Keys
from .office import Office
from .reloader import Reloader
from .restorer import Restorer
from .roster import Roster
from .seats import Seats
from .timers import Timers
from .turn import Turn

_RETRY_COMMIT_S = 0.2
_SLOW_DISK_S = 0.2
_TOLD_BYTES = 8 * 2**20
"""Of the replies that one turn reads from the journal for one request."""
_UNKNOWN = Failure("unknown_message", "the node knows no message with this id")
_LOST = Failure("interrupted", "the supervisor process died, and this message was not durable")


class _Unsynced(NamedTuple):
    """What is to be said and done once the commit at `position` is synced."""

    position: int
    since: float
    frames: list[tuple[str, frames.Frame]]
    afterwards: list[Callable[[bool], None]]


class Core:
    def __init__(
        self,
        root: Supervisor,
        settings: Settings,
        journal: Journal,
        saved: Saved,
        *,
        recovering: bool,
        now: float,
        wall: float,
        open_files: int,
        card: Card | None = None,
        spools: Spools | None = None,
    ) -> None:
        """`recovering` says that the last supervisor process died. Stopped children then stay stopped.

        With a `card`, the node is one of a cluster.
        """
        self.turn = Turn(now, wall)
        self.journal = journal
        self.malformed_frames = 0
        self.facts: dict[str, Any] = {}
        """What the loop knows of the node's processes, for `Stats`."""
        self._stalled = False
        self._commit_at = 0.0
        self._unsynced: deque[_Unsynced] = deque()
        self._committed_at = now
        """When a commit could last be made."""
        self._max_dead_bytes = int(settings.retention_mb * 2**20)
        self._later: list[tuple[str, frames.Ask | frames.Await | frames.Forget | frames.Bye]] = []

        added = [(parent, unseal(spec)) for _, parent, spec, _ in saved.children]
        self.tree = tree = Tree(root, added, saved.standings if recovering else {})
        self.office = office = Office(self.turn, journal, settings.dead_letter_alert)
        attempts = Attempts(office)
        timers = Timers(office)
        self.intake = Intake(office, spools)
        self.crew = crew = Crew(office, attempts, tree)
        self._keys = Keys(office, crew, attempts)
        seats = Seats(office, crew, self._keys, tree)
        self.roster = roster = Roster(office, self.intake, attempts, crew, seats, timers, tree, open_files)
        self.reloader = reloader = Reloader(office, crew, seats, roster, tree)
        cancellations = Cancellations(office, crew, attempts)
        self.control = control = Control(office, crew, roster, reloader, timers, tree, cancellations)
        self._guard, self._drains = crew.guard, control.drains
        self._dispatch = Dispatch(office, attempts)
        office.set_timer = timers.set
        office.streams.cancel = cancel = cancellations.cancel
        crew.on_down, crew.on_loaded = roster.watches.on_down, reloader.on_loaded
        crew.on_ready, crew.on_exit = seats.ready, seats.exited
        seats.on_unseated_exit, seats.on_failed_start = reloader.on_exit, reloader.on_failed_start
        control.describe_node = self._describe
        self._dispatch.apply_effect, self._dispatch.cancel = roster.apply_effect, cancel
        if card and settings.cluster:
            office.exchange = Exchange(office, tree, settings.cluster, card)
            office.exchange.on_down = roster.watches.on_remote_down
        restorer = Restorer(office, tree, roster, self.intake, timers, attempts, cancellations)
        restorer.restore(saved, recovering)

    def run_turn(
        self,
        now: float,
        wall: float,
        heard: Iterable[tuple[str, frames.ToNode | None]] = (),
        notes: Iterable[pipes.FromForkServer] = (),
    ) -> None:
        """Afterwards, the loop takes `frames`, `orders` and `notes` from `turn`."""
        turn, office = self.turn, self.office
        self._allow_for_disk(now)
        turn.now, turn.wall = now, wall
        if self.journal.is_put_off:  # before more comes, which could put it off for ever
            self._hold_until_synced(is_stored=self._commit())
        for identity, frame in heard:
            if frame is None or not self._hear(identity, frame):
                self.malformed_frames += 1
                origin = identity.rstrip(frames.DIRECT + frames.SENDING)
                if process := self.crew.processes.get(identity) or self._guard.owner_of(origin):
                    self.crew.kill(process, "garbled")  # we no longer agree on what it holds
        for note in notes:
            self.crew.hear(note)
            if isinstance(note, pipes.Exited):
                self.intake.expect_spools()
        if (deadline := self.tree.deadline) is not None and now >= deadline:
            self.tree.tick(now)
        self.roster.obey()
        if not self.journal.is_busy:
            self._committed_at = now
            self.intake.store()
        if office.exchange and not self.journal.is_busy:
            office.exchange.take_news()
        turn.agenda.run(now)
        turn.calendar.run(wall)
        self.crew.sweep(disk_is_full=self._stalled)
        if self._later:
            self._serve_handles()
        self.roster.obey()
        if self.reloader.busy:
            self.reloader.advance()
            self.roster.obey()

        while office.changed and not self._stalled:
            box, _ = office.changed.popitem()
            self._dispatch.deliver(box)
            if isinstance(box, KeyBox):
                self._keys.review(box)
            elif isinstance(box, Family):
                self._keys.fill(box)
            if box is box.child:
                self.intake.review_room(box)
        self.intake.confirm()
        if not self.intake.is_adopting:
            self._drains.review()
        if office.exchange:
            office.exchange.dispatch()
        self._hold_until_synced(is_stored=self._commit())

    def _hear(self, identity: str, frame: frames.ToNode) -> bool:
        """False if the frame makes no sense from this sender."""
        if process := self.crew.processes.get(identity):
            if process.spec.sandbox and not (is_admitted := self._guard.admit(process, identity, frame)):
                return is_admitted is None
            process.heard_at, process.idle_probes = self.turn.now, 0
            match frame:
                case frames.Results():
                    return self._dispatch.take_results(process, frame)
                case frames.Beat():
                    process.awaiting_pong = process.awaiting_pong and not frame.pong
                case frames.Ask():
                    return self.control.serve_actor(process, frame)
                case frames.Record():
                    if envelope := self.office.pending.get(frame.message_id):
                        self.journal.record_activity(envelope, frame)
                case frames.Born():
                    self.crew.greet(process)
                case frames.Ready():
                    self.crew.welcome(process, frame)
                case _:
                    return False
            return True
        origin = identity.rstrip(frames.DIRECT + frames.SENDING)
        if process := self._guard.owner_of(origin):
            if not (is_admitted := self._guard.admit(process, identity, frame)):
                return is_admitted is None
        elif not frames.is_origin(origin):
            return identity.startswith(("p", SANDBOXED))  # the last words of a process that we have buried
        match frame:
            case frames.Post():
                self.intake.stage(origin, frame)
            case frames.Hello():
                self.intake.greet(origin, frame.settled)
                if identity == origin:
                    keys = (
                        {}
                        if self._guard.owner_of(origin)
                        else self.journal.newest_former_keys(self.turn.wall)
                    )
                    welcome = frames.Welcome(frames.PROTOCOL, self.facts.get("supervisor_pid", 0), keys)
                    self.turn.frames.append((origin, welcome))
                else:
                    self.office.streams.greet(origin)
            case frames.Took():
                self.office.streams.took(frame)
            case frames.Ask() | frames.Await() | frames.Forget() | frames.Bye():
                self._later.append((origin, frame))  # after the posts that came before it
                if not isinstance(frame, frames.Forget):
                    self.intake.expect_spools()
            case _:
                return False
        return True

    def _serve_handles(self) -> None:
        later, self._later = self._later, []
        for origin, frame in later:
            # Answers are read from the journal, so it must hold all that has happened.
            is_stored = not self._stalled and self.journal.commit(self.turn.wall, waits=False)
            match frame:
                case _ if self._must_wait_for_disk(frame, is_stored=is_stored):
                    self._later.append((origin, frame))
                case frames.Ask():
                    self.malformed_frames += not self.control.serve_handle(origin, frame)
                    self.roster.obey()
                case frames.Await() if not is_stored or self.intake.is_adopting:
                    self._later.append((origin, frame))
                case frames.Await():
                    unknown = _LOST if frame.resumed else _UNKNOWN
                    if rest := callers.tell_outcomes(
                        self.office, origin, frame.ids, unknown, most_bytes=_TOLD_BYTES
                    ):
                        self._later.append((origin, frames.Await(rest, frame.resumed)))
                case frames.Forget():
                    callers.forget_waiter(self.office, origin, frame.id)
                case frames.Bye():
                    self.forget_handle(origin)

    def _must_wait_for_disk(self, frame: frames.Frame, *, is_stored: bool) -> bool:
        """A question waits only for a moment, so as to count the posts that came before it."""
        is_behind = self.intake.has_staged or (not is_stored and not self._stalled and not self.journal.error)
        is_question = isinstance(frame, frames.Ask) and isinstance(frame.request, QUESTIONS)
        return is_behind and not (is_question and self.turn.now - self._committed_at >= _SLOW_DISK_S)

    def forget_handle(self, origin: str) -> None:
        self.intake.forget(origin)
        self.journal.forget_sender(origin)
        self.office.streams.leave_all(origin.__eq__)

    def _commit(self) -> bool:
        turn = self.turn
        if self._stalled and self.journal.error and turn.now < self._commit_at:
            return False
        if not self.journal.commit(turn.wall, waits=False):
            if not self.journal.error:
                return False  # it is put off
            if not self._stalled:
                turn.log(
                    logging.ERROR,
                    f"The journal cannot be written ({self.journal.error}). Work waits for room.",
                )
            self._stalled, self._commit_at = True, turn.now + _RETRY_COMMIT_S
            return False
        if self._stalled:
            self._stalled = False
            turn.log(logging.WARNING, "The journal can be written again.")
        self.office.unload()
        return True

    def _hold_until_synced(self, *, is_stored: bool) -> None:
        """Say what the disk has caught up with. `is_stored` says that all that has happened is committed."""
        turn, unsynced = self.turn, self._unsynced
        if self.journal.is_put_off:
            self._say_synced()
            return
        said, turn.confirmations = turn.confirmations, []
        if is_stored and (turn.held or turn.outcomes):
            said[:0] = [
                *((identity, frames.Replies(found)) for identity, found in turn.outcomes.items()),
                *turn.held,
            ]
            turn.held, turn.outcomes = [], {}
        if said or turn.once_synced:
            unsynced.append(_Unsynced(self.journal.position, turn.now, said, turn.once_synced))
            turn.once_synced = []
        self._say_synced()

    def _say_synced(self) -> None:
        turn, unsynced = self.turn, self._unsynced
        synced, ready = self.journal.synced, list[tuple[str, frames.Frame]]()
        while unsynced and unsynced[0].position <= synced:
            done = unsynced.popleft()
            ready += done.frames
            for tell in done.afterwards:
                tell(True)
        turn.frames += ready

    def _allow_for_disk(self, now: float) -> None:
        """The time that a process spends waiting for a slow disk counts against none of its limits."""
        since = min(self._unsynced[0].since, self._committed_at) if self._unsynced else self._committed_at
        if (self._unsynced or self.journal.is_busy) and now - since >= _SLOW_DISK_S:
            waiting = itertools.chain(self.turn.held, *(each.frames for each in self._unsynced))
            for identity in self.crew.processes.keys() & {identity for identity, _ in waiting}:
                self.crew.processes[identity].put_off(now - self.turn.now)

    @property
    def awaits_disk(self) -> bool:
        return bool(self._unsynced) or self.journal.is_busy

    def wait_s(self) -> float:
        """How long the loop may sleep, if it hears nothing from its sockets or from the disk."""
        turn, exchange = self.turn, self.office.exchange
        has_work = (
            (exchange and exchange.news) or self.intake.is_adopting or (self._later and not self._stalled)
        )
        has_work = has_work or (not self._stalled and (self.journal.is_put_off or self.intake.has_staged))
        if (self.office.changed and not self._stalled) or (
            has_work and not self.journal.is_busy and not self._unsynced
        ):
            return 0.0
        due = min(self.crew.sweep_at, turn.agenda.next_at, self.tree.deadline or float("inf"))
        return max(0.0, min(due - turn.now, turn.calendar.next_at - turn.wall))

    def _describe(self) -> dict[str, Any]:
        ledger, office = self.journal.ledger, self.office
        boxes = [*office.boxes.values(), *office.outposts.values()]
        return {
            "accepted": ledger.next_serial - 1,
            **ledger.totals,
            # Counted from the mailboxes and not the journal, so that the accounts can fail to balance.
            "queued": sum(
                bool(envelope.serial)
                for box in boxes
                for envelope in itertools.chain(box, *(process.held for process in box.processes))
            )
            + sum(len(run.serials) for box in boxes for run in box.shelved())
            + sum(
                bool(e.serial) for e, _ in (office.exchange.claims.held.values() if office.exchange else ())
            ),
            "malformed_frames": self.malformed_frames,
            "storage_error": self.journal.trouble,
            "journal_bytes": self.journal.size_bytes(),
            "dead_letter_bytes": self.journal.dead_bytes(),
            "max_dead_letter_bytes": self._max_dead_bytes,
            "cluster_error": office.exchange and office.exchange.trouble,
            **self.facts,
        }
