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

from ..protocols import frames, parcels, pipes
from ..protocols.errors import BulkheadsError, JournalError
from ..protocols.sealed import seal, unseal
from ..protocols.specs import Supervisor
from ..runtime import procs, sockets, statedir
from ..runtime.channel import Channel
from ..runtime.files import identity_of
from ..runtime.sockets import READ, READ_WRITE
from . import premises
from .bridge.keeper import Bridge, blank_card
from .configfile import read_config
from .core import Core
from .forks import Forks
from .journal.format import FILE_NAME, Unusable, damaged, is_damage
from .journal.writer import Journal
from .logrelay import LogRelay
from .spinner import Spinner
from .spools import SpoolFolder
from .switchboard import Switchboard
from .upkeep import JournalRestored, Upkeep

_LONGEST_STEP_S = 0.3
"""Steady time moves at most this far in a turn. A longer gap means that we were paused or starved."""
_PIPES_S = 0.002
_CHORES_S = 0.05
_ROLL_CALL_S = 1.0
_UPKEEP_S = 0.2
_LAST_PARCELS_S = 2.0


def main(sock: socket.socket) -> None:
    host: Channel[pipes.ToSupervisor] = Channel(sock, pipes.ToSupervisor)
    procs.set_name("bulkheads-node")
    procs.become_subreaper()
    procs.keep_freed_memory()
    procs.mark(premises.RUN_VARIABLE)
    notes = host.wait(None)
    if not notes:
        return
    boot = notes[0]
    assert isinstance(boot, pipes.Boot)
    try:
        loop = Loop(host, boot)
    except (BulkheadsError, OSError, sqlite3.Error, zmq.ZMQError) as error:
        why = str(error) if isinstance(error, BulkheadsError) else f"The node could not be set up: {error}"
        # A lack of room or of descriptors can pass. To try a damaged journal again would be a crash loop.
        is_final = not boot.recovering or (
            isinstance(error, JournalError) and not isinstance(error, Unusable)
        )
        host.send(pipes.Ending(pipes.wire_text(why), clean=False, final=is_final))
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
        procs.kill_descendants()
    os._exit(0)  # freeing a large backlog, object by object, would only keep the host waiting


