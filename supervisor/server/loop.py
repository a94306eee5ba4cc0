"""The supervisor process: the loop that gives the core its sockets, its processes and its clock."""

from __future__ import annotations

import contextlib
import gc
import logging
import os
import signal
import socket
import sqlite3
import time
from pathlib import Path
from typing import Any

import zmq

from ...protocols import cluster_frames, control_frames, frames
from ...protocols.errors import BulkheadsError, JournalError
from ...protocols.spec_codec import decode_spec, encode_spec
from ...protocols.specs import Supervisor
from ...runtime.system import processes, sockets, statedir
from ...runtime.system.channel import Channel
from ...runtime.system.files import identity_of
from ...runtime.system.sockets import READ, READ_WRITE
from ..cluster import ClusterMember
from ..core import Core
from ..host.configfile import read_config
from ..journal.schema import FILE_NAME, Unusable, damaged, is_damage
from ..journal.writer import Journal
from . import state_lock
from .bridge_process import BridgeProcess, cluster_joiner
from .busy_poll import BusyPoll
from .file_checks import FileChecks, JournalRestored
from .forkservers import ForkServers
from .logs import LogRelay
from .router_socket import RouterSocket
from .spools import SpoolFolder

_LONGEST_STEP_S = 0.3
"""Steady time moves at most this far in a tick. A longer gap means that we were paused or starved."""
_PIPES_S = 0.002
_HOUSEKEEPING_S = 0.05
_CLIENT_PROBE_S = 1.0
_FILE_CHECKS_S = 0.2
_LAST_BATCHES_S = 2.0


def main(sock: socket.socket) -> None:
    host: Channel[control_frames.ToSupervisor] = Channel(sock, control_frames.ToSupervisor)
    processes.set_name("bulkheads-node")
    processes.become_subreaper()
    processes.keep_freed_memory()
    processes.mark(state_lock.RUN_VARIABLE)
    notes = host.wait(None)
    if not notes:
        return
    boot = notes[0]
    assert isinstance(boot, control_frames.Boot)
    try:
        loop = Loop(host, boot)
    except (BulkheadsError, OSError, sqlite3.Error, zmq.ZMQError) as error:
        why = str(error) if isinstance(error, BulkheadsError) else f"The node could not be set up: {error}"
        # A lack of room or of descriptors can pass. To try a damaged journal again would be a crash loop.
        is_final = not boot.recovering or (
            isinstance(error, JournalError) and not isinstance(error, Unusable)
        )
        host.send(control_frames.Stopping(control_frames.wire_text(why), clean=False, final=is_final))
        host.finish(1)
        return
    try:
        loop.run(close=len(notes) > 1)
    except JournalRestored as restored:
        loop.abort(str(restored), final=False)
    except JournalError as error:
        loop.abort(str(error), final=True)
    except sqlite3.DatabaseError as error:
        if not is_damage(error):
            raise
        loop.abort(str(damaged(Path(os.fsdecode(boot.state_dir), FILE_NAME), error)), final=True)
    finally:
        processes.kill_descendants()
    os._exit(0)  # freeing a large backlog, object by object, would only keep the host waiting


