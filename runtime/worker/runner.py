"""Run handlers on the mail that an actor holds, and record what became of each message."""

from __future__ import annotations

import asyncio
import decimal
import os
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import copy_context
from dataclasses import dataclass
from os import lseek
from typing import Any

from msgspec import Raw

from ...protocols import frames
from ...protocols.codec import encode
from ...protocols.control_frames import wire_text
from ...protocols.envelope import NO_REPLY, Failure
from ...protocols.errors import InvalidMessage, Park, Reject, Retry, first_raised, parks_made, suggest
from ...protocols.frames import AttemptFailure
from ...protocols.instances import FLAT
from ...protocols.specs import Child
from ..usercode.schema import ActorSchema
from ..usercode.signatures import Signature
from ..usercode.validator import SchemaError, Validator
from .context import Context
from .edits.owners import report_switches
from .generators import GeneratorRunner
from .sender import Invocation, carry_context_to_pools, current_invocation
from .state import refuse_undeclared
from .steps import DeadLetterNow

_GATHER_S = 0.006
_QUICK_S = 0.002
_GATHER_BYTES = 256 * 1024
_READY = FLAT | {dict, list}
"""Types of reply that are neither awaited nor streamed, and are known for that quickly."""
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))


End = bytes | AttemptFailure
Run = Callable[[Invocation, "Handler"], End | list[End]]


@dataclass(slots=True)
class Handler:
    run: Run
    method: Any = None
    signature: Any = None
    is_batch: bool = False
    quick: bool = False
    """Its last run was quick. Before any other, results are sent, in case it holds the GIL."""


def _within(max_cpu_s: float, run: Run) -> Run:
    """The kernel ends the process with SIGPROF, whatever code it is in."""

    def limited(work: Invocation, handler: Handler) -> End | list[End]:
        signal.setitimer(signal.ITIMER_PROF, max_cpu_s)
        try:
            return run(work, handler)
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    return limited


def _with_own_decimal_context(run: Run) -> Run:
    """It is a context variable too, but one that is changed in place."""

    def run_in_a_copy(work: Invocation, handler: Handler) -> End | list[End]:
        with decimal.localcontext():
            return run(work, handler)

    return run_in_a_copy


