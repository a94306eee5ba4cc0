"""What an agent and an `McpServer` say to each other. The journal stores it, so new fields have defaults."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar


@dataclass
class Call:
    __pydantic_config__: ClassVar = {"extra": "forbid"}  # people type it, and `args` would call with none

    tool: str
    arguments: dict[str, Any] = field(default_factory=dict)


@dataclass
class ToolAnswer:
    text: str
    is_error: bool = False
    files: list[bytes] = field(default_factory=list)
    """Its images and PDFs."""


@dataclass
class ToolListing:
    """A tool as its server describes it. `repeatable` is the server's word that a second call is harmless."""

    name: str
    description: str
    schema: dict[str, Any]
    repeatable: bool = False


@dataclass
class Resource:
    uri: str
    version: str
    text: str


@dataclass
class SeenListing:
    """The versions that a conversation has seen. They are digests, so they hold across restarts."""

    tools: str = ""
    resources: list[str] | None = field(default_factory=list)
    """None asks for the tools alone."""


@dataclass
class Updates:
    """What differs from `SeenListing`. `tools` is None if they are the same."""

    tools_version: str
    tools: list[ToolListing] | None = None
    resources: list[Resource] = field(default_factory=list)
