"""An actor's declared `state`: loaded at the start, captured after each success, restored otherwise."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import msgspec

from ..protocols import codec
from ..protocols.errors import InvalidMessage, StartFailed
from . import inplace
from .actor import WatchedState, before_state_is_used
from .deeds import Deeds, StateChanges
from .schema import Mismatch, Shape

_ABSENT = b""
_WHOLE = ""
"""Stands for a state that has no fields, such as a list."""
_unpack = msgspec.msgpack.Decoder(tuple[int, bytes]).decode


class StateConflict(Exception):
    """Its text is the name of the field."""


class StateKeeper:
    def __init__(self, actor: Any, shape: Shape) -> None:
        self._actor = actor
        self._shape = shape
        self._committed = b""
        self._stored = b""
        self._replayed: dict[str, bytes] = {}
        """What the steps that this run has skipped made of each field."""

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
        self._replayed.clear()
        try:
            data = codec.encode(getattr(self._actor, "state", None), "state")
        except InvalidMessage as error:
            raise Mismatch("invalid_state", str(error)) from None
        if data != self._committed:
            self._shape.load(data, 0)  # changes made in place have met no validator yet
            self._committed = data

    def restore(self) -> None:
        self._replayed.clear()
        self._actor.state = self._shape.load(self._committed, 0)

    # For steps

    def fields(self) -> dict[str, bytes] | None:
        """None if it cannot be encoded just now, which the handler may yet put right."""
        try:
            data = codec.encode(self._actor.state, "state")
        except InvalidMessage:
            return None
        if isinstance(plain := codec.decode(data), dict) and all(type(key) is str and key for key in plain):
            return {key: codec.encode(value) for key, value in plain.items()}
        return {_WHOLE: data}

    def changes_since(self, before: dict[str, bytes]) -> StateChanges:
        if (after := self.fields()) is None:
            return {}
        pairs = {key: (before.get(key, _ABSENT), after.get(key, _ABSENT)) for key in before | after}
        return {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}

    @contextlib.contextmanager
    def recording(self, deeds: Deeds, *, only_if_used: bool) -> Iterator[None]:
        """Note in `deeds` how the state changes meanwhile, or else since the code inside first used it."""
        began: list[tuple[dict[str, bytes] | None, dict[inplace.Place, Any]]] = []

        def begin() -> None:
            if not began:
                began.append((None, {}))  # first, since taking the picture uses the state too
                if (fields := self.fields()) is not None:
                    began[0] = fields, inplace.containers(self._actor.state)

        # A class attribute of the user's hides the watch.
        if not (only_if_used and isinstance(getattr(type(self._actor), "state", None), WatchedState)):
            begin()
        token = before_state_is_used.set((*before_state_is_used.get(), begin))
        try:
            yield
        finally:
            before_state_is_used.reset(token)
        for fields, containers in began:
            if fields is not None:
                deeds.state = self.changes_since(fields)
                deeds.moves = inplace.moves(containers, self._actor.state) if deeds.state else []

    def apply(self, done: Deeds) -> None:
        fields = self.fields() or {}
        for key, (before, after) in done.state.items():
            # Steps that overlap store the same change. An equal one from elsewhere is a second change.
            is_made = key in self._replayed and _is_same(self._replayed[key], after)
            now = fields.get(key, _ABSENT)
            if not (_is_same(now, before) or (is_made and _is_same(now, after))):
                raise StateConflict(key)
            fields[key] = self._replayed[key] = after
        plain = {key: codec.decode(data) for key, data in fields.items() if data != _ABSENT}
        new = self._shape.load(codec.encode(plain.get(_WHOLE, plain)), 0)
        self._actor.state = inplace.rebuild(self._actor.state, new, done.moves)


def _is_same(first: bytes, second: bytes) -> bool:
    """A set's order differs from one process to the next."""
    return first == second or (_ABSENT not in (first, second) and codec.decode(first) == codec.decode(second))
