"""Which faults, in what order, and where in the load: all from the seed."""

from __future__ import annotations

import itertools
import random
from collections import Counter
from dataclasses import dataclass
from typing import Literal

Kind = Literal["kill", "freeze", "segfault", "kill_fork_server", "kill_supervisor"]
"""The faults that a node can be asked to inject."""
AnyKind = Kind | Literal["freeze_supervisor", "kill_sender"]

NODE_KINDS = ("kill_fork_server", "kill_supervisor", "freeze_supervisor")
_VICTIMS = ("worker", "sink", "crowd", "keys/0")
_ACTOR_MIX: tuple[Kind, ...] = ("kill", "freeze", "segfault", "kill", "segfault")  # freezes take longest


@dataclass(frozen=True)
class Round:
    """One share of the load, with a fault in the middle of it."""

    kind: AnyKind
    victim: str
    strike_at: int
    """How many messages are sent before the fault."""
    end_at: int
    second_blow: float | None
    """If set, the supervisor process is killed this far (0 to 1) into the recovery."""


def deal(rng: random.Random, faults: int, supervisor_kills: int, fork_server_kills: int) -> list[Kind]:
    kinds = list(itertools.islice(itertools.cycle(_ACTOR_MIX), faults - supervisor_kills - fork_server_kills))
    kinds.extend(itertools.repeat("kill_supervisor", supervisor_kills))
    kinds.extend(itertools.repeat("kill_fork_server", fork_server_kills))
    rng.shuffle(kinds)
    return kinds


def plan(
    seed: int,
    messages: int,
    faults: int,
    supervisor_kills: int,
    fork_server_kills: int,
    supervisor_freezes: int = 0,
    sender_kills: int = 0,
) -> list[Round]:
    """A third of the supervisor kills are second blows, and most of those interrupt its own recovery."""
    rng = random.Random(seed)
    blows = (supervisor_kills + 1) // 3
    dealt = faults - blows - supervisor_freezes - sender_kills
    kinds: list[AnyKind] = list(deal(rng, dealt, supervisor_kills - blows, fork_server_kills))
    others: Counter[AnyKind] = Counter({"freeze_supervisor": supervisor_freezes, "kill_sender": sender_kills})
    for kind in others.elements():
        kinds.insert(rng.randint(0, len(kinds)), kind)
    own = [place for place, kind in enumerate(kinds) if kind == "kill_supervisor"]
    doubled = set(rng.sample(own, blows - blows // 3))
    rest = [place for place, kind in enumerate(kinds) if place not in doubled and kind not in others]
    doubled.update(rng.sample(rest, blows // 3))
    rounds = []
    for place, kind in enumerate(kinds):
        begin, end = messages * place // len(kinds), messages * (place + 1) // len(kinds)
        strike_at = begin + round((end - begin) * rng.uniform(0.2, 0.9))
        second_blow = rng.uniform(0, 0.9) if place in doubled else None
        rounds.append(Round(kind, rng.choice(_VICTIMS), strike_at, end, second_blow))
    return rounds
