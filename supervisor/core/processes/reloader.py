"""Hot reload: try the new code beside the old, and only then change over.

1. Loading: a new fork server pins the code, and imports its libraries.
2. Rehearsal: in tree order, one process of each child starts from it. Any failure ends the reload here.
3. Change-over: the tree is replaced, and each old process is succeeded once its message is done.

A child that is new has no old process to wait for, so it serves from its rehearsal on.
"""

from __future__ import annotations

import itertools
import logging
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ....protocols import control_frames
from ....protocols.envelope import Failure
from ....protocols.errors import InvalidSpec
from ....protocols.spec_codec import decode_spec, reencode_spec
from ....protocols.specs import Child, Supervisor
from ....runtime.system.launch import needs_exec
from ...tree import Tree
from ..mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable
from .children import ChildTable, Respond
from .exits import ExitCause
from .process import Process
from .process_table import ProcessTable
from .slots import Slots
from .watches import Watches

MAX_WAITING = 100
STILL_WAIT_S = 120.0
_LEAST_BACKOFF_S = 0.5
_SLOW_S = 10.0
_GIVE_UP = "reload"


@dataclass
class ReloadState:
    root: Supervisor
    generation: int
    respond: Respond
    children: list[Child]
    """All that the new tree lists."""
    untried: deque[tuple[str, Child]]
    """By address, since a keyed child is tried on one of its keys as well."""
    new: list[Child]
    folder: str = ""
    """Where its code is loaded from, with links followed."""
    loaded: bool = False
    rehearsed: bool = False
    trying: Process | None = None
    probes: list[Process] = field(default_factory=list)
    decided: bool = False
    """It has changed over, or has been abandoned, and waits for processes to end and start."""
    failure: str | None = None
    leaving: list[Mailbox] = field(default_factory=list)
    """Mailboxes that the tree does not list, to be removed once it is decided and they have no process."""