class Runner:
    """Any exception that leaves `work` is a crash."""

    def __init__(
        self,
        actor: Any,
        actor_schema: ActorSchema,
        spec: Child,
        cursor_fd: int,
        ctx: Context,
        loop: Callable[[], asyncio.AbstractEventLoop],
    ) -> None:
        self._ctx, self._connection, self._sender = ctx, ctx._connection, ctx._sender
        self._state = state = ctx._steps.state
        self._cursor_fd = cursor_fd
        self._get_loop = loop
        self._watched_loop: asyncio.AbstractEventLoop | None = None
        carry_context_to_pools()
        if state is None:
            refuse_undeclared(actor)
        self._handlers = {
            kind: self._bind(actor, kind, signature, spec.max_cpu_s)
            for kind, signature in actor_schema.handlers.items()
        }
        takers = (handler for handler in self._handlers.values() if handler.signature.options.any_kind)
        self._fallback = next(takers, Handler(self._refuse))

    def work(self) -> None:
        """Handle all the mail in the inbox, and send the results."""
        connection, ctx, inbox, handlers = self._connection, self._ctx, self._connection.inbox, self._handlers
        now = connection.clock.monotonic
        began_at = flushed_at = now()
        with connection.lock:
            connection.begin_work()
            while inbox and not (connection.stopping or ctx._stops):
                handler = handlers.get(inbox[0].kind, self._fallback)
                if (
                    not handler.quick
                    or began_at - flushed_at > _GATHER_S
                    or connection.results_size > _GATHER_BYTES
                ):
                    connection.flush()
                    flushed_at = began_at
                # The fork server reads this offset after a death, and so names the culprit however it died.
                lseek(self._cursor_fd, connection.ordinal * 2 + 1, 0)
                work = ctx._running = Invocation(inbox.popleft(), began_at)
                connection.ordinal += 1
                if connection.past or handler.is_batch:
                    self._take_rest(work, handler)
                connection.lock.release()
                try:
                    # Each message starts from the context variables that the import and `__init__` left.
                    end = copy_context().run(handler.run, work, handler)
                    work.open = False
                    if self._sender.client:
                        self._sender.flush()
                finally:
                    work.open = False
                    connection.lock.acquire()
                duration_s = now() - began_at
                if work.has_effects:
                    self._record_effects(work)
                if end is NO_REPLY:
                    connection.results.durations_s.append(duration_s)
                else:
                    self._record_ends(end, duration_s)
                handler.quick = duration_s < _QUICK_S
                began_at += duration_s
            lseek(self._cursor_fd, connection.ordinal * 2 - 2, 0)
            connection.busy = False
            connection.flush()

    def _take_rest(self, work: Invocation, handler: Handler) -> None:
        connection = self._connection
        work.past = connection.past.pop(work.envelope.id, None)
        if handler.is_batch:
            # The node delivers a batch whole, and with nothing behind it.
            work.batch = [work.envelope, *connection.inbox]
            connection.ordinal += len(connection.inbox)
            connection.inbox.clear()
            connection.past.clear()

    def _bind(self, actor: Any, kind: str, signature: Signature, max_cpu_s: float | None) -> Handler:
        is_batch = bool(signature.options.batch_size)
        run: Run = self._run_batch if is_batch else self._run
        if any(isinstance(value, decimal.Context) for value in copy_context().values()):
            run = _with_own_decimal_context(run)
        return Handler(
            _within(max_cpu_s, run) if max_cpu_s else run, getattr(actor, kind), signature, is_batch
        )

    def _refuse(self, work: Invocation, _: Handler) -> AttemptFailure:
        envelope = work.envelope
        mend = suggest(envelope.kind, self._handlers)
        return AttemptFailure(
            Failure("no_handler", f"{envelope.recipient!r} has no handler {envelope.kind!r}. {mend}")
        )

    def _run(self, work: Invocation, handler: Handler) -> End:
        envelope, signature = work.envelope, handler.signature
        current_invocation.set(work)
        parks: list[Park] = []
        parks_made.set(parks)
        try:
            if work.past and work.past.cancelled:
                return self._conclude(work)
            if self._state:
                self._state.adopt_drafts(but_of=envelope.id)
            if envelope.payload == NO_REPLY and (signature.default or not signature.payload):
                value = handler.method(signature.default()) if signature.default else handler.method()
            elif signature.payload:
                value = handler.method(signature.payload.load(envelope.payload, envelope.version))
            else:
                raise SchemaError("invalid_payload", f"the handler {signature.kind!r} takes no payload")
            item = signature.item
            if type(value) not in _READY:
                value = self._await(value)
                if signature.reply.takes_anything and isinstance(value, Iterator | AsyncIterator):
                    item = signature.reply
            yielded = self._run_generator(work, item, value) if item and value is not None else None
            if parks and (swallowed := first_raised(parks)):
                raise swallowed
            if yielded is not None:
                reply = yielded
            elif work.forwarded or (value is None and signature.reply.takes_none):
                reply = NO_REPLY
            else:
                reply = _encode_reply(signature, value)
            if self._state:
                work.state, work.has_effects = self._state.capture(), True
        except (SchemaError, Reject, Retry, DeadLetterNow) as error:
            self._undo(work)
            return _attempt_failure_for(error)
        except Exception:
            if (wrapped := first_raised(parks)) is None:
                raise
            self._undo(work)
            return _attempt_failure_for(wrapped)
        return reply

    def _conclude(self, work: Invocation) -> AttemptFailure:
        if self._state:
            self._state.adopt_drafts(concluding=work.envelope.id)
        self._ctx._steps.conclude(work)
        if self._state:
            work.state, work.has_effects = self._state.capture(), True
        return AttemptFailure(Failure("cancelled", "it was cancelled"), "concluded")

    def _await(self, value: Any) -> Any:
        return self._loop().run_until_complete(value) if isinstance(value, Awaitable) else value

    def _loop(self) -> asyncio.AbstractEventLoop:
        loop, state = self._get_loop(), self._state
        if state and loop is not self._watched_loop:
            report_switches(loop, lambda: state.owners)
            self._watched_loop = loop
        return loop

    def _run_generator(self, work: Invocation, item: Validator, items: Any) -> bytes:
        yields = GeneratorRunner(self._ctx, work.envelope, item)
        kept = self._await(yields.arun(items)) if hasattr(items, "__aiter__") else yields.run(items)
        return NO_REPLY if kept is None or work.forwarded else frames.pack(list(map(Raw, kept)))

    def _run_batch(self, work: Invocation, handler: Handler) -> list[End]:
        assert work.batch
        current_invocation.set(work)
        mail = work.batch
        signature, ends, items = handler.signature, dict[int, End](), {}
        for place, envelope in enumerate(mail):
            try:
                items[place] = handler.signature.payload.load(envelope.payload, envelope.version)
            except SchemaError as mismatch:
                ends[place] = _attempt_failure_for(mismatch)
        try:
            if items:
                if self._state:
                    self._state.adopt_drafts()
                work.batch = [mail[place] for place in items]
                work.envelope = work.batch[0]
                values = self._await(handler.method(list(items.values())))
                ends.update(zip(items, _batch_ends(signature, values, len(items)), strict=True))
                if all(isinstance(end, AttemptFailure) for end in ends.values()):
                    self._undo(work)
                elif self._state:
                    work.state, work.has_effects = self._state.capture(), True
        except (SchemaError, Reject, Retry, DeadLetterNow) as error:
            failed = _attempt_failure_for(error)
            if len(items) > 1 and not isinstance(error, Retry):
                failed.verdict = "alone"  # nobody knows which item is at fault until each has run alone
            self._undo(work)
            ends.update(dict.fromkeys(items, failed))
        return [ends[place] for place in range(len(mail))]

    def _undo(self, work: Invocation) -> None:
        work.output = work.effects = None
        work.stops = False
        if self._state:
            self._state.restore()

    def _record_ends(self, end: End | list[End], duration_s: float) -> None:
        connection = self._connection
        results, give_back = connection.results, False
        if type(end) is bytes:
            results.replies[len(results.durations_s)] = end
            results.durations_s.append(duration_s)
            connection.results_size += len(end)
            return
        ends = end if isinstance(end, list) else (end,)
        for end in ends:
            if isinstance(end, AttemptFailure):
                results.failures[len(results.durations_s)] = end
                give_back = give_back or end.verdict != "dead"  # what is behind it must not overtake it
            elif end is not NO_REPLY:
                results.replies[len(results.durations_s)] = end
                connection.results_size += len(end)
            results.durations_s.append(duration_s / len(ends))
        if give_back:
            connection.flush(give_back=True)

    def _record_effects(self, work: Invocation) -> None:
        connection, results = self._connection, self._connection.results
        if work.output:
            results.output += work.output
            for envelope in work.output:
                connection.results_size += len(envelope.payload)
        if work.effects:
            results.effects += work.effects
        if work.state is not None:
            results.state = work.state
        if work.stops:
            self._ctx._stops = True


