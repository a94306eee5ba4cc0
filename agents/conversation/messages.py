"""The messages of one conversation, as its model gets them.

They are only ever appended to, since a thinking block is bound to all that came before it. Where that
has changed all the same, the blocks that it would invalidate are left out.
"""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel

from ...protocols import codec, frames
from ...runtime.worker.context import current_context
from ..budget.prices import Tokens
from ..text import TOKENS_PER_FILE, count_tokens, digest, render

Block = dict[str, Any]
Message = dict[str, Any]

REPAIR = "That reply is not valid: "
INVALID_JSON = "invalid JSON"
"""The one key in the input of a call whose arguments could not be read."""
MEDIA_LABEL = re.compile(r"\[(image/[a-z]+|application/pdf) ([0-9a-f]{32})\]")

_NOT_APPLIED = "(What its tools sent to other actors, or changed in my state, was not applied.)"
_THINKING = ("thinking", "redacted_thinking")
_CACHED = {"type": "ephemeral"}


@dataclass
class WaitingCall:
    """A tool call of a parked message. State stores it, so it stays here, and new fields have defaults."""

    message_id: str
    key: str
    shown: str

    @property
    def id(self) -> str:
        """What the model knows it by."""
        return digest(self.message_id)[:8]


class Conversation(BaseModel):
    """Declare `state: Conversation` in an agent, or a subclass of it, and each task continues the last.

    Of a task that waits, was stopped or failed, it holds the user's message and the finished tool calls.
    """

    messages: list[Message] = []
    todo: str = ""
    binding: str = ""
    """Stands for the model, system prompt and tools that its thinking blocks are bound to."""
    waiting: list[WaitingCall] = []
    has_transcript: bool = False
    """False while its messages are only those that it was given, or that an earlier release stored."""

    def clear(self) -> None:
        """What waits for an approval still does, and is still not asked for twice.

        The transcript so far is left to retention.
        """
        self.messages, self.todo, self.has_transcript = [], "", False
        if (ctx := current_context.get(None)) and ctx._steps.state and ctx._steps.state.holds(self):
            ctx._effect(frames.EndConversation())

    def __adopt__(self, draft: bytes, *, counts: bool) -> None:
        """`counts` says that what the turn's tools sent and changed is being committed."""
        turn = codec.decode(draft)
        if turn["has_effects"] and not counts:
            turn["messages"][-1]["content"].append(text_block(_NOT_APPLIED))
        self.messages, self.todo = [*self.messages, *turn["messages"]], turn["todo"]
        self.waiting, self.has_transcript = [WaitingCall(**call) for call in turn["waiting"]], True


@dataclass
class ModelReply:
    """One reply of the model. Steps store it, so it stays here, and new fields have defaults."""

    stop_reason: str
    content: list[Block] = field(default_factory=list)
    tokens: Tokens = field(default_factory=Tokens)
    detail: str = ""
    asked: str = ""
    """Stands for the request that it answers."""

    @property
    def text(self) -> str:
        return "".join(block["text"] for block in self.content if block["type"] == "text")

    @property
    def said(self) -> str:
        """Its text, or else what is shown of its thinking, where some models put their remarks."""
        return self.text.strip() or " ".join(block.get("thinking", "") for block in self.content).strip()

    @property
    def calls(self) -> list[Block]:
        return [block for block in self.content if block["type"] == "tool_use"]


def text_block(text: str) -> Block:
    return {"type": "text", "text": text}


def result_block(call: Block, result: tuple[str, bool]) -> Block:
    text, failed = result
    block = {"type": "tool_result", "tool_use_id": call["id"], "content": text if text.strip() else "(empty)"}
    return block | {"is_error": True} if failed else block


