"""What a step asked for beside its result: sends, spawns, and changes to `state`.

Those take effect only when the handler succeeds. A later attempt skips the step, so they are stored with
it and asked for again.
"""

from __future__ import annotations

from collections import Counter
from contextvars import ContextVar

import msgspec
from msgspec import Struct

from ...protocols import frames
from ...protocols.envelope import Envelope
from .edits.format import Edits
from .edits.format2 import Changes

SUFFIX = "\tdeeds"
"""Makes the name of the step that holds them. No user's step has a tab in its name."""


class StepEffects(Struct, omit_defaults=True):
    """The journal stores it, so fields are only added, and with a default."""

    output: list[Envelope] = []
    effects: list[frames.Effect] = []
    state: Changes = {}
    """Only steps that were stored in journal format 2 have this."""
    stops: bool = False
    inner: list[str] = []
    """The steps inside it, whose effects are among its own."""
    edits: list[Edits] = []
    is_binding: bool = False
    """They count even if the message is cancelled, since the rest of the step cannot be undone."""
    yields: bool = False
    """Later messages are told that it was done, so what they assign stands, and is no conflict."""

    def __bool__(self) -> bool:
        return bool(self.output or self.effects or self.edits or self.state or self.stops)


active_steps: ContextVar[tuple[StepEffects, ...]] = ContextVar("bulkheads_steps", default=())
"""Of each step that is running here, outermost first."""

scope: ContextVar[tuple[tuple[str, ...], Counter[str]] | None] = ContextVar("bulkheads_scope", default=None)
"""The names of those steps, and how often the innermost has asked for each sleep and approval."""

binding: ContextVar[bool] = ContextVar("bulkheads_binding", default=False)
"""Steps that begin here are binding even if they may be repeated."""

unpack = msgspec.msgpack.Decoder(StepEffects).decode