class Reloader:
    def __init__(
        self,
        messages: MessageTable,
        process_table: ProcessTable,
        slots: Slots,
        children: ChildTable,
        watches: Watches,
        tree: Tree,
        read_tree: Callable[[], bytes | None],
    ) -> None:
        """`read_tree` gives the node's TOML file as it is now, encoded, or raises `InvalidSpec`."""
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._process_table = process_table
        self._slots = slots
        self._children = children
        self._tree = tree
        self._watches = watches
        self._read_tree = read_tree
        self.current: ReloadState | None = None
        self.waiting: deque[tuple[bytes | None, Respond]] = deque()
        self._lingering: list[ReloadState] = []
        """They have changed over and made way for the next, but wait for old handlers to end."""
        self._last_generation = 0

    @property
    def busy(self) -> bool:
        return bool(self.current or self.waiting or self._lingering)

    @property
    def generations(self) -> set[int]:
        """The fork servers that are needed."""
        needed = {
            self._process_table.generation,
            *(process.generation for process in self._messages.processes.all()),
        }
        return needed | {self.current.generation} if self.current and not self.current.decided else needed

    def request(self, tree: bytes | None, respond: Respond) -> None:
        if len(self.waiting) + len(self._lingering) >= MAX_WAITING:
            respond(Failure("reload_failed", f"{MAX_WAITING} reloads are waiting already. Try again later."))
            return
        self.waiting.append((tree, respond))
        self.advance()

    def advance(self) -> None:
        if reload := self.current:
            if self._tree.ending:
                self.abandon("the node is stopping.")
            if reload.loaded and not reload.decided:
                self._rehearse(reload)
            if reload.decided:
                self._conclude(reload)
        for done in [reload for reload in self._lingering if not self._older_than(reload)]:
            self._lingering.remove(done)
            self._finish(done)
        # If the tree fails to come up, the handle asks the next supervisor process.
        while self.waiting and not self.current and self._process_table.booted:
            tree, respond = self.waiting.popleft()
            try:
                self._begin(tree, respond)
            except InvalidSpec as error:
                self._answer(respond, _unchanged(str(error)))

    # Loading and rehearsal

    def _begin(self, encoded_spec: bytes | None, respond: Respond) -> None:
        if self._tree.ending:
            raise InvalidSpec("the node is stopping.")
        try:
            encoded_spec = encoded_spec or self._read_tree()
            root = decode_spec(encoded_spec) if encoded_spec else self._tree.root
            assert isinstance(root, Supervisor)
        except InvalidSpec:
            raise
        except Exception as error:
            raise InvalidSpec(f"the tree cannot be read: {error}") from None
        views = [view for view in self._tree.preview(root) if isinstance(view.spec, Child)]
        children = [view.spec for view in views if isinstance(view.spec, Child)]
        for child in children:
            if (box := self._mailboxes.get(child.name)) and box.spec.keyed != child.keyed:
                raise InvalidSpec(
                    f"child {child.name!r}: keyed cannot change in a reload. Give it a new name."
                )
        growth = sum(child._most_processes for child in children) - self._children.processes
        if lack := self._children.lack_of_files(len(children) + max(0, growth)):
            raise InvalidSpec(lack.text)
        self._last_generation += 1
        untried = deque((c.name, c) for c, view in zip(children, views, strict=True) if not view.is_stopped)
        new = [child for child in children if child.name not in self._mailboxes]
        self.current = ReloadState(root, self._last_generation, respond, children, untried, new)
        wait_s = max((child.start_timeout_s for child in children), default=60)
        self._give_up_after(wait_s, f"the code was still being imported after start_timeout_s={wait_s:g}.")

    def _give_up_after(self, wait_s: float, why: str) -> None:
        self._tick.steady_timers.set(_GIVE_UP, self._tick.now + wait_s, partial(self.abandon, why))

    def on_loaded(self, generation: int) -> None:
        if (reload := self.current) and reload.generation == generation and not reload.decided:
            reload.loaded = True
            self._tick.steady_timers.drop(_GIVE_UP)
            for child in reload.new:
                if child.name not in self._mailboxes:
                    reload.leaving.append(self._children.open_box(child, on_trial=True))

    def _rehearse(self, reload: ReloadState) -> None:
        while reload.trying is None or reload.trying.ready:
            if reload.trying:
                self._pass(reload, reload.trying)
            if reload.untried:
                self._try(reload, *reload.untried.popleft())
                continue
            if self._tree.still:
                self._change_over(reload)
            elif not reload.rehearsed:
                self._tree.slow_retries(_LEAST_BACKOFF_S)
                self._give_up_after(STILL_WAIT_S, "children kept starting and stopping. See the events.")
            reload.rehearsed = True
            return

    def _try(self, reload: ReloadState, name: str, child: Child) -> None:
        if box := self._mailboxes.box_for(name):  # else a helper, which has since left
            is_standby = box not in reload.leaving
            reload.trying = self._process_table.launch(
                box, spec=child, generation=reload.generation, is_standby=is_standby
            )
            if is_standby and not child.keyed:
                self._slots.standbys[box] = reload.trying

    def _pass(self, reload: ReloadState, process: Process) -> None:
        box, reload.trying = process.box, None
        if isinstance(box, KeyMailbox):
            self._process_table.kill(process, "dismissed")
        elif isinstance(box, KeyedMailbox):
            reload.probes.append(process)
            if not process.is_standby:  # it is new, and a later child may call it as it starts
                box.open, box.generation = True, reload.generation
                self._mailboxes.mark_changed(box)
                return
            # The probe ran no `__init__`, and read no state.
            known = box.last_started, self._messages.journal.last_key_with_state(box.name)
            reload.untried.extendleft((key, process.spec) for key in dict.fromkeys(known) if key)
            if not any(known):
                text = f"{box.name!r} has no key to try the new code on, so its __init__ was not run."
                self._tick.log(logging.WARNING, text, box.name)

    def on_exit(self, process: Process, cause: ExitCause) -> None:
        reload = self.current
        is_done = isinstance(process.box, KeyedMailbox) and process.ready
        if (
            reload
            and process.generation == reload.generation
            and not (is_done or process.kill_reason == "dismissed")
        ):
            if not process.ready:
                self.abandon(f"{process.box.name} failed to start: {cause.failure.report}")
            elif process.exit_reason and process.is_standby:
                self.abandon(f"{process.box.name} crashed as it waited: {cause.failure.report}")

    def on_failed_start(self, process: Process, error: str) -> None:
        reload = self.current
        is_ours = reload and any(child.name == process.box.name for child in reload.children)
        if reload and is_ours and reload.decided and process.generation == reload.generation:
            reload.failure = reload.failure or (
                f"The new code is in place, but {process.box.name} failed to start a second time, and its "
                f"supervisor now decides: {error}"
            )

    def abandon(self, why: str) -> None:
        """Does nothing once the reload is decided."""
        if (reload := self.current) and not reload.decided:
            reload.decided, reload.failure = True, _unchanged(why)
            if at_risk := [child.name for child in reload.children if needs_exec(child)]:
                names = ", ".join(at_risk[:10])
                reload.failure += f"\nBut each new process of these loads what is on disk: {names}."
            self._tree.slow_retries(0)
            self._tick.steady_timers.drop(_GIVE_UP)
            self._slots.standbys.clear()
            for box in reload.leaving:
                if isinstance(box, KeyedMailbox):
                    box.open = False
            for process in self._messages.processes.all():
                if process.generation == reload.generation:
                    self._process_table.kill(process, "dismissed")

    # Change-over

    def _change_over(self, reload: ReloadState) -> None:
        messages, now = self._messages, self._tick.now
        self._children.apply_commands()
        self._tick.steady_timers.drop(_GIVE_UP)
        starts = self._tree.replace(reload.root, now)
        reload.decided, self._process_table.generation, self._process_table.loaded = (
            True,
            reload.generation,
            True,
        )
        self._tick.to_host.append(control_frames.Reloaded(reencode_spec(reload.root)))
        messages.versions.loaded_at = self._tick.wall
        reload.leaving = self._children.follow_new_tree()
        for probe in reload.probes:
            self._process_table.adopt_schemas(probe)
        slots: dict[Mailbox, list[str]] = {}
        for start in starts:
            slots.setdefault(self._mailboxes[start.spec.name], []).append(start.process)
        self._slots.reassign(slots)
        self._tick.steady_timers.set(
            (_GIVE_UP, "slow"), now + _SLOW_S, partial(self._say_who_holds_it_up, reload)
        )

    def _older_than(self, reload: ReloadState) -> list[Process]:
        return [p for p in self._messages.processes.all() if p.generation < reload.generation]

    def _say_who_holds_it_up(self, reload: ReloadState) -> None:
        busy = (c for process in self._older_than(reload) for c in process.consumers.values() if c.in_flight)
        for consumer in itertools.islice(busy, 10):
            name, message = consumer.box.name, consumer.in_flight[0]
            text = f"The reload waits for {name!r} to finish {message.kind!r} {message.id}."
            self._messages.events.emit("reload_waiting", name, text, message.id, level=logging.WARNING)

    def _conclude(self, reload: ReloadState) -> None:
        process_table = self._process_table
        for box in [box for box in reload.leaving if not self._messages.processes.under(box)]:
            reload.leaving.remove(box)
            if reload.generation == process_table.generation and not box.is_stopped:
                self._watches.on_down(box.name, "stopped", None)
            self._children.close_box(box)
        has_changed_over = reload.generation == process_table.generation
        own = [
            process for process in self._messages.processes.all() if process.generation == reload.generation
        ]
        if has_changed_over:
            is_settling = not reload.failure and any(process.slot and not process.ready for process in own)
            is_lingering = bool(self._older_than(reload))
        else:
            is_settling, is_lingering = bool(own), False
        if reload.leaving or is_settling or (is_lingering and not self.waiting):
            return
        for standby in self._slots.standbys.values():  # its slot, if it has one, gets another
            process_table.kill(standby, "dismissed")
        self._slots.standbys.clear()
        self.current = None
        if is_lingering:
            self._lingering.append(reload)
        else:
            self._finish(reload)

    def _finish(self, reload: ReloadState) -> None:
        cut_short = "The node began to stop during the reload." if self._tree.ending else None
        self._answer(reload.respond, reload.failure or cut_short, reload.folder)

    def _answer(self, respond: Respond, failure: str | None, folder: str = "") -> None:
        if failure:
            self._messages.events.emit(
                "reload_failed", "", control_frames.wire_text(failure), level=logging.ERROR
            )
        else:
            text = f"Every actor now runs the new code{f', from {folder}' if folder else ''}."
            self._messages.events.emit("reloaded", "", text, None, {"folder": folder})
        respond(Failure("reload_failed", control_frames.wire_text(failure)) if failure else None)


def _unchanged(why: str) -> str:
    return f"Nothing was reloaded, and the old code still serves: {why}"
