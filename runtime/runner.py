"""Run handlers on the mail that an actor holds, and record what became of each message."""

from __future__ import annotations

import asyncio
import os
import signal
import traceback
from collections.abc import Callable
from time import perf_counter
from typing import Any

from ..protocols import frames
from ..protocols.codec import encode
from ..protocols.envelope import NO_REPLY, Failure
from ..protocols.errors import InvalidMessage, Reject, Retry, suggest
from ..protocols.frames import Setback
from ..protocols.pipes import wire_text
from ..protocols.specs import Child
from .context import Abandon, Context
from .line import Line
from .port import ActorPort, Work, inside
from .schema import Blueprint, Mismatch, Signature
from .state import StateKeeper

_GATHER_S = 0.002
_GATHER_BYTES = 256 * 1024
_OUR_FOLDER = os.path.dirname(__file__)


class Handler:
    __slots__ = ("method", "quick", "signature")

    def __init__(self, method: Callable[..., Any], signature: Signature) -> None:
        self.method = method
        self.signature = signature
        self.quick = False
        """Its last run was. Before any other, results are sent, in case it holds the GIL."""


class Runner:
    """Any exception that leaves `work` is a crash."""

    def __init__(
        self,
        actor: Any,
        blueprint: Blueprint,
        spec: Child,
        line: Line,
        port: ActorPort,
        state: StateKeeper | None,
        cursor_fd: int,
        ctx: Context,
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        self._ctx = ctx
        self._line = line
        self._port = port
        self._state = state
        self._cursor_fd = cursor_fd
        self._loop = loop
        self._max_cpu_s = spec.max_cpu_s
        self._handlers = {kind: Handler(getattr(actor, kind), s) for kind, s in blueprint.handlers.items()}
        self._fallback = next((h for h in self._handlers.values() if h.signature.options.any_kind), None)

    def ready_frame(self) -> frames.Ready:
        signatures = {kind: handler.signature for kind, handler in self._handlers.items()}
        return frames.Ready(
            {
                kind: s.payload.version
                for kind, s in signatures.items()
                if s.payload and not s.options.any_kind
            },
            {
                kind: frames.Batching(s.options.batch_size, s.options.batch_wait_s)
                for kind, s in signatures.items()
                if s.options.batch_size
            },
        )

    def work(self) -> None:
        """Handle all the mail in the inbox, and send the results."""
        line, lock, inbox, cursor_fd = self._line, self._line.lock, self._line.inbox, self._cursor_fd
        began_at = flushed_at = perf_counter()
        while True:
            with lock:
                if not inbox or line.stopping or self._ctx._stops:
                    line.busy = False
                    line.flush()
                    return
                handler = self._handlers.get(inbox[0].kind, self._fallback)
                if (
                    began_at - flushed_at > _GATHER_S
                    or line.results_size > _GATHER_BYTES
                    or not (handler and handler.quick)
                ):
                    line.flush()
                    flushed_at = began_at
                ordinal = line.ordinal
                work = self._ctx._running = self._take(handler, began_at)
                line.begin_work()
            # The fork server reads this offset after a death, and so names the culprit however it died.
            os.lseek(cursor_fd, ordinal * 2 + 1, 0)
            if self._max_cpu_s:
                signal.setitimer(signal.ITIMER_PROF, self._max_cpu_s)
            inside.set(work)
            try:
                ends = self._run(work, handler) if work.batch is None else self._run_batch(work, handler)
            finally:
                work.open = False
            if self._max_cpu_s:
                signal.setitimer(signal.ITIMER_PROF, 0)
            if self._port.client:
                self._port.flush()
            ended_at = perf_counter()
            with lock:
                self._record(work, ends, ended_at - began_at)
            os.lseek(cursor_fd, ordinal * 2, 0)
            if handler:
                handler.quick = ended_at - began_at < _GATHER_S
            began_at = ended_at

    def _take(self, handler: Handler | None, began_at: float) -> Work:
        line = self._line
        work = Work(line.inbox.popleft(), began_at)
        line.ordinal += 1
        line.slow = False
        if line.past:
            work.past = line.past.pop(work.envelope.id, None)
        if handler and handler.signature.options.batch_size:
            # The node delivers a batch whole, and with nothing behind it.
            work.batch = [work.envelope, *line.inbox]
            line.ordinal += len(line.inbox)
            line.inbox.clear()
            line.past.clear()
        return work

    def _run(self, work: Work, handler: Handler | None) -> tuple[bytes | Setback]:
        envelope = work.envelope
        if handler is None:
            mend = suggest(envelope.kind, self._handlers)
            text = f"{envelope.recipient!r} has no handler {envelope.kind!r}. {mend}"
            return (Setback(Failure("no_handler", text)),)
        signature = handler.signature
        try:
            if signature.payload and not (signature.optional and envelope.payload == NO_REPLY):
                version = 0 if handler is self._fallback and not signature.payload.steps else envelope.version
                value = handler.method(signature.payload.load(envelope.payload, version))
            elif envelope.payload == NO_REPLY:
                value = handler.method()
            else:
                raise Mismatch("invalid_payload", f"the handler {signature.kind!r} takes no payload")
            if signature.is_async or (value is not None and asyncio.iscoroutine(value)):
                value = self._loop().run_until_complete(value)
            reply = NO_REPLY if work.forwarded else _encode_reply(signature, value)
            if self._state:
                work.state = self._state.capture()
        except (Mismatch, Reject, Retry, Abandon) as error:
            return (self._undo(work, _setback(error)),)
        return (reply,)

    def _run_batch(self, work: Work, handler: Handler | None) -> list[bytes | Setback]:
        assert work.batch and handler and handler.signature.payload
        signature, ends, items = handler.signature, dict[int, bytes | Setback](), {}
        for place, envelope in enumerate(work.batch):
            try:
                items[place] = handler.signature.payload.load(envelope.payload, envelope.version)
            except Mismatch as mismatch:
                ends[place] = _setback(mismatch)
        try:
            if items:
                values = handler.method(list(items.values()))
                if asyncio.iscoroutine(values):
                    values = self._loop().run_until_complete(values)
                ends.update(zip(items, _batch_ends(signature, values, len(items)), strict=True))
                if all(isinstance(end, Setback) for end in ends.values()):
                    self._undo(work, None)
                elif self._state:
                    work.state = self._state.capture()
        except (Mismatch, Reject, Retry, Abandon) as error:
            setback = _setback(error)
            if len(items) > 1 and not isinstance(error, Retry):
                setback.verdict = "alone"  # nobody knows which item is at fault until each has run alone
            ends.update(dict.fromkeys(items, self._undo(work, setback)))
        return [ends[place] for place in range(len(work.batch))]

    def _undo(self, work: Work, setback: Any) -> Any:
        work.output = work.effects = None
        work.stops = False
        if self._state:
            self._state.restore()
        return setback

    def _record(self, work: Work, ends: Any, duration_s: float) -> None:
        line = self._line
        results, give_back = line.results, False
        for end in ends:
            if end is not NO_REPLY:
                if type(end) is bytes:
                    results.replies[len(results.durations_s)] = end
                    line.results_size += len(end)
                else:
                    results.setbacks[len(results.durations_s)] = end
                    give_back = give_back or end.verdict != "dead"  # what is behind it must not overtake it
            results.durations_s.append(duration_s / len(ends))
        if work.output:
            results.output += work.output
            for envelope in work.output:
                line.results_size += len(envelope.payload)
        if work.effects:
            results.effects += work.effects
        if work.state is not None:
            results.state = work.state
        if work.stops:
            self._ctx._stops = True
        if give_back:
            line.flush(give_back=True)


def _encode_reply(signature: Signature, value: Any) -> bytes:
    if value is None and signature.reply.takes_none:
        return NO_REPLY
    try:
        return encode(signature.reply.check(value), "reply")
    except InvalidMessage as error:
        raise Mismatch("invalid_reply", str(error)) from None


def _batch_ends(signature: Signature, values: Any, count: int) -> list[bytes | Setback]:
    if values is None:
        values = [None] * count
    if not (isinstance(values, list | tuple) and len(values) == count):
        raise Mismatch("invalid_reply", f"a batch handler returns None or one result for each item ({count})")
    ends: list[bytes | Setback] = []
    for value in values:
        try:
            ends.append(_setback(value) if isinstance(value, Exception) else _encode_reply(signature, value))
        except Mismatch as mismatch:
            ends.append(_setback(mismatch))
    return ends


def _setback(error: BaseException) -> Setback:
    match error:
        case Mismatch():
            return Setback(Failure(error.reason, wire_text(str(error))))
        case Abandon():
            return Setback(error.failure)
        case Retry():
            failure = failure_of(error, "retries_exhausted")
            return Setback(failure, "retry" if error.charge else "retry_free", error.after_s)
    return Setback(failure_of(error, "rejected"))


def failure_of(error: BaseException, reason: str) -> Failure:
    """An exception as data, without the frames of ours that lead to the user's code."""
    trace = error.__traceback__
    while trace and _is_plumbing(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    try:
        text = str(error)
    except Exception:
        text = "(its __str__ failed)"
    lines = traceback.format_exception(type(error), error, trace) if trace else []
    return Failure(reason, wire_text(text, 4000), wire_text(type(error).__name__), wire_text("".join(lines)))


def _is_plumbing(file: str) -> bool:
    return file.startswith(
        (_OUR_FOLDER, "<frozen importlib", os.path.dirname(asyncio.__file__))
    ) or file.endswith("importlib/__init__.py")
