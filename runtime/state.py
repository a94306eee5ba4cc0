"""An actor's declared `state`: loaded at the start, captured after each success, restored otherwise."""

from __future__ import annotations

import inspect
import logging
import sys
import zlib
from collections.abc import Callable
from typing import Any

import msgspec

from ..protocols import codec
from ..protocols.errors import InvalidMessage, StartFailed
from .deeds import Deeds, under_way
from .edits import format2
from .edits.owners import Owners
from .edits.replay import Replay
from .port import inside
from .shape import Mismatch, Shape

log = logging.getLogger("bulkheads")

KEEPER = "_bulkheads_state"
_NONE: Any = object()
_unpack = msgspec.msgpack.Decoder(tuple[int, bytes]).decode


class _StateAttribute:
    """Stands for `state` in an actor's class. In an instance that no node runs, it is a plain attribute."""

    def __init__(self, default: Any) -> None:
        self.default = default

    def __get__(self, actor: Any, owner: type | None = None) -> Any:
        own = {} if actor is None else actor.__dict__
        if keeper := own.get(KEEPER):
            return keeper.use()
        if (state := own.get("state", self.default)) is _NONE:
            raise AttributeError("state")
        return state

    def __set__(self, actor: Any, value: Any) -> None:
        if keeper := actor.__dict__.get(KEEPER):
            keeper.assign(value)
        else:
            actor.__dict__["state"] = value


def first_state_of(cls: type) -> Any:
    """The value that the class gives `state`, if it gives one."""
    for base in cls.__mro__:
        found = vars(base).get("state", _NONE)
        if (found := found.default if isinstance(found, _StateAttribute) else found) is not _NONE:
            return found
    return _NONE


class StateKeeper:
    def __init__(self, actor: Any, shape: Shape) -> None:
        """`actor` may be the class, to read a state that no instance has."""
        cls: Any = actor if isinstance(actor, type) else type(actor)
        self._default = first_state_of(cls)
        if hasattr(self._default, "__set__"):
            raise StartFailed(f"{cls.__name__}.state cannot be a property. Annotate it, or give it a value.")
        if actor is not cls:
            if not isinstance(inspect.getattr_static(cls, "state", None), _StateAttribute):
                cls.state = _StateAttribute(vars(cls).get("state", _NONE))
            actor.__dict__[KEEPER] = self
        self._shape = shape
        self._root: dict[str, Any] = {}
        self._committed = b""
        """What `restore` returns to. It is empty until the actor has started."""
        self._stored = b""
        self._is_current = True
        """What is stored has this code's schema version."""
        self._loaded = b""
        self._is_assigned = False
        self._why_none = ""
        self._checksums: dict[bytes, int] | None = None
        self._forget_attempt()

    def _forget_attempt(self) -> None:
        self.owners: Owners | None = None
        self._replay: Replay | None = None
        self._made_by_old_steps: dict[str, Any] = {}

    # The attribute

    def use(self) -> Any:
        if self.owners and self.owners.is_recording and (inside.get() or under_way.get()):
            self.owners.note_running(sys._getframe(2))
        try:
            return self._root["state"]
        except KeyError:
            raise StartFailed(self._why_none) from None

    def assign(self, value: Any) -> None:
        if self._loaded:
            # `__init__` gives only the first state. It may go on to read this, and to fill it in vain.
            value, self._is_assigned = self._shape.load(self._loaded, 0), True
        elif self.owners and self.owners.is_recording and (inside.get() or under_way.get()):
            self.owners.note_running(sys._getframe(2))
        self._root["state"] = value

    # Between messages

    def load(self, name: str, stored: bytes | None, new: Callable[[], Any]) -> None:
        if stored is None:
            self._make_first(new)
            return
        version, self._stored = _unpack(stored)
        try:
            self._root["state"] = self._shape.load(self._stored, version)
        except Mismatch as mismatch:
            raise StartFailed(
                f"its stored state no longer fits ({mismatch}). Give the state's class an @upgrades step, "
                f"or discard the state with `bulkheads restart {name} --reset-state`."
            ) from None
        self._is_current = version == self._shape.version
        self._loaded = self._stored if self._is_current else self._encode()

    def _make_first(self, new: Callable[[], Any]) -> None:
        if self._default is not _NONE:
            self._root["state"] = self._default
            self._root["state"] = self._shape.load(self._encode(), 0)  # a copy, which keys do not share
            return
        try:
            self._root["state"] = new()
        except Exception as error:
            self._why_none = (
                "a new state cannot be made with no arguments. Give each field a default, "
                f"or give `state` a value in the class or in __init__. {error}"
            )

    def capture(self) -> bytes | None:
        """The state to store, or None if the node has it already. Raises `Mismatch` if it would not load."""
        if self._replay and self._replay.waiting:
            self._replay.catch_up()
            for edit in self._replay.waiting[:1]:
                log.warning(
                    "An earlier attempt's step changed %s, which this attempt has not put in the state.",
                    self._replay.describe(edit),
                )
        self.settle()
        if self._committed == self._stored and self._is_current:
            return None
        self._stored, self._is_current, self._checksums = self._committed, True, None
        return msgspec.msgpack.encode((self._shape.version, self._stored))

    def settle(self) -> None:
        """Make the state as it is now the one that `restore` returns to."""
        if self.owners or self._made_by_old_steps:
            self._forget_attempt()
        data = self._encode()
        if self._loaded:
            if self._is_assigned and data != codec.encode(loaded := self._shape.load(self._loaded, 0)):
                self._root["state"] = loaded
                data = self._encode()
            self._loaded = b""
        if data != self._committed:
            state, is_converted = self._shape.restore(data, 0)  # changes in place have met no validator yet
            if is_converted:  # so that it is the same before a restart as after one
                self._root["state"] = state
                data = self._encode()
            self._committed = data

    def restore(self) -> None:
        self._forget_attempt()
        self._root["state"] = self.committed()

    def committed(self) -> Any:
        return self._shape.load(self._committed, 0)

    def _encode(self) -> bytes:
        try:
            return codec.encode(self.use(), "state")
        except InvalidMessage as error:
            raise Mismatch("invalid_state", str(error)) from None

    # For steps

    def begin_steps(self) -> Owners:
        self.owners = self.owners or Owners(self._root, self._checksum_of)
        return self.owners

    def replay(self, done: Deeds) -> None:
        """Raises `StateConflict`."""
        with self.begin_steps().replaying(done.edits):
            if done.state:
                format2.apply(self._root, done.state, self._load_plain, self._made_by_old_steps)
            self._replay = self._replay or Replay(self._root, self._shape.decode_part, self._checksum_of)
            for edits in done.edits:
                self._replay.apply(edits)

    def _load_plain(self, data: bytes) -> Any:
        return self._shape.load(data, 0)

    def _checksum_of(self, field: bytes) -> int:
        """As it is stored, which tells whether another message has changed it between two attempts."""
        if self._checksums is None:
            fields = codec.encoded_fields(self._stored) if self._stored else {}
            self._checksums = {name: zlib.crc32(data) for name, data in fields.items()}
            self._checksums[b""] = zlib.crc32(self._stored)
        return self._checksums.get(field, self._checksums[b""] if len(self._checksums) == 1 else 0)
