"""Where a message stands in a W3C trace. Ids are derived, so any process gets the same ones at any time.

Only mail under a caller's span carries a `traceparent`. That of all other mail follows from its own ids.
"""

from __future__ import annotations

import hashlib
import re

from .envelope import Envelope, Headers

_VERSION_0 = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")


def is_traceparent(text: object) -> bool:
    return isinstance(text, str) and bool(_VERSION_0.fullmatch(text))


def _digest(text: str, size: int) -> str:
    return hashlib.blake2b(text.encode(errors="replace"), digest_size=size).hexdigest()


def own_trace(trace_id: str) -> str:
    """The W3C id of a trace that began with no caller's span."""
    return _digest(trace_id, 16)


def traceparent_of(message_id: str, trace_id: str, carried: str) -> str:
    """Of the message's own span. `carried` is in its id, since a retried dead letter is a second span."""
    if is_traceparent(carried):
        return f"{carried[:36]}{_digest(message_id + carried, 8)}{carried[52:]}"
    return f"00-{own_trace(trace_id)}-{_digest(message_id, 8)}-01"


def carried_by(envelope: Envelope) -> str:
    return envelope.headers.traceparent if envelope.headers else ""


def hang(envelope: Envelope, cause: Envelope) -> None:
    """Put a message under the span of its cause, unless it has a parent or is a request for a timer."""
    headers = envelope.headers = envelope.headers or Headers()
    if not (headers.traceparent or headers.sets_timer):
        headers.traceparent = traceparent_of(cause.id, cause.trace_id, carried_by(cause))


def inherit(envelope: Envelope, cause: Envelope) -> None:
    if carried_by(cause):
        hang(envelope, cause)
