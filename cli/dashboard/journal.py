"""What the page shows of crashes, dead letters and approvals. None needs a running node."""

from __future__ import annotations

import contextlib
from collections.abc import Collection

from bulkheads import Approval, DeadLetter, Event, History, UnknownMessage

from ...protocols.approvals import outcome_of
from ...protocols.traces import payload_at
from ...protocols.words import preview
from ..arguments import arguments_of
from ..text import safe
from .excerpts import excerpt, line, report
from .queries import Json, Query, filters, number, pick
from .traces import edits_of

LETTER_FILTERS = ("recipient", "reason", "kind", "trace_id")
_INCIDENTS = "crashed escalated failing start_failed spawn_failed reload_failed recovered fork_server_lost"
_MAX_INCIDENTS = 300
_MAX_SIFTED = 100_000
_PAGE = 50


def crashes(history: History, names: Collection[str] | None) -> Json:
    """Newest first. A keyed child's name stands for its keys too."""
    found: dict[int, Event] = {}
    for kind in _INCIDENTS.split():
        events = latest = history.events(kind=kind, limit=_MAX_INCIDENTS + 1)
        if names is not None:
            if len(latest) > _MAX_INCIDENTS:
                latest = history.events(kind=kind, limit=_MAX_SIFTED)
            events = [
                event for event in latest if event.name in names or event.name.partition("/")[0] in names
            ]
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
    wanted = number(query, "id")
    for event in history.events(after=wanted - 1, limit=1):
        if event.id == wanted:
            return _incident(event) | {
                "text": report(event.text),
                "traceback": report(event.details.get("traceback")),
                "pid": event.details.get("pid"),
                "exit_code": event.details.get("exit_code"),
                **_payload_at(history, event),
            }
    raise UnknownMessage(f"The journal has no event {wanted}. It may have been pruned.")


def _payload_at(history: History, event: Event) -> Json:
    with contextlib.suppress(UnknownMessage):
        span = history.message(event.message_id or "")
        then = payload_at(span, event.at)
        return {"payload": excerpt(then), "is_edited": then is not span.payload}
    return {}


def letters(history: History, query: Query) -> Json:
    """A page, oldest first. `next` is the `after` of the page that follows, and `through` the last of all."""
    given, after = filters(query, *LETTER_FILTERS), number(query, "after")
    found = history.dead_letters(after=after, limit=_PAGE + 1, **given)
    page, (total, earlier, through) = found[:_PAGE], history._dead_total(after, **given)
    return {
        "letters": [
            _letter(each) | {"error": line(each.error), "preview": line(preview(each.payload))}
            for each in page
        ],
        "next": page[-1].position if len(found) > len(page) else None,
        "total": total,
        "first": earlier + 1,
        "through": through,
    }


def letter(history: History, query: Query) -> Json:
    found = history.dead_letter(query.get("id", ""))
    edits = edits_of(history.message(found.id))
    return _letter(found) | {"error": report(found.error), "payload": excerpt(found.payload), "edits": edits}


def _letter(found: DeadLetter) -> Json:
    names = {key: line(getattr(found, key)) for key in ("recipient", "kind", "reason", "sender")}
    return pick(found, "id attempts trace_id priority sent_at dead_at") | names


def approvals(history: History, query: Query) -> Json:
    found = history.approvals(
        limit=_PAGE + 1,
        after=number(query, "after"),
        word=query.get("word", ""),
        answered=bool(query.get("answered")),
        **filters(query, "actor"),
    )
    rows = [
        _approval(each)
        | {"question": line(each.question.strip().partition("\n")[0]), "preview": line(preview(each.details))}
        for each in found[:_PAGE]
    ]
    return {"approvals": rows, "next": found[_PAGE - 1].position if len(found) > _PAGE else None}


def approval(history: History, query: Query) -> Json:
    """Nothing is cut, since the reviewer answers for all of it."""
    found = history.approval(query.get("id", ""), answered=True)
    arguments = [
        {"name": safe(name), "text": safe(text, multiline=True), "is_block": is_block}
        for name, text, is_block in arguments_of(found.details)
    ]
    return _approval(found) | {"question": report(found.question), "arguments": arguments}


def _approval(found: Approval) -> Json:
    fields = pick(found, "id message_id asked_at expires_at") | {
        "actor": line(found.actor),
        "label": line(found.label),
    }
    if (said := found.decision) is None:
        return fields
    answer = {
        "outcome": outcome_of(said),
        "by": line(said.by),
        "at": found.answered_at,
        "note": report(said.note),
    }
    return fields | {"answer": answer}
