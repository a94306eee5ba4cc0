"""The supervisor process's hold on its fork servers: one, or during a reload one for each generation.

A generation that has children with the start method "fork" has a second one for them, since no other child
may inherit what their modules make. Once both are up, they live and die together.
"""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
from collections.abc import Iterable
from typing import Any

import msgspec

from ...protocols import control_frames
from ...protocols.errors import StartFailed
from ...protocols.specs import Child
from ...runtime.system import processes
from ...runtime.system.channel import Channel
from ...runtime.system.launch import launch, needs_exec, shares_user_code
from ..core import Core
from ..host.releases import next_release
from .bridge_process import BridgeProcess

_MAX_FAILED_LOADS = 20
_TRIES_WITH_USER_CODE = 2


class ForkServer:
    def __init__(self, preload: control_frames.Preload, lock_fd: int, cwd: bytes) -> None:
        # It holds the lock too, so no new node starts until it has killed this one's actors.
        self.process, sock = launch(
            "bulkheads.runtime.forkserver", keep_fds=[lock_fd], cwd=cwd if os.path.isdir(cwd) else "/"
        )
        self.channel: Channel[control_frames.ForkServerNote] = Channel(sock, control_frames.ForkServerNote)
        self.channel.send(preload)


class UserCodeServer(ForkServer):
    """Its imports may hang or kill it, so its orders are held until they are done."""

    def __init__(self, preload: control_frames.Preload, lock_fd: int, cwd: bytes, failed_loads: int) -> None:
        super().__init__(preload, lock_fd, cwd)
        self.preload = preload
        self.failed_loads = failed_loads
        self.is_loaded = False
        self.in_flight: list[control_frames.Fork | control_frames.Signal] = []


