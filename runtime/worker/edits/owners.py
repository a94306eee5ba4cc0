"""Which step made a change: the one whose code was running.

The state is looked at whenever another step's code, or the handler's own, begins to run. For tasks that is
exact, since the event loop tells of each switch. A thread counts as running from when it begins a step or
uses `self.state`.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any

import msgspec

from ..step_effects import StepEffects, active_steps
from .format import Edits
from .recorder import Recorder
from .replay import Checksums, field_of
from .source import captures_of, code_of, code_with_callees, intent_of

_Steps = tuple[StepEffects, ...]


class Owners:
    """For one attempt."""

    def __init__(self, root: dict[str, Any], version: int, checksums: Checksums) -> None:
        self._root = root
        self._version = version
        self._checksums = checksums
        self._functions: dict[int, Any] = {}
        self._lock = threading.RLock()
        self._recorder: Recorder | None = None
        self._running: _Steps = ()
        self._blocking: list[_Steps] = []
        """The steps that have a thread to themselves, and so run whenever nothing else is known to."""
        self._codes: dict[int, set[CodeType]] = {}
        """For each step that records, by its id: the code that it is known to have run."""

    @property
    def is_recording(self) -> bool:
        return bool(self._codes)

    @contextlib.contextmanager
    def recording(self, step: StepEffects, function: Any, *, blocks: bool) -> Iterator[None]:
        """Around the function of the innermost step that is under way."""
        with self._lock:
            self._codes[id(step)], self._functions[id(step)] = set(code_of(function)), function
            steps = self._recording_steps()
            self._switch(steps)
            self._blocking += [steps] * blocks
        try:
            yield
        finally:
            with self._lock:
                self._blocking = [other for other in self._blocking if other is not steps]
                self._look()
                del self._codes[id(step)], self._functions[id(step)]
                self._running = self._recording_steps() or self._in_background()

    def note_running(self, frame: FrameType | None = None) -> None:
        with self._lock:
            self._switch(steps := self._recording_steps())
            if steps and frame and frame.f_code not in (codes := self._codes[id(steps[-1])]):
                codes.update(code_with_callees(frame.f_code, frame.f_globals))

    def note_paused(self) -> None:
        with self._lock:
            if self._blocking:
                self._switch(self._in_background())

    @contextlib.contextmanager
    def replaying(self, edits: list[Edits]) -> Iterator[None]:
        """What a skipped step does again belongs to the steps around it as it is."""
        with self._lock:
            before = self._running
            self._switch(())
            yield
            for step in active_steps.get():
                step.edits += map(_without_captures, edits)
            self._switch(self._recording_steps() or before)

    def _in_background(self) -> _Steps:
        return self._blocking[-1] if self._blocking else ()

    def _recording_steps(self) -> _Steps:
        """The innermost that records, and all around it, since to skip one of those is to skip it too."""
        steps = active_steps.get()
        while steps and id(steps[-1]) not in self._codes:
            steps = steps[:-1]
        return steps

    def _switch(self, steps: _Steps) -> None:
        if (steps[-1] if steps else None) is not (self._running[-1] if self._running else None):
            self._look()
            self._running = steps

    def _look(self) -> None:
        steps = self._running
        if self._recorder is None:
            self._recorder = Recorder(self._root)
            return
        codes = self._codes.get(id(steps[-1])) if steps else None
        if codes is None:
            self._recorder.look(None)
            return
        captures = [captures_of(self._functions.get(id(step))) for step in steps]
        if (look := self._recorder.look(functools.partial(intent_of, codes), captures)) and look.edits:
            fields = {field: self._checksums(field) for field in {*map(field_of, look.edits)}}
            shared_id = os.urandom(8)
            for step, origins in zip(steps, look.origins, strict=True):
                step.edits.append(Edits(shared_id, look.edits, origins, self._version, fields))


def _without_captures(edits: Edits) -> Edits:
    """For another step than the one whose function had them."""
    return msgspec.structs.replace(
        edits, origins=[each for each in edits.origins if each.source != "captures"]
    )


def report_switches(loop: asyncio.AbstractEventLoop, owners: Callable[[], Owners | None]) -> None:
    """A task runs only in callbacks that were given to `call_soon`, each in the task's own context."""
    call_soon = loop.call_soon

    def run(callback: Callable[..., object], *args: Any) -> None:
        if (before := owners()) and before.is_recording:
            before.note_running()
        try:
            callback(*args)
        finally:
            if (after := owners()) and after.is_recording:
                after.note_paused()

    loop.call_soon = functools.partial(call_soon, run)  # type: ignore[method-assign,assignment,arg-type]
