"""A workflow's stages as a graph, checked before anything runs. No I/O."""

from __future__ import annotations

import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from bulkheads import InvalidSpec

from ..errands import Task, only_handler
from . import fit
from .messages import Evidence, Verdict, Work
from .stages import END, Branch, Gate, Parallel, Review, Stage, Step, walk
from .tables import nearest

ClassOf = Callable[[str], type | None]
"""The class of the listed child with this name, if it can be known. Raises if there is no such child."""

Flow = list[tuple[str, Any]]
"""Each stage whose result can be here, with its type."""


@dataclass(frozen=True)
class Port:
    """How to give a stage its work."""

    kind: str
    takes: Any = Any
    gives: Any = Any
    takes_work: bool = False
    takes_nothing: bool = False

    @property
    def takes_findings(self) -> bool:
        return self.takes_work or (fit.is_open(self.takes) and not self.takes_nothing)


def subset_of(stages: Sequence[Step], names: Sequence[str]) -> list[Step]:
    """Naming a parallel stage keeps all of it. Naming a stage inside one keeps just that part."""
    kept: list[Step] = []
    for stage in stages:
        if stage.name in names:
            kept.append(stage)
        elif isinstance(stage, Parallel):
            tracks = {key: part for key, track in stage.tracks.items() if (part := subset_of(track, names))}
            kept += [dataclasses.replace(stage, tracks=tracks)] if tracks else []
    return kept


def place_of(stages: Sequence[Step], name: str) -> int | None:
    """Of that stage, or of the parallel stage that holds it."""
    return next((at for at, stage in enumerate(stages) if any(s.name == name for s in stage.walk())), None)


def exits(stages: Sequence[Step], place: int) -> list[str]:
    """Where the work can go from here, apart from being sent back."""
    stage = stages[place]
    if isinstance(stage, Branch):
        return list(dict.fromkeys([*stage.cases.values(), *filter(None, [stage.default])]))
    return [stage.next or (stages[place + 1].name if place + 1 < len(stages) else END)]


