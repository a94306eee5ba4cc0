"""The fork server's loop.

Each `Fork` is answered by exactly one `Exited`, after a `Forked` unless the fork itself failed.
An actor is *living* until it is reaped, and then *ended* until its subprocesses are gone too.
Only living actors are signalled, since only their pids are sure to be theirs.
Nothing here waits, except in `select`.

A `Fork` is deferred until its class has been surveyed, and while libraries are being imported. The loop
turns between the modules of such an import, so only new processes wait for it.
"""

from __future__ import annotations

import contextlib
import math
import os
import selectors
import signal
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NoReturn

from ...protocols import spec_codec
from ...protocols.control_frames import (
    Deferred,
    Dump,
    Dumped,
    Exited,
    Fork,
    Forked,
    Frozen,
    Idle,
    Kill,
    Loaded,
    Probe,
    Signal,
    ToForkServer,
    wire_text,
)
from ...protocols.envelope import Failure
from ...protocols.specs import Child
from ..logs.collect import OutputCollector, Source
from ..logs.terminal import NonBlockingWriter
from ..logs.writer import short_name
from ..system import processes
from ..system.channel import Channel
from . import signals, stack_requests
from .child import ForkTemplate, run_child
from .descriptors import ActorDescriptors, CrashFiles, HighDescriptors
from .memory import MemoryWatch
from .orphans import PATIENCE_S, OrphanReaper
from .surveys import Survey, Surveys

_DUMP_WAIT_S = 0.1
_DUMP_RECHECK_S = 0.002
_NOTES_PER_TURN = 8  # So that a thousand forks do not hold up the news of a death.


@dataclass(eq=False)
class _Actor:
    process: str
    pid: int
    evidence: CrashFiles
    sources: dict[str, Source]
    frozen: bool = False
    is_cleaning_up: bool = False
    cause: Failure | None = None
    code: int = 0
    report_by: float = math.inf
    survey: Survey | None = None
    """Set if it is no actor, but a survey. It is watched as one, so that its subprocesses end with it."""


