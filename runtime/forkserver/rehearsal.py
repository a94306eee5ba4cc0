"""Do in the fork server what nearly every actor's module does, so that the code which does it is shared.

Python rewrites a function's code once it has run a few times, which in a fork would copy its pages.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from ...protocols import codec
from ..actor import Actor
from ..usercode.handlers import handler
from ..usercode.schema import schema_of
from ..usercode.validator import validator_for

_ROUNDS = 10


def rehearse() -> None:
    import pydantic

    for usual in (type(None), bool, int, float, str, bytes, dict, list):
        validator_for(usual, "payload")
        validator_for(usual, "reply")
    for _ in range(_ROUNDS):
        fields: dict[str, Any] = {"number": (int, ...), "words": (list[str], []), "text": (str | None, None)}
        model = pydantic.create_model("Model", **fields)
        dataclasses.make_dataclass("Data", [("number", int), ("text", str, "")], frozen=True)

        def take(self: Actor, payload: object) -> None: ...

        take.__annotations__ = {"payload": model, "return": tuple[int, model]}  # type: ignore[valid-type]
        schema_of(type("Sample", (Actor,), {"take": handler(take), "__annotations__": {"state": model}}))
        codec.encode(validator_for(model, "payload").load(codec.encode({"number": 1}), 0))
