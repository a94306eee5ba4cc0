"""A router's rules, as plain data that is the same in Python and in TOML."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from . import checks
from .envelope import PRIORITIES
from .errors import InvalidSpec, suggest

ROUTER_PATHS = ("bulkheads:Router", "bulkheads.runtime.router:Router")

_KEYS = ("to", "when", "kind", "priority", "as")
_ABSENT = object()


def _equal(found: Any, wanted: Any) -> bool:
    return bool(found == wanted) and isinstance(found, bool) == isinstance(wanted, bool)


_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "eq": _equal,
    "ne": lambda found, wanted: not _equal(found, wanted),
    "gt": operator.gt,
    "gte": operator.ge,
    "lt": operator.lt,
    "lte": operator.le,
    "in": lambda found, wanted: any(_equal(found, item) for item in wanted),
    "contains": operator.contains,
    "prefix": lambda found, wanted: isinstance(found, str) and found.startswith(wanted),
    "exists": lambda found, wanted: (found is not _ABSENT) == wanted,
}
_OPERANDS: dict[str, tuple[Any, str]] = {
    "in": (list | tuple | set | frozenset, "a list"),
    "prefix": (str, "text"),
    "exists": (bool, "true or false"),
}


@dataclass(frozen=True)
class Rule:
    to: str
    new_kind: str | None
    kinds: tuple[str, ...]
    priorities: tuple[str, ...]
    tests: tuple[tuple[list[str], str, Any], ...]

    def matches(self, kind: str, priority: str, payload: Any) -> bool:
        if (self.kinds and kind not in self.kinds) or (self.priorities and priority not in self.priorities):
            return False
        return all(_passes(_follow(payload, path), test, wanted) for path, test, wanted in self.tests)


def _follow(value: Any, path: list[str]) -> Any:
    for step in path:
        if isinstance(value, list | tuple) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            value = value.get(step, _ABSENT) if isinstance(value, dict) else _ABSENT
    return value


def _passes(found: Any, test: str, wanted: Any) -> bool:
    try:
        return (found is not _ABSENT or test == "exists") and bool(_TESTS[test](found, wanted))
    except (TypeError, ValueError, ArithmeticError):
        return False  # a field of another type does not match


def parse_rules(rules: Any) -> list[Rule]:
    if not (isinstance(rules, list | tuple) and rules):
        raise InvalidSpec(
            "a router needs args.rules: a list such as [{ when = { size = 1 }, to = 'worker' }]."
        )
    parsed = []
    for number, rule in enumerate(rules, 1):
        try:
            parsed.append(_rule(rule))
        except checks.InvalidValue as wrong:
            raise InvalidSpec(f"rule {number}: {wrong}") from None
    return parsed


def _rule(rule: Any) -> Rule:
    if not isinstance(rule, Mapping):
        raise checks.InvalidValue(f"{rule!r:.80} must be a table, such as {{ to = 'worker' }}.")
    for key in rule:
        if key not in _KEYS:
            raise checks.InvalidValue(f"{key!r} is not part of a rule. {suggest(key, _KEYS)}")
    if "to" not in rule:
        raise checks.InvalidValue("it has no `to`. Name the actor that gets what matches.")
    when = rule.get("when", {})
    if not isinstance(when, Mapping):
        raise checks.InvalidValue(f"when = {when!r:.80} must be a table, such as {{ size = {{ gt = 5 }} }}.")
    return Rule(
        _value(rule, "to", checks.name),
        _value(rule, "as", checks.optional(checks.name)),
        _value(rule, "kind", _each(checks.name)),
        _value(rule, "priority", _each(checks.one_of(*PRIORITIES))),
        tuple(test for field, wanted in when.items() for test in _tests(str(field), wanted)),
    )


def _each(check: checks.Check) -> checks.Check:
    return lambda v: () if v is None else tuple(map(check, v if isinstance(v, list | tuple) else [v]))


def _value(rule: Mapping[str, Any], key: str, check: checks.Check) -> Any:
    try:
        return check(rule.get(key))
    except checks.InvalidValue as wrong:
        raise checks.InvalidValue(f"{key} = {rule[key]!r:.80} {wrong}") from None


def _tests(field: str, wanted: Any) -> list[tuple[list[str], str, Any]]:
    path = [step for step in field.split(".") if step]
    tests = wanted if isinstance(wanted, Mapping) else {"eq": wanted}
    if not tests:
        raise checks.InvalidValue(f"{field!r} has no test. {suggest('', _TESTS)}")
    for test, operand in tests.items():
        if test not in _TESTS:
            raise checks.InvalidValue(
                f"{field!r} has {test!r}, which is not a test. {suggest(test, _TESTS)} "
                f'For a nested field, quote its path: "{field}.{test}".'
            )
        kind, words = _OPERANDS.get(test, (object, ""))
        if not isinstance(operand, kind):
            raise checks.InvalidValue(f"{field!r} has {test} = {operand!r:.80}, which must be {words}.")
    return [(path, test, operand) for test, operand in tests.items()]
