"""Turn the command line into plans, or into one line that says what is wrong with it."""

from __future__ import annotations

import contextlib
import dataclasses
import difflib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import click

from ..common import parse_json
from .plan import BATCH_SIZES, SCENARIOS, BenchPlan, Target

DEFAULT_SCENARIOS = ("one-way", "round-trip", "pipelined", "recovery")
DEFAULT_SECONDS = 2.0
MAX_BYTES_IN_FLIGHT = 64 * 2**20


def positive(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0.001 <= (value := float(text)) < 1e9:
            return value
    raise ValueError(f"{text!r} must be a number above zero (0.001 or more), such as 2 or 0.5.")


def rates(text: str) -> list[float]:
    try:
        return [positive(part) for part in text.split(",")]
    except ValueError:
        raise ValueError(f"{text!r} must be messages a second, such as 500 or 1000,5000,20000.") from None


@dataclass(frozen=True)
class LoadShape:
    """The options that shape the load. None stands for the scenario's own default."""

    seconds: float | None
    messages: int | None
    payload_bytes: int | None
    senders: int
    actors: int | None
    in_flight: int | None
    no_durable: bool
    timeout_s: float


def plans(words: Sequence[str], shape: LoadShape, *, names_node: bool, is_paced: bool) -> list[BenchPlan]:
    base = BenchPlan(
        scenario="handler",
        seconds=shape.seconds or (None if shape.messages else DEFAULT_SECONDS),
        messages=shape.messages,
        payload_bytes=BenchPlan.payload_bytes if shape.payload_bytes is None else shape.payload_bytes,
        senders=shape.senders,
        durable=not shape.no_durable,
        timeout_s=shape.timeout_s,
    )
    if names_node or (len(words) > 1 and not {*SCENARIOS, "all"}.intersection(words[:2])):
        in_flight = shape.in_flight or (1000 if is_paced else 1)
        return [dataclasses.replace(base, target=_target(words, shape), in_flight=in_flight)]
    found = [plan for name in _scenarios(words) for plan in _of_scenario(name, base, shape)]
    if shape.in_flight and not any(plan.operation == "submit" for plan in found):
        raise click.UsageError("--in-flight applies to pipelined, to batch and to a handler of your own.")
    if shape.actors and all(plan.operation in ("spawn", "kill") for plan in found):
        raise click.UsageError(
            "spawn and recovery use one actor for each sender. Set --senders, not --actors."
        )
    return found


def _target(words: Sequence[str], shape: LoadShape) -> Target:
    if len(words) not in (2, 3):
        raise click.UsageError(
            "To load a running node, give NAME KIND [JSON]. A scenario takes no --state-dir."
        )
    if shape.actors or shape.payload_bytes is not None or shape.no_durable:
        raise click.UsageError("--actors, --payload-bytes and --no-durable do not apply to your own node.")
    return Target(words[0], words[1], parse_json(words[2]) if len(words) == 3 else None)


def _scenarios(words: Sequence[str]) -> Sequence[str]:
    for word in words:
        if word not in (*SCENARIOS, "all"):
            nearest = difflib.get_close_matches(word, SCENARIOS, n=1)
            mend = f"Did you mean {nearest[0]!r}?" if nearest else f"Choose from {', '.join(SCENARIOS)}."
            raise click.UsageError(f"{word!r:.80} is not a scenario. {mend} For your node, add --state-dir.")
    return [*SCENARIOS] if "all" in words else words or DEFAULT_SCENARIOS


def _of_scenario(name: str, base: BenchPlan, shape: LoadShape) -> Iterator[BenchPlan]:
    scenario = SCENARIOS[name]
    actors = {"spawn": 0, "recovery": shape.senders}.get(name, shape.actors or scenario.actors)
    in_flight = 1
    if scenario.operation == "submit":
        fitting = max(1, MAX_BYTES_IN_FLIGHT // max(1, base.payload_bytes))
        in_flight = shape.in_flight or min(scenario.in_flight, fitting)
    for size in BATCH_SIZES if name == "batch" else [None]:
        yield dataclasses.replace(base, scenario=name, actors=actors, in_flight=in_flight, batch_size=size)