class Server:
    def __init__(self, channel: Channel[ToForkServer], origin: ForkTemplate, taken: signals.Signals) -> None:
        self._channel = channel
        self._origin = origin
        self._signals = taken
        self._wakeup_fd = taken.listen()
        self._selector = selectors.DefaultSelector()
        self._selector.register(channel, selectors.EVENT_READ)
        self._selector.register(self._wakeup_fd, selectors.EVENT_READ)
        self._dumps = stack_requests.StackRequests(channel.send)
        self._output = OutputCollector(origin.preload.logs, self._selector, channel, self._dumps.hear)
        self._awaiting_room: set[object] = set()
        self._shelf = HighDescriptors()

        self._inbox: deque[ToForkServer] = deque()
        self._pids: dict[str, int] = {}
        self._living: dict[int, _Actor] = {}
        self._ended: list[_Actor] = []
        self._kill_by: dict[_Actor, float] = {}
        self._orphans = OrphanReaper(self._living, self._pids)
        self._memory = MemoryWatch(self._orphans)
        self._surveys = Surveys(origin.preload)
        self._deferred: dict[str, list[Fork | Signal]] = {}
        self._is_loaded = False

    def run(self, early_notes: Iterable[ToForkServer]) -> None:
        """Serve until the supervisor process is gone."""
        self._inbox.extend(early_notes)
        while not self._channel.closed:
            self._prepare()
            self._turn(self._timeout_s())
        processes.kill_descendants()
        for remaining in (*self._living.values(), *self._ended):
            for source in remaining.sources.values():
                self._output.finish(source)
        for relay in self._output.relays:
            relay.finish(0.2)

    def _prepare(self) -> None:
        """Take in the surveys that have ended, begin the next, and go on with what waited for them."""
        surveys = self._surveys
        has_news = surveys.take_in(meanwhile=lambda: self._turn(0))
        while survey := surveys.next_listed():
            self._begin_survey(survey)
        if not self._is_loaded and not surveys.is_loading:
            self._is_loaded = has_news = True
            self._channel.send(Loaded(self._origin.preload.generation))
        if has_news:
            deferred, self._deferred = self._deferred, {}
            self._inbox.extendleft(reversed([note for notes in deferred.values() for note in notes]))

    def _turn(self, timeout_s: float | None) -> None:
        self._await_room()
        reaped = False
        for key, _ in self._selector.select(timeout_s):
            if key.data is not None:
                self._output.read(key.data)
            elif key.fileobj is self._channel:
                self._channel.flush()
                self._inbox.extend(self._channel.receive())
            elif isinstance(key.fileobj, NonBlockingWriter):
                key.fileobj.flush()
            else:
                os.read(self._wakeup_fd, 4096)
                reaped = self._reap()
        if self._channel.closed:
            return
        now = time.monotonic()
        if self._ended or (reaped and self._orphans.dying) or now >= self._orphans.due_at:
            self._report_ended(now)
        for _ in range(min(len(self._inbox), _NOTES_PER_TURN)):
            self._obey(self._inbox.popleft())
        self._output.tend(now)
        self._dumps.check(now)
        for survey in self._surveys.overdue(now):
            if running := self._find(survey.process):
                self._kill(running, with_stack=False)
        for pid, why in self._memory.check(now):
            self._living[pid].cause = Failure(reason="crashed", text=why)
            self._kill(self._living[pid], with_stack=True)
        for doomed, deadline in list(self._kill_by.items()):
            if now >= deadline or doomed.frozen or (not doomed.is_cleaning_up and doomed.evidence.has_dump()):
                self._kill(doomed, with_stack=False)

    def _timeout_s(self) -> float | None:
        if self._inbox or self._surveys.has_news:
            return 0
        if self._kill_by:
            return _DUMP_RECHECK_S
        report_by = self._ended[0].report_by if self._ended else math.inf
        timed = (self._memory, self._output, self._dumps, self._orphans, self._surveys)
        due_at = min(report_by, *(each.due_at for each in timed))
        return None if due_at == math.inf else due_at - time.monotonic()

    def _await_room(self) -> None:
        """Watch for writability only while there is something to write."""
        writers: list[Channel[ToForkServer] | NonBlockingWriter] = [self._channel, *self._output.relays]
        for writer in writers:
            if bool(writer.pending) == (writer in self._awaiting_room):
                continue
            self._awaiting_room ^= {writer}
            if writer is self._channel:
                self._selector.modify(
                    writer, selectors.EVENT_READ | (writer.pending and selectors.EVENT_WRITE)
                )
            elif writer.pending:
                self._selector.register(writer, selectors.EVENT_WRITE)
            else:
                self._selector.unregister(writer)

    def _obey(self, note: ToForkServer) -> None:
        match note:
            case Fork():
                self._fork(note)
            case Kill() if self._deferred.pop(note.process, None):
                self._surveys.forget(note.process)
                self._channel.send(Exited(note.process, -signal.SIGKILL))
            case Signal() if note.process in self._deferred:
                self._deferred[note.process].append(note)
            case Kill() if note.clean_up_s and (target := self._find(note.process)) and not target.frozen:
                target.is_cleaning_up, self._kill_by[target] = True, time.monotonic() + note.clean_up_s
                _send(target, signals.INTERRUPT)
            case Kill() if target := self._find(note.process):
                self._kill(target, with_stack=note.with_stack)
            case Probe() if (target := self._find(note.process)) and target.evidence.cursor() % 2 == 0:
                self._channel.send(Idle(note.process))
            case Dump():
                self._dump(note.process)
            case Signal() if target := self._find(note.process):
                if number := signal.Signals.__members__.get(note.name):
                    _send(target, number)
                else:
                    self._output.stderr.write(f"bulkheads: {note.name!a} is not a signal\n".encode())

    def _find(self, process: str) -> _Actor | None:
        found = self._living.get(self._pids.get(process, 0))
        return found if found and found.process == process else None

    def _dump(self, process: str) -> None:
        if (target := self._find(process)) and not target.frozen:
            self._dumps.ask(process, target.pid, target.sources["log"].fd)
        elif process in self._deferred:
            self._channel.send(Dumped(process, "", stack_requests.IMPORTING))
        else:
            self._channel.send(
                Dumped(process, "", stack_requests.STOPPED if target else stack_requests.ENDED)
            )

    def _fork(self, note: Fork) -> None:
        try:
            spec = spec_codec.decode_child(note.spec)
            if self._must_defer(note, spec):
                self._deferred[note.process] = [note]
                self._channel.send(Deferred(note.process))
                return
            name = short_name(note.actor or spec.name)
            start = self._surveys.start_of(name, spec)
            pid, evidence = self._split(lambda ends: run_child(note, start, self._origin, ends, self._leave))
        except Exception as error:
            text = wire_text(f"its process could not be made: {error}")
            self._channel.send(Exited(note.process, 1, cause=Failure(reason="crashed", text=text)))
            return
        self._channel.send(Forked(note.process, pid))
        self._pids[note.process] = pid
        sources = {key: Source(note.process, name, pid, key, fd) for key, fd in evidence.streams.items()}
        self._living[pid] = _Actor(note.process, pid, evidence, sources)
        for source in sources.values():
            self._output.watch(source)
        if spec.max_memory_mb is not None:
            self._memory.watch(pid, spec.max_memory_mb, forked=not start.is_exec)

    def _must_defer(self, note: Fork, spec: Child) -> bool:
        if not self._is_loaded or self._surveys.is_importing:
            return True
        if survey := self._surveys.request(note.process, spec):
            self._begin_survey(survey)
        return self._surveys.holds_up(note.process)

    def _begin_survey(self, survey: Survey) -> None:
        try:
            pid, evidence = self._split(lambda ends: survey.run(self._origin, ends, self._leave))
        except OSError:
            self._surveys.end(survey, b"")
            return
        self._pids[survey.process] = pid
        self._living[pid] = _Actor(survey.process, pid, evidence, {}, survey=survey)

    def _split(self, run_child: Callable[[ActorDescriptors], NoReturn]) -> tuple[int, CrashFiles]:
        evidence = CrashFiles(self._shelf)
        try:
            with signals.held():
                if (pid := os.fork()) == 0:
                    run_child(evidence.actor_ends)
        except Exception:
            evidence.close()
            raise
        finally:
            for fd in evidence.actor_ends:
                os.close(fd)
        return pid, evidence

    def _leave(self) -> None:
        """In a new actor, close what is ours. No object is freed, since that would copy its page."""
        if processes.LINUX:  # A kqueue is not inherited.
            os.close(self._selector.fileno())
        self._shelf.close_all()
        for relay in self._output.relays:
            relay.close()
        self._signals.give_back()

    def _kill(self, target: _Actor, *, with_stack: bool) -> None:
        self._memory.forget(target.pid)
        if not with_stack or target.frozen:
            self._kill_by.pop(target, None)
            _send(target, signal.SIGKILL)
        elif target not in self._kill_by:
            target.evidence.expect_dump()
            self._kill_by[target] = time.monotonic() + _DUMP_WAIT_S
            _send(target, signals.DUMP_STACK)

    def _reap(self) -> bool:
        """Take in every change of a child's state. Returns whether there was any."""
        changed = False
        with contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG | os.WUNTRACED | os.WCONTINUED))[0]:
                changed = True
                if child := self._living.get(result[0]):
                    self._note_status(child, result[1])
        return changed

    def _note_status(self, child: _Actor, status: int) -> None:
        if os.WIFSTOPPED(status) or os.WIFCONTINUED(status):
            if child.frozen != os.WIFSTOPPED(status):
                child.frozen = not child.frozen
                self._channel.send(Frozen(child.process, child.frozen))
            if child.frozen:
                self._dumps.refuse(child.process, stack_requests.STOPPED)
            return
        del self._living[child.pid]
        self._dumps.refuse(child.process, stack_requests.ENDED)
        self._kill_by.pop(child, None)
        self._memory.forget(child.pid)
        child.code = os.waitstatus_to_exitcode(status)
        child.report_by = time.monotonic() + PATIENCE_S
        self._ended.append(child)
        if not processes.LINUX:  # Orphans do not come to us here, so its group is all that we can reach.
            with contextlib.suppress(OSError):
                os.killpg(child.pid, signal.SIGKILL)

    def _report_ended(self, now: float) -> None:
        waiting = self._orphans.sweep({ended.pid for ended in self._ended}, now)
        candidates, self._ended = self._ended, []
        for ended in candidates:
            if ended.pid in waiting and now < ended.report_by:
                self._ended.append(ended)
            else:
                self._report(ended)

    def _report(self, ended: _Actor) -> None:
        for source in ended.sources.values():
            self._output.finish(source)
        evidence = ended.evidence
        if ended.survey:
            self._surveys.end(ended.survey, b"" if ended.code else evidence.written())
        else:
            stderr = ended.sources["stderr"].tail.decode(errors="replace")
            self._channel.send(
                Exited(ended.process, ended.code, evidence.cursor(), evidence.stack(), stderr, ended.cause)
            )
        evidence.close()
        if self._pids.get(ended.process) == ended.pid:
            del self._pids[ended.process]


def _send(target: _Actor, number: int) -> None:
    with contextlib.suppress(OSError):
        os.kill(target.pid, number)
