"""The event feed: each event is journalled, logged, and sent to the subscribers of `system.<kind>`."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Callable

from ...protocols import topics
from ...protocols.envelope import SYSTEM, Envelope, Failure, Headers, count_ids, new_origin
from ...protocols.frames import pack
from ...protocols.records import Event
from ..journal.writer import Journal
from .mail.mailboxes import Mailboxes
from .tick import Tick

_EVENT_MARK = "v"
"""Begins the ids of event messages, and so of their traces. No other id has it, since it is not hex."""


def stems_from_event(envelope: Envelope) -> bool:
    """What befalls such a message is not published, or handling an event could cause another for ever."""
    return envelope.trace_id.startswith(_EVENT_MARK)


class EventLog:
    def __init__(
        self,
        tick: Tick,
        journal: Journal,
        mailboxes: Mailboxes,
        post: Callable[[list[Envelope]], object],
        alert_at: int,
    ) -> None:
        self._tick = tick
        self._journal = journal
        self._mailboxes = mailboxes
        self._post = post
        self._alert_at = alert_at
        self._ids = count_ids(_EVENT_MARK + new_origin()[1:])
        self.last_event = 0

    def emit(
        self,
        kind: str,
        name: str,
        text: str,
        message_id: str | None = None,
        details: dict[str, object] | None = None,
        *,
        level: int = logging.INFO,
        publish: bool = True,
        trace_id: str | None = None,
    ) -> None:
        now = self._tick.wall
        self.last_event += 1
        event = Event(self.last_event, now, kind, name, text, message_id, details or {})
        self._journal.record_event(event)
        report = "\n".join(filter(None, [text, str(event.details.get("traceback", ""))]))
        self._tick.log(level, report, name, trace_id, message_id)
        about, topic = self._mailboxes.get(name), topics.SYSTEM_PREFIX + kind
        if not publish or (about and about.mutes_events):
            return
        for box in map(self._mailboxes.__getitem__, self._mailboxes.subscribers_here(topic)):
            if box is not about and not box.full:
                new_id, payload = next(self._ids), pack(dataclasses.asdict(event))
                copy = Envelope(new_id, SYSTEM, box.name, "event", payload, new_id, "", now)
                copy.headers = Headers(topic=topic)
                self._post([copy])

    def emit_dead_letter(self, envelope: Envelope, failure: Failure, count: int) -> None:
        why = f"{failure.reason}: {failure.summary}"
        text = f"{envelope.kind!r} {envelope.id} to {envelope.recipient!r} is a dead letter: {why}"
        details: dict[str, object] = {"reason": failure.reason, "trace_id": envelope.trace_id}
        is_news = not stems_from_event(envelope)
        name, trace_id = envelope.recipient, envelope.trace_id
        self.emit("dead_letter", name, text, envelope.id, details, publish=is_news, trace_id=trace_id)
        # Again at each tenfold, so that a queue that nobody empties is not forgotten.
        times, rest = divmod(count, self._alert_at)
        if not rest and str(times).rstrip("0") == "1":
            text = f"There are {count:,} dead letters. See them with `bulkheads dlq list`."
            self.emit("dead_letter_alert", "", text, None, {"count": count}, level=logging.WARNING)
