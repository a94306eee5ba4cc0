"""The files of one conversation: tool results too large for its context, and its `todo.md`."""

from __future__ import annotations

import contextlib
import logging
import re
import shutil
from collections.abc import Callable
from pathlib import Path

from ...runtime.system.statedir import TASKS_FOLDER
from ..text import BYTES_PER_TOKEN, count_tokens, digest
from .definition import ToolError

log = logging.getLogger("bulkheads.agents")

KEPT = "conversation"
"""The folder of a kept conversation, which may point to its files for as long as it lasts."""
MAX_FOLDERS = 200
MAX_FOLDER_BYTES = 64 * 2**20
MAX_TODO_CHARS = 8_000
_PREVIEW_CHARS = 1_000
_RESULT_FILE = re.compile(r"result-[0-9a-f]{16}\.txt")


class Workspace:
    """The docstrings of `read_result` and `write_todo` are for the model."""

    def __init__(self, workspace: Callable[[], Path], name: str, max_result_tokens: int | None) -> None:
        self._workspace = workspace
        self._name = name
        self._max_tokens = max_result_tokens

    def put_away(self, text: str) -> str:
        """The text if it is small enough, and otherwise its beginning and where the whole is."""
        if self._max_tokens is None or count_tokens(text) <= self._max_tokens:
            return text
        data, preview = text.encode(), text[: min(_PREVIEW_CHARS, self._max_tokens)]
        too_many = f"This result has {len(text):,} characters, too many to show."
        try:
            path = self._write(f"result-{digest(text)}.txt", data[:MAX_FOLDER_BYTES])
        except OSError as error:  # to fail here would run the tool again
            log.warning("A large tool result was cut short, since the workspace cannot be written: %s", error)
            return f"{too_many} It could not be saved ({error.strerror}). It begins:\n{preview}"
        kept = "It is" if len(data) <= MAX_FOLDER_BYTES else f"Its first {MAX_FOLDER_BYTES:,} bytes are"
        return (
            f"{too_many} {kept} in the file {path}\n"
            f'Read on with read_result(file="{path.name}", offset=...). It begins:\n{preview}'
        )

    def read_result(self, file: str, offset: int = 0) -> str:
        """Only for when a tool's result says that it was too large to show, and names a `file` to read on in.

        It can read no other file, so never make up a name. `offset` counts characters.
        """
        name = file.rpartition("/")[2]
        if not _RESULT_FILE.fullmatch(name):
            raise ToolError("That is not the name of a saved result, and this tool reads nothing else.")
        try:
            text = (self._folder() / name).read_bytes().decode(errors="ignore")
        except FileNotFoundError:
            raise ToolError("That result is no longer kept. Call its tool again.") from None
        offset, size = max(offset, 0), (self._max_tokens or 0) * BYTES_PER_TOKEN
        part = text[offset : offset + size].encode()[:size].decode(errors="ignore")
        end = offset + len(part)
        return f"{part}\n[{f'More follows at offset {end}.' if end < len(text) else 'End of the result.'}]"

    def write_todo(self, text: str) -> str:
        """Replace todo.md, your plan as a Markdown checklist. It is shown to you after every step."""
        if len(text) > MAX_TODO_CHARS:
            raise ToolError(f"todo.md may have {MAX_TODO_CHARS:,} characters. Shorten it.")
        self._write("todo.md", text.encode())
        return "Saved."

    def _folder(self) -> Path:
        return self._workspace() / TASKS_FOLDER / self._name

    def _write(self, name: str, data: bytes) -> Path:
        folder = self._folder()
        is_new = not folder.exists()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with contextlib.suppress(FileNotFoundError):  # a replica is pruning too
            if is_new:
                tasks = [task for task in _newest_first(folder.parent, "*") if task.name != KEPT]
                for old in tasks[MAX_FOLDERS:]:
                    shutil.rmtree(old, ignore_errors=True)
            used = len(data)
            for old in _newest_first(folder, "result-*.txt"):
                if (used := used + old.stat().st_size) > MAX_FOLDER_BYTES:
                    old.unlink()
        (folder / name).write_bytes(data)
        return folder / name


def _newest_first(folder: Path, pattern: str) -> list[Path]:
    return sorted(folder.glob(pattern), key=lambda path: path.stat().st_mtime_ns, reverse=True)
