"""A trace, drawn: under each message, what it sent, recorded and suffered, in the order of time."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

import click

from bulkheads import Activity, Approval, Attempt, History, Span, TraceSummary

from ..protocols.approvals import outcome_of
from ..protocols.traces import redone_under, summarise, walk
from .display import block, clock, count, dollars, duration, headline, outline, say, state
from .jsonio import to_json
from .text import safe

if TYPE_CHECKING:
    from bulkheads.agents import Usage

Entry = Span | str
"""A message, or the text of something that happened to one."""


def open_approvals(history: History, roots: list[Span]) -> dict[str, list[Approval]]:
    """By the ids of their messages. With them are the answered ones that no handler has yet recorded."""
    pending = {span.id: span for span in walk(roots) if span.state == "pending"}
    found: dict[str, list[Approval]] = {}
    for approval in history._approvals_of(set(pending)) if pending else ():
        if all(record.name != approval.id for record in pending[approval.message_id].activities):
            found.setdefault(approval.message_id, []).append(approval)
    return found


def state_text(summary: TraceSummary) -> str:
    return summary.state + f", with {count(summary.redone, 'task')} redone" * bool(summary.redone)


def draw(roots: list[Span], verbose: bool, asking: dict[str, list[Approval]], chosen: str) -> None:
    spans, summary = list(walk(roots)), summarise(roots)
    redone = {child.id for span in spans for child in redone_under(span)}
    figures = [count(len(spans), "message"), f"from {clock(began_at(roots[0]))}", state_text(summary)]
    say(f"Trace {summary.id}: {', '.join(figures)}")
    top: list[Entry] = [*roots]
    for entry, _, guide, indent in outline(top, lambda entry: _entries(entry, verbose, asking)):
        if isinstance(entry, str):
            first, *others = entry.split("\n")
            say(guide + first)
        else:
            label = f"{entry.label}  " if entry.label else ""
            name = safe(f"{guide}{label}{entry.recipient}.{entry.kind}  {entry.id}")
            figures = [*_figures(entry), *["redone"] * (entry.id in redone)]
            mark = "<--" * (entry.id == chosen != summary.id)
            click.echo(
                "  ".join(filter(None, [name, state(entry.phase or entry.state), ", ".join(figures), mark]))
            )
            others = list(_details(entry, verbose))
        for text in others:
            block(text, indent)
    calls = [used for span in spans for record in span.activities if (used := _usage_of(record))]
    if calls:
        total = calls[0]
        for used in calls[1:]:
            total.add(used)
        say(f"{count(total.requests, 'model call')}: {_spent(total)}")
    if not verbose and (folded := sum(is_bookkeeping(child) for span in spans for child in span.children)):
        say(f"Not shown without -v: {count(folded, 'message')} to the budget")


def _entries(span: Entry, verbose: bool, asking: dict[str, list[Approval]]) -> list[Entry]:
    if isinstance(span, str):
        return []
    timed: list[tuple[float, Entry]] = [(record.at, _activity(record, verbose)) for record in span.activities]
    timed += [(child.sent_at, child) for child in span.children if verbose or not is_bookkeeping(child)]
    timed += [(failure.at, _failure(failure)) for failure in span.failures if not is_for_approval(failure)]
    timed += [(approval.asked_at, _waiting(approval)) for approval in asking.get(span.id, ())]
    is_told = bool(span.failures) and headline(span.failures[-1].error) == headline(span.error)
    if span.error and (verbose or not is_told):
        timed.append((math.inf, f"{span.reason}: {span.error if verbose else headline(span.error)}"))
    return [entry for _, entry in sorted(timed, key=lambda pair: pair[0])]


def is_for_approval(failure: Attempt) -> bool:
    """The approval has a row of its own."""
    return failure.reason == "parked" and "`bulkheads approve " in headline(failure.error)


def _waiting(approval: Approval) -> str:
    label, question = (
        f"{approval.label}  " if approval.label else "",
        approval.question.strip().partition("\n")[0],
    )
    waited = duration(max(0.0, (approval.answered_at or time.time()) - approval.asked_at))
    if (said := approval.decision) is None:
        return safe(f"{label}approval {approval.id}  waiting for {waited}: {question}")
    by, note = f" by {said.by}" * bool(said.by), f" ({said.note:.300})" * bool(said.note)
    return safe(f"{label}approval {approval.id}  {outcome_of(said)}{by} after {waited}: {question}{note}")


def is_bookkeeping(span: Span) -> bool:
    """A budget can have any name, and users' handlers these kinds, so it is known by its tickets."""
    return (
        span.kind in ("reserve", "settle")
        and span.state == "handled"
        and not (span.failures or span.children or span.activities)
        and isinstance(span.payload, dict)
        and str(span.payload.get("ticket")).startswith(f"{span.parent_id}/")
    )


