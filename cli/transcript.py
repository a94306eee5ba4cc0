"""A transcript, printed as a conversation."""

import json
from collections.abc import Iterable

from bulkheads import TranscriptEntry

from .display import block, clock, heading, say


def draw(entries: Iterable[TranscriptEntry], verbose: bool) -> bool:
    """False if there were none. Text is indented, so that it cannot pass for a heading."""
    last = None
    for entry in entries:
        if last is None or (entry.message_id, entry.thread) != (last.message_id, last.thread):
            same = last and last.message_id == entry.message_id
            heading(f"{entry.actor}  {entry.message_id}  {clock(entry.at)}{f'  {entry.thread}' * bool(same)}")
        last = entry
        say(f"  {title_of(entry)}:")
        if entry.data is not None:
            say(f"    {len(entry.data):,} bytes. --json has them.")
        elif entry.kind == "tools" and not verbose:
            block(tool_names(entry.text), "    ")
        else:
            block(entry.text.rstrip(), "    ")
    return last is not None


def title_of(entry: TranscriptEntry) -> str:
    return " ".join(filter(None, [entry.kind, entry.name, "(failed)" * entry.failed]))


def tool_names(definitions: str) -> str:
    try:
        return ", ".join(
            tool.get("function", tool).get("name") or tool["type"] for tool in json.loads(definitions)
        )
    except (
        ValueError,
        TypeError,
        LookupError,
        AttributeError,
        RecursionError,
    ):  # a sandboxed actor can send anything
        return definitions
