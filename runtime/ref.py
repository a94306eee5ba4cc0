"""`Ref`: an actor's name, and the ways to send to it."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterable, Callable, Coroutine, Iterable
from typing import TYPE_CHECKING, Any, Protocol, TypeVar, Unpack, overload

from ..protocols.envelope import Envelope, Outcome, Priority
from .drafts import CallOptions, SendOptions, check_address, draft, draft_call, draft_stream, draft_timer
from .replies import Reply, read_outcome, settle
from .stream import Stream
from .waiters import Listener, timed_out

if TYPE_CHECKING:
    from .client import Client

P = TypeVar("P")
R = TypeVar("R")

Async = Coroutine[Any, Any, R]
Items = Iterable[R] | AsyncIterable[R]


class Port(Protocol):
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

    def limit(self, timeout_s: float | None) -> float | None:
        """How long a call made now may wait."""


class Ref:
    """The address of an actor. It stays good across restarts, and is safe to share between threads.

    A kind is a handler's name, or the handler itself: then the payload is type-checked and the reply is
    validated. Options are `priority`, `idempotency_key`, `delay_s`, `ttl_s` and `version`.
    """

    __slots__ = ("_port", "name")

    def __init__(self, port: Port, name: str, key: str | None = None) -> None:
        self._port = port
        self.name = check_address(name, key)

    def __repr__(self) -> str:
        return f"Ref({self.name!r})"

    @overload
    def send(
        self, kind: Callable[[Any, list[P]], Any], payload: P, **options: Unpack[SendOptions]
    ) -> str: ...
    @overload
    def send(self, kind: Callable[[Any, P], Any], payload: P, **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: Callable[[Any], Any], **options: Unpack[SendOptions]) -> str: ...
    @overload
    def send(self, kind: str, payload: Any = None, **options: Unpack[SendOptions]) -> str: ...
    def send(self, kind: Any, payload: Any = None, **options: Unpack[SendOptions]) -> str:
        """Send a message and return its id. With `reply_to`, that actor gets one `Result` for it."""
        return self._port.send(draft(self.name, kind, payload, options))

    async def asend(
        self, kind: str | Callable[..., Any], payload: Any = None, **options: Unpack[SendOptions]
    ) -> str:
        return await send_async(self._port, draft(self.name, kind, payload, options))

    @overload
    def call(
        self,
        kind: Callable[[Any, P], Async[R]],
        payload: P,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    def call(
        self,
        kind: Callable[[Any, P], R],
        payload: P,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    def call(
        self,
        kind: Callable[[Any], Async[R]],
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    def call(
        self, kind: Callable[[Any], R], *, timeout_s: float | None = None, **options: Unpack[CallOptions]
    ) -> R: ...
    @overload
    def call(
        self,
        kind: str,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    def call(
        self,
        kind: Any,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        """Send a message and wait for its reply. Raises `CallFailed` if it ends without one."""
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        return read_outcome(self._port.call(envelope, self._port.limit(timeout_s)), kind)

    @overload
    async def acall(
        self,
        kind: Callable[[Any, P], Async[R]],
        payload: P,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    async def acall(
        self,
        kind: Callable[[Any, P], R],
        payload: P,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    async def acall(
        self,
        kind: Callable[[Any], Async[R]],
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> R: ...
    @overload
    async def acall(
        self, kind: Callable[[Any], R], *, timeout_s: float | None = None, **options: Unpack[CallOptions]
    ) -> R: ...
    @overload
    async def acall(
        self,
        kind: str,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Any: ...
    async def acall(
        self,
        kind: Any,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        loop, port = asyncio.get_running_loop(), self._port
        reply = loop.create_future()

        def done(outcome: Outcome | Exception) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(settle, reply, kind, outcome)

        timeout_s = port.limit(timeout_s)
        try:
            async with asyncio.timeout(timeout_s):
                if not port.submit(envelope, done, False):
                    await asyncio.to_thread(port.submit, envelope, done)
                return await reply
        except TimeoutError:
            raise timed_out(envelope, timeout_s) from None
        finally:
            if not reply.done() or reply.cancelled():
                reply.cancel()
                port.forget(envelope.id, done)

    @overload
    def submit(
        self, kind: Callable[[Any, P], Async[R]], payload: P, **options: Unpack[CallOptions]
    ) -> Reply[R]: ...
    @overload
    def submit(self, kind: Callable[[Any, P], R], payload: P, **options: Unpack[CallOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: Callable[[Any], Async[R]], **options: Unpack[CallOptions]) -> Reply[R]: ...
    @overload
    def submit(self, kind: Callable[[Any], R], **options: Unpack[CallOptions]) -> Reply[R]: ...
    @overload
    def submit(
        self,
        kind: str,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Reply[Any]: ...
    def submit(
        self,
        kind: Any,
        payload: Any = None,
        *,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Any:
        """Like `call`, but return a future at once."""
        envelope = draft_call(self.name, kind, payload, options, timeout_s)
        reply: Reply[Any] = Reply()
        reply.message_id = self._port.submit(
            envelope, lambda outcome: settle(reply, kind, outcome), True, self._port.limit(timeout_s)
        )
        return reply

    @overload
    def stream(
        self,
        kind: Callable[[Any, P], Items[R]],
        payload: P,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[R]: ...
    @overload
    def stream(
        self,
        kind: str | Callable[..., Any],
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]: ...
    def stream(
        self,
        kind: Any,
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]:
        """Like `call`, but read what the handler emits or yields as it comes. It waits for a slow reader."""
        return self._stream(kind, payload, options, timeout_s, detach).__enter__()

    @overload
    def astream(
        self,
        kind: Callable[[Any, P], Items[R]],
        payload: P,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[R]: ...
    @overload
    def astream(
        self,
        kind: str | Callable[..., Any],
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]: ...
    def astream(
        self,
        kind: Any,
        payload: Any = None,
        *,
        detach: bool = False,
        timeout_s: float | None = None,
        **options: Unpack[CallOptions],
    ) -> Stream[Any]:
        """`stream`, for `async for`. It is sent when it is first awaited, entered or read."""
        return self._stream(kind, payload, options, timeout_s, detach)

    def every(
        self,
        every_s: float,
        kind: str | Callable[..., Any],
        payload: Any = None,
        *,
        name: str = "",
        priority: Priority = "normal",
    ) -> str:
        """Send this message every `every_s`, until `node.cancel` is given the id that this returns.

        The timer is journalled. It replaces one with the same recipient, kind and `name`, so it is safe to
        set at every start. A tick is skipped while the one before it is unfinished.
        """
        return self._port.send(draft_timer(self.name, every_s, kind, payload, name, priority))

    def _stream(
        self, kind: Any, payload: Any, options: CallOptions, timeout_s: float | None, detach: bool
    ) -> Stream[Any]:
        envelope = draft_stream(self.name, kind, payload, options, timeout_s, detach)
        return Stream(self._port.client_for(envelope), envelope, kind, self._port.limit(timeout_s))


async def send_async(port: Port, envelope: Envelope) -> str:
    return port.send(envelope, False) or await asyncio.to_thread(port.send, envelope)