class ModelContext:
    def __init__(self, model: str, system: str, tools: list[Block], kept: Conversation | None) -> None:
        self.model = model
        self.system = system
        self.tools = tools
        self.binding = digest(model, system, tools)
        self.messages: list[Message] = list(kept.messages) if kept else []
        self.news: list[str] = []
        """What has been added for the model since its last turn, apart from tools' results."""
        self._measured = 0, 0
        """A number of messages, and the size of the context with them, as the provider counted it."""
        if kept and kept.binding != self.binding:
            self.strip_thinking()

    def add_user(self, blocks: list[Block]) -> None:
        self.messages.append({"role": "user", "content": blocks})
        self.news += filter(None, notes_in(self.messages[-1]))

    def add_results(self, results: list[Block], notes: list[Block]) -> None:
        """The notes go inside the last result. After it, they would make models end their turn empty."""
        *others, last = results
        self.add_user([*others, last | {"content": [text_block(last["content"]), *notes]} if notes else last])

    def add_reply(self, turn: ModelReply) -> None:
        """A stored reply may answer a request that has since changed, as after a deployment."""
        is_bound = turn.asked == self.fingerprint()
        content = [block for block in turn.content if _is_worth_keeping(block, thinking=is_bound)]
        if content:
            self.messages.append({"role": "assistant", "content": content})
        if is_bound and turn.tokens.prompt_tokens:
            self._measured = len(self.messages), turn.tokens.prompt_tokens + turn.tokens.output_tokens

    def fingerprint(self) -> str:
        return digest(self.binding, self.messages)

    def strip_thinking(self) -> bool:
        """False if there was none."""
        stripped = [
            message | {"content": content}
            for message in self.messages
            if (content := [block for block in blocks_of(message) if block["type"] not in _THINKING])
        ]
        changed, self.messages, self._measured = stripped != self.messages, stripped, (0, 0)
        return changed

    def oldest(self, max_tokens: int) -> list[Message]:
        """The tasks, whole, that must go for the other messages to fit."""
        sizes = [size_of(message) for message in self.messages]
        left, start = sum(sizes), 0
        while start < len(sizes) and (left > max_tokens or not _begins_task(self.messages[start])):
            left, start = left - sizes[start], start + 1
        return self.messages[:start]

    def replace_oldest(self, count: int, messages: list[Message]) -> None:
        self.messages[:count] = messages
        self.strip_thinking()

    @property
    def tokens(self) -> int:
        """About how large the next request is."""
        count, size = self._measured
        return (size or count_tokens([self.system, self.tools])) + size_of(self.messages[count:])

    def request(self, *, cache: bool) -> dict[str, Any]:
        request: dict[str, Any] = {"model": self.model, "messages": self.messages}
        if self.tools:
            request["tools"] = self.tools
        if self.system:
            # This mark lets different tasks share the tools and the system prompt.
            request["system"] = [text_block(self.system) | ({"cache_control": _CACHED} if cache else {})]
        if cache:
            request["cache_control"] = _CACHED
        return request

    def shares(self, prompt_tokens: int) -> dict[str, int]:
        """The provider's count for this request, divided among its parts by their length."""
        sizes = Counter({"system": count_tokens(self.system)})
        sizes["tools"] = count_tokens(self.tools) if self.tools else 0
        names: dict[str, str] = {}
        offered = {definition["name"] for definition in self.tools}
        for block in (block for message in self.messages for block in blocks_of(message)):
            if block["type"] == "tool_use" and block["name"] in offered:
                names[block["id"]] = f"tool:{block['name']}"
            sizes[names.get(block.get("tool_use_id", ""), "messages")] += count_tokens(block)
        total = sizes.total()
        return {part: round(prompt_tokens * size / total) for part, size in sizes.most_common(100) if size}


def size_of(value: Any) -> int:
    return count_tokens(text := render(value)) + TOKENS_PER_FILE * len(MEDIA_LABEL.findall(text))


def blocks_of(message: Message) -> list[Block]:
    """Users may seed a conversation with plain text."""
    content = message["content"]
    return [text_block(content)] if isinstance(content, str) else list(content)


def notes_in(message: Message) -> list[str]:
    """The texts of a user's message, with those beside a tool's result and without the result itself."""
    notes = []
    for block in blocks_of(message) if message["role"] == "user" else ():
        inner = block.get("content")
        notes += [each.get("text", "") for each in (inner[1:] if isinstance(inner, list) else [block])]
    return notes


def _is_worth_keeping(block: Block, *, thinking: bool) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip())  # the API refuses a blank block, even one of its own
    return thinking or block["type"] not in _THINKING


def _begins_task(message: Message) -> bool:
    return message["role"] == "user" and not any(
        block["type"] == "tool_result" or block.get("text", "").startswith(REPAIR)
        for block in blocks_of(message)
    )


class LoopWatch:
    """Counts each tool call since the last one that was new, so that edit, test, edit, test is no loop."""

    def __init__(self) -> None:
        self._seen: set[str] = set()
        self._counts: Counter[str] = Counter()

    def most_repeated(self, calls: list[Block]) -> tuple[str, int]:
        names = {digest(call["name"], sorted(call["input"].items())): call["name"] for call in calls}
        if not self._seen.issuperset(names):
            self._seen.update(names)
            self._counts.clear()
        self._counts.update(names.keys())
        worst = max(names, key=self._counts.__getitem__)
        return names[worst], self._counts[worst]
