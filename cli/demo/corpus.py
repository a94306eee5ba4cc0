"""Choosing and reading the files. They are read once, so both runs get the same input whatever changes."""

from __future__ import annotations

import os
import stat
import sysconfig
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from .pipeline import Document

MAX_FILES = 3000
MAX_BYTES = 16 * 2**20
MAX_FILE_BYTES = 512 * 2**10
MAX_ENTRIES = 50_000

_SNIFF_BYTES = 4096
_NOT_SOURCES = frozenset({"__pycache__", "node_modules", "site-packages", "dist-packages"})
_STDLIB_TESTS = frozenset({"test", "tests", "idle_test"})


@dataclass
class Corpus:
    folder: Path
    documents: list[Document] = field(default_factory=list)
    skipped: int = 0
    """Links, special files, and what could not be read."""
    shortened: int = 0
    is_cut: bool = False

    def caveats(self) -> Iterator[str]:
        if self.is_cut:
            yield f"The input was cut at {len(self.documents):,} files, to keep the demo short."
        if self.shortened:
            yield f"Files read only as far as {MAX_FILE_BYTES // 2**10} KiB: {self.shortened:,}."
        if self.skipped:
            yield f"Links, special files and unreadable entries skipped: {self.skipped:,}."


def gather(folder: Path | None) -> Corpus:
    """The files of a folder, shallowest first. None stands for the standard library's sources."""
    corpus = Corpus(folder or Path(sysconfig.get_path("stdlib")))
    total = 0
    for path in _walk(corpus, _NOT_SOURCES if folder else _NOT_SOURCES | _STDLIB_TESTS):
        if folder is None and path.suffix != ".py":
            continue
        if len(corpus.documents) >= MAX_FILES or total >= MAX_BYTES:
            corpus.is_cut = True
            break
        try:
            size, data = _read(path)
        except OSError:
            corpus.skipped += 1
            continue
        name = os.fsencode(path.relative_to(corpus.folder)).decode(errors="backslashreplace")
        corpus.documents.append(Document(name=name, size=size, data=data))
        corpus.shortened += len(data) == MAX_FILE_BYTES < size
        total += len(data)
    return corpus


def _walk(corpus: Corpus, ignored: frozenset[str]) -> Iterator[Path]:
    folders, seen = deque([corpus.folder]), 0
    while folders and not corpus.is_cut:
        files, subfolders = list[str](), list[str]()
        try:
            with os.scandir(folders.popleft()) as entries:
                for entry in entries:
                    if (seen := seen + 1) > MAX_ENTRIES:
                        corpus.is_cut = True
                        break
                    if entry.is_file(follow_symlinks=False):
                        files.append(entry.path)
                    elif not entry.is_dir(follow_symlinks=False):
                        corpus.skipped += 1
                    elif not (entry.name.startswith(".") or entry.name in ignored):
                        subfolders.append(entry.path)
        except OSError:
            corpus.skipped += 1
        folders.extend(map(Path, sorted(subfolders)))
        yield from map(Path, sorted(files))


def _read(path: Path) -> tuple[int, bytes]:
    """The file's size and its text. A binary file has none."""
    # It may have become a FIFO or a link since it was listed.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
        facts = os.fstat(file.fileno())
        if not stat.S_ISREG(facts.st_mode):
            raise OSError(f"{path} is not a regular file")
        head = file.read(_SNIFF_BYTES) or b""
        if b"\0" in head:
            return facts.st_size, b""
        return facts.st_size, head + (file.read(MAX_FILE_BYTES - len(head)) or b"")
