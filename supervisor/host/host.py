"""The host's side of a node: start the supervisor process, and start another if it dies."""

from __future__ import annotations

import contextlib
import logging
import os
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ...protocols import control_frames
from ...protocols.errors import NodeDown, StartFailed
from ...protocols.specs import Settings
from ...runtime.system import processes, sockets, statedir
from ...runtime.system.channel import Channel
from ...runtime.system.launch import launch
from ...runtime.system.sockets import READ, READ_WRITE
from ..server import state_lock
from . import logs

log = logging.getLogger("bulkheads")

RESTART_PERIOD_S = 60.0
_MAX_FAILED_RECOVERIES = 20
FROZEN_S = 5.0
"""For a supervisor process that a signal has stopped. One that is merely silent gets `_HUNG_S`."""
_HUNG_S = 60.0
_SILENT_STOP_S = 15.0
_FLUSH_AT_START_S = 0.25
_READ_BYTES = 65_536
_OUR_FILES = ("journal.", "node.", "bulkheads-", "lock", "workspaces", "spool")


class Host:
    """Daemon threads do all the work, so the thread that made this may exit."""

    def __init__(
        self,
        tree: bytes,
        settings: Settings,
        release: control_frames.Release,
        state_dir: Path | None,
        config: bytes | None,
    ) -> None:
        self._node_id = os.urandom(6).hex()
        self.temporary = state_dir is None
        try:
            self.state_dir = state_dir or Path(tempfile.mkdtemp(prefix="bulkheads-"))
            self.state_dir = self.state_dir.resolve()  # a link that leads here may be moved
            _make_private(self.state_dir)
            self._directory_lock = state_lock.hold_directory(self.state_dir)
        except OSError as error:
            raise StartFailed(f"The state directory cannot be used: {error}. Choose another.") from None
        self._socket_dir = _socket_dir(self.state_dir, f"bulkheads-{self._node_id}")
        self._environment = dict(os.environ)
        self._log = logs.HostLog(self.state_dir)
        self._boot = control_frames.Boot(
            self._node_id,
            tree,
            settings,
            release,
            os.fsencode(self.state_dir),
            os.fsencode(self._socket_dir),
            self.temporary,
            os.getpid(),
            recovering=False,
            config=config,
            logs=self._log.setup,
        )
        self.pid = 0
        self.ending: control_frames.Stopping | None = None
        """Set once the root has begun to end for good."""
        self.up = False
        self.settled = threading.Event()
        """The tree is up, or never will be."""
        self.gone = threading.Event()
        self._lock = threading.Lock()
        self._channel: Channel[control_frames.ToHost] | None = None
        self._stopping = threading.Event()
        self._last_why = ""
        threading.Thread(target=self._supervise, name="bulkheads-host", daemon=True).start()

    def locate(self) -> bytes | None:
        if self.gone.is_set():
            raise NodeDown(self.ending.why if self.ending else "The node has stopped.")
        address = statedir.read_address(self.state_dir)
        if address is None and not self.state_dir.exists():
            raise NodeDown(f"The node cannot be reached, since its state directory {self.state_dir} is gone.")
        return address.endpoint if address and address.node_id == self._node_id else None

    def stop(self) -> None:
        """Return once every process of the node is gone."""
        with self._lock:
            self._stopping.set()
            if self._channel:
                self._channel.send(control_frames.Close())
        self.gone.wait()

    def _supervise(self) -> None:
        restarts: deque[float] = deque()
        failures = 0
        try:
            while True:
                with self._output_pipe() as pipe:
                    came_up, code = self._run_once(*pipe)
                if self.ending or self._stopping.is_set():
                    break
                died = self._last_why or f"The supervisor process ended with {processes.describe_exit(code)}"
                failures = 0 if came_up else failures + 1
                restarts.append(now := time.monotonic())
                while now - restarts[0] > RESTART_PERIOD_S:
                    restarts.popleft()
                limit = self._boot.settings.max_supervisor_restarts
                if len(restarts) > limit or failures > (_MAX_FAILED_RECOVERIES if self.up else 2):
                    why = f"The supervisor process keeps dying (max_supervisor_restarts={limit}). {died}"
                    self.ending = control_frames.Stopping(why, clean=False)
                    break
                text = f"{died.rstrip('.')}. Starting another from the journal."
                self._log.say(logging.ERROR, text, keep=self.up)
                if self._stopping.wait(min(0.02 * 2**failures, 1) if failures else 0):
                    break
                self._boot.recovering = self.up
        except Exception as error:
            self.ending = control_frames.Stopping(
                f"The supervisor process could not be started: {error}", clean=False
            )
        finally:
            self.ending = self.ending or control_frames.Stopping("The node has stopped.", clean=True)
            state_lock.clean_up(self.state_dir, self._socket_dir, self._node_id, temporary=False)
            if self.up and not self.ending.clean:
                self._log.say(logging.CRITICAL, f"The node is down. {self.ending.why}", keep=True)
            self._log.close()
            self._directory_lock.release()
            self.gone.set()
            self.settled.set()

    @contextlib.contextmanager
    def _output_pipe(self) -> Iterator[tuple[int, int] | tuple[None, None]]:
        """If actors are kept off the terminal, so are the node's own processes and the imports in them."""
        if self._boot.logs.output == "terminal":
            yield None, None
            return
        reading, writing = os.pipe()
        try:
            os.set_blocking(reading, False)
            yield reading, writing
            self._read_output(reading)
            self._log.hear(b"", self.pid)
        finally:
            os.close(reading)
            os.close(writing)

    def _read_output(self, fd: int) -> None:
        with contextlib.suppress(BlockingIOError):
            self._log.hear(os.read(fd, _READ_BYTES), self.pid)

    def _run_once(self, reading: int | None, writing: int | None) -> tuple[bool, int]:
        token, self._last_why = os.urandom(12).hex(), ""
        environment = self._environment | {state_lock.RUN_VARIABLE: token}
        cwd = self._boot.release.cwd if os.path.isdir(self._boot.release.cwd) else b"/"
        process, sock = launch(
            "bulkheads.supervisor.server.loop", env=environment, cwd=cwd, output_fd=writing
        )
        self.pid = process.pid
        channel: Channel[control_frames.ToHost] = Channel(sock, control_frames.ToHost)
        with self._lock:
            self._channel = channel
            channel.send(self._boot)
            if self._stopping.is_set():
                channel.send(control_frames.Close())
        try:
            came_up = self._listen(channel, process, reading)
        finally:
            with self._lock:
                self._channel = None
                channel.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(2)
            process.kill()
        if code := process.wait():
            processes.kill_marked(state_lock.RUN_VARIABLE, token)
            processes.reap_marked(state_lock.RUN_VARIABLE, token)
        return came_up, code

    def _listen(
        self, channel: Channel[control_frames.ToHost], process: subprocess.Popen[bytes], output: int | None
    ) -> bool:
        """The time that it is silent counts only while this process runs, so a pause of both kills nobody."""
        came_up, has_begun, silent_s = False, False, 0.0
        while not channel.closed:
            watched = [(channel.fileno(), READ_WRITE if channel.pending else READ)]
            began = time.monotonic()
            sockets.poll(watched if output is None else [*watched, (output, READ)], 500)
            waited_s = min(time.monotonic() - began, 0.5)
            if output is not None:
                self._read_output(output)
            with self._lock:
                channel.flush()
                notes = channel.receive()
            for note in notes:
                match note:
                    case control_frames.Log() | control_frames.LogRecords():
                        self._log.put(note)
                    case control_frames.SupervisorHeartbeat():
                        has_begun = True
                    case control_frames.Reloaded():
                        self._boot.tree, self._boot.release = note.tree, note.release or self._boot.release
                    case control_frames.Up():
                        self._log.flush(_FLUSH_AT_START_S)
                        came_up = self.up = True
                        self.settled.set()
                    case control_frames.Stopping():
                        self.ending, self._last_why = note if note.final else None, note.why
            silent_s = 0.0 if notes else silent_s + waited_s
            if self._stopping.is_set():
                if silent_s >= _SILENT_STOP_S:
                    break
                if silent_s:
                    process.send_signal(signal.SIGCONT)
            elif silent_s >= FROZEN_S and _is_paused_whole(process.pid):
                silent_s = 0.0
            elif silent_s >= FROZEN_S and (
                processes.is_stopped(process.pid) or (has_begun and silent_s >= _HUNG_S)
            ):
                self._last_why = f"The supervisor process was frozen for {silent_s:.0f} s, and so was killed"
                process.kill()
                break
        return came_up


def _is_paused_whole(pid: int) -> bool:
    """Whoever stops every process of the node means to resume them."""
    others = [other for other in processes.descendants_of(pid) if processes.start_time(other)]
    return bool(others) and all(map(processes.is_stopped, (pid, *others)))


def _make_private(state_dir: Path) -> None:
    state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
    # A directory that holds other things, such as /tmp or a project, is not ours to close. Our files are.
    if all(path.name.startswith(_OUR_FILES) for path in state_dir.iterdir()):
        with contextlib.suppress(PermissionError):
            state_dir.chmod(0o700)


def _socket_dir(state_dir: Path, name: str) -> Path:
    """A socket's path is short, and ZeroMQ takes it as text, so an awkward state directory will not do."""
    for parent in (state_dir, Path(tempfile.gettempdir()).absolute()):
        if statedir.is_fit_for_socket(parent / name / "12345678.sock"):
            return parent / name
    return Path("/tmp") / name
