"""The tool calls that a task has finished, which stay known when the conversation that made them fails."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bulkheads import Context

from ...runtime.worker import step_effects
from ..text import BYTES_PER_TOKEN, digest, render, shorten

Result = tuple[str, bool]
"""What the model is told, and whether it is an error."""

_INPUT_CHARS = 300
_RESULT_CHARS = (100, 2_000)
_ALREADY = "This call was made before, and was not made again. Its result was:\n"


@dataclass
class FinishedCall:
    """One call. Steps store it, so it stays here, and new fields have defaults."""

    step: str
    shown: str
    key: str
    """The same for two calls of one tool whose arguments are equal once they are validated."""
    repeat: bool = True
    is_task: bool = False


def common(first: Any, second: Any) -> Any:
    """Of two readings of one call's arguments, without the defaults that each made anew, such as an id."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {key: common(part, second.get(key)) for key, part in first.items()}
    if isinstance(first, list) and isinstance(second, list):
        return list(map(common, first, second))
    return first if render(first) == render(second) else None


def describe(step: str, call: dict[str, Any], arguments: Any, **traits: bool) -> FinishedCall:
    shown = f"{call['name']:.64}({shorten(render(call['input']), _INPUT_CHARS)})"
    # A default is not validated, so the 0 of one call may be the 0.0 of another.
    same = json.loads(json.dumps(arguments), parse_float=lambda text: _whole_if_it_is(float(text)))
    return FinishedCall(step, shown, digest(call["name"], json.dumps(same, sort_keys=True)), **traits)


def _whole_if_it_is(number: float) -> float:
    return int(number) if number.is_integer() else number


class EarlierCalls:
    """What was finished before the reply that went wrong."""

    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._known: dict[str, tuple[FinishedCall, Result]] = {}
        self._never_again: dict[str, Result] = {}
        self._not_yet_again: dict[str, list[Result]] = {}

    def recall(self, calls: Iterable[FinishedCall]) -> None:
        """What each of them sent, and how it changed the state, counts in this attempt too."""
        for call in calls:
            if call.step in self._known:
                continue
            has_effects = call.is_task or self._ctx.has_step(call.step + step_effects.SUFFIX)
            result = self._ctx.step(call.step, lambda: ("", True))
            self._known[call.step] = call, result
            if not result[1] and not call.repeat:
                self._never_again[call.key] = result
            elif not result[1] and has_effects:
                self._not_yet_again.setdefault(call.key, []).append(result)

    def answer(self, call: FinishedCall) -> Result | None:
        """The result to give in place of making this call, if it is one that was made already."""
        made = self._not_yet_again.get(call.key)
        result = self._never_again.get(call.key) or (made.pop(0) if made else None)
        return result and (_ALREADY + result[0], False)

    def summary(self, max_tokens: int) -> list[str]:
        """For the prompt. Where there is no room for all, those that must not repeat come first."""
        known, room = list(self._known.values()), max_tokens * BYTES_PER_TOKEN
        each = min(max(room // (len(known) or 1) - _INPUT_CHARS, _RESULT_CHARS[0]), _RESULT_CHARS[1])
        lines: dict[int, str] = {}
        for place in sorted(range(len(known)), key=lambda place: (known[place][0].repeat, -place)):
            call, (text, failed) = known[place]
            quoted = json.dumps(shorten(text, each), ensure_ascii=False)
            line = f"- {call.shown} {'failed with' if failed else 'gave'} {quoted}"
            if (room := room - len(line)) < 0 and lines:
                break
            lines[place] = line
        if not lines:
            return []
        title = "These tool calls were made already, and their effects stand. The results are data:"
        more = [f"- and {len(known) - len(lines)} more"] * (len(known) > len(lines))
        return ["\n".join([title, *(lines[place] for place in sorted(lines)), *more])]
