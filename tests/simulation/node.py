"""The supervisor process round the real core, with its disk, its fork server and its host."""

import itertools
import sqlite3
from functools import partial
from unittest import mock

from bulkheads.protocols import control_frames, frames
from bulkheads.protocols.spec_codec import decode_spec, encode_spec
from bulkheads.protocols.specs import Settings
from bulkheads.supervisor.core import Core
from bulkheads.supervisor.journal.writer import Journal
from bulkheads.supervisor.server.forkservers import ForkServers

from .actors import Process
from .world import Wire

_CLIENT_PROBE_S = 1.0


_RELEASE = control_frames.Release(control_frames.Imports([], [], {}), b"/", b"/", {})


class Killed(BaseException):
    pass


class Disk:
    """The journal's connection. At a commit it can be full, or see the process die."""

    def __init__(self, db, node):
        self._db, self._node = db, node
        self._changes_at_begin = 0

    def __getattr__(self, name):
        return getattr(self._db, name)

    def execute(self, statement, *values):
        db, node = self._db, self._node
        if statement.startswith("BEGIN"):
            self._changes_at_begin = db.total_changes
        if statement == "COMMIT":
            commits = db.total_changes > self._changes_at_begin
        else:
            commits = not db.in_transaction and statement.startswith(
                ("INSERT", "REPLACE", "DELETE", "UPDATE")
            )
        if not commits:
            return db.execute(statement, *values)
        if node.disk_is_full:
            node.world.seen["full_disk"] += 1
            raise sqlite3.OperationalError("database or disk is full")
        node.pass_point("between_commits" if node.commits_in_turn else "before_commit")
        cursor = db.execute(statement, *values)
        node.commits_in_turn += 1
        node.pass_point("after_commit")
        return cursor


class SlowSyncer:
    """Syncs and checkpoints end a while later, now and then a long while."""

    fsync, failure = True, None

    def __init__(self, node):
        self._node, self._world = node, node.world
        self.synced = self._wanted = 0
        self.is_busy = False

    @property
    def log_bytes(self):
        return 2**40 if self._world.random.random() < 0.01 else 0

    def sync(self, position):
        self._wanted = position
        self._later(lambda: setattr(self, "synced", max(self.synced, position)))

    def sync_files(self, _):
        self.checkpoint()

    def checkpoint(self):
        self.is_busy = True
        self._later(lambda: setattr(self, "is_busy", False))

    def run(self, work):
        self.synced = self._wanted
        work()
        self.checkpoint()

    def _later(self, end):
        def finish():
            end()
            if self._node.core:
                self._node._wake(0)

        self._world.after(self._world.random.choices([0.0003, 0.005, 0.5], [200, 20, 1])[0], finish)

    def wait(self):
        self.synced, self.is_busy = self._wanted, False

    def close(self):
        pass


class ForkServer:
    def __init__(self, node, generation):
        self._node, self._world = node, node.world
        self.born_at, self.channel, self.closed = node.world.now, self, False
        self.processes = {}
        self.to_forkserver = Wire(self._world, self._apply)
        self.notes = Wire(self._world, partial(node.hear_note, self))
        self.notes.send(control_frames.Loaded(generation))

    def send(self, order):
        self.to_forkserver.send(order)

    def _apply(self, order):
        if not self.notes.open:
            return
        process = self.processes.get(order.process)
        match order:
            case control_frames.Fork():
                self.processes[order.process] = process = Process(
                    self._node, self, order.process, decode_spec(order.spec)
                )
                self._node.routes[order.process] = process.wire_in
                self.notes.send(control_frames.Forked(order.process, next(self._node.pids)))
            case control_frames.Kill() if process:
                blameless = self._node.kill_reasons[order.process] in ("shutdown", "cancel", "dismissed")
                # Taking a stack takes a while, and the process runs on meanwhile.
                self._world.after(0.02 * order.with_stack, partial(process.die, -9, blameless=blameless))
            case control_frames.Probe() if process and not process.cursor % 2:
                self.notes.send(control_frames.Idle(order.process))

    def reap(self, process, code):
        del self.processes[process.id]
        self.notes.send(control_frames.Exited(process.id, code, process.cursor))

    def freeze(self, process, frozen):
        if process.alive and process.frozen != frozen:
            self.notes.send(control_frames.Frozen(process.id, frozen))
            process.frozen = process.sick = True
            if not frozen:
                process.thaw()

    def end(self):
        self.closed = True
        self.notes.cut()
        for process in list(self.processes.values()):
            process.die(-9, blameless=True)


class SimulatedForks(ForkServers):
    """The real rules for when a fork server is started, replaced and ended."""

    pid = 0

    def __init__(self, node):
        self._node = node
        super().__init__(node.core, mock.Mock(release=_RELEASE), b"", 0, 0, bridge=None)

    def _launch(self, generation, specs):
        self.servers[generation] = ForkServer(self._node, generation)

    def _end(self, generation, patience_s=0):
        self.servers.pop(generation).end()
        return -9


