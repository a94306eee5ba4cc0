"""`self.ctx`: what an actor can do besides reply."""

from __future__ import annotations

import contextlib
import numbers
from collections.abc import Awaitable, Callable, Iterator
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, Unpack

import msgspec

from ...protocols import addresses, codec, frames
from ...protocols.control_frames import wire_text
from ...protocols.envelope import MAX_HOPS, PRIORITY_NAMES, Envelope, Failure, Headers
from ...protocols.errors import BulkheadsError, InvalidMessage, Retry
from ...protocols.records import Decision, Message, Status
from ...protocols.spec_codec import decode_child, encode_spec
from ...protocols.specs import DEFAULT_HANDLER_TIMEOUT_S, Child, Spec, Supervisor
from ..client.envelopes import (
    SAME,
    CallOptions,
    build_envelope,
    build_publication,
    check_address,
    check_name,
    kind_of,
    seconds,
)
from ..client.ref import Ref
from ..client.waiting import run_now
from ..system.statedir import workspace_of
from . import approvals
from .connection import ActorConnection, granted
from .invocation import DeadLetterNow, Invocation, current_invocation, numbered, open_work, scoped
from .items import ItemWriter, is_streaming
from .sender import ActorSender
from .steps import Steps

T = TypeVar("T")

MAX_DETAILS_BYTES = 16_384
_STOP_CHECK_S = 0.05
_PROGRESS_S = 0.1


