"""What the page shows of the journal: crashes, traces, letters and approvals. None needs a running node."""

from __future__ import annotations

import time
from collections.abc import Mapping
from typing import Any

from bulkheads import Activity, Approval, DeadLetter, Event, History, Span, UnknownMessage
from bulkheads.agents import Usage

from ..display import outline
from ..timeline import is_bookkeeping
from .excerpts import MAX_CHARS, excerpt, line, report

Query = Mapping[str, str]
Json = dict[str, Any]

_INCIDENTS = "crashed escalated failing start_failed spawn_failed reload_failed recovered fork_server_lost"
_MAX_INCIDENTS = 300
_MAX_TRACES = 50
_MAX_TRACE_ROWS = 2000
_PAGE_LETTERS = 50
_MAX_APPROVALS = 100


def crashes(history: History, query: Query) -> Json:
    """Newest first. A keyed child's name stands for its keys too, as far back as the whole list goes."""
    name = query.get("name")
    found: dict[int, Event] = {}
    for kind in _INCIDENTS.split():
        events = history.events(kind=kind, limit=_MAX_INCIDENTS + 1)
        if name:
            events = [event for event in events if event.name.startswith(f"{name}/")]
            events += history.events(kind=kind, name=name, limit=_MAX_INCIDENTS + 1)
        found |= {event.id: event for event in events}
    newest = sorted(found, reverse=True)[:_MAX_INCIDENTS]
    return {"events": [_incident(found[id]) for id in newest], "more": len(found) > len(newest)}


def _incident(event: Event) -> Json:
    return {
        "id": event.id,
        "at": event.at,
        "kind": event.kind,
        "name": line(event.name),
        "text": line(event.text.removeprefix(f"{event.name!r} ")),
        "reason": event.details.get("reason"),
        "message_id": event.message_id,
    }


def crash(history: History, query: Query) -> Json:
    wanted = _number(query, "id")
    for event in history.events(after=wanted - 1, limit=1):
        if event.id == wanted:
            return _incident(event) | {
                "text": report(event.text),
                "traceback": report(event.details.get("traceback")),
                "pid": event.details.get("pid"),
                "exit_code": event.details.get("exit_code"),
            }
    raise UnknownMessage(f"The journal has no event {wanted}. It may have been pruned.")


def traces(history: History, query: Query) -> Json:
    found = history.traces(failed=bool(query.get("failed")), limit=_MAX_TRACES)
    rows = [vars(t) | {"recipient": line(t.recipient), "failed_at": line(t.failed_at)} for t in found]
    return {"traces": rows, "limit": _MAX_TRACES}


def trace(history: History, query: Query) -> Json:
    """A flat list in the order of the waterfall, since a long chain would nest deeper than JSON goes."""

    def under(entry: Span | Activity) -> list[Span | Activity]:
        if isinstance(entry, Activity):
            return []
        children = [child for child in entry.children if not is_bookkeeping(child)]
        return sorted([*entry.activities, *children], key=_began)

    roots: list[Span | Activity] = [*history.trace(query.get("id", ""))]
    entries = [(entry, depth) for entry, depth, _, _ in outline(roots, under)]
    spans = [entry for entry, _ in entries if isinstance(entry, Span)]
    total = Usage()
    for used in filter(None, (Usage.of(record) for span in spans for record in span.activities)):
        total.add(used)
    return {
        "id": spans[0].trace_id,
        "rows": [
            (_span(entry) if isinstance(entry, Span) else _record(entry)) | {"depth": depth}
            for entry, depth in entries[:_MAX_TRACE_ROWS]
        ],
        "left_out": max(0, len(entries) - _MAX_TRACE_ROWS),
        "messages": len(spans),
        "dead": sum(span.state == "dead" for span in spans),
        "pending": sum(span.state == "pending" for span in spans),
        "usage": usage_fields(total),
        "now": time.time(),
    }


