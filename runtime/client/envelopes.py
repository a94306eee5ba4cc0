"""Turn a caller's arguments into an envelope that lacks only its id and sender, or refuse them."""

from __future__ import annotations

import functools
import math
from sys import modules
from typing import Any, Protocol, TypedDict

from ...protocols import addresses, topics
from ...protocols.codec import encode
from ...protocols.envelope import PRIORITIES, UNSTATED, Envelope, Headers, Priority, derived_id, for_kind
from ...protocols.errors import InvalidMessage, suggest
from ...protocols.tracecontext import is_traceparent
from ..usercode.handlers import UPGRADES, place_of
from .caller_span import TRACE_MODULE, current_traceparent

MAX_NAME = 255
SAME: Any = object()
"""Stands for a payload that is to stay as it is, since None is a payload too."""


class Named(Protocol):
    @property
    def name(self) -> str: ...


class CallOptions(TypedDict, total=False):
    priority: Priority
    idempotency_key: str | None
    delay_s: float
    ttl_s: float | None
    rate_key: str | None
    """Whom it counts for under the recipient's rate limits, such as a host or a tenant."""
    label: str | None
    """What its trace calls it."""
    interrupt: bool
    """Stop the answer that an agent is giving, and keep what it has said and done."""
    version: int
    """The schema version of a payload given as plain data. By default, the one that is running."""
    traceparent: str | None
    """The W3C context of the caller's span. By default, that of the OpenTelemetry span that is current."""


class WaitOptions(CallOptions, total=False):
    timeout_s: float | None


class StreamOptions(WaitOptions, total=False):
    detach: bool


class TimerOptions(TypedDict, total=False):
    name: str
    priority: Priority


class SendOptions(CallOptions, total=False):
    reply_to: str | Named | tuple[str | Named, Any] | None
    """The actor that gets a `Result`, and the handler for it if that is not "result"."""


_PLAIN = frozenset({dict, list, str, bytes, int, float, bool, type(None)})
_good_kinds: set[str] = set()


def check_name(value: Any, what: str) -> str:
    if not (isinstance(value, str) and 0 < len(value) <= MAX_NAME and value.isprintable()):
        raise InvalidMessage(f"{what} must be 1 to {MAX_NAME} printable characters, not {value!r:.80}.")
    return str.__str__(value)


def check_address(to: Any, key: Any = None) -> str:
    """An actor's name or a `Ref`, with a key that is either given or already part of it."""
    name = getattr(to, "name", to)
    if isinstance(name, str) and addresses.SLASH in name:
        if key is not None:
            raise InvalidMessage(f"{name!r:.80} has a key already. Give the child's name and the key apart.")
        name, key = addresses.child_of(name), addresses.key_of(name)
    name = check_name(name, "an actor's name")
    return name if key is None else addresses.address(name, key)


def kind_of(kind: Any) -> str:
    if callable(kind):
        if (place := place_of(kind)) is None:
            raise InvalidMessage(f"{getattr(kind, '__qualname__', kind)} is not marked with @handler.")
        return place[1]
    name = check_name(kind, "the kind")
    if len(_good_kinds) < 1024:
        _good_kinds.add(name)
    return name


def version_of(payload: Any) -> int:
    return _version_of_class(type(payload))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)  # a model's class is slow to say that it lacks an attribute
def _version_of_class(cls: type) -> int:
    if hasattr(cls, "__pydantic_fields_set__") or hasattr(cls, "__dataclass_fields__"):
        return len(getattr(cls, UPGRADES, ())) + 1
    return UNSTATED


def build_envelope(
    recipient: str, kind: Any, payload: Any, options: SendOptions | CallOptions, now: float
) -> Envelope:
    if not (type(kind) is str and kind in _good_kinds):
        kind = kind_of(kind)
    version = UNSTATED if type(payload) in _PLAIN else version_of(payload)
    envelope = Envelope("", "", recipient, kind, encode(payload), "", "", now, 1, version)
    if "/" in recipient:
        envelope.headers = Headers()  # a handle looks closer at these, and so finds the room that keys share
    if TRACE_MODULE in modules and (traceparent := current_traceparent()):
        _headers(envelope).traceparent = traceparent
    if options:
        apply_options(envelope, **options)
    return envelope


def build_publication(topic: str, kind: Any, payload: Any, options: CallOptions, now: float) -> Envelope:
    if not (isinstance(topic, str) and topics.is_topic(topic)):
        raise InvalidMessage(f"{topic!r:.80} is not a topic. Join words with dots, with no spaces or *.")
    if topic.startswith(topics.SYSTEM_PREFIX):
        raise InvalidMessage(f"Only the node publishes under {topics.SYSTEM_PREFIX!r}. Choose another topic.")
    envelope = build_envelope(topic, kind, payload, options, now)
    headers = _headers(envelope)
    headers.published = True
    if headers.keyed:  # a topic may share its name with an actor
        envelope.id = for_kind(derived_id("topic", for_kind(envelope.id, envelope.kind)), envelope.kind)
    return envelope


