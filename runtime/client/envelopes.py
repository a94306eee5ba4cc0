"""Turn a caller's arguments into an envelope that lacks only its id and sender, or refuse them."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime, tzinfo
from sys import modules
from typing import Any, Protocol, TypedDict

from ...protocols import addresses, cron, maps, topics
from ...protocols.checks import InvalidValue
from ...protocols.codec import MAX_PAYLOAD_BYTES, Encoded, encode
from ...protocols.envelope import (
    PRIORITIES,
    UNSTATED,
    Envelope,
    Headers,
    Priority,
    derived_id,
    for_kind,
    timer_id,
)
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


Receiver = str | Named | tuple[str | Named, Any]
"""An actor, and perhaps its handler."""


class CallOptions(TypedDict, total=False):
    priority: Priority
    idempotency_key: str | None
    delay_s: float
    at: datetime | float | None
    """When it is due: a time with its zone, or seconds since the epoch."""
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


class CronOptions(TimerOptions, total=False):
    tz: str | tzinfo


class SendOptions(CallOptions, total=False):
    reply_to: Receiver | None
    """The actor that gets a `Result`, and the handler for it if that is not "result"."""


_PLAIN = frozenset({dict, list, str, bytes, int, float, bool, type(None)})
_good_kinds: set[str] = set()
_OTHERS_NAMES = {"eta": "at", "countdown": "delay_s", "expires": "ttl_s"}
"""Celery's."""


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
    recipient: str, timing: Headers, kind: Any, payload: Any, name: str, priority: Priority, now: float
) -> Envelope:
    envelope = build_envelope(recipient, kind, payload, {"priority": priority}, now)
    envelope.headers = timing  # no caller's span: each tick is a new trace
    envelope.id = timer_id(recipient, envelope.kind, str(name))
    return envelope


def interval(every_s: Any) -> Headers:
    if seconds(every_s, "every_s") < 0.001:
        raise InvalidMessage(f"every_s={every_s!r} must be 0.001 or more.")
    return Headers(every_s=float(every_s))


def calendar(expression: Any, tz: Any) -> Headers:
    return Headers(cron=(_checked("cron", cron.expression, expression), _checked("tz", cron.zone, tz)))


def _checked(name: str, rule: Callable[[Any], str], value: Any) -> str:
    try:
        return rule(value)
    except InvalidValue as wrong:
        raise InvalidMessage(f"{name}={value!r:.80} {wrong}") from None


def build_map(recipient: str, kind: Any, items: Any, then: Any, options: Any, now: float) -> Envelope:
    """One message that holds all the items, so that all are stored or none."""
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise InvalidMessage(f"map takes a list of payloads, and not a {type(items).__name__}.")
    for option in options.keys() & {"reply_to", "interrupt"}:
        raise TypeError(f"{option} is not an option of map. To send the results on, give then=(actor, kind).")
    if len(listed := list(itertools.islice(items, maps.MAX_ITEMS + 1))) > maps.MAX_ITEMS:
        raise InvalidMessage(f"A map may have {maps.MAX_ITEMS:,} items. Make each a chunk of the work.")
    payload = maps.pack_items(encode(item, f"items[{place}]") for place, item in enumerate(listed))
    if len(payload) > MAX_PAYLOAD_BYTES:
        raise InvalidMessage(f"A map's items may take {MAX_PAYLOAD_BYTES >> 20} MiB together. Send paths.")
    envelope = build_envelope(recipient, kind, Encoded(payload), options | {"reply_to": then}, now)
    if len(versions := set(map(version_of, listed)) - {UNSTATED}) > 1:
        raise InvalidMessage(f"A map's items must be of one schema version, and not of {sorted(versions)}.")
    envelope.version = envelope.version or max(versions, default=UNSTATED)
    (headers := _headers(envelope)).items = len(listed)
    if headers.keyed:  # a single message may have the same key
        envelope.id = for_kind(derived_id("map", for_kind(envelope.id, envelope.kind)), envelope.kind)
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
    at: Any = None,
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
        if key == "timeout_s":
            raise TypeError("timeout_s is for a wait, as in call. For how long a send may queue, give ttl_s.")
        mend = suggest(_OTHERS_NAMES.get(key, key), SendOptions.__annotations__ | WaitOptions.__annotations__)
        raise TypeError(f"{key!r} is not an option of a message. {mend}")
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
    if at is not None:
        if delay_s:
            raise InvalidMessage("Give either at or delay_s.")
        if (delay_s := max(0.0, (due_at := _moment(at)) - envelope.sent_at)) > 0:
            _headers(envelope).due_at = due_at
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


def _moment(at: Any) -> float:
    if isinstance(at, datetime):
        if at.utcoffset() is None:
            raise InvalidMessage(
                f"at={at} has no time zone. Give it a tzinfo, or add .astimezone() for local time."
            )
        return min(at.timestamp(), 1e12)
    if isinstance(at, bool) or not (isinstance(at, int | float) and 1e9 <= at < 1e11):
        raise InvalidMessage(
            f"at={at!r:.80} must be a datetime, or seconds since the epoch. For a wait, give delay_s."
        )
    return float(at)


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
