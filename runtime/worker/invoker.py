"""Run one handler on one message or batch, and say how that ended. Any exception that gets out is a crash."""

from __future__ import annotations

import asyncio
import contextlib
import decimal
import os
import signal
import traceback
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from ...protocols import frames
from ...protocols.codec import encode
from ...protocols.control_frames import wire_text
from ...protocols.envelope import NO_REPLY, Failure, payload_bytes
from ...protocols.errors import InvalidMessage, Park, Reject, Retry, first_raised, parks_made, suggest
from ...protocols.frames import AttemptFailure
from ...protocols.instances import FLAT
from ...protocols.specs import Child
from ..usercode.schema import ActorSchema
from ..usercode.signatures import Signature
from ..usercode.validator import SchemaError, Validator
from .context import Context
from .generators import GeneratorRunner
from .sender import Invocation, current_invocation
from .state import refuse_undeclared
from .steps import DeadLetterNow, Unwind

_READY = FLAT | {dict, list}
"""Types of reply that are neither awaited nor streamed, and are known for that quickly."""
_OUR_FOLDER = os.path.dirname(os.path.dirname(__file__))
_VERDICTS = (SchemaError, Reject, Retry, DeadLetterNow)

End = bytes | AttemptFailure
Run = Callable[[Invocation, "Handler"], End | list[End]]


@dataclass(slots=True)
class Handler:
    run: Run
    method: Any = None
    signature: Any = None
    is_batch: bool = False
    is_async: bool = False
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


class Invoker:
    """`Handler.run` blocks its thread, and `arun` is its twin. Each needs context variables of its own."""

    def __init__(
        self,
        actor: Any,
        schema: ActorSchema,
        spec: Child,
        ctx: Context,
        wait_for: Callable[[Awaitable[Any]], Any],
    ) -> None:
        self._ctx, self._state, self._wait_for = ctx, ctx._steps.state, wait_for
        if self._state is None:
            refuse_undeclared(actor)
        # It is a context variable too, but one that is changed in place.
        self._has_decimal = any(isinstance(value, decimal.Context) for value in copy_context().values())
        self.handlers: dict[str, Handler] = {}
        for kind, signature in schema.handlers.items():
            is_batch = bool(signature.options.batch_size)
            run: Run = self._run_batch if is_batch else self._run
            run = _within(spec.max_cpu_s, run) if spec.max_cpu_s else run
            self.handlers[kind] = Handler(run, getattr(actor, kind), signature, is_batch, signature.is_async)
        takers = (handler for handler in self.handlers.values() if handler.signature.options.any_kind)
        self.fallback = next(takers, Handler(self._refuse))

    def _refuse(self, work: Invocation, _: Handler) -> AttemptFailure:
        envelope = work.envelope
        mend = suggest(envelope.kind, self.handlers)
        return AttemptFailure(
            Failure("no_handler", f"{envelope.recipient!r} has no handler {envelope.kind!r}. {mend}")
        )

    def _run(self, work: Invocation, handler: Handler) -> End:
        parks: list[BaseException] = []
        try:
            value, yielded = self._call(work, handler, parks), None
            if type(value) not in _READY or handler.signature.item:
                if isinstance(value, AttemptFailure):
                    return value
                value = self._await(work, value)
                if yields := self._generator_for(work, handler.signature, value):
                    kept = (
                        self._await(work, yields.arun(value))
                        if hasattr(value, "__aiter__")
                        else yields.run(value)
                    )
                    yielded = _listed(work, kept)
            return self._finish(work, handler.signature, value, yielded, parks)
        except (Exception, DeadLetterNow, Unwind, BaseExceptionGroup) as error:
            if (failed := self._verdict(work, error, parks)) is None:
                raise
            return failed

    async def arun(self, work: Invocation, handler: Handler) -> End | list[End]:
        if handler.is_batch:
            return await self._arun_batch(work, handler)
        parks: list[BaseException] = []
        try:
            value, yielded = self._call(work, handler, parks), None
            if isinstance(value, AttemptFailure):
                return value
            value = await value if isinstance(value, Awaitable) else value
            if yields := self._generator_for(work, handler.signature, value):
                yielded = _listed(
                    work, await yields.arun(value) if hasattr(value, "__aiter__") else yields.run(value)
                )
            return self._finish(work, handler.signature, value, yielded, parks)
        except (Exception, DeadLetterNow, Unwind, BaseExceptionGroup) as error:
            if (failed := self._verdict(work, error, parks)) is None:
                raise
            return failed

    def _call(self, work: Invocation, handler: Handler, parks: list[BaseException]) -> Any:
        envelope, signature = work.envelope, handler.signature
        current_invocation.set(work)
        parks_made.set(parks)
        if self._has_decimal:
            decimal.setcontext(decimal.getcontext().copy())
        if work.past and work.past.cancelled:
            return self._conclude(work)
        if self._state:
            self._state.adopt_drafts(but_of=envelope.id)
        if envelope.payload == NO_REPLY and (signature.default or not signature.payload):
            return handler.method(signature.default()) if signature.default else handler.method()
        if signature.payload:
            return handler.method(signature.payload.load(envelope.payload, envelope.version))
        raise SchemaError("invalid_payload", f"the handler {signature.kind!r} takes no payload")

    def _generator_for(self, work: Invocation, signature: Signature, value: Any) -> GeneratorRunner | None:
        is_unannotated = signature.reply.takes_anything and isinstance(value, Iterator | AsyncIterator)
        item: Validator | None = signature.reply if is_unannotated else signature.item
        return GeneratorRunner(self._ctx, work, item) if item and value is not None else None

    def _finish(
        self,
        work: Invocation,
        signature: Signature,
        value: Any,
        yielded: bytes | None,
        parks: list[BaseException],
    ) -> bytes:
        if parks and (swallowed := first_raised(parks)):
            raise swallowed
        if work.at_end:
            work.end_notes()
        if yielded is not None:
            reply = yielded
        elif work.forwarded or (value is None and signature.reply.takes_none):
            reply = NO_REPLY
        else:
            reply = _encode_reply(signature, value)
        if self._state:
            work.state, work.has_effects = self._state.capture(), True
        return reply

    def _verdict(
        self, work: Invocation, error: BaseException, parks: list[BaseException]
    ) -> AttemptFailure | None:
        """None if it is a crash."""
        work.end_notes()
        if (cause := _verdict_in(error) or first_raised(parks)) is None:
            return None
        self._undo(work)
        return _attempt_failure_for(cause)

    def _conclude(self, work: Invocation) -> AttemptFailure:
        if self._state:
            self._state.adopt_drafts(concluding=work.envelope.id)
        self._ctx._steps.conclude(work)
        if self._state:
            work.state, work.has_effects = self._state.capture(), True
        return AttemptFailure(Failure("cancelled", "it was cancelled"), "concluded")

    def _await(self, work: Invocation, value: Any) -> Any:
        async def as_its_task() -> Any:
            work.task = asyncio.current_task()
            try:
                return await value
            finally:
                work.task = None

        return self._wait_for(as_its_task()) if isinstance(value, Awaitable) else value

    def _run_batch(self, work: Invocation, handler: Handler) -> list[End]:
        with self._batch(work, handler) as batch:
            if batch.items:
                batch.values = self._await(work, handler.method(list(batch.items.values())))
        return batch.ends

    async def _arun_batch(self, work: Invocation, handler: Handler) -> list[End]:
        with self._batch(work, handler) as batch:
            if batch.items:
                batch.values = await handler.method(list(batch.items.values()))
        return batch.ends

    @contextlib.contextmanager
    def _batch(self, work: Invocation, handler: Handler) -> Iterator[_Batch]:
        assert work.batch
        current_invocation.set(work)
        if self._has_decimal:
            decimal.setcontext(decimal.getcontext().copy())
        mail, signature, ends, batch = work.batch, handler.signature, dict[int, End](), _Batch()
        for place, envelope in enumerate(mail):
            try:
                batch.items[place] = signature.payload.load(envelope.payload, envelope.version)
            except SchemaError as mismatch:
                ends[place] = _attempt_failure_for(mismatch)
        if items := batch.items:
            if self._state:
                self._state.adopt_drafts()
            work.batch = [mail[place] for place in items]
            work.envelope = work.batch[0]
        try:
            yield batch
            ends.update(zip(items, _batch_ends(signature, batch.values, len(items)), strict=True))
            if all(isinstance(end, AttemptFailure) for end in ends.values()):
                self._undo(work)
            elif self._state:
                work.state, work.has_effects = self._state.capture(), True
        except _VERDICTS as error:
            failed = _attempt_failure_for(error)
            if len(items) > 1 and not isinstance(error, Retry):
                failed.verdict = "alone"  # nobody knows which item is at fault until each has run alone
            self._undo(work)
            ends.update(dict.fromkeys(items, failed))
        batch.ends = [ends[place] for place in range(len(mail))]

    def _undo(self, work: Invocation) -> None:
        work.output = work.effects = None
        work.stops = False
        if self._state:
            self._state.restore()


