"""The kinds of stage, as users declare them. Each list of stages runs in order, unless one says otherwise."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from ..delegation.tasks import Kind, Target

END = "end"
"""As a `next` or a case: leave this list of stages."""


@dataclass(frozen=True)
class Step:
    """What every kind of stage has."""

    name: str
    _: KW_ONLY
    next: str | None = None
    max_loops: int = 3
    """How often in one run it may send the work back to an earlier stage."""

    def _walk(self) -> Iterator[Step]:
        yield self


@dataclass(frozen=True)
class Stage(Step):
    """Give the last result to an actor or an agent, and pass its reply on."""

    to: Target
    _: KW_ONLY
    kind: Kind = None
    sees: Sequence[str] = ()
    timeout_s: float = 3600
    allow_empty: bool = False


@dataclass(frozen=True)
class Review(Stage):
    """Ask for a `Verdict` on the last result, which then goes on unchanged, or back with the findings."""

    _: KW_ONLY
    back_to: str | None = None


@dataclass(frozen=True)
class Gate(Step):
    """Let the last result on only if it has `evidence`, and the gate finds the same for itself."""

    _: KW_ONLY
    command: Sequence[str] | None = None
    files: Sequence[str] | None = None
    tests: Sequence[str] | None = None
    min_tests: int = 1
    cwd: str | os.PathLike[str] | None = None
    timeout_s: float = 600
    back_to: str | None = None


@dataclass(frozen=True)
class SignOff(Step):
    """Park until a person approves the last result. A rejection goes `back_to` a stage, or ends the run."""

    question: str = ""
    _: KW_ONLY
    timeout_s: float = 7 * 86_400
    back_to: str | None = None


@dataclass(frozen=True)
class Branch(Step):
    """Go to the stage that `cases` names for a field of the last result, or for a function's value."""

    on: str | Callable[[Any], Any]
    cases: Mapping[Any, str] = field(default_factory=dict)
    _: KW_ONLY
    default: str | None = None


@dataclass(frozen=True)
class Parallel(Step):
    """Give the last result to each track. `reducer` gets each one's result, as the argument of its name."""

    tracks: Mapping[str, Sequence[Step]]
    _: KW_ONLY
    reducer: Callable[..., Any] | None = None

    def _walk(self) -> Iterator[Step]:
        yield self
        for track in self.tracks.values():
            yield from walk(track)


def walk(stages: Sequence[Step]) -> Iterator[Step]:
    for stage in stages:
        yield from stage._walk()


def case_key(value: Any) -> str:
    """As TOML would write it, whose keys are always text."""
    value = getattr(value, "value", value)
    return str(value).lower() if isinstance(value, bool) else str(value)
