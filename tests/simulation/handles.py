"""The real `Client`, on simulated sockets. Where it would block, the simulation goes on without it."""

import copy
from concurrent.futures import Future
from functools import partial
from types import SimpleNamespace
from unittest import mock

from bulkheads.protocols import frames
from bulkheads.protocols.envelope import Outcome
from bulkheads.protocols.errors import BulkheadsError, NodeDown
from bulkheads.runtime.client import client
from bulkheads.runtime.client.outbox import Outbox

from .world import Wire


class WouldBlock(Exception):
    pass


class NeverWaits:
    def wait(self, _):
        raise WouldBlock

    def notify_all(self):
        pass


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
    """It stands in for the client's `Link`."""

    thread = SimpleNamespace(start=lambda: None, ident=None)

    def __init__(self, node, sender="", on_outcome=lambda: None):
        self._node, self._world, self._on_outcome = node, node.world, on_outcome
        with mock.patch.object(client, "ClientTransport", lambda *_: self):
            self.client = client.Client(None, sender)
        self.origin = self.client._origin
        self.client._changed = NeverWaits()
        self.client._outbox = WatchedOutbox(node.referee)
        self.calls = []
        self.asks = []
        self._wires = {}
        self._direct_post = None
        self._tick_at = None
        node.attach(self)

    # The link

    def connect(self):
        """Returns the wires that lead here, by identity."""
        suffixes = ("", frames.SENDING, frames.DIRECT)
        self._wires = {suffix: self._node.wire_from(self.origin + suffix) for suffix in suffixes}
        self._wires[""].send(frames.pack(frames.Hello(frames.PROTOCOL)))
        return {
            self.origin: Wire(self._world, self._arrive),
            self.origin + frames.DIRECT: Wire(self._world, self._arrive_direct),
        }

    def send(self, frame):
        self._wires[frames.SENDING].send(frames.pack(frame))

    def send_direct(self, frame):
        self._world.seen["direct_call"] += 1
        self._wires[frames.DIRECT].send(frames.pack(frame))

    def wake(self):
        self._world.after(0, self._tick)

    def _tick(self):
        wait_s = None if self.client.down else self.client.on_time()
        now = self._world.now
        if wait_s is not None and not (self._tick_at and now < self._tick_at <= now + wait_s + 0.001):
            self._tick_at = now + wait_s + 0.001
            self._world.after(wait_s + 0.001, self._tick)

    def _arrive(self, data):
        if not self.client.down:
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
            self.client._hear(frames.unpack_for_handle(data).outcomes)
            if job not in self.calls:
                self.client._outbox.confirm(number)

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
            self._world.seen["full_mailbox"] += self.client._outbox.account(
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
        self.client._take(envelope, True)
        self.client._waiters.add(envelope.id, done)
        if number := self.client._send_call(envelope, True):
            self._direct_post = job, number

    def _end_call(self, job, outcome):
        self.calls.remove(job)
        if self._direct_post and self._direct_post[0] is job:
            self._direct_post = None
        if isinstance(outcome, Outcome):
            self._node.referee.heard(job, outcome)
        self._on_outcome()

    def ask(self, request):
        answer, ask = Future(), frames.Ask(next(self.client._numbers), request)
        if not self.client.down:
            self.client._tell(ask)
            ask.repeat = self.client._connected
            self.client._asks[ask.number] = ask, answer
            self.asks.append((request, answer))
        return answer
