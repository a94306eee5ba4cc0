"""What the page shows of traces."""

import time

from bulkheads import Activity, Approval, History, Span, TraceSummary
from bulkheads.agents import Usage

from ...protocols.approvals import outcome_of
from ...protocols.traces import EDIT, redone_under, summarise, walk
from ..display import outline
from ..timeline import began_at, is_bookkeeping, is_for_approval, open_approvals
from .excerpts import excerpt, line, progress_of, report
from .queries import Json, Query, number, pick
from .spending import usage_fields

Entry = Span | Activity | Approval

_MAX_TRACES = 50
_PAGE_ROWS = 500


def traces(history: History, query: Query) -> Json:
    found = history.traces(failed=bool(query.get("failed")), limit=_MAX_TRACES)
    return {"traces": list(map(_summary, found)), "limit": _MAX_TRACES}


def _summary(found: TraceSummary) -> Json:
    return vars(found) | {key: line(getattr(found, key)) for key in ("recipient", "failed_at", "preview")}


def trace(history: History, query: Query) -> Json:
    """The chosen row's page of a flat list, since a long chain would nest deeper than JSON goes."""
    wanted, now = query.get("id", "").strip(), time.time()
    roots, chosen = history.trace(wanted), query.get("row") or wanted
    spans, entries = list(walk(roots)), _entries(history, roots, chosen)
    times = [_times(entry, now) for entry, _ in entries]
    place = next((place for place, (entry, _) in enumerate(entries) if _id_of(entry) == chosen), None)
    pages = -(-len(entries) // _PAGE_ROWS)
    page = min(number(query, "page") or (place or 0) // _PAGE_ROWS + 1, pages)
    redone, total = {child.id for span in spans for child in redone_under(span)}, Usage()
    for used in filter(None, (Usage.of(record) for span in spans for record in span.activities)):
        total.add(used)

    def row(place: int) -> Json:
        (entry, depth), (began, ended) = entries[place], times[place]
        common = {"id": _id_of(entry), "depth": depth, "began": began, "ended": ended}
        return _row(entry) | common | {"redone": common["id"] in redone}

    first, waiting = (page - 1) * _PAGE_ROWS, [entry for entry, _ in entries if _is_waited_for(entry)]
    return _summary(summarise(roots)) | {
        "rows": list(map(row, range(first, min(first + _PAGE_ROWS, len(entries))))),
        "chosen": None if place is None else row(place),
        "page": page,
        "pages": pages,
        "first": first + 1,
        "total": len(entries),
        "folded": len(spans) - sum(isinstance(entry, Span) for entry, _ in entries),
        "dead": sum(span.state == "dead" for span in spans),
        "pending": sum(span.state == "pending" for span in spans),
        "at": [line(getattr(entry, "label", "")) for entry in waiting[:3]],
        "began": min(began for began, _ in times),
        "ended": max(ended for _, ended in times),
        "usage": usage_fields(total),
        "has_transcript": any(history.transcript(roots[0].trace_id, last=1)),
    }


def _entries(history: History, roots: list[Span], chosen: str) -> list[tuple[Entry, int]]:
    approvals = open_approvals(history, roots)

    def under(entry: Entry) -> list[Entry]:
        if not isinstance(entry, Span):
            return []
        asked = approvals.get(entry.id, [])
        children = [child for child in entry.children if child.id == chosen or not is_bookkeeping(child)]
        records = [record for record in entry.activities if all(_id_of(record) != each.id for each in asked)]
        found: list[Entry] = [*records, *children, *asked]
        return sorted(found, key=lambda each: _times(each, 0)[0])

    top: list[Entry] = [*roots]
    return [(entry, depth) for entry, depth, _, _ in outline(top, under)]


def _is_waited_for(entry: Entry) -> bool:
    """A stage or a task that is under way."""
    if isinstance(entry, Activity) or not entry.label:
        return False
    return entry.state == "pending" if isinstance(entry, Span) else entry.decision is None


def _is_approval(record: Activity) -> bool:
    return record.kind == "approval" and isinstance(record.details, dict) and "timed_out" in record.details


def _id_of(entry: Entry) -> str:
    if isinstance(entry, Activity):
        return entry.name if _is_approval(entry) else f"record-{entry.id}"
    return entry.id


def _times(entry: Entry, now: float) -> tuple[float, float]:
    if isinstance(entry, Activity):
        return entry.at - entry.duration_s, entry.at
    if isinstance(entry, Approval):
        return entry.asked_at, entry.answered_at or max(now, entry.asked_at)
    known = (
        entry.sent_at,
        entry.ended_at or 0,
        *(each.at for each in entry.failures),
        *(each.at for each in entry.activities),
    )
    return began_at(entry), max(now * (entry.state == "pending"), *known)


def _row(entry: Entry) -> Json:
    if isinstance(entry, Span):
        return _span(entry)
    if isinstance(entry, Approval):
        state = "waiting" if entry.decision is None else outcome_of(entry.decision)
        return _approval(entry.label, entry.question, state)
    if not _is_approval(entry):
        return _record(entry)
    said = entry.details
    state = "timed out" if said["timed_out"] else "approved" if said.get("approved") else "rejected"
    return _approval(said.get("label"), said.get("question"), state)


def _approval(label: object, question: object, state: str) -> Json:
    return {
        "type": "approval",
        "label": line(str(label or "")),
        "name": line(str(question).partition("\n")[0]),
        "state": state,
    }


def _span(span: Span) -> Json:
    failures = [failure for failure in span.failures if not is_for_approval(failure)]
    return {
        **pick(span, "attempts wait_s duration_s reason replay_of caught"),
        **{key: line(getattr(span, key)) for key in ("kind", "sender", "label")},
        "type": "message",
        "name": line(span.recipient),
        "state": span.phase or span.state,
        "is_pending": span.state == "pending",
        "is_edited": any((record.kind, record.name) == EDIT for record in span.activities),
        "failures": [
            vars(failure) | {"error": line(failure.error).removeprefix("Park: ")} for failure in failures
        ],
    }


def _record(record: Activity) -> Json:
    used = Usage.of(record)
    return {
        "type": "record",
        "kind": line(record.kind),
        "name": line(record.name),
        "message_id": record.message_id,
        "failed": isinstance(record.details, dict) and record.details.get("error") is not None,
        "details": excerpt(record.details, 2000),
        "usage": used and usage_fields(used),
    }


def message(history: History, query: Query) -> Json:
    span = history.message(query.get("id", ""))
    errors = [failure.error for failure in span.failures if failure.reason not in ("parked", "waiting")]
    info = history._node.infos([span.id]).get(span.id) if span.state == "pending" else None
    return {
        "progress": info and progress_of(info),
        "next_try_at": info and info.next_try_at,
        "state": span.phase or span.state,
        "recipient": line(span.recipient),
        "kind": line(span.kind),
        "payload": excerpt(span.payload),
        "edits": edits_of(span),
        "reply": None if span.reply is None else excerpt(span.reply),
        "error": "" if span.reason == "cancelled" else report(span.error or "".join(errors[-1:])),
        "has_transcript": any(history.transcript(span.id, last=1)),
    }


def edits_of(span: Span) -> list[Json]:
    """The payloads that it had before, oldest first."""
    edits = (r for r in span.activities if (r.kind, r.name) == EDIT and isinstance(r.details, dict))
    return [{"at": edit.at, "payload": excerpt(edit.details.get("before"))} for edit in edits][:20]