def _encode_reply(signature: Signature, value: Any) -> bytes:
    try:
        return encode(signature.reply.check(value), "reply")
    except InvalidMessage as error:
        raise SchemaError("invalid_reply", str(error)) from None


def _batch_ends(signature: Signature, values: Any, count: int) -> list[End]:
    if values is None:
        values = [None] * count
    if not (isinstance(values, list | tuple) and len(values) == count):
        raise SchemaError(
            "invalid_reply", f"a batch handler returns None or one result for each item ({count})"
        )
    ends: list[End] = []
    for value in values:
        try:
            ends.append(
                _attempt_failure_for(value)
                if isinstance(value, Exception)
                else _encode_reply(signature, value)
            )
        except SchemaError as mismatch:
            ends.append(_attempt_failure_for(mismatch))
    return ends


def _attempt_failure_for(error: BaseException) -> AttemptFailure:
    match error:
        case SchemaError():
            return AttemptFailure(Failure(error.reason, wire_text(str(error))))
        case DeadLetterNow():
            return AttemptFailure(error.failure)
        case Retry():
            failure, parked = (
                failure_of(error, error.reason),
                error.until if isinstance(error, Park) else None,
            )
            return AttemptFailure(failure, "retry" if error.charge else "retry_free", error.after_s, parked)
        case Reject():
            return AttemptFailure(failure_of(error, error.reason))
    return AttemptFailure(failure_of(error, "rejected"))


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
