"""Why a process ended, and who pays for it."""

from __future__ import annotations

import math
import re
import signal
from dataclasses import dataclass, replace

from ....protocols.control_frames import Exited, wire_text
from ....protocols.envelope import Failure
from ....protocols.frames import ConsumerEnded
from ....runtime.system.processes import describe_exit
from ...tree import Exit
from .process import Consumer, Phase, Process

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
    is_free: bool = False
    """Another consumer is known to be the cause, so this is not even counted as an interruption."""
    company: int = 0
    """If set, it was one of several that may have caused it, and is to run among at most so many."""
    was_up: bool = True
    was_told: bool = False
    has_quit: bool = False
    has_raised: bool = False

    @property
    def has_crashed(self) -> bool:
        return self.how in (Exit.CRASHED, Exit.MESSAGE) and (self.was_up or not self.was_told)


def classify_exit(process: Process, exited: Exited | None) -> tuple[ExitCause, dict[Consumer, ExitCause]]:
    """For the process, and for each consumer. `exited` is None if it was lost with the fork server."""
    if process.is_shared and process.ready and exited:
        held = [c for c in process.consumers.values() if c.in_flight or c.phase is Phase.STARTING]
        running = [consumer for consumer in held if consumer.ordinal <= exited.cursor // 2]
        cause = _classify(process, exited, 1 if running else 0, True)
    elif exited and process.lone:
        ordinal, is_running = divmod(exited.cursor, 2)
        begun = max(0, min(ordinal - process.lone.first + 1, len(process.lone.in_flight)))
        cause = _classify(process, exited, begun, bool(is_running))
    else:
        cause = _classify(process, exited, int(process.holds_mail), False)
    cause = replace(cause, was_up=process.ready, was_told=process.stop_by is not None, has_quit=process.quit)
    if not (process.is_shared and process.ready and exited):
        return cause, {
            c: replace(cause, begun=min(cause.begun, len(c.in_flight))) for c in process.consumers.values()
        }
    spared = ExitCause(Exit.REPLACED if cause.has_crashed else cause.how, cause.failure, 0, was_told=True)
    causes = dict.fromkeys(process.consumers.values(), spared)
    for consumer in running:
        causes[consumer] = _share_of(
            consumer, len(running), cause, replace(spared, begun=len(consumer.in_flight))
        )
    if process.kill_reason == "stuck" and not any(each.has_crashed for each in causes.values()):
        cause = replace(cause, how=Exit.REPLACED)
    return cause, causes


def _share_of(consumer: Consumer, running: int, cause: ExitCause, spared: ExitCause) -> ExitCause:
    """Nothing tells which of several killed their process. Halving their company finds it in a few deaths."""
    process, suspicion = consumer.process, consumer.suspicion
    if not cause.has_crashed:
        return spared
    if process.kill_reason == "stuck":
        is_stuck = consumer.interruption == "overdue" and process.blocked_by in (None, consumer)
        failure = _timeout(cause.failure, f"{_overdue(consumer)}, so it was killed")
        return _blamed(consumer, failure) if is_stuck else replace(spared, is_free=True)
    if running == 1 and suspicion and suspicion.company == 1:
        return replace(_blamed(consumer, cause.failure), outside=cause.outside)
    before = suspicion.company if suspicion else running + 1
    company = max(1, min(before, running) // 2)
    return replace(spared, company=company, is_free=company < before)


def _timeout(failure: Failure, text: str) -> Failure:
    return Failure("timeout", text, "", failure.traceback)


def _blamed(consumer: Consumer, failure: Failure) -> ExitCause:
    if consumer.in_flight:
        return ExitCause(Exit.MESSAGE, failure, 1, 0)
    return ExitCause(Exit.CRASHED, failure, 0, was_up=consumer.is_up)


def classify_end(consumer: Consumer, ended: ConsumerEnded) -> ExitCause:
    """Of one consumer, while its process goes on."""
    failure = ended.failure or Failure("normal", "it was put to sleep")
    if failure.reason == "normal":
        was_told = consumer.phase is Phase.ENDING or consumer.process.phase is Phase.ENDING
        return ExitCause(Exit.NORMAL, failure, 0, was_told=was_told, has_quit=ended.failure is not None)
    if failure.reason == "interrupted" and consumer.interruption == "overdue":
        failure = _timeout(failure, f"{_overdue(consumer)}, so it was interrupted")
    elif failure.reason == "interrupted":
        return ExitCause(Exit.REPLACED, failure, len(consumer.in_flight), is_free=True)
    if ended.was_running or not consumer.in_flight:
        return replace(_blamed(consumer, failure), has_raised=failure.reason == "crashed")
    return ExitCause(Exit.CRASHED, failure, 0)


def _overdue(consumer: Consumer) -> str:
    spec = consumer.process.spec
    if consumer.in_flight or not consumer.number:
        doing = "waited for its stream to be read" if consumer.awaited_reader else "ran"
        if consumer.interruption == "cancel":
            return "its handler went on after it was cancelled"
        allowed_s = consumer.process.allowed_s(consumer.in_flight[0]) if consumer.in_flight else None
        if allowed_s not in (None, spec.handler_timeout_s):
            return f"its handler {doing} past its own timeout_s={allowed_s:g}"
        return f"its handler {doing} past handler_timeout_s={spec.handler_timeout_s or math.inf:g}"
    if consumer.is_up:
        return f"it did not stop within shutdown_s={spec.shutdown_s:g}"
    return f"it was not up within start_timeout_s={spec.start_timeout_s:g}"


def _classify(process: Process, exited: Exited | None, begun: int, running: bool) -> ExitCause:
    if exited is None:
        if process.kill_reason == "start":
            return ExitCause(Exit.CRASHED, _explain(process, Exited(process.id, -signal.SIGKILL)), 0)
        failure = Failure("interrupted", "the fork server died, and its actors with it")
        return ExitCause(Exit.LOST, failure, begun)

    failure = _explain(process, exited)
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
        return Failure("crashed", said.text, said.type, _join(evidence), said.attributes)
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
        case "overdue" | "stuck":
            late = (each for each in process.consumers.values() if each is process.lone or each.interruption)
            return "timeout", next(map(_overdue, late), "one of its handlers did not end when interrupted")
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