class Context:
    """What a handler sends, publishes, spawns and watches takes effect only if it succeeds, and then once.

    Outside a handler (in `__init__`, `on_stop` or a thread of the actor's own) it takes effect at once.
    """

    def __init__(
        self,
        connection: ActorConnection,
        sender: ActorSender,
        steps: Steps,
        state_dir: bytes,
        ref_class: type[Ref] = Ref,
    ) -> None:
        self.name = sender.name
        """Its address: the child's name, and for one key of a keyed child, a slash and the escaped key."""
        self.key = addresses.key_of(sender.name)
        self._state_dir = state_dir
        self._connection, self._sender, self._steps = connection, sender, steps
        self._ref_class = ref_class
        self._items = ItemWriter(connection)
        self._is_stopping = False
        self._stirred = sender.clock.condition("a stop")
        self._running: Invocation | None = None
        self._refs: dict[str, Ref] = {}
        self._stops = False

    def _work(self, what: str) -> Invocation:
        # A task that outlives its handler must not take the next message for its own.
        work = current_invocation.get() or self._running
        if work is None or not work.open:
            mend = " With concurrency, start its threads through a ThreadPoolExecutor."
            mend *= self._connection.is_shared and work is None
            raise BulkheadsError(f"ctx.{what} needs a message, so it works only while a handler runs.{mend}")
        return work

    def _single_work(self, what: str) -> Invocation:
        work = self._work(what)
        self._refuse_batch(f"ctx.{what}")
        return work

    def _refuse_batch(self, what: str) -> None:
        if (work := current_invocation.get() or self._running) and work.open and work.batch is not None:
            raise BulkheadsError(
                f"{what} belongs to one message, so a batch handler cannot use it. "
                "To run many at once, leave out batch_size and give the child concurrency."
            )

    def step(self, name: str, fn: Callable[[], T], *, repeat: bool = True, keep_state: bool = True) -> T:
        """Run `fn` and store its result for this message. A later attempt gets that, and does not run `fn`.

        A kill inside `fn` runs it again. With `repeat=False` the message is dead-lettered instead.
        What `fn` sends is stored too, and unless `keep_state` is False, so is how it changes `state`.
        """
        return self._steps.run(self._single_work("step"), name, fn, repeat, keep_state)

    async def astep(
        self, name: str, fn: Callable[[], Awaitable[T]], *, repeat: bool = True, keep_state: bool = True
    ) -> T:
        """`step`, for a coroutine."""
        return await self._steps.arun(self._single_work("step"), name, fn, repeat, keep_state)

    def has_step(self, name: str) -> bool:
        """Whether this message has a stored result for that step."""
        past = self._single_work("has_step").past
        return past is not None and past.steps.get(name) is not None

    @property
    def message(self) -> Message:
        """The message being handled: one object for each run of a handler. In a batch, the first."""
        work = self._work("message")
        work.message = work.message or _describe(work.envelope, work.past)
        return work.message

    @property
    def messages(self) -> list[Message]:
        """In a batch handler, the message of each item."""
        work = self._work("messages")
        return [_describe(envelope, work.past) for envelope in work.batch or [work.envelope]]

    @property
    def workspace(self) -> Path:
        """A folder of this actor's own in the state directory, made on first use. Replicas share it."""
        (folder := self._workspace_path).mkdir(mode=0o700, parents=True, exist_ok=True)
        return folder

    @property
    def _workspace_path(self) -> Path:
        return workspace_of(self._state_dir, self.name)

    @property
    def time_left_s(self) -> float | None:
        """Until just before this handler's deadline, or None if it has none."""
        return self._sender.limit(None)

    def now(self) -> float:
        """Seconds since the epoch, by the node's clock: `time.time()`, except that a `Harness` fakes it."""
        return self._sender.clock.time()

    def sleep(self, duration_s: float, why: str = "it is waiting") -> None:
        """Wait inside a handler. If a stop or the deadline comes first, the rest is a free `Retry`.

        The handler's next run then takes this sleep for done.
        """
        self._connection.warn_if_on_loop("ctx.sleep", "ctx.asleep")
        work, step, until, fits = self._plan_sleep(duration_s)
        while (rest_s := until - self._sender.clock.monotonic()) > 0:
            self._connection.poll()
            work.check_interrupted()
            if self._is_stopping or not (fits and work.open):
                self.step(step, lambda: self.now() + rest_s, keep_state=False)
                raise _waiting(why, rest_s)
            if self._connection.is_read_by_another:
                self._stirred.until(
                    lambda: self._is_stopping or (work.interrupted and not work.has_heard), rest_s
                )
            else:
                self._connection.transport.pause(rest_s)

    async def asleep(self, duration_s: float, why: str = "it is waiting") -> None:
        work, step, until, fits = self._plan_sleep(duration_s)
        while (rest_s := until - self._sender.clock.monotonic()) > 0:
            if not (is_told := self._connection.is_on_loop):
                self._connection.poll()
            if self._is_stopping or not (fits and work.open):
                await self.astep(step, partial(_given, self.now() + rest_s), keep_state=False)
                raise _waiting(why, rest_s)
            await self._stirred.auntil(
                lambda: self._is_stopping, rest_s if is_told else min(rest_s, _STOP_CHECK_S)
            )

    def _plan_sleep(self, duration_s: float) -> tuple[Invocation, str, float, bool]:
        """Its step's name, when it ends, and whether that is before the deadline."""
        work, left_s = self._single_work("sleep"), self.time_left_s
        if not (duration_s := seconds(duration_s, "duration_s")):
            return work, "", 0.0, True
        step = numbered(work, f"sleep:{duration_s}")
        if self.has_step(step):
            duration_s = min(duration_s, self.step(step, self.now) - self.now())
        return work, step, self._sender.clock.monotonic() + duration_s, left_s is None or duration_s < left_s

    def _check_stop(self, why: str) -> None:
        """Leave for nothing, if the actor is to stop."""
        self._work("sleep").check_interrupted()
        self._connection.poll()
        if self._is_stopping:
            raise _waiting(why, 0)

    def _notice_stop(self) -> None:
        if not self._is_stopping:
            self._is_stopping = True
            self._wake_sleepers()

    def _wake_sleepers(self) -> None:
        with self._stirred:
            self._stirred.notify_all()

    @contextlib.contextmanager
    def _awaiting_reply(self) -> Iterator[None]:
        """Of a model. The default limits wait for it, and it leaves at least half of the default deadline."""
        work, spec = self._work("ask"), self._sender.spec
        if spec.sandbox:  # the node does not take its word
            yield
            return
        self._connection.ask_ahead(frames.AwaitReply(work.envelope.id, False))
        try:
            yield
        finally:
            self._connection.ask_ahead(frames.AwaitReply(work.envelope.id, True))
            if self._sender.allowed_s(work) == DEFAULT_HANDLER_TIMEOUT_S:
                work.began_at = max(
                    work.began_at, self._sender.clock.monotonic() - DEFAULT_HANDLER_TIMEOUT_S / 2
                )

    def approval(
        self, question: str, details: Any = None, *, name: str | None = None, timeout_s: float = 7 * 86_400
    ) -> Decision:
        """Ask a person. The message is parked until they answer, and its handler then runs again.

        The answer is stored under the question and its details. If those differ from run to run, give a
        `name`, which stands for one question.
        """
        return run_now(self._approval(question, details, name, timeout_s, blocks=True))

    async def aapproval(
        self, question: str, details: Any = None, *, name: str | None = None, timeout_s: float = 7 * 86_400
    ) -> Decision:
        return await self._approval(question, details, name, timeout_s, blocks=False)

    def _approval(
        self,
        question: str,
        details: Any,
        name: str | None,
        timeout_s: float,
        *,
        blocks: bool,
        label: str = "",
    ) -> Awaitable[Decision]:
        work = self._single_work("approval")
        if not (isinstance(question, str) and question.strip()):
            raise InvalidMessage(f"An approval needs a question, as text, not {question!r:.80}.")
        if name is None:
            name = numbered(work, repr((question, approvals.encode_details(details))))
        asking = approvals.Approvals(self.name, work, self._steps, self._connection, blocks, label)
        return asking.ask(scoped(name), question, details, seconds(timeout_s, "timeout_s"))

    def _ask(self, request: frames.Request) -> frames.Answer:
        return self._connection.ask(request, self._sender.consumer)

    async def _aask(self, request: frames.Request) -> frames.Answer:
        return await self._connection.aask(request, self._sender.consumer)

    def _draft(self, name: str, data: bytes) -> None:
        """Store what the state is to take in if this message does not succeed before another runs."""
        assert self._steps.state
        state = self._steps.state.draft(self._single_work("ask").envelope.id, name, data)
        self._connection.ask_ahead(frames.SaveState(state), self._sender.consumer)

    def _own_mail(self, message_id: str, *, cancel: bool = False) -> bool:
        return bool(self._ask(frames.OwnMail(message_id, cancel)).value)

    def _spec_of(self, name: str) -> Child | None:
        """None if this node lists no such child."""
        sealed = self._connection.ask(frames.GetSpec(addresses.child_of(name))).value
        return decode_child(sealed) if sealed else None

    def cancel(self, message_id: str) -> bool:
        """Cancel a call that this message made. False if there is none that has not ended."""
        self._single_work("cancel")
        self._sender.flush()
        return bool(self._connection.ask(frames.Cancel(check_name(message_id, "a message's id"))).value)

    def retry_dead_letter(self, message_id: str) -> bool:
        """Queue again a call that this message made and that is a dead letter. False if there is none."""
        request = frames.RetryDeadLetter(check_name(message_id, "a message's id"))
        self._single_work("retry_dead_letter")
        return self._connection.ask(request).error is None

    def is_parked(self, message_id: str) -> bool:
        """Whether that message is parked. If so, `Park(until=message_id)` waits for its end."""
        return bool(self._connection.ask(frames.IsParked(check_name(message_id, "a message's id"))).value)

    def status(self, name: str) -> Status | None:
        """A child or a supervisor as `node.status` shows it, or None if none has this name."""
        found = self._connection.ask(frames.GetStatus(check_address(name))).value
        return Status(**found[0]) if found else None

    async def astatus(self, name: str) -> Status | None:
        found = (await self._connection.aask(frames.GetStatus(check_address(name)))).value
        return Status(**found[0]) if found else None

    def ref(self, name: str, key: str | None = None) -> Ref:
        if key is not None:
            return self._ref_class(self._sender, name, key)
        if (ref := self._refs.get(name)) is None:
            if len(self._refs) > 1024:
                self._refs.clear()
            ref = self._refs[name] = self._ref_class(self._sender, name)
        return ref

    def publish(
        self, topic: str, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[CallOptions]
    ) -> str:
        """Send a copy to every child that subscribes to the topic."""
        return self._sender.send(build_publication(topic, kind, payload, options, self.now()))

    @property
    def streaming(self) -> bool:
        """Whether a caller is reading what this handler emits."""
        return is_streaming(self._work("streaming"))

    def emit(self, item: Any) -> None:
        """Give the caller an item now, if it is streaming. This waits while the caller is far behind."""
        self._items.emit(self._single_work("emit"), codec.encode(item, "item"))

    async def aemit(self, item: Any) -> None:
        await self._items.aemit(self._single_work("emit"), codec.encode(item, "item"))

    def forward(
        self, to: str | Ref, kind: str | Callable[..., Any] | None = None, payload: Any = SAME
    ) -> None:
        """Pass this message on. Whoever waits for it gets the next actor's reply, not this handler's."""
        work = self._single_work("forward")
        if work.forwarded or not open_work():
            raise BulkheadsError("ctx.forward can be used once for each message, from the handler itself.")
        name, old = check_address(to), work.envelope
        headers = old.headers or Headers()
        route = (*headers.route, self.name)
        if len(route) > MAX_HOPS:
            chain = " -> ".join((*route, name))
            raise DeadLetterNow(Failure("hop_limit", f"it was forwarded {MAX_HOPS} times: {chain}"))
        kind = old.kind if kind is None else kind_of(kind)
        if payload is SAME:
            new = Envelope("", "", name, kind, old.payload, "", "", self.now(), version=old.version)
        else:
            new = build_envelope(name, kind, payload, {}, self.now())
        new.priority, new.reply_to = old.priority, old.reply_to
        new.headers = Headers(
            expires_at=headers.expires_at, answers=old.asked_id, route=route, notify=headers.notify
        )
        new.headers.stream, new.headers.rate_key = headers.stream, headers.rate_key
        new.headers.interrupts = headers.interrupts
        new.headers.born_at = old.born_at if payload is SAME else 0.0
        self._sender.send(new)
        work.forwarded = True

    def spawn(self, child: Spec, *, supervisor: str | None = None, now: bool = False) -> Ref:
        """Add a child, under this actor's own supervisor by default. An identical child is left as it is.

        With `now` it is added at once, so the handler can call it, and it ends when this message does.
        """
        asked, deferred = self._plan_spawn(child, supervisor, now)
        return self._spawned(child, self._ask(asked), deferred)

    async def aspawn(self, child: Spec, *, supervisor: str | None = None, now: bool = False) -> Ref:
        asked, deferred = self._plan_spawn(child, supervisor, now)
        return self._spawned(child, await self._aask(asked), deferred)

    def _plan_spawn(
        self, child: Spec, supervisor: str | None, now: bool
    ) -> tuple[frames.Spawn, frames.Spawn | None]:
        """What to ask for now, and what if the handler succeeds."""
        if not isinstance(child, Child | Supervisor):
            raise TypeError(f"ctx.spawn takes Child(name, actor), not {child!r:.80}.")
        request = frames.Spawn(encode_spec(child), supervisor or "")
        if now:
            request.mode, request.owner_id = "helper", self._work("spawn(now=True)").envelope.id
        elif open_work():
            return frames.Spawn(request.spec, request.supervisor, "check"), request
        return request, None

    def _spawned(self, child: Spec, answer: frames.Answer, deferred: frames.Spawn | None) -> Ref:
        granted(answer)
        if deferred:
            self._effect(deferred)
        return self.ref(child.name)

    def watch(self, name: str | Ref, kind: str | Callable[..., Any] = "down") -> None:
        """Get a `Down` message of this kind each time that actor goes down, and at once if it is stopped."""
        self._watch(name, kind_of(kind))

    def unwatch(self, name: str | Ref) -> None:
        self._watch(name, "")

    def _watch(self, name: str | Ref, kind: str) -> None:
        self._effect(frames.Watch(check_address(name), kind))

    def wake(self, signal: str) -> None:
        """Return the messages that are parked until this signal, in any mailbox, to their lanes."""
        self._effect(frames.Wake(check_name(signal, "a signal")))

    def _effect(self, request: frames.Effect) -> None:
        if work := open_work():
            work.defer(request)
        else:
            granted(self._ask(request))

    def record(self, kind: str, name: str, *, duration_s: float = 0, **details: Any) -> None:
        """Put something that has just happened in this message's trace, even if the handler then fails."""
        data = codec.encode(details, "details")
        if len(data) > MAX_DETAILS_BYTES:
            raise InvalidMessage(f"A record's details may take {MAX_DETAILS_BYTES:,} bytes. Keep a summary.")
        kind, name = check_name(kind, "a record's kind"), check_name(name, "a record's name")
        message_id = self._work("record").envelope.id
        self._connection.tell(
            frames.RecordActivity(message_id, kind, name, self.now(), seconds(duration_s, "duration_s"), data)
        )

    def progress(self, done: float, total: float | None = None, note: str = "") -> None:
        """Say how far this handler has got, for `node.info`. It is cheap enough for any loop."""
        work, now = self._work("progress"), self._sender.clock.monotonic()
        report = frames.ReportProgress(
            work.envelope.id,
            _amount(done, "done"),
            None if total is None else _amount(total, "total"),
            wire_text(str(note)[:255])[:255],
        )
        if work.reported and now - work.reported[0] < _PROGRESS_S and _is_near(work.reported[1], report):
            return
        work.reported = now, report
        for envelope in work.batch or [work.envelope]:
            self._connection.tell(msgspec.structs.replace(report, message_id=envelope.id))

    def stop(self) -> None:
        """End normally, once this message is done."""
        if work := open_work():
            work.stops = work.has_effects = True
        else:
            self._stops = True
            if self._connection.is_shared:
                self._connection.orders.append(frames.CloseKey(self._sender.consumer))
            self._connection.transport.wake()


