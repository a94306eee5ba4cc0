"""The supervisor process and the fork server, played on the real core by whichever thread waits."""

from __future__ import annotations

import functools
import itertools
import logging
import math
import os
import shutil
import signal
import sqlite3
import tempfile
import time
from functools import partial
from pathlib import Path

from ..protocols import control_frames, frames
from ..protocols.envelope import Envelope
from ..protocols.runs import opened
from ..protocols.spec_codec import decode_spec, encode_spec
from ..protocols.specs import Settings, Supervisor
from ..supervisor.core import Core
from ..supervisor.journal import schema
from ..supervisor.journal.blobs import BlobStore
from ..supervisor.journal.snapshot import JournalSnapshot, load
from ..supervisor.journal.writer import Journal
from .crashes import Crash
from .network import NO_PID, Network
from .process import FakeProcess, Surroundings
from .scheduler import Scheduler
from .stubs import Stub

log = logging.getLogger("bulkheads")

_OPEN_FILES = 2**20
_UNWIND_S = 1.0


@functools.cache
def _empty_journal() -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        schema.create(path := Path(folder, schema.FILE_NAME))
        return path.read_bytes()


def _open_journal(path: Path, settings: Settings) -> tuple[Journal, JournalSnapshot]:
    """Never synced, and for any thread, since whichever waits gives the node its turns."""
    path.write_bytes(_empty_journal())
    db = sqlite3.connect(path, isolation_level=None, timeout=1, check_same_thread=False)
    db.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = WAL")
    saved = load(db, BlobStore(path))
    return Journal(db, path, settings), saved


