"""What a reader of the journal can learn only from a running node."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...protocols import frames
from ...protocols.records import MessageInfo


@dataclass(frozen=True)
class LiveNode:
    ask: Callable[[frames.Request], Any] = lambda _: None
    """Gives None if the node is down, or does not answer in a moment."""
    now: Callable[[], float] = time.time

    def running(self) -> set[str]:
        return set(self.ask(frames.GetRunning()) or ())

    def infos(self, ids: list[str]) -> dict[str, MessageInfo]:
        """Of those that are pending."""
        found = self.ask(frames.GetInfo(ids)) if ids else None
        return {fields["id"]: MessageInfo(**fields) for fields in found or () if fields}