current_context: ContextVar[Context] = ContextVar("bulkheads_context")
"""Of the actor whose code this is."""

NewContext = Callable[[str, int], Context]
"""Takes an address, and the number of its consumer."""


async def _given(value: T) -> T:
    return value


def _amount(value: Any, name: str) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < 1e18):
        raise InvalidMessage(f"ctx.progress needs a number, 0 or more, for {name}, and not {value!r:.80}.")
    return int(value) if isinstance(value, numbers.Integral) else float(value)


def _is_near(told: frames.ReportProgress, new: frames.ReportProgress) -> bool:
    """Within a hundredth, so that what a busy loop leaves untold is not missed."""
    if new.done == told.done:
        return new == told
    return new.total == told.total != new.done and abs(new.done - told.done) < (new.total or new.done) / 100


def _waiting(why: str, rest_s: float) -> Retry:
    return Retry(why, after_s=min(rest_s, 1e8), charge=False, reason="waiting")


def _describe(envelope: Envelope, past: frames.PriorAttempts | None) -> Message:
    return Message(
        id=envelope.id,
        sender=envelope.sender,
        recipient=envelope.recipient,
        kind=envelope.kind,
        trace_id=envelope.trace_id,
        parent_id=envelope.parent_id or None,
        priority=PRIORITY_NAMES[envelope.priority],
        version=envelope.version or 1,
        sent_at=envelope.sent_at,
        attempt=envelope.attempt,
        last_error=past.last_error if past else None,
        topic=(envelope.headers.topic or None) if envelope.headers else None,
        _carried=envelope.headers.traceparent if envelope.headers else "",
    )
