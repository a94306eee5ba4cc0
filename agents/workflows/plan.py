"""A workflow's stages as a graph, checked before anything runs. No I/O."""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import types
import typing
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

from bulkheads import Child, InvalidSpec, handlers

from ...runtime.usercode.schema import check_arguments
from ..delegation.tasks import Task, only_handler
from ..programs import Output
from . import fit
from .config import nearest, read_stages
from .messages import Evidence, Verdict, Work
from .stages import END, Branch, Gate, Parallel, Review, SignOff, Stage, Step, walk

WHOLE = "run"
_MAX_NESTING = 3
"""How deep workflows within workflows are checked. One may hold itself."""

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
    is_workflow: bool = False
    inner: Plan | None = None
    """The plan of a nested workflow, if it can be known."""

    @property
    def takes_findings(self) -> bool:
        return self.takes_work or (fit.is_open(self.takes) and not (self.takes_nothing or self.is_workflow))


def plans_of(entries: Any, subsets: Any, class_of: ClassOf, depth: int = 0) -> dict[str, Plan]:
    """The whole workflow and each of its subsets, by the kind of message that runs it."""
    stages = read_stages(entries)
    plans = {WHOLE: (whole := Plan(stages, class_of, depth))}
    if not isinstance(subsets, Mapping) or WHOLE in subsets:
        raise InvalidSpec(
            f"subsets must be a table of names, other than {WHOLE!r}, and their lists of stages."
        )
    for name, chosen in subsets.items():
        try:
            if not (isinstance(chosen, list | tuple) and chosen):
                raise InvalidSpec("it must be a list of stages' names.")
            for stage in chosen:
                if str(stage) not in whole.by_name:
                    raise InvalidSpec(f"{stage!r} is no stage. {nearest(stage, whole.by_name)}")
            part = subset_of(stages, chosen)
            plans[name] = Plan(_cut_off(part, {stage.name for stage in walk(part)}), class_of, depth, whole)
        except InvalidSpec as error:
            raise InvalidSpec(f"the subset {name!r}: {error}") from None
    return plans


def _cut_off(stages: Sequence[Step], kept: set[str]) -> list[Step]:
    """Work cannot go back to a stage that a subset leaves out, so there a block ends the run."""

    def cut(stage: Step) -> Step:
        if isinstance(stage, Parallel):
            tracks = {name: _cut_off(track, kept) for name, track in stage.tracks.items()}
            return dataclasses.replace(stage, tracks=tracks)
        if isinstance(stage, Review | Gate | SignOff) and stage.back_to not in kept:
            return dataclasses.replace(stage, back_to=None)
        return stage

    return [cut(stage) for stage in stages]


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
    return next((at for at, stage in enumerate(stages) if any(s.name == name for s in stage._walk())), None)


def exits(stages: Sequence[Step], place: int) -> list[str]:
    """Where the work can go from here, apart from being sent back."""
    stage = stages[place]
    if isinstance(stage, Branch):
        return list(dict.fromkeys([*stage.cases.values(), *filter(None, [stage.default])]))
    return [stage.next or (stages[place + 1].name if place + 1 < len(stages) else END)]