@dataclass
class _Batch:
    items: dict[int, Any] = field(default_factory=dict)
    """The payloads that are valid, by their places."""
    values: Any = None
    ends: list[End] = field(default_factory=list)


def record_ends(results: frames.Results, work: Invocation, end: End | list[End], duration_s: float) -> int:
    """Add what one run has done. Returns about how many bytes that is."""
    size = 0
    if work.has_effects:
        if work.output:
            results.output += work.output
            size = payload_bytes(work.output)
        if work.effects:
            results.effects += work.effects
        if work.state is not None:
            results.state = work.state
    ends = end if isinstance(end, list) else (end,)
    for each in ends:
        if isinstance(each, AttemptFailure):
            results.failures[len(results.durations_s)] = each
        elif each is not NO_REPLY:
            results.replies[len(results.durations_s)] = each
            size += len(each)
        results.durations_s.append(duration_s / len(ends))
    return size


def _listed(work: Invocation, kept: list[bytes] | None) -> bytes:
    return NO_REPLY if kept is None or work.forwarded else frames.pack(list(map(Raw, kept)))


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


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


def _verdict_in(error: BaseException) -> BaseException | None:
    """A task group wraps what its tasks raise. One that gives up counts for more than one that would wait."""
    if all(isinstance(leaf, _VERDICTS) for leaf in _leaves(error)):
        return min(_leaves(error), key=lambda leaf: isinstance(leaf, Retry))
    return None


def failure_of(error: BaseException, reason: str) -> Failure:
    """An exception as data, without the frames of ours that lead to the user's code."""
    trace = error.__traceback__
    while trace and _is_plumbing(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    try:
        text = str(error)
        if isinstance(error, BaseExceptionGroup):
            text += f": {_leaves(error)[0]!r}"
    except Exception:
        text = "(its __str__ failed)"
    lines = traceback.format_exception(type(error), error, trace) if trace else []
    return Failure(reason, wire_text(text, 4000), wire_text(type(error).__name__), wire_text("".join(lines)))


def _is_plumbing(file: str) -> bool:
    return file.startswith(
        (_OUR_FOLDER, "<frozen importlib", contextlib.__file__, os.path.dirname(asyncio.__file__))
    ) or file.endswith("importlib/__init__.py")
