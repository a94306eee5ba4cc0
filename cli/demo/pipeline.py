"""The demo's actors: parser -> ranker -> index.

Nothing here knows about faults. What a handler sends, and what it does to its `state`, is committed
with its message or not at all, so each file counts once however often a process dies.
"""

from __future__ import annotations

import hashlib
import keyword
import re
from collections import Counter

from pydantic import BaseModel

from bulkheads import Actor, Child, Supervisor, handler

STAGES = ("parser", "ranker", "index")
TOP = 8

_WORD = re.compile(r"[^\W\d_]{4,40}")
_IMPORT = re.compile(r"^[ \t]*(?:import (\w+)[\w., ]*$|from (\w+)[\w.]* import )", re.MULTILINE)
_DULL = frozenset(
    """self this that will have been were there their they them then than when which what where should would
    could into only also must each does some such other these those used args kwargs""".split()
) | {word.lower() for word in keyword.kwlist}


class Document(BaseModel):
    name: str
    size: int
    data: bytes


class Entry(BaseModel):
    name: str
    size: int
    lines: int
    words: dict[str, int]
    imports: list[str]


class Keyword(BaseModel):
    files: int = 0
    best: tuple[int, str] = (0, "")
    """The most uses in one file, and that file."""


class Catalogue(BaseModel):
    """The order in which entries are added makes no difference, since replicas promise none."""

    files: int = 0
    size: int = 0
    lines: int = 0
    keywords: dict[str, Keyword] = {}
    imports: dict[str, int] = {}
    largest: list[tuple[int, str]] = []
    checksum: int = 0
    """A sum over the entries, so that one lost and another doubled do not cancel out."""

    def add(self, entry: Entry) -> None:
        self.files += 1
        self.size += entry.size
        self.lines += entry.lines
        for word, uses in entry.words.items():
            found = self.keywords.setdefault(word, Keyword())
            found.files += 1
            found.best = max(found.best, (uses, entry.name))
        for module in entry.imports:
            self.imports[module] = self.imports.get(module, 0) + 1
        self.largest = sorted([*self.largest, (entry.size, entry.name)], reverse=True)[:TOP]
        digest = hashlib.sha256(entry.model_dump_json().encode()).digest()
        self.checksum = (self.checksum + int.from_bytes(digest[:6])) % 2**48


class Parser(Actor):
    @handler
    def parse(self, document: Document) -> None:
        text = document.data.decode(errors="replace")
        imports = _IMPORT.findall(text) if document.name.endswith(".py") else []
        entry = Entry(
            name=document.name,
            size=document.size,
            lines=len(document.data.splitlines()),
            words=Counter(_WORD.findall(text.lower())),
            imports=sorted({plain or source for plain, source in imports}),
        )
        self.ctx.ref("ranker").send(Ranker.rank, entry)


class Ranker(Actor):
    def __init__(self, keep: int) -> None:
        self.keep = keep

    @handler
    def rank(self, entry: Entry) -> None:
        """Keep the words that say most about a file."""
        telling = Counter({word: uses for word, uses in entry.words.items() if word not in _DULL})
        entry.words = dict(telling.most_common(self.keep))
        self.ctx.ref("index").send(Index.add, entry)


class Index(Actor):
    state: Catalogue

    @handler(batch_size=200)  # the state is stored once for each batch
    def add(self, entries: list[Entry]) -> None:
        for entry in entries:
            self.state.add(entry)

    @handler
    def catalogue(self) -> Catalogue:
        return self.state


def tree() -> Supervisor:
    # A frozen worker is replaced after one second. A death costs the file in hand one of its attempts.
    return Supervisor(
        "demo",
        [
            Child("parser", Parser, replicas=2, heartbeat_timeout_s=1, max_attempts=10),
            Child("ranker", Ranker, args={"keep": 5}, heartbeat_timeout_s=1, max_attempts=10),
            Child("index", Index, heartbeat_timeout_s=1, max_attempts=10),
        ],
        max_restarts=100,
    )
