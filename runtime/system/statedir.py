"""A state directory: its locks, and the address at which its node listens.

A node's host locks the directory itself, for as long as the node is meant to run. Its supervisor process and
fork servers lock the file `lock`, until all their descendants are dead.
"""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

import msgspec
import zmq

from ...protocols import addresses
from ...protocols.envelope import derived_id
from . import processes
from .files import Lock, identity_of

ADDRESS_FILE = "node.json"
LOCK_FILE = "lock"
TASKS_FOLDER = "tasks"
"""In an agent's workspace. It has a folder for each message, named by its id."""
SLOT_SUFFIX = ".slot"
IPC = b"ipc://"


class Address(msgspec.Struct):
    node_id: str
    """New at each `start`, and kept when the supervisor process is replaced."""
    endpoint: bytes
    directory: tuple[int, int] | None
    """The identity of the one that it was written in, which a copy does not have."""
    host_pid: int
    supervisor_pid: int
    max_handles: int
    pid_namespace: tuple[int, int] | None = msgspec.field(default_factory=processes.pid_namespace)

    def endpoint_from(self, state_dir: Path) -> bytes:
        """Another container may have the directory under another path."""
        near = state_dir.joinpath(*socket_of(self.endpoint).parts[-2:])
        is_usable = is_fit_for_socket(near) and near.parent.is_dir()
        return IPC + os.fsencode(near) if is_usable else self.endpoint


def socket_of(endpoint: bytes) -> Path:
    return Path(os.fsdecode(endpoint.removeprefix(IPC)))


def is_fit_for_socket(path: Path) -> bool:
    """A socket's path is short, and ZeroMQ takes it as text."""
    return str(path).isascii() and str(path).isprintable() and len(str(path)) < zmq.IPC_PATH_MAX_LEN


def has_host(state_dir: Path) -> bool:
    try:
        lock = Lock.take(state_dir, shared=True)
    except (FileNotFoundError, NotADirectoryError):
        return False
    if lock:
        lock.release()
    return lock is None


def live_address(state_dir: Path) -> Address | None:
    address = read_address(state_dir)
    return (
        address if address and address.directory == identity_of(state_dir) and has_host(state_dir) else None
    )


def shares_pids(state_dir: Path) -> bool:
    """False if its node is in another container, so that its pids mean other processes here."""
    address = read_address(state_dir)
    return address is None or address.pid_namespace == processes.pid_namespace()


def take_slot(endpoint: bytes, count: int) -> Lock | None:
    """A handle's right to connect. ZeroMQ aborts a process that is connected to with no descriptor left."""
    folder = socket_of(endpoint).parent
    slots = (
        Lock.take(folder / f"{number}{SLOT_SUFFIX}", os.O_RDONLY | os.O_CREAT) for number in range(count)
    )
    return next(filter(None, slots), None)


def workspace_of(state_dir: bytes, name: str) -> Path:
    folder = Path(os.fsdecode(state_dir), "workspaces", addresses.child_of(name))
    return folder if addresses.key_of(name) is None else folder / derived_id(name)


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
