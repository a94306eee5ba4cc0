"""An actor process's connection to the node: the mail it holds, and the results it has yet to send.

Results gather while handlers are quick. When one is slow, a second thread sends what has gathered and
gives back the mail behind it, so that neither waits on it.
"""

from __future__ import annotations

import asyncio
import logging
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from time import sleep

from ...protocols import frames
from ...protocols.envelope import Envelope
from ...protocols.errors import ChildError
from ...protocols.runs import opened
from ..client.waiting import Clock, call_on
from .transport import ActorTransport

Order = frames.Deliver | frames.OpenKey | frames.CloseKey | frames.Interrupt

_LOOK_AGAIN_S = 0.001
_WATCH_S = 0.02
_WATCH_IDLE_ROUNDS = 10
_TOLD_UNHEARD = 256
_READ_ITSELF_S = 0.05


class ActorConnection:
    """All of it is guarded by `lock`, which nobody holds while a handler runs or the actor idles.

    Whichever thread reads a frame acts on it for all. Once there is an event loop, that reads as they come.
    """

    def __init__(self, transport: ActorTransport, clock: Clock, *, watches: bool = True) -> None:
        """Unless it `watches`, it has no second thread."""
        self.lock = threading.RLock()
        self.transport, self.clock, self.watches = transport, clock, watches
        self.inbox: deque[Envelope] = deque()
        self.past: dict[str, frames.PriorAttempts] = {}
        self.ordinal = 1
        """Of the first message in the inbox."""
        self.orders: deque[Order] = deque()
        """What a shared process has in place of an inbox."""
        self.is_shared = self.stopping = self.pinged = self.busy = self.idling = False
        self.is_debugged = False
        self.on_stop: Callable[[], None] = lambda: None
        self.unsynced = False
        """Output has been sent that the node may not have stored."""
        self.results = no_results()
        self.results_size = 0
        self.readers_left: dict[str, frames.ReaderLeft | None] = {}
        """By the ids of the running messages that have emitted."""
        self.sent_at = 0.0
        self.loop: asyncio.AbstractEventLoop | None = None
        self.notes: dict[object, object] = {}
        """For what is built on actors, and keeps something for as long as that loop runs."""
        self._loop_thread = 0
        self._items: dict[str, list[bytes]] = {}
        self._askers: dict[int, Callable[[frames.Answer], object]] = {}
        self._has_warned = self._will_look_again = False
        self._epoch = self._asked = self._told = 0
        self._needs_watcher = watches
        self._watcher: threading.Thread | None = None
        self._watch_again = threading.Semaphore(0)

    def greet(self, origins: tuple[str, ...] = ()) -> frames.Init:
        self.send(frames.Connected(origins))
        while not isinstance(frame := self._receive(), frames.Init):
            pass
        self.is_shared = frame.is_shared
        return frame

    # Frames in and out, for the holder of the lock

    def send(self, frame: frames.Frame) -> None:
        self.transport.send(frame)
        self.sent_at = self.clock.monotonic()
        if self.loop and self.transport.readable():  # a send can swallow the edge that the loop waits for
            self.transport.wake()

    def _receive(self) -> frames.ToActor:
        """Wait for the next frame, and take in what it says."""
        match frame := self.transport.receive():
            case frames.Deliver(consumer=0):
                if frame.epoch == self._epoch:
                    self.inbox += opened(frame.mail)
                    self.past.update(frame.past)
            case frames.Answer():
                if tell := self._askers.pop(frame.number, None):
                    tell(frame)
            case frames.Deliver() | frames.OpenKey() | frames.CloseKey() | frames.Interrupt():
                self.orders.append(frame)
            case frames.ReaderLeft() if frame.message_id in self.readers_left:
                self.readers_left[frame.message_id] = frame
            case frames.Stop():
                self.stopping = True
                self.on_stop()
            case frames.Ping():
                self.pinged = True
        return frame

    def read(self) -> None:
        while self.transport.readable():
            self._receive()

    def flush(self, *, give_back: bool = False) -> None:
        if self._items:
            self._send_items()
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
        self.results, self.results_size = no_results(), 0

    # Reading

    def listen_on(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self._loop_thread = loop, threading.get_ident()
        self.transport.listen(loop, self._on_readable)

    def _on_readable(self) -> None:
        if not self.lock.acquire(blocking=self.is_shared):
            # Its holder may be waiting for an answer, so the loop cannot wait. Nor need that holder read.
            if self.loop and not self._will_look_again:
                self._will_look_again = True
                self.loop.call_later(_LOOK_AGAIN_S, self._look_again)
            return
        try:
            self.read()
        finally:
            self.lock.release()
        if self.idling and self.loop and (self.has_news or not self.is_shared):
            self.loop.stop()

    def _look_again(self) -> None:
        self._will_look_again = False
        self._on_readable()

    @property
    def has_news(self) -> bool:
        return bool(self.inbox or self.orders or self.pinged or self.stopping)

    def poll(self) -> None:
        """Read what has come, in any thread."""
        with self.lock:
            self.read()
            if self.orders or (self.idling and self.has_news):
                self.transport.wake()

    @property
    def is_on_loop(self) -> bool:
        """The caller runs on the loop that reads frames."""
        return self.loop is not None and asyncio._get_running_loop() is self.loop

    def warn_if_on_loop(self, blocking: str, twin: str) -> None:
        if self.is_shared and self.is_on_loop and not self._has_warned:
            self._has_warned = True
            text = "`%s` in an async handler holds up all the others in its process. Use `await %s`."
            logging.getLogger("bulkheads").warning(text, blocking, twin)

    @property
    def is_read_by_another(self) -> bool:
        return self.is_shared and threading.get_ident() != self._loop_thread

    # Requests. The node takes them in order, and answers once their effects, and all before, are stored.

    def _begin_ask(
        self, request: frames.Request, consumer: int, tell: Callable[[frames.Answer], object]
    ) -> None:
        self.flush()
        self._asked += 1
        self._askers[self._asked] = tell
        self.send(frames.Ask(self._asked, request, False, consumer))

    def ask(self, request: frames.Request, consumer: int = 0) -> frames.Answer:
        answers: list[frames.Answer] = []
        if self.is_read_by_another:
            answered = self.clock.condition("the node", self.lock)

            def tell(answer: frames.Answer) -> None:
                answers.append(answer)
                answered.notify_all()

            with self.lock:
                self._begin_ask(request, consumer, tell)
            while not answered.until(lambda: answers, _READ_ITSELF_S):
                self.poll()  # the loop may be waiting for this very thread
            return answers[0]
        with self.lock:
            self._begin_ask(request, consumer, answers.append)
            while not answers:
                self._receive()
            self.unsynced = False
            if self.loop or not self.busy:
                self.transport.wake()  # this may have read frames that the main thread is waiting for
        return answers[0]

    async def aask(self, request: frames.Request, consumer: int = 0) -> frames.Answer:
        """On another loop than the actor's own, it blocks."""
        if not (self.is_on_loop and self.loop):
            return self.ask(request, consumer)
        answer: asyncio.Future[frames.Answer] = self.loop.create_future()
        with self.lock:
            self._begin_ask(request, consumer, partial(self._resolve, answer))
        return await answer

    def _resolve(self, future: asyncio.Future[frames.Answer], answer: frames.Answer) -> None:
        if not self.is_on_loop:
            call_on(future.get_loop(), self._resolve, future, answer)
        elif not future.done():
            future.set_result(answer)

    def ask_ahead(self, request: frames.Request, consumer: int = 0) -> None:
        """The wait for the next answer does for this one too."""
        with self.lock:
            self.send(frames.Ask(frames.UNANSWERED, request, False, consumer))

    def tell(self, frame: frames.Frame) -> None:
        """Send a frame that has no answer. Now and then this waits for the node, which bounds its queue."""
        with self.lock:
            self.send(frame)
            self._told += 1
            if self._told % _TOLD_UNHEARD:
                return
        self.ask(frames.Sync())

    # Streams

    def emit(self, message_id: str, data: bytes, *, gathers: bool) -> frames.ReaderLeft | None:
        """If it `gathers`, the item goes with all that others emit in this turn of the loop."""
        with self.lock:
            if not self.is_on_loop or not gathers:
                self.poll()
            if left := self.readers_left.setdefault(message_id, None):
                return left
            is_first = not self._items
            self._items.setdefault(message_id, []).append(data)
            if not (gathers and self.loop and self.is_on_loop):
                self._send_items()
            elif is_first:
                self.loop.call_soon(self._send_items)
        return None

    def _send_items(self) -> None:
        with self.lock:
            if items := self._items:
                self._items = {}
                self.send(frames.Emitted(items))

    # The second thread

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


def no_results() -> frames.Results:
    return frames.Results(0.0, [], {}, {}, [], [])


def granted(answer: frames.Answer) -> None:
    if answer.error:
        raise ChildError(answer.error.text, answer.error.reason)
