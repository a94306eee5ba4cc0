"""`Ref`: an actor's name, and the ways to send to it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, overload

from ...protocols.envelope import Envelope, Outcome, Priority
from .condition import call_on
from .envelopes import (
    SendOptions,
    StreamOptions,
    TimerOptions,
    WaitOptions,
    build_envelope,
    check_address,
    draft_call,
    draft_stream,
    draft_timer,
)
from .replies import Reply, read_outcome, settle
from .stream import Stream
from .waiters import Listener, timed_out

if TYPE_CHECKING:
    from .client import Client

P = TypeVar("P")
R = TypeVar("R")

Async = Coroutine[Any, Any, R]
Items = Iterator[R] | AsyncIterator[R]
Takes = Callable[[Any, P], R]
Bare = Callable[[Any], R]
"""A handler that takes no payload."""


class Sender(Protocol):
    """Where a `Ref` hands its envelopes. Each method gives the envelope its id and sender."""

    def send(self, envelope: Envelope, wait: bool = True) -> str:
        """Without `wait`, return "" rather than block."""

    def call(self, envelope: Envelope, timeout_s: float | None) -> Outcome: ...

    def submit(
        self, envelope: Envelope, done: Listener, wait: bool = True, timeout_s: float | None = None
    ) -> str:
        """Without `wait`, return "" rather than block."""

    def forget(self, message_id: str, done: Listener) -> bool: ...

    def client_for(self, envelope: Envelope) -> Client:
        """The client on which to make this call."""

    def unspooled(self) -> Client | None:
        """The client whose confirmation a send must wait for, since nothing else would keep it."""

    def limit(self, timeout_s: float | None) -> float | None:
        """How long a call made now may wait."""


class Ref:
    """The address of an actor. It stays good across restarts, and is safe to share between threads.

    A kind is a handler's name, or the handler itself: then the payload is type-checked and the reply is
    validated. Options are `priority`, `idempotency_key`, `delay_s`, `ttl_s` and `version`.
    """

    __slots__ = ("_port", "name")

    def __init__(self, port: Sender, name: str, key: str | None = None) -> None:
        self._port = port
        self.name = check_address(name, key)

    def __repr__(self) -> str:
        return f"Ref({self.name!r})"

    @overload
    def send(self, kind: Takes[list[P], Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: Takes[P, Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: Bare[Any], **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: str, payload: Any = None, **options: Unpack[SendOptions]) -> str: ...
    def send(self, kind: Any, payload: Any = None, **options: Unpack[SendOptions]) -> str:
        """Send a message and return its id. With `reply_to`, that actor gets one `Result` for it."""
        return self._port.send(build_envelope(self.name, kind, payload, options))

    @overload
    async def asend(self, kind: Takes[list[P], Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: Takes[P, Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: Bare[Any], **options: Unpack[SendOptions]) -> str: ...
    @overload
    async def asend(self, kind: str, payload: Any = None, **options: Unpack[SendOptions]) -> str: ...
    async def asend(self, kind: Any, payload: Any = None, **options: Unpack[SendOptions]) -> str:
        return await send_async(self._port, build_envelope(self.name, kind, payload, options))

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
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        return read_outcome(self._port.call(envelope, self._port.limit(timeout_s)), kind)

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
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        loop, port = asyncio.get_running_loop(), self._port
        reply = loop.create_future()
        done = partial(call_on, loop, settle, reply, kind)
        timeout_s = port.limit(timeout_s)
        deadline = None if timeout_s is None else loop.time() + timeout_s
        try:
            if not port.submit(envelope, done, False):
                await _offer(port, envelope, partial(port.submit, envelope, done, False), timeout_s)
            try:
                async with asyncio.timeout_at(deadline):
                    return await reply
            except TimeoutError:
                raise timed_out(envelope, timeout_s) from None
        finally:
            if not reply.done() or reply.cancelled():
                reply.cancel()
                port.forget(envelope.id, done)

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
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        reply: Reply[Any] = Reply()
        done = partial(settle, reply, kind)
        reply.message_id = self._port.submit(envelope, done, True, self._port.limit(timeout_s))
        return reply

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
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        reply: Reply[Any] = Reply()
        timeout_s = self._port.limit(timeout_s)
        attempt = partial(self._port.submit, envelope, partial(settle, reply, kind), False, timeout_s)
        reply.message_id = attempt() or await _offer(self._port, envelope, attempt, timeout_s)
        return reply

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
        self, every_s: float, kind: Takes[list[P], Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    def every(
        self, every_s: float, kind: Takes[P, Any], payload: P, **options: Unpack[TimerOptions]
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
        return self._port.send(draft_timer(self.name, every_s, kind, payload, name, priority))

    @overload
    async def aevery(
        self, every_s: float, kind: Takes[list[P], Any], payload: P, **options: Unpack[TimerOptions]
    ) -> str: ...
    @overload
    async def aevery(
        self, every_s: float, kind: Takes[P, Any], payload: P, **options: Unpack[TimerOptions]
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
        return await send_async(self._port, draft_timer(self.name, every_s, kind, payload, name, priority))

    def _stream(
        self, kind: Any, payload: Any, options: Any, timeout_s: float | None, detach: bool
    ) -> Stream[Any]:
        envelope = draft_stream(self.name, kind, payload, options, timeout_s, detach)
        return Stream(self._port.client_for(envelope), envelope, kind, self._port.limit(timeout_s))


async def send_async(port: Sender, envelope: Envelope) -> str:
    attempt = partial(port.send, envelope, False)
    message_id = attempt() or await port.client_for(envelope).offer(envelope, attempt, is_send=True)
    if unspooled := port.unspooled():
        await unspooled.aflush()
    return message_id


async def _offer(
    port: Sender, envelope: Envelope, attempt: Callable[[], str], timeout_s: float | None = None
) -> str:
    return await port.client_for(envelope).offer(envelope, attempt, timeout_s)
