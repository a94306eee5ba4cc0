"""The fork server's surveys: which are needed, who waits for each, and what comes of their reports.

The listed classes are surveyed one after another, so that each finds the libraries of the last already
imported. A class that comes later is surveyed at its first start. A survey that fails pins nothing: the actor
then gets a fresh interpreter and reports the cause as its own, and the next start brings another survey.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os
import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

import msgspec

from ...protocols.control_frames import Preload
from ...protocols.specs import Child
from ..system import launch, processes
from ..usercode import loading
from ..worker import exiting
from . import child, orphans, preloading, signals, slow_imports
from .descriptors import ActorDescriptors
from .sharing import Catalog, ImportReport
from .survey import survey

_SPOILED = (
    "bulkheads: a library of {} left a thread or an unshareable module in the fork server, so each new "
    "actor now starts a fresh interpreter. If a __preload__ does that, move it to __init__."
)
_OVERTIME_S = 1.0
"""So that the supervisor process is the first to give up on an import, and says why."""


@dataclass(eq=False)
class Survey:
    process: str
    paths: list[str]
    files: dict[str, bytes]
    """Where its modules are, if another class of the same module has been surveyed."""
    due_at: float
    waiting: set[str] = field(default_factory=set)

    def run(self, origin: child.ForkTemplate, ends: ActorDescriptors, leave: Callable[[], None]) -> NoReturn:
        """In a fresh fork. It ends as a killed actor does, since no exit hook is meant for it."""
        try:
            child.detach(origin, leave)
            processes.set_name("bulkheads-survey")
            stderr, null = os.dup(2), os.open(os.devnull, os.O_WRONLY)
            for standard in (1, 2):  # each actor prints it all again
                os.dup2(null, standard)
            os.environ[orphans.MARKER] = self.process
            signals.release()
            loading.find_in(self.files)
            pid = os.getpid()
            with (
                exiting.removing_temporary_files(),
                slow_imports.warning_if_slow(self.paths[0], stderr),
                preloading.collecting_seldom(),
            ):
                report = survey(self.paths)
            report.variables.add(os.fsencode(orphans.MARKER))
            if os.getpid() == pid:  # else an import forked, and this is the copy
                with open(ends.stack, "wb") as file:
                    file.write(msgspec.msgpack.encode(report))
            os._exit(0)
        finally:
            os._exit(1)


class Surveys:
    def __init__(self, preload: Preload) -> None:
        self._preload = preload
        self._catalog = Catalog()
        self._listed = [] if preload.runs_user_code else list(preload.modules)
        self._serials = itertools.count(1)
        self._running: dict[str, Survey] = {}
        self._ended: deque[tuple[Survey, bytes]] = deque()
        self._released: set[str] = set()
        """Processes whose survey failed."""
        self.is_importing = False

    @property
    def is_loading(self) -> bool:
        return bool(self._listed or self._running)

    @property
    def has_news(self) -> bool:
        return bool(self._ended)

    @property
    def due_at(self) -> float:
        return min(each.due_at for each in self._running.values()) if self._running else math.inf

    def overdue(self, now: float) -> list[Survey]:
        late = [each for each in self._running.values() if now >= each.due_at]
        for each in late:
            each.due_at = math.inf
        return late

    def next_listed(self) -> Survey | None:
        if self._running or not self._listed:
            return None
        paths = list(self._listed)
        del self._listed[0]
        return self._add(paths, self._preload.timeout_s)

    def request(self, process: str, spec: Child) -> Survey | None:
        """Have this process wait for a survey, if it needs one. Returns one that is yet to be begun."""
        path = spec._actor_path
        if process in self._released or not self._is_surveyed(spec) or path in self._catalog.reports:
            self._released.discard(process)
            return None
        new = None if path in self._running else self._add([path], spec.start_timeout_s)
        self._running[path].waiting.add(process)
        return new

    def holds_up(self, process: str) -> bool:
        return any(process in each.waiting for each in self._running.values())

    def forget(self, process: str) -> None:
        """A survey that nobody waits for any more is due at once."""
        self._released.discard(process)
        for each in self._running.values():
            if process in each.waiting:
                each.waiting.remove(process)
                each.due_at = each.due_at if each.waiting else 0

    def end(self, ended: Survey, written: bytes) -> None:
        self._ended.append((ended, written))

    def take_in(self, meanwhile: Callable[[], None]) -> bool:
        """Pin and import what the ended surveys found. Returns whether there were any."""
        has_news = self.has_news
        while self._ended:
            ended, written = self._ended.popleft()
            with contextlib.suppress(msgspec.DecodeError):
                self._share(msgspec.msgpack.decode(written, type=ImportReport), meanwhile)
            del self._running[ended.paths[0]]
            if ended.paths[0] not in self._catalog.reports:
                self._released |= ended.waiting
        return has_news

    def start_of(self, name: str, spec: Child) -> child.ChildStart:
        if not self._is_surveyed(spec):
            return child.ChildStart(name, spec, launch.needs_exec(spec), None)
        report = self._catalog.reports.get(spec._actor_path)
        is_exec = report is None or self._catalog.needs_fresh_interpreter(spec._actor_path)
        return child.ChildStart(name, spec, is_exec, report.code.files if report else {})

    def _is_surveyed(self, spec: Child) -> bool:
        return not (self._preload.runs_user_code or spec.start_method or launch.needs_exec(spec))

    def _add(self, paths: list[str], timeout_s: float) -> Survey:
        module = paths[0].partition(":")[0] + ":"
        known = (
            report.code.files for path, report in self._catalog.reports.items() if path.startswith(module)
        )
        due_at = time.monotonic() + timeout_s + _OVERTIME_S
        new = Survey(f"survey{next(self._serials)}", paths, next(known, {}), due_at)
        self._running[paths[0]] = new
        return new

    def _share(self, report: ImportReport, meanwhile: Callable[[], None]) -> None:
        loading.pin(report.code)
        report.code.compiled.clear()
        names, refused = self._catalog.admit(report)
        self._listed = [path for path in self._listed if path not in report.classes]
        self.is_importing = True
        if not preloading.import_libraries(names, refused, meanwhile):
            self._catalog.spoil()
            print(_SPOILED.format(report.classes[0]), file=sys.stderr)
        self.is_importing = False
