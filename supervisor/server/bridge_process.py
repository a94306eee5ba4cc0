"""The supervisor process's hold on its bridge: it is started again if it dies, and killed if it hangs."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import subprocess
from functools import partial

from ...protocols import cluster_frames, control_frames
from ...protocols.errors import StartFailed
from ...protocols.frames import Frame
from ...protocols.policies import doubled
from ...runtime.system import processes
from ...runtime.system.channel import Channel
from ...runtime.system.launch import launch
from ..cluster import ClusterMember
from ..core import Core
from ..core.core import JoinCluster

_LEAST_SILENCE_S = 10.0
_MAX_PAUSE_S = 5.0


def cluster_joiner(boot: control_frames.Boot) -> JoinCluster | None:
    if (cluster := boot.settings.cluster) is None:
        return None
    place = repr((socket.gethostname(), boot.state_dir, os.stat(boot.state_dir).st_ino))
    home = hashlib.blake2b(place.encode(), digest_size=8).hexdigest()
    return partial(
        ClusterMember, cluster, cluster_frames.NodeInfo(cluster.node, boot.node_id, home, cluster.timeout_s)
    )


class BridgeProcess:
    def __init__(self, core: Core, member: ClusterMember) -> None:
        self._core = core
        self._member = member
        self._silence_s = max(_LEAST_SILENCE_S, 2 * self._member.cluster.timeout_s)
        self._failures = 0
        self._start_at: float | None = None
        self._launch()

    def _launch(self) -> None:
        member = self._member
        self.process, sock = launch("bulkheads.supervisor.bridge.main")
        self.channel: Channel[cluster_frames.FromBridge] = Channel(sock, cluster_frames.FromBridge)
        self.channel.send(cluster_frames.Join(member.cluster, member.node_info(), member.has_joined))
        self._heard_at, self._start_at = self._core.tick.now, None
        self._core.facts["bridge_pid"] = self.process.pid

    def await_first_word(self) -> None:
        """So that a node starts knowing the others, and not at all under a name that is in use."""
        self._member.hear(news := self.channel.wait(self._member.cluster.timeout_s + _LEAST_SILENCE_S))
        for note in news:
            if isinstance(note, cluster_frames.Disconnected) and note.cause == "name_taken":
                self._end()
                raise StartFailed(note.why)

    def send(self, note: Frame) -> None:
        if not self.channel.closed:
            self.channel.send(note)

    def receive(self) -> None:
        if not self.channel.closed:
            self.channel.flush()
            if news := self.channel.receive():
                self._member.hear(news)
                self._heard_at = self._core.tick.now

    def review(self) -> None:
        now = self._core.tick.now
        if self._start_at is not None:
            if now >= self._start_at and not self._core.tree.ending:
                self._launch()
        elif self.channel.closed or now - self._heard_at > self._silence_s:
            is_hung, ending = not self.channel.closed, processes.describe_exit(self._end(0.1))
            why = f"The bridge to NATS {'hung' if is_hung else f'ended with {ending}'}, and is started again."
            self._failures = 1 if self._member.session else self._failures + 1
            self._start_at = now + doubled(0.05, self._failures, _MAX_PAUSE_S)
            self._member.hear([cluster_frames.Disconnected(why, "bridge")])

    def close(self, *, for_good: bool) -> None:
        self.send(cluster_frames.Leave(for_good))
        self.channel.finish(1)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(2)
        self._end()

    def _end(self, patience_s: float = 0) -> int:
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience_s)
        self.process.kill()
        self._core.facts["bridge_pid"] = None
        return self.process.wait()
