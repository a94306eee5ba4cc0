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
from .process import CLEAN_UP_S, CRASH_GRACE_S, Consumer, KillReason, Phase, Process, diagnose, needs_probe
from .stacks import Stacks
from .watches import Watches

SWEEP_S = 0.05
IDLE_SWEEP_S = 0.2
FORK_SERVER_PATIENCE_S = 5.0
HURRIED_STOP_S = 1.0


def _is_busy(process: Process) -> bool:
    return process.holds_mail or not process.serving or process.frozen_at is not None or process.debuggers > 0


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
        holds_keys: bool = False,
    ) -> Process:
        process = Process(process_id or f"px{next(self._serials)}", box, spec or box.spec, self._tick.now)
        process.generation, process.is_standby = (
            self.generation if generation is None else generation,
            is_standby,
        )
        process.is_probe = isinstance(box, KeyedMailbox) and not holds_keys
        process.is_shared = holds_keys or (process.spec.concurrency > 1 and not process.spec.keyed)
        if not process.is_shared:
            process.consumers[0] = Consumer(process, box)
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
            if process.holds_mail:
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
            if (lone := process.lone) and lone.in_flight:
                lone.awaited_reader = self._messages.streams.is_waiting(lone.in_flight[0])
            wants_stack = reason in ("start", "overdue", "silent", "stuck") or (
                reason == "shutdown" and process.ready
            )
            clean_up_s = CLEAN_UP_S if lone and reason in ("overdue", "cancel") else 0.0
            self._tick.to_forkserver.append(control_frames.Kill(process.id, wants_stack, clean_up_s))

    # What processes say

    def state_of(self, box: Mailbox) -> bytes | None:
        if box.state is None and box.child.was_durable:
            box.state = self._messages.journal.state(box.name)
        return box.state

    def on_connected(self, process: Process) -> None:
        box = process.box
        if box.forgets_state and not process.is_standby:
            box.state, box.forgets_state = None, False
            self._messages.journal.save_state(box.name, None)
        process.began_with = state = self.state_of(box)
        init = frames.Init(_encoded_spec(process), state, self._state_dir, box.name, process.is_shared)
        self._tick.held_frames.append((process.id, init))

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
        process.phase = Phase.READY if process.is_probe else Phase.SERVING
        box.start_failure = ""
        if process.lone:
            process.lone.serving_since = self._tick.now
        self._mailboxes.mark_changed(box)
        if isinstance(box, KeyMailbox):  # its waking is no news
            box.keyed_box.last_started = box.name
        elif process.is_probe or not box.spec.keyed:
            details: dict[str, object] = {"pid": process.pid if process.serving else None}
            self._messages.events.emit("started", box.name, f"{box.name!r} started.", None, details)

    def adopt_schemas(self, process: Process) -> None:
        assert process.report
        for box in process.box.members:
            box.versions = process.report.versions
        process.box.batches, process.box.gathered_since = process.report.batches, None
        process.box.child.policies = process.report.policies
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

    def on_exit(
        self, process: Process, cause: ExitCause, shares: dict[Consumer, ExitCause], code: int | None
    ) -> None:
        box, failure, process.has_died = process.box, cause.failure, True
        self._processes.remove(process)
        self._tick.steady_timers.drop(("limits", process.id))
        self.sandbox.forget(process)
        self.stacks.hear(process)
        if process.is_standby:
            return
        if not process.ready and cause.how is Exit.CRASHED and process.stop_by is None:
            box.start_failure = failure.summary
        is_routine = isinstance(box, KeyedMailbox) or (process.draining and not process.quit)
        killed = process.kill_reason == "shutdown" and process.spec.shutdown_s > 0
        if process.is_shared and cause.has_crashed and not any(each.has_crashed for each in shares.values()):
            count = sum(bool(each.company) for each in shares.values())
            self._report_crash(
                process, box, failure, code, f" with {count:,} running, which now run apart" * bool(count)
            )
            box.last_error = failure.summary
        elif process.ready and cause.how is Exit.NORMAL and (killed or not is_routine):
            text = f"{box.name!r} was killed: {failure.text}" if killed else f"{box.name!r} stopped."
            details: dict[str, object] = {
                "pid": process.pid,
                "traceback": failure.traceback if killed else "",
            }
            self._messages.events.emit(
                "stopped", box.name, text, None, details, level=logging.WARNING if killed else logging.INFO
            )
        for consumer in reversed(shares):  # each goes back ahead of the one after it
            self.settle(consumer, shares[consumer], code)
        self._mailboxes.mark_changed(box)
        is_news = cause.has_crashed or not (is_routine or cause.how in (Exit.LOST, Exit.REPLACED))
        if not (process.is_shared and box.spec.keyed) and is_news:
            self._tell_watchers(box, cause)

    def settle(self, consumer: Consumer, cause: ExitCause, code: int | None = None) -> None:
        """Take back what a consumer held when it ended."""
        box, held = consumer.box, consumer.in_flight
        culprit = None if cause.culprit is None else held[cause.culprit]
        box.mutes_events = box.mutes_events or bool(culprit and stems_from_event(culprit))
        if cause.has_crashed:
            doing = ""
            if culprit and consumer.exclusive and len(held) > 1:
                doing, culprit = (
                    f" on a batch of {len(held)} {culprit.kind!r}, each of which now runs alone",
                    None,
                )
            elif culprit:
                attempt = f"attempt {culprit.attempt} of {box.policy(culprit).max_attempts}"
                doing = f" on {culprit.kind!r} {culprit.id}, {attempt}"
            is_raised = (
                cause.culprit is not None and cause.failure.reason == "crashed" and bool(cause.failure.type)
            )
            self._report_crash(
                consumer.process, box, cause.failure, code, doing, culprit, cause.was_up, is_raised=is_raised
            )
            if consumer.number:
                box.child.last_error = cause.failure.summary
        self._processes.remove_consumer(consumer)
        self._retries.after_death(consumer, cause, node_is_stopping=self._tree.ending)
        if consumer.number and consumer.is_key and (cause.has_crashed or cause.has_quit):
            self._tell_watchers(box, cause)

    def _tell_watchers(self, box: Mailbox, cause: ExitCause) -> None:
        if cause.was_up and not self._tree.ending:
            reason = "crashed" if cause.has_crashed else "stopped" if cause.was_told else "normal"
            self._watches.on_down(box.name, reason, cause.failure.report if cause.has_crashed else None)

    def _report_crash(
        self,
        process: Process,
        box: Mailbox,
        failure: Failure,
        code: int | None,
        doing: str,
        culprit: Envelope | None = None,
        was_up: bool = True,
        *,
        is_raised: bool = False,
    ) -> None:
        """`is_raised` says that a handler raised it."""
        details = {
            "pid": process.pid,
            "exit_code": code,
            "reason": failure.reason,
            "traceback": failure.traceback,
            "seen_by_middleware": is_raised and bool(process.report and process.report.has_middleware),
        }
        # While the tree boots, `StartFailed` carries the cause to whoever called `start`.
        level = logging.ERROR if process.ready or self.booted else logging.INFO
        what = "crashed" if was_up and process.ready else "failed to start"
        text = f"{box.name!r} {what}{doing}: {failure.summary}"
        message_id, trace_id = (culprit.id, culprit.trace_id) if culprit else (None, None)
        self._messages.events.emit(
            "crashed", box.name, text, message_id, dict(details), level=level, trace_id=trace_id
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
            if disk_is_full or process.debuggers:  # it may be waiting for us, or for a person
                process.made_at = process.heard_at = now
                for consumer in process.consumers.values():
                    consumer.busy_since = consumer.interrupted_at = now
            process.put_off_limits(now, self._stop_all_by)
            if process.draining and process.stop_by is None and not process.holds_mail:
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
            elif needs_probe(process, now):
                process.probed_at = now
                self._tick.to_forkserver.append(control_frames.Probe(process.id))

    def _doubt_fork_server(self, generation: int, asked_at: float | None) -> None:
        """It is stuck if it leaves an order unanswered, or is still importing when a process must end."""
        heard_at = self._server_heard_at.get(generation, 0.0)
        if asked_at is None or self._tick.now - max(asked_at, heard_at) >= FORK_SERVER_PATIENCE_S:
            self.stuck.add(generation)
