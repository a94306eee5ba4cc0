"""Outside programs: run one to its end, and `Program`, the actor that does so for each message."""

from __future__ import annotations

import contextlib
import errno
import functools
import json
import math
import os
import resource
import selectors
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import psutil
from pydantic import BaseModel, ConfigDict, Field, StrictInt, ValidationError

from bulkheads import Actor, InvalidSpec, Reject, Retry, handler

from .orphans import ProgramRun, adopting
from .text import problems, render, sendable

PLACEHOLDER = "{task}"
MAX_OUTPUT_BYTES = 2**20
_EXIT_CHECK_S = 0.05
_TICK_S = 0.02
"""The kernel rounds a CPU timer up by less than this."""
_LAST_READS = 32
_ERROR_CHARS = 1_000
_PASSING = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOSPC, errno.ETXTBSY)

Command = Annotated[list[Annotated[str, Field(pattern=r"^[^\x00]*$")]], Field(min_length=1)]


@dataclass
class Output:
    """`exit_code` is negative for a signal. Of long output, the beginning and the end are kept."""

    exit_code: int
    stdout: str
    stderr: str
    duration_s: float = 0.0
    truncated: bool = False
    timed_out: bool = False


class _Capture:
    def __init__(self, max_bytes: int) -> None:
        self._half = max(1, max_bytes // 2)
        self._head, self._tail = bytearray(), bytearray()
        self.dropped = 0

    def add(self, data: bytes) -> None:
        room = self._half - len(self._head)
        self._head += data[:room]
        self._tail += data[room:]
        if (excess := len(self._tail) - self._half) > 0:
            self.dropped += excess
            del self._tail[:excess]

    def text(self) -> str:
        gap = f"\n[... {self.dropped:,} bytes left out ...]\n".encode() if self.dropped else b""
        return (self._head + gap + self._tail).decode(errors="replace")


def run_program(
    command: Sequence[str],
    *,
    stdin: str | bytes = b"",
    cwd: str | os.PathLike[str] | None = None,
    timeout_s: float | None = None,
    max_output_bytes: int = MAX_OUTPUT_BYTES,
) -> Output:
    """Never through a shell. When it ends or its time is up, all in its process group is killed."""
    if isinstance(command, str):
        raise TypeError(f"A command is a list of words, such as {command.split()!r:.80}. No shell is used.")
    if not command:
        raise ValueError("The command is empty. Its first word is the program.")
    return run_to_end(command, stdin, cwd, timeout_s, max_output_bytes)


def run_to_end(
    command: Sequence[str],
    stdin: str | bytes,
    cwd: str | os.PathLike[str] | None,
    timeout_s: float | None,
    max_output_bytes: int,
    run: ProgramRun | None = None,
    env: Mapping[str, str] | None = None,
) -> Output:
    began, out, err = time.monotonic(), _Capture(max_output_bytes), _Capture(max_output_bytes)
    with tempfile.TemporaryFile() as source:  # unlike a pipe, it cannot hold us up if it is not read
        source.write(sendable(stdin).encode() if isinstance(stdin, str) else stdin)
        source.seek(0)
        pipe = subprocess.PIPE
        process = subprocess.Popen(
            command,
            stdin=source,
            stdout=pipe,
            stderr=pipe,
            cwd=cwd,
            env=env,
            process_group=0,
            preexec_fn=_preparation(run),
        )
    with process, selectors.DefaultSelector() as pipes:
        assert process.stdout and process.stderr
        pipes.register(process.stdout, selectors.EVENT_READ, out)
        pipes.register(process.stderr, selectors.EVENT_READ, err)
        try:
            # Not until the pipes close, since something that it left running may hold them open.
            while not (has_ended := _has_ended(process.pid)):
                if timeout_s is not None and time.monotonic() - began >= timeout_s:
                    break
                if run:
                    run.reap(process.pid)
                _read(pipes, _EXIT_CHECK_S if pipes.get_map() else 0.002)
        finally:
            with contextlib.suppress(OSError):  # it is not yet reaped, so the group's id is still its own
                os.killpg(process.pid, signal.SIGKILL)
            process.kill()
        for _ in range(_LAST_READS):
            _read(pipes, 0)
    duration_s, truncated = time.monotonic() - began, bool(out.dropped or err.dropped)
    return Output(process.returncode, out.text(), err.text(), duration_s, truncated, not has_ended)


def _preparation(run: ProgramRun | None) -> Callable[[], object] | None:
    steps = [step for step in (_cpu_limit(), run and run.mark) if step]
    return (lambda: [step() for step in steps]) if steps else None


def _cpu_limit() -> Callable[[], None] | None:
    """`max_cpu_s` is a timer, which no subprocess inherits. They do inherit a limit, in whole seconds."""
    if not (left_s := signal.getitimer(signal.ITIMER_PROF)[0]):
        return None
    soft = max(1, math.ceil(left_s - _TICK_S))
    if 0 <= resource.getrlimit(resource.RLIMIT_CPU)[0] <= soft:
        return None
    return functools.partial(_limit_cpu, soft)


def _limit_cpu(soft: int) -> None:
    """SIGXCPU tells the cause, but would dump core. SIGKILL follows for a program that ignores it."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (soft, soft + 1))


def _has_ended(pid: int) -> bool:
    """Without reaping it, and where possible without /proc, which a sandbox hides."""
    if hasattr(os, "waitid"):
        return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
    return bool(psutil.Process(pid).status() == psutil.STATUS_ZOMBIE)


def _read(pipes: selectors.BaseSelector, wait_s: float) -> None:
    for key, _ in pipes.select(wait_s):
        if data := os.read(key.fd, 65_536):
            key.data.add(data)
        else:
            pipes.unregister(key.fileobj)


def tail(output: Output, chars: int) -> str:
    """The end of what it said, which is where a program says what went wrong."""
    return "\n".join(filter(None, [output.stdout.strip()[-chars:], output.stderr.strip()[-chars:]]))[-chars:]


class _Options(BaseModel):
    model_config = ConfigDict(extra="forbid")

    command: Command
    ok_codes: list[StrictInt]
    # Both streams must fit in one reply, even if each byte is replaced by a character of three.
    max_output_bytes: Annotated[StrictInt, Field(ge=2, le=16 * 2**20)]


class Program(Actor):
    """Runs a command line for each `run` message, and replies with its `Output`.

    The task replaces "{task}" in the command if that is there, and is otherwise written to stdin.
    An exit code outside `ok_codes` uses an attempt. With `ok_codes = []`, every code is a result.
    """

    def __init__(
        self, command: Sequence[str], ok_codes: Sequence[int] = (0,), max_output_bytes: int = 2**20
    ) -> None:
        if isinstance(command, str):
            raise InvalidSpec(f"command must be a list, such as {command.split()!r:.80}. No shell is used.")
        given = {"command": command, "ok_codes": ok_codes, "max_output_bytes": max_output_bytes}
        try:
            self._options = _Options.model_validate(given)
        except ValidationError as error:
            raise InvalidSpec(f"its args are not valid: {problems(error)}.") from None
        if PLACEHOLDER in command[0] or not shutil.which(command[0]):
            raise InvalidSpec(f"the program {command[0]!r} was not found. Install it, or give its path.")

    @handler
    def run(self, task: Any = "") -> Output:
        return self._output(task)

    def _output(self, task: Any) -> Output:
        options, text = self._options, render(task)
        is_argument = any(PLACEHOLDER in word for word in options.command)
        command = _with_task(options.command, text) if is_argument else options.command
        stdin = b"" if is_argument else task if isinstance(task, bytes) else text
        try:
            with adopting() as run:
                output = run_to_end(command, stdin, None, self.ctx.time_left_s, options.max_output_bytes, run)
        except OSError as error:
            why = f"{command[0]} cannot be run: {error}."
            if error.errno == errno.E2BIG:
                raise Reject(f"{why} A task this long must go on stdin.", reason="invalid_payload") from None
            raise (Retry if error.errno in _PASSING else Reject)(why, reason="cannot_run") from None
        name = os.path.basename(options.command[0])
        self.ctx.record("program", name, duration_s=output.duration_s, exit_code=output.exit_code)
        if output.timed_out:
            reason, ending = "timeout", "ran past handler_timeout_s"
        elif output.exit_code == -signal.SIGXCPU:
            reason, ending = "timeout", "used more CPU time than max_cpu_s"
        elif options.ok_codes and output.exit_code not in options.ok_codes:
            reason, ending = "exit_code", _ending(output.exit_code)
        else:
            return output
        raise Retry(f"{name} {ending}.\n{tail(output, _ERROR_CHARS)}".strip(), reason=reason)


class JsonProgram(Program):
    """Replies with the JSON that the program prints, which may then be a `Verdict` or have `evidence`."""

    @handler
    def run(self, task: Any = "") -> Any:
        output = self._output(task)
        try:
            return json.loads(output.stdout.removeprefix("\ufeff"))
        except (ValueError, RecursionError) as error:
            why = "is longer than max_output_bytes" if output.truncated else f"is not JSON ({error})"
            text = f"its stdout {why}. It must print one JSON value there, and all else on stderr."
            raise Retry(f"{text}\n{tail(output, _ERROR_CHARS)}".strip(), reason="invalid_output") from None


def _ending(exit_code: int) -> str:
    names = {-number: number.name for number in signal.Signals}
    return f"was killed by {names[exit_code]}" if exit_code in names else f"exited with {exit_code}"


def _with_task(command: list[str], task: str) -> list[str]:
    if "\0" in task:
        raise Reject("an argument cannot hold NUL. Such a task must go on stdin.", reason="invalid_payload")
    for place, word in enumerate(command):
        if word.startswith(PLACEHOLDER) and task.startswith("-") and "--" not in command[:place]:
            text = 'a task that begins with "-" would be read as an option. Put "--" before "{task}".'
            raise Reject(text, reason="invalid_payload")
    return [word.replace(PLACEHOLDER, task) for word in command]
