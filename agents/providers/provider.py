"""What every provider does. Requests and replies are in the format of the Messages API, whoever serves them.

No exception of an SDK leaves this class, since each holds the request, and so the key.
"""

from __future__ import annotations

import abc
import contextlib
import functools
import os
import ssl
import urllib.parse
import weakref
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import httpx2

from bulkheads import StartFailed

from ..budget.prices import Tokens
from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..settings import KEY_VARIABLES, AgentSettings
from ..text import shorten
from .failures import ApiError, Outcome, ProviderUnavailable, judge, judge_connection, without_key

T = TypeVar("T")
Json = dict[str, Any]

_MAX_IDLE_CLIENTS = 256


@dataclass
class BatchListing:
    id: str
    size: int
    has_ended: bool
    label: str | None = None
    """None if the provider keeps none."""


class Provider(abc.ABC):
    """Make it after the fork: two processes that share a connection can get each other's replies."""

    vendor: ClassVar[str]
    sdk: ModuleType
    client_classes: ClassVar[tuple[Any, Any]]
    hosted_url: ClassVar[str]

    def __init__(self, agent: AgentSettings, own_client: Any = None) -> None:
        self._options = dict(agent.request_options)
        self._options |= self._options.pop("extra_body", {})
        self._headers = self._options.pop("extra_headers", None)
        self.has_own_client = own_client is not None
        self._failures = (self.sdk.APIError, httpx2.HTTPError, ProviderUnavailable, ApiError)
        if own_client is None:
            self._base_url = self._check_address(agent.base_url, agent.api_key_env)
            variable, self._key = _find_key((agent.api_key_env,) if agent.api_key_env else self._variables)
            self._key_name = f"the key in {variable}"
        else:
            self._client, self._base_url = own_client.with_options(max_retries=0), str(own_client.base_url)
            keys = (getattr(own_client, name, None) for name in ("api_key", "auth_token", "access_token"))
            self._key = next((key for key in keys if key and isinstance(key, str)), "")
            self._key_name = "the credentials of sdk_client"

    @property
    def _variables(self) -> tuple[str, ...]:
        return KEY_VARIABLES[self.vendor]

    def _check_address(self, base_url: str | None, api_key_env: str | None) -> str | None:
        variable = f"{self.vendor.upper()}_BASE_URL"
        usual_url = os.environ.get(variable, "").strip()
        if (url := base_url or usual_url) and not url.startswith(("http://", "https://")):
            raise StartFailed(f"{variable} must begin with http:// or https://.")
        if url and not _is_address(url):  # not shown, as it may hold a password
            source = "base_url" if base_url else variable
            raise StartFailed(f"{source} has no valid host and port. Write it as https://HOST:PORT.")
        if base_url and not api_key_env and url.rstrip("/") not in (self.hosted_url, usual_url.rstrip("/")):
            raise StartFailed(
                f"it has its own base_url, and {self._variables[0]} is not sent there unasked. Set "
                "api_key_env to the name of the variable that holds that server's key, or any text if it "
                "needs none."
            )
        return url or None

    @functools.cached_property
    def _client(self) -> Any:
        http_client = self.sdk.DefaultHttpxClient(verify=tls_context())
        weakref.finalize(self, http_client.close)  # not in `on_stop`, which is the user's to override
        return self._new_client(self.client_classes[0], http_client)

    def _new_client(self, cls: Any, http_client: Any) -> Any:
        return cls(api_key=self._key, base_url=self._base_url, max_retries=0, http_client=http_client)

    def scrub(self, text: str) -> str:
        return without_key(text, self._key)

    # One request

    def send(
        self,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], None] | None,
        tokens: Tokens | None = None,
    ) -> ModelReply:
        """Raises `ProviderUnavailable` or `ProviderRefused`. What the loop can mend is a stop reason.

        It fills `tokens` as it goes, for a caller that it leaves with some other exception.
        """
        tokens = tokens or Tokens()
        try:
            outcome: Outcome = self._scrubbed(self._exchange(self._client, request, stall_s, on_text, tokens))
        except self._failures as error:
            outcome = self._outcome_of(error, tokens)
        return _returned(outcome)

    async def asend(
        self,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], Awaitable[None]] | None,
        tokens: Tokens,
        kept: dict[Any, Any] | None = None,
    ) -> ModelReply:
        """`send`, on an event loop. If that loop lasts, `kept` holds its idle clients.

        A client has one request at a time, since each request looks through all the connections of its pool.
        """
        idle = [] if kept is None else kept.setdefault((self.vendor, self._base_url, self._key), [])
        client = idle.pop() if idle else self._new_async_client()
        try:
            reply = await self._aexchange(client, request, stall_s, on_text, tokens)
            outcome: Outcome = self._scrubbed(reply)
        except self._failures as error:
            outcome = self._outcome_of(error, tokens)
        finally:
            if kept is not None and len(idle) < _MAX_IDLE_CLIENTS:
                idle.append(client)
            else:
                await client.close()
        return _returned(outcome)

    def _new_async_client(self) -> Any:
        return self._new_client(
            self.client_classes[1], self.sdk.DefaultAsyncHttpxClient(verify=tls_context())
        )

    def _scrubbed(self, turn: ModelReply) -> ModelReply:
        turn.detail = shorten(self.scrub(turn.detail), 500)
        return turn

    def _outcome_of(self, error: Exception, tokens: Tokens) -> Outcome:
        if isinstance(error, self.sdk.APIStatusError):
            error = ApiError.of(error.status_code, error.body or error.message, error.response.headers)
        if isinstance(error, ApiError):
            return judge(error, tokens, self.scrub, self._key_name)
        return judge_connection(error, tokens, self.scrub)

    def _with_options(self, body: Json) -> Json:
        """A table of the user's is added to ours of the same name, as `output_config` is."""
        for name, value in self._options.items():
            body[name] = body[name] | value if isinstance(value, dict) and name in body else value
        return body

    @abc.abstractmethod
    def body_of(self, request: Json) -> Json:
        """In the provider's own format, with the user's options."""

    @abc.abstractmethod
    def _exchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], None] | None,
        tokens: Tokens,
    ) -> ModelReply: ...

    @abc.abstractmethod
    async def _aexchange(
        self,
        client: Any,
        request: Json,
        stall_s: float,
        on_text: Callable[[str], Awaitable[None]] | None,
        tokens: Tokens,
    ) -> ModelReply: ...

    # Batches. Call these through `guarded`.

    def guarded(self, action: Callable[[], T]) -> T:
        """Raises `ProviderUnavailable` or `ProviderRefused`."""
        try:
            return action()
        except self._failures as error:
            outcome = self._outcome_of(error, Tokens())
        raise (
            ProviderRefused(outcome.detail, reason="provider_error")
            if isinstance(outcome, ModelReply)
            else outcome
        )

    @abc.abstractmethod
    def submit_batch(self, label: str, bodies: dict[str, Json]) -> str:
        """Returns its id. The keys name the results."""

    @abc.abstractmethod
    def batches(self) -> Iterator[BatchListing]:
        """The account's, newest first."""

    @abc.abstractmethod
    def batch(self, batch_id: str) -> BatchListing: ...

    @abc.abstractmethod
    def batch_results(self, batch_id: str) -> Iterator[tuple[str, Outcome]]:
        """Of one that has ended. A request that is missing was not run."""


def _returned(outcome: Outcome) -> ModelReply:
    """Call it outside the `except`, so that what it raises has no context."""
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def _is_address(url: str) -> bool:
    with contextlib.suppress(ValueError, httpx2.InvalidURL):
        return bool(httpx2.URL(url).host) and urllib.parse.urlsplit(url).port != 0
    return False


def _find_key(variables: tuple[str, ...]) -> tuple[str, str]:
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


def tls_context() -> ssl.SSLContext:
    return _tls_context(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.lru_cache(maxsize=4)
def _tls_context(*trusted: str | None) -> ssl.SSLContext:
    """Keyed by what it trusts, since an actor's module may change that after the fork server has made one."""
    return httpx2.create_ssl_context()