def began_at(span: Span) -> float:
    """A dead letter that is retried has a new `sent_at`."""
    return min(
        [
            span.sent_at,
            *(each.at for each in span.failures),
            *(r.at - r.duration_s for r in span.activities if r.at < span.sent_at),
        ]
    )


def _figures(span: Span) -> Iterator[str]:
    if span.failures and span.duration_s is not None:
        yield f"took {duration((span.ended_at or 0) - began_at(span))} in all"
        yield f"{duration(span.duration_s)} in its last run"
    elif span.wait_s is not None and span.duration_s is not None:
        yield f"waited {duration(span.wait_s)}"
        yield f"took {duration(span.duration_s)}"
    elif span.ended_at is not None:
        yield f"ended after {duration(max(0.0, span.ended_at - span.sent_at))}"
    if span.attempts > 1 or (span.attempts and span.state in ("dead", "pending")):
        yield count(span.attempts, "attempt")


def _details(span: Span, verbose: bool) -> Iterator[str]:
    if span.replay_of:
        yield f"replay of {span.replay_of}"
    if verbose:
        yield f"payload: {to_json(span.payload)}"
    if verbose and span.reply is not None:
        yield f"reply: {to_json(span.reply)}"


def _failure(failure: Attempt) -> str:
    why = headline(failure.error)
    if not failure.free:
        return f"attempt {failure.number} {failure.reason}: {why}"
    if failure.reason == "parked":
        return f"parked: {why.removeprefix('Park: ')}"
    return f"free retry{'' if failure.reason == 'retry' else f' ({failure.reason})'}: {why}"


def _activity(record: Activity, verbose: bool) -> str:
    details = dict(record.details) if isinstance(record.details, dict) else {}
    figures = [f"took {duration(record.duration_s)}"] if record.duration_s else []
    error = details.pop("error") if isinstance(details.get("error"), str) else None
    if used := _usage_of(record):
        figures += [_spent(used)] if used.prompt_tokens or error is None else []
        figures += [str(details["stop_reason"])] if "stop_reason" in details else []
        details = details if verbose else {}
    elif record.kind == "tool" and type(details.get("tokens")) is int and details["tokens"] < 2**40:
        figures.append(f"gave {count(details.pop('tokens'), 'token')}")
        figures += [f"for {details.pop('input')}"] if isinstance(details.get("input"), str) else []
    elif (kind := _OWN_RECORDS.get(record.kind)) and details.keys() - _OPTIONAL.get(
        record.kind, set()
    ) == set(kind[0].split()):
        return safe(f"{record.kind} {record.name}  {kind[1](record, **details)}")
    figures += [to_json(details)] if details else []
    lines = [f"{record.kind} {record.name}  {', '.join(figures)}".rstrip()]
    lines += [] if error is None else [f"failed: {error}"]
    return "\n".join(map(safe, lines))


def _approval(
    record: Activity, question: str, approved: bool, timed_out: bool, by: str, note: str, label: str = ""
) -> str:
    outcome = "timed out" if timed_out else "approved" if approved else "rejected"
    text = f"{outcome}{f' by {by}' if by else ''} after {duration(record.duration_s)}: {question}"
    return f"{label}: " * bool(label) + text + f" (note: {note})" * bool(note)


def _loop(record: Activity, to: str, number: int, of: int, why: str) -> str:
    return f"back to {to}, {number} of {of}: {' '.join(str(why).split())}"


def _edit(record: Activity, before: object) -> str:
    return f"retried with another. Until then it was {to_json(before):.2000}"


def _program(record: Activity, exit_code: int) -> str:
    was_killed = isinstance(exit_code, int) and exit_code < 0
    ending = f"killed by signal {-exit_code}" if was_killed else f"exited with {exit_code}"
    return f"took {duration(record.duration_s)}, {ending}"


# By kind: its details, since users may make records of the same kinds, and how it reads.
_OWN_RECORDS: dict[str, tuple[str, Callable[..., str]]] = {
    "approval": ("question approved timed_out by note", _approval),
    "edit": ("before", _edit),
    "loop": ("to number of why", _loop),
    "program": ("exit_code", _program),
}
_OPTIONAL = {"approval": {"label"}}


def _usage_of(record: Activity) -> Usage | None:
    if record.kind != "model":
        return None
    from bulkheads.agents import Usage  # only now, since it takes longer than drawing most traces

    return Usage.of(record)


def _spent(used: Usage) -> str:
    cached = f" ({used.cache_read_tokens:,} cached)" if used.cache_read_tokens else ""
    cost = "cost unknown" if used.cost_usd is None else dollars(used.cost_usd)
    return f"{used.prompt_tokens:,} tokens in{cached}, {used.output_tokens:,} out, {cost}"