def build_timer(
    recipient: str, every_s: float, kind: Any, payload: Any, name: str, priority: Priority, now: float
) -> Envelope:
    envelope = build_envelope(recipient, kind, payload, {"priority": priority}, now)
    if seconds(every_s, "every_s") < 0.001:
        raise InvalidMessage(f"every_s={every_s!r} must be 0.001 or more.")
    envelope.headers = Headers(every_s=float(every_s))  # no caller's span: each tick is a new trace
    envelope.id = derived_id("timer", recipient, envelope.kind, str(name))
    return envelope


def check_timeout(timeout_s: Any) -> float | None:
    """As a wait can take it: None for one that is too long to end."""
    if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s >= 0):
        raise InvalidMessage(f"timeout_s={timeout_s!r:.80} must be None, or seconds: 0 or more.")
    return None if timeout_s is None or timeout_s > 1e8 else float(timeout_s)


def build_call(recipient: str, kind: Any, payload: Any, options: Any, now: float) -> Envelope:
    if options and "reply_to" in options:
        raise TypeError("reply_to is an option of send. A call's reply comes to its caller.")
    return build_envelope(recipient, kind, payload, options, now)


def build_stream(
    recipient: str, kind: Any, payload: Any, options: CallOptions, detach: bool, now: float
) -> Envelope:
    if not isinstance(detach, bool):
        raise InvalidMessage(f"detach={detach!r:.80} must be True or False.")
    envelope = build_call(recipient, kind, payload, options, now)
    _headers(envelope).stream = "detached" if detach else "attached"
    return envelope


def apply_options(
    envelope: Envelope,
    priority: Any = "normal",
    idempotency_key: Any = None,
    delay_s: Any = 0,
    ttl_s: Any = None,
    version: Any = None,
    reply_to: Any = None,
    traceparent: Any = None,
    rate_key: Any = None,
    label: Any = None,
    interrupt: Any = False,
    **unknown: Any,
) -> None:
    for key in unknown:
        raise TypeError(f"{key!r} is not an option of a message. {suggest(key, SendOptions.__annotations__)}")
    if not isinstance(priority, str) or priority not in PRIORITIES:
        raise InvalidMessage(f"priority={priority!r:.80} is not valid. {suggest(priority, PRIORITIES)}")
    envelope.priority = PRIORITIES[priority]
    if idempotency_key is not None:
        if not (isinstance(idempotency_key, str) and idempotency_key):
            raise InvalidMessage(f"idempotency_key={idempotency_key!r:.80} must be text, and not empty.")
        envelope.id = for_kind(derived_id(envelope.recipient, str.__str__(idempotency_key)), envelope.kind)
        _headers(envelope).keyed = True
    if delay_s := seconds(delay_s, "delay_s"):
        _headers(envelope).due_at = envelope.sent_at + delay_s
    if ttl_s is not None:
        _headers(envelope).expires_at = envelope.sent_at + seconds(ttl_s, "ttl_s")
    if rate_key is not None:
        _headers(envelope).rate_key = check_name(rate_key, "rate_key")
    if label is not None:
        _headers(envelope).label = check_name(label, "label")
    if interrupt is not False:
        if interrupt is not True or delay_s:
            raise InvalidMessage(f"interrupt={interrupt!r:.80} must be True or False, and takes no delay_s.")
        _headers(envelope).interrupts = True
    if version is not None:
        if type(version) is not int or not 1 <= version < 2**31:
            raise InvalidMessage(f"version={version!r:.80} must be a whole number, 1 or more.")
        envelope.version = version
    if reply_to is not None:
        actor, kind = reply_to if isinstance(reply_to, tuple) else (reply_to, "result")
        _headers(envelope).notify = check_address(actor), kind_of(kind)
    if traceparent is not None:
        if not is_traceparent(traceparent):
            raise InvalidMessage(
                f"traceparent={traceparent!r:.80} must be 00-TRACE-SPAN-FLAGS, "
                "with 32, 16 and 2 hex digits in lower case."
            )
        _headers(envelope).traceparent = str.__str__(traceparent)


def _headers(envelope: Envelope) -> Headers:
    envelope.headers = envelope.headers or Headers()
    return envelope.headers


def seconds(value: Any, key: str) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or math.isnan(value)
        or not 0 <= value < 1e10
    ):
        raise InvalidMessage(f"{key}={value!r:.80} must be a number of seconds, from 0 to under 1e10.")
    return float(value)
