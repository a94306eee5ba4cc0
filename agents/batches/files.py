"""A turn's request and its result are files in its agent's workspace, so they go if that key is erased."""

import contextlib
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import msgspec

from bulkheads import Context

from ...runtime.system.files import sync_path
from ..conversation.messages import ModelReply

_KEEP_S = 30 * 86_400
"""For those whose message was cancelled."""


@dataclass
class BatchedTurn:
    ticket: str
    folder: str
    """From the state directory."""
    size: int


@dataclass
class BatchResult:
    """With no reply and no `reason`, the turn may be tried again."""

    reply: ModelReply | None = None
    error: str = ""
    reason: str = ""


class TurnFiles:
    def __init__(self, ctx: Context) -> None:
        self._ctx, self._root = ctx, Path(os.fsdecode(ctx._state_dir))

    def _path(self, turn: BatchedTurn, part: str) -> Path:
        return self._root / turn.folder / f"{turn.ticket}.{part}"

    def turn(self, ticket: str, size: int = 0) -> BatchedTurn:
        return BatchedTurn(ticket, str(self._ctx._workspace_path.relative_to(self._root) / "batches"), size)

    def put_request(self, ticket: str, body: bytes) -> BatchedTurn:
        (folder := self._ctx.workspace / "batches").mkdir(mode=0o700, exist_ok=True)
        if ticket.startswith("00"):  # now and then, since there may be thousands
            for path in folder.iterdir():
                with contextlib.suppress(FileNotFoundError):
                    if time.time() - path.stat().st_mtime > _KEEP_S:
                        path.unlink()
        _write([(self._path(turn := self.turn(ticket, len(body)), "request"), body)])
        return turn

    def request(self, turn: BatchedTurn) -> bytes | None:
        return _read(self._path(turn, "request"))

    def put_results(self, results: Iterable[tuple[BatchedTurn, BatchResult]]) -> None:
        """The first result for a turn stands."""
        paths = ((turn, self._path(turn, "result"), result) for turn, result in results)
        _write(
            (path, msgspec.json.encode(result))
            for turn, path, result in paths
            if self._path(turn, "request").exists() and not path.exists()
        )

    def result(self, ticket: str) -> BatchResult | None:
        data = _read(self._path(self.turn(ticket), "result"))
        return None if data is None else msgspec.json.decode(data, type=BatchResult)

    def remove(self, ticket: str) -> None:
        for part in ("request", "result"):
            self._path(self.turn(ticket), part).unlink(missing_ok=True)


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _write(files: Iterable[tuple[Path, bytes]]) -> None:
    """Each appears whole. One whose folder has been erased is left out."""
    drafts = {}
    for path, data in files:
        with contextlib.suppress(FileNotFoundError):
            (draft := path.with_name(f"{path.name}.part")).write_bytes(data)
            drafts[draft] = path
    for draft, path in drafts.items():
        with contextlib.suppress(FileNotFoundError):
            sync_path(draft)
            draft.replace(path)
    for folder in {path.parent for path in drafts}:
        with contextlib.suppress(FileNotFoundError):
            sync_path(folder)
