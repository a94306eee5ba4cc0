"""What a script can answer: messages, error statuses and broken streams."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any, Literal, get_args

from .request import Json

Breakage = Literal["error_event", "dropped", "stalled", "pings", "early_end", "empty_body", "no_response"]

ERRORS = {
    400: ("invalid_request_error", "Invalid request."),
    401: ("authentication_error", "Invalid API key."),
    402: ("billing_error", "Your credit balance is too low."),
    403: ("permission_error", "Your API key does not have permission to use this resource."),
    404: ("not_found_error", "Not found."),
    408: ("timeout_error", "Request timed out."),
    409: ("conflict_error", "The request conflicts with another."),
    413: ("request_too_large", "Request exceeds the maximum allowed number of bytes."),
    422: ("invalid_request_error", "Unprocessable request."),
    429: ("rate_limit_error", "This request would exceed your rate limit."),
    500: ("api_error", "Internal server error."),
    503: ("api_error", "Service unavailable."),
    504: ("timeout_error", "Gateway timeout."),
    529: ("overloaded_error", "Overloaded"),
}

USAGE_FIELDS = ("input_tokens", "output_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


@dataclass(frozen=True)
class Part:
    """One content block to be. For a tool call `text` is the JSON of its input, which may be cut short."""

    kind: Literal["text", "thinking", "tool_use"]
    text: str
    name: str = ""
    input: Json = field(default_factory=dict)

    def cut(self, chars: int) -> Part:
        """A cut call keeps the arguments that were written whole, so it still looks valid."""
        kept: Json = {}
        for key, value in self.input.items():
            if len(to_json({**kept, key: value})) - len("}") > chars:
                break
            kept[key] = value
        return replace(self, text=self.text[:chars], input=kept)


@dataclass(frozen=True)
class Error:
    status: int
    body: Json
    headers: dict[str, str]


@dataclass(frozen=True)
class Response:
    """Made by `say`, `use`, `fail` and the like. It is immutable, so one can answer many requests."""

    parts: tuple[Part, ...] = ()
    stop_reason: str = "end_turn"
    usage: dict[str, int | None] = field(default_factory=dict)
    error: Error | None = None
    breakage: Breakage | None = None
    stall_s: float = 0.0

    def __add__(self, other: Response) -> Response:
        if not isinstance(other, Response):
            return NotImplemented
        if self.error or other.error or self.breakage or other.breakage:
            raise TypeError("A failure cannot be added to a reply. To break a sum, write broken(how, a + b).")
        ordinary = {"end_turn": 0, "tool_use": 1}
        reason = max(other.stop_reason, self.stop_reason, key=lambda reason: ordinary.get(reason, 2))
        return Response(self.parts + other.parts, reason, self.usage | other.usage)

    def with_usage(self, **tokens: int | None) -> Response:
        """Report these figures in place of the computed ones: `say("x").with_usage(input_tokens=9000)`."""
        if unknown := sorted(tokens.keys() - USAGE_FIELDS):
            raise TypeError(f"Usage has no {', '.join(unknown)}. It has {', '.join(USAGE_FIELDS)}.")
        return replace(self, usage=self.usage | tokens)


def say(value: object, *, stop_reason: str = "end_turn") -> Response:
    """A text block: a string as it is; anything else, a pydantic model included, as JSON."""
    return Response((Part("text", value if isinstance(value, str) else to_json(value)),), stop_reason)


def use(tool_name: str, /, **input: object) -> Response:
    """A tool call. `use(...) + use(...)` makes parallel calls."""
    text = to_json(input)
    return Response((Part("tool_use", text, tool_name, json.loads(text)),), "tool_use")


def think(text: str = "") -> Response:
    """A signed thinking block. At the start of a reply it takes the place of the usual empty one."""
    return Response((Part("thinking", text),))


def refuse(text: str = "") -> Response:
    """The stop reason `refusal`, after `text` if there is any."""
    return say(text, stop_reason="refusal") if text else Response(stop_reason="refusal")


def empty() -> Response:
    """A reply that ends its turn with `content == []`."""
    return Response()


SOME_TEXT = say("Here is the beginning of an answer, and here is its end.")


def truncated(response: Response = SOME_TEXT) -> Response:
    """The stop reason `max_tokens`, half-way through the last text or the last argument of a call."""
    if not response.parts:
        return replace(response, stop_reason="max_tokens")
    *whole, last = response.parts
    tail = to_json(list(last.input.values())[-1]) + "}" if last.input else last.text
    chars = len(last.text) - (len(tail) + 1) // 2
    return replace(response, parts=(*whole, last.cut(chars)), stop_reason="max_tokens")


def model_context_window_exceeded(response: Response = SOME_TEXT) -> Response:
    """Cut like `truncated`, but because the context window filled up."""
    return replace(truncated(response), stop_reason="model_context_window_exceeded")


def pause_turn(response: Response = SOME_TEXT) -> Response:
    """The stop reason `pause_turn`. A later request may end with this reply, which is not a prefill."""
    return replace(response, stop_reason="pause_turn")


def fail(
    status: int,
    *,
    retry_after_s: float | None = None,
    error_code: str | None = None,
    message: str | None = None,
    should_retry: bool | None = None,
) -> Response:
    """An error status with the API's body. `should_retry` sets the `x-should-retry` header."""
    if not 400 <= status <= 599:
        raise ValueError(f"fail takes an error status from 400 to 599, not {status}.")
    kind, usual_message = ERRORS.get(status) or ERRORS[status // 100 * 100]
    body: Json = {"type": kind, "message": usual_message if message is None else message}
    if error_code is not None:
        body["details"] = {"error_code": error_code}
    headers = {}
    if retry_after_s is not None:
        headers["retry-after"] = f"{retry_after_s:.15g}"
    if should_retry is not None:
        headers["x-should-retry"] = "true" if should_retry else "false"
    return Response(error=Error(status, body, headers))


def spend_limit(kind: Literal["enforced", "contract"] = "enforced") -> Response:
    """One of the two 429s that are spend caps and not bursts."""
    return fail(429, error_code=f"{kind}_spend_limit_reached", message="You have reached your spend limit.")


def too_long(
    wording: Literal["hosted", "llama.cpp"] = "hosted", *, tokens: int = 1_000_001, limit: int = 1_000_000
) -> Response:
    """The 400 for a prompt larger than the context window."""
    if wording == "hosted":
        return fail(400, message=f"prompt is too long: {tokens} tokens > {limit} maximum")
    if wording != "llama.cpp":
        raise ValueError(f"too_long takes 'hosted' or 'llama.cpp', not {wording!r}.")
    message = f"request ({tokens} tokens) exceeds the available context size ({limit} tokens)"
    return Response(error=Error(400, {"type": "exceed_context_size_error", "message": message}, {}))


def broken(
    how: Breakage, response: Response = SOME_TEXT, *, status: int = 529, stall_s: float = 60.0
) -> Response:
    """A reply that goes wrong on the wire, most often half-way through its last block.

    An "error_event" carries the error of `status`. "stalled" and "pings" go on until the client leaves,
    the server closes or `stall_s` has passed, and then the connection is dropped.
    """
    if how not in get_args(Breakage):
        raise ValueError(f"A reply cannot break by {how!r}. Choose from {', '.join(get_args(Breakage))}.")
    if response.error:
        raise TypeError("broken takes a reply made by say or use, not a failure.")
    error = fail(status).error if how == "error_event" else None
    return replace(response, breakage=how, error=error, stall_s=stall_s)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json", by_alias=True)
    raise TypeError(f"A reply must be a string, a JSON value or a pydantic model, not {value!r:.80}.")
