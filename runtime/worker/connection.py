"""An actor process's connection to the node: the mail it holds, and the results it has yet to send.

Results gather while handlers are quick. When one is slow, a second thread sends what has gathered and
gives back the mail behind it, so that neither waits on it.
"""

from __future__ import annotations

import threading
from collections import deque
from time import sleep

from ...protocols import frames
from ...protocols.envelope import Envelope
from ...protocols.errors import ChildError
from ..client.waiting import Clock
from .transport import ActorTransport

_WATCH_S = 0.02
_WATCH_IDLE_ROUNDS = 10
_TOLD_UNHEARD = 256


class ActorConnection:
    """All of it is guarded by `lock`, which nobody holds while a handler runs or the actor idles."""

    def __init__(self, transport: ActorTransport, clock: Clock, *, watches: bool = True) -> None:
        """Unless it `watches`, it has no second thread."""
        self.lock = threading.RLock()
        self.transport, self.clock = transport, clock
        self.inbox: deque[Envelope] = deque()
        self.past: dict[str, frames.PriorAttempts] = {}
        self.ordinal = 1
        """Of the first message in the inbox."""
        self.stopping = False
        self.pinged = False
        self.unsynced = False
        """Output has been sent that the node may not have stored."""
        self.busy = False
        self.results = _no_results()
        self.results_size = 0
        self.sent_at = 0.0
        self._epoch = 0
        self._asked = self._told = 0
        self._needs_watcher = watches
        self._watcher: threading.Thread | None = None
        self._watch_again = threading.Semaphore(0)

    def greet(self, origins: tuple[str, ...] = ()) -> frames.Init:
        self.send(frames.Connected(origins))
        while not isinstance(frame := self.receive(), frames.Init):
            pass
        return frame

    def send(self, frame: frames.Frame) -> None:
        self.transport.send(frame)
        self.sent_at = self.clock.monotonic()

    def receive(self) -> frames.ToActor:
        """Wait for the next frame, and take in what it says."""
        match frame := self.transport.receive():
            case frames.Deliver() if frame.epoch == self._epoch:
                self.inbox += frame.mail
                self.past.update(frame.past)
            case frames.Stop():
                self.stopping = True
            case frames.Ping():
                self.pinged = True
        return frame

    def read(self) -> None:
        while self.transport.readable():
            self.receive()

    def flush(self, *, give_back: bool = False) -> None:
        results = self.results
        if give_back:
            results.returned_from = self.ordinal
            self._epoch += 1
            self.inbox.clear()
            self.past.clear()
        elif not results.durations_s:
            return
        self.unsynced = self.unsynced or bool(results.output or results.effects)
        results.started_at = self.clock.time() - sum(results.durations_s)
        self.send(results)
        self.results, self.results_size = _no_results(), 0

    def ask(self, request: frames.Request) -> frames.Answer:
        """Returns once the node has stored the request's effect, and all results before it."""
        with self.lock:
            self.flush()
            self._asked += 1
            self.send(frames.Ask(self._asked, request))
            while not (isinstance(frame := self.receive(), frames.Answer) and frame.number == self._asked):
                pass
            self.unsynced = False
            if not self.busy:
                self.transport.wake()  # this may have read frames that the idle loop is waiting for
            return frame

    def demand(self, request: frames.Request) -> None:
        if error := self.ask(request).error:
            raise ChildError(error.text, error.reason)

    def ask_ahead(self, request: frames.Request) -> None:
        """The node takes requests in order, so the wait for the next one does for this one too."""
        with self.lock:
            self._asked += 1
            self.send(frames.Ask(self._asked, request))

    def tell(self, frame: frames.Frame) -> None:
        """Send a frame that has no answer. Now and then this waits for the node, which bounds its queue."""
        with self.lock:
            self.send(frame)
            self._told += 1
            if self._told % _TOLD_UNHEARD == 0:
                self.ask(frames.Sync())

    def begin_work(self) -> None:
        self.busy = True
        if self._needs_watcher:
            self._needs_watcher = False
            if self._watcher is None:
                self._watcher = threading.Thread(target=self._watch, name="bulkheads-line", daemon=True)
                self._watcher.start()
            self._watch_again.release()

    def _watch(self) -> None:
        while self._watch_again.acquire():
            seen = found_slow = idle_rounds = 0
            while idle_rounds < _WATCH_IDLE_ROUNDS:
                sleep(_WATCH_S)
                if self.ordinal != seen:  # all is well, and the lock is not worth a fight
                    seen, idle_rounds = self.ordinal, 0
                    continue
                with self.lock:
                    if self.busy and self.ordinal == seen != found_slow:
                        found_slow = seen
                        self.flush(give_back=True)
                    idle_rounds = idle_rounds + 1 if self.ordinal == seen else 0
                    seen = self.ordinal
                    self._needs_watcher = idle_rounds >= _WATCH_IDLE_ROUNDS


def _no_results() -> frames.Results:
    return frames.Results(0.0, [], {}, {}, [], [])
