"""Removing a key from the files beside the journal, to which other processes go on writing."""

import os
import shutil
from pathlib import Path

from ....protocols import addresses
from ....protocols.records import LogEntry
from ....runtime.client import spool
from ....runtime.logs import reader, writer
from ....runtime.system.files import sync_path
from ....runtime.system.statedir import TASKS_FOLDER, workspace_of
from .reach import Owner, Reach


def erase(state_dir: Path, owner: Owner, reach: Reach) -> bool:
    """False if it had no workspace."""
    root = os.fsencode(state_dir)
    folders = [workspace_of(root, name) for name in (owner.address, *owner.helpers, *reach.left_helpers)]
    for actor, handled in reach.elsewhere.items():
        folders += [workspace_of(root, actor) / TASKS_FOLDER / message_id for message_id, _, _ in handled]
    # An unknown recipient's name, or a sandbox's id, is any text.
    folders = [
        f
        for f in folders
        if os.path.lexists(f) and f.parent.resolve().is_relative_to(state_dir / "workspaces")
    ]
    for folder in folders:
        _remove(folder)
    _blank_logs(state_dir, owner, reach)
    for damaged in (state_dir / spool.FOLDER).glob(f"*{spool.DAMAGED_SUFFIX}"):
        if owner.address.encode() in damaged.read_bytes():
            damaged.unlink()
    return bool(folders)


def _remove(folder: Path) -> None:
    if folder.is_symlink():
        folder.unlink()
    else:
        folder.chmod(0o700)
        for parent, inner, _ in os.walk(folder):  # tools such as Go's leave folders that cannot be written
            for path in (Path(parent, name) for name in inner):
                if not path.is_symlink():
                    path.chmod(0o700)
        shutil.rmtree(folder)
    sync_path(folder.parent)


def _blank_logs(state_dir: Path, owner: Owner, reach: Reach) -> None:
    """In place, since the files are appended to without a lock."""
    label, child = writer.short_name(owner.address), addresses.child_of(owner.address)

    def is_own(entry: LogEntry) -> bool:
        if entry.actor == label or owner.is_named(entry.actor):
            return True
        if entry.actor == child and entry.message_id is None:  # what a shared process prints names no key
            return True
        return reach.is_about(entry.actor, entry.message_id, entry.at)

    for path in (state_dir / writer.DIRECTORY).glob("*.jsonl"):
        try:
            file = path.open("r+b")
        except FileNotFoundError:  # rotated away just now
            continue
        with file:
            end = 0
            for line in file.read().splitlines(keepends=True):
                entry, start, end = reader.decode(line), end, end + len(line)
                if line.endswith(b"\n") and line.strip() and (entry is None or is_own(entry)):
                    os.pwrite(file.fileno(), b" " * (len(line) - 1), start)
            os.fsync(file.fileno())


def blank_spools(state_dir: Path, marks: dict[str, int]) -> None:
    """A handle may keep sends long after they are stored."""
    for path in (state_dir / spool.FOLDER).glob(f"*{spool.SUFFIX}"):
        spool.blank(path, marks.get(spool.origin_of(path.name) + spool.STORED_MARK, 0))
