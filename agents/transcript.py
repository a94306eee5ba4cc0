"""Reporting what a model is told and says, for the transcript. Only what is new is sent."""

import base64
import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from bulkheads import Context

from ..protocols import frames
from ..protocols.transcripts import Entry, EntryKind
from .conversation.messages import MEDIA_LABEL, Block, Message, blocks_of

MAX_CHARS = 2**24
"""Of one entry."""
_OF_MODEL = ("assistant", "call")


@dataclass
class Recorder:
    """Of one thread. `find_file` gives the bytes that a label in a text stands for."""

    ctx: Context
    thread: str
    scrub: Callable[[str], str]
    is_kept: bool = False
    find_file: Callable[[str], bytes | None] = lambda _: None

    def record(self, place: str, entries: Iterable[Entry], *, is_answering: bool = True) -> None:
        """An attempt that records the same entries in the same `place` again adds nothing."""
        whole = [each for entry in entries for each in self._with_files(entry)]
        for number, entry in enumerate(whole):
            entry.place = entry.place or f"{place}/{number}"
            entry.name, entry.call_id = self.scrub(entry.name[:255]), self.scrub(entry.call_id[:255])
            if (more := len(text := self.scrub(entry.text)) - MAX_CHARS) > 0:
                text = f"{text[:MAX_CHARS]}\n[{more:,} more characters are not kept]"
            entry.text = text
        message_id = self.ctx._work("ask").envelope.id
        self.ctx._connection.tell(
            frames.RecordEntries(message_id, self.thread, whole, self.is_kept, is_answering)
        )

    def _with_files(self, entry: Entry) -> Iterator[Entry]:
        yield entry
        labels = MEDIA_LABEL.findall(entry.text) if entry.kind in ("user", "result") else []
        for media_type, name in dict.fromkeys(labels):
            if data := self.find_file(name):
                yield Entry("file", name=media_type, call_id=entry.call_id, data=data, earlier=entry.earlier)


def setting_entries(system: str, tools: Any) -> list[Entry]:
    entries = [Entry("system", system, place="system")] if system else []
    return [*entries, Entry("tools", _as_json(tools), place="tools")] if tools else entries


def reply_entries(content: list[Block], model: str) -> list[Entry]:
    entries = list(_entries_of(content, "assistant"))
    for entry in entries:
        entry.name = entry.name or model
    return entries


def message_entries(messages: list[Message]) -> list[Entry]:
    """Of a history in the format of the Messages API. All up to the model's last word counts as earlier."""
    entries = [
        entry
        for message in messages
        for entry in _entries_of(
            blocks_of(message), "assistant" if message["role"] == "assistant" else "user"
        )
        if entry.kind != "thinking"
    ]
    names, counts = {entry.call_id: entry.name for entry in entries if entry.kind == "call"}, Counter[Any]()
    last = max((place for place, entry in enumerate(entries) if entry.kind in _OF_MODEL), default=-1)
    for place, entry in enumerate(entries):
        entry.name = entry.name or (names.get(entry.call_id, "") if entry.kind == "result" else "")
        if place <= last:
            counts[same := (entry.kind, entry.text, entry.data)] += 1
            entry.earlier = counts[same]
    return entries


def _entries_of(blocks: list[Block], speaker: EntryKind) -> Iterator[Entry]:
    for block in blocks:
        match block:
            case {"type": "text", "text": str(text)}:
                yield from [Entry(speaker, text)] * bool(text.strip())
            case {"type": "thinking" | "redacted_thinking"}:
                yield from [Entry("thinking", str(block.get("thinking")))] * bool(block.get("thinking"))
            case {"type": "tool_use"}:
                yield Entry(
                    "call", _as_json(block.get("input")), str(block.get("name")), str(block.get("id"))
                )
            case {"type": "tool_result"}:
                yield from _result_entries(block)
            case _:
                yield _file_entry(block) or Entry("note", _as_json(block))


def _result_entries(result: Block) -> Iterator[Entry]:
    parts = list(_entries_of(blocks_of({"content": result.get("content") or ""}), "result"))
    text, call_id = "\n".join(part.text for part in parts if part.text), str(result.get("tool_use_id"))
    yield Entry("result", text, "", call_id, bool(result.get("is_error")))
    yield from (Entry("file", "", part.name, call_id, data=part.data) for part in parts if part.data)


def _file_entry(block: Block) -> Entry | None:
    match block:
        case {"source": {"type": "base64", "media_type": str(media_type), "data": str(data)}}:
            with contextlib.suppress(ValueError):
                return Entry("file", name=media_type, data=base64.b64decode(data))
    return None


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
