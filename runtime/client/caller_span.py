"""The OpenTelemetry span that is current in a sender. The library is used only if it is loaded."""

from __future__ import annotations

from sys import modules

TRACE_MODULE = "opentelemetry.trace"


def current_traceparent() -> str:
    """Empty if no span is current."""
    try:
        # An empty context is told from a full one in a third of the time that asking for its span takes.
        if not (context := modules["opentelemetry.context"].get_current()):
            return ""
        span = modules[TRACE_MODULE].get_current_span(context).get_span_context()
    except (AttributeError, KeyError):  # another thread is still importing it
        return ""
    return f"00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}" if span.is_valid else ""