class Loop:
    def __init__(self, host: Channel[control_frames.ToSupervisor], boot: control_frames.Boot) -> None:
        self._host = host
        self._boot = boot
        self._relay = LogRelay(host, boot.state_dir)
        self._state_dir, self._socket_dir = (
            Path(os.fsdecode(boot.state_dir)),
            Path(os.fsdecode(boot.socket_dir)),
        )
        self._asked_to_stop = False
        self._host_is_dead = False
        self._signal = ""
        self._yields = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, self._on_signal)
        actor_files, open_files = processes.raise_open_file_limit()
        self._lock_fd = state_lock.take_lock(self._state_dir)

        self._endpoint = state_lock.new_endpoint(self._socket_dir)
        self._router = RouterSocket(self._endpoint, self._state_dir)
        self._journal, saved = Journal.open(
            self._state_dir / FILE_NAME, boot.settings, must_exist=boot.recovering
        )
        self._syncer = self._journal.sync_in_background()
        root = decode_spec(boot.tree)
        assert isinstance(root, Supervisor)
        self._now, self._ticked_at = 0.0, time.monotonic()
        self._core = Core(
            root,
            boot.settings,
            self._journal,
            saved,
            recovering=boot.recovering,
            now=0.0,
            wall=time.time(),
            open_files=open_files,
            state_dir=boot.state_dir,
            read_tree=self._read_tree,
            join_cluster=cluster_joiner(boot),
            spools=SpoolFolder(self._state_dir, self._tell_of_damage),
        )
        member = self._core.cluster
        self._bridge = BridgeProcess(self._core, member) if isinstance(member, ClusterMember) else None
        if self._bridge and not boot.recovering:
            self._bridge.await_first_word()
            self._ticked_at = time.monotonic()
        self._core.facts.update(
            host_pid=boot.host_pid,
            supervisor_pid=os.getpid(),
            max_supervisor_restarts=boot.settings.max_supervisor_restarts,
        )
        here, max_handles = identity_of(self._state_dir), self._core.children.max_handles
        address = statedir.Address(
            boot.node_id, self._endpoint, here, boot.host_pid, os.getpid(), max_handles
        )
        self._file_checks = FileChecks(self._journal, self._syncer, self._router, address, self._lock_fd)
        self._file_settings = boot.settings
        with contextlib.suppress(BulkheadsError):  # `start` may have overridden the file's
            self._file_settings = read_config(os.fsdecode(boot.config))[1] if boot.config else boot.settings
        self._forks = ForkServers(self._core, boot, self._endpoint, actor_files, self._lock_fd, self._bridge)
        self._pipes_at = self._housekeeping_at = self._client_probe_at = self._file_checks_at = (
            self._ending_told_at
        ) = 0.0

    def _tell_of_damage(self, text: str) -> None:
        self._core.messages.events.emit("damaged", "", text, level=logging.ERROR)

    def _on_signal(self, number: int, _: object) -> None:
        """Stop in order. The host starts another, unless the signal was for it as well."""
        self._signal = self._signal or signal.Signals(number).name
        self._housekeeping_at = 0.0

    def run(self, *, close: bool) -> None:
        core, router, busy_poll, is_active = self._core, self._router, BusyPoll(), False
        self._asked_to_stop |= close
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # a tick makes thousands of objects, and none of them in a cycle
        while core.children.ended is None:
            # Under load, poll the pipes at most every `_PIPES_S`.
            is_brisk = (
                is_active
                and self._now < self._pipes_at
                and not (core.messages.mailboxes.has_changed or core.awaits_disk)
            )
            notes = [] if is_brisk and busy_poll.spin(router.socket) else self._wait()
            heard = router.receive()
            is_active = bool(heard)
            self._advance_clock()
            core.run_tick(self._now, time.time(), heard, notes)
            self._flush()
            if self._forks.review():
                self._flush()
            self._journal.tidy(core.tick.wall)
            if self._asked_to_stop or self._now >= self._housekeeping_at or core.control.own_faults:
                self._housekeeping()
        self._finish()

    def _wait(self) -> list[control_frames.FromForkServer]:
        socket, wakeup = self._router.socket, self._syncer.wakeup
        wait_s = 0 if self._forks.has_notes else self._core.wait_s()
        watched: list[tuple[object, int]] = [(socket, READ), (wakeup.fd, READ)]
        channels: list[Channel[Any]] = self._forks.channels
        for channel in (self._host, *channels, *([self._bridge.channel] if self._bridge else [])):
            if not channel.closed:
                watched.append((channel.fileno(), READ_WRITE if channel.pending else READ))
        ready = [source for source, _ in sockets.poll(watched, int(wait_s * 1000) + (wait_s > 0))]
        if wakeup.fd in ready:
            wakeup.clear()
        self._advance_clock()
        self._pipes_at = self._now + _PIPES_S
        is_only_mail = ready and all(source is socket or source == wakeup.fd for source in ready)
        return [] if is_only_mail and not self._forks.has_notes else self._read_pipes()

    def _advance_clock(self) -> None:
        now = time.monotonic()
        self._now += min(now - self._ticked_at, _LONGEST_STEP_S)
        self._ticked_at = now

    def _read_pipes(self) -> list[control_frames.FromForkServer]:
        self._host.flush()
        if self._host.receive() or (self._host.closed and not self._host_is_dead):
            self._asked_to_stop = True
        if self._bridge:
            self._bridge.receive()
        return self._relay.sift(self._forks.receive())

    def _flush(self) -> None:
        tick = self._core.tick
        if tick.to_forkserver:
            for order in tick.to_forkserver:
                self._forks.send(order)
            tick.to_forkserver = []
        if tick.frames:
            for identity, frame in tick.frames:
                if self._bridge and identity == cluster_frames.BRIDGE:
                    self._bridge.send(frame)
                else:
                    self._router.send(identity, frame)
            tick.frames = []
        if tick.to_host:
            for note in tick.to_host:
                if isinstance(note, control_frames.Reloaded):
                    note.release = self._forks.release
                    with contextlib.suppress(OSError):  # the old folder may soon be deleted
                        os.chdir(note.release.cwd)
            self._relay.tell(tick.to_host)
            tick.to_host = []

    def _housekeeping(self) -> None:
        core = self._core
        self._housekeeping_at = self._now + _HOUSEKEEPING_S
        if self._bridge:
            self._bridge.review()
        # A fork of the host can keep the pipe open after the host is dead.
        if not self._host_is_dead and (self._host.closed or os.getppid() != self._boot.host_pid):
            self._host_is_dead = self._asked_to_stop = True
            core.process_table.shorten_shutdown()
        if self._asked_to_stop:
            self._asked_to_stop = False
            core.control.stop_requested = True
            self._shut_tree_down()
        if self._signal and not core.tree.ending:
            self._yields = True
            self._shut_tree_down()
        if core.tree.ending and self._is_final() and self._now >= self._ending_told_at:
            self._ending_told_at = self._now + 1  # the host takes a long silence for a hang
            self._host.send(control_frames.Stopping("The node is stopping.", core.control.stop_requested))
        if self._now >= self._client_probe_at:
            self._client_probe_at = self._now + _CLIENT_PROBE_S
            self._host.send(control_frames.SupervisorHeartbeat())
            for origin in {*core.ingress.senders, *self._router.handles}:
                if not self._router.is_connected(origin):
                    core.forget_handle(origin)
                    self._router.forget(origin)
        if self._now >= self._file_checks_at:
            self._file_checks_at = self._now + _FILE_CHECKS_S
            for text in self._file_checks.review():
                core.messages.events.emit("file_restored", "", text, level=logging.WARNING)
            core.facts["directory_error"] = self._file_checks.trouble
        self._file_checks.tell_capacity(core.children.max_handles)
        while core.control.own_faults:
            is_ours = core.control.own_faults.pop() == "kill_supervisor"
            os.kill(os.getpid() if is_ours else self._forks.pid, signal.SIGKILL)

    def _shut_tree_down(self) -> None:
        core = self._core
        core.tree.shutdown(self._now)
        core.tick.steady_timers.set(
            "now", self._now, core.children.apply_commands
        )  # so that the next tick does not wait

    def _is_final(self) -> bool:
        """The host starts a tree again if a signal stopped it, or it failed to come back after a crash."""
        if self._core.control.stop_requested:
            return True
        return not self._yields and (self._core.process_table.booted or not self._boot.recovering)

    def _read_tree(self) -> bytes | None:
        if self._boot.config is None:
            return None
        tree, settings = read_config(os.fsdecode(self._boot.config))
        if settings != self._file_settings:
            text = (
                "The node's own settings, such as fsync and retention, change only when it is started again."
            )
            self._core.tick.log(logging.WARNING, text)
        return encode_spec(tree)

    def _leave_cluster(self) -> None:
        """Send the last mail and outcomes, so that other nodes need not wait for the next start."""
        bridge, member = self._bridge, self._core.cluster
        if not (bridge and isinstance(member, ClusterMember)):
            return
        deadline = time.monotonic() + _LAST_BATCHES_S
        while member.is_busy and not bridge.channel.closed and time.monotonic() < deadline:
            member.hear(bridge.channel.wait(_HOUSEKEEPING_S))
            self._catch_up_with_disk()
        bridge.close(for_good=self._is_final())

    def _catch_up_with_disk(self) -> None:
        """One tick writes large values' files, one commits all, and one says what that has made safe."""
        for _ in range(3):
            self._journal.wait()
            self._core.run_tick(self._now, time.time())
            self._flush()

    def abort(self, why: str, *, final: bool) -> None:
        """End with no more writes, since the journal is not to be trusted with them."""
        why = control_frames.wire_text(why)
        self._forks.close()
        self._host.send(control_frames.Stopping(why, clean=False, final=final))
        for origin in self._core.ingress.senders if final else ():
            self._router.send(origin, frames.Goodbye(why))
        self._router.close()
        self._host.finish(1)

    def _finish(self) -> None:
        core, ended = self._core, self._core.children.ended
        assert ended
        self._catch_up_with_disk()
        self._leave_cluster()
        self._journal.tidy(time.time(), force=True)
        self._journal.close()
        self._forks.close()
        why = ended.why if not ended.clean else f"The node has stopped: {ended.why}."
        if self._yields and not self._is_final():
            why = f"The supervisor process was sent {self._signal}"
        self._host.send(control_frames.Stopping(control_frames.wire_text(why), ended.clean, self._is_final()))
        if self._is_final():
            for origin in core.ingress.senders:
                self._router.send(origin, frames.Goodbye(control_frames.wire_text(why)))
        self._router.close()
        if self._is_final():
            temporary = self._boot.temporary and self._host_is_dead
            state_lock.clean_up(self._state_dir, self._socket_dir, self._boot.node_id, temporary=temporary)
        state_lock.release_lock(self._lock_fd)
        self._host.finish(1)