class Plan:
    """Making one raises `InvalidSpec` for all that would keep the workflow from finishing."""

    def __init__(
        self, stages: Sequence[Step], class_of: ClassOf, depth: int, whole: Plan | None = None
    ) -> None:
        self.stages = stages
        self.by_name: dict[str, Step] = {}
        for stage in walk(stages):
            if stage.name in self.by_name:
                raise InvalidSpec(f"two stages are named {stage.name!r}. Rename one.")
            self.by_name[stage.name] = stage
        self.ports: dict[str, Port] = (
            whole.ports
            if whole
            else {s.name: _port(s, class_of, depth) for s in walk(stages) if isinstance(s, Stage)}
        )
        self._visible = list((whole or self).by_name)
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
                _check_apart(stage, track)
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
            if name not in self._visible:
                raise InvalidSpec(
                    f"stage {stage.name!r} sees {name!r}, which is no stage. {nearest(name, self._visible)}"
                )
            self._need_work(stage.name, "sees other results")
        if (target := getattr(stage, "back_to", None)) is None:
            return
        earlier = [found.name for found in walk(stages[:place]) if type(found) is Stage]
        if target not in earlier:
            mend = nearest(target, earlier) if earlier else "Remove back_to."
            raise InvalidSpec(
                f"stage {stage.name!r} sends work back to {target!r}, "
                f"which is no earlier Stage of its list. {mend}"
            )
        self._need_work(target, f"is sent findings by {stage.name!r}")

    def _need_work(self, name: str, why: str) -> None:
        if (port := self.ports[name]).is_workflow:
            raise InvalidSpec(f"stage {name!r} {why}, which a workflow cannot take. List its stages here.")
        if not port.takes_findings:
            raise InvalidSpec(f"stage {name!r} {why}, so it must take Work[{fit.describe(port.takes)}].")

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
        if isinstance(stage, Branch):
            _check_branch(stage, source, gives)
            # Which type of a union takes which way is known only as it runs.
            return [(source, gives if len(fit.choices_of(gives)) == 1 else Any)]
        if isinstance(stage, Gate):
            if gives is not Output or stage.tests or stage.files is not None:  # it claims only an exit code
                _need(source, gives, f"the gate {stage.name!r}", NameClaim)
        elif isinstance(stage, Stage):
            results = self._results(stage, source, gives)
            if not isinstance(stage, Review):
                return [(stage.name, result) for result in results]
            for result in results:
                _need(stage.name, result, "a review", Verdict)
        return [(source, gives)]

    def _results(self, stage: Stage, source: str, gives: Any) -> list[Any]:
        port = self.ports[stage.name]
        if not port.takes_nothing:
            if gives is types.NoneType and not getattr(self.by_name.get(source), "allow_empty", False):
                raise InvalidSpec(f"stage {source!r} returns nothing, so {stage.name!r} would have no input.")
            _need(source, gives, f"stage {stage.name!r}", port.takes)
        results = [port.gives]
        if port.inner:
            results = [result for _, result in port.inner._check_types(port.inner.stages, [(source, gives)])]
        return results if stage.allow_empty else [*map(fit.without_none, results)]

    def _join(self, stage: Parallel, source: str, gives: Any) -> Any:
        ends = {name: self._check_types(track, [(source, gives)]) for name, track in stage.tracks.items()}
        if stage.reducer is None:
            fields = {name: flow[0][1] if len(flow) == 1 else Any for name, flow in ends.items()}
            return self._joins.setdefault(stage.name, TypedDict(f"the results of {stage.name}", fields))  # type: ignore[operator]
        try:
            with contextlib.suppress(ValueError):  # a built-in, which does not say what it takes
                inspect.signature(stage.reducer).bind(**ends)
        except TypeError as error:
            raise InvalidSpec(
                f"the reducer of {stage.name!r} must take the tracks {list(ends)} by name: {error}."
            ) from None
        takes, result = _own_hints(stage, stage.reducer)
        for name, flow in ends.items():
            for last, kind in flow:
                _need(last, kind, f"the reducer of {stage.name!r}", takes.get(name, Any))
        return fit.without_none(result)


class NameClaim(TypedDict):
    evidence: Evidence | None


def hints_of(function: Callable[..., Any]) -> tuple[dict[str, Any], Any]:
    """The types of a function's arguments, and of its result."""
    is_annotated = hasattr(function, "__annotations__")
    hints = typing.get_type_hints(function, include_extras=True) if is_annotated else {}
    result = function if isinstance(function, type) else hints.get("return", Any)
    try:
        return {name: hints.get(name, Any) for name in inspect.signature(function).parameters}, result
    except ValueError:  # a built-in
        return {}, result


def _own_hints(stage: Step, function: Callable[..., Any]) -> tuple[dict[str, Any], Any]:
    if inspect.iscoroutinefunction(function):
        raise InvalidSpec(f"the function of {stage.name!r} is async. Use a plain one, or a Stage.")
    try:
        return hints_of(function)
    except NameError as error:
        raise InvalidSpec(f"the annotations of the function of {stage.name!r}: {error}.") from None


