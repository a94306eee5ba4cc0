"""The listed children: their mailboxes, their place in the journal, and those that actors add."""

from __future__ import annotations

import dataclasses
import itertools
import logging
from collections.abc import Callable, Iterator
from functools import partial

from ....protocols import control_frames, frames
from ....protocols.addresses import child_of
from ....protocols.envelope import Failure
from ....protocols.errors import InvalidSpec
from ....protocols.spec_codec import decode_spec, reencode_spec
from ....protocols.specs import Child, Spec, Supervisor
from ... import tree as commands
from ...tree import Tree
from ..mail.ingress import Ingress
from ..mail.keyed_mailbox import KeyedMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable, stopped
from ..mail.retries import Retries
from .process_table import ProcessTable
from .slots import Slots
from .watches import Watches

Respond = Callable[[Failure | None], None]

_SPARE_FILES = 96
_FILES_PER_ACTOR = 6
_FILES_PER_HANDLE = 3


class ChildTable:
    def __init__(
        self,
        messages: MessageTable,
        ingress: Ingress,
        retries: Retries,
        process_table: ProcessTable,
        slots: Slots,
        watches: Watches,
        tree: Tree,
        open_files: int,
    ) -> None:
        self._messages = messages
        self._pending = messages.pending
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._journal = messages.journal
        self._process_table = process_table
        self._slots = slots
        self._tree = tree
        self._open_files = open_files
        self._ingress = ingress
        self._retries = retries
        self.ended: commands.Ended | None = None
        self._watches = watches
        self._owners: dict[str, set[str]] = {}
        """For each helper, the messages that it lasts for."""
        self._leaving: dict[str, list[Callable[[], None]]] = {}
        """Helpers that are being removed, with the requests that wait to use their names."""
        self.processes = 0
        """The most that the listed children can have."""

    def apply_commands(self) -> None:
        """Carry out what the tree has asked for, and what it asks for in turn."""
        while asked := self._tree.take():
            for command in asked:
                self._apply(command)

    def _apply(self, command: commands.Command) -> None:
        match command:
            case commands.StartProcess():
                self._slots.start(command.process, command.spec.name)
            case commands.StopProcess():
                self._slots.stop(command.process)
            case commands.Changed():
                self._refresh(command.name)
            case commands.Listed():
                self._list(command.spec, command.parent, command.added)
            case commands.Unlisted():
                self._unlist(command.name)
            case commands.SaveStanding():
                self._journal.save_standing(command.name, command.standing)
            case commands.TreeEvent():
                level = logging.ERROR if command.kind in ("escalated", "start_failed") else logging.INFO
                text = command.text
                if command.kind == "restarted":
                    text = f"{command.name!r} is restarted" + (
                        f" after: {text.splitlines()[0]}" if text else "."
                    )
                self._messages.events.emit(command.kind, command.name, text, level=level)
            case commands.Done() if callable(command.token):
                command.token(Failure(command.reason, command.text) if command.reason else None)
            case commands.Booted():
                self._process_table.booted = True
                self._tick.to_host.append(control_frames.Up())
            case commands.Ended():
                self.ended = command

    def _list(self, spec: Spec, parent: str | None, added: bool) -> None:
        if added and parent:
            owner = next(iter(self._owners.get(spec.name, ())), "")
            self._journal.save_child(spec.name, parent, reencode_spec(spec), owner)
        if isinstance(spec, Child):
            self.open_box(spec)

    def open_box(self, spec: Child, *, on_trial: bool = False) -> Mailbox:
        box = (KeyedMailbox if spec.keyed else Mailbox)(spec, self._messages.fetch)
        self._mailboxes.add(box)
        self.processes += spec._most_processes
        if not on_trial:
            self._mailboxes.subscribe(box)
            self._messages.timers.follow(spec)
        self._refresh(spec.name)
        self._ingress.correct_room(box)
        return box

    def _refresh(self, name: str) -> None:
        child, view = self._mailboxes.get(name), self._tree.view(name)
        if child and view and child.is_stopped != view.is_stopped:
            for box in child.members:
                box.is_stopped = view.is_stopped
                if box.is_stopped:
                    self._messages.empty(box, stopped(box), only_calls=True)

    def close_box(self, child: Mailbox) -> None:
        messages, name = self._messages, child.name
        self._mailboxes.unsubscribe(child)
        self.processes -= child.spec._most_processes
        messages.rates.forget(child)
        members = list(child.members)
        for box in members:
            self._mailboxes.remove(box)
        if isinstance(child, KeyedMailbox):
            child.clear()
        why = f"{name!r} left its supervisor's list"
        if child.start_failure:
            why = f"{name!r} failed to start, and left its supervisor's list: {child.start_failure}"
            self._mailboxes.note_failed_start(name, why)
        for box in members:
            messages.empty(box, Failure("actor_gone", why))
            self._mailboxes.mark_changed(box)  # so that whoever waits for its room hears
        self._forget(name)

    def _unlist(self, name: str) -> None:
        if box := self._mailboxes.get(name):
            self.close_box(box)
        else:
            self._forget(name)

    def _forget(self, name: str) -> None:
        self._messages.timers.cancel_where(lambda request: child_of(request.recipient) == name)
        self._journal.forget_child(name)
        self._messages.versions.history.pop(name, None)
        self._owners.pop(name, None)
        self._watches.forget(lambda address: child_of(address) == name)

    def forget_error(self, name: str) -> None:
        if box := self._mailboxes.get(name):
            box.last_error = None
        self._tree.forget_error(name)

    def follow_new_tree(self) -> list[Mailbox]:
        """Give each mailbox its new spec. Returns those that are no longer listed, which are still open."""
        unlisted = []
        for name in self._tree.dropped:
            self._journal.drop_added(name)
            self._owners.pop(name, None)
        for child in [box for box in self._mailboxes.local if box is box.child]:
            view = self._tree.view(child.name)
            self._mailboxes.unsubscribe(child)
            if view and isinstance(view.spec, Child):
                self._respec(child, view.spec)
            else:
                unlisted.append(child)
        for view in self._tree.views():
            if isinstance(view.spec, Child) and view.spec.name not in self._mailboxes:
                self.open_box(view.spec)
        return unlisted

    def _respec(self, child: Mailbox, spec: Child) -> None:
        self.processes += spec._most_processes - child.spec._most_processes
        encoded_spec = reencode_spec(spec)
        for box in child.members:
            if spec.durable and not box.durable and box.state is not None:
                self._journal.save_state(box.name, box.state)
            if box.is_stopped:
                box.versions = {}  # what is sent from now on is for code that has yet to state them
            box.take_spec(spec, encoded_spec)
            box.window = 1
            self._retries.note_success(box)  # the new code may mend what failed
            self._mailboxes.mark_changed(box)
        self._messages.rates.follow_spec(child)
        self._messages.timers.follow(spec)
        self._mailboxes.subscribe(child)
        self._refresh(spec.name)
        self._ingress.correct_room(child)

    # Adding children

    def refusal(self, supervisor: str, spec: Spec) -> Failure | None:
        """Why this child cannot be added, apart from its name and its supervisor's state."""
        view = self._tree.view(supervisor)
        if view and isinstance(view.spec, Supervisor):
            try:
                view.spec._check_child(spec)
            except InvalidSpec as error:
                return Failure("invalid_spec", str(error))
        specs = list(spec.walk()) if isinstance(spec, Supervisor) else [spec]
        for found in specs:
            if found.name in self._mailboxes and self._tree.view(found.name) is None:
                return Failure(
                    "already_present", f"A reload is adding or removing {found.name!r}. Wait for it."
                )
        return self.lack_of_files(sum(found._most_processes for found in specs if isinstance(found, Child)))

    def lack_of_files(self, more: int) -> Failure | None:
        # ZeroMQ aborts the process if it runs out while accepting, so stay well clear.
        needed = (
            _SPARE_FILES
            + _FILES_PER_ACTOR * (self.processes + more)
            + _FILES_PER_HANDLE * len(self._ingress.senders)
        )
        if needed <= self._open_files:
            return None
        return Failure(
            "start_failed",
            f"{self.processes + more:,} actors need about {needed:,} file descriptors, and the limit is "
            f"{self._open_files:,}. Raise the hard limit (`ulimit -Hn`), or run fewer.",
        )

    @property
    def max_handles(self) -> int:
        return (
            max(0, self._open_files - _SPARE_FILES - _FILES_PER_ACTOR * self.processes) // _FILES_PER_HANDLE
        )

    def spawn(self, by: Mailbox, request: frames.Spawn, respond: Respond) -> None:
        """Add a child for an actor. This never waits for it to start, since its mail can."""
        try:
            spec, spawner = decode_spec(request.spec), self._tree.view(by.child.name)
        except Exception as error:
            return respond(Failure("invalid_spec", f"The spec cannot be read: {error}"))
        if request.mode == "helper" and request.owner_id not in self._pending:
            return respond(Failure("not_found", "The message that wanted this helper has ended."))
        supervisor = request.supervisor or (spawner and spawner.parent) or self._tree.root.name
        if spec.name in self._leaving:
            return self._leaving[spec.name].append(partial(self.spawn, by, request, respond))
        if listed := self._tree.view(spec.name):
            if not _is_same(listed.spec, spec):
                reason = "already_present" if listed.is_stopped else "already_started"
                return respond(
                    Failure(reason, f"A different child is named {spec.name!r}. Choose another name.")
                )
            if spec.name in self._owners and request.mode == "helper":
                self._lend_to(by, spec.name, request.owner_id)
            return respond(None)
        parent = self._tree.view(supervisor)
        if not (parent and isinstance(parent.spec, Supervisor)):
            return respond(Failure("not_found", f"No supervisor is named {supervisor!r}."))
        if (refusal := self.refusal(supervisor, spec)) or request.mode == "check":
            return respond(refusal)
        if request.mode == "helper":
            self._lend_to(by, spec.name, request.owner_id)
        errors: list[Failure | None] = []
        self._tree.start_child(errors.append, supervisor, spec, self._tick.now)
        self.apply_commands()
        if self._tree.view(spec.name) is None:
            self._owners.pop(spec.name, None)
        return respond(next(iter(errors), None))

    @property
    def helpers(self) -> set[str]:
        return set(self._owners)

    def _lend_to(self, by: Mailbox, helper: str, message_id: str) -> None:
        """Whose it was is kept for longer, since its records and its workspace go if that key is erased."""
        if message_id not in self._owners.get(helper, ()):
            is_helper = by.child.name in self._owners
            self._journal.save_helper(helper, by.child.name if is_helper else by.name, is_inherited=is_helper)
        self.lend(helper, message_id)

    def lend(self, helper: str, message_id: str) -> None:
        """Keep a helper until this message ends."""
        owners = self._owners.setdefault(helper, set())
        if message_id not in owners:
            owners.add(message_id)
            self._pending.state(message_id).afterwards.append(partial(self.release, helper, message_id))

    def release(self, helper: str, message_id: str) -> None:
        owners = self._owners.get(helper)
        if owners is None or message_id not in owners:
            return
        owners.remove(message_id)
        if owners:
            return
        if any(self._binding_mail(helper)):  # after the cancellations that are on the timer queue
            self._tick.steady_timers.set(
                ("release", helper), self._tick.now, partial(self._remove_once_concluded, helper)
            )
        else:
            self.remove(helper)

    def _binding_mail(self, helper: str) -> Iterator[str]:
        """Its mail that would be half done, if it were cancelled and the helper then ended."""
        child = self._mailboxes.get(helper)
        for box in child.members if child else ():
            for envelope in itertools.chain(box, self._messages.processes.held(box)):
                state = self._pending.find_state(envelope.id)
                if state and (state.unfinished_step or frames.BINDING_STEP in state.steps):
                    yield envelope.id

    def _remove_once_concluded(self, helper: str) -> None:
        for message_id in list(self._binding_mail(helper)):
            if self._pending.state(message_id).cancelled:
                self.lend(helper, message_id)
        if self._owners.get(helper) == set():
            self.remove(helper)

    def remove(self, helper: str) -> None:
        def then(_: Failure | None) -> None:
            for request in self._leaving.pop(helper, ()):
                request()

        self._leaving.setdefault(helper, [])
        self._tree.remove_child(then, helper, self._tick.now)

    def apply_effect(self, by: Mailbox, effect: frames.Effect) -> None:
        """Carry out what a handler asked for, as part of its commit."""

        def report(error: Failure | None) -> None:
            if error:
                text = f"{by.name!r} could not spawn a child: {error.text}"
                self._messages.events.emit("spawn_failed", by.name, text, level=logging.ERROR)

        if isinstance(effect, frames.Spawn):
            self.spawn(by, effect, report)
        elif isinstance(effect, frames.Wake):
            self._messages.parking.wake(effect.signal)
        elif isinstance(effect, frames.EndConversation):
            self._journal.end_conversation(by.name)
        else:
            self._watches.watch(by.name, effect.name, effect.kind)


def _is_same(listed: Spec, spec: Spec) -> bool:
    """A setting that `spec` leaves to the node matches any, since a stored spec may have an older default."""
    if isinstance(listed, Child) and isinstance(spec, Child) and spec.retry_backoff_s is None:
        listed = dataclasses.replace(listed, retry_backoff_s=None)
    elif isinstance(listed, Supervisor) and isinstance(spec, Supervisor):
        if len(listed.children) != len(spec.children) or not all(
            map(_is_same, listed.children, spec.children)
        ):
            return False
        limit = spec.max_restarts if spec.max_restarts == "auto" else listed.max_restarts
        listed = dataclasses.replace(listed, children=spec.children, max_restarts=limit)
    return listed == spec
