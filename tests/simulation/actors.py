"""An actor's process. It follows `ActorConnection` and `Runner`."""

from collections import deque

from msgspec.msgpack import decode

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Failure
from bulkheads.protocols.runs import has_runs, opened

from .handlers import Crash, Exit, Runner
from .plan import HEARTBEAT_TIMEOUT_S, has_order
from .shared import Consumer
from .world import Wire

_GATHER_S = 0.002
_WATCH_S = 0.015


class Process(Runner):
    def __init__(self, node, server, process_id, spec):
        super().__init__(node, spec, spec.name)
        self.id, self.server = process_id, server
        self._out = node.wire_from(process_id)
        self.wire_in = Wire(self._world, self._arrive)
        self._arrived, self.inbox = deque(), deque()
        self._ordinal, self._epoch, self._asked, self._sent_at = 1, 0, 0, 0.0
        self._stopping = self._pinged = self._quick = self._has_started = self.is_shared = False
        self.cursor = 0
        self.goes_silent = False
        self.consumers, self.answers = {}, {}
        self._lately = []
        """The runs that have begun since it last had none."""
        self.holder = None
        """The consumer that keeps all the others from running."""
        self._world.after(0.001, self._resume, 0)

    @property
    def _is_held(self):
        return self.frozen or self.holder is not None

    @property
    def runs(self):
        return [runner.run for runner in (self, *self.consumers.values()) if runner.run]

    def let_go(self):
        for runner in (self, *self.consumers.values()):
            runner.catch_up()

    def thaw(self):
        self.frozen = False
        self.let_go()

    def _exit(self, code):
        self.die(code)

    def _arrive(self, data):
        self._arrived.append(frames.unpack_for_actor(data))
        self._nudge()

    def die(self, code, *, blameless=False):
        if not self.alive:
            return
        self.alive = False
        if self.run:
            self.run.guilty |= not blameless
            self._world.seen["death_in_mid_batch"] += bool(self.inbox and self._results.durations_s)
        for consumer in list(self.consumers.values()):
            consumer.end()
        # Among others, a message cannot be told from the one that killed them.
        if len(self._lately) == 1 and not blameless:
            self._lately[0].guilty = True
        self._out.cut()
        if self._handle:
            self._handle.die()
        if self._ordinal == 1 and not self.is_shared:
            self._plan.unused_processes[self.name] += self.spec.keyed
        elif self.is_shared and not self._has_started:
            self._plan.unused_processes[self.name + "/"] += self.spec.keyed
        self.server.reap(self, code)

    # The line

    def send(self, frame):
        self._out.send(frames.pack(frame))
        self._sent_at = self._world.now

    def _take_in(self):
        match frame := self._arrived.popleft():
            case frames.Answer() if self.is_shared and frame.number in self.answers:
                self.answers.pop(frame.number)(frame)
                return None
            case frames.OpenKey() | frames.Deliver() | frames.CloseKey() | frames.Interrupt() if (
                self.is_shared
            ):
                self._obey(frame)
            case frames.Deliver() if frame.epoch == self._epoch:
                self.inbox += opened(frame.mail)
                self._world.seen["run_delivered"] += has_runs(frame.mail)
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
        self.send(results)
        self._results = frames.Results(0.0, [], {}, {}, [], [])

    def _ask(self, request):
        self._flush()
        self._asked += 1
        self.send(frames.Ask(self._asked, request))
        answer = yield from self._await(frames.Answer)
        self._unsynced = False
        return answer

    # Its life

    def _live(self):
        self.send(frames.Connected())
        begin = yield from self._await(frames.Init)
        self.name, self.is_shared = begin.name, begin.is_shared
        try:
            yield from self._start(begin)
            if "/" in self.name or self.is_shared or not self.spec.keyed:  # else a probe
                yield from self._serve()
        except Crash:
            yield from self._ask(frames.Exiting(Failure("crashed", "on purpose", "Crash")))
            raise Exit(1) from None
        yield from self._ask(frames.Exiting(Failure("normal", "") if self._stops else None))
        raise Exit(0)

    def _start(self, begin):
        if has_order(self.spec) and not self.is_shared:
            self._state = decode(begin.state) if begin.state else []
            self._referee.saw_state(self.name, self._state)
        yield self._world.random.uniform(0, 0.01)
        if self._world.chance(self._node.start_failure_rate):
            self._world.seen["failed_start"] += 1
            if self._world.chance(0.2):
                yield from self._hang()
            raise Crash if self._world.chance(0.7) else Exit(-11)
        self._world.seen["key_woke"] += "/" in self.name
        self._has_started = True
        self.send(frames.Ready({"work": 1}, {"bulk": frames.Batching(4, 0.005)}, self._world.chance(0.3)))

    def _serve(self):
        beat_s = HEARTBEAT_TIMEOUT_S / 4
        while True:
            if self.goes_silent:
                self._world.seen["silence"] += 1
                yield from self._hang()
            if self._pinged or self._world.now - self._sent_at >= beat_s:
                self.send(frames.Heartbeat(self._pinged))
                self._pinged = False
            while self._arrived:
                self._take_in()
            if self._stopping and self.inbox:
                self._flush(give_back=True)
            if self._stopping or self._stops:
                for consumer in self.consumers.values():
                    consumer.close()
                if not self.consumers:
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
                batch = [envelope, *self.inbox]
                self._ordinal += len(self.inbox)
                self.inbox.clear()
                yield from self._handle_batch(batch)
                self.cursor -= 1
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

    def _be_slow(self):
        yield _WATCH_S
        self._flush(give_back=True)

    # Shared

    def _obey(self, order):
        consumer = self.consumers.get(order.consumer)
        if isinstance(order, frames.Deliver | frames.OpenKey):
            if self._stopping or self._stops:
                return
            self.cursor = (self.cursor // 2 + 1) * 2 + 1
        match order:
            case frames.OpenKey():
                self.consumers[order.consumer] = Consumer(self._node, self, order)
            case frames.Deliver() if not self.spec.keyed:
                self.consumers[order.consumer] = Consumer(self._node, self, order)
            case frames.Deliver() if consumer:
                consumer.give(order)
            case frames.CloseKey() if consumer:
                consumer.close()
            case frames.Interrupt() if consumer:
                consumer.interrupt()

    def note_runs(self, runs):
        self._lately = [*(self._lately if self.runs else ()), *runs]

    def ask_for(self, consumer, request, then):
        self._asked += 1
        self.answers[self._asked] = then
        self.send(frames.Ask(self._asked, request, False, consumer.number if self.spec.keyed else 0))

    def forget(self, consumer, *, stops):
        del self.consumers[consumer.number]
        self._stops |= stops
        self._nudge()