class Loop:
    def __init__(self, host: Channel[pipes.ToSupervisor], boot: pipes.Boot) -> None:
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
        actor_files, open_files = procs.raise_open_file_limit()
        self._lock_fd = premises.take_lock(self._state_dir)

        self._endpoint = premises.new_endpoint(self._socket_dir)
        self._board = Switchboard(self._endpoint, self._state_dir)
        self._journal, saved = Journal.open(
            self._state_dir / FILE_NAME, boot.settings, must_exist=boot.recovering
        )
        self._syncer = self._journal.sync_in_background()
        root = unseal(boot.tree)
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
            card=blank_card(boot),
            spools=SpoolFolder(self._state_dir, self._tell_of_damage),
        )
        self._bridge = Bridge(self._core) if self._core.office.exchange else None
        if self._bridge and not boot.recovering:
            self._bridge.await_first_word()
            self._ticked_at = time.monotonic()
        self._core.crew.state_dir = boot.state_dir
        self._core.facts.update(
            host_pid=boot.host_pid,
            supervisor_pid=os.getpid(),
            max_supervisor_restarts=boot.settings.max_supervisor_restarts,
        )
        here, max_handles = identity_of(self._state_dir), self._core.roster.max_handles
        address = statedir.Address(
            boot.node_id, self._endpoint, here, boot.host_pid, os.getpid(), max_handles
        )
        self._upkeep = Upkeep(self._journal, self._syncer, self._board, address, self._lock_fd)
        self._file_settings = boot.settings
        with contextlib.suppress(BulkheadsError):  # `start` may have overridden the file's
            self._file_settings = read_config(os.fsdecode(boot.config))[1] if boot.config else boot.settings
        self._core.reloader.read_tree = self._read_tree
        self._forks = Forks(self._core, boot, self._endpoint, actor_files, self._lock_fd, self._bridge)
        self._pipes_at = self._chores_at = self._roll_call_at = self._upkeep_at = self._ending_told_at = 0.0

    def _tell_of_damage(self, text: str) -> None:
        self._core.office.feed.announce("damaged", "", text, level=logging.ERROR)

    def _on_signal(self, number: int, _: object) -> None:
        """Stop in order. The host starts another, unless the signal was for it as well."""
        self._signal = self._signal or signal.Signals(number).name
        self._chores_at = 0.0

    def run(self, *, close: bool) -> None:
        core, board, spinner, is_active = self._core, self._board, Spinner(), False
        self._asked_to_stop |= close
        gc.freeze()
        gc.set_threshold(20_000, 20, 100)  # a turn makes thousands of objects, and none of them in a cycle
        while core.roster.ended is None:
            # While frames come one after another, the pipes are looked at only now and then.
            is_brisk = (
                is_active and self._now < self._pipes_at and not (core.office.changed or core.awaits_disk)
            )
            notes = [] if is_brisk and spinner.spin(board.socket) else self._wait()
            heard = board.receive()
            is_active = bool(heard)
            self._tick()
            core.run_turn(self._now, time.time(), heard, notes)
            self._speak()
            if self._forks.review():
                self._speak()
            self._journal.tidy(core.turn.wall)
            if self._asked_to_stop or self._now >= self._chores_at or core.control.own_faults:
                self._do_chores()
        self._finish()

    def _wait(self) -> list[pipes.FromForkServer]:
        socket, wakeup = self._board.socket, self._syncer.wakeup
        wait_s = 0 if self._forks.has_notes else self._core.wait_s()
        watched: list[tuple[object, int]] = [(socket, READ), (wakeup.fd, READ)]
        channels: list[Channel[Any]] = self._forks.channels
        for channel in (self._host, *channels, *([self._bridge.channel] if self._bridge else [])):
            if not channel.closed:
                watched.append((channel.fileno(), READ_WRITE if channel.pending else READ))
        ready = [source for source, _ in sockets.poll(watched, int(wait_s * 1000) + (wait_s > 0))]
        if wakeup.fd in ready:
            wakeup.clear()
        self._tick()
        self._pipes_at = self._now + _PIPES_S
        is_only_mail = ready and all(source is socket or source == wakeup.fd for source in ready)
        return [] if is_only_mail and not self._forks.has_notes else self._read_pipes()

    def _tick(self) -> None:
        now = time.monotonic()
        self._now += min(now - self._ticked_at, _LONGEST_STEP_S)
        self._ticked_at = now

    def _read_pipes(self) -> list[pipes.FromForkServer]:
        self._host.flush()
        if self._host.receive() or (self._host.closed and not self._host_is_dead):
            self._asked_to_stop = True
        if self._bridge:
            self._bridge.receive()
        return self._relay.sift(self._forks.receive())

    def _speak(self) -> None:
        turn = self._core.turn
        if turn.orders:
            for order in turn.orders:
                self._forks.send(order)
            turn.orders = []
        if turn.frames:
            for identity, frame in turn.frames:
                if self._bridge and identity == parcels.BRIDGE:
                    self._bridge.send(frame)
                else:
                    self._board.send(identity, frame)
            turn.frames = []
        if turn.notes:
            for note in turn.notes:
                if isinstance(note, pipes.Reloaded):
                    note.release = self._forks.release
                    with contextlib.suppress(OSError):  # the old folder may soon be deleted
                        os.chdir(note.release.cwd)
            self._relay.tell(turn.notes)
            turn.notes = []

    def _do_chores(self) -> None:
        core = self._core
        self._chores_at = self._now + _CHORES_S
        if self._bridge:
            self._bridge.review()
        # A fork of the host can keep the pipe open after the host is dead.
        if not self._host_is_dead and (self._host.closed or os.getppid() != self._boot.host_pid):
            self._host_is_dead = self._asked_to_stop = True
            core.crew.hurry()
        if self._asked_to_stop:
            self._asked_to_stop = False
            core.control.stop_requested = True
            self._shut_tree_down()
        if self._signal and not core.tree.ending:
            self._yields = True
            self._shut_tree_down()
        if core.tree.ending and self._is_final() and self._now >= self._ending_told_at:
            self._ending_told_at = self._now + 1  # the host takes a long silence for a hang
            self._host.send(pipes.Ending("The node is stopping.", core.control.stop_requested))
        if self._now >= self._roll_call_at:
            self._roll_call_at = self._now + _ROLL_CALL_S
            self._host.send(pipes.Alive())
            for origin in {*core.intake.senders, *self._board.handles}:
                if not self._board.is_connected(origin):
                    core.forget_handle(origin)
                    self._board.forget(origin)
        if self._now >= self._upkeep_at:
            self._upkeep_at = self._now + _UPKEEP_S
            for text in self._upkeep.review():
                core.office.feed.announce("file_restored", "", text, level=logging.WARNING)
            core.facts["directory_error"] = self._upkeep.trouble
        self._upkeep.tell_capacity(core.roster.max_handles)
        while core.control.own_faults:
            is_ours = core.control.own_faults.pop() == "kill_supervisor"
            os.kill(os.getpid() if is_ours else self._forks.pid, signal.SIGKILL)

    def _shut_tree_down(self) -> None:
        core = self._core
        core.tree.shutdown(self._now)
        core.turn.agenda.set("now", self._now, core.roster.obey)  # so that the next turn does not wait

    def _is_final(self) -> bool:
        """The host starts a tree again if a signal stopped it, or it failed to come back after a crash."""
        if self._core.control.stop_requested:
            return True
        return not self._yields and (self._core.crew.booted or not self._boot.recovering)

    def _read_tree(self) -> bytes | None:
        if self._boot.config is None:
            return None
        tree, settings = read_config(os.fsdecode(self._boot.config))
        if settings != self._file_settings:
            text = (
                "The node's own settings, such as fsync and retention, change only when it is started again."
            )
            self._core.turn.log(logging.WARNING, text)
        return seal(tree)

    def _leave_cluster(self) -> None:
        """Send the last mail and outcomes, so that other nodes need not wait for the next start."""
        bridge, exchange = self._bridge, self._core.office.exchange
        if not (bridge and exchange):
            return
        deadline = time.monotonic() + _LAST_PARCELS_S
        while exchange.is_busy and not bridge.channel.closed and time.monotonic() < deadline:
            exchange.news += bridge.channel.wait(_CHORES_S)
            self._catch_up_with_disk()
        bridge.close(for_good=self._is_final())

    def _catch_up_with_disk(self) -> None:
        """One turn writes large values' files, one commits all, and one says what that has made safe."""
        for _ in range(3):
            self._journal.wait()
            self._core.run_turn(self._now, time.time())
            self._speak()

    def abort(self, why: str, *, final: bool) -> None:
        """End with no more writes, since the journal is not to be trusted with them."""
        why = pipes.wire_text(why)
        self._forks.close()
        self._host.send(pipes.Ending(why, clean=False, final=final))
        for origin in self._core.intake.senders if final else ():
            self._board.send(origin, frames.Goodbye(why))
        self._board.close()
        self._host.finish(1)

    def _finish(self) -> None:
        core, ended = self._core, self._core.roster.ended
        assert ended
        self._catch_up_with_disk()
        self._leave_cluster()
        self._journal.tidy(time.time(), force=True)
        self._journal.close()
        self._forks.close()
        why = ended.why if not ended.clean else f"The node has stopped: {ended.why}."
        if self._yields and not self._is_final():
            why = f"The supervisor process was sent {self._signal}"
        self._host.send(pipes.Ending(pipes.wire_text(why), ended.clean, self._is_final()))
        if self._is_final():
            for origin in core.intake.senders:
                self._board.send(origin, frames.Goodbye(pipes.wire_text(why)))
        self._board.close()
        if self._is_final():
            temporary = self._boot.temporary and self._host_is_dead
            premises.vacate(self._state_dir, self._socket_dir, self._boot.node_id, temporary=temporary)
        premises.release_lock(self._lock_fd)
        self._host.finish(1)
