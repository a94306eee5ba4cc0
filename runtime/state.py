"""An actor's declared `state`: loaded at the start, captured after each success, restored otherwise."""

from __future__ import annotations

from typing import Any

import msgspec

from ..protocols import codec
from ..protocols.errors import InvalidMessage, StartFailed
from .schema import Mismatch, Shape

_unpack = msgspec.msgpack.Decoder(tuple[int, bytes]).decode


class StateKeeper:
    def __init__(self, actor: Any, shape: Shape) -> None:
        self._actor = actor
        self._shape = shape
        self._committed = b""
        self._stored = b""

    def load(self, name: str, stored: bytes | None, new: Any) -> None:
        if stored is None:
            try:
                self._actor.state = new()
            except Exception as error:
                raise StartFailed(
                    f"a new state cannot be made with no arguments. Give each field a default. {error}"
                ) from None
            return
        version, self._stored = _unpack(stored)
        try:
            self._actor.state = self._shape.load(self._stored, version)
        except Mismatch as mismatch:
            raise StartFailed(
                f"its stored state no longer fits ({mismatch}). Give the state's class an @upgrades step, "
                f"or discard the state with `bulkheads restart {name} --reset-state`."
            ) from None
        if version != self._shape.version:
            self._stored = b""

    def capture(self) -> bytes | None:
        """The state to store, or None if the node has it already. Raises `Mismatch` if it would not load."""
        self.settle()
        if self._committed == self._stored:
            return None
        self._stored = self._committed
        return msgspec.msgpack.encode((self._shape.version, self._stored))

    def settle(self) -> None:
        """Make the state as it is now the one that `restore` returns to."""
        try:
            data = codec.encode(getattr(self._actor, "state", None), "state")
        except InvalidMessage as error:
            raise Mismatch("invalid_state", str(error)) from None
        if data != self._committed:
            self._shape.load(data, 0)  # changes made in place have met no validator yet
            self._committed = data

    def restore(self) -> None:
        self._actor.state = self._shape.load(self._committed, 0)