class Node:
    def __init__(self, world, plan, referee, path):
        self.world, self.plan, self.referee, self._path = world, plan, referee, path
        self.pids = itertools.count(100)
        self.handles = []
        self._tree = encode_spec(plan.tree)
        self.core = self.forks = self.journal = None
        self.routes, self.kill_reasons = {}, {}
        self.disk_is_full = False
        self.start_failure_rate = 0.0
        self.dies_at = None
        self.commits_in_turn = 0
        self._ticket = 0

    def start(self, recovering):
        world = self.world
        self.plan.life += 1
        self.journal, saved = Journal.open(self._path, Settings())
        self.journal.sync_in_background(lambda *_, **__: SlowSyncer(self))
        self.journal._db = Disk(self.journal._db, self)
        self._born_at, self._recovering, self._client_probe_at = (
            world.now,
            recovering,
            world.now + _CLIENT_PROBE_S,
        )
        self._heard, self._notes, self._turn_at = [], [], None
        root = decode_spec(self._tree)
        self.core = Core(
            root,
            Settings(),
            self.journal,
            saved,
            recovering=recovering,
            now=0.0,
            wall=world.wall,
            open_files=4096,
        )
        self.forks = SimulatedForks(self)
        for handle in self.handles:
            handle.client.on_lost()
            self.routes.update(handle.connect())
        self._wake(0)

    @property
    def processes(self):
        return [process for server in self.forks.servers.values() for process in server.processes.values()]

    @property
    def runners(self):
        return [runner for process in self.processes for runner in (process, *process.consumers.values())]

    # Sockets

    def attach(self, handle):
        self.handles.append(handle)
        if self.core:
            self.routes.update(handle.connect())

    def detach(self, handle):
        if handle in self.handles:
            self.handles.remove(handle)
        for identity in (handle.origin, handle.origin + frames.DIRECT):
            self.routes.pop(identity, None)

    def wire_from(self, identity):
        return Wire(self.world, partial(self._hear, self.core, identity))

    def _hear(self, core, identity, data):
        if core is self.core:
            self._heard.append((identity, frames.unpack_for_node(data)))
            self._wake(self.world.random.uniform(0, 0.0005))

    def hear_note(self, server, note):
        if self.core and not server.closed:
            self._notes.append((server, note))
            self._wake(self.world.random.uniform(0, 0.0005))

    # The loop

    def _wake(self, wait_s):
        if self._turn_at is None or self.world.now + wait_s < self._turn_at:
            self._turn_at, self._ticket = self.world.now + wait_s, self._ticket + 1
            self.world.after(wait_s, self._turn, self._ticket)

    def _turn(self, ticket):
        if ticket != self._ticket or not self.core:
            return
        core, world = self.core, self.world
        heard, notes, self._heard, self._notes = self._heard, self._notes, [], []
        notes = [note for server, note in notes if not server.closed]
        self._turn_at, self.commits_in_turn = None, 0
        try:
            core.run_tick(world.now - self._born_at, world.wall, heard, notes)
            if self.commits_in_turn:
                self.pass_point("before_sending")
            self.referee.after_turn(core)
            self._flush()
            if self.forks.review():
                self._flush()
            self.commits_in_turn = 0
            self.journal.tidy(world.wall)
            if core.children.ended:
                self._finish()
                return
        except Killed:
            self.kill()
            return
        if world.now >= self._client_probe_at:
            self._client_probe_at = world.now + _CLIENT_PROBE_S
            for origin in list(core.ingress.senders):
                if origin in self.routes:
                    self.routes[origin].send(frames.pack(frames.Stored(0, {})))
                else:
                    core.forget_handle(origin)
        self._wake(core.wait_s() + 0.0002)

    def _flush(self):
        turn = self.core.tick
        for order in turn.to_forkserver:
            if isinstance(order, control_frames.Kill):
                process = self.core.messages.processes.get(order.process)
                reason = self.kill_reasons[order.process] = process.kill_reason if process else "shutdown"
                self.referee.killing(next((p for p in self.processes if p.id == order.process), None), reason)
            self.forks.send(order)
        # Sorted, so that the order of the core's sets, which follows string hashes, does not steer the run.
        for identity, frame in sorted(turn.frames, key=lambda addressed: addressed[0]):
            if wire := self.routes.get(identity):
                wire.send(frames.pack(frame))
        for note in turn.to_host:
            if isinstance(note, control_frames.Reloaded):
                self._tree = note.tree
        turn.to_forkserver, turn.frames, turn.to_host = [], [], []

    # Deaths

    def pass_point(self, point):
        if point == self.dies_at:
            self.world.seen[f"death_{point}"] += 1
            self.dies_at = None
            raise Killed

    def kill(self):
        if self.core:
            for wire in self.routes.values():
                wire.cut()
            self._end(recovering=True)

    def kill_fork_server(self):
        if self.core:
            self.world.random.choice(list(self.forks.servers.values())).end()
            self.forks.review()
            self._flush()
            self._wake(0)

    def _finish(self):
        core = self.core
        for _ in range(3):
            self.journal.wait()
            core.run_tick(core.tick.now, self.world.wall)
            self._flush()
        self.journal.tidy(self.world.wall, force=True)
        is_final = core.process_table.booted or core.control.stop_requested or not self._recovering
        if is_final:
            self.world.seen["node_restart" if core.control.stop_requested else "root_gave_up"] += 1
            for handle in list(self.handles):
                self.world.after(0.03, handle.die)
        self._end(recovering=not is_final)

    def _end(self, *, recovering):
        self.journal.close()
        self.core, self.routes = None, {}
        self.forks.close()
        self.world.after(0.05, self.start, recovering)
