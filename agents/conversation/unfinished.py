"""What a kept conversation holds of a turn that waits, was stopped or failed. No I/O.

The turn is stored as a draft of the state each time it gets further. If another message runs before it has
finished, the draft joins the history. The turn may still go on later, and then adds only what is new.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...protocols import codec
from .finished import Result
from .messages import Block, Message, ModelReply, WaitingCall, blocks_of, result_block, text_block

WITHDRAW = "withdraw_waiting_call"
RESUMED = "(The wait of an earlier turn is over. Go on with what was asked there.)"

_NO_RESULT = "No result yet: "
_NOT_MADE = f"{_NO_RESULT}the turn was interrupted before this call could finish."
_BEGUN = f"{_NO_RESULT}this call was begun, and the turn was then interrupted. Its outcome is unknown."
_STOPPED = "(This turn was interrupted before its answer.)"
_CUT = "(This turn was interrupted here.)"
_WAITS = "(This turn is waiting, and will go on by itself.)"
_FAILED = "(This turn failed: {}.)"


class OpenTurn:
    """`store` is given the draft, which `Conversation.__adopt__` reads."""

    def __init__(self, message_id: str, store: Callable[[bytes], object]) -> None:
        self._message_id = message_id
        self._store = store
        self.opening: list[Block] = []
        self.first_todo = ""
        self.has_effects = False
        """One of its tools has sent a message or changed the state."""
        self.others: list[WaitingCall] = []
        """The calls of earlier turns that still wait."""
        self._rounds: list[tuple[ModelReply, dict[str, Result]]] = []
        self._waiting: list[WaitingCall] = []
        self._closing = _STOPPED
        self.said = ""
        """What its user has been sent of its answer."""

    def begin_round(self, turn: ModelReply) -> None:
        self._rounds.append((turn, {}))

    def note(self, call: Block, result: Result) -> None:
        self._rounds[-1][1][call["id"]] = result

    def note_begun(self, call: Block) -> None:
        self.note(call, (_BEGUN, True))

    def note_waiting(self, call: Block, key: str, shown: str) -> None:
        self._waiting.append(waiting := WaitingCall(self._message_id, key, shown))
        self.note(call, (f"{_NO_RESULT}{waiting_text(waiting)}", False))
        self._closing = _WAITS

    def note_failure(self, reason: str, summary: list[Block] | None = None) -> None:
        """A `summary` stands for all of the turn, whose whole may be just what went wrong."""
        self._closing = _FAILED.format(reason)
        if summary is not None:
            self.opening, self._rounds = summary, []

    @property
    def todo(self) -> str:
        """From the conversation and not the file, so that a replay recites just what was recited before."""
        todo = self.first_todo
        for turn, results in self._rounds:
            for call in turn.calls:
                if call["name"] == "write_todo" and not results.get(call["id"], ("", True))[1]:
                    todo = call["input"]["text"]
        return todo

    def store(self) -> None:
        self._store(self.draft())

    def draft(self) -> bytes:
        messages = [{"role": "user", "content": self.opening}]
        for turn, results in self._rounds:
            said = [text_block(turn.text)] if turn.text.strip() else []
            answers = [result_block(call, results.get(call["id"], (_NOT_MADE, True))) for call in turn.calls]
            if answers:
                messages.append({"role": "assistant", "content": [*said, *turn.calls]})
                messages.append({"role": "user", "content": answers})
        # The assistant's, since a user's text straight after a tool's result gets an empty reply.
        is_cut = self._closing == _STOPPED and self.said.strip()
        closing = [self.said, _CUT] if is_cut else [self._closing]
        messages.append({"role": "assistant", "content": list(map(text_block, closing))})
        waiting = [vars(call) for call in (*self.others, *self._waiting)]
        has_effects = self.has_effects and not self._waiting
        return codec.encode(
            {"messages": messages, "todo": self.todo, "waiting": waiting, "has_effects": has_effects}
        )


def waiting_text(call: WaitingCall) -> str:
    return (
        "this call is waiting, as for a person's approval, and will go on by itself. "
        f'Do not ask for it again. If the user no longer wants it, use {WITHDRAW}(id="{call.id}").'
    )


def ended_text(call: WaitingCall) -> str:
    return f"(The call {call.shown} no longer waits. It was withdrawn or cancelled before it finished.)"


class Held:
    """The tool calls that the history holds already, of a turn that is being replayed."""

    def __init__(self, messages: list[Message]) -> None:
        blocks = [block for message in messages for block in blocks_of(message)]
        self._calls = {block["id"]: block for block in blocks if block["type"] == "tool_use"}
        self._open = {
            block["tool_use_id"]
            for block in blocks
            if block["type"] == "tool_result" and str(block.get("content")).startswith(_NO_RESULT)
        }

    def has_any(self, turn: ModelReply) -> bool:
        return any(self._calls.get(call["id"]) == call for call in turn.calls)

    def rest_of(self, turn: ModelReply) -> tuple[ModelReply, list[Block | None]]:
        """What is left to add of this reply, and each of its calls as it stands there, or None."""
        if not self.has_any(turn):
            return turn, list(turn.calls)
        calls = [self._again(call) for call in turn.calls]
        return replace(turn, content=list(filter(None, calls)), asked=""), calls

    def _again(self, call: Block) -> Block | None:
        """Under a new id, since the API takes each id once."""
        call_id = call["id"]
        while call_id in self._open:
            call_id += "_"
        return None if call_id in self._calls else call | {"id": call_id}


def without_refused(messages: list[Message]) -> list[Message]:
    """A message that the model refused would have it refuse every later one too."""
    refused = {"role": "assistant", "text": _FAILED.format("refusal")}
    kept = list(messages)
    for place, message in enumerate(messages[1:]):
        first = next(iter(blocks_of(message)), {})
        if {"role": message["role"], "text": first.get("text")} == refused:
            rest = blocks_of(kept[place])[1:]
            kept[place] = kept[place] | {"content": [text_block("(This message is left out.)"), *rest]}
    return kept