class Plan:
    """Making one raises `InvalidSpec` for all that would keep the workflow from finishing."""

    def __init__(self, stages: Sequence[Step], class_of: ClassOf) -> None:
        self.stages = stages
        self.by_name: dict[str, Step] = {}
        for stage in walk(stages):
            if self.by_name.setdefault(stage.name, stage) is not stage:
                raise InvalidSpec(f"two stages are named {stage.name!r}. Rename one.")
        self.ports = {s.name: _port(s, class_of) for s in walk(stages) if isinstance(s, Stage)}
        self._joins: dict[str, Any] = {}
        """Made once each, so that following a loop finds no new type."""
        self._check_paths(stages)
        self._check_types(stages, [("the caller", Any)])

    def _check_paths(self, stages: Sequence[Step]) -> None:
        names = [stage.name for stage in stages]
        onward = {stage.name: exits(stages, place) for place, stage in enumerate(stages)}
        for place, stage in enumerate(stages):
            for target in onward[stage.name]:
                if target not in (*names, END):
                    mend = nearest(target, [*names, END])
                    raise InvalidSpec(
                        f"stage {stage.name!r} leads to {target!r}, which is not in its list. {mend}"
                    )
            self._check_references(stages, place)
            for track in stage.tracks.values() if isinstance(stage, Parallel) else ():
                self._check_paths(track)
        for name in names:
            if name not in _reached(onward, names[0]):
                raise InvalidSpec(
                    f"stage {name!r} is unreachable: nothing leads to it. Remove it, or route to it."
                )
            if END not in _reached(onward, name):
                raise InvalidSpec(
                    f"from stage {name!r} no way leads to the end. Add a branch out of the loop."
                )

    def _check_references(self, stages: Sequence[Step], place: int) -> None:
        stage = stages[place]
        for name in stage.sees if isinstance(stage, Stage) else ():
            if name not in self.by_name:
                raise InvalidSpec(
                    f"stage {stage.name!r} sees {name!r}, which is no stage. {nearest(name, self.by_name)}"
                )
            if not self.ports[stage.name].takes_findings:
                raise InvalidSpec(
                    f"stage {stage.name!r} sees other results, so its handler must take Work[...]."
                )
        if (target := getattr(stage, "back_to", None)) is None:
            return
        earlier = [found.name for found in walk(stages[:place]) if type(found) is Stage]
        if target not in earlier:
            mend = nearest(target, earlier) if earlier else "Remove back_to."
            raise InvalidSpec(
                f"stage {stage.name!r} sends work back to {target!r}, "
                f"which is no earlier Stage of its list. {mend}"
            )
        if not self.ports[target].takes_findings:
            takes = fit.describe(self.ports[target].takes)
            raise InvalidSpec(
                f"stage {target!r} is sent findings by {stage.name!r}, so it must take Work[{takes}]."
            )

    def _check_types(self, stages: Sequence[Step], flow: Flow) -> Flow:
        """Follow each type along each path. Returns those that can come out at the end."""
        places = {stage.name: place for place, stage in enumerate(stages)}
        seen: dict[str, Flow] = {}
        queue = [(stages[0].name, item) for item in flow]
        while queue:
            name, item = queue.pop(0)
            if item not in seen.setdefault(name, []):
                seen[name].append(item)
                if name != END:
                    results = self._through(stages[places[name]], *item)
                    queue += [
                        (target, result) for target in exits(stages, places[name]) for result in results
                    ]
        return seen[END]

    def _through(self, stage: Step, source: str, gives: Any) -> Flow:
        if isinstance(stage, Parallel):
            return [(stage.name, self._join(stage, source, gives))]
        if isinstance(stage, Stage) and not (port := self.ports[stage.name]).takes_nothing:
            if gives is types.NoneType and not getattr(self.by_name.get(source), "allow_empty", False):
                raise InvalidSpec(f"stage {source!r} returns nothing, so {stage.name!r} would have no input.")
            _need(source, gives, f"stage {stage.name!r}", port.takes)
        if isinstance(stage, Review):
            _need(stage.name, self.ports[stage.name].gives, "a review", Verdict)
        elif isinstance(stage, Stage):
            return [(stage.name, self.ports[stage.name].gives)]
        elif isinstance(stage, Gate):
            _need(source, gives, f"the gate {stage.name!r}", Claim)
        elif isinstance(stage, Branch) and callable(stage.on):
            _need(
                source, gives, f"the branch {stage.name!r}", next(iter(hints_of(stage.on)[0].values()), Any)
            )
        elif isinstance(stage, Branch) and isinstance(stage.on, str):
            for choice in fit.choices_of(gives) if stage.on else ():
                if (fields := fit.fields_of(choice)) is not None and stage.on.split(".")[0] not in fields:
                    raise InvalidSpec(
                        f"the branch {stage.name!r} looks at {stage.on!r}, "
                        f"which {source!r} does not give. {nearest(stage.on, fields)}"
                    )
            if len(fit.choices_of(gives)) > 1:
                return [(source, Any)]  # which of them takes which way is known only as it runs
        return [(source, gives)]

    def _join(self, stage: Parallel, source: str, gives: Any) -> Any:
        ends = {name: self._check_types(track, [(source, gives)]) for name, track in stage.tracks.items()}
        if stage.reducer is None:
            fields = {name: flow[0][1] if len(flow) == 1 else Any for name, flow in ends.items()}
            return self._joins.setdefault(stage.name, TypedDict(f"the results of {stage.name}", fields))  # type: ignore[operator]
        try:
            inspect.signature(stage.reducer).bind(**ends)
        except TypeError as error:
            raise InvalidSpec(
                f"the reducer of {stage.name!r} must take the tracks {list(ends)} by name: {error}."
            ) from None
        takes, result = hints_of(stage.reducer)
        for name, flow in ends.items():
            for last, kind in flow:
                _need(last, kind, f"the reducer of {stage.name!r}", takes.get(name, Any))
        return result


class Claim(TypedDict):
    evidence: Evidence | None


def hints_of(function: Callable[..., Any]) -> tuple[dict[str, Any], Any]:
    """The types of a function's arguments, and of its result."""
    hints = (
        typing.get_type_hints(function, include_extras=True) if hasattr(function, "__annotations__") else {}
    )
    result = function if isinstance(function, type) else hints.get("return", Any)
    return {name: hints.get(name, Any) for name in inspect.signature(function).parameters}, result


def _need(source: str, gives: Any, taker: str, takes: Any) -> None:
    if why := fit.misfit(gives, takes):
        raise InvalidSpec(
            f"stage {source!r} gives {fit.describe(gives)}, and {taker} takes {fit.describe(takes)}: {why}. "
            "Change either type, or put a stage between them."
        )


def _reached(onward: dict[str, list[str]], start: str) -> Iterator[str]:
    seen, queue = set(), [start]
    while queue:
        if (name := queue.pop()) not in seen:
            seen.add(name)
            yield name
            queue += onward.get(name, ())


def _port(stage: Stage, class_of: ClassOf) -> Port:
    try:
        cls = class_of(stage.to) if isinstance(stage.to, str) else Task(stage.to).helper_class
        if not (cls or callable(stage.kind)):
            return Port(stage.kind or "run")
        method = only_handler(cls, stage.kind)
        parameters, gives = hints_of(method)
    except Exception as error:
        raise InvalidSpec(f"stage {stage.name!r}: {error}") from None
    kind = stage.kind if isinstance(stage.kind, str) else method.__name__
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        gives = types.GenericAlias(list, typing.get_args(gives)[:1] or Any)
    if not (given := list(parameters.values())[1:]):
        return Port(kind, Any, gives, takes_nothing=True)
    if isinstance(given[0], type) and issubclass(given[0], Work):
        return Port(kind, given[0].model_fields["input"].annotation, gives, takes_work=True)
    return Port(kind, given[0], gives)
