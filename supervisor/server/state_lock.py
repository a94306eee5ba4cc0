"""Take a state directory for one supervisor process, and leave it tidy."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from ...protocols.errors import StartFailed
from ...runtime.system import processes, statedir
from ...runtime.system.files import Lock, identity_of

RUN_VARIABLE = "BULKHEADS_RUN"
"""Marks every descendant of one supervisor process, for when nothing is left that could reap them."""

_LOCK_WAIT_S = 10.0
_LOCK_BYTES = 80


def hold_directory(state_dir: Path) -> Lock:
    """For the host. A node that is leaving has no address, and is waited for."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    while (lock := Lock.take(state_dir)) is None:
        if (address := statedir.live_address(state_dir)) or time.monotonic() > deadline:
            raise _taken(state_dir, f" (pid {address.host_pid})" if address else "")
        time.sleep(0.005)
    # What a node that was killed left here. In a copy of a directory, the address is the original's.
    if (address := statedir.read_address(state_dir)) and address.directory == identity_of(state_dir):
        remove_sockets(statedir.socket_of(address.endpoint).parent)
    for folder in state_dir.glob("bulkheads-" + "[0-9a-f]" * 12):
        remove_sockets(folder)
    (state_dir / statedir.ADDRESS_FILE).unlink(missing_ok=True)
    return lock


def _taken(state_dir: Path, owner: str = "") -> StartFailed:
    return StartFailed(
        f"A node is already running in {state_dir}{owner}. "
        "Stop it, choose another state directory, or from Python attach with connect(state_dir)."
    )


def take_lock(state_dir: Path, *, kills: bool = True) -> int:
    """Wait for what is left of an earlier run to die, and return the descriptor that holds the lock.

    The file has the mark of that run's processes. It counts only in the directory in which it was written.
    """
    deadline, here = time.monotonic() + _LOCK_WAIT_S, "{}:{}".format(*identity_of(state_dir) or (0, 0))
    while (fd := statedir.try_lock(state_dir)) is None:
        if time.monotonic() > deadline:
            raise _taken(state_dir)
        time.sleep(0.005)
    token, _, there = os.pread(fd, _LOCK_BYTES, 0).decode(errors="replace").strip().partition(" ")
    if kills and token and there == here:
        processes.kill_marked(RUN_VARIABLE, token)
    with contextlib.suppress(OSError):  # the disk may be full
        os.pwrite(fd, f"{os.environ.get(RUN_VARIABLE, '')} {here}".ljust(_LOCK_BYTES).encode(), 0)
    return fd


def release_lock(fd: int) -> None:
    """Say that no descendant is left."""
    with contextlib.suppress(OSError):
        os.pwrite(fd, b" " * _LOCK_BYTES, 0)
    os.close(fd)


def new_endpoint(socket_dir: Path) -> bytes:
    """A path that no earlier run had, since a socket would hand its old frames to whoever binds one."""
    make_socket_dir(socket_dir)
    for stale in socket_dir.glob("*.sock"):
        stale.unlink(missing_ok=True)
    return statedir.IPC + os.fsencode(socket_dir / f"{os.urandom(4).hex()}.sock")


def make_socket_dir(socket_dir: Path) -> None:
    socket_dir.mkdir(mode=0o700, exist_ok=True)
    if (found := socket_dir.lstat()).st_uid != os.geteuid() or found.st_mode & 0o077:
        raise StartFailed(f"{socket_dir} is open to other users. Remove it, and start again.")


def remove_sockets(socket_dir: Path) -> None:
    """Only sockets, slots and an empty directory go, since the path may have been read from a file."""
    if socket_dir.name.startswith("bulkheads-"):
        with contextlib.suppress(OSError):
            for path in socket_dir.iterdir():
                if path.is_socket() or (path.suffix == statedir.SLOT_SUFFIX and path.stem.isdecimal()):
                    path.unlink()
            socket_dir.rmdir()


def clean_up(state_dir: Path, socket_dir: Path, node_id: str, *, temporary: bool) -> None:
    with contextlib.suppress(OSError):
        statedir.remove_address(state_dir, node_id)
    remove_sockets(socket_dir)
    if temporary:
        shutil.rmtree(state_dir, ignore_errors=True)
