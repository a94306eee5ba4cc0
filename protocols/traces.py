"""What a trace adds up to. No I/O."""

from collections.abc import Iterator
from typing import Any

from .records import Span, TraceSummary

PHASES = ("queued", "delayed", "running", "retrying", "parked")
STATES = ("pending", *PHASES, "handled", "forwarded", "published", "dead", "cancelled", "finished")
"""Of a span, with the phases of one that is pending."""
EDIT = "edit", "payload"
"""The kind and name of the activity that keeps a payload as it was `before` a retry changed it."""


def payload_at(span: Span, at: float) -> Any:
    edits = (
        r for r in span.activities if (r.kind, r.name) == EDIT and r.at >= at and isinstance(r.details, dict)
    )
    return next((edit.details.get("before") for edit in edits), span.payload)


def walk(roots: list[Span]) -> Iterator[Span]:
    """Each before the messages that it caused."""
    stack = roots[::-1]
    while stack:
        yield (span := stack.pop())
        stack += span.children[::-1]


def summarise(roots: list[Span], preview: str = "") -> TraceSummary:
    """A call that failed does not fail its trace, since its caller was told and has an end of its own."""
    spans, first = list(walk(roots)), roots[0]
    failed = [span for span in spans if _has_failed(span) and not span.caught]
    if failed:
        state = "failed"
    elif any(span.state == "pending" for span in spans):
        state = "pending"
    else:
        state = "cancelled" if _last_hop(first).state == "cancelled" else "done"
    cause = _cause_of(failed[0]) if failed else None
    return TraceSummary(
        id=first.trace_id,
        sent_at=first.sent_at,
        recipient=first.recipient,
        kind=first.kind,
        messages=len(spans),
        state=state,
        failed_at=cause.recipient if cause else None,
        reason=cause.reason if cause else None,
        redone=sum(len(redone_under(span)) for span in spans),
        preview=preview,
    )


def redone_under(span: Span) -> list[Span]:
    """The tasks that failed and were given again, which have one label."""
    last = {child.label: child for child in span.children}
    return [c for c in span.children if c.label and last[c.label] is not c and _has_failed(_last_hop(c))]


def _has_failed(span: Span) -> bool:
    """A call that is turned away on arrival is stored as cancelled, with another reason."""
    return span.state == "dead" or (span.state == "cancelled" and span.reason != "cancelled")


def _last_hop(span: Span) -> Span:
    while span.state == "forwarded" and span.children:
        span = span.children[-1]
    return span


def _cause_of(span: Span) -> Span:
    """The deepest of the failed calls that led to it."""
    while True:
        redone = set(map(id, redone_under(span)))
        if not (caught := [child for child in span.children if child.caught and id(child) not in redone]):
            return span
        span = caught[-1]
