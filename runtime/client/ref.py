"""`Ref`: an actor's name, and the ways to send to it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Collection, Coroutine, Iterable, Iterator
from datetime import tzinfo
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, TypeVar, Unpack, overload

from ...protocols.envelope import Envelope, Outcome, Priority
from ...protocols.records import Result
from .client import Client
from .envelopes import (
    CallOptions,
    CronOptions,
    Receiver,
    SendOptions,
    StreamOptions,
    TimerOptions,
    WaitOptions,
    build_call,
    build_envelope,
    build_map,
    build_stream,
    build_timer,
    calendar,
    check_address,
    check_timeout,
    interval,
)
from .replies import Reply, read_outcome, settle
from .requests import Listener, timed_out
from .stream import Stream
from .waiting import Clock, call_on

if TYPE_CHECKING:
    from pydantic import BaseModel

P = TypeVar("P")
R = TypeVar("R")
V = TypeVar("V", bound="BaseModel | _Dataclass | Collection[Any] | float | None")
"""A reply that is no generator. A checker explains a wrong payload by the first overload, which has this."""

Async = Coroutine[Any, Any, R]
Items = Iterator[R] | AsyncIterator[R]
Takes = Callable[[Any, P], R]
Bare = Callable[[Any], R]
"""A handler that takes no payload."""
Kind = str | Callable[..., Any]


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class Sender(Protocol):
    """Where a `Ref` hands its envelopes. Each method gives the envelope its id and sender."""

    clock: Clock

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        """Without `wait`, return "" rather than block."""

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome: ...

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        """Without `wait`, return "" rather than block."""

    def forget(self, message_id: str, done: Listener) -> bool: ...

    def gather(self, envelope: Envelope, timeout_s: float | None) -> Outcome | None:
        """A map's outcome, or None if that is to be waited for as any call's is."""

    def client_for(self, envelope: Envelope) -> Client:
        """The client on which to make this call."""

    def unspooled(self) -> Client | None:
        """The client whose confirmation a send must wait for, since nothing else would keep it."""

    def limit(self, timeout_s: float | None) -> float | None:
        """How long a call made now may wait."""


class Ref:
    """The address of an actor. It stays good across restarts, and is safe to share between threads.

    A kind is a handler's name, or the handler itself: then the payload is type-checked and the reply is
    validated. `SendOptions` has the options.
    """

    __slots__ = ("_now", "_sender", "name")

    def __init__(self, sender: Sender, name: str, key: str | None = None) -> None:
        self._sender, self._now = sender, sender.clock.time
        self.name = check_address(name, key)

    def __repr__(self) -> str:
        return f"Ref({self.name!r})"

    @overload
    def send(self, kind: Takes[P, Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: Takes[list[P], Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: Bare[Any], **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: str, payload: Any = None, **options: Unpack[SendOptions]) -> str: ...
    def send(self, kind: Any, payload: Any = None, **options: Unpack[SendOptions]) -> str:
        """Send a message and return its id. With `reply_to`, that actor gets one `Result` for it."""
        return self._sender.send(build_envelope(self.name, kind, payload, options, self._now()))

    @overload
    async def asend(self, kind: Takes[P, Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: Takes[list[P], Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: Bare[Any], **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: str, payload: Any = None, **options: Unpack[SendOptions]) -> str: ...
    async def asend(self, kind: Any, payload: Any = None, **options: Unpack[SendOptions]) -> str:
        return await send_async(self._sender, build_envelope(self.name, kind, payload, options, self._now()))

    @overload
    def call(self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[WaitOptions]) -> V: ...
    @overload
    def call(self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[WaitOptions]) -> list[R]: ...
    @overload
    def call(self, kind: Takes[P, Async[R]], payload: P, **options: Unpack[WaitOptions]) -> R: ...
    @overload
    def call(self, kind: Takes[P, R], payload: P, **options: Unpack[WaitOptions]) -> R: ...
    @overload
    def call(self, kind: Bare[Items[R]], **options: Unpack[WaitOptions]) -> list[R]: ...
    @overload
    def call(self, kind: Bare[Async[R]], **options: Unpack[WaitOptions]) -> R: ...
    @overload
    def call(self, kind: Bare[R], **options: Unpack[WaitOptions]) -> R: ...
    @overload
    def call(self, kind: str, payload: Any = None, **options: Unpack[WaitOptions]) -> Any: ...
    def call(self, kind: Any, payload: Any = None, *, timeout_s: float | None = None, **options: Any) -> Any:
        """Send a message and wait for its reply. Raises `CallFailed` if it ends without one."""
        envelope = build_call(self.name, kind, payload, options, self._now())
        return read_outcome(self._sender.call(envelope, self._limit(timeout_s)), kind)

    @overload
    async def acall(self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[WaitOptions]) -> V: ...
    @overload
    async def acall(
        self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[WaitOptions]
    ) -> list[R]: ...
    @overload
    async def acall(self, kind: Takes[P, Async[R]], payload: P, **options: Unpack[WaitOptions]) -> R: ...
    @overload
    async def acall(self, kind: Takes[P, R], payload: P, **options: Unpack[WaitOptions]) -> R: ...
    @overload
    async def acall(self, kind: Bare[Items[R]], **options: Unpack[WaitOptions]) -> list[R]: ...
    @overload
    async def acall(self, kind: Bare[Async[R]], **options: Unpack[WaitOptions]) -> R: ...
    @overload
    async def acall(self, kind: Bare[R], **options: Unpack[WaitOptions]) -> R: ...
    @overload
    async def acall(self, kind: str, payload: Any = None, **options: Unpack[WaitOptions]) -> Any: ...
    async def acall(
        self, kind: Any, payload: Any = None, *, timeout_s: float | None = None, **options: Any
    ) -> Any:
        return await self._acall(build_call(self.name, kind, payload, options, self._now()), kind, timeout_s)

    async def _acall(self, envelope: Envelope, kind: Any, timeout_s: float | None) -> Any:
        loop, sender = asyncio.get_running_loop(), self._sender
        reply = loop.create_future()
        done = partial(call_on, loop, settle, reply, kind)
        timeout_s = self._limit(timeout_s)
        deadline = None if timeout_s is None else loop.time() + timeout_s
        try:
            if not sender.submit(envelope, done, False):
                attempt = partial(sender.submit, envelope, done, False)
                await sender.client_for(envelope).offer(envelope, attempt, timeout_s)
            try:
                async with asyncio.timeout_at(deadline):
                    return await reply
            except TimeoutError:
                raise timed_out(envelope, timeout_s) from None
        finally:
            if not reply.done() or reply.cancelled():
                reply.cancel()
                sender.forget(envelope.id, done)

    @overload
    def submit(
        self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[WaitOptions]
    ) -> Reply[V]: ...
    @overload
    def submit(
        self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[WaitOptions]
    ) -> Reply[list[R]]: ...
    @overload
    def submit(self, kind: Takes[P, Async[R]], payload: P, **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: Takes[P, R], payload: P, **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: Bare[Items[R]], **options: Unpack[WaitOptions]) -> Reply[list[R]]: ...
    @overload
    def submit(self, kind: Bare[Async[R]], **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: Bare[R], **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: str, payload: Any = None, **options: Unpack[WaitOptions]) -> Reply[Any]: ...
    def submit(
        self, kind: Any, payload: Any = None, *, timeout_s: float | None = None, **options: Any
    ) -> Any:
        """Like `call`, but return a future as soon as the mailbox has room."""
        envelope = build_call(self.name, kind, payload, options, self._now())
        reply: Reply[Any] = Reply()
        done = partial(settle, reply, kind)
        reply.message_id = self._sender.submit(envelope, done, True, self._limit(timeout_s))
        return reply

    @overload
    async def asubmit(
        self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[WaitOptions]
    ) -> Reply[V]: ...
    @overload
    async def asubmit(
        self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[WaitOptions]
    ) -> Reply[list[R]]: ...
    @overload
    async def asubmit(
        self, kind: Takes[P, Async[R]], payload: P, **options: Unpack[WaitOptions]
    ) -> Reply[R]: ...
    @overload
    async def asubmit(self, kind: Takes[P, R], payload: P, **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    async def asubmit(self, kind: Bare[Items[R]], **options: Unpack[WaitOptions]) -> Reply[list[R]]: ...
    @overload
    async def asubmit(self, kind: Bare[Async[R]], **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    async def asubmit(self, kind: Bare[R], **options: Unpack[WaitOptions]) -> Reply[R]: ...
    @overload
    async def asubmit(self, kind: str, payload: Any = None, **options: Unpack[WaitOptions]) -> Reply[Any]: ...
    async def asubmit(
        self, kind: Any, payload: Any = None, *, timeout_s: float | None = None, **options: Any
    ) -> Any:
        envelope = build_call(self.name, kind, payload, options, self._now())
        reply: Reply[Any] = Reply()
        timeout_s = self._limit(timeout_s)
        attempt = partial(self._sender.submit, envelope, partial(settle, reply, kind), False, timeout_s)
        reply.message_id = attempt() or await self._sender.client_for(envelope).offer(
            envelope, attempt, timeout_s
        )
        return reply

    @overload
    def stream(
        self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[StreamOptions]
    ) -> Stream[Any]: ...
    @overload
    def stream(self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[StreamOptions]) -> Stream[R]: ...
    @overload
    def stream(self, kind: Takes[P, Any], payload: P, **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    @overload
    def stream(self, kind: Bare[Items[R]], **options: Unpack[StreamOptions]) -> Stream[R]: ...
    @overload
    def stream(self, kind: Bare[Any], **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    @overload
    def stream(self, kind: str, payload: Any = None, **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    def stream(
        self,
        kind: Any,
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Any,
    ) -> Stream[Any]:
        """Like `call`, but read what the handler emits or yields as it comes. It waits for a slow reader."""
        return self._stream(kind, payload, options, timeout_s, detach).__enter__()

    @overload
    def astream(
        self, kind: Takes[P, V | Async[V]], payload: P, **options: Unpack[StreamOptions]
    ) -> Stream[Any]: ...
    @overload
    def astream(
        self, kind: Takes[P, Items[R]], payload: P, **options: Unpack[StreamOptions]
    ) -> Stream[R]: ...
    @overload
    def astream(self, kind: Takes[P, Any], payload: P, **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    @overload
    def astream(self, kind: Bare[Items[R]], **options: Unpack[StreamOptions]) -> Stream[R]: ...
    @overload
    def astream(self, kind: Bare[Any], **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    @overload
    def astream(self, kind: str, payload: Any = None, **options: Unpack[StreamOptions]) -> Stream[Any]: ...
    def astream(
        self,
        kind: Any,
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Any,
    ) -> Stream[Any]:
        """`stream`, for `async for`. It is sent when it is first awaited, entered or read."""
        return self._stream(kind, payload, options, timeout_s, detach)

    @overload
    def every(
        self, every_s: float, kind: Takes[P, Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    def every(
        self, every_s: float, kind: Takes[list[P], Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    def every(self, every_s: float, kind: Bare[Any], **options: Unpack[TimerOptions]) -> str: ...
    @overload
    def every(
        self, every_s: float, kind: str, payload: Any = None, **options: Unpack[TimerOptions]
    ) -> str: ...
    def every(
        self, every_s: float, kind: Any, payload: Any = None, *, name: str = "", priority: Priority = "normal"
    ) -> str:
        """Send this message every `every_s`, until `node.cancel` is given the id that this returns.

        The timer is journalled. It replaces one with the same recipient, kind and `name`, so it is safe to
        set at every start. A tick is skipped while the one before it is unfinished.
        """
        return self._sender.send(
            build_timer(self.name, interval(every_s), kind, payload, name, priority, self._now())
        )

    @overload
    async def aevery(
        self, every_s: float, kind: Takes[P, Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    async def aevery(
        self, every_s: float, kind: Takes[list[P], Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    async def aevery(self, every_s: float, kind: Bare[Any], **options: Unpack[TimerOptions]) -> str: ...
    @overload
    async def aevery(
        self, every_s: float, kind: str, payload: Any = None, **options: Unpack[TimerOptions]
    ) -> str: ...
    async def aevery(
        self, every_s: float, kind: Any, payload: Any = None, *, name: str = "", priority: Priority = "normal"
    ) -> str:
        return await send_async(
            self._sender,
            build_timer(self.name, interval(every_s), kind, payload, name, priority, self._now()),
        )

    @overload
    def cron(
        self, expression: str, kind: Takes[P, Any], payload: P, **options: Unpack[CronOptions]
    ) -> str: ...
    @overload
    def cron(
        self, expression: str, kind: Takes[list[P], Any], payload: P, **options: Unpack[CronOptions]
    ) -> str: ...
    @overload
    def cron(self, expression: str, kind: Bare[Any], **options: Unpack[CronOptions]) -> str: ...
    @overload
    def cron(
        self, expression: str, kind: str, payload: Any = None, **options: Unpack[CronOptions]
    ) -> str: ...
    def cron(
        self,
        expression: str,
        kind: Any,
        payload: Any = None,
        *,
        tz: str | tzinfo = "UTC",
        name: str = "",
        priority: Priority = "normal",
    ) -> str:
        """`every`, at the times of a cron expression in the zone `tz`."""
        timing = calendar(expression, tz)
        return self._sender.send(build_timer(self.name, timing, kind, payload, name, priority, self._now()))

    @overload
    async def acron(
        self, expression: str, kind: Takes[P, Any], payload: P, **options: Unpack[CronOptions]
    ) -> str: ...
    @overload
    async def acron(
        self, expression: str, kind: Takes[list[P], Any], payload: P, **options: Unpack[CronOptions]
    ) -> str: ...
    @overload
    async def acron(self, expression: str, kind: Bare[Any], **options: Unpack[CronOptions]) -> str: ...
    @overload
    async def acron(
        self, expression: str, kind: str, payload: Any = None, **options: Unpack[CronOptions]
    ) -> str: ...
    async def acron(
        self,
        expression: str,
        kind: Any,
        payload: Any = None,
        *,
        tz: str | tzinfo = "UTC",
        name: str = "",
        priority: Priority = "normal",
    ) -> str:
        timer = build_timer(self.name, calendar(expression, tz), kind, payload, name, priority, self._now())
        return await send_async(self._sender, timer)

    @overload
    def map(
        self, kind: Kind, items: Iterable[Any], *, then: Receiver, **options: Unpack[CallOptions]
    ) -> str: ...
    @overload
    def map(
        self, kind: Kind, items: Iterable[Any], *, wait: Literal[False], **options: Unpack[CallOptions]
    ) -> str: ...
    @overload
    def map(
        self, kind: Takes[P, Async[R]], items: Iterable[P], **options: Unpack[WaitOptions]
    ) -> list[Result[R]]: ...
    @overload
    def map(
        self, kind: Takes[P, R], items: Iterable[P], **options: Unpack[WaitOptions]
    ) -> list[Result[R]]: ...
    @overload
    def map(self, kind: str, items: Iterable[Any], **options: Unpack[WaitOptions]) -> list[Result[Any]]: ...
    def map(
        self,
        kind: Any,
        items: Iterable[Any],
        *,
        then: Receiver | None = None,
        wait: bool = True,
        timeout_s: float | None = None,
        **options: Any,
    ) -> Any:
        """Send a message for each item, and return a `Result` for each, in order, once all have ended.

        A handler's message is parked meanwhile, and the handler then runs again. With `wait=False`, or with
        `then`, the actor and handler that are to get the list, it returns the map's id at once.
        """
        envelope = build_map(self.name, kind, items, then, options, self._now())
        if not _is_waited_for(then, wait, timeout_s):
            return self._sender.send(envelope)
        outcome = self._sender.gather(envelope, timeout_s)
        return read_outcome(outcome or self._sender.call(envelope, self._limit(timeout_s)), kind)

    @overload
    async def amap(
        self, kind: Kind, items: Iterable[Any], *, then: Receiver, **options: Unpack[CallOptions]
    ) -> str: ...
    @overload
    async def amap(
        self, kind: Kind, items: Iterable[Any], *, wait: Literal[False], **options: Unpack[CallOptions]
    ) -> str: ...
    @overload
    async def amap(
        self, kind: Takes[P, Async[R]], items: Iterable[P], **options: Unpack[WaitOptions]
    ) -> list[Result[R]]: ...
    @overload
    async def amap(
        self, kind: Takes[P, R], items: Iterable[P], **options: Unpack[WaitOptions]
    ) -> list[Result[R]]: ...
    @overload
    async def amap(
        self, kind: str, items: Iterable[Any], **options: Unpack[WaitOptions]
    ) -> list[Result[Any]]: ...
    async def amap(
        self,
        kind: Any,
        items: Iterable[Any],
        *,
        then: Receiver | None = None,
        wait: bool = True,
        timeout_s: float | None = None,
        **options: Any,
    ) -> Any:
        envelope = build_map(self.name, kind, items, then, options, self._now())
        if not _is_waited_for(then, wait, timeout_s):
            return await send_async(self._sender, envelope)
        outcome = self._sender.gather(envelope, timeout_s)
        return read_outcome(outcome, kind) if outcome else await self._acall(envelope, kind, timeout_s)

    def _limit(self, timeout_s: float | None) -> float | None:
        return self._sender.limit(None if timeout_s is None else check_timeout(timeout_s))

    def _stream(
        self, kind: Any, payload: Any, options: Any, timeout_s: float | None, detach: bool
    ) -> Stream[Any]:
        envelope = build_stream(self.name, kind, payload, options, detach, self._now())
        return Stream(self._sender.client_for(envelope), envelope, kind, self._limit(timeout_s))


def _is_waited_for(then: Receiver | None, wait: bool, timeout_s: float | None) -> bool:
    if (then is not None or not wait) and timeout_s is not None:
        raise TypeError(
            "timeout_s is for a map that is waited for. For how long its items may queue, give ttl_s."
        )
    return then is None and wait


async def send_async(sender: Sender, envelope: Envelope) -> str:
    attempt = partial(sender.send, envelope, False)
    message_id = attempt() or await sender.client_for(envelope).offer(envelope, attempt, None, is_send=True)
    if unspooled := sender.unspooled():
        await unspooled.outgoing.aflush()
    return message_id
