"""Pools that span nodes. Senders fill one work queue, and each member borrows what it has room for.

A loan lasts while the borrower renews it, and is settled once the sender has been sent the outcome. So
what a dead node had borrowed goes to the others, and may then run twice.
"""

from __future__ import annotations

import msgspec

from ...protocols import cluster_frames
from ...protocols.addresses import ANY_NODE, on_node
from ...protocols.cluster import Cluster
from ...protocols.cluster_frames import BRIDGE, PeerBatch
from ...protocols.envelope import NO_REPLY, Envelope, Failure, Headers, Outcome
from ...protocols.frames import pack
from ..core.mail.mailbox import Mailbox
from ..core.mail.messages import MessageTable
from ..core.mail.remote_mailbox import MAX_SENT, RemoteMailbox
from ..journal.schema import RetryState
from ..tree import Tree
from . import inbound
from .outbound import Outbound
from .peers import Peers
from .tickets import Tickets

_JOBS_AT_ONCE = 256
_MOST_PER_PROCESS = 64
_RETURNED = Failure("returned", "it went back to its pool's work queue")


class Pools:
    def __init__(
        self,
        messages: MessageTable,
        tree: Tree,
        cluster: Cluster,
        peers: Peers,
        outbound: Outbound,
        tickets: Tickets,
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._tree = tree
        self._cluster = cluster
        self._peers = peers
        self._outbound = outbound
        self._tickets = tickets
        self._epoch = ""
        self._max_bytes = 0
        self._on_their_way: dict[str, list[Envelope]] = {}
        self._asked: dict[str, int] = {}

    @property
    def is_busy(self) -> bool:
        return bool(self._on_their_way or any(self._tickets.ended.values()))

    def own_box(self, pool: str) -> Mailbox | None:
        box = self._mailboxes.get(pool)
        return box if box and pool in self._cluster.pools and not box.spec.keyed else None

    def exists(self, pool: str) -> bool:
        return pool in self._cluster.pools or bool(self._peers.members(pool))

    def _remote_boxes(self) -> list[RemoteMailbox]:
        return [box for box in self._mailboxes.remote.values() if box.node == ANY_NODE]

    # Filling the queue

    def restore(self, box: RemoteMailbox, envelope: Envelope, progress: RetryState) -> None:
        progress.parked, progress.retry_at = None, 0.0
        if progress.queued_in:
            box.move_aside(envelope)
            box.withdraw(envelope)
            box.put_away([envelope])

    def start_over(self, joined: cluster_frames.Joined) -> None:
        """Queue again what these servers are not known to have."""
        if joined.epoch != self._epoch:  # a new queue counts from 1, so old tickets would name other work
            self._tickets.clear()
        self._epoch, self._max_bytes = joined.epoch, joined.max_bytes
        self._on_their_way, self._asked = {}, {}
        for box in self._remote_boxes():
            box.rewind([e for e in box.away.values() if self._pending.progress(e).queued_in != self._epoch])
            places = ((e, self._pending.progress(e).queued_at) for e in box.away.values())
            if jobs := {e.id: (self._key_of(e), place) for e, place in places if place}:
                self._tick.held_frames.append(
                    (BRIDGE, cluster_frames.Verify(joined.session, box.remote_name, jobs))
                )

    def queue_again(self, missing: cluster_frames.Missing) -> None:
        found = list(filter(None, (self._outbound.find(message_id, ANY_NODE) for message_id in missing.ids)))
        for box, envelope in reversed(found):
            if envelope.id in box.away:
                progress = self._pending.progress(envelope)
                progress.queued_in, progress.may_have_run = "", True
                progress.requeues += 1
                self._pending.save_progress(envelope)
                box.rewind([envelope])

    def fill(self, session: str) -> None:
        for box in self._remote_boxes():
            pool = box.remote_name
            if not box.in_lanes or pool in self._on_their_way or not self.exists(pool):
                continue
            jobs, sent = [], []
            for envelope in box.send_off(MAX_SENT, _JOBS_AT_ONCE):
                again = self._pending.progress(envelope).may_have_run
                body = pack(
                    PeerBatch(self._cluster.node, self._cluster.wait_s, mail=[envelope], may_have_run=again)
                )
                if len(body) > self._max_bytes:
                    self._keep(box, envelope)
                else:
                    jobs.append(cluster_frames.Job(self._key_of(envelope), envelope.priority, body))
                    sent.append(envelope)
            if jobs:
                self._on_their_way[pool] = sent
                self._tick.held_frames.append((BRIDGE, cluster_frames.Enqueue(session, pool, jobs)))

    def _key_of(self, envelope: Envelope) -> str:
        """The server drops repeats by this. A retried dead letter is none, nor is what left the queue."""
        state = self._pending.find_state(envelope.id)
        return (
            f"{envelope.id}:{envelope.sent_at}:{state.progress.requeues if state and state.progress else 0}"
        )

    def _keep(self, box: RemoteMailbox, envelope: Envelope) -> None:
        """What the queue cannot carry runs here, or is refused."""
        if own := self.own_box(box.remote_name):
            return self._bring_home(box, envelope, own)
        text = (
            f"a pool's work queue carries up to {self._max_bytes:,} bytes. Send it to "
            f"'{box.remote_name}@NODE', which takes any size, or raise the NATS server's max_payload."
        )
        box.withdraw(envelope)
        return self._messages.reject(envelope, Failure("too_large", text))

    def enqueued(self, note: cluster_frames.Enqueued) -> None:
        for sent, place in zip(self._on_their_way.pop(note.pool), note.places, strict=True):
            if (envelope := self._pending.get(sent.id)) and envelope.serial == sent.serial:
                progress = self._pending.progress(envelope)
                progress.queued_in, progress.queued_at = self._epoch, place
                self._pending.save_progress(envelope)

    # Borrowing

    def _room(self, box: Mailbox) -> int:
        """Enough for a few milliseconds' work or a batch, and never less than one for each process."""
        each = max([min(box.window, _MOST_PER_PROCESS), *(batch.size for batch in box.batches.values())])
        processes = self._messages.processes
        serving = sum(process.spec.concurrency for process in processes.under(box) if process.serving)
        taken = box.in_lanes + sum(1 for _ in processes.held(box))
        return 0 if box.is_held_up else max(0, min(serving * each - taken, box.room[0]))

    def _is_open(self, box: Mailbox) -> bool:
        return not (box.paused or box.is_stopped or self._tree.ending)

    def review(self, session: str) -> None:
        """Ask for what there is room for, give back what cannot run here, and settle what has ended."""
        for pool in self._cluster.pools:
            box = self.own_box(pool)
            is_open = box is not None and self._is_open(box)
            if box and not is_open and self._tickets.open and box.size:
                self._give_back(box)
            room = self._room(box) if box and is_open else 0
            if room != self._asked.get(pool, 0):
                self._asked[pool] = room
                self._tick.held_frames.append((BRIDGE, cluster_frames.Take(session, pool, room)))
        for done, tickets in self._tickets.ended.items():
            if tickets:
                self._tick.held_frames.append((BRIDGE, cluster_frames.Settle(tickets, done)))
                self._tickets.ended[done] = []

    def borrow(self, lent: cluster_frames.JobsBorrowed) -> None:
        self._asked[lent.pool] = -1  # the bridge now waits to be told again
        box = self.own_box(lent.pool)
        for loan in lent.loans:
            batch = cluster_frames.unpack_batch(loan.body)
            if batch is None or len(batch.mail) != 1:
                self._tickets.ended[True].append(loan.ticket)
            elif box is None or not self._is_open(box):
                self._tickets.ended[False].append(loan.ticket)
            else:
                self._tickets.open.setdefault(batch.mail[0].id, []).append(loan.ticket)
                self._take(box, batch, loan.deliveries + batch.may_have_run)

    def _take(self, box: Mailbox, batch: PeerBatch, deliveries: int) -> None:
        messages, (envelope,), node = self._messages, batch.mail, batch.sender
        is_ours = node == self._cluster.node
        is_keyed = bool(envelope.headers and envelope.headers.keyed)
        is_known = not messages.journal.seen_ids.add(envelope.id) or is_keyed or is_ours
        if is_known and envelope.id not in self._pending:
            messages.journal.commit(self._tick.wall)  # what follows is read from the journal
            messages.find(envelope.id, messages.journal.lookup())
        if found := self._outbound.find(envelope.id, ANY_NODE):
            self._pending.state(envelope.id).waiters.append((BRIDGE + node, envelope.id))
            if failure := _why_not_again(box, envelope, deliveries):
                found[0].withdraw(found[1])
                return messages.dead_letter(found[1], failure)
            self._pending.state(envelope.id).is_lent = True
            return self._bring_home(*found, box)
        if is_known and (envelope.id in self._pending or self._has_ended(envelope, is_ours=is_ours)):
            return inbound.answer_repeats(messages, [envelope.id], node)
        if cluster_frames.is_overdue(envelope, 0, batch.wait_s, self._tick.wall) and not is_ours:
            refusal = Outcome(envelope.id, NO_REPLY, inbound.overdue(batch))
            self._outbound.next_batch(node).refusals.append(refusal)
            return self._tickets.note_told([refusal])
        inbound.make_local(envelope, node)
        envelope.recipient, envelope.headers = box.name, envelope.headers or Headers()
        envelope.headers.pooled = True
        if is_keyed:
            messages.journal.keep_outcome(envelope.id, None, envelope, self._tick.wall)
        if is_known and not messages.journal.dead_letter(envelope.id):
            self._pending.state(envelope.id).steps = messages.journal.steps(
                envelope.id
            )  # from an earlier loan
        inbound.take_in(messages, [envelope], node)
        if (failure := _why_not_again(box, envelope, deliveries)) and envelope.id in self._pending:
            box.withdraw(envelope)
            messages.dead_letter(envelope, failure)
        return None

    def _has_ended(self, envelope: Envelope, *, is_ours: bool) -> bool:
        """A failure does not count unless its dead letter is here, since this may be that letter's retry."""
        journal = self._messages.journal
        outcome = journal.kept_outcome(envelope.id, self._tick.wall) or journal.lookup().outcome(envelope.id)
        if outcome is None:
            return False
        return is_ours or outcome.failure is None or journal.dead_letter(envelope.id) is not None

    def _bring_home(self, remote_box: RemoteMailbox, envelope: Envelope, box: Mailbox) -> None:
        """Our own message keeps its one place in the journal. It is copied, as a lane may still list it."""
        remote_box.withdraw(envelope)
        self._mailboxes.mark_changed(remote_box)
        version = envelope.version or box.versions.get(envelope.kind, 0)
        at_home = msgspec.structs.replace(envelope, recipient=box.name, version=version)
        self._messages.route_one(at_home, box)

    def _give_back(self, box: Mailbox) -> None:
        """What has begun stays through a pause. At a stop our copy stays, and the next start ends it."""
        for envelope in [e for e in box if e.id in self._tickets.open]:
            if not self._tree.ending and self._has_begun(envelope):
                continue
            self._tickets.ended[False] += self._tickets.open.pop(envelope.id)
            if self._tree.ending:
                continue
            box.withdraw(envelope)
            if envelope.headers and envelope.headers.pooled:
                self.end_loan(envelope)
            else:
                self._send_out_again(envelope)

    def _has_begun(self, envelope: Envelope) -> bool:
        state = self._pending.find_state(envelope.id)
        return bool(state and (state.steps or (state.progress and state.progress.last_error is not None)))

    def _send_out_again(self, envelope: Envelope) -> None:
        away = msgspec.structs.replace(envelope, recipient=on_node(envelope.recipient, ANY_NODE))
        remote_box = self._mailboxes.box_for(away.recipient)
        assert isinstance(remote_box, RemoteMailbox)
        self._pending.add(away)
        self._tick.wall_timers.drop(("ttl", away.id))
        self._tick.steady_timers.drop(("retry", away.id))
        if self._pending.progress(away).queued_in:
            remote_box.put_away([away])
        else:
            remote_box.put(away)

    def end_loan(self, envelope: Envelope) -> None:
        """End our copy of a message that another node may get. Its sender is told nothing.

        Its steps stay in the journal until the next start, in case it is lent to us again.
        """
        messages, envelope.reply_to = self._messages, ""
        state = self._pending.state(envelope.id)
        state.waiters = [waiter for waiter in state.waiters if not waiter[0].startswith(BRIDGE)]
        state.steps = {}
        messages.end_unhandled(envelope, "cancelled", _RETURNED)
        if envelope.headers and envelope.headers.keyed:
            messages.journal.keep_outcome(envelope.id, None, envelope, self._tick.wall)


def _why_not_again(box: Mailbox, envelope: Envelope, deliveries: int) -> Failure | None:
    if deliveries > 1 and box.runs_once(envelope):
        text = "it may run only once, and a node took it and did not finish. Its outcome is unknown."
        return Failure("interrupted", text)
    return None