def _check_branch(stage: Branch, source: str, gives: Any) -> None:
    if callable(stage.on):
        takes = next(iter(_own_hints(stage, stage.on)[0].values()), Any)
        _need(source, gives, f"the branch {stage.name!r}", takes)
        return
    choices = fit.choices_of(gives)
    for key in filter(None, stage.on.split(".")):
        if any(fit.is_open(choice) or fit.is_mapping(choice) for choice in choices):
            return
        shapes = [fit.fields_of(choice) or {} for choice in choices]
        choices = tuple(c for shape in shapes if key in shape for c in fit.choices_of(shape[key][0]))
        if not choices:
            known = [name for shape in shapes for name in shape]
            mend = nearest(key, known) if known else 'To branch on the whole result, use on = "".'
            raise InvalidSpec(
                f"the branch {stage.name!r} looks at {stage.on!r}, which {source!r} does not give. {mend}"
            )


def _check_apart(parallel: Step, track: Sequence[Step]) -> None:
    others = {stage.name for stage in parallel._walk()} - {stage.name for stage in walk(track)}
    for stage in walk(track):
        for name in others.intersection(getattr(stage, "sees", ())) - {parallel.name}:
            raise InvalidSpec(
                f"stage {stage.name!r} sees {name!r}, which runs beside it and may not have finished. "
                f"Move one of them out of {parallel.name!r}."
            )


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


def _port(stage: Stage, class_of: ClassOf, depth: int) -> Port:
    try:
        cls = class_of(stage.to) if isinstance(stage.to, str) else Task(stage.to)._helper_class
        if cls and not isinstance(stage.to, str):  # its process starts only when a run gets there
            check_arguments(stage.to if isinstance(stage.to, Child) else Child(stage.name, cls), cls)
        if not (cls or callable(stage.kind)):
            return Port(stage.kind or WHOLE)
        method, kind = _handler(stage, cls)
        if hasattr(cls, "subsets") and method.__name__ == WHOLE:
            return Port(kind, is_workflow=True, inner=_inner(stage, cls, kind, class_of, depth))
        parameters, gives = hints_of(method)
    except Exception as error:
        raise InvalidSpec(f"stage {stage.name!r}: {error}") from None
    if inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        gives = types.GenericAlias(list, typing.get_args(gives)[:1] or Any)
    if len(parameters) < 2:
        return Port(kind, Any, gives, takes_nothing=True)
    takes = list(parameters.values())[1]
    if _option(method, "batch_size"):
        takes, gives = fit.item_of(takes), gives if gives is types.NoneType else fit.item_of(gives)
    if isinstance(takes, type) and issubclass(takes, Work):
        return Port(kind, takes.model_fields["input"].annotation, gives, takes_work=True)
    return Port(kind, takes, gives)


def _handler(stage: Stage, cls: type | None) -> tuple[Callable[..., Any], str]:
    """The method that gets the work, and the kind that it is sent as."""
    known = handlers(cls) if cls else {}
    if not callable(stage.kind) and (kind := stage.kind or WHOLE) not in known:
        for method in known.values():
            if _option(method, "any_kind"):
                return method, kind
    method = only_handler(cls, stage.kind)
    return method, stage.kind if isinstance(stage.kind, str) else method.__name__


def _option(method: Callable[..., Any], name: str) -> bool:
    """Whether `@handler` was given it."""
    return any(getattr(mark, name, None) for mark in vars(method).values())


def _inner(stage: Stage, cls: Any, kind: str, class_of: ClassOf, depth: int) -> Plan | None:
    if isinstance(stage.to, str) or depth >= _MAX_NESTING:  # a listed child's args are not known here
        return None
    args = stage.to.args if isinstance(stage.to, Child) else {}
    plans = plans_of(args.get("stages", cls.stages), args.get("subsets", cls.subsets), class_of, depth + 1)
    if kind not in plans:
        raise InvalidSpec(f"it has no subset {kind!r}. {nearest(kind, plans)}")
    return plans[kind]
