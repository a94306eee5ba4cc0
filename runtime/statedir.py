"""A state directory: its lock, and the address at which its node listens."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

import msgspec

from ..protocols import addresses
from ..protocols.envelope import keyed_id
from . import procs

ADDRESS_FILE = "node.json"
LOCK_FILE = "lock"


class Address(msgspec.Struct):
    node_id: str
    """New at each `start`, and kept when the supervisor process is replaced."""
    endpoint: bytes
    host_pid: int
    host_started: float | None
    supervisor_pid: int

    @property
    def host_is_alive(self) -> bool:
        started = procs.start_time(self.host_pid)
        return started is not None and started == self.host_started


def workspace_of(state_dir: bytes, name: str) -> Path:
    folder = Path(os.fsdecode(state_dir), "workspaces", addresses.child_of(name))
    return folder if addresses.key_of(name) is None else folder / keyed_id(name)


def read_address(state_dir: Path) -> Address | None:
    try:
        return msgspec.json.decode((state_dir / ADDRESS_FILE).read_bytes(), type=Address)
    except (FileNotFoundError, NotADirectoryError, msgspec.DecodeError):
        return None


def write_address(state_dir: Path, address: Address) -> None:
    data, draft = msgspec.json.encode(address).ljust(512), state_dir / f"{ADDRESS_FILE}.new"
    try:
        _overwrite(draft, data)
        draft.replace(state_dir / ADDRESS_FILE)
    except OSError:
        _overwrite(state_dir / ADDRESS_FILE, data)  # on a full disk, the old file's block is still ours


def _overwrite(path: Path, data: bytes) -> None:
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)


def remove_address(state_dir: Path, node_id: str) -> None:
    if (address := read_address(state_dir)) and address.node_id == node_id:
        (state_dir / ADDRESS_FILE).unlink(missing_ok=True)


def try_lock(state_dir: Path) -> int | None:
    """The descriptor that holds the directory's lock, or None if another node's processes hold it."""
    fd = os.open(state_dir / LOCK_FILE, os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(fd)
        return None
    return fd
