"""An actor's declared `state`: loaded at the start, captured after each success, restored otherwise."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import msgspec

from ..protocols import codec
from ..protocols.errors import InvalidMessage, StartFailed
from . import inplace
from .actor import Actor
from .deeds import Deeds, StateChanges
from .schema import Mismatch, Shape

log = logging.getLogger("bulkheads")

_ABSENT = b""
_unpack = msgspec.msgpack.Decoder(tuple[int, bytes]).decode


class StateConflict(Exception):
    """Its text is the name of the field."""


_before_use: ContextVar[tuple[Callable[[], None], ...]] = ContextVar("bulkheads_state", default=())


class _Watched:
    """Stands for `state` in an actor's class, so that a step can know whether its own code used it."""

    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        if actor is None or "state" not in actor.__dict__:
            raise AttributeError("state")
        for notice in _before_use.get():
            notice()
        return actor.__dict__["state"]

    def __set__(self, actor: Any, value: Any) -> None:
        for notice in _before_use.get():
            notice()
        actor.__dict__["state"] = value

    def __delete__(self, actor: Any) -> None:
        actor.__dict__.pop("state", None)


class StateKeeper:
    def __init__(self, actor: Any, shape: Shape) -> None:
        self._is_watched = isinstance(actor, Actor) and not hasattr(type(actor), "state")
        if self._is_watched:
            type(actor).state = _Watched()
        self._has_warned = False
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
        except InvalidMessage as error:
            if not self._has_warned:
                self._has_warned = True
                log.warning(
                    "A step cannot store how it changes the state, which a retry would lose: %s", error
                )
            return None
        if isinstance(plain := codec.decode(data), dict) and all(type(key) is str and key for key in plain):
            return {key: codec.encode(value) for key, value in plain.items()}
        return {inplace.WHOLE: data}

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
                    began[0] = fields, inplace.containers(inplace.view(self._actor.state, fields))

        if not (only_if_used and self._is_watched):
            begin()
        token = _before_use.set((*_before_use.get(), begin))
        try:
            yield
        finally:
            _before_use.reset(token)
        for fields, containers in began:
            if fields is not None:
                deeds.state = self.changes_since(fields)
                deeds.moves = inplace.moves(containers, inplace.view(self._actor.state, deeds.state))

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
        old, new = self._actor.state, self._shape.load(codec.encode(plain.get(inplace.WHOLE, plain)), 0)
        made = inplace.rebuild(inplace.view(old, done.state), inplace.view(new, done.state), done.moves)
        if not inplace.adopt(old, made, done.state):
            self._actor.state = made.get(inplace.WHOLE, new)


def _is_same(first: bytes, second: bytes) -> bool:
    """A set's order differs from one process to the next."""
    return first == second or (_ABSENT not in (first, second) and codec.decode(first) == codec.decode(second))
