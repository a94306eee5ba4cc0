"""One run: load and faults for a while, then calm, then the reckoning."""

import tempfile
from pathlib import Path
from unittest import mock

from msgspec.msgpack import decode

from bulkheads.protocols import frames, runs
from bulkheads.protocols.spec_codec import encode_spec
from bulkheads.runtime.client import client
from bulkheads.supervisor.core.mail import messages
from bulkheads.supervisor.journal import schema, spill

from .handles import Handle
from .node import Node
from .plan import ADDED, JOB_KINDS, TOPIC, Plan
from .referee import Referee
from .world import World, require

_STORM_S = 4.0
_PATIENCE_S = 100.0
_FAULTS = {
    "kill_actor": 6,
    "freeze": 2,
    "silence": 1,
    "kill_fork_server": 1,
    "kill_supervisor": 3,
    "stop_node": 0.5,
    "fill_disk": 1.5,
    "jump_clock": 1,
    "change_child": 7,
    "cancel": 4,
    "retry_dead_letter": 2,
    "repeat_key": 4,
    "ask": 3,
    "reload": 6,
}
_DEATH_POINTS = (None, "before_commit", "between_commits", "after_commit", "before_sending")


def simulate(seed):
    """Raises `Violation` if a promise is broken. Returns the world, for its tallies."""
    world = World(seed)
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(messages, "new_origin", world.new_origin),
        mock.patch.object(client, "new_origin", world.new_origin),
        mock.patch.multiple(spill, LANE_IN_MEMORY=2 if seed % 2 else spill.LANE_IN_MEMORY, RUN=3),
        mock.patch.object(spill, "BYTES_IN_MEMORY", 6 if seed % 4 == 2 else spill.BYTES_IN_MEMORY),
        mock.patch.object(runs, "SHORTEST", 1 if seed % 3 else runs.SHORTEST),
    ):
        scenario = Scenario(world, Path(folder, schema.FILE_NAME))
        try:
            scenario.run()
        except Exception as error:
            error.add_note(f"At {world.now:.4f} s. To see it again: BULKHEADS_SIMULATION_SEED={seed}")
            raise
        finally:
            if scenario.node.journal:
                scenario.node.journal.close()
    return world


