"""The supervisor process's hold on its fork server."""

from __future__ import annotations

import contextlib
import subprocess

from ..protocols.pipes import FromForkServer, Preload
from ..runtime import procs
from ..runtime.channel import Channel
from ..runtime.launch import launch


class ForkServer:
    def __init__(self, preload: Preload, lock_fd: int) -> None:
        # It holds the lock too, so no new node starts until it has killed this one's actors.
        self._process, sock = launch("bulkheads.runtime.forkserver", keep_fds=[lock_fd])
        self.pid = self._process.pid
        self.channel: Channel[FromForkServer] = Channel(sock, FromForkServer)
        self.channel.send(preload)

    def end(self, patience_s: float = 0) -> None:
        """Return once it and all that it made are dead. They come to us, as the subreaper."""
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(patience_s)
        self._process.kill()
        self._process.wait()
        procs.kill_descendants()
