"""What each way in which a request fails means, for any provider. No I/O."""

from __future__ import annotations

import ssl
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import httpx2

from ..backoff import retry_after_s
from ..budget.prices import Tokens
from ..conversation.messages import ModelReply
from ..errors import ProviderRefused
from ..text import sendable, shorten

TOO_LONG = "model_context_window_exceeded"
STALE_THINKING = "stale_thinking"
TOO_COMPLEX = "schema_too_complex"

_SHORTEST_SECRET = 8  # a dummy such as "x" would be found in any text
_OUT_OF_MONEY = ("credit balance is too low", "usage limits")
_NO_FUNDS = ("spend_limit_reached", "insufficient_quota", "billing_hard_limit_reached")
_TOO_LONG_KINDS = ("exceed_context_size_error", "context_length_exceeded")
_TOO_LONG_WORDS = ("prompt is too long", "maximum context length")
_TOO_COMPLEX = ("grammar is too large", "too complex", "Invalid schema for response_format")
_STATUS_OF_TYPE = {
    "invalid_request_error": 400,
    "invalid_prompt": 400,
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
_MENDS = {
    401: "Check {key}.",
    403: "Check what {key} may use.",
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


Outcome = ModelReply | ProviderUnavailable | ProviderRefused


@dataclass
class ApiError(Exception):
    """One that the provider answered with. Inside a stream or a batch, its status is 200."""

    status: int
    kind: str
    code: str
    message: str
    headers: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, status: int, body: Any, headers: Mapping[str, str] | None = None) -> ApiError:
        while isinstance(body, dict) and body.get("error"):
            body = body["error"]
        found = body if isinstance(body, dict) else {"message": body}
        details = found.get("details")
        code = found.get("code") or (isinstance(details, dict) and details.get("error_code"))
        message = str(found.get("message") or body)
        return cls(status, str(found.get("type") or ""), str(code or ""), message, headers or {})


def without_key(text: str, key: str) -> str:
    return sendable(text.replace(key, "[key]") if len(key) >= _SHORTEST_SECRET else text)


def judge(error: ApiError, tokens: Tokens, scrub: Callable[[str], str], key_name: str) -> Outcome:
    """What an agent's loop can mend is a stop reason."""
    kind, status = error.kind, error.status
    if status == 200:
        status = _STATUS_OF_TYPE.get(kind) or _STATUS_OF_TYPE.get(error.code, 500)
    said = shorten(scrub(error.message), 500)
    text = scrub(f"the provider answered {f'{error.status} {kind}'.strip()}: {said}")
    if (
        status == 413
        or kind in _TOO_LONG_KINDS
        or error.code in _TOO_LONG_KINDS
        or _has(said, _TOO_LONG_WORDS)
    ):
        return ModelReply(TOO_LONG, detail=said)
    is_stale = ("signature" in said and "thinking" in said) or error.code == "invalid_encrypted_content"
    if status == 400 and is_stale:
        return ModelReply(STALE_THINKING, detail=said)
    if status == 400 and _has(said, _TOO_COMPLEX):
        return ModelReply(TOO_COMPLEX, detail=said)
    if status == 402 or (status == 400 and _has(said, _OUT_OF_MONEY)) or error.code.endswith(_NO_FUNDS):
        mend = "Raise the account's limit, then `bulkheads dlq retry`."
        return ProviderRefused(f"{text.rstrip('.')}. {mend}", reason="provider_spend_limit")
    advice = error.headers.get("x-should-retry")
    if advice == "true" or (advice != "false" and (status in (408, 409, 429) or status >= 500)):
        return ProviderUnavailable(text, retry_after_s(error.headers), tokens)
    mend = _MENDS.get(status, "").format(key=key_name)
    return ProviderRefused(f"{text.rstrip('.')}. {mend}".strip(), reason="provider_error")


def judge_connection(
    error: Exception, tokens: Tokens, scrub: Callable[[str], str]
) -> ProviderUnavailable | ProviderRefused:
    cause = error.__cause__ or error
    text = str(error) if isinstance(error, ProviderUnavailable) else f"{type(cause).__name__}: {cause}"
    if _is_tls_mismatch(error):
        text = f"TLS with the provider failed ({text}). Check base_url and its certificate."
        return ProviderRefused(scrub(text), reason="provider_error")
    outage = ProviderUnavailable(scrub(f"the connection to the provider failed ({text})"), 0, tokens)
    outage.is_billed = bool(tokens.prompt_tokens or tokens.output_tokens)
    return outage


def _has(text: str, phrases: tuple[str, ...]) -> bool:
    return any(words in text for words in phrases)


def _is_tls_mismatch(error: BaseException) -> bool:
    """In the handshake, and not one that was only cut short."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    return any(isinstance(link, httpx2.ConnectError) for link in chain) and any(
        isinstance(link, ssl.SSLError) and getattr(link, "reason", "") in _TLS_MISMATCHES for link in chain
    )
