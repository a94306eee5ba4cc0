"""One model request of a framework, as a step: replayed, or else metered, sent, passed on and stored."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from dataclasses import dataclass
from typing import Any

import httpx2
import msgspec

from bulkheads import Retry

from ...runtime.client.waiting import run_now
from ..budget.prices import Tokens
from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..limits import limits_of
from ..metering import Meter, Pacing
from ..providers.failures import ApiError, ProviderUnavailable, judge, judge_connection, without_key
from ..providers.reading import MALFORMED, Events, ended_early, or_malformed
from ..settings import AgentSettings
from ..waits import Waits
from .recording import CallRecording
from .requests import ModelRequest
from .run import REPLY, FrameworkRun

Send = Callable[[httpx2.Request], Awaitable[httpx2.Response]]

stored_outside: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar(
    "stored_outside", default=None
)
"""Set while the framework's own hooks store the reply. Each request adds its step to it."""

_STEPS = 2
_OF_THE_WIRE = ("content-encoding", "content-length", "transfer-encoding")
_FAILURES = (httpx2.TransportError, httpx2.DecodingError, ProviderUnavailable)


@dataclass
class StoredReply:
    """Steps store it, so it stays here, and new fields have defaults."""

    content_type: str
    body: bytes
    tokens: Tokens


class ModelCall:
    def __init__(
        self,
        run: FrameworkRun,
        request: ModelRequest,
        settings: dict[str, Any],
        pacing: Pacing,
        *,
        blocks: bool,
    ) -> None:
        self._run, self._request, self._waits = run, request, Waits(run.ctx, blocks)
        self._is_stored = (outside := stored_outside.get()) is None
        self._step = run.name(f"{REPLY if self._is_stored else 'request:'}{request.digest()}")
        if outside is not None:
            outside.append(self._step)
        vars(agent := AgentSettings()).update(settings, provider=request.provider)
        agent.model, agent.max_tokens = str(request.body["model"]), request.max_tokens or agent.max_tokens
        self._meter = Meter(agent, pacing, self._waits, self._step, request.prompt_tokens)
        self._awaiting = contextlib.ExitStack()

    async def respond(self, send: Send) -> httpx2.Response:
        run, ctx = self._run, self._run.ctx
        with run.leaving():
            limits_of(ctx).take_steps(_STEPS, "another model request")
            if ctx.has_step(self._step):
                stored = ctx.step(self._step, lambda: StoredReply("", b"", Tokens()))
                await self._meter.pay(stored.tokens)
                return self._response(200, {"content-type": stored.content_type}, content=stored.body)
        async with run.calling(self._waits):
            self.recording = CallRecording(run.recording, self._step, self._request.body, self._scrub)
            while True:
                await self._meter.begin()
                self._awaiting.enter_context(ctx._awaiting_reply())
                if response := await self._try(send):
                    return response

    async def _try(self, send: Send) -> httpx2.Response | None:
        """None if it is to be tried again."""
        asking = self._request.with_usage()
        try:
            response = await send(asking or self._request.http)
            if response.status_code == 200 and "event-stream" in response.headers.get("content-type", ""):
                stream = PassingStream(self, response, self._request, hides_usage=asking is not None)
                return self._response(200, response.headers, stream=stream)
            try:
                body = self.scrubbed(response.read() if self._waits.blocks else await response.aread())
            finally:
                response.close() if self._waits.blocks else await response.aclose()
        except BaseException as error:
            await self.fail(error, Tokens())
            return None
        try:
            if response.status_code != 200:
                raise ApiError.of(response.status_code, _decoded(body), response.headers)
            reply = self._request.reader.whole(_decoded(body))
        except ApiError as error:
            if await self.fail(error, Tokens()):
                return None
        except MALFORMED:
            self._awaiting.close()
            await self._meter.refused("the reply is not a model's")
        else:
            await self.finish(response.headers.get("content-type", ""), body, reply)
        return self._response(response.status_code, response.headers, content=body)

    async def finish(self, content_type: str, body: bytes, reply: ModelReply) -> None:
        self._meter.succeeded(reply.tokens, reply.stop_reason)
        self.recording.reply(reply)
        with self._run.leaving(), self._awaiting:
            if self._is_stored:
                await self._run.before_storing_reply(self._step, self._waits)
                await self._waits.keep(self._step, lambda: StoredReply(content_type, body, reply.tokens))
            await self._meter.pay(reply.tokens)

    async def fail(self, error: BaseException, used: Tokens) -> bool:
        """True for an outage. False for an error that is the framework's to handle. Any other is raised."""
        meter = self._meter
        self._awaiting.close()
        if isinstance(error, ApiError):
            outcome = judge(error, used, self._scrub, "the key")
        elif isinstance(error, _FAILURES):
            outcome = judge_connection(error, used, self._scrub)
        else:
            await meter.cut_off(used, type(error).__name__)
            raise error
        if isinstance(outcome, ProviderUnavailable):
            await meter.unavailable(outcome)
            return True
        self.recording.fail("", why := outcome.detail if isinstance(outcome, ModelReply) else str(outcome))
        await meter.refused(why)
        is_final = isinstance(outcome, ProviderRefused) and outcome.reason == "provider_spend_limit"
        if isinstance(outcome, ProviderRefused) and (is_final or not isinstance(error, ApiError)):
            raise outcome from None
        return False

    async def break_off(self, error: BaseException, used: Tokens, said: str) -> None:
        """Of a stream. Only a new run of the handler can take back what the framework has read."""
        self.recording.fail(said, f"The reply was cut off ({type(error).__name__}).")
        with self._run.leaving():
            if await self.fail(error, used):
                raise Retry(
                    "a model's stream broke", after_s=0, charge=False, reason="broken_stream"
                ) from None

    async def abandon(self, used: Tokens, said: str) -> None:
        if self._run.is_open:
            self._awaiting.close()
            self.recording.fail(said, "Its stream was closed.")
            await self._meter.cut_off(used, "its stream was closed")

    def _scrub(self, text: str) -> str:
        return without_key(text, self._request.key)

    def scrubbed(self, data: bytes) -> bytes:
        key = self._request.key.encode()
        return self._scrub(data.decode(errors="replace")).encode() if key and key in data else data

    def _response(self, status: int, headers: Any, **body: Any) -> httpx2.Response:
        kept = {name: value for name, value in headers.items() if name not in _OF_THE_WIRE}
        return httpx2.Response(status, headers=kept, request=self._request.http, **body)


