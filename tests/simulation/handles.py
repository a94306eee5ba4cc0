"""The real `Client`, on simulated sockets. Where it would block, the simulation goes on without it."""

import copy
import math
from concurrent.futures import Future
from functools import partial

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Outcome
from bulkheads.protocols.errors import BulkheadsError, NodeDown
from bulkheads.runtime.client.client import Client
from bulkheads.runtime.client.outbox import BATCH_MESSAGES, Outbox
from bulkheads.runtime.client.waiting import AsyncCondition, Clock

from .world import Wire


class WouldBlock(Exception):
    pass


class NeverWaits(AsyncCondition):
    def wait(self, _):
        raise WouldBlock


class WorldClock(Clock):
    def __init__(self, world):
        self.monotonic = lambda: world.now

    def condition(self, what, lock=None):
        return NeverWaits(self, what, lock)


class WatchedOutbox(Outbox):
    def __init__(self, referee):
        super().__init__()
        self._referee = referee

    def confirm(self, number):
        for post, _ in self.unconfirmed:
            if post.number <= number:
                self._referee.accepted(post.mail)
        super().confirm(number)


class Handle:
    """It is the client's transport."""

    in_callback = False
    batch_messages = BATCH_MESSAGES

    def __init__(self, node, sender="", on_outcome=lambda: None):
        self._node, self._world, self._on_outcome = node, node.world, on_outcome
        self.client = Client(None, sender, new_transport=lambda *_: self, clock=WorldClock(node.world))
        self.origin = self.client.outgoing.origin
        self.client.outgoing.outbox = WatchedOutbox(node.referee)
        self._asking = []
        self.calls = []
        self.asks = []
        self._wires = {}
        self._direct_post = None
        self._tick_at = None
        node.attach(self)

    # The transport

    def start(self):
        pass

    def connect(self):
        """Returns the wires that lead here, by identity."""
        suffixes = ("", frames.SENDING, frames.DIRECT)
        self._wires = {suffix: self._node.wire_from(self.origin + suffix) for suffix in suffixes}
        self._wires[""].send(frames.pack(frames.Hello(frames.PROTOCOL)))
        return {
            self.origin: Wire(self._world, self._arrive),
            self.origin + frames.DIRECT: Wire(self._world, self._arrive_direct),
        }

    def send(self, frame, direct=False):
        self._world.seen["direct_call"] += direct
        self._wires[frames.DIRECT if direct else frames.SENDING].send(frames.pack(frame))

    def wake(self):
        self._world.after(0, self._tick)

    def _tick(self):
        now = self._world.now
        wait_s = math.inf if self.client.is_down else self.client.on_time() - now
        if wait_s < math.inf and not (self._tick_at and now < self._tick_at <= now + wait_s + 0.001):
            self._tick_at = now + wait_s + 0.001
            self._world.after(wait_s + 0.001, self._tick)

    def _arrive(self, data):
        if not self.client.is_down:
            frame = frames.unpack_for_handle(data)
            self._world.seen["refused_post"] += isinstance(frame, frames.Refused)
            try:
                self.client.on_frame(frame)
            except NodeDown:
                self.die()
            self._tick()

    def _arrive_direct(self, data):
        if self._direct_post:
            job, number = self._direct_post
            self.client.requests.on_outcomes(frames.unpack_for_handle(data).outcomes)
            if job not in self.calls:
                self.client.outgoing.outbox.confirm(number)

    def die(self):
        self.client.on_down("gone")
        for wire in self._wires.values():
            wire.cut()
        self._node.detach(self)

    # What its user does

    def offer(self, job, how, timeout_s=None):
        """False if the handle did not take the message."""
        envelope, done = copy.copy(job.envelope), partial(self._end_call, job)
        try:
            if how == "send":
                self.client.send(envelope)
            elif how == "call" and self._direct_post is None:
                self._call(job, envelope, done)
            else:
                self.client.submit(envelope, done, timeout_s=timeout_s)
        except WouldBlock:
            self._world.seen["full_mailbox"] += self.client.outgoing.outbox.allowance(
                frames.room_name(envelope)
            ).starved
            return False
        except BulkheadsError:
            return False
        job.envelope.id = envelope.id
        if how != "send":
            self.calls.append(job)
        return True

    def _call(self, job, envelope, done):
        if not self.client.outgoing.take(envelope, False, True):
            self.client._take_with_room(envelope, False, True, None)
        self.client.requests.listen(envelope, done)
        if number := self.client.outgoing.send_call(envelope, True):
            self._direct_post = job, number

    def _end_call(self, job, outcome):
        self.calls.remove(job)
        if self._direct_post and self._direct_post[0] is job:
            self._direct_post = None
        if isinstance(outcome, Outcome):
            self._node.referee.heard(job, outcome)
        self._on_outcome()

    def ask(self, request):
        answer = Future()
        if not self.client.is_down:
            self._asking.append(self.client.requests.asking(request, None))
            self._asking[-1].__enter__().set = lambda value: (
                answer.set_exception(value) if isinstance(value, Exception) else answer.set_result(value)
            )
            self.asks.append((request, answer))
        return answer
