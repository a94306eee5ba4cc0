"""One tick of a node: what has been heard comes in, and what is to be said goes out.

A tick usually commits twice. The first commit holds the mail from outside, which can be refused, and the
second all that followed from it. It also commits before it answers a client from the journal. No frame that
assumes a stored change is sent before that is synced. No tick waits for the disk: later ones send what is
safe.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, NamedTuple

from ...protocols import control_frames, frames
from ...protocols.envelope import SANDBOXED, Failure
from ...protocols.spec_codec import decode_spec
from ...protocols.specs import Settings, Supervisor
from ..journal.snapshot import JournalSnapshot
from ..journal.writer import Journal
from ..tree import Tree
from .cluster_link import ClusterLink
from .erasures import Erasures
from .mail import callers
from .mail.cancellations import Cancellations
from .mail.dispatch import Dispatch
from .mail.drains import Drains
from .mail.ingress import Ingress, Spools
from .mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from .mail.messages import MessageTable
from .mail.retries import Retries
from .processes.children import ChildTable
from .processes.exits import classify_exit
from .processes.key_scheduler import KeyScheduler
from .processes.process import Process
from .processes.process_table import ProcessTable
from .processes.reloader import Reloader
from .processes.shared import SharedProcesses
from .processes.slots import Slots
from .processes.watches import Watches
from .recovery import Recovery
from .requests import QUESTIONS, RequestHandler
from .tick import Tick

_RETRY_COMMIT_S = 0.2
_SLOW_DISK_S = 0.2
_TOLD_BYTES = 8 * 2**20
"""Of the replies that one tick reads from the journal for one request."""
_UNKNOWN = Failure("unknown_message", "the node knows no message with this id")

JoinCluster = Callable[[MessageTable, Tree, Cancellations, Watches], ClusterLink]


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
        saved: JournalSnapshot,
        *,
        recovering: bool,
        now: float,
        wall: float,
        open_files: int,
        state_dir: bytes = b"",
        read_tree: Callable[[], bytes | None] = lambda: None,
        join_cluster: JoinCluster | None = None,
        spools: Spools | None = None,
    ) -> None:
        """`recovering` says that the last supervisor process died. Stopped children then stay stopped."""
        self.tick = Tick(now, wall)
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

        added = [(parent, decode_spec(spec)) for _, parent, spec, _ in saved.children]
        self.tree = tree = Tree(root, added, saved.standings if recovering else {})
        self.messages = messages = MessageTable(self.tick, journal, settings.dead_letter_alert)
        retries, watches = Retries(messages), Watches(messages)
        self.ingress = ingress = Ingress(messages, spools)
        self.process_table = processes = ProcessTable(messages, retries, watches, tree, state_dir)
        self._sandbox = processes.sandbox
        self._shared = shared = SharedProcesses(messages, processes)
        self._keys = KeyScheduler(messages, processes, shared, retries)
        self._slots = slots = Slots(messages, processes, watches, tree)
        self.children = children = ChildTable(
            messages, ingress, retries, processes, slots, watches, tree, open_files
        )
        self.reloader = reloader = Reloader(messages, processes, slots, children, watches, tree, read_tree)
        self._cancellations = cancellations = Cancellations(messages, processes, shared, retries)
        self._drains = drains = Drains(messages, tree)
        self._erasures = erasures = Erasures(
            messages, cancellations, self._keys, children, watches, processes.stacks
        )
        erasures.restore(saved.erasures)
        self.control = RequestHandler(
            messages,
            processes,
            self._keys,
            children,
            reloader,
            tree,
            cancellations,
            drains,
            erasures,
            self._describe,
            self.facts,
        )
        self._dispatch = Dispatch(messages, retries, shared, children.apply_effect, cancellations.cancel)
        if join_cluster:
            messages.mailboxes.cluster = join_cluster(messages, tree, cancellations, watches)
        self.cluster = messages.mailboxes.cluster
        Recovery(messages, tree, children, ingress, watches, retries, cancellations).restore(
            saved, recovering
        )

    def run_tick(
        self,
        now: float,
        wall: float,
        heard: Iterable[tuple[str, frames.ToNode | None]] = (),
        notes: Iterable[control_frames.FromForkServer] = (),
    ) -> None:
        """Afterwards, the loop takes `frames`, `to_forkserver` and `to_host` from `tick`."""
        tick, messages = self.tick, self.messages
        self._allow_for_disk(now)
        tick.now, tick.wall = now, wall
        if self.journal.is_put_off:  # before more comes, which could put it off for ever
            self._hold_until_synced(is_stored=self._commit())
        for identity, frame in heard:
            if frame is None or not self._hear(identity, frame):
                self.malformed_frames += 1
                origin = identity.rstrip(frames.DIRECT + frames.SENDING)
                if process := self.messages.processes.get(identity) or self._sandbox.owner_of(origin):
                    self.process_table.kill(process, "garbled")  # we no longer agree on what it holds
        for note in notes:
            self._hear_fork_server(note)
        if (deadline := self.tree.deadline) is not None and now >= deadline:
            self.tree.tick(now)
        self.children.apply_commands()
        if not self.journal.is_busy:
            self._committed_at = now
            self.ingress.store()
        if not self.journal.is_busy:
            self.cluster.take_news()
        for action in chain(tick.steady_timers.pop_due(now), tick.wall_timers.pop_due(wall)):
            action()
        self.process_table.sweep(disk_is_full=self._stalled)
        if self._later:
            self._serve_handles()
        self.children.apply_commands()
        if self.reloader.busy:
            self.reloader.advance()
            self.children.apply_commands()

        while messages.joins.abandoned:
            self._cancellations.cancel(messages.joins.abandoned.pop())
        messages.joins.collect()
        if messages.interrupting:
            self._cancellations.interrupt()
        if self._erasures.is_active:
            self._erasures.review(
                may_remove=not (self.ingress.is_adopting or self.reloader.busy or self._stalled)
            )
        while messages.mailboxes.has_changed and not self._stalled:
            box = messages.mailboxes.pop_changed()
            if box.name in self._erasures.held:
                continue
            self._dispatch.deliver(box)
            if isinstance(box, KeyMailbox):
                self._keys.review(box)
            elif isinstance(box, KeyedMailbox):
                self._keys.fill(box)
            if box is box.child:
                self.ingress.review_room(box)
        self.ingress.confirm()
        if not self.ingress.is_adopting:
            self._drains.review()
        self.cluster.dispatch()
        messages.joins.collect()
        self._hold_until_synced(is_stored=self._commit())

    def _hear_fork_server(self, note: control_frames.FromForkServer) -> None:
        if isinstance(note, control_frames.Loaded):
            self.process_table.on_loaded(note.generation)
            self.reloader.on_loaded(note.generation)
        elif process := self.messages.processes.get(note.process):
            self.process_table.hear(process, note)
            if isinstance(note, control_frames.Exited):
                self._on_exit(process, note)
        if isinstance(note, control_frames.Exited):
            self.ingress.expect_spools()

    def lose_fork_server(self, generation: int) -> None:
        """Call it once every process that it made is dead."""
        for process in self.process_table.lose_fork_server(generation):
            self._on_exit(process, None)

    def _on_exit(self, process: Process, exited: control_frames.Exited | None) -> None:
        cause, shares = classify_exit(process, exited)
        self.process_table.on_exit(process, cause, shares, exited.code if exited else None)
        for consumer, share in shares.items():
            if consumer.is_key and not process.is_standby:
                self._keys.on_asleep(consumer, share)
        if self._slots.exited(process, cause):
            self.reloader.on_failed_start(process, cause.failure.report)
        elif process.slot is None:
            self.reloader.on_exit(process, cause)

    def _hear(self, identity: str, frame: frames.ToNode) -> bool:
        """False if the frame makes no sense from this sender."""
        if process := self.messages.processes.get(identity):
            if process.spec.sandbox and not (is_admitted := self._sandbox.admit(process, identity, frame)):
                return is_admitted is None
            process.heard_at, process.idle_probes = self.tick.now, 0
            return self._hear_process(process, frame)
        origin = identity.rstrip(frames.DIRECT + frames.SENDING)
        if process := self._sandbox.owner_of(origin):
            if not (is_admitted := self._sandbox.admit(process, identity, frame)):
                return is_admitted is None
        elif not frames.is_origin(origin):
            return identity.startswith(("p", SANDBOXED))  # sent by a process that has since exited
        match frame:
            case frames.SendBatch():
                self.ingress.stage(origin, frame)
            case frames.Hello():
                self.ingress.greet(origin, frame.settled)
                if identity == origin:
                    keys = (
                        {}
                        if self._sandbox.owner_of(origin)
                        else self.journal.newest_former_keys(self.tick.wall)
                    )
                    welcome = frames.Welcome(frames.PROTOCOL, self.facts.get("supervisor_pid", 0), keys)
                    self.tick.frames.append((origin, welcome))
                else:
                    self.messages.streams.greet(origin)
            case frames.ItemAcks():
                for ack in frame.acks:
                    self.messages.streams.took(ack)
            case frames.Ask() | frames.Await() | frames.Forget() | frames.Bye():
                self._later.append((origin, frame))  # after the batches that came before it
                if not isinstance(frame, frames.Forget):
                    self.ingress.expect_spools()
            case _:
                return False
        return True

    def _hear_process(self, process: Process, frame: frames.ToNode) -> bool:
        match frame:
            case frames.Results() if consumer := process.consumers.get(frame.consumer):
                return self._dispatch.take_results(consumer, frame)
            case frames.Heartbeat():
                if frame.pong:
                    process.awaiting_pong, process.ponged_at = False, self.tick.now
            case frames.Ask():
                return self.control.serve_actor(process, frame)
            case frames.Emitted():
                pending, streams = self.messages.pending, self.messages.streams
                return all(streams.emit(pending.get(id), items) for id, items in frame.items.items())
            case frames.RecordActivity():
                if envelope := self.messages.pending.get(frame.message_id):
                    self.journal.record_activity(envelope, frame)
            case frames.RecordEntries():
                if envelope := self.messages.pending.get(frame.message_id):
                    self.journal.record_entries(envelope, frame, self.tick.wall)
                    self.messages.pending.state(envelope.id).is_answering = frame.is_answering
            case frames.ReportProgress():
                if frame.message_id in self.messages.pending:
                    self.messages.pending.state(frame.message_id).reported = frame
            case frames.Connected():
                self.process_table.on_connected(process)
            case frames.Ready():
                if self.process_table.on_ready(process, frame):
                    self._slots.ready(process)
                    if process.is_shared:
                        self._shared.on_ready(process)
            case frames.Began() if consumer := process.consumers.get(frame.consumer):
                self.messages.rates.begin(consumer.box, consumer.in_flight)
            case frames.KeyOpened() if process.is_shared and (
                consumer := process.consumers.get(frame.consumer)
            ):
                self._shared.on_opened(consumer)
            case frames.ConsumerEnded() if process.is_shared and (
                consumer := process.consumers.get(frame.consumer)
            ):
                cause = self._shared.on_ended(consumer, frame)
                if consumer.is_key:
                    self._keys.on_asleep(consumer, cause)
            case frames.LoopBlocked() if process.is_shared:
                self._shared.on_blocked(process, frame)
            case _:
                return False
        return True

    def _serve_handles(self) -> None:
        later, self._later = self._later, []
        for origin, frame in later:
            # Answers are read from the journal, so it must hold all that has happened.
            is_stored = not self._stalled and self.journal.commit(self.tick.wall, waits=False)
            match frame:
                case _ if self._must_wait_for_disk(frame, is_stored=is_stored):
                    self._later.append((origin, frame))
                case frames.Ask():
                    self.malformed_frames += not self.control.serve_handle(origin, frame)
                    self.children.apply_commands()
                case frames.Await() if not is_stored or self.ingress.is_adopting:
                    self._later.append((origin, frame))
                case frames.Await():
                    unknown = callers.LOST if frame.resumed else _UNKNOWN
                    if rest := callers.tell_outcomes(
                        self.messages, origin, frame.ids, unknown, most_bytes=_TOLD_BYTES
                    ):
                        self._later.append((origin, frames.Await(rest, frame.resumed)))
                case frames.Forget():
                    self._cancellations.forget_waiter(origin, frame.id)
                case frames.Bye():
                    self.forget_handle(origin)

    def _must_wait_for_disk(self, frame: frames.Frame, *, is_stored: bool) -> bool:
        """A question waits only for a moment, so as to count the batches that came before it."""
        is_behind = (
            self.ingress.has_staged
            or self._erasures.is_removing
            or (not is_stored and not self._stalled and not self.journal.error)
        )
        is_question = isinstance(frame, frames.Ask) and isinstance(frame.request, QUESTIONS)
        return is_behind and not (is_question and self.tick.now - self._committed_at >= _SLOW_DISK_S)

    def forget_handle(self, origin: str) -> None:
        self.ingress.forget(origin)
        self.journal.forget_sender(origin)
        self._cancellations.leave_streams(origin.__eq__)

    def _commit(self) -> bool:
        tick = self.tick
        if self._stalled and self.journal.error and tick.now < self._commit_at:
            return False
        if not self.journal.commit(tick.wall, waits=False):
            if not self.journal.error:
                return False  # it is put off
            if not self._stalled:
                tick.log(
                    logging.ERROR,
                    f"The journal cannot be written ({self.journal.error}). Work waits for room.",
                )
            self._stalled, self._commit_at = True, tick.now + _RETRY_COMMIT_S
            return False
        if self._stalled:
            self._stalled = False
            tick.log(logging.WARNING, "The journal can be written again.")
        self.messages.mailboxes.unload()
        return True

    def _hold_until_synced(self, *, is_stored: bool) -> None:
        """Queue this tick's held frames behind the last commit, and release those whose commit is synced.

        `is_stored` says that all that has happened is committed.
        """
        tick, unsynced = self.tick, self._unsynced
        if self.journal.is_put_off:
            self._release_synced()
            return
        said, tick.confirmations = tick.confirmations, []
        if is_stored and (tick.held_frames or tick.outcomes or tick.items):
            said[:0] = [
                *((identity, frames.Items(items)) for identity, items in tick.items.items()),
                *((identity, frames.Replies(found)) for identity, found in tick.outcomes.items()),
                *tick.held_frames,
            ]
            tick.held_frames, tick.outcomes, tick.items = [], {}, {}
        if said or tick.once_synced:
            unsynced.append(_Unsynced(self.journal.position, tick.now, said, tick.once_synced))
            tick.once_synced = []
        self._release_synced()

    def _release_synced(self) -> None:
        tick, unsynced = self.tick, self._unsynced
        synced, ready = self.journal.synced, list[tuple[str, frames.Frame]]()
        while unsynced and unsynced[0].position <= synced:
            done = unsynced.popleft()
            ready += done.frames
            for tell in done.afterwards:
                tell(True)
        tick.frames += ready

    def _allow_for_disk(self, now: float) -> None:
        """The time that a process spends waiting for a slow disk counts against none of its limits."""
        since = min(self._unsynced[0].since, self._committed_at) if self._unsynced else self._committed_at
        if (self._unsynced or self.journal.is_busy) and now - since >= _SLOW_DISK_S:
            waiting = itertools.chain(self.tick.held_frames, *(each.frames for each in self._unsynced))
            for process in filter(
                None, map(self.messages.processes.get, {identity for identity, _ in waiting})
            ):
                process.put_off(now - self.tick.now)

    @property
    def awaits_disk(self) -> bool:
        return bool(self._unsynced) or self.journal.is_busy

    def wait_s(self) -> float:
        """How long the loop may sleep, if it hears nothing from its sockets or from the disk."""
        tick = self.tick
        has_work = self.cluster.has_news or self.ingress.is_adopting or (self._later and not self._stalled)
        has_work = has_work or (not self._stalled and (self.journal.is_put_off or self.ingress.has_staged))
        if (self.messages.mailboxes.has_changed and not self._stalled) or (
            has_work and not self.journal.is_busy and not self._unsynced
        ):
            return 0.0
        due = min(self.process_table.sweep_at, tick.steady_timers.next_at, self.tree.deadline or float("inf"))
        return max(0.0, min(due - tick.now, tick.wall_timers.next_at - tick.wall))

    def _describe(self) -> dict[str, Any]:
        index, messages = self.journal.index, self.messages
        boxes = [*messages.mailboxes.local, *messages.mailboxes.remote.values()]
        return {
            "accepted": self.journal.last_serial,
            **index.totals,
            # Counted from the mailboxes and not the journal, so that the accounts can fail to balance.
            "queued": sum(box.count_stored() for box in boxes)
            + sum(bool(e.serial) for box in boxes if box is box.child for e in messages.processes.held(box))
            + sum(bool(envelope.serial) for envelope in chain(self.cluster.unclaimed, messages.joins.maps))
            + self.journal.endings_to_commit,
            "malformed_frames": self.malformed_frames,
            "storage_error": self.journal.trouble,
            "journal_bytes": self.journal.size_bytes(),
            "dead_letter_bytes": self.journal.dead_bytes(),
            "max_dead_letter_bytes": self._max_dead_bytes,
            "cluster_error": self.cluster.trouble,
            **self.facts,
        }
