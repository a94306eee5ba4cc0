"""A request as a script and a test read it."""

from __future__ import annotations

from dataclasses import dataclass, field
from time import time
from typing import Any, NamedTuple

Json = dict[str, Any]


class Turn(NamedTuple):
    """Consecutive messages of one role, which the API reads as one. `start` is the index of the first."""

    role: str
    blocks: list[Json]
    start: int


@dataclass(frozen=True)
class ToolResult:
    name: str
    text: str
    is_error: bool
    tool_use_id: str


@dataclass(eq=False, repr=False)
class Request:
    """Header names are in lower case. `status` and `usage` are set just before the answer is written.

    `body` is as it was sent. The properties read it in the format of the Messages API, whatever its `path`.
    """

    body: Json
    headers: dict[str, str] = field(default_factory=dict)
    at: float = field(default_factory=time)
    status: int | None = None
    usage: Json = field(default_factory=dict)
    path: str = "/v1/messages"
    _translated: Json | None = None

    @property
    def _view(self) -> Json:
        return self._translated or self.body

    @property
    def model(self) -> str:
        return str(self._view.get("model", ""))

    @property
    def system(self) -> str:
        return text_of(self._view.get("system"))

    @property
    def messages(self) -> list[Json]:
        return list(self._view.get("messages") or [])

    @property
    def tools(self) -> list[str]:
        return [tool["name"] for tool in self._view.get("tools") or []]

    @property
    def prompt(self) -> str:
        """The text of the first user message."""
        return next((text_of(turn.blocks) for turn in self._turns("user")), "")

    @property
    def last_text(self) -> str:
        """All the text of the last user message, that of its tool results included."""
        return next((text_of(turn.blocks) for turn in reversed(self._turns("user"))), "")

    @property
    def tool_results(self) -> list[ToolResult]:
        """The results in the last message, each with the name of the tool that it answers."""
        turns = self._turns("user", "assistant")
        names = {use["id"]: use["name"] for turn in turns for use in of_type("tool_use", turn.blocks)}
        return [
            ToolResult(
                name=names.get(block["tool_use_id"], ""),
                text=text_of(block.get("content")),
                is_error=bool(block.get("is_error")),
                tool_use_id=block["tool_use_id"],
            )
            for turn in turns[-1:]
            for block in of_type("tool_result", turn.blocks)
        ]

    @property
    def turn(self) -> int:
        """The number of assistant messages so far: 0 in the first request of a conversation."""
        return sum(message["role"] == "assistant" for message in self.messages)

    def __repr__(self) -> str:
        # The headers hold the key, so they are left out.
        try:
            return f"<Request turn={self.turn} status={self.status} last_text={self.last_text[:80]!r}>"
        except (AttributeError, KeyError, TypeError):
            return f"<Request status={self.status} body={self.body!r:.80}>"

    def _turns(self, *roles: str) -> list[Turn]:
        return [turn for turn in turns_of(self.messages) if turn.role in roles]


def blocks_of(content: str | list[Json] | None) -> list[Json]:
    """A string stands for one text block."""
    if not content:
        return []
    return [{"type": "text", "text": content}] if isinstance(content, str) else list(content)


def of_type(kind: str, blocks: list[Json]) -> list[Json]:
    return [block for block in blocks if block["type"] == kind]


def text_of(content: str | list[Json] | None) -> str:
    return "\n".join(
        block["text"] if block["type"] == "text" else text_of(block.get("content"))
        for block in blocks_of(content)
        if block["type"] in ("text", "tool_result")
    )


def turns_of(messages: list[Json]) -> list[Turn]:
    turns: list[Turn] = []
    for index, message in enumerate(messages):
        if not turns or turns[-1].role != message["role"]:
            turns.append(Turn(message["role"], [], index))
        turns[-1].blocks.extend(blocks_of(message["content"]))
    return turns
