"""The callers: the numbered stream, and the bystander's steady customer."""

from __future__ import annotations

import threading
import time
from collections import Counter
from concurrent.futures import wait

from bulkheads import BulkheadsError, CallTimeout, Node, Reply

from .actors import KEYS, ChaosCrowd, ChaosWorker, Probed

_CALL_EVERY = 25
_SHARED_EVERY = 50
_BYSTANDER_PAUSE_S = 0.005
_GIVE_UP_AFTER = 3


class Load:
    """Sends 0, 1, 2 and so on to the worker. Some go as calls, whose replies are checked.

    Now and then it sends the crowd and one of the keys the next number of their own.
    """

    def __init__(self, node: Node) -> None:
        self._worker = node.ref("worker")
        self._node = node
        self.to_shared: Counter[str] = Counter()
        self._open: dict[int, Reply[int]] = {}
        self.sent = 0
        self.calls = 0
        self.bad_replies = 0

    def send_until(self, end: int) -> None:
        for number in range(self.sent, end):
            if number % _CALL_EVERY:
                self._worker.send(ChaosWorker.work, number)
            else:
                self._open[number] = self._worker.submit(ChaosWorker.work_and_reply, number)
                self.calls += 1
            self.sent = number + 1
            if not number % _SHARED_EVERY:
                for name in ("crowd", f"keys/{number // _SHARED_EVERY % KEYS}"):
                    self._node.ref(name).send(ChaosCrowd.work, self.to_shared[name])
                    self.to_shared[name] += 1

    def check_replies(self, timeout_s: float = 0) -> int:
        """Returns how many calls have had neither a reply nor an error."""
        if timeout_s:
            wait(self._open.values(), timeout_s)
        for number in [number for number, reply in self._open.items() if reply.done()]:
            reply = self._open.pop(number)
            self.bad_replies += reply.exception() is not None or reply.result() != number
        return len(self._open)


class BystanderProbe:
    """Calls the bystander from a thread, and files each round trip under the `phase` in which it ended."""

    def __init__(self, node: Node, patience_s: float) -> None:
        self._node = node
        self._bystander = node.ref("bystander")
        self._patience_s = patience_s
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="chaos-onlooker", daemon=True)
        self.phase = "no_faults"
        self.latencies_s: dict[str, list[float]] = {"no_faults": [], "actor_faults": [], "node_faults": []}
        self.hung = 0
        self.bad_replies = 0

    def __enter__(self) -> None:
        self._thread.start()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._stopping.set()
        if kind is not KeyboardInterrupt:
            self._thread.join()

    def _run(self) -> None:
        while not self._stopping.wait(_BYSTANDER_PAUSE_S):
            began, phase = time.monotonic(), self.phase
            try:
                self._bystander.call(Probed.probe, timeout_s=self._patience_s)
            except CallTimeout:
                self.hung += 1
                if self.hung == _GIVE_UP_AFTER:
                    self._node.stop()  # a sender waits for a silent node for ever, and this frees it
                    return
            except BulkheadsError:
                self.bad_replies += 1
            else:
                # A call that spans an outage of the whole node belongs to it, at whichever end.
                self.latencies_s[phase if phase == "node_faults" else self.phase].append(
                    time.monotonic() - began
                )
