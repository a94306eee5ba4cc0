"""A sender in a process of its own, which is killed as it sends."""

from __future__ import annotations

import os
import socket
import sys
import time

import bulkheads

from ...runtime.system.launch import launch
from .actors import ChaosSink

_SENDS = 2000


def kill_one(node: bulkheads.Node, name: str, share: float, patience_s: float) -> int:
    """Kill it once `share` of its sends have returned. Returns how many had, in the end."""
    process, sock = launch(__name__)
    with sock, sock.makefile("rb") as returned:
        try:
            sock.settimeout(patience_s)
            sock.sendall(name.encode() + b"\0" + os.fsencode(node.state_dir))
            sock.shutdown(socket.SHUT_WR)
            count = len(returned.read(1 + int(share * (_SENDS - 1))))
        except TimeoutError:
            raise bulkheads.CallTimeout(f"A sender could not send for {patience_s:g} s.") from None
        finally:
            process.kill()
            process.wait()
        return count + len(returned.read())


def main(sock: socket.socket) -> None:
    name, _, state_dir = sock.makefile("rb").read().partition(b"\0")
    sink = bulkheads.connect(os.fsdecode(state_dir)).ref("sink")
    for number in range(_SENDS):
        sink.send(ChaosSink.record_for, (name.decode(), number))
        sock.send(b".")
    time.sleep(60)  # for the kill, or if the command has died, for nothing
    sys.exit(1)
