"""What the page shows of transcripts and keys."""

import base64
import itertools
from collections.abc import Iterator

from bulkheads import History, TranscriptEntry, UnknownMessage

from ...protocols.addresses import address
from ..jsonio import to_json
from ..text import safe
from ..transcript import tool_names
from .excerpts import excerpt, line
from .queries import Json, Query, number, pick

_PAGE_ENTRIES = 100
_ENTRY_CHARS = 8000
_PAGE_KEYS = 100


def transcript(history: History, query: Query) -> Json:
    """The page that ends at the entry `end`, or else the latest. `earlier` is where the page before ends."""
    reader, end = history._transcript(query.get("of", "")), number(query, "end") or 2**62
    earlier = reader.id_before(_PAGE_ENTRIES, end)
    entries = itertools.takewhile(lambda entry: entry.id <= end, reader.read(earlier, lambda: False))
    return {"entries": [_entry(each, _ENTRY_CHARS) for each in entries], "earlier": earlier}


def entry(history: History, query: Query) -> Json:
    """Whole."""
    wanted = number(query, "id")
    for found in itertools.islice(history.transcript(query.get("of", ""), after=wanted - 1), 1):
        if found.id == wanted:
            return _entry(found, len(found.text)) | {"data": base64.b64encode(found.data or b"").decode()}
    raise UnknownMessage(f"The transcript has no entry {wanted}. It may have been pruned.")


def _entry(found: TranscriptEntry, limit: int) -> Json:
    return pick(found, "id at message_id thread kind failed") | {
        "actor": line(found.actor),
        "name": line(tool_names(found.text) if found.kind == "tools" else found.name),
        "text": safe(found.text[:limit], multiline=True),
        "more": max(0, len(found.text) - limit),
        "size": len(found.data or b""),
    }


def export(history: History, query: Query) -> Iterator[str]:
    return (f"{to_json(each)}\n" for each in history.transcript(query.get("of", "")))


def keys(history: History, query: Query) -> Json:
    """A key may be any text, so the page knows each by its address."""
    name = query.get("name", "")
    found = history.keys(name, after=query.get("after"), limit=_PAGE_KEYS + 1)
    rows = [{"key": line(key), "address": address(name, key)} for key in found[:_PAGE_KEYS]]
    return {"keys": rows, "next": found[_PAGE_KEYS - 1] if len(found) > _PAGE_KEYS else None}


def state(history: History, query: Query) -> Json:
    found = history.state(name := query.get("name", ""))
    return {
        "state": None if found is None else excerpt(found),
        "has_transcript": any(history.transcript(name, last=1)),
    }
