"""The fork server: it imports what actors can share, forks actors from itself, and reports how they end.

It has one thread and no ZeroMQ context, since neither survives a fork. It outlives the supervisor
process just long enough to kill everything under it.
"""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import traceback

from ...protocols.control_frames import Preload, ToForkServer
from ..system import launch, processes
from ..system.channel import Channel
from ..worker import log_capture
from . import orphans
from .child import ForkTemplate
from .preloading import preload
from .server import Server
from .signals import Signals


def main(sock: socket.socket) -> None:
    channel: Channel[ToForkServer] = Channel(sock, ToForkServer)
    code = 1
    try:
        _serve(channel)
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        try:
            processes.kill_descendants()
        finally:
            os._exit(code)  # The user's modules may have left threads and exit hooks that would hold us up.


def _serve(channel: Channel[ToForkServer]) -> None:
    # An import may never return, and then nothing here would notice that the channel has closed.
    processes.die_with_parent(signal.SIGKILL)
    processes.become_subreaper()
    processes.set_name("bulkheads-forks")
    processes.raise_open_file_limit()
    orphans.tag_as_ours()
    faulthandler.enable()
    signals = Signals()
    _withhold_from_children(channel, launch.kept_fds())

    notes = channel.wait(None)
    if channel.closed:
        return
    first, *rest = notes
    assert isinstance(first, Preload)
    origin = ForkTemplate.here(first)
    log_capture.adopt(first.logs)
    preload(first)

    processes.die_with_parent(signal.SIGCONT)  # If we are stopped then, we must wake to clean up.
    Server(channel, origin, signals).run(rest)


def _withhold_from_children(channel: Channel[ToForkServer], fds: list[int]) -> None:
    """A copy in an actor, or in a fork made by an import, would hide our death and keep the node's lock."""

    def close() -> None:
        channel.close()
        while fds:
            os.close(fds.pop())

    os.register_at_fork(after_in_child=close)
