"""What an agent reports of its model calls and tool calls, for the journal to keep."""

from typing import Literal

from msgspec import Struct

from .envelope import Count

EntryKind = Literal[
    "system", "tools", "user", "thinking", "assistant", "call", "result", "file", "summary", "note"
]

SETTINGS: tuple[EntryKind, ...] = ("system", "tools")
"""Each task repeats these."""


class Entry(Struct, array_like=True, gc=False):
    kind: EntryKind
    text: str = ""
    name: str = ""
    call_id: str = ""
    failed: bool = False
    data: bytes = b""
    place: str = ""
    """Where it stands in its thread. The same entry in the same place is stored once."""
    earlier: Count = 0
    """For history that came with the task: how often that has had it so far. It is stored only if the
    actor's transcript has it fewer times."""
