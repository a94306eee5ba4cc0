"""What went wrong in a node, for the report of a failed test."""

from __future__ import annotations

import textwrap

from ..protocols.control_frames import wire_text
from ..protocols.errors import BulkheadsError
from ..supervisor.host.node import Node

_SHOWN = 10


def report_on(node: Node) -> str:
    """From the journal alone, since the node may be the very thing that is stuck."""
    try:
        crashes = node.history.events(kind="crashed", limit=_SHOWN)
        letters = node.history.dead_letters(limit=_SHOWN + 1)
    except BulkheadsError:  # it was closed, and its journal was temporary
        return ""
    parts = [_entry(f"Crash: {event.text}", event.details.get("traceback") or "") for event in crashes]
    for letter in letters[:_SHOWN]:
        title = (
            f"Dead letter: {letter.kind!r} to {letter.recipient!r}, {letter.reason}: {letter.payload!r:.200}"
        )
        parts.append(_entry(title, letter.error))
    if len(letters) > _SHOWN:
        parts.append(f"Only the first {_SHOWN} dead letters are shown.")
    text = "\n".join(parts)
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def _entry(title: str, body: str) -> str:
    return f"{title}\n{textwrap.indent(wire_text(body, 4000), '    ')}".rstrip()
