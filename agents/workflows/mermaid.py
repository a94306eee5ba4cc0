"""A workflow as a Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from bulkheads import Child, InvalidSpec

from .config import nearest
from .plan import WHOLE, exits
from .stages import END, Branch, Gate, Parallel, Review, SignOff, Stage, Step, case_key, walk
from .workflow import Workflow, plans_of_child

_SHAPES: dict[type, str] = {
    Stage: '["%s"]',
    Review: '(["%s"])',
    Gate: '{{"%s"}}',
    SignOff: '[/"%s"/]',
    Branch: '{"%s"}',
    Parallel: '[["%s"]]',
}


def mermaid(workflow: type[Workflow] | Child, subset: str = WHOLE) -> str:
    """Solid arrows are the way on, and dotted ones the way back."""
    plans = plans_of_child(workflow)
    if subset not in plans:
        raise InvalidSpec(f"It has no subset {subset!r}. {nearest(subset, plans)}")
    stages = plans[subset].stages
    # Numbered, since a stage may be named like one of Mermaid's own words.
    ids = {stage.name: f"s{number}" for number, stage in enumerate(walk(stages), 1)}
    lines = [f"start((start)) --> {ids[stages[0].name]}", *_draw(stages, ids, "done"), "done((done))"]
    return "\n    ".join(["flowchart TD", *lines])


def _draw(stages: Sequence[Step], ids: dict[str, str], end: str) -> Iterator[str]:
    targets = ids | {END: end}
    for place, stage in enumerate(stages):
        own = ids[stage.name]
        yield own + next(_SHAPES[cls] for cls in type(stage).__mro__ if cls in _SHAPES) % _label(stage.name)
        if isinstance(stage, Branch):
            cases = [(case_key(case), to) for case, to in stage.cases.items()]
            for case, to in cases + ([("else", stage.default)] if stage.default else []):
                yield f'{own} -->|"{_label(case)}"| {targets[to]}'
            continue
        if isinstance(stage, Parallel):
            for name, track in stage.tracks.items():
                yield f'{own} -->|"{_label(name)}"| {ids[track[0].name]}'
                yield from _draw(track, ids, f"{own}_join")
            yield f'{(own := f"{own}_join")}[["join"]]'
        yield f"{own} --> {targets[exits(stages, place)[0]]}"
        if back_to := getattr(stage, "back_to", None):
            yield f'{own} -.->|"up to {stage.max_loops}"| {ids[back_to]}'


def _label(text: str) -> str:
    return re.sub(r"[^\w .,:-]", lambda found: f"#{ord(found[0])};", text[:100].strip() or repr(text))
