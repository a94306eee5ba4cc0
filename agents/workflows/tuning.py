"""The settings of a stage that an observer may change, each under "stage.setting"."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

from bulkheads import Child

from ..delegation.tasks import Task
from ..settings import AgentSettings
from .stages import Branch, Gate, Stage, Step

S = TypeVar("S", bound=Step)

_OF_AGENTS = ("max_turns", "max_tokens", "max_repairs")


def settings_of(stage: Step) -> dict[str, float]:
    """A listed child's own settings are in the tree, and so are not among them."""
    found: dict[str, float] = {}
    if getattr(stage, "back_to", None) or stage.next or isinstance(stage, Branch):
        found["max_loops"] = stage.max_loops
    if isinstance(stage, Stage | Gate):
        found["timeout_s"] = stage.timeout_s
    if isinstance(stage, Stage) and (cls := Task(stage.to)._helper_class):
        child = _child(stage)
        found["max_attempts"] = child.max_attempts
        if issubclass(cls, AgentSettings):
            found |= {key: child.args.get(key, getattr(cls, key)) for key in _OF_AGENTS}
    return {f"{stage.name}.{key}": value for key, value in found.items()}


def tuned(stage: S, changes: Mapping[str, float]) -> S:
    own: dict[str, Any] = {}
    for name in changes.keys() & settings_of(stage).keys():
        key = name.partition(".")[2]
        own[key] = changes[name] if key == "timeout_s" else round(changes[name])
    if isinstance(stage, Stage) and not isinstance(stage.to, str):
        child = _child(stage)
        args = dict(child.args) | {key: own.pop(key) for key in _OF_AGENTS if key in own}
        own["to"] = dataclasses.replace(
            child, args=args, max_attempts=own.pop("max_attempts", child.max_attempts)
        )
    return dataclasses.replace(stage, **own)


def _child(stage: Stage) -> Child:
    assert not isinstance(stage.to, str)
    return stage.to if isinstance(stage.to, Child) else Child(stage.name, stage.to)
