"""The listed children: their mailboxes, their place in the journal, their helpers and their watchers."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable
from functools import partial

from ...protocols import frames, pipes
from ...protocols.envelope import Failure
from ...protocols.errors import InvalidSpec
from ...protocols.records import Down
from ...protocols.sealed import reseal, unseal
from ...protocols.specs import Child, Spec, Supervisor
from .. import tree as commands
from ..tree import Tree
from .crew import Crew
from .intake import Intake
from .mailbox import Mailbox
from .office import Office, stopped
from .timers import Timers

Respond = Callable[[Failure | None], None]

_SPARE_FILES = 96
_FILES_PER_ACTOR = 4
_FILES_PER_HANDLE = 3


class Roster:
    def __init__(
        self, office: Office, intake: Intake, crew: Crew, timers: Timers, tree: Tree, open_files: int
    ) -> None:
        self._office = office
        self._turn = office.turn
        self._journal = office.journal
        self._crew = crew
        self._timers = timers
        self._tree = tree
        self._open_files = open_files
        self._intake = intake
        self.ended: commands.Ended | None = None
        self._watchers: dict[str, dict[str, str]] = {}
        self._owners: dict[str, set[str]] = {}
        """For each helper, the messages that it lasts for."""
        self._leaving: dict[str, list[Callable[[], None]]] = {}
        """Helpers that are being removed, with the requests that wait to use their names."""
        self._replicas = 0

    def obey(self) -> None:
        """Carry out what the tree has asked for, and what it asks for in turn."""
        while asked := self._tree.take():
            for command in asked:
                self._obey(command)

    def _obey(self, command: commands.Command) -> None:
        match command:
            case commands.Start():
                self._crew.start(command.process, command.spec.name)
            case commands.Stop():
                self._crew.stop(command.process)
            case commands.Changed():
                self._refresh(command.name)
            case commands.Listed():
                self._list(command.spec, command.parent, command.added)
            case commands.Unlisted():
                self._unlist(command.name)
            case commands.Standing():
                self._journal.save_standing(command.name, command.standing)
            case commands.Happened():
                level = logging.ERROR if command.kind in ("escalated", "start_failed") else logging.INFO
                text = command.text
                if command.kind == "restarted":
                    text = f"{command.name!r} is restarted" + (
                        f" after: {text.splitlines()[0]}" if text else "."
                    )
                self._office.feed.announce(command.kind, command.name, text, level=level)
            case commands.Done() if callable(command.token):
                command.token(Failure(command.reason, command.text) if command.reason else None)
            case commands.Up():
                self._crew.booted = True
                self._turn.notes.append(pipes.Up())
            case commands.Ended():
                self.ended = command

    def _list(self, spec: Spec, parent: str | None, added: bool) -> None:
        if added and parent:
            owner = next(iter(self._owners.get(spec.name, ())), "")
            self._journal.save_child(spec.name, parent, reseal(spec), owner)
        if isinstance(spec, Child):
            box = self._office.boxes[spec.name] = Mailbox(spec, self._office.fetch)
            self._replicas += spec.replicas
            if spec.subscribe:
                self._office.subscribers[spec.name] = box
            self._refresh(spec.name)
            self._intake.correct_room(box)

    def _refresh(self, name: str) -> None:
        box, view = self._office.boxes.get(name), self._tree.view(name)
        if box and view and box.halted != view.halted:
            box.halted = view.halted
            if box.halted:
                self._office.empty(box, stopped(box), only_calls=True)

    def _unlist(self, name: str) -> None:
        office = self._office
        office.subscribers.pop(name, None)
        if box := office.boxes.pop(name, None):
            self._replicas -= box.spec.replicas
            office.empty(box, Failure("actor_gone", f"{name!r} left its supervisor's list"))
            office.changed[box] = None  # so that whoever waits for its room hears
        self._timers.cancel_all_to(name)
        self._journal.forget_child(name)
        office.versions.history.pop(name, None)
        self._owners.pop(name, None)
        self._watchers.pop(name, None)
        for watchers in self._watchers.values():
            watchers.pop(name, None)

    # Adding children

    def refusal(self, supervisor: str, spec: Spec) -> Failure | None:
        """Why this child cannot be added, apart from its name and its supervisor's state."""
        view = self._tree.view(supervisor)
        if view and isinstance(view.spec, Supervisor):
            try:
                view.spec.check_child(spec)
            except InvalidSpec as error:
                return Failure("invalid_spec", str(error))
        specs = spec.walk() if isinstance(spec, Supervisor) else [spec]
        return self.lack_of_files(sum(found.replicas for found in specs if isinstance(found, Child)))

    def lack_of_files(self, more: int) -> Failure | None:
        # ZeroMQ aborts the process if it runs out while accepting, so stay well clear.
        needed = (
            _SPARE_FILES
            + _FILES_PER_ACTOR * (self._replicas + more)
            + _FILES_PER_HANDLE * len(self._intake.senders)
        )
        if needed <= self._open_files:
            return None
        return Failure(
            "start_failed",
            f"{self._replicas + more:,} actors need about {needed:,} file descriptors, and the limit is "
            f"{self._open_files:,}. Raise the hard limit (`ulimit -Hn`), or run fewer.",
        )

    def spawn(self, by: Mailbox, request: frames.Spawn, respond: Respond) -> None:
        """Add a child for an actor. This never waits for it to start, since its mail can."""
        try:
            spec, spawner = unseal(request.spec), self._tree.view(by.name)
        except Exception as error:
            return respond(Failure("invalid_spec", f"The spec cannot be read: {error}"))
        if request.mode == "helper" and request.owner_id not in self._office.pending:
            return respond(Failure("not_found", "The message that wanted this helper has ended."))
        supervisor = request.supervisor or (spawner and spawner.parent) or ""
        if spec.name in self._leaving:
            return self._leaving[spec.name].append(partial(self.spawn, by, request, respond))
        if listed := self._tree.view(spec.name):
            if listed.spec != spec:
                reason = "already_present" if listed.halted else "already_started"
                return respond(
                    Failure(reason, f"A different child is named {spec.name!r}. Choose another name.")
                )
            if spec.name in self._owners and request.mode == "helper":
                self.lend(spec.name, request.owner_id)
            return respond(None)
        parent = self._tree.view(supervisor)
        if not (parent and isinstance(parent.spec, Supervisor)):
            return respond(Failure("not_found", f"No supervisor is named {supervisor!r}."))
        if (refusal := self.refusal(supervisor, spec)) or request.mode == "check":
            return respond(refusal)
        if request.mode == "helper":
            self.lend(spec.name, request.owner_id)
        errors: list[Failure | None] = []
        self._tree.start_child(errors.append, supervisor, spec, self._turn.now)
        self.obey()
        if self._tree.view(spec.name) is None:
            self._owners.pop(spec.name, None)
        return respond(next(iter(errors), None))

    def lend(self, helper: str, message_id: str) -> None:
        """Keep a helper until this message ends."""
        owners = self._owners.setdefault(helper, set())
        if message_id not in owners:
            owners.add(message_id)
            self._office.case(message_id).afterwards.append(partial(self.release, helper, message_id))

    def release(self, helper: str, message_id: str) -> None:
        owners = self._owners.get(helper)
        if owners is None or message_id not in owners:
            return
        owners.remove(message_id)
        if not owners:
            self.remove(helper)

    def remove(self, helper: str) -> None:
        def then(_: Failure | None) -> None:
            for request in self._leaving.pop(helper, ()):
                request()

        self._leaving.setdefault(helper, [])
        self._tree.remove_child(then, helper, self._turn.now)

    def apply_effect(self, by: Mailbox, effect: frames.Effect) -> None:
        """Carry out what a handler asked for, as part of its commit."""

        def report(error: Failure | None) -> None:
            if error:
                text = f"{by.name!r} could not spawn a child: {error.text}"
                self._office.feed.announce("spawn_failed", by.name, text, level=logging.ERROR)

        if isinstance(effect, frames.Spawn):
            self.spawn(by, effect, report)
        elif isinstance(effect, frames.Wake):
            self._office.parking.wake(effect.signal)
        else:
            self.watch(by.name, effect.name, effect.kind)

    # Watching

    def watch(self, watcher: str, name: str, kind: str, *, restoring: bool = False) -> None:
        box, watchers = self._office.boxes.get(name), self._watchers.get(name, {})
        if watchers.get(watcher, "") == kind:
            return
        if box:
            self._watchers[name] = {w: k for w, k in (watchers | {watcher: kind}).items() if k}
        self._journal.save_watch(name, watcher, kind if box else "")
        if kind and not restoring and (box is None or (box.halted and not box.processes)):
            self._notify({watcher: kind}, Down(name, "stopped" if box else "unknown_actor"))

    def on_down(self, name: str, reason: str, error: str | None) -> None:
        self._notify(self._watchers.get(name, {}), Down(name, reason, error))

    def _notify(self, watchers: dict[str, str], down: Down) -> None:
        for watcher, kind in list(watchers.items()):
            if watcher != down.name:
                self._office.post(
                    [self._office.compose(watcher, kind, frames.pack(dataclasses.asdict(down)))]
                )
