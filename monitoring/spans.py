"""Turn a finished message into OpenTelemetry spans: its own, and one for each of its records.

Payloads, replies, tool inputs and the text of errors are left out, since any of them may hold users' data.
"""

from __future__ import annotations

import hashlib
from typing import Any

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import Event, ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    NonRecordingSpan,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    set_span_in_context,
)

from bulkheads import Activity, Finished
from bulkheads.agents import Usage

_SCOPE = InstrumentationScope("bulkheads")
_UNSET = Status(StatusCode.UNSET)
_MAX_DETAILS = 32

Attributes = dict[str, Any]


class SpanMaker:
    """Takes its resource and its sampler from the OTEL_* variables, as the SDK's own tracer does."""

    def __init__(self) -> None:
        provider = TracerProvider(shutdown_on_exit=False)
        self._sampler, self._resource = provider.sampler, provider.resource
        if str(self._resource.attributes.get("service.name")).startswith("unknown_service"):
            self._resource = self._resource.merge(Resource({"service.name": "bulkheads"}))

    def spans(self, message: Finished) -> list[ReadableSpan]:
        """Empty if its trace is not sampled, or if its span is another node's to give."""
        if _ran_elsewhere(message):
            return []
        own = _context(message.traceparent)
        is_remote = message.has_caller and not message.parent_id
        parent = _context(message.parent_traceparent, is_remote) if message.parent_traceparent else None
        child = message.recipient if message.state == "published" else message.recipient.partition("/")[0]
        name = f"publish {child}" if message.state == "published" else f"{child} {message.kind}"
        # Without a caller each message is judged as a root, and the trace's id gives them all one verdict.
        above = Context()
        if parent and message.has_caller:
            above = set_span_in_context(NonRecordingSpan(parent), above)
        if self._sampler.should_sample(above, own.trace_id, name).decision is not Decision.RECORD_AND_SAMPLE:
            return []
        span = ReadableSpan(
            name,
            own,
            parent,
            self._resource,
            _message_attributes(message, child),
            _events(message),
            kind=SpanKind.PRODUCER if message.state == "published" else SpanKind.CONSUMER,
            status=Status(StatusCode.ERROR, message.reason) if _has_failed(message) else _UNSET,
            start_time=_ns(message.sent_at),
            end_time=_ns(max(message.sent_at, message.ended_at)),
            instrumentation_scope=_SCOPE,
        )
        return [span, *(self._record_span(activity, own) for activity in message.activities)]

    def _record_span(self, activity: Activity, parent: SpanContext) -> ReadableSpan:
        digest = hashlib.blake2b(f"{parent.span_id}/{activity.id}".encode(), digest_size=8).digest()
        name, kind, attributes = _describe(activity)
        has_failed = bool(_details(activity).get("error"))
        return ReadableSpan(
            name,
            SpanContext(parent.trace_id, int.from_bytes(digest), False, parent.trace_flags),
            parent,
            self._resource,
            attributes | ({"error.type": "_OTHER"} if has_failed else {}),
            kind=kind,
            status=Status(StatusCode.ERROR) if has_failed else _UNSET,
            start_time=_ns(activity.at - activity.duration_s),
            end_time=_ns(activity.at),
            instrumentation_scope=_SCOPE,
        )


def _ns(at: float) -> int:
    return int(min(max(at, 0), 1e10) * 1e9)  # OTLP cannot encode a time outside these


def _context(traceparent: str, is_remote: bool = False) -> SpanContext:
    _, trace_id, span_id, flags = traceparent.split("-")
    return SpanContext(int(trace_id, 16), int(span_id, 16), is_remote, TraceFlags(int(flags, 16)))


def _ran_elsewhere(message: Finished) -> bool:
    is_remote = "@" in message.recipient.partition("/")[0] and message.state != "published"
    ran_here = message.started_at is not None or message.failures
    never_left = message.reason in ("unknown_actor", "unreachable", "too_large")
    return message.reason == "returned" or (is_remote and not (ran_here or never_left))


def _has_failed(message: Finished) -> bool:
    """A call that was turned away ends as cancelled too, with the reason."""
    return message.reason is not None and message.reason != "cancelled"


def _message_attributes(message: Finished, child: str) -> Attributes:
    is_publication = message.state == "published"
    attributes: Attributes = {
        "messaging.system": "bulkheads",
        "messaging.operation.type": "send" if is_publication else "process",
        "messaging.operation.name": "publish" if is_publication else message.kind,
        "messaging.destination.name": message.recipient,
        "messaging.message.id": message.id,
        "messaging.message.conversation_id": message.trace_id,
        "bulkheads.sender": message.sender,
        "bulkheads.priority": message.priority,
        "bulkheads.state": message.state,
        "bulkheads.attempts": sum(not f.free for f in message.failures) + (message.started_at is not None),
    }
    if child != message.recipient:
        attributes["messaging.destination.template"] = f"{child}/{{key}}"
    if message.started_at is not None:
        attributes["bulkheads.wait_s"] = max(0.0, message.started_at - message.sent_at)
    if _has_failed(message):
        attributes["error.type"] = message.error_type or message.reason
    return attributes


def _events(message: Finished) -> list[Event]:
    events = [
        Event(
            "attempt failed",
            {"bulkheads.attempt": f.number, "bulkheads.reason": f.reason, "bulkheads.free": f.free},
            _ns(f.at),
        )
        for f in message.failures
    ]
    if message.started_at is not None:
        events.append(Event("handler started", timestamp=_ns(message.started_at)))
    return events


def _details(activity: Activity) -> Attributes:
    return activity.details if isinstance(activity.details, dict) else {}


def _describe(activity: Activity) -> tuple[str, SpanKind, Attributes]:
    details, name = _details(activity), activity.name
    if used := Usage.of(activity):
        attributes: Attributes = {
            "gen_ai.operation.name": "chat",
            "gen_ai.provider.name": str(details.get("provider", "anthropic")),
            "gen_ai.request.model": name,
            "gen_ai.agent.name": details["agent"],
            "gen_ai.usage.input_tokens": used.prompt_tokens,
            "gen_ai.usage.output_tokens": used.output_tokens,
            "gen_ai.usage.cache_read.input_tokens": used.cache_read_tokens,
            "gen_ai.usage.cache_write.input_tokens": used.cache_write_tokens,
        }
        if isinstance(stop_reason := details.get("stop_reason"), str):
            attributes["gen_ai.response.finish_reasons"] = [stop_reason]
        if used.cost_usd is not None:
            attributes["bulkheads.cost_usd"] = used.cost_usd
        return f"chat {name}", SpanKind.CLIENT, attributes
    if activity.kind == "tool":
        attributes = {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": name}
        return f"execute_tool {name}", SpanKind.INTERNAL, attributes
    numbers = [
        (f"bulkheads.record.{key}", value)
        for key, value in details.items()
        if isinstance(value, int | float) and abs(value) < 2**63
    ]
    return f"{activity.kind} {name}", SpanKind.INTERNAL, dict(numbers[:_MAX_DETAILS])
