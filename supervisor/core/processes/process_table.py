"""The actor processes: starting, watching, killing, and hearing how they ended."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Callable

from ....protocols import control_frames, frames
from ....protocols.envelope import Envelope, Failure
from ....protocols.spec_codec import reencode_spec
from ....protocols.specs import Child
from ...tree import Exit, Tree
from ..events import stems_from_event
from ..mail.keyed_mailbox import KeyedMailbox, KeyMailbox
from ..mail.mailbox import Mailbox
from ..mail.messages import MessageTable
from ..mail.retries import Retries
from ..sandbox_filter import SandboxFilter
from .exits import ExitCause, classify_exit
from .process import CRASH_GRACE_S, KillReason, Process, diagnose, needs_probe
from .stacks import Stacks

SWEEP_S = 0.05
IDLE_SWEEP_S = 0.2
FORK_SERVER_PATIENCE_S = 5.0
HURRIED_STOP_S = 1.0


def _is_busy(process: Process) -> bool:
    return bool(process.held) or not process.serving or process.frozen_at is not None


def _sealed(process: Process) -> bytes:
    return process.box.sealed if process.spec is process.box.spec else reencode_spec(process.spec)


class ProcessTable:
    def __init__(self, messages: MessageTable, attempts: Retries, tree: Tree) -> None:
        self._messages = messages
        self._turn = messages.turn
        self._retries = attempts
        self._tree = tree
        self.guard = SandboxFilter(messages)
        self.stacks = Stacks(messages.turn)
        self.processes: dict[str, Process] = {}
        self.on_down: Callable[[str, str, str | None], None]
        self.on_ready: Callable[[Process], None]
        self.on_exit: Callable[[Process, ExitCause], None]
        self.on_loaded: Callable[[int], None]
        self.generation = 0
        """Of the fork server that makes new processes. Each reload brings another."""
        self._serials = itertools.count(1)
        self.state_dir = b""
        self.loaded = False
        """The fork server has pinned the user's code, and imported its libraries."""
        self.stuck: set[int] = set()
        """The generations whose fork servers do not answer."""
        self.booted = False
        self._server_heard_at: dict[int, float] = {}
        self._stop_all_by: float | None = None
        self.sweep_at = self._full_sweep_at = 0.0

    # Orders

    def launch(
        self,
        box: Mailbox,
        process_id: str | None = None,
        *,
        spec: Child | None = None,
        generation: int | None = None,
        aside: bool = False,
    ) -> Process:
        process = Process(process_id or f"px{next(self._serials)}", box, spec or box.spec, self._turn.now)
        process.generation, process.aside = self.generation if generation is None else generation, aside
        self.processes[process.id] = process
        if not aside:
            box.processes.append(process)
        self._turn.to_forkserver.append(
            control_frames.Fork(process.id, _sealed(process), box.name, self.state_dir)
        )
        return process

    def promote(self, process: Process) -> None:
        process.aside = False
        process.box.processes.append(process)
        self._serve(process)

    def stop(self, process: Process) -> None:
        process.serving = False
        process.stop_by = min(self._turn.now + process.spec.shutdown_s, self._stop_all_by or float("inf"))
        if process.ready and process.stop_by > self._turn.now:
            self._turn.frames.append((process.id, frames.Stop()))
        else:
            self.kill(process, "shutdown")

    def drain(self, process: Process) -> None:
        """Stop it between messages. Its `shutdown_s` begins only then."""
        if not (process.draining or process.is_ending):
            process.draining, process.serving = True, False
            if process.held:
                self._turn.frames.append((process.id, frames.Stop()))
            elif process.stop_by is None:
                self.stop(process)

    def shorten_shutdown(self) -> None:
        """The host is dead, so nobody is left to wait for a slow stop."""
        self._stop_all_by = self._turn.now + HURRIED_STOP_S
        for process in self.processes.values():
            if process.stop_by is not None:
                process.stop_by = min(process.stop_by, self._stop_all_by)
            if process.exit_by is not None:
                process.exit_by = min(process.exit_by, self._stop_all_by)

    def kill(self, process: Process, order: KillReason) -> None:
        if process.order is None:
            process.order, process.ordered_at, process.serving = order, self._turn.now, False
            process.awaited_reader = bool(process.held) and self._messages.streams.is_waiting(process.held[0])
            wants_stack = order in ("start", "overdue", "silent") or (order == "shutdown" and process.ready)
            self._turn.to_forkserver.append(control_frames.Kill(process.id, wants_stack))

    # What processes say

    def greet(self, process: Process) -> None:
        box = process.box
        if box.forgets_state and not process.aside:
            box.state, box.forgets_state = None, False
            self._messages.journal.save_state(box.name, None)
        elif box.state is None and box.child.was_durable:
            box.state = self._messages.journal.state(box.name)
        process.began_with = box.state
        self._turn.held.append(
            (process.id, frames.Init(_sealed(process), box.state, self.state_dir, box.name))
        )

    def welcome(self, process: Process, ready: frames.Ready) -> None:
        if process.ready or process.order:
            return
        process.ready, process.report = True, ready
        if not process.aside:
            self._serve(process)
            self.on_ready(process)

    def _serve(self, process: Process) -> None:
        box = process.box
        self.adopt_schemas(process)
        process.serving, box.start_failure = not isinstance(box, KeyedMailbox), ""
        process.serving_since, self._messages.changed[box] = self._turn.now, None
        if isinstance(box, KeyMailbox):  # its waking is no news
            box.keyed_box.last_started = box.name
        else:
            details: dict[str, object] = {"pid": process.pid if process.serving else None}
            self._messages.events.emit("started", box.name, f"{box.name!r} started.", None, details)

    def adopt_schemas(self, process: Process) -> None:
        assert process.report
        for box in process.box.members:
            box.versions = process.report.versions
        process.box.batches, process.box.gathered_since = process.report.batches, None
        self._messages.versions.note(process.box.child.name, process.report.versions)

    def on_exiting(self, process: Process, failure: Failure | None) -> None:
        process.quit = bool(failure and failure.reason == "normal")
        process.exit_reason, process.serving = None if process.quit else failure, False
        exit_by = self._turn.now + (CRASH_GRACE_S if process.exit_reason else process.spec.shutdown_s)
        process.exit_by = min(at for at in (exit_by, process.stop_by, self._stop_all_by) if at is not None)

    # What the fork server says

    def hear(self, note: control_frames.FromForkServer) -> None:
        if isinstance(note, control_frames.Loaded):
            in_use = {process.generation for process in self.processes.values()}
            self._server_heard_at = {old: at for old, at in self._server_heard_at.items() if old in in_use}
            self._server_heard_at[note.generation] = self._turn.now
            self.loaded = self.loaded or note.generation == self.generation
            self.on_loaded(note.generation)
        elif process := self.processes.get(note.process):
            self._server_heard_at[process.generation] = self._turn.now
            match note:
                case control_frames.Deferred():
                    process.deferred = True
                case control_frames.Forked():
                    process.pid = note.pid
                    if process.deferred:  # it has its own import still to do
                        process.made_at = self._turn.now
                case control_frames.Frozen():
                    process.frozen_at = self._turn.now if note.frozen else None
                    process.heard_at = self._turn.now
                case control_frames.Idle():
                    is_silent = self._turn.now - process.heard_at >= process.spec.heartbeat_timeout_s
                    process.idle_probes += is_silent
                case control_frames.Dumped():
                    self.stacks.hear(process, note.stack, note.problem)
                case control_frames.Exited():
                    self._bury(process, classify_exit(process, note), note.code)

    def lose_fork_server(self, generation: int | None = None) -> None:
        """Call it once every process that it made is dead."""
        generation = self.generation if generation is None else generation
        lost = {key: process for key, process in self.processes.items() if process.generation == generation}
        self._turn.to_forkserver[:] = [
            order for order in self._turn.to_forkserver if getattr(order, "process", "") not in lost
        ]
        self.stuck.discard(generation)
        if generation == self.generation:
            self.loaded = False
            if not self._tree.ending:
                text = "The fork server died. It is being replaced, and its actors with it."
                self._messages.events.emit("fork_server_lost", "", text, level=logging.WARNING)
        for process in lost.values():
            self._bury(process, classify_exit(process, None), None)

    def _bury(self, process: Process, verdict: ExitCause, code: int | None) -> None:
        box, failure = process.box, verdict.failure
        del self.processes[process.id]
        self.guard.forget(process)
        self.stacks.hear(process)
        if process.aside:
            self.on_exit(process, verdict)
            return
        box.processes.remove(process)
        if not process.ready and verdict.how is Exit.CRASHED and process.stop_by is None:
            box.start_failure = failure.summary
        is_routine = isinstance(box, KeyedMailbox) or (process.draining and not process.quit)
        culprit = None if verdict.culprit is None else process.held[verdict.culprit]
        was_stopped = process.stop_by is not None
        crashed = verdict.how in (Exit.CRASHED, Exit.MESSAGE) and not (was_stopped and not process.ready)
        box.mutes_events = box.mutes_events or bool(culprit and stems_from_event(culprit))
        killed = process.order == "shutdown" and process.spec.shutdown_s > 0
        if crashed:
            self._report_crash(process, failure, culprit, code)
        elif process.ready and verdict.how is Exit.NORMAL and (killed or not is_routine):
            text = f"{box.name!r} was killed: {failure.text}" if killed else f"{box.name!r} stopped."
            details: dict[str, object] = {
                "pid": process.pid,
                "traceback": failure.traceback if killed else "",
            }
            self._messages.events.emit(
                "stopped", box.name, text, None, details, level=logging.WARNING if killed else logging.INFO
            )
        self._retries.after_death(process, verdict, node_is_stopping=self._tree.ending)
        is_news = crashed or not (is_routine or verdict.how in (Exit.LOST, Exit.REPLACED))
        if process.ready and is_news and not self._tree.ending:
            reason = "crashed" if crashed else "stopped" if was_stopped else "normal"
            self.on_down(box.name, reason, failure.report if crashed else None)
        self.on_exit(process, verdict)

    def _report_crash(
        self, process: Process, failure: Failure, culprit: Envelope | None, code: int | None
    ) -> None:
        name, limit = process.box.name, process.spec.max_attempts
        doing = "crashed" if process.ready else "failed to start"
        if culprit and process.exclusive and len(process.held) > 1:
            doing += f" on a batch of {len(process.held)} {culprit.kind!r}, each of which now runs alone"
            culprit = None
        elif culprit:
            doing += f" on {culprit.kind!r} {culprit.id}, attempt {culprit.attempt} of {limit}"
        details = {
            "pid": process.pid,
            "exit_code": code,
            "reason": failure.reason,
            "traceback": failure.traceback,
        }
        # While the tree boots, `StartFailed` carries the cause to whoever called `start`.
        level = logging.ERROR if process.ready or self.booted else logging.INFO
        text = f"{name!r} {doing}: {failure.summary}"
        message_id, trace_id = (culprit.id, culprit.trace_id) if culprit else (None, None)
        self._messages.events.emit(
            "crashed", name, text, message_id, dict(details), level=level, trace_id=trace_id
        )

    # Health

    def sweep(self, *, disk_is_full: bool) -> None:
        now = self._turn.now
        if now < self.sweep_at:
            return
        # Only a missed heartbeat can be due for an idle process, and that need not be seen so promptly.
        if now >= self._full_sweep_at:
            self._full_sweep_at, watched = now + IDLE_SWEEP_S, list(self.processes.values())
        else:
            watched = [process for process in self.processes.values() if _is_busy(process)]
        is_busy = any(map(_is_busy, watched))
        self.sweep_at = now + SWEEP_S if is_busy else self._full_sweep_at
        for process in watched:
            if disk_is_full:  # it may be waiting for us
                process.made_at = process.busy_since = process.heard_at = now
            if process.replies_awaited and process.held:
                process.put_off_limits(now, self._stop_all_by)
            if process.draining and process.stop_by is None and not process.held:
                process.stop_by = now + process.spec.shutdown_s
            if process.order:
                is_loaded = self.loaded or process.generation != self.generation
                self._doubt_fork_server(process.generation, process.ordered_at if is_loaded else None)
            elif order := diagnose(process, now):
                self.kill(process, order)
            elif process.pid is None:
                if not process.deferred and (self.loaded or process.generation != self.generation):
                    self._doubt_fork_server(process.generation, process.made_at)
            elif process.held and needs_probe(process, now):
                process.probed_at = now
                self._turn.to_forkserver.append(control_frames.Probe(process.id))

    def _doubt_fork_server(self, generation: int, asked_at: float | None) -> None:
        """It is stuck if it leaves an order unanswered, or is still importing when a process must end."""
        heard_at = self._server_heard_at.get(generation, 0.0)
        if asked_at is None or self._turn.now - max(asked_at, heard_at) >= FORK_SERVER_PATIENCE_S:
            self.stuck.add(generation)