class ForkServers:
    def __init__(
        self,
        core: Core,
        boot: control_frames.Boot,
        endpoint: bytes,
        open_files: int,
        lock_fd: int,
        bridge: BridgeProcess | None,
    ) -> None:
        self._core = core
        self._bridge = bridge
        self._preload = control_frames.Preload(boot.release.imports, [], endpoint, open_files, logs=boot.logs)
        self._releases = {core.process_table.generation: boot.release}
        self._lock_fd = lock_fd
        self._failed_loads = 0
        self.servers: dict[int, ForkServer] = {}
        self._user_code_servers: dict[int, UserCodeServer] = {}
        self._notes: list[control_frames.ForkServerNote] = []
        self._half_loaded: set[int] = set()
        """The reloads whose first fork server is up, and whose second is not."""
        self._launch_current()

    @property
    def channels(self) -> list[Channel[Any]]:
        return [server.channel for server in self._all_servers()]

    @property
    def has_notes(self) -> bool:
        """Whether `receive` has something that no channel will announce."""
        return bool(self._notes)

    @property
    def pid(self) -> int:
        return self.servers[self._core.process_table.generation].process.pid

    @property
    def release(self) -> control_frames.Release:
        """Of the code that new processes run."""
        return self._releases[self._core.process_table.generation]

    def send(self, order: control_frames.ToForkServer) -> None:
        assert not isinstance(order, control_frames.Preload)
        process = self._core.messages.processes.get(order.process)
        if process and (server := self.servers.get(process.generation)):
            if shares_user_code(process.spec):
                self._send_for_user_code(order, process.generation, process.spec)
            else:
                server.channel.send(order)

    def receive(self) -> list[control_frames.ForkServerNote]:
        notes, self._notes = self._notes, []
        for server in self.servers.values():
            server.channel.flush()
            for note in server.channel.receive():
                if isinstance(note, control_frames.Loaded) and self._is_reloading_user_code(note.generation):
                    self._half_loaded.add(note.generation)
                else:
                    notes.append(note)
        for second in self._user_code_servers.values():
            second.channel.flush()
            for note in second.channel.receive():
                if isinstance(note, control_frames.Loaded):
                    second.is_loaded = True
                    if note.generation in self._half_loaded:
                        self._half_loaded.remove(note.generation)
                        notes.append(note)
                    while second.in_flight:
                        second.channel.send(second.in_flight.pop(0))
                else:
                    notes.append(note)
        return notes

    def review(self) -> bool:
        """Replace, start and end fork servers as the core needs. True if one was lost."""
        core, process_table, lost = self._core, self._core.process_table, []
        for generation, server in self.servers.items():
            second = self._user_code_servers.get(generation)
            if server.channel.closed or generation in process_table.stuck:
                lost.append(generation)
            elif second and second.channel.closed:
                if second.is_loaded or second.failed_loads > _TRIES_WITH_USER_CODE:
                    lost.append(generation)
                else:
                    self._relaunch_user_code(generation, second)
        for generation in lost:
            self._lose(generation)
        if (reload := core.reloader.current) or len(self.servers) > 1:
            needed = core.reloader.generations
            for generation in self.servers.keys() - needed:
                self._end(generation)
            if reload and reload.generation in needed - self.servers.keys() and not reload.decided:
                self._releases = {old: self._releases[old] for old in needed & self._releases.keys()}
                release = self._releases[reload.generation] = next_release(self.release)
                reload.folder = control_frames.wire_text(os.fsdecode(release.home))
                self._launch(reload.generation, reload.children)
            if process_table.generation in self.servers:
                core.facts["fork_server_pid"] = self.pid
        return bool(lost)

    def close(self) -> None:
        for generation in list(self.servers):
            self._end(generation, patience_s=0.5 if self._core.process_table.loaded else 0)

    def _all_servers(self) -> list[ForkServer]:
        return [*self.servers.values(), *self._user_code_servers.values()]

    def _is_reloading_user_code(self, generation: int) -> bool:
        second = self._user_code_servers.get(generation)
        return bool(second and not second.is_loaded and generation != self._core.process_table.generation)

    def _send_for_user_code(self, order: control_frames.ToForkServer, generation: int, spec: Child) -> None:
        if isinstance(order, control_frames.Fork) and generation not in self._user_code_servers:
            self._launch_user_code(generation, [spec, *self._listed()])
        server = self._user_code_servers.get(generation)
        if server and server.is_loaded:
            server.channel.send(order)
        elif isinstance(order, control_frames.Dump):
            self._notes.append(
                control_frames.Dumped(order.process, "", "Its module is still being imported.")
            )
        elif server and isinstance(order, control_frames.Fork | control_frames.Signal):
            server.in_flight.append(order)
            self._notes.append(control_frames.Deferred(order.process))
        elif server and isinstance(order, control_frames.Kill):
            server.in_flight = [held for held in server.in_flight if held.process != order.process]
            self._notes.append(control_frames.Exited(order.process, -signal.SIGKILL))
            if not server.in_flight:  # the import may never end
                self._stop(self._user_code_servers.pop(generation))

    def _relaunch_user_code(self, generation: int, dead: UserCodeServer) -> None:
        """If importing kills it, let each actor import for itself, and so report the cause as its own."""
        self._stop(self._user_code_servers.pop(generation))
        failed_loads = dead.failed_loads + 1
        if failed_loads >= _TRIES_WITH_USER_CODE:
            dead.preload.modules = []
        server = self._user_code_servers[generation] = UserCodeServer(
            dead.preload, self._lock_fd, self._releases[generation].cwd, failed_loads
        )
        server.in_flight = dead.in_flight

    def _lose(self, generation: int) -> None:
        core, process_table = self._core, self._core.process_table
        if is_current := generation == process_table.generation:
            self._failed_loads = (
                0 if process_table.loaded else self._failed_loads + 1 + (generation in process_table.stuck)
            )
            if self._failed_loads > _MAX_FAILED_LOADS:
                raise StartFailed("The fork server dies as it starts. Its stderr says why.")
        ending = processes.describe_exit(self._end(generation))
        if core.reloader.current and generation == core.reloader.current.generation:
            core.reloader.abandon(f"the process that imports the code ended with {ending}. See its stderr.")
        core.lose_fork_server(generation)
        core.children.apply_commands()
        core.reloader.advance()
        if is_current and generation == process_table.generation and core.children.ended is None:
            self._launch_current()

    def _launch_current(self) -> None:
        # If importing kills it, let each actor import for itself, and so report the cause as its own.
        self._launch(self._core.process_table.generation, self._listed() if self._failed_loads < 2 else [])
        self._core.facts["fork_server_pid"] = self.pid

    def _listed(self) -> list[Child]:
        return [box.spec for box in self._core.messages.mailboxes.local]

    def _launch(self, generation: int, specs: list[Child]) -> None:
        plain = [spec for spec in specs if not (needs_exec(spec) or shares_user_code(spec))]
        preload = self._preload_of(generation, plain)
        preload.timeout_s = max((spec.start_timeout_s for spec in plain), default=0)
        self.servers[generation] = ForkServer(preload, self._lock_fd, self._releases[generation].cwd)
        if any(map(shares_user_code, specs)):
            self._launch_user_code(generation, specs)

    def _launch_user_code(self, generation: int, specs: Iterable[Child]) -> None:
        preload = self._preload_of(generation, filter(shares_user_code, specs))
        preload.runs_user_code = True
        self._user_code_servers[generation] = UserCodeServer(
            preload, self._lock_fd, self._releases[generation].cwd, 0
        )

    def _preload_of(self, generation: int, specs: Iterable[Child]) -> control_frames.Preload:
        paths = dict.fromkeys(spec._actor_path for spec in specs)
        imports = self._releases[generation].imports
        return msgspec.structs.replace(
            self._preload, imports=imports, modules=list(paths), generation=generation
        )

    def _end(self, generation: int, patience_s: float = 0) -> int:
        self._half_loaded.discard(generation)
        if second := self._user_code_servers.pop(generation, None):
            self._stop(second, patience_s if second.is_loaded else 0)
        return self._stop(self.servers.pop(generation), patience_s)

    def _stop(self, server: ForkServer, patience_s: float = 0) -> int:
        """Return once it and all that it made are dead. They come to us, as the subreaper."""
        server.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            server.process.wait(patience_s)
        server.process.kill()
        code = server.process.wait()
        others = [other.process for other in (*self._all_servers(), self._bridge) if other]
        processes.kill_descendants(spare=[other.pid for other in others if other.returncode is None])
        return code
