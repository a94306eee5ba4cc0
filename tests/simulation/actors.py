"""An actor's process, as a generator that yields how long it sleeps. It follows `Line` and `Runner`."""

import math
from collections import deque

import msgspec
from msgspec.msgpack import decode

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Failure, Headers
from bulkheads.protocols.spec_codec import encode_spec

from .handles import Handle
from .plan import ADDED, HANDLER_TIMEOUT_S, HEARTBEAT_TIMEOUT_S, HELPER, TOPIC
from .world import Wire

_GATHER_S = 0.002
_WATCH_S = 0.015


class Exit(Exception):
    """Ends the process at once, with this code."""


class Crash(Exception):
    """Leaves a handler or `__init__`."""


class Process:
    def __init__(self, node, server, process_id, spec):
        self.id, self.spec, self.name = process_id, spec, spec.name
        self._node, self._world, self._plan, self._referee = node, node.world, node.plan, node.referee
        self.server = server
        self._out = node.wire_from(process_id)
        self.wire_in = Wire(self._world, self._arrive)
        self._arrived, self.inbox, self._past = deque(), deque(), {}
        self._results = frames.Results(0.0, [], {}, {}, [], [])
        self._ordinal, self._epoch, self._asked, self._sent_at, self._made = 1, 0, 0, 0.0, 0
        self._origin = self._world.new_origin()
        self._stopping = self._pinged = self._stops = self._quick = self._unsynced = False
        self._handle = self._state = None
        self.cursor = 0
        self.run = None
        self.alive = True
        self.frozen = False
        self.sick = False
        """It has given the node a reason to kill it."""
        self.goes_silent = False
        self._ticket, self._listening, self._overslept = 0, False, False
        self._life = self._live()
        self._world.after(0.001, self._resume, 0)

    # Scheduling

    def _resume(self, ticket):
        if ticket != self._ticket or not self.alive:
            return
        if self.frozen:
            self._overslept = True
            return
        self._ticket += 1
        try:
            sleep_s = next(self._life)
        except Exit as end:
            self.die(end.args[0])
        else:
            if sleep_s < math.inf:
                self._world.after(sleep_s, self._resume, self._ticket)

    def _arrive(self, data):
        self._arrived.append(frames.unpack_for_actor(data))
        self._nudge()

    def _nudge(self):
        if self._listening:
            self._world.after(0, self._resume, self._ticket)

    def _listen(self, seconds=math.inf):
        self._listening = True
        yield seconds
        self._listening = False

    def thaw(self):
        self.frozen = False
        if self._overslept:
            self._overslept = False
            self._resume(self._ticket)

    def die(self, code, *, blameless=False):
        if not self.alive:
            return
        self.alive = False
        if self.run:
            self.run.guilty |= not blameless
            self._world.seen["death_in_mid_batch"] += bool(self.inbox and self._results.durations_s)
        self._out.cut()
        if self._handle:
            self._handle.die()
        if self._ordinal == 1:
            self._plan.unused_processes[self.name] += self.spec.keyed
        self.server.reap(self, code)

    # The line

    def _send(self, frame):
        self._out.send(frames.pack(frame))
        self._sent_at = self._world.now

    def _take_in(self):
        match frame := self._arrived.popleft():
            case frames.Deliver() if frame.epoch == self._epoch:
                self.inbox += frame.mail
                self._past.update(frame.past)
            case frames.Deliver():
                self._world.seen["stale_delivery"] += 1
            case frames.Stop():
                self._stopping = True
            case frames.Ping():
                self._pinged = True
        return frame

    def _await(self, kind):
        while True:
            while not self._arrived:
                yield from self._listen()
            if isinstance(frame := self._take_in(), kind):
                return frame

    def _flush(self, *, give_back=False):
        results = self._results
        if give_back:
            results.returned_from = self._ordinal
            self._epoch += 1
            self.inbox.clear()
            self._past.clear()
        elif not results.durations_s:
            return
        self._unsynced |= bool(results.output or results.effects)
        results.started_at = self._world.wall
        self._send(results)
        self._results = frames.Results(0.0, [], {}, {}, [], [])

    def _ask(self, request):
        self._flush()
        self._asked += 1
        self._send(frames.Ask(self._asked, request))
        answer = yield from self._await(frames.Answer)
        self._unsynced = False
        return answer

    # Its life

    def _live(self):
        self._send(frames.Connected())
        begin = yield from self._await(frames.Init)
        self.name = begin.name
        try:
            yield from self._start(begin)
            if "/" in self.name or not self.spec.keyed:  # else a probe
                yield from self._serve()
        except Crash:
            yield from self._ask(frames.Exiting(Failure("crashed", "on purpose", "Crash")))
            raise Exit(1) from None
        yield from self._ask(frames.Exiting(Failure("normal", "") if self._stops else None))
        raise Exit(0)

    def _start(self, begin):
        if self.spec.replicas == 1:
            self._state = decode(begin.state) if begin.state else []
            self._referee.saw_state(self.name, self._state)
        yield self._world.random.uniform(0, 0.01)
        if self._world.chance(self._node.start_failure_rate):
            self._world.seen["failed_start"] += 1
            if self._world.chance(0.2):
                yield from self._hang()
            raise Crash if self._world.chance(0.7) else Exit(-11)
        self._world.seen["key_woke"] += "/" in self.name
        self._send(frames.Ready({"work": 1}, {"bulk": frames.Batching(4, 0.005)}, self._world.chance(0.3)))

    def _hang(self):
        self.sick = True
        yield math.inf

    def _serve(self):
        beat_s = HEARTBEAT_TIMEOUT_S / 4
        while True:
            if self.goes_silent:
                self._world.seen["silence"] += 1
                yield from self._hang()
            if self._pinged or self._world.now - self._sent_at >= beat_s:
                self._send(frames.Heartbeat(self._pinged))
                self._pinged = False
            while self._arrived:
                self._take_in()
            if self._stopping and self.inbox:
                self._flush(give_back=True)
            if self._stopping or self._stops:
                return
            if self.inbox:
                yield from self._work()
            elif not self._pinged:
                yield from self._listen(self._sent_at + beat_s + 0.001 - self._world.now)

    def _work(self):
        flushed_at = self._world.now
        while self.inbox and not (self._stopping or self._stops):
            began_at = self._world.now
            if began_at - flushed_at > _GATHER_S or not self._quick:
                self._flush()
                flushed_at = began_at
            envelope = self.inbox.popleft()
            self.cursor = self._ordinal * 2 + 1
            self._ordinal += 1
            if envelope.kind == "bulk":
                yield from self._handle_batch([envelope, *self.inbox])
                continue
            setback = (yield from self._handle_job(envelope)) if envelope.kind == "work" else None
            self.cursor -= 1
            self.run = None
            if setback:
                self._results.failures[len(self._results.durations_s)] = setback
            self._results.durations_s.append(self._world.now - began_at)
            self._quick = self._world.now - began_at < _GATHER_S
            if setback and setback.verdict != "dead":
                self._flush(give_back=True)
        self._flush()

    # Handlers

    def _handle_job(self, envelope):
        self.run = run = self._begin(envelope)
        world, job, effects = self._world, run.job, []
        yield from self._do_deed(run, envelope, effects)
        yield world.random.uniform(0, 0.0003)
        is_endless = job.ending == "retry_free"
        ending = job.ending if (job.always and not is_endless) or world.chance(0.5) else "quick"
        world.seen[ending] += 1
        match ending:
            case "slow":
                yield from self._be_slow()
                yield world.random.uniform(0, 0.2)
            case "gil" if job.deed not in ("call", "helper"):
                yield HANDLER_TIMEOUT_S * 0.8  # silent for twice the heartbeat timeout, yet healthy
            case "hang" | "hang_with_gil":
                if ending == "hang":
                    yield from self._be_slow()
                yield from self._hang()
            case "raise":
                run.guilty = True
                raise Crash
            case "segfault":
                raise Exit(-11)
            case "reject":
                return frames.AttemptFailure(Failure("rejected", "on purpose"))
            case "retry" | "retry_free" if self.spec.max_attempts > 1:
                run.guilty = ending == "retry"
                return frames.AttemptFailure(Failure("retries_exhausted", "on purpose"), ending, 0.02)
            case "stop":
                self._stops = True
        self._succeed(run, effects)
        return None

    def _handle_batch(self, batch):
        self._ordinal += len(self.inbox)
        self.inbox.clear()
        runs = [self._begin(envelope) for envelope in batch]
        self.run = runs[0] if len(runs) == 1 else None  # nobody is guilty until it has run alone
        yield 0.001
        if any(run.job.always and run.job.ending in ("raise", "segfault") for run in runs):
            self._world.seen["batch_crash"] += len(runs) > 1
            raise Exit(-11)
        for run in runs:
            self._succeed(run, [])
            self._results.durations_s.append(0.001 / len(runs))
        self.cursor -= 1
        self.run = None

    def _begin(self, envelope):
        run = self._plan.new_run(self._plan.jobs[decode(envelope.payload)], self.name)
        self._referee.began(run, envelope, self._node.processes)
        return run

    def _succeed(self, run, effects):
        results, run.succeeded = self._results, True
        results.replies[len(results.durations_s)] = frames.pack(run.number)
        results.output += [job.envelope for job in run.output]
        results.effects += effects
        if self._state is not None:
            self._state.append(run.number)
            results.state = frames.pack(self._state)

    def _be_slow(self):
        yield _WATCH_S
        self._flush(give_back=True)

    def _do_deed(self, run, envelope, effects):
        plan, job = self._plan, run.job
        past = self._past.pop(envelope.id, None)
        match job.deed:
            case "send":
                for _ in range(self._world.random.randint(1, 3)):
                    self._emit(run, envelope, plan.new_job(plan.any_name(), job.depth + 1))
            case "publish":
                self._emit(run, envelope, plan.new_job(TOPIC, job.depth + 1))
            case "forward":
                onward, headers = (
                    plan.new_job(plan.any_name(), job.depth + 1, plain=True),
                    envelope.headers or Headers(),
                )
                onward.answers, onward.priority = job, envelope.priority
                onward.envelope.priority, onward.envelope.reply_to = envelope.priority, envelope.reply_to
                onward.envelope.headers = Headers(
                    expires_at=headers.expires_at, answers=envelope.asked_id, notify=headers.notify
                )
                self._emit(run, envelope, onward)
            case "call":
                yield from self._call(envelope, plan.new_job(plan.any_name(), job.depth + 1, plain=True))
            case "helper" if self.name != HELPER:
                answer = yield from self._ask(
                    frames.Spawn(encode_spec(plan.specs[HELPER]), "", "helper", envelope.id)
                )
                if not answer.error:
                    yield from self._call(envelope, plan.new_job(HELPER, 3, plain=True))
            case "spawn":
                effects.append(frames.Spawn(encode_spec(plan.specs[self._world.random.choice(ADDED)])))
            case "watch":
                effects.append(frames.Watch(plan.any_name(), "down"))
            case "step":
                is_stored = bool(past and "step" in past.steps)
                self._referee.reached_step(run, is_stored)
                if not is_stored:
                    yield from self._ask(frames.SaveStep(envelope.id, "step", b"\x01"))
                    job.stepped.add(run.actor)

    def _emit(self, run, parent, job):
        self._made += 1
        job.cause, job.stream = run, self.name if self.spec.replicas == 1 else None
        job.envelope = msgspec.structs.replace(
            job.envelope,
            id=job.envelope.id or f"{self._origin}{self._made:08x}",
            sender=self.name,
            trace_id=parent.trace_id,
            parent_id=parent.id,
        )
        run.output.append(job)

    def _call(self, parent, job):
        if self._unsynced or self._results.output or self._results.effects:
            yield from self._ask(frames.Sync())
        self._handle = self._handle or Handle(self._node, self.name, self._nudge)
        job.envelope.trace_id, job.envelope.parent_id = parent.trace_id, parent.id
        if self._handle.offer(job, "submit", HANDLER_TIMEOUT_S * 0.4):
            self._world.seen["nested_call"] += 1
            yield from self._be_slow()
            while self._handle.calls:
                yield from self._listen()
