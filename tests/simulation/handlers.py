"""What a handler does with a job, as a generator that yields how long it sleeps."""

import math

import msgspec
from msgspec.msgpack import decode

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Failure, Headers
from bulkheads.protocols.spec_codec import encode_spec

from .handles import Handle
from .plan import ADDED, HANDLER_TIMEOUT_S, HELPER, TOPIC, has_order


class Exit(Exception):
    """Ends the process at once, with this code."""


class Crash(Exception):
    """Leaves a handler or `__init__`."""


class Runner:
    """A process, or one consumer in a shared one. A subclass gives `_live`, `_ask` and `_be_slow`."""

    def __init__(self, node, spec, name):
        self.spec, self.name = spec, name
        self._node, self._world, self._plan, self._referee = node, node.world, node.plan, node.referee
        self._past, self._results = {}, frames.Results(0.0, [], {}, {}, [], [])
        self._origin, self._made = self._world.new_origin(), 0
        self._stops = self._unsynced = False
        self._handle = self._state = self.run = None
        self.alive = True
        self.frozen = False
        self.sick = False
        """It has given the node a reason to kill it."""
        self._ticket, self._listening, self._overslept = 0, False, False
        self._life = self._live()

    # Scheduling

    @property
    def _is_held(self):
        return self.frozen

    def _resume(self, ticket):
        if ticket != self._ticket or not self.alive:
            return
        if self._is_held:
            self._overslept = True
            return
        self._ticket += 1
        try:
            sleep_s = self._go_on()
        except Exit as end:
            self._exit(end.args[0])
        else:
            if sleep_s < math.inf:
                self._world.after(sleep_s, self._resume, self._ticket)

    def _go_on(self):
        return next(self._life, math.inf)

    def _nudge(self):
        if self._listening:
            self._world.after(0, self._resume, self._ticket)

    def _listen(self, seconds=math.inf):
        self._listening = True
        yield seconds
        self._listening = False

    def catch_up(self):
        if self._overslept:
            self._overslept = False
            self._world.after(0, self._resume, self._ticket)

    def _hang(self):
        self.sick = True
        yield math.inf

    def _hold_gil(self, seconds):
        yield seconds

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
                yield from self._hold_gil(HANDLER_TIMEOUT_S * 0.8)  # twice the heartbeat timeout, yet healthy
            case "hang":
                yield from self._be_slow()
                yield from self._hang()
            case "hang_with_gil":
                self.sick = True
                yield from self._hold_gil(math.inf)
            case "raise":
                run.guilty = True
                raise Crash
            case "segfault":
                run.guilty = True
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
        runs = [self._begin(envelope) for envelope in batch]
        self.run = runs[0] if len(runs) == 1 else None  # nobody is guilty until it has run alone
        yield 0.001
        if any(run.job.always and run.job.ending in ("raise", "segfault") for run in runs):
            self._world.seen["batch_crash"] += len(runs) > 1
            raise Exit(-11)
        for run in runs:
            self._succeed(run, [])
            self._results.durations_s.append(0.001 / len(runs))
        self.run = None

    def _begin(self, envelope):
        run = self._plan.new_run(self._plan.jobs[decode(envelope.payload)], self.name)
        self._referee.began(run, envelope, self._node.runners)
        return run

    def _succeed(self, run, effects):
        results, run.succeeded = self._results, True
        results.replies[len(results.durations_s)] = frames.pack(run.number)
        results.output += [job.envelope for job in run.output]
        results.effects += effects
        if self._state is not None:
            self._state.append(run.number)
            results.state = frames.pack(self._state)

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
                run.was_held_up = True  # it may wait for the last helper of that name to stop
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
        job.cause, job.stream = run, self.name if has_order(self.spec) else None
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
