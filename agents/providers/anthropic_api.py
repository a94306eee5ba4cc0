"""One request through the `anthropic` SDK, and what each way of failing means.

No exception of the SDK leaves this module, since each holds the request, and so the key.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import socket
import ssl
import time
import urllib.parse
import weakref
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import anthropic
import httpx2

from bulkheads import StartFailed

from .. import cancelling
from ..backoff import retry_after_s
from ..budget.prices import Tokens
from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..settings import KEY_VARIABLES
from ..text import sendable, shorten

TOO_LONG = "model_context_window_exceeded"
STALE_THINKING = "stale_thinking"
TOO_COMPLEX = "schema_too_complex"

_HOSTED_URL = "https://api.anthropic.com"
_SHORTEST_SECRET = 8  # a dummy such as "x" would be found in any text
_PING_PATIENCE = 5
_THINKING_PATIENCE = 60
"""Times `stall_s`. A model may think for over a quarter of an hour with only pings to show for it."""
_OUT_OF_MONEY = ("credit balance is too low", "usage limits")
_TOO_COMPLEX = ("grammar is too large", "too complex")
_NEWS = ("message_start", "content_block_start", "content_block_stop", "message_delta", "message_stop")
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
    "request_too_large": 413,
}
_TLS_MISMATCHES = (
    *("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "UNSUPPORTED_PROTOCOL", "TLSV1_ALERT_PROTOCOL_VERSION"),
    *("SSLV3_ALERT_HANDSHAKE_FAILURE", "CERTIFICATE_VERIFY_FAILED"),
)
_BLOCK_FIELDS: dict[str, dict[str, type]] = {
    "text": {"text": str},
    "tool_use": {"id": str, "name": str, "input": dict},
}
_MENDS = {
    401: "Check the key in {variable}.",
    403: "Check what the key in {variable} may use.",
    404: "Check the agent's model and base_url.",
}


class ProviderUnavailable(Exception):
    """The same request may succeed later. `tokens` is what a broken stream had used."""

    def __init__(self, text: str, retry_after_s: float = 0.0, tokens: Tokens | None = None) -> None:
        super().__init__(text)
        self.retry_after_s = retry_after_s
        self.tokens = tokens or Tokens()
        self.is_billed = False
        """The model had begun, and it was the connection that failed, and not the provider."""


_FAILURES = (anthropic.APIStatusError, anthropic.APIConnectionError, httpx2.HTTPError, ProviderUnavailable)
_MAX_IDLE_CLIENTS = 256


def _returned(outcome: ModelReply | Exception) -> ModelReply:
    """Call it outside the `except`, so that what it raises has no context."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


