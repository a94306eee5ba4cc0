"""`Router`: a built-in actor that forwards each message by rules on its payload, kind and priority."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..protocols.envelope import Failure
from ..protocols.rules import parse_rules
from .actor import Actor
from .usercode.handlers import handler
from .worker.invocation import DeadLetterNow


class Router(Actor):
    """Forwards a message by the first rule that matches it. With no match it is a dead letter.

    A rule has `to`, and any of `when` (tests on fields), `kind` and `priority`. `as` renames the kind.
    """

    def __init__(self, rules: Sequence[Mapping[str, Any]]) -> None:
        self._rules = parse_rules(rules)

    @classmethod
    def __named_actors__(cls, args: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
        for number, rule in enumerate(parse_rules(args.get("rules")), 1):
            yield f"rule {number}", rule.to

    @handler(any_kind=True)
    def route(self, payload: Any) -> None:
        message = self.ctx.message
        for rule in self._rules:
            if rule.matches(message.kind, message.priority, payload):
                return self.ctx.forward(rule.to, rule.new_kind)
        text = f"none of its {len(self._rules)} rules matches. A last rule with only `to` takes the rest."
        raise DeadLetterNow(Failure("no_route", text))
