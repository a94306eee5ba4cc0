"""Give an actor's log records the fields that they have in a real node."""

from __future__ import annotations

import functools
import logging

from ..runtime.worker.invocation import current_key, open_work
from .scheduler import current_actor


@functools.cache
def stamp_records() -> None:
    """Once, and with no effect outside actors. A record factory would make `extra={"actor": ...}` raise."""
    call_handlers = logging.Logger.callHandlers

    def stamp(self: logging.Logger, record: logging.LogRecord) -> None:
        # The node's own code may run in an actor's thread, and then says itself whom a record is about.
        if (actor := current_actor.get()) and not hasattr(record, "actor"):
            work = open_work()
            record.actor = current_key.get() or actor.name
            record.trace_id = work.envelope.trace_id if work else None
            record.message_id = work.envelope.id if work else None
        call_handlers(self, record)

    logging.Logger.callHandlers = stamp  # type: ignore[method-assign]