class Provider:
    """Make it after the fork: two processes that share a connection can get each other's replies."""

    def __init__(self, base_url: str | None, api_key_env: str | None) -> None:
        usual_url = os.environ.get("ANTHROPIC_BASE_URL", "").strip()
        self._base_url = base_url or usual_url or None
        if self._base_url and not self._base_url.startswith(("http://", "https://")):
            raise StartFailed("ANTHROPIC_BASE_URL must begin with http:// or https://.")
        if self._base_url and not _is_address(self._base_url):  # not shown, as it may hold a password
            source = "base_url" if base_url else "ANTHROPIC_BASE_URL"
            raise StartFailed(f"{source} has no valid host and port. Write it as https://HOST:PORT.")
        if base_url and not api_key_env and base_url.rstrip("/") not in (_HOSTED_URL, usual_url.rstrip("/")):
            raise StartFailed(
                "it has its own base_url, and ANTHROPIC_API_KEY is not sent there unasked. Set api_key_env "
                "to the name of the variable that holds that server's key, or any text if it needs none."
            )
        self._variable, self._key = _find_key(api_key_env)
        _check_network()

    @functools.cached_property
    def _client(self) -> anthropic.Anthropic:
        http_client = anthropic.DefaultHttpxClient(verify=tls_context())
        weakref.finalize(self, http_client.close)  # not in `on_stop`, which is the user's to override
        return anthropic.Anthropic(
            api_key=self._key, base_url=self._base_url, max_retries=0, http_client=http_client
        )

    def scrub(self, text: str) -> str:
        return sendable(text.replace(self._key, "[key]") if len(self._key) >= _SHORTEST_SECRET else text)

    def send(
        self,
        request: dict[str, Any],
        stall_s: float,
        on_text: Callable[[str], None] | None,
        tokens: Tokens | None = None,
    ) -> ModelReply:
        """Raises `ProviderUnavailable` or `ProviderRefused`. What the loop can mend is a stop reason.

        It fills `tokens` as it goes, for a caller that it leaves with some other exception.
        """
        reading = _Reading(stall_s, tokens or Tokens())
        try:
            return self._scrubbed(_exchange(self._client, request, on_text, reading))
        except _FAILURES as error:
            outcome = self._outcome_of(error, reading.tokens)
        return _returned(outcome)

    async def asend(
        self,
        request: dict[str, Any],
        stall_s: float,
        on_text: Callable[[str], Awaitable[None]] | None,
        tokens: Tokens,
        kept: dict[Any, Any] | None = None,
    ) -> ModelReply:
        """`send`, on an event loop. If that loop lasts, `kept` holds its idle clients.

        A client has one request at a time, since each request looks through all the connections of its pool.
        """
        reading = _Reading(stall_s, tokens)
        idle = [] if kept is None else kept.setdefault((Provider, self._base_url, self._key), [])
        client = idle.pop() if idle else self._new_async_client()
        try:
            return self._scrubbed(await _aexchange(client, request, on_text, reading))
        except _FAILURES as error:
            outcome = self._outcome_of(error, tokens)
        finally:
            if kept is not None and len(idle) < _MAX_IDLE_CLIENTS:
                idle.append(client)
            else:
                await client.close()
        return _returned(outcome)

    def _new_async_client(self) -> anthropic.AsyncAnthropic:
        http_client = anthropic.DefaultAsyncHttpxClient(verify=tls_context())
        return anthropic.AsyncAnthropic(
            api_key=self._key, base_url=self._base_url, max_retries=0, http_client=http_client
        )

    def _scrubbed(self, turn: ModelReply) -> ModelReply:
        turn.detail = shorten(self.scrub(turn.detail), 500)
        return turn

    def _outcome_of(self, error: Exception, tokens: Tokens) -> ModelReply | Exception:
        if isinstance(error, anthropic.APIStatusError):
            return self._judge(error, tokens)
        cause = error.__cause__ or error
        text = str(error) if isinstance(error, ProviderUnavailable) else f"{type(cause).__name__}: {cause}"
        if _is_tls_mismatch(error):
            text = f"TLS with the provider failed ({text}). Check base_url and its certificate."
            return ProviderRefused(self.scrub(text), reason="provider_error")
        outage = ProviderUnavailable(self.scrub(f"the connection to the provider failed ({text})"), 0, tokens)
        outage.is_billed = bool(tokens.prompt_tokens)
        return outage

    def _judge(
        self, error: anthropic.APIStatusError, tokens: Tokens
    ) -> ModelReply | ProviderUnavailable | ProviderRefused:
        kind = str(error.type or "")
        # An error inside a stream comes with the stream's own status.
        status = _STATUS_OF_TYPE.get(kind, 500) if error.status_code == 200 else error.status_code
        said = shorten(self.scrub(str(error.api_message or error.message)), 500)
        text = self.scrub(f"the provider answered {f'{error.status_code} {kind}'.strip()}: {said}")
        if status == 413 or kind == "exceed_context_size_error" or "prompt is too long" in said:
            return ModelReply(TOO_LONG, detail=said)
        if status == 400 and "signature" in said and "thinking" in said:
            return ModelReply(STALE_THINKING, detail=said)
        if status == 400 and any(words in said for words in _TOO_COMPLEX):
            return ModelReply(TOO_COMPLEX, detail=said)
        is_out_of_money = status == 402 or (status == 400 and any(words in said for words in _OUT_OF_MONEY))
        if is_out_of_money or str(error.error_code).endswith("spend_limit_reached"):
            mend = "Raise the account's limit, then `bulkheads dlq retry`."
            return ProviderRefused(f"{text.rstrip('.')}. {mend}", reason="provider_spend_limit")
        advice = error.response.headers.get("x-should-retry")
        if advice == "true" or (advice != "false" and (status in (408, 409, 429) or status >= 500)):
            return ProviderUnavailable(text, retry_after_s(error.response.headers), tokens)
        mend = _MENDS.get(status, "").format(variable=self._variable)
        return ProviderRefused(f"{text.rstrip('.')}. {mend}".strip(), reason="provider_error")