class FakeNode:
    def __init__(
        self, tree: Supervisor, settings: Settings, stubs: dict[str, Stub], patience_s: float
    ) -> None:
        root = decode_spec(encode_spec(tree))
        assert isinstance(root, Supervisor)
        self.scheduler = Scheduler(self, patience_s)
        self.stubs = stubs
        self.crashes: list[Crash] = []
        self.network = Network()
        self.processes: dict[str, FakeProcess] = {}
        self.output: list[Envelope] = []
        self.up = False
        self._dead: list[FakeProcess] = []
        self._notes: list[control_frames.FromForkServer] = [control_frames.Loaded()]
        self._loaded = 0
        self._pids = itertools.count(NO_PID + 1)
        self._is_due = True
        self.state_dir = Path(tempfile.mkdtemp(prefix="bulkheads-harness-"))
        self._around = Surroundings(
            self.scheduler, self.network, self.state_dir, stubs, self.crashes, self._on_exit
        )
        self.journal, saved = _open_journal(self.state_dir / schema.FILE_NAME, settings)
        self.core = Core(
            root,
            settings,
            self.journal,
            saved,
            recovering=False,
            now=0.0,
            wall=self.scheduler.wall,
            open_files=_OPEN_FILES,
            state_dir=os.fsencode(self.state_dir),
        )
        self.core.facts.update(
            host_pid=os.getpid(),
            supervisor_pid=NO_PID,
            fork_server_pid=None,
            max_supervisor_restarts=settings.max_supervisor_restarts,
        )

    def _on_exit(self, process: FakeProcess, code: int, cursor: int) -> None:
        del self.processes[process.id]
        self.core.tick.steady_timers.drop(process)
        self.scheduler.actors.remove(process)
        self._dead = [*(old for old in self._dead if old.thread and old.thread.is_alive()), process]
        for transport in [each for each in self.network.clients.values() if each.actor is process]:
            transport.close()
        self._notes.append(control_frames.Exited(process.id, code, cursor))
        self.scheduler.lock.notify_all()

    def _end_clients(self, why: str) -> None:
        for transport in list(self.network.clients.values()):
            transport.listener.on_down(why)

    # The scheduler's machine

    def turn(self) -> bool:
        core, scheduler = self.core, self.scheduler
        if core.children.ended:
            return False
        queued = self.network.to_node
        if not (queued or self._notes or self._is_due or core.messages.mailboxes.has_changed):
            return any([each.run_if_due() for each in list(self.network.clients.values())])  # noqa: C419
        told = [queued.popleft() for _ in range(len(queued))]
        heard = [(identity, frames.unpack_for_node(data)) for identity, data in told]
        notes, self._notes, self._is_due = self._notes, [], False
        for _, frame in heard:
            self._note_output(frame)
        core.run_tick(scheduler.now, scheduler.wall, heard, notes)
        self._flush()
        return True

    def next_at(self) -> float:
        core = self.core
        if core.children.ended:
            return math.inf
        times = [core.tick.steady_timers.next_at, core.tick.wall_timers.next_at - self.scheduler.epoch]
        times += [transport.due_at for transport in self.network.clients.values()]
        if core.tree.deadline is not None:
            times.append(core.tree.deadline)
        # The node finds these by looking often, which a clock that jumps cannot do.
        for process in self.core.messages.processes.all():
            limits = [math.inf if process.stop_by is None else process.stop_by]
            if not process.ready:
                limits.append(process.made_at + process.spec.start_timeout_s)
            elif process.lone:
                limits.append(process.lone.limit_at)
            times.append(max(min(limits) + 1e-6, core.process_table.sweep_at))
        return min(times)

    def on_time(self) -> None:
        self._is_due = True
        for process in self.processes.values():
            self.network.tell(process.id, frames.Heartbeat())

    def describe(self) -> str:
        lines = []
        for box in self.core.messages.mailboxes.local:
            name = box.name
            is_keyed_child = box.spec.keyed and box is box.child
            held = [] if is_keyed_child else [each.kind for each in self.core.messages.processes.held(box)]
            parked = sum(self.core.messages.parking.is_parked(envelope.id) for envelope in box)
            if held or box.size:
                doing = (
                    "handling " + ", ".join(map(repr, held[:10]))
                    if held
                    else "paused"
                    if box.paused
                    else "idle"
                )
                lines.append(f"  {name!r}: {doing}, {box.size} queued, of which {parked} parked")
        return "\n".join(lines[:20])

    def _note_output(self, frame: frames.ToNode | None) -> None:
        if isinstance(frame, frames.Results):
            self.output += frame.output
        elif isinstance(frame, frames.SendBatch):
            self.output += [
                e for e in opened(frame.mail) if not (e.reply_to or e.sender in self.network.clients)
            ]

    def _flush(self) -> None:
        core, turn = self.core, self.core.tick
        to_forkserver, said, notes = turn.to_forkserver, turn.frames, turn.to_host
        turn.to_forkserver, turn.frames, turn.to_host = [], [], []
        for order in to_forkserver:
            self._apply(order)
        for identity, frame in said:
            if process := self.processes.get(identity):
                process.hear(frame)
            elif transport := self.network.clients.get(identity):
                transport.hear(frame)
        for note in notes:
            self.up = self.up or isinstance(note, control_frames.Up)
            if isinstance(note, control_frames.Log):
                about = {"actor": note.actor, "trace_id": note.trace_id, "message_id": note.message_id}
                log.log(note.level, "%s", note.text, extra=about)
        if (reload := core.reloader.current) and reload.generation > self._loaded:
            self._loaded = reload.generation
            self._notes.append(control_frames.Loaded(reload.generation))
        if ended := core.children.ended:
            self._end_clients(f"The node has stopped: {ended.why}." if ended.clean else ended.why)

    def _apply(self, order: control_frames.ToForkServer) -> None:
        if isinstance(order, control_frames.Fork) and (
            known := self.core.messages.processes.get(order.process)
        ):
            process = self.processes[known.id] = FakeProcess(self._around, known.id, known.box.name)
            self.scheduler.actors.append(process)
            self._notes.append(control_frames.Forked(known.id, next(self._pids)))
            assert process.thread
            process.thread.start()
        elif isinstance(order, control_frames.Kill) and order.clean_up_s and order.process in self.processes:
            (process := self.processes[order.process]).interrupt()
            at, kill = self.scheduler.now + order.clean_up_s, partial(process.exit, -signal.SIGKILL)
            self.core.tick.steady_timers.set(process, at, kill)
        elif isinstance(order, control_frames.Dump):
            self._notes.append(
                control_frames.Dumped(order.process, "", "In a harness it is a thread of the test's.")
            )
        elif (
            isinstance(order, control_frames.Kill | control_frames.Signal) and order.process in self.processes
        ):
            number = (
                getattr(signal, order.name) if isinstance(order, control_frames.Signal) else signal.SIGKILL
            )
            self.processes[order.process].exit(-number)

    def close(self) -> None:
        with self.scheduler.lock:
            for process in list(self.processes.values()):
                process.exit(-signal.SIGKILL)
            self._end_clients("The harness is closed.")
        give_up_at = time.monotonic() + _UNWIND_S
        for process in self._dead:
            self.scheduler.unwind(process)
            assert process.thread
            process.thread.join(max(0.0, give_up_at - time.monotonic()))
        self.journal.close()
        shutil.rmtree(self.state_dir, ignore_errors=True)
