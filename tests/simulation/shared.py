"""One message, or one key, in a shared process. It follows `SharedRunner`."""

import math

from msgspec.msgpack import decode

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Failure

from .handlers import Crash, Exit, Runner


class Interrupted(Exception):
    pass


class Consumer(Runner):
    def __init__(self, node, process, order):
        self.process, self.number, self._first = process, order.consumer, order
        super().__init__(node, process.spec, getattr(order, "name", process.name))
        self.id = f"{process.id}.{self.number}"
        self._delivery = None if self.spec.keyed else order
        self._is_closing = self._is_interrupted = self._is_deaf = self._is_handling = self._was_used = False
        self._world.after(0, self._resume, 0)

    @property
    def _is_held(self):
        return self.process.frozen or self.process.holder not in (None, self)

    def _go_on(self):
        if self._is_interrupted and self._is_handling and not (self._is_deaf or self.process.holder):
            self._is_handling = self._listening = False
            return self._life.throw(Interrupted())
        return super()._go_on()

    def _exit(self, code):
        self.process.die(code)

    def give(self, delivery):
        self._delivery = delivery
        self._nudge()

    def close(self):
        if not self._is_closing:
            self._is_closing = True
            self._nudge()

    def interrupt(self):
        if self._delivery:
            self._is_interrupted = True
            if self._is_handling and not self._is_deaf:
                self._world.after(0, self._resume, self._ticket)

    def end(self):
        self.alive = False
        self._plan.unused_processes[self.name] += self.spec.keyed and not self._was_used
        if self._handle:
            self._handle.die()

    def _live(self):
        failure, was_running = None, False
        try:
            if self.spec.keyed:
                yield from self._open()
            while self._delivery or (self.spec.keyed and not self._is_closing):
                if not self._delivery:
                    yield from self._listen()
                    continue
                was_running = True
                yield from self._take(self._delivery)
                was_running = self._is_interrupted = False
                if self._stops and self.spec.keyed:
                    failure = Failure("normal", "it called ctx.stop()")
                    break
        except Crash:
            failure = Failure("crashed", "on purpose", "Crash")
        except Interrupted:
            self._world.seen["interrupted"] += 1
            failure = Failure("interrupted", "")
            if self.run:
                self.run.guilty |= self.sick or self.run.was_held_up or self.process.sick
        self._is_handling, self.run = False, None
        if failure or self.spec.keyed:
            self.process.send(frames.ConsumerEnded(self.number, failure, was_running))
        self.end()
        self.process.forget(self, stops=self._stops and not self.spec.keyed)
        yield math.inf

    def _open(self):
        self._state = decode(self._first.state) if self._first.state else []
        self._referee.saw_state(self.name, self._state)
        yield self._world.random.uniform(0, 0.002)
        if self._world.chance(self._node.start_failure_rate):
            raise Crash if self._world.chance(0.7) else Exit(-11)
        self._world.seen["shared_key_woke"] += 1
        if not self._is_closing:
            self.process.send(frames.KeyOpened(self.number))

    def _take(self, delivery):
        mail, began_at, self._past, self._was_used = delivery.mail, self._world.now, delivery.past, True
        self._results = results = frames.Results(self._world.wall, [], {}, {}, [], [], consumer=self.number)
        self._world.seen["side_by_side"] += bool(self.process.runs)
        self._is_handling = True
        if self.spec.rate_limit or self.spec.key_rate_limit:
            self.process.send(frames.Began(self.number))
        if mail[0].kind == "bulk":
            yield from self._handle_batch(mail)
        else:
            if mail[0].kind == "work" and (setback := (yield from self._handle_job(mail[0]))):
                results.failures[0] = setback
            results.durations_s.append(self._world.now - began_at)
        self._is_handling, self.run, self._delivery = False, None, None
        self._unsynced |= bool(results.output or results.effects)
        self.process.send(results)
        self._results = frames.Results(0.0, [], {}, {}, [], [])

    def _begin(self, envelope):
        self.process.note_runs([run := super()._begin(envelope)])
        return run

    def _ask(self, request):
        answers = []
        self.process.ask_for(self, request, lambda answer: (answers.append(answer), self._nudge()))
        while not answers:
            yield from self._listen()
        self._unsynced = False
        return answers[0]

    def _be_slow(self):
        yield 0.015

    def _hang(self):
        self._is_deaf = self._world.chance(0.4)
        if self._is_deaf:
            self.run.guilty = self.process.sick = True
        yield from super()._hang()

    def _hold_gil(self, seconds):
        """Half the time it only blocks the event loop, which the process can tell the node."""
        process, is_told = self.process, self._world.chance(0.5)
        process.holder, self._is_deaf = self, True
        process.sick |= self.sick
        self.run.guilty |= self.sick
        self.run.was_held_up = True
        yield 0.3
        if is_told:
            self._world.seen["loop_blocked"] += 1
            process.send(frames.LoopBlocked(self.number, 0.3))
        else:
            for run in process.runs:
                run.was_held_up = True
        yield seconds - 0.3
        if is_told:
            process.send(frames.LoopBlocked(0))
        process.holder, self._is_deaf = None, False
        process.let_go()
