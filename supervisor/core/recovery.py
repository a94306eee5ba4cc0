"""Before the first tick: put what the journal held back in its place, and boot the tree."""

from __future__ import annotations

from ...protocols.cluster_frames import BRIDGE
from ...protocols.envelope import DAMAGED, Envelope, Failure
from ...protocols.errors import StartFailed
from ..journal.snapshot import JournalSnapshot
from ..tree import Tree
from .mail import callers, streams
from .mail.cancellations import Cancellations
from .mail.ingress import Ingress
from .mail.messages import PAYLOAD_LOST, MessageTable
from .mail.pending import FINISHED_STEP
from .mail.remote_mailbox import RemoteMailbox
from .mail.retries import Retries
from .processes.children import ChildTable
from .processes.watches import Watches


class Recovery:
    def __init__(
        self,
        messages: MessageTable,
        tree: Tree,
        children: ChildTable,
        ingress: Ingress,
        watches: Watches,
        retries: Retries,
        cancellations: Cancellations,
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._journal = messages.journal
        self._tree = tree
        self._children = children
        self._ingress = ingress
        self._watches = watches
        self._retries = retries
        self._cancellations = cancellations

    def restore(self, saved: JournalSnapshot, recovering: bool) -> None:
        messages, children = self._messages, self._children
        messages.dead_letters, messages.events.last_event = saved.dead_letters, saved.last_event
        messages.versions.history = saved.versions
        for name in () if recovering else saved.standings:
            self._journal.save_standing(name, None)
        for name, _, _, owner in saved.children:
            if name in self._tree.dropped:
                self._journal.drop_added(name)
            elif owner:
                children.lend(name, owner)
        for at, request in saved.timers:
            messages.timers.schedule(request, at)
        children.apply_commands()
        if lack := children.lack_of_files(0):
            raise StartFailed(lack.text)
        for name in saved.paused.intersection(self._mailboxes.names):
            self._mailboxes[name].paused = True
        for name, watcher, kind in saved.watches:
            self._watches.watch(
                watcher, name, kind if self._mailboxes.box_for(watcher) else "", restoring=True
            )
        messages.timers.cancel_where(lambda request: not self._mailboxes.takes_mail(request.recipient))
        messages.rates.restore(saved.rates)
        self._restore_mail(saved, recovering)
        self._tick.steady_timers.set(
            "streams",
            self._tick.now + streams.RETURN_S,
            lambda: self._cancellations.leave_streams(
                lambda origin: origin not in self._ingress.senders and not origin.startswith(BRIDGE)
            ),
        )
        self._tree.boot(self._tick.now, recovering=recovering)
        for name, _, _, owner in saved.children:
            if owner and owner not in self._pending:
                self._pending.remove(owner)
                children.release(name, owner)
        if recovering:
            text = "The supervisor process died, and was replaced from the journal."
            messages.events.emit(
                "recovered", "", text, None, {"pending": len(self._journal.index.unfinished)}
            )

    def _restore_mail(self, saved: JournalSnapshot, recovering: bool) -> None:
        cancelled = set()
        for item in saved.mail:
            if isinstance(item, Envelope):
                if (progress := saved.progress.get(item.serial)) and progress.cancelled:
                    cancelled.add(item.id)
                self._restore_message(item, saved, recovering)
            elif self._mailboxes.takes_mail(item.recipient) and (
                box := self._mailboxes.box_for(item.recipient)
            ):
                box.put_spilled(item)
            else:
                for envelope in self._journal.fetch(item.serials):
                    self._restore_message(envelope, saved, recovering)
        for message_id in saved.steps:
            self._journal.drop_steps(message_id)  # its message was not durable
        self._pending.forget_calls()
        self._cancellations.restore_calls(cancelled)
        callers.resume_joins(self._messages)

    def _restore_message(self, envelope: Envelope, saved: JournalSnapshot, recovering: bool) -> None:
        messages, box = self._messages, self._mailboxes.box_for(envelope.recipient)
        if steps := saved.steps.pop(envelope.id, {}):
            self._pending.state(envelope.id).steps = steps
        if progress := saved.progress.get(envelope.serial):
            self._pending.state(envelope.id).progress, envelope.attempt = progress, progress.attempt
        envelope.version = envelope.version or messages.versions.when(
            envelope.recipient, envelope.kind, envelope.born_at
        )
        cluster = self._mailboxes.cluster
        is_cancelled = bool(progress and progress.cancelled)
        if cluster.name and (finished := steps.get(FINISHED_STEP)) and finished != DAMAGED:
            cluster.restore_finished(envelope, finished)
        elif is_cancelled and not (box and messages.must_conclude(box, envelope)):
            messages.finish_cancelled(envelope)
        elif progress and progress.started and not is_cancelled:
            text = "it may run only once, and the node ended while it did. Its outcome is unknown."
            messages.dead_letter(envelope, Failure("interrupted", text), envelope.attempt)
        elif not envelope.payload:
            messages.dead_letter(envelope, PAYLOAD_LOST)
        elif damaged := [name for name, value in steps.items() if value == DAMAGED]:
            text = f"its step {damaged[0]!r} in journal.db is damaged. A retry runs that step again."
            messages.dead_letter(envelope, Failure("damaged", text))
        elif cluster.name and envelope.headers and envelope.headers.pooled:
            cluster.restore_borrowed(envelope)
        elif box is None and not recovering and not (envelope.headers and envelope.headers.published):
            messages.dead_letter(
                envelope, Failure("actor_gone", f"{envelope.recipient!r} is no longer in the tree")
            )
        else:
            self._messages.timers.adopt_tick(envelope)
            messages.joins.adopt(envelope, steps)
            messages.route_one(envelope, box)
            if box and progress and envelope.id in self._pending and envelope.id not in box.aside:
                if isinstance(box, RemoteMailbox):
                    cluster.restore_sent(box, envelope, progress)
                else:
                    self._retries.wait_to_retry(box, envelope, progress)
