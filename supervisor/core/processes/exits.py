"""Why a process ended, and who pays for it."""

from __future__ import annotations

import re
import signal
from dataclasses import dataclass

from ....protocols.control_frames import Exited, wire_text
from ....protocols.envelope import Failure
from ....runtime.system.processes import describe_exit
from ...tree import Exit
from .process import Process

_REFUSAL = re.compile(r"^bulkheads: \S+ cannot start: (.+)\n\Z", re.MULTILINE)
"""How a process that could not be set up says why, having no socket yet."""
_FROM_OUTSIDE = (-signal.SIGKILL, -signal.SIGTERM)


@dataclass(frozen=True)
class ExitCause:
    how: Exit
    failure: Failure
    begun: int
    """How many of the held messages it had begun. Their handlers may have had effects."""
    culprit: int | None = None
    """The place of the held message that pays."""
    outside: bool = False
    """Something killed it that the message may have had no part in."""


def classify_exit(process: Process, exited: Exited | None) -> ExitCause:
    """`exited` is None if the process was lost with the fork server."""
    if exited is None:
        if process.kill_reason == "start":
            return ExitCause(Exit.CRASHED, _explain(process, Exited(process.id, -signal.SIGKILL)), 0)
        failure = Failure("interrupted", "the fork server died, and its actors with it")
        return ExitCause(Exit.LOST, failure, min(1, len(process.in_flight)))

    failure = _explain(process, exited)
    ordinal, running = divmod(exited.cursor, 2)
    place = ordinal - process.first
    begun = max(0, min(place + 1, len(process.in_flight)))
    if process.kill_reason == "dismissed":
        return ExitCause(Exit.REPLACED, Failure("interrupted", "its reload was abandoned"), begun)
    if not process.ready:
        return ExitCause(Exit.CRASHED, failure, 0)
    if process.kill_reason == "cancel" or process.recovered:
        return ExitCause(Exit.REPLACED, Failure("interrupted", "its process was replaced"), begun)
    if process.kill_reason == "shutdown" or (process.exit_by is not None and process.exit_reason is None):
        return ExitCause(Exit.NORMAL, failure, begun)
    if running and begun:
        outside = exited.code in _FROM_OUTSIDE and not (
            process.kill_reason or process.exit_reason or exited.cause
        )
        return ExitCause(Exit.MESSAGE, failure, begun, begun - 1, outside or process.kill_reason == "frozen")
    if begun:
        return ExitCause(Exit.MESSAGE, failure, begun)
    is_clean = exited.code == 0 and not (process.kill_reason or process.exit_reason)
    return ExitCause(Exit.NORMAL if is_clean else Exit.CRASHED, failure, 0)


def _explain(process: Process, exited: Exited) -> Failure:
    stderr = "\n".join(exited.stderr.strip().splitlines()[-20:])
    evidence = [exited.stack.strip(), stderr and f"Last lines of stderr:\n{stderr}"]
    if said := process.exit_reason:
        evidence[0] = said.traceback.strip()
        return Failure("crashed", said.text, said.type, _join(evidence))
    if not process.ready and exited.code == 1 and (refusal := _REFUSAL.search(exited.stderr)):
        return Failure("crashed", wire_text(refusal[1]))
    reason, why = _cause(process, exited)
    ending = describe_exit(exited.code)
    text = f"{why}, so it was killed ({ending})" if why else f"its process ended with {ending}"
    if not why and exited.code == -signal.SIGKILL:
        text += ", from outside or from the system's out-of-memory killer"
    return Failure(reason, text, "", _join(evidence))


def _cause(process: Process, exited: Exited) -> tuple[str, str]:
    spec = process.spec
    if exited.cause:
        return exited.cause.reason, exited.cause.text
    if exited.code == -signal.SIGPROF and spec.max_cpu_s:
        return "timeout", f"its handler used more CPU time than max_cpu_s={spec.max_cpu_s:g}"
    match process.kill_reason:
        case "start":
            return "timeout", f"it was not up within start_timeout_s={spec.start_timeout_s:g}"
        case "overdue":
            doing = "waited for its stream to be read" if process.awaited_reader else "ran"
            return "timeout", f"its handler {doing} past handler_timeout_s={spec.handler_timeout_s:g}"
        case "frozen":
            return (
                "timeout",
                f"it stayed stopped by a signal past heartbeat_timeout_s={spec.heartbeat_timeout_s:g}",
            )
        case "silent":
            return (
                "timeout",
                f"it was silent outside any handler past heartbeat_timeout_s={spec.heartbeat_timeout_s:g}",
            )
        case "garbled":
            return "crashed", "it sent the node a malformed frame"
        case "shutdown":
            return "interrupted", f"it did not stop within shutdown_s={spec.shutdown_s:g}"
    return "crashed", ""


def _join(parts: list[str]) -> str:
    return wire_text("\n\n".join(part for part in parts if part), 24_000)
