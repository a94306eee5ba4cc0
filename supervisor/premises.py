"""Take a state directory for one supervisor process, and leave it tidy."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from pathlib import Path

from ..protocols.errors import StartFailed
from ..runtime import procs, statedir

RUN_VARIABLE = "BULKHEADS_RUN"
"""Marks every descendant of one supervisor process, for when nothing is left that could reap them."""

_LOCK_WAIT_S = 10.0


def take_lock(state_dir: Path, node_id: str) -> int:
    """Wait for what is left of an earlier run to die, and return the descriptor that holds the lock."""
    deadline = time.monotonic() + _LOCK_WAIT_S
    while True:
        address = statedir.read_address(state_dir)
        # A node holds no lock while its supervisor process is being replaced, so its host decides.
        is_taken = address is not None and address.node_id != node_id and address.host_is_alive
        if not is_taken and (fd := statedir.try_lock(state_dir)) is not None:
            break
        if is_taken or time.monotonic() > deadline:
            owner = f" (pid {address.host_pid})" if address and is_taken else ""
            raise StartFailed(
                f"A node is already running in {state_dir}{owner}. "
                "Stop it, choose another state directory, or from Python attach with connect(state_dir)."
            )
        time.sleep(0.005)
    if token := os.pread(fd, 64, 0).decode(errors="replace").strip():
        procs.kill_marked(RUN_VARIABLE, token)
    with contextlib.suppress(OSError):  # the disk may be full
        os.pwrite(fd, os.environ.get(RUN_VARIABLE, "").ljust(64).encode(), 0)
    if address and address.node_id != node_id:
        remove_sockets(Path(os.fsdecode(address.endpoint.removeprefix(b"ipc://"))).parent)
    return fd


def release_lock(fd: int) -> None:
    """Say that no descendant is left."""
    with contextlib.suppress(OSError):
        os.pwrite(fd, b" " * 64, 0)
    os.close(fd)


def new_endpoint(socket_dir: Path) -> bytes:
    """A path that no earlier run had, since a socket would hand its old frames to whoever binds one."""
    socket_dir.mkdir(mode=0o700, exist_ok=True)
    if (found := socket_dir.lstat()).st_uid != os.geteuid() or found.st_mode & 0o077:
        raise StartFailed(f"{socket_dir} is open to other users. Remove it, and start again.")
    for stale in socket_dir.glob("*.sock"):
        stale.unlink(missing_ok=True)
    return b"ipc://" + os.fsencode(socket_dir / f"{os.urandom(4).hex()}.sock")


def remove_sockets(socket_dir: Path) -> None:
    """Only sockets and an empty directory go, since the path may have been read from a file."""
    if socket_dir.name.startswith("bulkheads-"):
        with contextlib.suppress(OSError):
            for path in socket_dir.glob("*.sock"):
                if path.is_socket():
                    path.unlink()
            socket_dir.rmdir()


def vacate(state_dir: Path, socket_dir: Path, node_id: str, *, temporary: bool) -> None:
    with contextlib.suppress(OSError):
        statedir.remove_address(state_dir, node_id)
    remove_sockets(socket_dir)
    if temporary:
        shutil.rmtree(state_dir, ignore_errors=True)