def _began(entry: Span | Activity) -> float:
    return entry.sent_at if isinstance(entry, Span) else entry.at - entry.duration_s


def _span(span: Span) -> Json:
    if span.wait_s is None or span.duration_s is None:
        ended = max(
            span.sent_at,
            span.ended_at or 0,
            *(item.at for item in span.failures),
            *(r.at for r in span.activities),
        )
    else:
        ended = span.sent_at + span.wait_s + span.duration_s
    return {
        **_pick(span, "id kind state attempts wait_s duration_s reason replay_of"),
        "type": "message",
        "name": line(span.recipient),
        "sender": line(span.sender),
        "began": span.sent_at,
        "ended": ended,
        "failures": [vars(failure) | {"error": line(failure.error)} for failure in span.failures],
    }


def _record(record: Activity) -> Json:
    used = Usage.of(record)
    return {
        "id": f"record-{record.id}",
        "type": "record",
        "kind": line(record.kind),
        "name": line(record.name),
        "began": _began(record),
        "ended": record.at,
        "failed": isinstance(record.details, dict) and record.details.get("error") is not None,
        "details": excerpt(record.details, 2000),
        "usage": used and usage_fields(used),
    }


def usage_fields(used: Usage) -> Json:
    fields = "requests failed_requests prompt_tokens output_tokens cache_read_tokens cache_hit_rate"
    return _pick(used, f"{fields} cost_usd known_cost_usd peak_context_tokens")


def message(history: History, query: Query) -> Json:
    span = history.message(query.get("id", ""))
    return {
        "payload": excerpt(span.payload),
        "reply": None if span.reply is None else excerpt(span.reply),
        "error": report(span.error or (span.failures[-1].error if span.failures else None)),
    }


def letters(history: History, query: Query) -> Json:
    """A page, oldest first. `next` is the `after` of the page that follows."""
    filters = {key: query.get(key) or None for key in ("recipient", "reason", "kind", "trace_id")}
    found = history.dead_letters(after=_number(query, "after"), limit=_PAGE_LETTERS + 1, **filters)
    page = found[:_PAGE_LETTERS]
    return {
        "letters": [_letter(item) | {"error": line(item.error)} for item in page],
        "next": page[-1].position if len(found) > len(page) else None,
    }


def letter(history: History, query: Query) -> Json:
    found = history.dead_letter(query.get("id", ""))
    return _letter(found) | {"error": report(found.error), "payload": excerpt(found.payload)}


def _letter(found: DeadLetter) -> Json:
    names = {key: line(getattr(found, key)) for key in ("recipient", "kind", "reason", "sender")}
    return _pick(found, "id attempts trace_id priority sent_at dead_at") | names


def approvals(history: History, query: Query) -> Json:
    found = history.approvals(limit=_MAX_APPROVALS + 1)
    rows = [_approval(item) | {"question": line(item.question)} for item in found[:_MAX_APPROVALS]]
    return {"approvals": rows, "more": len(found) > len(rows)}


def approval(history: History, query: Query) -> Json:
    found = history.approval(query.get("id", ""))
    if isinstance(text := found.details, str):  # a diff or a draft reads better without JSON's escapes
        details = {"text": report(text[:MAX_CHARS]), "cut": len(text) > MAX_CHARS}
    else:
        details = {} if found.details is None else excerpt(found.details)
    return _approval(found) | {"question": report(found.question), "details": details or None}


def _approval(found: Approval) -> Json:
    return _pick(found, "id message_id asked_at expires_at") | {"actor": line(found.actor)}


def _pick(record: object, fields: str) -> Json:
    return {field: getattr(record, field) for field in fields.split()}


def _number(query: Query, key: str) -> int:
    text = query.get(key) or "0"
    if not (text.isascii() and text.isdigit() and len(text) <= 18):
        raise ValueError(f"{key}={text!r:.40} must be a whole number, such as 12.")
    return int(text)
