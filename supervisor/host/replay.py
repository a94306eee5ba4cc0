"""Make a new message from a stored one."""

from __future__ import annotations

from typing import Any

from ...protocols import addresses, codec
from ...protocols.envelope import Envelope, Failure, Headers
from ...protocols.errors import InvalidMessage, suggest
from ...protocols.records import Replay, Status
from ...runtime.client.envelopes import SAME, check_address, version_of
from ..journal.spans import plain


def build_replay(
    old: Envelope, to: str | None, payload: Any, tree: dict[str, Status], now: float
) -> Envelope:
    """It keeps the kind, priority and schema version, and none of the old caller, key or time limits."""
    recipient = old.recipient if to is None else check_address(to)
    new = Envelope("", "", recipient, old.kind, old.payload, "", "", now, old.priority, old.version)
    new.headers = Headers(
        replay_of=old.id, published=bool(to is None and old.headers and old.headers.published)
    )
    is_map = bool(old.headers and old.headers.items is not None)
    if payload is SAME:
        new.headers.born_at, new.headers.items = old.born_at, old.headers.items if old.headers else None
    elif is_map:
        raise InvalidMessage(f"{old.id} is a map. To give it other items, make a new one.")
    else:
        new.payload, new.version = codec.encode(payload), version_of(payload)
    actors = [name for name, status in tree.items() if status.kind == "actor"]
    is_checked_later = new.headers.published or addresses.node_of(recipient) is not None
    if not is_checked_later and addresses.child_of(recipient) not in actors:
        text = f"no actor is named {recipient!r}. {suggest(recipient, actors)}"
        raise Failure("unknown_actor", text).as_error(old.id)
    return new


def describe_replay(old: Envelope, new: Envelope) -> Replay:
    return Replay(new.id or None, old.id, new.recipient, new.kind, plain(new.payload))