def _is_address(url: str) -> bool:
    try:
        return bool(httpx2.URL(url).host) and urllib.parse.urlsplit(url).port != 0
    except (ValueError, httpx2.InvalidURL):
        return False


def _is_tls_mismatch(error: BaseException) -> bool:
    """In the handshake, and not one that was only cut short."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return any(isinstance(link, httpx2.ConnectError) for link in chain) and any(
        isinstance(link, ssl.SSLError) and getattr(link, "reason", "") in _TLS_MISMATCHES for link in chain
    )


def _check_network() -> None:
    try:
        socket.socket().close()
    except PermissionError:
        raise StartFailed("it cannot reach its model. Set network = true in its sandbox.") from None


def _find_key(api_key_env: str | None) -> tuple[str, str]:
    variables = (api_key_env,) if api_key_env else KEY_VARIABLES
    for variable in variables:
        if key := os.environ.get(variable, "").strip():
            if not (key.isascii() and key.isprintable()):
                raise StartFailed(f"the key in {variable} has a character that no key has. Copy it again.")
            return variable, key
    raise StartFailed(
        f"it has no API key: {variables[0]} is not set. "
        "Set it before the node starts, or name another variable with api_key_env. "
        "A sandbox must list it in pass_env."
    )


def _exchange(
    client: anthropic.Anthropic,
    request: dict[str, Any],
    on_text: Callable[[str], None] | None,
    reading: _Reading,
) -> ModelReply:
    """Streamed, since only then can a stall be told from a long reply."""
    with (
        client.messages.stream(**request, timeout=reading.timeout) as stream,
        _until_cancelled(stream.response),
    ):
        if reading.may_be_whole(stream.response) and (turn := reading.whole(stream.response.read())):
            if on_text and turn.text:
                on_text(turn.text)
            return turn
        events = iter(stream)
        while True:
            with _or_malformed:
                event = next(events, None)
            if event is None:
                return reading.finish(stream)
            if (text := reading.take(stream, event)) and on_text:
                on_text(text)


async def _aexchange(
    client: anthropic.AsyncAnthropic,
    request: dict[str, Any],
    on_text: Callable[[str], Awaitable[None]] | None,
    reading: _Reading,
) -> ModelReply:
    async with client.messages.stream(**request, timeout=reading.timeout) as stream:
        if reading.may_be_whole(stream.response) and (turn := reading.whole(await stream.response.aread())):
            if on_text and turn.text:
                await on_text(turn.text)
            return turn
        events = aiter(stream)
        while True:
            with _or_malformed:
                event = await anext(events, None)
            if event is None:
                return reading.finish(stream)
            if (text := reading.take(stream, event)) and on_text:
                await on_text(text)


@contextlib.contextmanager
def _until_cancelled(response: httpx2.Response) -> Iterator[None]:
    def hang_up() -> None:
        """To close it would not wake the thread that reads."""
        if network := response.extensions.get("network_stream"):
            with contextlib.suppress(OSError):
                socket.socket.shutdown(network.get_extra_info("socket"), socket.SHUT_RDWR)

    try:
        with cancelling.waking(hang_up):
            yield
    except Exception:
        cancelling.check()
        raise


def _whole_reply(body: bytes, tokens: Tokens) -> ModelReply:
    """From a server that ignores `stream`."""
    with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
        reply = json.loads(body)
        used = {name: int(n) for name, n in (reply.get("usage") or {}).items() if isinstance(n, int | float)}
        _count(anthropic.types.Usage.model_construct(None, **used), tokens)
        turn = _turn_of(reply, tokens)
        if isinstance(turn.stop_reason, str) and isinstance(turn.content, list):
            fields = [(block, _BLOCK_FIELDS.get(block["type"], {})) for block in turn.content]
            if all(isinstance(block[name], kind) for block, kinds in fields for name, kind in kinds.items()):
                return turn
    raise ProviderRefused("the reply is JSON, but not a message. Check base_url.", reason="provider_error")


def _turn_of(reply: dict[str, Any], tokens: Tokens) -> ModelReply:
    detail = (reply.get("stop_details") or {}).get("explanation") or ""
    return ModelReply(reply["stop_reason"], reply["content"], tokens, str(detail))


class _OrMalformed:
    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(
            error, ValueError | LookupError | AssertionError | RuntimeError | TypeError | AttributeError
        ):
            raise ProviderUnavailable(f"the stream was malformed: {type(error).__name__}") from None


_or_malformed = _OrMalformed()


def _count(usage: anthropic.types.Usage, tokens: Tokens) -> None:
    tokens.input_tokens = usage.input_tokens or 0
    tokens.output_tokens = usage.output_tokens or 0
    tokens.cache_read_tokens = usage.cache_read_input_tokens or 0
    tokens.cache_write_tokens = usage.cache_creation_input_tokens or 0


class _Reading(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """One response, as it comes. It fills `tokens` as it goes.

    It stands in the byte stream too: the SDK's timeout is for each read, and the SDK hides pings, so those
    alone could go on for ever.
    """

    def __init__(self, stall_s: float, tokens: Tokens) -> None:
        self.timeout, self.tokens = httpx2.Timeout(stall_s, connect=min(stall_s, 10)), tokens
        self._stall_s = stall_s
        self._is_thinking = self._has_ended = False

    def may_be_whole(self, response: httpx2.Response) -> bool:
        if (kind := response.headers.get("content-type", "")).startswith("text/html"):
            raise ProviderRefused(
                f"the reply is a web page ({kind:.40}). Check base_url.", reason="provider_error"
            )
        self._bytes: Any = response.stream
        response.stream, self._heard_at = self, time.monotonic()
        return kind.startswith("application/json")

    def whole(self, body: bytes) -> ModelReply | None:
        return _whole_reply(body, self.tokens) if body.lstrip().startswith(b"{") else None

    def take(self, stream: Any, event: Any) -> str:
        """Returns its text."""
        if event.type in _NEWS:
            if event.type in ("message_start", "message_delta"):
                _count(stream.current_message_snapshot.usage, self.tokens)
            self._has_ended = self._has_ended or event.type == "message_stop"
            self._is_thinking = event.type == "content_block_start" and "thinking" in event.content_block.type
        elif event.type != "content_block_delta" or not any(
            part for name, part in vars(event.delta).items() if name != "type"
        ):
            return event.text if event.type == "text" else ""
        self._heard_at = time.monotonic()
        return ""

    def finish(self, stream: Any) -> ModelReply:
        if not self._has_ended or (message := stream.current_message_snapshot).stop_reason is None:
            raise ProviderUnavailable("the stream ended before the reply did")
        return _turn_of(message.to_dict(), self.tokens)

    def _checked(self, chunk: bytes) -> bytes:
        patience_s = self._stall_s * (_THINKING_PATIENCE if self._is_thinking else _PING_PATIENCE)
        if time.monotonic() - self._heard_at > patience_s:
            raise httpx2.ReadTimeout(f"only pings came for {patience_s:g} s")
        return chunk

    def __iter__(self) -> Iterator[bytes]:
        return map(self._checked, self._bytes)

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for chunk in self._bytes:
            yield self._checked(chunk)

    def close(self) -> None:
        self._bytes.close()

    async def aclose(self) -> None:
        await self._bytes.aclose()


def tls_context() -> ssl.SSLContext:
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _tls_context(*trusted: str | None) -> ssl.SSLContext:
    """Keyed by what it trusts, since an actor's module may change that after the fork server has made one."""
    return httpx2.create_ssl_context()