class Scenario:
    def __init__(self, world, path):
        self.world = world
        self.plan = Plan(world)
        self.referee = Referee(world, self.plan)
        self.node = Node(world, self.plan, self.referee, path)
        self._faults = {"ask": 1} | self.plan.some(_FAULTS)
        self._handles = [None] * world.random.randint(1, 3)
        self._sent = []
        self._stormy = True

    def run(self):
        world, node = self.world, self.node
        node.start(recovering=False)
        node.start_failure_rate = world.pick({0: 1, 0.1: 1})
        world.after(0, self._load)
        world.after(0.1, self._disturb)
        world.run(_STORM_S)
        self._stormy, node.start_failure_rate, node.dies_at = False, 0, None
        world.run(1)
        self._settle()
        self.referee.check_journal(node.core, node.journal._db)
        self.referee.check_tables(node.core, node.journal._db)

    def _handle(self):
        place = self.world.random.randrange(len(self._handles))
        if self._handles[place] is None or self._handles[place].client.is_down:
            self._handles[place] = Handle(self.node)
        return self._handles[place]

    # The storm

    def _load(self):
        if self._stormy:
            name = TOPIC if self.world.chance(0.08) else self.plan.any_name()
            self._send(self._handle(), name, self.world.pick({1: 3, 4: 2, 20: 1}))
            self.world.after(self.world.random.expovariate(12), self._load)

    def _send(self, handle, name, count, tries=3):
        alike = self.world.pick({None: 3, "send": 1, "submit": 1})  # so that they travel as a run
        for left in range(count, 0, -1):
            job = self.plan.new_job(name, plain=bool(alike))
            job.stream = handle.origin
            how = "send" if name == TOPIC else alike or self.world.pick({"send": 6, "submit": 1, "call": 2})
            if not handle.offer(job, how):
                if tries:
                    self.world.after(0.01, self._send, handle, name, left, tries - 1)
                return
            self._sent.append(job)

    def _disturb(self):
        if self._stormy:
            if self.node.core:
                getattr(self, "_" + self.world.pick(self._faults))()
            # Half of the faults come hard on the heels of another.
            self.world.after(self.world.random.expovariate(self.world.pick({4: 1, 60: 1})), self._disturb)

    def _victims(self):
        processes = self.node.processes
        busy = [process for process in processes if process.runs]
        choices = busy if busy and self.world.chance(0.5) else processes
        return self.world.random.sample(choices, min(1, len(choices)))

    def _kill_actor(self):
        for process in self._victims():
            self.world.seen["kill_actor"] += 1
            process.die(-9)

    def _freeze(self):
        for process in self._victims():
            process.server.freeze(process, True)
            if self.world.chance(0.5):
                self.world.after(self.world.random.uniform(0, 0.5), process.server.freeze, process, False)

    def _silence(self):
        for process in self._victims():
            process.goes_silent = True

    def _kill_fork_server(self):
        self.world.seen["kill_fork_server"] += 1
        self.node.kill_fork_server()

    def _kill_supervisor(self):
        self.node.dies_at = self.world.random.choice(_DEATH_POINTS)
        if self.node.dies_at is None:
            self.world.seen["death_at_rest"] += 1
            self.node.kill()

    def _stop_node(self):
        self._handle().ask(frames.Shutdown())

    def _fill_disk(self):
        self.node.disk_is_full = True
        self.world.after(
            self.world.pick({0.01: 1, 0.3: 2, 1.5: 1}), setattr, self.node, "disk_is_full", False
        )

    def _jump_clock(self):
        self.world.seen["clock_jump"] += 1
        self.world.wall_offset += self.world.pick({3600: 1, 2: 1, -2: 1})

    def _change_child(self):
        world, plan = self.world, self.plan
        operation = world.random.choice(
            ["start", "terminate", "restart", "delete", "recycle", "pause", "resume"]
        )
        if operation == "start":
            spec = plan.specs[world.random.choice(ADDED)]
            request = frames.StartChild(world.random.choice(plan.supervisors), encode_spec(spec))
        else:
            name = world.random.choice(plan.supervisors) if world.chance(0.2) else plan.any_child()
            if operation == "recycle" and world.chance(0.5):
                name = plan.any_name()
            is_stopped = [view.spec.name for view in self.node.core.tree.views() if view.is_stopped]
            if is_stopped and operation in ("restart", "delete"):
                name = world.random.choice(is_stopped)
            request = frames.ChangeChild(operation, name)
        self._ask(request, lambda _: world.seen.update([f"child_{operation}"]))

    def _reload(self):
        world, asked_at = self.world, self.world.now
        tree = encode_spec(self.plan.rearranged(self.plan.tree)) if world.chance(0.5) else None

        def check(_):
            world.after(0, self.referee.reloaded, asked_at, self.node.processes)

        self._ask(frames.Reload(tree), check)

    def _cancel(self):
        pending = self.node.core.messages.pending._by_id
        # The latest too, since spilled mail is not in `pending`.
        if jobs := [job for job in self._sent if job.envelope.id in pending] + self._sent[-6:]:
            running = [run.job for process in self.node.processes for run in process.runs]
            job = self.world.random.choice([job for job in jobs if job in running] * 5 + jobs)
            job.cancelled = True
            self._ask(frames.Cancel(job.envelope.id))

    def _retry_dead_letter(self):
        if letters := self.node.journal._db.execute("SELECT envelope FROM dead ORDER BY position").fetchall():
            envelope = schema.unpack_envelope(self.world.random.choice(letters)[0])
            if envelope.kind in JOB_KINDS:
                # A request is made again after a restart, and may find the letter dead again.
                self.plan.jobs[decode(envelope.payload)].revivals += 2
            self._ask(frames.RetryDeadLetter(envelope.id), lambda _: self.world.seen.update(["revived"]))

    def _repeat_key(self):
        if jobs := [job for job in self._sent if job.option == "key"]:
            job = self.world.random.choice(jobs[-4:])
            job.stream = None  # either copy may be the one that counts
            how = "send" if job.recipient == TOPIC else self.world.pick({"send": 1, "submit": 1})
            self.world.seen["repeated_key"] += self._handle().offer(job, how)

    def _ask(self, request=None, then=lambda _: None):
        if request is None:
            request = self.world.random.choice([frames.GetStats(), frames.GetStatus(), frames.Drain()])
        if isinstance(request, frames.GetStats):
            then = self._check_stats_later
        answer = self._handle().ask(request)
        answer.add_done_callback(
            lambda _: answer.exception() or answer.result().error or then(answer.result().value)
        )
        return answer

    def _check_stats_later(self, stats):
        self.world.after(0, self.referee.saw_stats, stats)  # a future would swallow the violation

    # The calm

    def _settle(self):
        """Undo what holds mail back, until there is none. Jobs still crash and stop their actors."""
        world, deadline = self.world, self.world.now + _PATIENCE_S
        while not self._is_quiet():
            if world.now > deadline:
                self._complain()
            if core := self.node.core:
                for view in core.tree.views():
                    if view.is_stopped:
                        self._ask(frames.ChangeChild("restart", view.spec.name))
                for box in core.messages.mailboxes.local:
                    if box.paused and box is box.child:
                        self._ask(frames.ChangeChild("resume", box.name))
            world.run(0.5)
        for request in (frames.Drain(), frames.GetStats()):
            answer = self._ask(request)
            require(world.run(_PATIENCE_S, answer.done), "calls_end", f"{request} got no answer")
        world.run(0.1)
        if not self._is_quiet():
            self._settle()

    def _waits(self):
        return [
            wait
            for handle in self.node.handles
            for wait in (
                *handle.calls,
                *(request for request, answer in handle.asks if not answer.done()),
                *(["unconfirmed mail"] if handle.client.outgoing.unconfirmed else []),
            )
        ]

    def _is_quiet(self):
        core = self.node.core
        if not core or core.tree.busy or self.node.disk_is_full or core.journal.dirty or self._waits():
            return False
        is_busy = any(process.holds_mail for process in core.messages.processes.all())
        is_busy = is_busy or core.reloader.current or core.reloader.waiting
        return not (is_busy or any(box.size for box in core.messages.mailboxes.local))

    def _complain(self):
        core = self.node.core
        stuck = (
            {box.name: box.size for box in core.messages.mailboxes.local if box.size} if core else "no node"
        )
        require(not stuck, "nothing_vanishes", f"mail is stuck: {stuck}")
        require(False, "calls_end", f"still waiting: {self._waits()}")