def _decoded(body: bytes) -> Any:
    try:
        return msgspec.json.decode(body)
    except ValueError:
        return body[:2000].decode(errors="replace")


class PassingStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Gives each event as it comes, but the last only once all are stored: a reader may stop at that one."""

    def __init__(
        self, call: ModelCall, response: httpx2.Response, request: ModelRequest, *, hides_usage: bool
    ) -> None:
        self._call, self._response, self._hides_usage = call, response, hides_usage
        self._reader, self._events, self._passed = request.reader(), Events(), list[bytes]()
        self._is_settled, self._said = False, list[str]()

    def __iter__(self) -> Iterator[bytes]:
        chunks = self._response.iter_bytes()

        async def read() -> bytes | None:
            return next(chunks, None)

        while not self._is_settled:
            yield run_now(self._next(read))
        with contextlib.suppress(httpx2.HTTPError):  # to its end, so that the connection can be used again
            next(chunks, None)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        chunks = self._response.aiter_bytes()
        while not self._is_settled:
            yield await self._next(lambda: anext(chunks, None))
        with contextlib.suppress(httpx2.HTTPError):
            await anext(chunks, None)

    async def _next(self, read: Callable[[], Awaitable[bytes | None]]) -> bytes:
        reader, count = self._reader, len(self._passed)
        try:
            if (chunk := await read()) is None and not reader.is_whole:
                raise ended_early()
            with or_malformed:
                self._take(chunk or b"")
                reply = reader.reply() if reader.has_ended or chunk is None else None
        except BaseException as error:
            self._is_settled = True
            await self._call.break_off(error, self._used(), "".join(self._said))
        else:
            if reply:
                self._is_settled = True
                await self._call.finish("text/event-stream", b"".join(self._passed), reply)
        return b"".join(self._passed[count:])

    def _take(self, chunk: bytes) -> None:
        for raw, event in self._events.feed(chunk):
            if not (self._hides_usage and event and event.get("choices") == [] and event.get("usage")):
                self._passed.append(self._call.scrubbed(raw))
            if event and not self._reader.has_ended:
                self._said.append(self._reader.take(event))

    def _used(self) -> Tokens:
        return self._reader.tokens if self._reader.tokens.prompt_tokens else Tokens(0, len(self._passed))

    def close(self) -> None:
        self._response.close()
        run_now(self._end())

    async def aclose(self) -> None:
        await self._response.aclose()
        await self._end()

    async def _end(self) -> None:
        if not self._is_settled:
            self._is_settled = True
            await self._call.abandon(self._used(), "".join(self._said))
