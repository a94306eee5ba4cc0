"""The supervisor process's hold on its fork servers: one, or during a reload one for each generation."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Iterable

import msgspec

from ..protocols import pipes
from ..protocols.errors import StartFailed
from ..protocols.specs import Child
from ..runtime import procs
from ..runtime.channel import Channel
from ..runtime.launch import launch, needs_exec
from .bridge.keeper import Bridge
from .core import Core

_MAX_FAILED_LOADS = 20


class ForkServer:
    def __init__(self, preload: pipes.Preload, lock_fd: int) -> None:
        # It holds the lock too, so no new node starts until it has killed this one's actors.
        self.process, sock = launch("bulkheads.runtime.forkserver", keep_fds=[lock_fd])
        self.channel: Channel[pipes.ForkServerNote] = Channel(sock, pipes.ForkServerNote)
        self.channel.send(preload)


class Forks:
    def __init__(
        self,
        core: Core,
        boot: pipes.Boot,
        endpoint: bytes,
        open_files: int,
        lock_fd: int,
        bridge: Bridge | None,
    ) -> None:
        self._core = core
        self._bridge = bridge
        self._preload = pipes.Preload(boot.imports, [], endpoint, open_files, logs=boot.logs)
        self._lock_fd = lock_fd
        self._failed_loads = 0
        self.servers: dict[int, ForkServer] = {}
        self._launch_current()

    @property
    def pid(self) -> int:
        return self.servers[self._core.crew.generation].process.pid

    def send(self, order: pipes.ToForkServer) -> None:
        assert not isinstance(order, pipes.Preload)
        process = self._core.crew.processes.get(order.process)
        if process and (server := self.servers.get(process.generation)):
            server.channel.send(order)

    def receive(self) -> list[pipes.ForkServerNote]:
        notes: list[pipes.ForkServerNote] = []
        for server in self.servers.values():
            server.channel.flush()
            notes += server.channel.receive()
        return notes

    def review(self) -> bool:
        """Replace, start and end fork servers as the core needs. True if one was lost."""
        core, crew, lost = self._core, self._core.crew, []
        for generation, server in self.servers.items():
            if server.channel.closed or generation in crew.stuck:
                lost.append(generation)
        for generation in lost:
            self._lose(generation)
        if (reload := core.reloader.current) or len(self.servers) > 1:
            needed = core.reloader.generations
            for generation in self.servers.keys() - needed:
                self._end(generation)
            if reload and reload.generation in needed - self.servers.keys() and not reload.decided:
                self._launch(reload.generation, reload.children)
            if crew.generation in self.servers:
                core.facts["fork_server_pid"] = self.pid
        return bool(lost)

    def close(self) -> None:
        for generation in list(self.servers):
            self._end(generation, patience_s=0.5 if self._core.crew.loaded else 0)

    def _lose(self, generation: int) -> None:
        core, crew = self._core, self._core.crew
        if is_current := generation == crew.generation:
            self._failed_loads = 0 if crew.loaded else self._failed_loads + 1 + (generation in crew.stuck)
            if self._failed_loads > _MAX_FAILED_LOADS:
                raise StartFailed("The fork server dies as it starts. Its stderr says why.")
        ending = procs.describe_exit(self._end(generation))
        if core.reloader.current and generation == core.reloader.current.generation:
            core.reloader.abandon(f"the process that imports the code ended with {ending}. See its stderr.")
        crew.lose_fork_server(generation)
        core.roster.obey()
        core.reloader.advance()
        if is_current and generation == crew.generation and core.roster.ended is None:
            self._launch_current()

    def _launch_current(self) -> None:
        # If importing kills it, let each actor import for itself, and so report the cause as its own.
        specs = [box.spec for box in self._core.office.boxes.values()] if self._failed_loads < 2 else []
        self._launch(self._core.crew.generation, specs)
        self._core.facts["fork_server_pid"] = self.pid

    def _launch(self, generation: int, specs: Iterable[Child]) -> None:
        paths = dict.fromkeys(spec._actor_path for spec in specs if not needs_exec(spec))
        preload = msgspec.structs.replace(self._preload, modules=list(paths), generation=generation)
        self.servers[generation] = ForkServer(preload, self._lock_fd)

    def _end(self, generation: int, patience_s: float = 0) -> int:
        """Return once it and all that it made are dead. They come to us, as the subreaper."""
        server = self.servers.pop(generation)
        server.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(patience_s)
        server.process.kill()
        code = server.process.wait()
        others = [other.process for other in (*self.servers.values(), self._bridge) if other]
        procs.kill_descendants(spare=[other.pid for other in others if other.returncode is None])
        return code
