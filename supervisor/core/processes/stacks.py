"""Requests for the stacks of live processes. Each is answered once every process has spoken or ended."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....protocols import control_frames
from ....protocols.records import Stack
from ..tick import Tick
from .process import Process

Answer = Callable[[list[dict[str, Any]]], None]


class Stacks:
    def __init__(self, tick: Tick) -> None:
        self._tick = tick
        self._asked: dict[str, list[Callable[[str, str], None]]] = {}

    def request(self, processes: list[Process], answer: Answer) -> None:
        found: dict[str, Stack] = {}

        def ask(process: Process) -> None:
            def hear(text: str, problem: str) -> None:
                found[process.id] = Stack(process.box.name, process.pid or 0, text, problem or None)
                if len(found) == len(processes):
                    answer([vars(found[process.id]) for process in processes])

            if process.id not in self._asked:
                self._tick.to_forkserver.append(control_frames.Dump(process.id))
            self._asked.setdefault(process.id, []).append(hear)

        for process in processes:
            ask(process)
        if not processes:
            answer([])

    def hear(
        self, process: Process, text: str = "", problem: str = "It ended before it could answer."
    ) -> None:
        for listener in self._asked.pop(process.id, ()):
            listener(text, problem)
