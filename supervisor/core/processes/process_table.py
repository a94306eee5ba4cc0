"""The actor processes: starting, watching, killing, and hearing how they ended."""

from __future__ import annotations

import itertools
import logging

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
from .exits import ExitCause
from .process import CRASH_GRACE_S, KillReason, Phase, Process, diagnose, needs_probe
from .stacks import Stacks
from .watches import Watches

SWEEP_S = 0.05
IDLE_SWEEP_S = 0.2
FORK_SERVER_PATIENCE_S = 5.0
HURRIED_STOP_S = 1.0


def _is_busy(process: Process) -> bool:
    return bool(process.in_flight) or not process.serving or process.frozen_at is not None


def _encoded_spec(process: Process) -> bytes:
    return process.box.encoded_spec if process.spec is process.box.spec else reencode_spec(process.spec)


class ProcessTable:
    def __init__(
        self, messages: MessageTable, retries: Retries, watches: Watches, tree: Tree, state_dir: bytes
    ) -> None:
        self._messages = messages
        self._mailboxes = messages.mailboxes
        self._tick = messages.tick
        self._retries = retries
        self._watches = watches
        self._tree = tree
        self._state_dir = state_dir
        self.sandbox = SandboxFilter(messages)
        self.stacks = Stacks(messages.tick)
        self._processes = messages.processes
        self.generation = 0
        """Of the fork server that makes new processes. Each reload brings another."""
        self._serials = itertools.count(1)
        self.loaded = False
        """The fork server has pinned the user's code, and imported its libraries."""
        self.stuck: set[int] = set()
        """The generations whose fork servers do not answer."""
        self.booted = False
        self._server_heard_at: dict[int, float] = {}
        self._stop_all_by: float | None = None
        self.sweep_at = self._full_sweep_at = 0.0

    # Starting and stopping

    def launch(
        self,
        box: Mailbox,
        process_id: str | None = None,
        *,
        spec: Child | None = None,
        generation: int | None = None,
        is_standby: bool = False,
    ) -> Process:
        process = Process(process_id or f"px{next(self._serials)}", box, spec or box.spec, self._tick.now)
        process.generation, process.is_standby = (
            self.generation if generation is None else generation,
            is_standby,
        )
        self._processes.add(process)
        self._tick.to_forkserver.append(
            control_frames.Fork(process.id, _encoded_spec(process), box.name, self._state_dir)
        )
        return process

    def activate(self, process: Process) -> None:
        process.is_standby = False
        self._processes.add(process)
        self._serve(process)

    def stop(self, process: Process) -> None:
        process.phase = Phase.ENDING
        process.stop_by = min(self._tick.now + process.spec.shutdown_s, self._stop_all_by or float("inf"))
        if process.ready and process.stop_by > self._tick.now:
            self._tick.frames.append((process.id, frames.Stop()))
        else:
            self.kill(process, "shutdown")

    def drain(self, process: Process) -> None:
        """Stop it between messages. Its `shutdown_s` begins only then."""
        if not (process.draining or process.is_ending):
            process.draining, process.phase = True, Phase.ENDING
            if process.in_flight:
                self._tick.frames.append((process.id, frames.Stop()))
            elif process.stop_by is None:
                self.stop(process)

    def shorten_shutdown(self) -> None:
        """The host is dead, so nobody is left to wait for a slow stop."""
        self._stop_all_by = self._tick.now + HURRIED_STOP_S
        for process in self._processes.all():
            if process.stop_by is not None:
                process.stop_by = min(process.stop_by, self._stop_all_by)
            if process.exit_by is not None:
                process.exit_by = min(process.exit_by, self._stop_all_by)

    def kill(self, process: Process, reason: KillReason) -> None:
        if process.kill_reason is None:
            process.kill_reason, process.killed_at, process.phase = reason, self._tick.now, Phase.ENDING
            process.awaited_reader = bool(process.in_flight) and self._messages.streams.is_waiting(
                process.in_flight[0]
            )
            wants_stack = reason in ("start", "overdue", "silent") or (reason == "shutdown" and process.ready)
            self._tick.to_forkserver.append(control_frames.Kill(process.id, wants_stack))

    # What processes say

    def on_connected(self, process: Process) -> None:
        box = process.box
        if box.forgets_state and not process.is_standby:
            box.state, box.forgets_state = None, False
            self._messages.journal.save_state(box.name, None)
        elif box.state is None and box.child.was_durable:
            box.state = self._messages.journal.state(box.name)
        process.began_with = box.state
        self._tick.held_frames.append(
            (process.id, frames.Init(_encoded_spec(process), box.state, self._state_dir, box.name))
        )

    def on_ready(self, process: Process, ready: frames.Ready) -> bool:
        """True if its slot is to hear of it."""
        if process.ready or process.kill_reason:
            return False
        process.report, process.phase = ready, Phase.READY
        if not process.is_standby:
            self._serve(process)
        return not process.is_standby

    def _serve(self, process: Process) -> None:
        box = process.box
        self.adopt_schemas(process)
        process.phase = Phase.READY if isinstance(box, KeyedMailbox) else Phase.SERVING
        box.start_failure = ""
        process.serving_since = self._tick.now
        self._mailboxes.mark_changed(box)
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
        process.exit_reason, process.phase = None if process.quit else failure, Phase.ENDING
        exit_by = self._tick.now + (CRASH_GRACE_S if process.exit_reason else process.spec.shutdown_s)
        process.exit_by = min(at for at in (exit_by, process.stop_by, self._stop_all_by) if at is not None)

    # What the fork server says

    def on_loaded(self, generation: int) -> None:
        in_use = {process.generation for process in self._processes.all()}
        self._server_heard_at = {old: at for old, at in self._server_heard_at.items() if old in in_use}
        self._server_heard_at[generation] = self._tick.now
        self.loaded = self.loaded or generation == self.generation

    def hear(self, process: Process, note: control_frames.FromForkServer) -> None:
        self._server_heard_at[process.generation] = self._tick.now
        match note:
            case control_frames.Deferred() if process.phase is Phase.REQUESTED:
                process.phase = Phase.DEFERRED
            case control_frames.Forked():
                process.pid = note.pid
                if process.phase is Phase.DEFERRED:  # it has its own import still to do
                    process.made_at = self._tick.now
                if process.phase in (Phase.REQUESTED, Phase.DEFERRED):
                    process.phase = Phase.STARTING
            case control_frames.Frozen():
                process.frozen_at = self._tick.now if note.frozen else None
                process.heard_at = self._tick.now
            case control_frames.Idle():
                is_silent = self._tick.now - process.heard_at >= process.spec.heartbeat_timeout_s
                process.idle_probes += is_silent
            case control_frames.Dumped():
                self.stacks.hear(process, note.stack, note.problem)

    def lose_fork_server(self, generation: int) -> list[Process]:
        """Returns the processes that it made, whose exits are yet to be taken."""
        lost = {process.id: process for process in self._processes.all() if process.generation == generation}
        self._tick.to_forkserver[:] = [
            order for order in self._tick.to_forkserver if getattr(order, "process", "") not in lost
        ]
        self.stuck.discard(generation)
        if generation == self.generation:
            self.loaded = False
            if not self._tree.ending:
                text = "The fork server died. It is being replaced, and its actors with it."
                self._messages.events.emit("fork_server_lost", "", text, level=logging.WARNING)
        return list(lost.values())

    def on_exit(self, process: Process, cause: ExitCause, code: int | None) -> None:
        box, failure = process.box, cause.failure
        self._processes.remove(process)
        self.sandbox.forget(process)
        self.stacks.hear(process)
        if process.is_standby:
            return
        if not process.ready and cause.how is Exit.CRASHED and process.stop_by is None:
            box.start_failure = failure.summary
        is_routine = isinstance(box, KeyedMailbox) or (process.draining and not process.quit)
        culprit = None if cause.culprit is None else process.in_flight[cause.culprit]
        was_stopped = process.stop_by is not None
        crashed = cause.how in (Exit.CRASHED, Exit.MESSAGE) and not (was_stopped and not process.ready)
        box.mutes_events = box.mutes_events or bool(culprit and stems_from_event(culprit))
        killed = process.kill_reason == "shutdown" and process.spec.shutdown_s > 0
        if crashed:
            self._report_crash(process, failure, culprit, code)
        elif process.ready and cause.how is Exit.NORMAL and (killed or not is_routine):
            text = f"{box.name!r} was killed: {failure.text}" if killed else f"{box.name!r} stopped."
            details: dict[str, object] = {
                "pid": process.pid,
                "traceback": failure.traceback if killed else "",
            }
            self._messages.events.emit(
                "stopped", box.name, text, None, details, level=logging.WARNING if killed else logging.INFO
            )
        self._retries.after_death(process, cause, node_is_stopping=self._tree.ending)
        is_news = crashed or not (is_routine or cause.how in (Exit.LOST, Exit.REPLACED))
        if process.ready and is_news and not self._tree.ending:
            reason = "crashed" if crashed else "stopped" if was_stopped else "normal"
            self._watches.on_down(box.name, reason, failure.report if crashed else None)

    def _report_crash(
        self, process: Process, failure: Failure, culprit: Envelope | None, code: int | None
    ) -> None:
        name, limit = process.box.name, process.spec.max_attempts
        doing = "crashed" if process.ready else "failed to start"
        if culprit and process.exclusive and len(process.in_flight) > 1:
            doing += f" on a batch of {len(process.in_flight)} {culprit.kind!r}, each of which now runs alone"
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
        now = self._tick.now
        if now < self.sweep_at:
            return
        # Only a missed heartbeat can be due for an idle process, and that need not be seen so promptly.
        if now >= self._full_sweep_at:
            self._full_sweep_at, watched = now + IDLE_SWEEP_S, list(self._processes.all())
        else:
            watched = [process for process in self._processes.all() if _is_busy(process)]
        is_busy = any(map(_is_busy, watched))
        self.sweep_at = now + SWEEP_S if is_busy else self._full_sweep_at
        for process in watched:
            if disk_is_full:  # it may be waiting for us
                process.made_at = process.busy_since = process.heard_at = now
            if process.replies_awaited and process.in_flight:
                process.put_off_limits(now, self._stop_all_by)
            if process.draining and process.stop_by is None and not process.in_flight:
                process.stop_by = now + process.spec.shutdown_s
            if process.kill_reason:
                is_loaded = self.loaded or process.generation != self.generation
                self._doubt_fork_server(process.generation, process.killed_at if is_loaded else None)
            elif reason := diagnose(process, now):
                self.kill(process, reason)
            elif process.pid is None:
                if process.phase is not Phase.DEFERRED and (
                    self.loaded or process.generation != self.generation
                ):
                    self._doubt_fork_server(process.generation, process.made_at)
            elif process.in_flight and needs_probe(process, now):
                process.probed_at = now
                self._tick.to_forkserver.append(control_frames.Probe(process.id))

    def _doubt_fork_server(self, generation: int, asked_at: float | None) -> None:
        """It is stuck if it leaves an order unanswered, or is still importing when a process must end."""
        heard_at = self._server_heard_at.get(generation, 0.0)
        if asked_at is None or self._tick.now - max(asked_at, heard_at) >= FORK_SERVER_PATIENCE_S:
            self.stuck.add(generation)
