"""What one sender does: when each message is due, and how it is sent."""

from __future__ import annotations

import functools
import itertools
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from bulkheads import BulkheadsError, Child, Node

from .plan import ROOT, TOPIC, WARM_UP, BenchPlan, actor_name
from .tally import BenchTally, SequenceCheck

_ECHO = f"{__package__}.actors:Echo"
_BARE_PROBE_BYTES = 36
_SETTLE_S = 0.02


def schedule(plan: BenchPlan, number: int, start_at: float) -> Iterator[tuple[int, float]]:
    """Each of this sender's messages, once it is due: its number, and the time that its latency counts from.

    At a fixed rate that is when it should have been sent. A stall then shows in every message that it held
    up, and not only in the one that met it.
    """
    end_at = start_at + plan.seconds if plan.seconds else float("inf")
    for seq in itertools.count(number, plan.senders):
        now = time.monotonic()
        due_at = start_at + seq / plan.rate if plan.rate else now
        if (plan.messages and seq >= plan.messages) or (seq > 0 and max(now, due_at) >= end_at):
            return
        if due_at > now:
            time.sleep(due_at - now)
        yield seq, due_at


@dataclass
class SenderReport:
    sent: SequenceCheck = field(default_factory=SequenceCheck)
    replies: BenchTally = field(default_factory=BenchTally)
    error: str | None = None


class LoadSender:
    def __init__(self, node: Node, plan: BenchPlan, number: int) -> None:
        self.report = SenderReport()
        self._node, self._plan, self._number = node, plan, number
        self._refs = itertools.cycle(map(node.ref, [plan.target.name] if plan.target else plan.entrances))
        self._padding = "x" * max(0, plan.payload_bytes - _BARE_PROBE_BYTES)
        self._room = threading.Semaphore(plan.in_flight)
        self._lock = threading.Lock()
        self._operate: Callable[[int, float], None] = getattr(self, f"_{plan.operation}")

    def warm_up(self) -> None:
        if self._plan.target:
            return  # the user's handler may have effects, so it gets only what was asked for
        is_heavy = self._plan.operation in ("spawn", "kill") or self._plan.payload_bytes > 100_000
        for _ in range(1 if is_heavy else 200):
            self._operate(WARM_UP, 0.0)
        self._finish()
        self.report = SenderReport(error=self.report.error)

    def run(self, start_at: float) -> None:
        """Stops at the first failure, rather than fill a dead-letter queue with copies of it."""
        report = self.report
        try:
            for seq, due_at in schedule(self._plan, self._number, start_at):
                if report.error:
                    break
                report.sent.add(seq)
                self._operate(seq, due_at)
                if self._plan.target and report.sent.count == 1:
                    self._finish()  # a call that cannot work then leaves one dead letter, not a thousand
                self._await_room()
            self._finish()
        except BulkheadsError as error:
            report.error = report.error or str(error)

    def _await_room(self) -> None:
        """Before the next message is drawn, so that without a rate this wait is no part of its latency."""
        if self._plan.operation in ("submit", "handler"):
            self._room.acquire()
            self._room.release()

    def _finish(self) -> None:
        for _ in range(self._plan.in_flight):
            self._room.acquire()
        self._room.release(self._plan.in_flight)
        self._node.flush(self._plan.timeout_s)

    def _probe(self, seq: int, due_at: float) -> dict[str, Any]:
        return {"seq": seq, "due_at": due_at, "padding": self._padding}

    def _replied(self, seq: int, due_at: float) -> None:
        with self._lock:  # a future that is already done runs its callback on the sending thread
            self.report.replies.add(seq, due_at, time.monotonic())

    def _settled(self, seq: int, due_at: float, reply: Future[Any]) -> None:
        try:
            value = reply.result()
            self._replied(seq if self._plan.target else value["seq"], due_at)
        except BulkheadsError as error:
            self.report.error = self.report.error or str(error)
        finally:
            self._room.release()

    def _begin(self, kind: str, payload: Any, seq: int, due_at: float) -> None:
        self._room.acquire()
        reply = next(self._refs).submit(kind, payload, timeout_s=self._plan.timeout_s)
        reply.add_done_callback(functools.partial(self._settled, seq, due_at))

    # One method for each operation

    def _send(self, seq: int, due_at: float) -> None:
        next(self._refs).send("take", self._probe(seq, due_at))

    def _publish(self, seq: int, due_at: float) -> None:
        self._node.publish(TOPIC, "take", self._probe(seq, due_at))

    def _call(self, seq: int, due_at: float) -> None:
        reply = next(self._refs).call("take", self._probe(seq, due_at), timeout_s=self._plan.timeout_s)
        self._replied(reply["seq"], due_at)

    def _submit(self, seq: int, due_at: float) -> None:
        self._begin("take", self._probe(seq, due_at), seq, due_at)

    def _handler(self, seq: int, due_at: float) -> None:
        assert self._plan.target
        self._begin(self._plan.target.kind, self._plan.target.payload, seq, due_at)

    def _spawn(self, seq: int, due_at: float) -> None:
        name = f"spawned-{self._number}"
        self._node.start_child(ROOT, Child(name, _ECHO, durable=self._plan.durable, restart="temporary"))
        reply = self._node.ref(name).call("take", self._probe(seq, due_at), timeout_s=self._plan.timeout_s)
        self._replied(reply["seq"], due_at)
        self._node.terminate_child(name)

    def _kill(self, seq: int, due_at: float) -> None:
        ref = self._node.ref(actor_name(self._number))
        if seq == WARM_UP:
            self._victim: int = ref.call("pid", timeout_s=self._plan.timeout_s)
        os.kill(self._victim, signal.SIGKILL)
        reply = ref.call("take", self._probe(seq, due_at), timeout_s=self._plan.timeout_s)
        self._replied(reply["seq"], due_at)
        killed, self._victim = self._victim, ref.call("pid", timeout_s=self._plan.timeout_s)
        if self._victim == killed:
            self.report.error = f"Process {killed} answered after it was killed."
        if not self._plan.rate:
            time.sleep(_SETTLE_S)  # so that the next kill finds an idle actor
