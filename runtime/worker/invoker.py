"""Run one handler on one message or batch, and say how that ended. Any exception that gets out is a crash."""

from __future__ import annotations

import asyncio
import contextlib
import decimal
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextvars import copy_context
from dataclasses import dataclass, field
from typing import Any

from msgspec import Raw

from ...protocols import frames
from ...protocols.codec import encode
from ...protocols.envelope import NO_REPLY, Failure, payload_bytes
from ...protocols.errors import InvalidMessage, first_raised, parks_made, suggest
from ...protocols.frames import AttemptFailure
from ...protocols.instances import FLAT
from ...protocols.policies import policy_of
from ...protocols.specs import Child
from ..usercode.schema import ActorSchema
from ..usercode.signatures import Signature
from ..usercode.validator import SchemaError, Validator
from .around import Around
from .context import Context
from .failures import attempt_failure_for, verdict_on
from .generators import GeneratorRunner
from .invocation import DeadLetterNow, Invocation, current_invocation
from .state import refuse_undeclared
from .steps import Unwind

_READY = FLAT | {dict, list}
"""Types of reply that are neither awaited nor streamed, and are known for that quickly."""
_NOTHING = contextlib.nullcontext()

Args = tuple[Any, ...]
End = bytes | AttemptFailure
Run = Callable[[Invocation, "Handler"], End | list[End]]


@dataclass(slots=True)
class Handler:
    run: Run
    method: Any = None
    signature: Any = None
    is_batch: bool = False
    is_async: bool = False
    timeout_s: float | None = None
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
        self._around = Around(actor, schema.middleware) if schema.middleware else None
        self.handlers: dict[str, Handler] = {}
        for kind, signature in schema.handlers.items():
            is_batch = bool(signature.options.batch_size)
            run: Run = self._run_batch if is_batch else self._run
            run = _within(spec.max_cpu_s, run) if spec.max_cpu_s else run
            timeout_s = policy_of(spec, signature.options.policy).handler_timeout_s
            method = getattr(actor, kind)
            self.handlers[kind] = Handler(run, method, signature, is_batch, signature.is_async, timeout_s)
        takers = (handler for handler in self.handlers.values() if handler.signature.options.any_kind)
        self.fallback = next(takers, Handler(self._refuse))

    def _refuse(self, work: Invocation, _: Handler) -> AttemptFailure:
        envelope = work.envelope
        mend = suggest(envelope.kind, self.handlers)
        return AttemptFailure(
            Failure("no_handler", f"{envelope.recipient!r} has no handler {envelope.kind!r}. {mend}")
        )

    def _run(self, work: Invocation, handler: Handler) -> End:
        if self._around and handler.is_async:
            return self._await(work, self.arun(work, handler))  # type: ignore[no-any-return]
        parks: list[BaseException] = []
        try:
            if (args := self._begin(work, handler, parks)) is None:
                return self._conclude(work)
            if self._around is None:
                reply = self._reply(work, handler, args, parks)
            else:
                with self._around.plain(args[0] if args else None):
                    reply = self._reply(work, handler, args, parks)
            if self._state:
                work.state, work.has_effects = self._state.capture(), True
            return reply
        except (Exception, DeadLetterNow, Unwind, BaseExceptionGroup) as error:
            if (failed := self._verdict(work, handler, error, parks)) is None:
                raise
            return failed

    def _reply(self, work: Invocation, handler: Handler, args: Args, parks: list[BaseException]) -> bytes:
        value, yielded = handler.method(*args), None
        if type(value) not in _READY or handler.signature.item:
            value = self._await(work, value)
            if yields := self._generator_for(work, handler.signature, value):
                is_async = hasattr(value, "__aiter__")
                yielded = _listed(
                    work, self._await(work, yields.arun(value)) if is_async else yields.run(value)
                )
        return self._finish(work, handler.signature, value, yielded, parks)

    async def arun(self, work: Invocation, handler: Handler) -> End | list[End]:
        if handler.is_batch:
            return await self._arun_batch(work, handler)
        parks: list[BaseException] = []
        try:
            if (args := self._begin(work, handler, parks)) is None:
                return self._conclude(work)
            async with self._around.awaited(args[0] if args else None) if self._around else _NOTHING:
                reply = await self._areply(work, handler, args, parks)
            if self._state:
                work.state, work.has_effects = self._state.capture(), True
            return reply
        except (Exception, DeadLetterNow, Unwind, BaseExceptionGroup) as error:
            if (failed := self._verdict(work, handler, error, parks)) is None:
                raise
            return failed

    async def _areply(
        self, work: Invocation, handler: Handler, args: Args, parks: list[BaseException]
    ) -> bytes:
        value, yielded = handler.method(*args), None
        value = await value if isinstance(value, Awaitable) else value
        if yields := self._generator_for(work, handler.signature, value):
            yielded = _listed(
                work, await yields.arun(value) if hasattr(value, "__aiter__") else yields.run(value)
            )
        return self._finish(work, handler.signature, value, yielded, parks)

    def _begin(self, work: Invocation, handler: Handler, parks: list[BaseException]) -> Args | None:
        """The handler's arguments, or None if it is not to run."""
        envelope, signature = work.envelope, handler.signature
        current_invocation.set(work)
        parks_made.set(parks)
        if self._has_decimal:
            decimal.setcontext(decimal.getcontext().copy())
        if work.past and work.past.cancelled:
            return None
        if self._state:
            self._state.adopt_drafts(but_of=envelope.id)
        if envelope.payload == NO_REPLY and (signature.default or not signature.payload):
            return (signature.default(),) if signature.default else ()
        if signature.payload:
            return (signature.payload.load(envelope.payload, envelope.version),)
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
            return yielded
        if work.forwarded or (value is None and signature.reply.takes_none):
            return NO_REPLY
        return _encode_reply(signature, value)

    def _verdict(
        self, work: Invocation, handler: Handler, error: BaseException, parks: list[BaseException]
    ) -> AttemptFailure | None:
        """None if it is a crash. A `Park` that was turned into another error stands, whatever is listed."""
        work.end_notes()
        if park := first_raised(parks):
            failed: AttemptFailure | None = verdict_on(error, None) or attempt_failure_for(park)
        else:
            failed = verdict_on(error, handler.signature.options)
        if failed:
            self._undo(work)
        return failed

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
        if self._around and handler.is_async:
            return self._await(work, self._arun_batch(work, handler))  # type: ignore[no-any-return]
        with self._batch(work, handler) as batch:
            if items := list(batch.items.values()):
                with self._around.plain(items) if self._around else _NOTHING:
                    batch.values = self._await(work, handler.method(items))
        return batch.ends

    async def _arun_batch(self, work: Invocation, handler: Handler) -> list[End]:
        with self._batch(work, handler) as batch:
            if items := list(batch.items.values()):
                async with self._around.awaited(items) if self._around else _NOTHING:
                    batch.values = await handler.method(items)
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
                ends[place] = attempt_failure_for(mismatch)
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
        except (Exception, DeadLetterNow, BaseExceptionGroup) as error:
            if (failed := verdict_on(error, signature.options)) is None:
                raise
            if len(items) > 1 and failed.verdict == "dead":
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
                verdict_on(value, signature.options) or attempt_failure_for(value)
                if isinstance(value, Exception)
                else _encode_reply(signature, value)
            )
        except SchemaError as mismatch:
            ends.append(attempt_failure_for(mismatch))
    return ends
