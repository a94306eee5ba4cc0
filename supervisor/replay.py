"""Make a new message from a stored one."""

from __future__ import annotations

import time
from typing import Any

from ..protocols import codec
from ..protocols.envelope import Envelope, Terms
from ..runtime.drafts import SAME, check_address, version_of


def draft_replay(old: Envelope, to: str | None, payload: Any) -> Envelope:
    """It keeps the kind, priority and schema version, and none of the old caller, key or time limits."""
    recipient = old.recipient if to is None else check_address(to)
    new = Envelope("", "", recipient, old.kind, old.payload, "", "", time.time(), old.priority, old.version)
    new.terms = Terms(replay_of=old.id, published=bool(to is None and old.terms and old.terms.published))
    if payload is SAME:
        new.terms.born_at = old.born_at
    else:
        new.payload, new.version = codec.encode(payload), version_of(payload)
    return new
